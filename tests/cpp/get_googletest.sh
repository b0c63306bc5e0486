#!/bin/sh
# Installs Debian's GoogleTest if there is none and that is possible. Otherwise CMake downloads it.
set -eu
if echo '#include <gtest/gtest.h>' | g++ -std=c++20 -x c++ -E - > /dev/null 2>&1; then exit 0; fi
if [ "$(id -u)" = 0 ] && command -v apt-get > /dev/null; then
  apt-get update -qq
  apt-get install -y -qq libgtest-dev
fi
