#!/usr/bin/env bash
# Builds a variant, or all, from its rendered config into the local channel output/. Any further
# arguments go to rattler-build. SPRAT_PLATFORM names another platform than this machine's.
set -euo pipefail
cd "$(dirname "$0")/.."
platform=${SPRAT_PLATFORM:-linux-$(uname -m | sed s/x86_//)}
variants=(cpu cuda129 cuda130)
[[ $platform != linux-64 ]] || variants+=(rocm)
case ${1:-} in
  cpu) cuda=None clang=None ;;
  cuda129) cuda=12.9 clang=None ;;
  cuda130) cuda=13.0 clang=None ;;
  rocm) cuda=None clang='[0-9]*' ;;
  all)
    for variant in "${variants[@]}"; do recipe/package.sh "$variant" "${@:2}"; done
    exit ;;
  *) echo "the variant must be cpu, cuda129, cuda130, rocm or all, not '${1:-}'" >&2; exit 2 ;;
esac
# rattler-build would keep the old hash in the index for a package that it replaces.
if [[ " $* " != *" --render-only "* ]]; then
  version=$(sed -n 's/^__version__ = "\(.*\)"/\1/p' python/sprat/__init__.py)
  rm -f output/{"$platform",noarch}/{*-"$version-$1"_*.conda,repodata.json}
fi
# The package tests must find the installed sprat, not this checkout's, and need no driver.
unset PYTHONPATH SPRAT_BACKEND_PATH
[[ $cuda == None ]] || export CONDA_OVERRIDE_CUDA=$cuda
# shellcheck disable=SC2086
exec rattler-build build --recipe recipe --output-dir output --target-platform "$platform" \
  --variant-config .ci_support/${platform/-/_}_*cuda_compiler_version${cuda}hip_clang_version${clang}.yaml "${@:2}"
