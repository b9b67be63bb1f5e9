#!/usr/bin/env bash
# Installs the last commit with no extras, from a wheel or (given "git") from its git+file:// URL,
# and runs layers-conform outside the checkout.
set -euo pipefail

checkout=$(git rev-parse --show-toplevel)
python=${PYTHON:-python3}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

if [ "${1:-wheel}" = git ]; then
  package="git+file://$checkout"
else
  git clone --quiet "$checkout" source
  "$python" -m pip wheel --quiet --disable-pip-version-check --no-deps --wheel-dir dist ./source
  rm -rf source
  package=$(echo dist/*.whl)
fi

"$python" -m venv environment
# The pins only choose versions here: nothing is installed that the package does not ask for.
environment/bin/pip install --quiet --disable-pip-version-check --no-compile \
  --constraint "$checkout/requirements-dev.txt" "$package"
ls environment/lib/*/site-packages/layers_{lib,specs,conform}/py.typed >/dev/null
environment/bin/layers-conform --html=report.html
