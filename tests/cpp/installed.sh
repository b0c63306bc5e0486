#!/bin/sh
# Installs the C++ package from a build folder, and builds and runs examples/cpp against it, outside the checkout.
set -eu
build=$1
checkout=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
fail() {
  echo "$1" >&2
  exit 1
}

cmake --install "$build" --prefix "$work/installed" > /dev/null
mv "$work/installed" "$work/moved"
cp -r "$checkout/examples/cpp" "$work/example"
cd "$work"
cmake -S example -B build -DCMAKE_PREFIX_PATH="$work/moved" > /dev/null
cmake --build build --parallel 2

PLAIT_PLATFORM=cpu build/train > output || fail "$(cat output)"
build/partition >> output
cat output
# Only the names: libtorch may lie in a folder of Python's.
ldd build/train | awk '{ print $1 }' | grep -i python && fail "train links Python"
ldd build/partition | grep -E 'libtorch|libc10' && fail "partition links PyTorch"
awk '/^```/ { shown = /text/; next } shown' "$checkout/docs/cpp.md" | grep -vxFf output &&
  fail "docs/cpp.md shows the lines above, which the examples do not print"
exit 0
