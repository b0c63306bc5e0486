#!/bin/sh
# Installs plait as a user would, from a wheel and from git, each in a new environment outside the checkout, and trains
# the example for a few steps with each. It takes the last commit, and builds it twice.
set -eu
checkout=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
git clone --quiet "$checkout" clone

train_in() {
  cp -r clone/examples "$1/examples"
  (
    cd "$1"
    bin/pip check
    bin/python examples/write_corpus.py
    bin/plait train examples/demo.toml --train.steps 3 --output.dir "$PWD/run"
    grep -q '"step": 3,' run/metrics.jsonl
  )
  echo "plait trains, installed $1."
}

"${PYTHON:-python3}" -m venv from-a-wheel
from-a-wheel/bin/pip wheel --quiet --no-deps --wheel-dir wheels ./clone
wheel=$(echo wheels/plait-*.whl)
from-a-wheel/bin/python -m zipfile --list "$wheel" > contents
grep -q '^plait/py.typed ' contents
grep -q '^plait/_C.pyi ' contents
if grep -E '\.(a|h|cmake) ' contents; then
  echo "The wheel should not have these." >&2
  exit 1
fi
from-a-wheel/bin/pip install --quiet "$wheel[train]"
train_in from-a-wheel

"${PYTHON:-python3}" -m venv from-git
from-git/bin/pip install --quiet "plait[train] @ git+file://localhost$work/clone"
train_in from-git
