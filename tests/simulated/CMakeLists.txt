if(TARGET sprat_sm100a)
  sprat_add_cuda_backend(sm100a_mock "80-virtual"
    ${PROJECT_SOURCE_DIR}/cuda/blackwell/backend.cu sm100a_product.cu)
  target_include_directories(sprat_sm100a_mock SYSTEM PRIVATE ${SPRAT_CUTLASS_HEADERS})
  target_compile_options(sprat_sm100a_mock PRIVATE --expt-relaxed-constexpr)
endif()

if(TARGET sprat_sm100a AND TARGET sprat_sm120a)
  sprat_add_cuda_backend(sm120a_mock "80-virtual"
    ${PROJECT_SOURCE_DIR}/cuda/blackwell/backend.cu ${PROJECT_SOURCE_DIR}/cuda/sm120a/product.cu)
  target_include_directories(sprat_sm120a_mock BEFORE PRIVATE emulator)
  target_include_directories(sprat_sm120a_mock SYSTEM PRIVATE ${SPRAT_CUTLASS_HEADERS})
  target_compile_options(sprat_sm120a_mock PRIVATE --expt-relaxed-constexpr)
endif()

foreach(architecture gfx90a gfx942 gfx950)
  set(name rocm_${architecture}_emulated)
  sprat_add_backend(${name} ${architecture} ${PROJECT_SOURCE_DIR}/rocm/backend.cpp emulator/waves.cpp)
  target_include_directories(sprat_${name} BEFORE PRIVATE emulator)
  target_compile_definitions(sprat_${name} PRIVATE __${architecture}__)
  # Fibers do not keep a shadow stack.
  target_compile_options(sprat_${name} PRIVATE
    -O2 -ffp-contract=off -fno-strict-aliasing -fcf-protection=none)
endforeach()
