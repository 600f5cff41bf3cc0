# Chooses CUDA, and defines the target `cuda_runtime` and the function `add_device_code`.
#
# NVIDIA's CUDA 12 wheels have no nvcc. So NVRTC compiles each .cu file, which holds device code
# alone, and the C++ compiler all the rest.

execute_process(
  COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_LIST_DIR}/find_cuda.py" ${CMAKE_CUDA_COMPILER}
  OUTPUT_VARIABLE found
  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
string(REPLACE "\n" ";" cuda_headers "${found}")
list(POP_FRONT cuda_headers nvrtc cudart_static)
message(STATUS "Compiling with ${nvrtc}")

# The static runtime opens the driver on first use, so the extension also loads where there is none.
find_package(Threads REQUIRED)
add_library(cuda_runtime INTERFACE)
target_link_libraries(cuda_runtime INTERFACE "${cudart_static}" Threads::Threads ${CMAKE_DL_LIBS} rt)
target_include_directories(cuda_runtime SYSTEM INTERFACE ${cuda_headers})

# Device code in a folder such as sm90/ is for that architecture alone. All other runs on Ampere and
# newer: sm_80's code also serves sm_86, and the PTX serves cards to come.
set(every_card sm_80 sm_89 sm_90 sm_100 sm_120 compute_90)

# Embeds the code of each source NAME.cu in `target`, as `device_code::NAME`.
function(add_device_code target)
  file(GLOB_RECURSE shared_headers CONFIGURE_DEPENDS kernels/*.h kernels/*.cuh)
  set(options "${PROJECT_SOURCE_DIR}" ${cuda_headers})
  list(TRANSFORM options PREPEND -I)
  set(script "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/nvrtc.py")
  foreach(source IN LISTS ARGN)
    cmake_path(GET source STEM name)
    cmake_path(GET source PARENT_PATH folder)
    file(GLOB own_headers CONFIGURE_DEPENDS "${folder}/*.h")
    set(architectures ${every_card})
    if(source MATCHES "/sm([0-9]+)/[^/]*$")
      set(architectures sm_${CMAKE_MATCH_1}a)
    endif()
    set(stem "${CMAKE_CURRENT_BINARY_DIR}/device_code/${name}")
    unset(images)
    unset(embedded)
    unset(table)
    foreach(architecture IN LISTS architectures)
      set(image "${stem}.${architecture}")
      add_custom_command(
        OUTPUT "${image}"
        COMMAND "${Python_EXECUTABLE}" "${script}" "${nvrtc}" "${source}" ${architecture} "${image}"
                ${options}
        DEPENDS "${source}" "${script}" ${shared_headers} ${own_headers}
        VERBATIM)
      list(APPEND images "${image}")
      string(APPEND embedded "JO_EMBED(${name}_${architecture}, \"${image}\");\n")
      string(APPEND table "{\"${architecture}\", ${name}_${architecture}}, ")
    endforeach()
    configure_file("${CMAKE_CURRENT_FUNCTION_LIST_DIR}/device_code.cc.in" "${stem}.cc" @ONLY)
    set_source_files_properties("${stem}.cc" PROPERTIES OBJECT_DEPENDS "${images}")
    target_sources(${target} PRIVATE "${stem}.cc")
  endforeach()
endfunction()
