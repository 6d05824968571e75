# find_package(Torch) would bring in torch's CUDA flags and its unstable libraries. The stable ABI
# needs only headers and two libraries, from the prefix (conda) or from the Python package (pip).
find_package(Python COMPONENTS Interpreter QUIET)
if(Python_FOUND)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
      "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE torch_package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
if(torch_package)
  # conda's is in PREFIX/lib/python3.x/site-packages, and a venv over it has another prefix.
  set(torch_roots ${torch_package} ${torch_package}/../../../..)
endif()
# Not cached: pip's isolated environment is in a new place for every build.
find_path(torch_headers torch/csrc/stable/device.h HINTS ${torch_roots} PATH_SUFFIXES include NO_CACHE)
find_library(torch_library torch HINTS ${torch_roots} PATH_SUFFIXES lib NO_CACHE)
find_library(torch_cpu_library torch_cpu HINTS ${torch_roots} PATH_SUFFIXES lib NO_CACHE)
if(NOT torch_headers OR NOT torch_library OR NOT torch_cpu_library)
  message(FATAL_ERROR "sprat needs PyTorch 2.10 or later to build, and found none")
endif()

add_library(sprat_torch MODULE
  experts.cpp linear.cpp packing.cpp queries.cpp registry.cpp slabs.cpp)
target_include_directories(sprat_torch SYSTEM PRIVATE ${torch_headers})
target_compile_definitions(sprat_torch PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
# No symbol comes from libtorch itself, but the weak CUDA ones resolve through it.
target_link_libraries(sprat_torch PRIVATE sprat_old_runtime
  -Wl,--push-state,--no-as-needed ${torch_library} -Wl,--pop-state
  ${torch_cpu_library} ${CMAKE_DL_LIBS})
install(TARGETS sprat_torch DESTINATION ${SPRAT_LIBRARY_DIR} COMPONENT binding)
