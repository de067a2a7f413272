cmake_minimum_required(VERSION 3.16)
project(greeter C CXX)

string(SHA1 PROJECT_HASH "${PROJECT_NAME}")
add_library(sum STATIC sum.c)
add_executable(greeter greeter.cpp)
target_compile_definitions(greeter PRIVATE PROJECT_HASH="${PROJECT_HASH}")
target_link_libraries(greeter PRIVATE sum)
