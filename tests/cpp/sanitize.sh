#!/bin/sh
# Runs the C++ tests under AddressSanitizer and UBSan, and the runtime's under ThreadSanitizer.
set -eu
run() {
  folder=build/sanitize-$1
  cmake -S . -B "$folder" -G Ninja -DPLAIT_TESTS=ON -DPLAIT_SANITIZE="$2" -DPython_EXECUTABLE="$PWD/.venv/bin/python"
  shift 2
  cmake --build "$folder" --target "$@"
  for tests in "$@"; do
    # ThreadSanitizer cannot start if the kernel scatters the address space too widely.
    setarch --addr-no-randomize "$folder/tests/cpp/$tests"
  done
}
run address address,undefined compiler_tests runtime_tests
# PyTorch's libraries are not instrumented, so the synchronisation inside them cannot be seen.
export TSAN_OPTIONS="halt_on_error=1 ignore_noninstrumented_modules=1"
run thread thread runtime_tests
