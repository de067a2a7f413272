// Runs a Lua script with all of Lua's memory going through tinymemmgr.

#include <inttypes.h>
#include <stdio.h>

#include <lauxlib.h>
#include <lualib.h>
#include <tinymemmgr.h>

// Lua's objects hold nothing wider than a pointer or a double. If your userdata does, use 16.
#define ALIGNMENT 8

static void *allocate(void *context, void *block, size_t old_size, size_t size) {
    (void)context;
    if (size != 0) return tinymemmgr_resize(block, size, ALIGNMENT);
    tinymemmgr_free_sized(block, old_size);
    return NULL;
}

static const char SCRIPT[] =
    "entities = {}\n"
    "for id = 1, 100000 do entities[id % 5000 + 1] = {name = 'orc ' .. id, health = id % 100} end\n"
    "local health = 0\n"
    "for _, entity in ipairs(entities) do health = health + entity.health end\n"
    "print('total health: ' .. health)\n";

int main(void) {
#if LUA_VERSION_NUM >= 505
    lua_State *lua = lua_newstate(allocate, NULL, luaL_makeseed(NULL));
#else
    lua_State *lua = lua_newstate(allocate, NULL);
#endif
    if (lua == NULL) return 1;
    luaL_openlibs(lua);
    if (luaL_dostring(lua, SCRIPT)) {
        fprintf(stderr, "%s\n", lua_tostring(lua, -1));
        return 1;
    }
    printf("blocks in use: %" PRIu64 "\n", tinymemmgr_statistics().held_blocks);

    lua_close(lua);
    tinymemmgr_release_now();
    printf("blocks after shutdown: %" PRIu64 "\n", tinymemmgr_statistics().held_blocks);
    return 0;
}
