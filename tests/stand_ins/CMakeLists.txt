if(TARGET sprat_sm100a)
  sprat_add_cuda_backend(sm100a_stand_in "80-virtual"
    ${PROJECT_SOURCE_DIR}/cuda/sm100a/backend.cu sm100a_product.cu)
  target_include_directories(sprat_sm100a_stand_in SYSTEM PRIVATE ${SPRAT_CUTLASS_HEADERS})
  target_compile_options(sprat_sm100a_stand_in PRIVATE --expt-relaxed-constexpr)
endif()
