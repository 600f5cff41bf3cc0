# Finds Python, nanobind and the folder `XLA_INCLUDE_DIR`, all in the environment of the build.

find_package(
  Python 3.11 REQUIRED
  COMPONENTS Interpreter Development.Module
  OPTIONAL_COMPONENTS Development.SABIModule)

# Sets `result` to the folders of an installed package, which is not imported; empty if absent.
function(find_python_package_folders result package)
  string(
    JOIN "\n" script
    "import importlib.util"
    "spec = importlib.util.find_spec('${package}')"
    "print(*(spec.submodule_search_locations if spec else ()), sep=chr(59), end='')")
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "${script}"
    OUTPUT_VARIABLE folders
    COMMAND_ERROR_IS_FATAL ANY)
  set(${result} "${folders}" PARENT_SCOPE)
endfunction()

find_python_package_folders(nanobind_folders nanobind)
find_package(nanobind CONFIG REQUIRED PATHS ${nanobind_folders} PATH_SUFFIXES cmake NO_DEFAULT_PATH)

find_python_package_folders(jaxlib_folders jaxlib)
find_path(
  XLA_INCLUDE_DIR xla/ffi/api/ffi.h
  PATHS ${jaxlib_folders}
  PATH_SUFFIXES include
  NO_DEFAULT_PATH NO_CACHE)
if(NOT XLA_INCLUDE_DIR)
  message(
    FATAL_ERROR
      "jax_overlap needs jaxlib's FFI headers, and ${Python_EXECUTABLE} has no jaxlib. "
      "Install jax first, or build with pip's isolation.")
endif()
message(STATUS "XLA's FFI headers: ${XLA_INCLUDE_DIR}")
