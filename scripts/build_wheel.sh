#!/bin/sh
# Builds dist/, which installs without a compiler on machines of this system and processor.
set -eu
cd "$(dirname "$0")/.."

python=$(scripts/find_python.sh)
"$python" scripts/check_tools.py --without-gmp
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
trap 'exit 130' INT TERM

echo "Building peerd's wheel, which takes a few minutes."
"$python" -m venv "$work/tools"
PATH="$work/tools/bin:$PATH"
pip install --quiet --disable-pip-version-check --no-compile build 'setuptools>=77' \
    'auditwheel; sys_platform == "linux"' 'patchelf; sys_platform == "linux"'

# A wheel is built from its source package, which holds nothing that earlier builds left in the checkout.
cp -R scripts/fastecdsa "$work"
for project in . "$work/fastecdsa"; do
    PEERD_REQUIRE_KERNEL=1 pyproject-build --no-isolation --outdir "$work/built" "$project" >"$work/log" 2>&1 ||
        { tail -n 40 "$work/log" >&2 && exit 1; }
done

mkdir -p dist
rm -f dist/peerd-*.whl dist/fastecdsa-*.whl
mv "$work"/built/fastecdsa-*.whl dist
if [ "$(uname)" = Linux ]; then
    # Tags it with the oldest C and C++ libraries that have every symbol it uses.
    auditwheel repair --wheel-dir dist "$work"/built/peerd-*.whl >"$work/log" 2>&1 ||
        { cat "$work/log" >&2 && exit 1; }
else
    mv "$work"/built/peerd-*.whl dist
fi

echo "Copy dist/ to each machine, and there run:"
echo "    uv tool install --python 3.11 --torch-backend auto -f dist" dist/peerd-*.whl
