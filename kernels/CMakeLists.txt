cmake_minimum_required(VERSION 3.26)
project(sprat LANGUAGES CXX)

set(SPRAT_CUDA AUTO CACHE STRING "Build the CUDA back ends: ON, OFF, or AUTO if nvcc is found")
set(SPRAT_ROCM AUTO CACHE STRING "Build for AMD GPUs: ON, OFF, or AUTO if PYTORCH_ROCM_ARCH is set")
option(SPRAT_SIMULATED "Build the tests' emulators and mocks of missing hardware" OFF)
set(SPRAT_LIBRARY_DIR lib/sprat CACHE STRING "Where the libraries go, under the install prefix")

include(cmake/architectures.cmake)
include(cmake/formats.cmake)
include(cmake/requirements.cmake)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories(${PROJECT_SOURCE_DIR})
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")

add_library(sprat_old_runtime OBJECT abi/old_runtime.cpp)

# A back end is libsprat_<name>.so. It exports one symbol and never sees torch.
function(sprat_add_backend name architectures)
  add_library(sprat_${name} MODULE ${ARGN})
  target_compile_definitions(sprat_${name} PRIVATE SPRAT_ARCHITECTURES="${architectures}")
  # An emulator or a mock has the formats of the back end that its name starts with.
  string(REGEX MATCH "^[^_]+" listed ${name})
  sprat_list_formats(formats ${listed})
  target_include_directories(sprat_${name} PRIVATE ${formats})
  target_link_libraries(sprat_${name} PRIVATE sprat_old_runtime)
  target_link_options(sprat_${name} PRIVATE
    LINKER:--version-script=${PROJECT_SOURCE_DIR}/abi/exports.map LINKER:--no-undefined)
  install(TARGETS sprat_${name} DESTINATION ${SPRAT_LIBRARY_DIR} COMPONENT ${name})
endfunction()

add_subdirectory(binding)
add_subdirectory(cpu)

if(SPRAT_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
  sprat_version_of(found "${CMAKE_CUDA_COMPILER}" release)
  sprat_require(SPRAT_CUDA "building for NVIDIA GPUs" CUDA 12.8 "${found}")
endif()
if(SPRAT_CUDA)
  # Each library names its own. This only keeps CUDAARCHS out of CMake's test of the compiler.
  set(CMAKE_CUDA_ARCHITECTURES OFF)
  enable_language(CUDA)
  add_subdirectory(cuda)
endif()

if(SPRAT_ROCM STREQUAL AUTO AND "$ENV{PYTORCH_ROCM_ARCH}" STREQUAL "")
  set(SPRAT_ROCM OFF)
endif()
if(SPRAT_ROCM)
  add_subdirectory(rocm)
endif()

if(SPRAT_SIMULATED)
  add_subdirectory(../tests/simulated simulated)
endif()
