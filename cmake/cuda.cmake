# Chooses nvcc, enables the CUDA language and defines the target `cuda_runtime`.
#
# The order is: CMAKE_CUDA_COMPILER or $CUDACXX, the machine's toolkit if it is new enough, and
# NVIDIA's wheels in the Python environment of the build.

set(oldest_cuda 12.8)

function(reject_old_nvcc accepted nvcc)
  execute_process(COMMAND "${nvcc}" --version OUTPUT_VARIABLE banner ERROR_QUIET)
  if(NOT banner MATCHES "release ([0-9]+\\.[0-9]+)" OR CMAKE_MATCH_1 VERSION_LESS oldest_cuda)
    message(STATUS "Passing over ${nvcc}: it is not CUDA ${oldest_cuda} or newer")
    set(${accepted} FALSE PARENT_SCOPE)
  endif()
endfunction()

if(CMAKE_CUDA_COMPILER)
  set(nvcc "${CMAKE_CUDA_COMPILER}")
elseif(NOT "$ENV{CUDACXX}" STREQUAL "")
  set(nvcc "$ENV{CUDACXX}")
else()
  find_python_package_folders(nvidia_wheels nvidia)
  list(TRANSFORM nvidia_wheels APPEND /cu13/bin)
  find_program(
    nvcc nvcc
    PATHS ENV CUDA_HOME ENV CUDA_PATH ENV PATH ${nvidia_wheels}
    PATH_SUFFIXES bin
    VALIDATOR reject_old_nvcc
    NO_DEFAULT_PATH NO_CACHE)
  if(NOT nvcc)
    message(
      FATAL_ERROR
        "jax_overlap needs nvcc ${oldest_cuda} or newer and found none on the PATH, in CUDA_HOME "
        "or in the environment of ${Python_EXECUTABLE}. Build with pip's isolation, which fetches "
        "one, or run: pip install 'cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.0.*'. "
        "To install the xla engine alone, set JAX_OVERLAP_NO_CUDA=1.")
  endif()
  set(CMAKE_CUDA_COMPILER "${nvcc}" CACHE FILEPATH "CUDA compiler")
endif()

# The wheels keep their libraries in lib/, and their nvcc looks in lib64/.
cmake_path(GET nvcc PARENT_PATH nvcc_folder)
if(EXISTS "${nvcc_folder}/../lib/libcudart_static.a")
  string(APPEND CMAKE_CUDA_FLAGS_INIT " -L\"${nvcc_folder}/../lib\"")
endif()

# Each source file names its own architectures, and `cuda_runtime` links the runtime.
set(CMAKE_CUDA_ARCHITECTURES OFF)
enable_language(CUDA)
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS oldest_cuda)
  message(
    FATAL_ERROR
      "jax_overlap needs CUDA ${oldest_cuda} or newer, and ${CMAKE_CUDA_COMPILER} is "
      "${CMAKE_CUDA_COMPILER_VERSION}. Unset CUDACXX, or point it at a newer nvcc.")
endif()
message(STATUS "Compiling with ${CMAKE_CUDA_COMPILER} (CUDA ${CMAKE_CUDA_COMPILER_VERSION})")

# FindCUDAToolkit wants an unversioned libcudart.so, which the wheels lack. The static runtime
# opens the driver on first use, so the extension also loads on a machine that has none.
find_library(
  cudart_static libcudart_static.a
  HINTS ${CMAKE_CUDA_HOST_IMPLICIT_LINK_DIRECTORIES} ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES}
        "${CMAKE_CUDA_COMPILER_TOOLKIT_ROOT}/lib"
  REQUIRED NO_CACHE)
find_package(Threads REQUIRED)
add_library(cuda_runtime INTERFACE)
target_link_libraries(cuda_runtime INTERFACE "${cudart_static}" Threads::Threads ${CMAKE_DL_LIBS} rt)
foreach(folder IN LISTS CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES)
  # From CUDA 13 on, libcu++ lies in a folder that only nvcc adds by itself.
  target_include_directories(cuda_runtime SYSTEM INTERFACE "${folder}" "${folder}/cccl")
endforeach()
