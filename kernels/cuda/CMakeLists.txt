if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.8)
  message(FATAL_ERROR "sprat needs CUDA 12.8 or later, and found ${CMAKE_CUDA_COMPILER_VERSION}. "
    "Set SPRAT_CUDA=OFF to build for the CPU alone.")
endif()

# The PTX of 8.0 serves GPUs that have no machine code here, such as 11.0 and all future ones.
set(SPRAT_CUDA_ARCHITECTURES "75-real;80;90-real;100-real;120-real" CACHE STRING
  "Architectures of the cuda back end, as CMake's CUDA_ARCHITECTURES")
option(SPRAT_SM90A "Build the Hopper add-on" ON)

function(sprat_add_cuda_backend name architectures)
  sprat_add_backend(${name} common/backend.cu common/device.cu common/pack.cu ${ARGN})
  set_target_properties(sprat_${name} PROPERTIES
    CUDA_ARCHITECTURES "${architectures}" CUDA_RUNTIME_LIBRARY Static)
endfunction()

sprat_add_cuda_backend(cuda "${SPRAT_CUDA_ARCHITECTURES}" mma/backend.cu)
if(SPRAT_SM90A)
  sprat_add_cuda_backend(sm90a 90a-real sm90a/backend.cu)
endif()
