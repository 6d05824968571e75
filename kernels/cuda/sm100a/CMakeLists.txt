find_path(SPRAT_CUTLASS_HEADERS cutlass/version.h DOC "The include folder of CUTLASS")
set(found "")
if(SPRAT_CUTLASS_HEADERS)
  file(READ ${SPRAT_CUTLASS_HEADERS}/cutlass/version.h header)
  string(REGEX MATCH "MAJOR ([0-9]+).*define CUTLASS_MINOR ([0-9]+).*define CUTLASS_PATCH ([0-9]+)"
    _ "${header}")
  set(found ${CMAKE_MATCH_1}.${CMAKE_MATCH_2}.${CMAKE_MATCH_3})
endif()
# 4.3.4 works round a TMA fault; see product.cu.
sprat_require(SPRAT_SM100A "the Blackwell add-on" CUTLASS 4.3.4 "${found}")
if(NOT SPRAT_SM100A)
  return()
endif()

sprat_add_blackwell_backend(sm100a 100 product.cu)
target_include_directories(sprat_sm100a SYSTEM PRIVATE ${SPRAT_CUTLASS_HEADERS})
target_compile_options(sprat_sm100a PRIVATE --expt-relaxed-constexpr)
