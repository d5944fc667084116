#!/bin/sh
# Makes .venv with peerd installed from this checkout. Usage: scripts/setup.sh [dev [BACKEND]]
# With dev it also builds llama.cpp, for the CPU or for BACKEND, unless the one in .venv has that already.
set -eu
cd "$(dirname "$0")/.."

python=$(scripts/find_python.sh)
"$python" scripts/check_tools.py ${2:-}
[ -x .venv/bin/pip ] || "$python" -m venv .venv
echo "Installing peerd into .venv. The first time takes a few minutes."

backend=${2:-cpu} building=
release=$(sed -n 's/.*llama-cpp-python==\([0-9.]*\).*/\1/p' pyproject.toml)
if [ $# != 0 ] && ! grep -qs "libggml-$backend" .venv/lib/*/site-packages/llama_cpp_python-"$release".dist-info/RECORD; then
    scripts/build_llamacpp.sh "$backend" ".venv/wheels/$backend" &
    building=$!
    trap 'kill $building 2>/dev/null' EXIT # Ctrl-C does not reach a script's background jobs
    trap 'exit 130' INT TERM
fi
.venv/bin/pip install --quiet --constraint constraints.txt --editable ".${1:+[$1]}"
if [ -n "$building" ]; then
    wait $building
    trap - EXIT
    .venv/bin/pip uninstall --quiet --quiet --yes llama-cpp-python # pip would take any back end's for this one
    .venv/bin/pip install --quiet --constraint constraints.txt ".venv/wheels/$backend"/*.whl
fi

# mypy and editors don't follow the folder mapping in pyproject.toml, so they get links that spell it out.
mkdir -p .venv/src/peerd
for marker in */py.typed; do
    ln -sfn "../../../${marker%/*}" ".venv/src/peerd/${marker%/*}"
done
ln -sfn "$(.venv/bin/python -c 'import trio; print(trio.__path__[0])')" .venv/src/trio

.venv/bin/python -c '
from peerd.engine import native
if not native.variants():
    print("The native kernel could not be built, so blocks will run on transformers, which is slower.")
    print("To see why: .venv/bin/pip install --verbose --no-deps --editable .")
'
