#!/bin/sh
# Builds the llamacpp extra's wheel, without the parts that peerd does not load, in place of FOLDER's contents.
# Usage: scripts/build_llamacpp.sh cpu|cuda|metal|vulkan FOLDER. QUICK_BUILD=1 trades some speed for build time.
set -eu
cd "$(dirname "$0")/.."
backend=$1 folder=$2

case $backend in
    cpu) flags= ;;
    cuda) flags=-DGGML_CUDA=on ;;
    metal) flags=-DGGML_METAL=on ;;
    vulkan) flags=-DGGML_VULKAN=on ;;
    *) echo "There is no back end '$backend'. Choose cpu, cuda, metal or vulkan." >&2 && exit 1 ;;
esac
.venv/bin/python scripts/check_tools.py "$backend"

echo "Building llama.cpp for $backend, which takes several minutes."
rm -rf "$folder"
# pip's cache ignores CMAKE_ARGS, so it would hand back another back end's wheel, or hand on this one.
# ccache can recognise files in pip's temporary folder only by their relative paths.
export CMAKE_ARGS="$flags -DLLAVA_BUILD=off ${CMAKE_ARGS:-}" CCACHE_BASEDIR="${TMPDIR:-/tmp}"
exec .venv/bin/pip wheel --quiet --disable-pip-version-check --no-cache-dir --no-deps --wheel-dir "$folder" \
    --config-settings build-dir=build \
    --config-settings "cmake.args=-DCMAKE_PROJECT_llama.cpp_INCLUDE=$PWD/scripts/llamacpp.cmake" \
    "$(grep -o 'llama-cpp-python==[0-9.]*' pyproject.toml)"
