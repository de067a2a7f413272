-- Generates `bench_chunks` map chunks along the surface, in rows of five, and shuts the server down.
-- One chunk is requested every `bench_interval` seconds.

local CHUNK_SIZE = 80
local chunk_count = tonumber(minetest.settings:get("bench_chunks"))
local interval = tonumber(minetest.settings:get("bench_interval"))
local pending_count = chunk_count

local function on_block_emerged(_, _, remaining_block_count)
    if remaining_block_count > 0 then return end
    pending_count = pending_count - 1
    if pending_count == 0 then
        print("generated " .. chunk_count)
        minetest.request_shutdown()
    end
end

local function request_chunk(index)
    local corner = vector.subtract(vector.new(index % 5 * CHUNK_SIZE, 0, math.floor(index / 5) * CHUNK_SIZE), 32)
    minetest.emerge_area(corner, vector.add(corner, CHUNK_SIZE - 1), on_block_emerged)
end

minetest.after(0, function()
    for index = 0, chunk_count - 1 do
        if interval > 0 then
            minetest.after((index + 1) * interval, request_chunk, index)
        else
            request_chunk(index)
        end
    end
end)
