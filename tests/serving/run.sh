#!/usr/bin/env bash
# Runs these tests in the makers' wheel of one vLLM, which is installed under build/.
# usage: run.sh VERSION|newest|both [PYTEST ARGUMENTS...]
set -euo pipefail
if [ "$1" = both ]; then
  "$0" 0.26 "${@:2}"
  exec "$0" newest "${@:2}"
fi
cd "$(dirname "$0")/../.."
site=$PWD/build/vllm-$1
requirement=$([ "$1" = newest ] && echo vllm || echo "vllm==$1.*")
uv pip install --quiet --python "$(command -v python)" --target "$site" --upgrade-package vllm \
  --excludes tests/serving/excluded.txt "$requirement"
# vLLM 0.36 pins a compressed-tensors with which transformers opens no model that has zero points.
export SPRAT_TEST_READER=$site
if [ "$1" = newest ]; then
  SPRAT_TEST_READER=$PWD/build/compressed-tensors
  uv pip install --quiet --python "$(command -v python)" --target "$SPRAT_TEST_READER" --upgrade \
    --no-deps compressed-tensors
fi
PYTHONPATH=$PWD/python:$site exec python -m pytest tests/serving "${@:2}"
