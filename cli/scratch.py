"""A temporary folder that goes away even if its owner is killed."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from peerd.protocol.errors import SetupError

_KEEPER = """
import os, sys, tempfile
with tempfile.TemporaryDirectory(prefix=sys.argv[1]) as folder:
    os.write(1, os.fsencode(folder))
    os.close(1)
    os.read(0, 1)
"""


class Scratch(NamedTuple):
    path: Path
    lease: int  # the folder stays while any process has this descriptor open


@contextmanager
def scratch_folder(prefix: str) -> Iterator[Scratch]:
    """A small process makes the folder and removes it. Leaving the block waits for that."""
    command = [sys.executable, "-I", "-S", "-c", _KEEPER, prefix]
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True
    ) as keeper:
        assert keeper.stdin is not None and keeper.stdout is not None
        if not (path := os.fsdecode(keeper.stdout.read())):
            raise SetupError("cannot make a temporary folder. Set TMPDIR to a folder with room.")
        yield Scratch(Path(path), keeper.stdin.fileno())
