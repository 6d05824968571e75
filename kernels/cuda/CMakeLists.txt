set(SPRAT_CUDA_ARCHITECTURES "" CACHE STRING "In place of the variable TORCH_CUDA_ARCH_LIST")
option(SPRAT_SM90A "Build the Hopper add-on, if 9.0 is among the architectures" ON)
set(SPRAT_SM100A AUTO CACHE STRING
  "Build the Blackwell add-on, if 10.0 or 10.3 is among them: ON, OFF, or AUTO if CUTLASS is found")
option(SPRAT_SM120A "Build the add-on for 12.x, if 12.0 or 12.1 is among them" ON)

if(NOT SPRAT_CUDA_ARCHITECTURES)
  set(SPRAT_CUDA_ARCHITECTURES "$ENV{TORCH_CUDA_ARCH_LIST}")
endif()
execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known)
string(REGEX MATCHALL "[0-9]+" known "${known}")
sprat_cuda_architectures(core "${SPRAT_CUDA_ARCHITECTURES}" "${known}")

# Each part has the kernels of a few decoders, so that they compile side by side.
set(parts 12)

function(sprat_add_cuda_backend name architectures)
  list(TRANSFORM architectures REPLACE "^(.*)-real$" "sm_\\1" OUTPUT_VARIABLE names)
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
  set(sources common/decode_slab.cu common/input.cu common/pack.cu common/quantize_activations.cu
    common/routing.cu common/sparsify_activations.cu ${folder}/backend.cu)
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

function(sprat_add_blackwell_backend name architecture product)
  # Code for the family, which runs on 10.3 or 12.1 too, needs CUDA 12.9.
  set(suffix f)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.9)
    set(suffix a)
  endif()
  sprat_add_cuda_backend(${name} ${architecture}${suffix}-real
    ${PROJECT_SOURCE_DIR}/cuda/blackwell/backend.cu ${product})
endfunction()

sprat_add_mainloop(cuda mma "${core}")
if(SPRAT_SM90A AND 90-real IN_LIST core)
  sprat_add_mainloop(sm90a sm90a 90a-real)
endif()
if(SPRAT_SM100A AND (100-real IN_LIST core OR 103-real IN_LIST core))
  add_subdirectory(sm100a)
endif()
if(SPRAT_SM120A AND (120-real IN_LIST core OR 121-real IN_LIST core))
  sprat_add_blackwell_backend(sm120a 120 sm120a/product.cu)
endif()
