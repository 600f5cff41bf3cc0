cmake_minimum_required(VERSION 3.26...4.1)
project(jax_overlap LANGUAGES CXX)

option(JAX_OVERLAP_STREAMS_RIG "Build the native test executable streams_rig" OFF)

include(cmake/python.cmake)
include(cmake/cuda.cmake)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

# Device code in a folder such as sm90/ is for that architecture alone. All other runs on Ampere and
# newer: sm_80's code also serves sm_86, and the PTX serves cards to come.
set(every_card
    -gencode=arch=compute_80,code=sm_80
    -gencode=arch=compute_89,code=sm_89
    -gencode=arch=compute_90,code=sm_90
    -gencode=arch=compute_100,code=sm_100
    -gencode=arch=compute_120,code=sm_120
    -gencode=arch=compute_90,code=compute_90
    --threads=0)

# Sets `result` to the sources that match the patterns, and gives each its architectures.
function(find_sources result)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}" ${ARGN})
  foreach(source IN LISTS sources)
    if(source MATCHES "/sm([0-9]+)/.*\\.cu$")
      set(own -gencode=arch=compute_${CMAKE_MATCH_1}a,code=sm_${CMAKE_MATCH_1}a -lineinfo)
      set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS "${own}")
    elseif(source MATCHES "\\.cu$")
      set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS "${every_card}")
    endif()
  endforeach()
  set(${result} ${sources} PARENT_SCOPE)
endfunction()

find_sources(module_sources ffi/module.cc ffi/xla/*.cc ffi/rig/bindings.cc)
find_sources(core_sources kernels/*.cc kernels/*.cu ffi/*.cc ffi/*.cu)
list(REMOVE_ITEM core_sources ${module_sources})

# The kernels, engines, groups and rigs. They know neither XLA nor Python.
add_library(core STATIC ${core_sources})
target_include_directories(core PUBLIC "${PROJECT_SOURCE_DIR}")
target_link_libraries(core PUBLIC cuda_runtime)
target_compile_options(
  core PUBLIC "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Werror=switch;-Wno-missing-field-initializers>"
              "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xcompiler=-Wall>")

nanobind_add_module(_native STABLE_ABI NB_STATIC NB_SUPPRESS_WARNINGS NOMINSIZE ${module_sources})
target_include_directories(_native SYSTEM PRIVATE "${XLA_INCLUDE_DIR}")
target_link_libraries(_native PRIVATE core)
# Our copy of the CUDA runtime stays private: JAX loads its own, maybe of another version.
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS _native LIBRARY DESTINATION jax_overlap)

if(JAX_OVERLAP_STREAMS_RIG)
  find_sources(rig_sources tests/gpu/native/*.cc tests/gpu/native/*.cu)
  add_executable(streams_rig ${rig_sources})
  target_link_libraries(streams_rig PRIVATE core)
  if(SKBUILD)
    install(TARGETS streams_rig RUNTIME DESTINATION "${SKBUILD_SCRIPTS_DIR}")
  endif()
endif()
