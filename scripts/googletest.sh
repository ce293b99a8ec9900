#!/bin/sh
# Usage: googletest.sh check|install
#
# Succeeds if the compiler finds GoogleTest. `install` first tries apt-get, where that needs no password.

found() {
  echo '#include <gtest/gtest.h>' | ${CXX:-c++} -std=c++20 -E -x c++ - > /dev/null 2>&1
}

found && exit 0
[ "$1" = install ] || exit 1
if [ "$(id -u)" = 0 ] && command -v apt-get > /dev/null; then
  apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq libgtest-dev
  found && exit 0
fi
echo "The C++ tests need GoogleTest, which is missing. On Debian or Ubuntu: sudo apt-get install libgtest-dev" >&2
exit 1
