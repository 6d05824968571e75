#!/usr/bin/env bash
set -euo pipefail
# The compilers' activation lists every architecture that they know. Packages get sprat's defaults.
unset TORCH_CUDA_ARCH_LIST PYTORCH_ROCM_ARCH
# CMAKE_ARGS, from the same activation, is a list of words.
# shellcheck disable=SC2086
cmake ${CMAKE_ARGS:-} -S kernels -B build -G Ninja -DCMAKE_INSTALL_PREFIX="$PREFIX" \
  -DCMAKE_PREFIX_PATH="$PREFIX" -DSPRAT_CUDA="$SPRAT_CUDA" -DSPRAT_SM100A=ON \
  -DSPRAT_ROCM="$SPRAT_ROCM" -DSPRAT_HIP_COMPILER="$BUILD_PREFIX/bin/clang++"
cmake --build build --parallel "$CPU_COUNT" --target install

# These packages' code is compiled into ours. Their licences are in the cache, and in no prefix.
keep_licence() {
  local record folder
  record=$(find "$PREFIX/conda-meta" "$BUILD_PREFIX/conda-meta" -name "$2.json" -print -quit)
  folder=$(jq --raw-output .extracted_package_dir "$record")
  mkdir -p third-party-licenses
  cp -rT "$folder/info/licenses" "third-party-licenses/$1"
}
keep_licence pytorch 'libtorch-[0-9]*'
if [[ $SPRAT_CUDA == ON ]]; then
  keep_licence cuda-runtime 'cuda-cudart-static_*'
  keep_licence cutlass 'cutlass-[0-9]*'
fi
