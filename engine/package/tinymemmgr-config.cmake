# find_package(tinymemmgr) gives the target tinymemmgr::tinymemmgr.

if(NOT TARGET tinymemmgr::tinymemmgr)
  get_filename_component(_tinymemmgr_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
  add_library(tinymemmgr::tinymemmgr STATIC IMPORTED)
  set_target_properties(tinymemmgr::tinymemmgr PROPERTIES
    IMPORTED_LOCATION "${_tinymemmgr_prefix}/lib/libtinymemmgr_engine.a"
    INTERFACE_INCLUDE_DIRECTORIES "${_tinymemmgr_prefix}/include"
    INTERFACE_LINK_LIBRARIES "-lpthread;${CMAKE_DL_LIBS}")
  unset(_tinymemmgr_prefix)
endif()
