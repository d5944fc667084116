"""The `peerd` command."""

import contextlib
import os
import signal
import sys
from typing import NoReturn


def main() -> NoReturn:
    # Until the loop takes the signals over there is nothing to put in order, so they come before the imports.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: os._exit(0))
    from peerd.cli.serve import run_command

    status = run_command(sys.argv[1:])
    # A cancelled download or import may still hold a thread, which the interpreter's own exit would trip on.
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(status)


if __name__ == "__main__":
    main()
