-- Usage: lua entities.lua SEED SCALE
-- A game script: entities move, send each other events, die and respawn.

math.randomseed(tonumber(arg[1]))
local population = math.ceil(10000 * tonumber(arg[2]))
local spawned, score = 0, 0

local function vector(x, y)
    return { x = x, y = y }
end

local function spawn()
    spawned = spawned + 1
    local entity = {
        name = "entity-" .. spawned,
        position = vector(math.random(1000), math.random(1000)),
        velocity = vector(math.random(-3, 3), math.random(-3, 3)),
        health = math.random(20, 100),
        inventory = {},
    }
    for slot = 1, math.random(0, 6) do
        entity.inventory[slot] = { kind = "item-" .. math.random(500), count = slot }
    end
    function entity.on_hit(damage)
        entity.health = entity.health - damage
    end
    return entity
end

local entities = {}
for index = 1, population do
    entities[index] = spawn()
end

for frame = 1, 24 do
    local events = {}
    for index, entity in ipairs(entities) do
        local position, velocity = entity.position, entity.velocity
        entity.position = vector(position.x + velocity.x, position.y + velocity.y)
        if entity.health <= 0 then
            score = score + #entity.inventory
            entities[index] = spawn()
        elseif math.random(4) == 1 then
            local target = entities[math.random(population)]
            local text = entity.name .. " hits " .. target.name .. " in frame " .. frame
            events[#events + 1] = { target = target, damage = math.random(30), text = text }
        end
    end
    for _, event in ipairs(events) do
        event.target.on_hit(event.damage)
        score = score + #event.text
    end
end
print(spawned, score)
