#!/usr/bin/env bash
# Renders the feedstock's CI. With --check, fails if that would change anything.
#
# conda-smithy would overwrite or delete pixi.toml, README.md and LICENSE, so it works on a copy of
# its inputs, and only the CI comes back.
set -euo pipefail
cd "$(dirname "$0")/.."
rendered=(.ci_support .github .scripts build-locally.py)
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
cp -r --parents conda-forge.yml recipe .ci_support/migrations "$copy"
git init --quiet "$copy"
conda-smithy rerender --feedstock_directory "$copy" --no-check-uptodate \
  --exclusive-config-file "$CONDA_PREFIX/conda_build_config.yaml" >"$copy/log" 2>&1 ||
  { cat "$copy/log" >&2; exit 1; }
for path in "${rendered[@]}"; do
  # Images go by their short names, so that a mirror can serve them.
  find "$copy/$path" -type f -exec sed -i -E 's|[a-z.]+/condaforge/|condaforge/|' {} +
  if [[ ${1:-} == --check ]]; then
    diff -ru "$path" "$copy/$path" || { echo "run: pixi run rerender" >&2; exit 1; }
  else
    rm -rf "$path"
    cp -r "$copy/$path" "$path"
  fi
done
