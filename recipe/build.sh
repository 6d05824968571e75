#!/usr/bin/env bash
set -euo pipefail
# CMAKE_ARGS, from the compilers' activation, is a list of words.
# shellcheck disable=SC2086
cmake ${CMAKE_ARGS:-} -S kernels -B build -G Ninja -DCMAKE_INSTALL_PREFIX="$PREFIX" \
  -DCMAKE_PREFIX_PATH="$PREFIX" -DSPRAT_CUDA="$SPRAT_CUDA" -DSPRAT_SM100A=ON
cmake --build build --parallel "$CPU_COUNT" --target install
