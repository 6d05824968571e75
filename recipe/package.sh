#!/usr/bin/env bash
# Builds one variant of the recipe into the local channel output/.
set -euo pipefail
cd "$(dirname "$0")/.."
case ${1:-} in
  cpu) cuda=None ;;
  cuda129) cuda=12.9 ;;
  cuda130) cuda=13.0 ;;
  *) echo "the variant must be cpu, cuda129 or cuda130, not '${1:-}'" >&2; exit 2 ;;
esac
# The package tests must import the installed sprat, not this checkout's.
unset PYTHONPATH
exec rattler-build build --recipe recipe --output-dir output --channel conda-forge \
  --variant "cuda_compiler_version=$cuda" "${@:2}"
