#!/bin/sh
# Prints the Python to build and install with: $PYTHON, or else the first here that peerd supports.
[ -z "${PYTHON:-}" ] || exec echo "$PYTHON"
for candidate in python3 python3.13 python3.12 python3.11; do
    if "$candidate" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))' 2>/dev/null; then
        exec echo "$candidate"
    fi
done
echo "peerd needs Python 3.11, 3.12 or 3.13. Install one, or name it: make PYTHON=/path/to/python" >&2
exit 1
