#!/bin/sh
# Runs the C++ tests, and the Python tests of the recorder and of several processes, under AddressSanitizer with UBSan
# and under ThreadSanitizer. The arguments choose among "address" and "thread".
set -eu
packages_of() { "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }
export OMP_NUM_THREADS=1

run() {
  folder=$PWD/build/sanitize-$1
  # An environment with the same packages, and this build of plait.
  .venv/bin/python -m venv --clear --without-pip "$folder/env"
  site=$(packages_of "$folder/env/bin/python")
  find "$(packages_of .venv/bin/python)" -mindepth 1 -maxdepth 1 ! -name '*plait*' ! -name __pycache__ \
    -exec ln -s -t "$site" {} +
  .venv/bin/pip install --quiet --no-build-isolation --no-deps --target "$site" \
    -Cbuild-dir="$folder" -Cbuild.targets="_C;compiler_tests;runtime_tests" -Cinstall.strip=false \
    -Ccmake.define.PLAIT_TESTS=ON -Ccmake.define.PLAIT_SANITIZE="$2" .
  # ThreadSanitizer cannot start if the kernel scatters the address space too widely.
  for tests in compiler_tests runtime_tests; do setarch --addr-no-randomize "$folder/tests/cpp/$tests"; done
  setarch --addr-no-randomize env \
    LD_PRELOAD="$(g++ -print-file-name="$3") $(g++ -print-file-name=libstdc++.so)" \
    "$folder/env/bin/python" -m pytest --capture=sys -k "not memory and not workspace and not address_space" \
    $(printf 'tests/python/test_%s.py ' ending failures hidden_costs loader per_device processes $4)
}

for sanitizer in ${*:-address thread}; do
  if [ "$sanitizer" = address ]; then
    # Python and PyTorch keep memory until the process ends.
    ASAN_OPTIONS=detect_leaks=0 run address address,undefined libasan.so "annotations auto compile hard_cases"
  else
    # PyTorch's libraries are not instrumented, so the synchronisation inside them cannot be seen.
    TSAN_OPTIONS="halt_on_error=1 ignore_noninstrumented_modules=1" run thread thread libtsan.so ""
  fi
done
