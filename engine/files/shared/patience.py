"""Waits for a member that is briefly away or busy, where nothing else can supply a file."""

import time
from collections.abc import Callable
from typing import TypeVar

from peerd.engine.files.disk.freeing import OverLimit
from peerd.engine.files.shared.members import Members
from peerd.protocol.engine import OnProgress
from peerd.protocol.errors import SetupError
from peerd.protocol.model import Manifest

T = TypeVar("T")

_PAUSE_SECONDS = 1.0


def patiently(attempt: Callable[[], T], members: Members, manifest: Manifest, progress: OnProgress) -> T:
    """`attempt` asks the members, then the place that the model's name leads to."""
    while True:
        try:
            return attempt()
        except SetupError as error:
            if isinstance(error, OverLimit) or not members.awaits(manifest.all_files.values()):
                raise
        progress(f"Waiting for a peer that has {manifest.name}", 0, 0)
        time.sleep(_PAUSE_SECONDS)
