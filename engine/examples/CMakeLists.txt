# cmake -S engine/examples -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build
cmake_minimum_required(VERSION 3.16)
project(tinymemmgr_examples C CXX)

find_package(tinymemmgr 0.1 REQUIRED)
find_package(PkgConfig REQUIRED)

pkg_search_module(LUA REQUIRED IMPORTED_TARGET lua5.4 lua)
add_executable(lua_hook lua_hook.c)
target_link_libraries(lua_hook PRIVATE tinymemmgr::tinymemmgr PkgConfig::LUA)

pkg_search_module(BULLET REQUIRED IMPORTED_TARGET bullet)
add_executable(bullet_hook bullet_hook.cpp)
target_compile_features(bullet_hook PRIVATE cxx_std_11)
target_link_libraries(bullet_hook PRIVATE tinymemmgr::tinymemmgr PkgConfig::BULLET)
