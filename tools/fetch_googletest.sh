#!/usr/bin/env bash
# Puts GoogleTest's source in the folder $1. Installs nothing, and needs no root.
set -euo pipefail
target=$(realpath -m "$1")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir -p "$(dirname "$target")"

from_debian() {
  local apt=(apt-get -qq -o "Dir::State::Lists=$scratch/lists" -o "Dir::Cache=$scratch/cache"
             -o "APT::Sandbox::User=$(id -un)")
  mkdir -p "$scratch/lists/partial" "$scratch/cache"
  "${apt[@]}" update || true  # one source that is down need not be the one that has it
  (cd "$scratch" && "${apt[@]}" download googletest && dpkg -x googletest_*.deb unpacked) &&
    mv "$scratch/unpacked/usr/src/googletest" "$target"
}

if [ -d /usr/src/googletest ]; then
  cp -r /usr/src/googletest "$target"
elif ! { command -v apt-get >/dev/null && from_debian; }; then
  git clone --quiet --depth 1 --branch v1.17.0 https://github.com/google/googletest "$target"
fi
