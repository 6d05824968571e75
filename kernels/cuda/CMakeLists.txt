if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.8)
  message(FATAL_ERROR "sprat needs CUDA 12.8 or later, and found ${CMAKE_CUDA_COMPILER_VERSION}. "
    "Set SPRAT_CUDA=OFF to build for the CPU alone.")
endif()

# The PTX of 8.0 serves GPUs that have no machine code here, such as 11.0 and all future ones.
set(SPRAT_CUDA_ARCHITECTURES "75-real;80;89-real;90-real;100-real;120-real" CACHE STRING
  "Architectures of the cuda back end, as CMake's CUDA_ARCHITECTURES")
option(SPRAT_SM90A "Build the Hopper add-on" ON)
set(SPRAT_SM100A AUTO CACHE STRING "Build the Blackwell add-on: ON, OFF, or AUTO if CUTLASS is found")

# Each part has the kernels of a few decoders, so that they compile side by side.
set(parts 12)

function(sprat_add_cuda_backend name architectures)
  list(TRANSFORM architectures REPLACE "^([0-9a-z]+)$" "sm_\\1 compute_\\1" OUTPUT_VARIABLE names)
  list(TRANSFORM names REPLACE "^(.*)-real$" "sm_\\1")
  list(TRANSFORM names REPLACE "^(.*)-virtual$" "compute_\\1")
  list(JOIN names " " names)
  sprat_add_backend(${name} "${names}" ${PROJECT_SOURCE_DIR}/cuda/common/device.cu ${ARGN})
  # Packed, the kernels are a tenth of the size. The driver unpacks a part when it is first used.
  target_compile_options(sprat_${name} PRIVATE -Xfatbin=-compress-all)
  set_target_properties(sprat_${name} PROPERTIES
    CUDA_ARCHITECTURES "${architectures}" CUDA_RUNTIME_LIBRARY Static)
endfunction()

# A back end with a mainloop of its own, for all the shared decoders.
function(sprat_add_mainloop name folder architectures)
  set(sources common/input.cu common/pack.cu common/round_tokens.cu common/prune_tokens.cu
    ${folder}/backend.cu)
  math(EXPR last "${parts} - 1")
  foreach(part RANGE ${last})
    set(source ${CMAKE_CURRENT_BINARY_DIR}/${folder}_part${part}.cu)
    file(CONFIGURE OUTPUT ${source}
      CONTENT "#define SPRAT_PART ${part}\n#include \"cuda/${folder}/kernels.cu\"\n")
    list(APPEND sources ${source})
  endforeach()
  sprat_add_cuda_backend(${name} "${architectures}" ${sources})
  target_compile_definitions(sprat_${name} PRIVATE SPRAT_PARTS=${parts})
endfunction()

sprat_add_mainloop(cuda mma "${SPRAT_CUDA_ARCHITECTURES}")
if(SPRAT_SM90A)
  sprat_add_mainloop(sm90a sm90a 90a-real)
endif()
if(SPRAT_SM100A)
  add_subdirectory(sm100a)
endif()
