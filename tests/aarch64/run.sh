#!/usr/bin/env bash
# Cross-builds for aarch64 under build/, and runs the CPU's conformance tests there under qemu.
# usage: run.sh all|short [PYTEST ARGUMENTS...]
set -euo pipefail
[[ ${1:-} =~ ^(all|short)$ ]] || { echo "the extent is all or short, not '${1:-}'" >&2; exit 2; }
cd "$(dirname "$0")/../.."
work=$PWD/build/aarch64 target=aarch64-conda-linux-gnu

# micromamba would trust its own environment's certificates alone, and so no site's mirror.
[ -z "${SSL_CERT_FILE:-}" ] || export MAMBA_SSL_VERIFY=${MAMBA_SSL_VERIFY:-$SSL_CERT_FILE}
[ -x "$work/python/bin/python" ] ||
  micromamba create --yes --prefix "$work/python" --platform linux-aarch64 \
    --override-channels --channel conda-forge python=3.12 libstdcxx libgomp
uv pip install --quiet --target "$work/site" --python-version 3.12 --compile-bytecode \
  --python-platform aarch64-manylinux_2_28 'torch==2.10.*' numpy pytest regex rich safetensors tqdm
libraries=$work/$1 formats=$PWD/python/sprat/formats/formats.json
if [ "$1" = short ]; then
  export SPRAT_TEST_ARM_FORMATS='w4a16 w4a8 w8a8 mxfp4a16'
  python -c 'import json, sys
print(json.dumps([row for row in json.load(sys.stdin) if row["name"] in sys.argv]))' \
    $SPRAT_TEST_ARM_FORMATS < "$formats" > "$work/formats.json"
  formats=$work/formats.json
fi
cmake -S kernels -B "$libraries" -G Ninja --log-level=WARNING -DSPRAT_CUDA=OFF -DSPRAT_ROCM=OFF \
  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=$target-g++ \
  -DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DCMAKE_PREFIX_PATH="$work/site/torch" \
  -DCMAKE_INSTALL_PREFIX="$libraries" -DCMAKE_INSTALL_MESSAGE=LAZY -DSPRAT_FORMAT_LIST="$formats"
cmake --build "$libraries" --target install

python tests/aarch64/check_inner_loops.py $target-objdump "$libraries/lib/sprat/libsprat_cpu.so"

export SPRAT_BACKEND_PATH=$libraries/lib/sprat PYTHONPATH=$PWD/python:$work/site
export PYTHONDONTWRITEBYTECODE='' OMP_NUM_THREADS=1
test_on() {
  SPRAT_TEST_QEMU_CPU=$1 qemu-execve-aarch64 -cpu "$1" -L "$CONDA_PREFIX/$target/sysroot" \
    -E LD_LIBRARY_PATH="$work/python/lib" "$work/python/bin/python" -m pytest -q --backend cpu \
    -p no:cacheprovider -m 'not large and not compile and not subprocess' tests/aarch64 "${@:2}"
}
more=("${@:2}")
if [ "$1" = all ]; then
  # What a processor without dot products gets. torch's wheel does not start on one.
  SPRAT_CPU_ISA=neon test_on neoverse-n1 "${more[@]}"
  more+=(tests/conformance)
fi
test_on max "${more[@]}" &
test_on neoverse-n1 "${more[@]}" || status=$?
wait $! && exit "${status:-0}"
