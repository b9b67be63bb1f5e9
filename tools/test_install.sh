#!/usr/bin/env bash
# Installs the last commit with no extras, from a wheel or (given "git") from its git+file:// URL,
# and runs layers-conform outside the checkout. Then adds KerasHub, and runs the tests that need it or
# that lean on Keras's insides. All of it is on the oldest Keras, since `make test` is on the newest.
set -euo pipefail

checkout=$(git rev-parse --show-toplevel)
python=${PYTHON:-python3}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch" &>/dev/null &' EXIT  # That takes minutes on some disks.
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
grep -hv '^keras==' "$checkout/requirements-dev.txt" | cat - "$checkout/requirements-hub.txt" >pins.txt
install=(environment/bin/pip install --quiet --disable-pip-version-check --no-compile -c pins.txt)
"${install[@]}" "$package"
ls environment/lib/*/site-packages/layers_{lib,specs,conform}/py.typed >/dev/null
# The checks that depend most on Keras. `make test-oldest` runs all the quick ones.
environment/bin/layers-conform --html=report.html --checks=examples,weights,reference,laws
environment/bin/layers-conform --spec=LayerNorm,Residual
missing=$(environment/bin/layers-conform --framework=torch 2>&1 || true)
grep -q "pip install torch" <<<"$missing"

"${install[@]}" keras-hub safetensors pytest pytest-xdist
environment/bin/python -c "import keras_hub"  # So that its tests cannot skip.
cd "$checkout"
"$scratch/environment/bin/pytest" --numprocesses=auto --maxprocesses=4 \
  tests/hub tests/compatibility/test_records.py -k "not resnet and not served" \
  tests/library/test_{private,copies,head_ties}.py \
  tests/library/memory/test_{recompute_model,recompute_saving,python_state}.py
