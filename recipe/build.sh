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
