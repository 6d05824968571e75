# clang alone builds this: hip.h declares the little that it needs of the runtime. CMake's HIP
# language would ask for an installed ROCm.
find_program(SPRAT_HIP_COMPILER NAMES clang++ amdclang++ PATHS /opt/rocm/bin
  DOC "A clang++ that has the AMDGPU target")
sprat_version_of(found "${SPRAT_HIP_COMPILER}" "clang version")
sprat_require(SPRAT_ROCM "building for AMD GPUs" clang 20 "${found}")
if(NOT SPRAT_ROCM)
  return()
endif()

sprat_rocm_architectures(architectures "$ENV{PYTORCH_ROCM_ARCH}")
list(TRANSFORM architectures PREPEND --offload-arch= OUTPUT_VARIABLE targets)
list(JOIN architectures " " names)

sprat_list_formats(formats rocm)

# The quantizers must round as the reference does, so nothing is fused.
add_custom_command(OUTPUT backend.o DEPFILE backend.d VERBATIM
  DEPENDS backend.cpp
  COMMAND ${SPRAT_HIP_COMPILER} -x hip -nogpuinc -nogpulib -mcode-object-version=5 ${targets}
    -std=c++20 -O3 -ffp-contract=off -fno-strict-aliasing -fPIC -fvisibility=hidden -Wall -Wextra
    -Wno-unused-const-variable -I${PROJECT_SOURCE_DIR} -I${formats}
    "-DSPRAT_ARCHITECTURES=\"${names}\""
    -MD -MF backend.d -c ${CMAKE_CURRENT_SOURCE_DIR}/backend.cpp -o backend.o)

sprat_add_backend(rocm "${names}" ${CMAKE_CURRENT_BINARY_DIR}/backend.o)
set_target_properties(sprat_rocm PROPERTIES LINKER_LANGUAGE CXX)
# HIP's symbols are left for torch's own copy of the runtime. A second would fail on torch's streams.
target_link_options(sprat_rocm PRIVATE LINKER:-z,undefs)
