"""The `swarmctl` command."""

import io
import os
import sys
from typing import NoReturn


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model writes characters that not every locale has
    try:
        from peerd.cli.commands.group import run_command

        status = run_command(sys.argv[1:])
        sys.stdout.flush()
    except KeyboardInterrupt:  # during the imports; later ones are handled in order
        if "--json" in sys.argv:
            print('{"type": "error", "code": "cancelled", "message": "interrupted", "closed": []}')
        status = 130
    except BrokenPipeError:  # as in `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 1
    sys.exit(status)


if __name__ == "__main__":
    main()
