"""Whole weight files that this machine happens to have, and what to say when nobody has one."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from peerd.engine.files.hub_cache import blob_of
from peerd.engine.files.memo import known_copy
from peerd.protocol.errors import SetupError
from peerd.protocol.model import Manifest


def copy_here(manifest: Manifest, sha256: str) -> Path | None:
    """One that peerd has hashed before, or that the Hub's cache holds. Its user still checks it."""
    return known_copy(sha256) or (
        blob_of(manifest.name.partition(":")[0], sha256) if manifest.revision else None
    )


@contextmanager
def after_members(manifest: Manifest, what: str) -> Iterator[None]:
    """Around a try at the place that the model's name leads to."""
    try:
        yield
    except SetupError as error:
        way = f"run `swarmctl pull {manifest.name}` at one that reaches the Hub"
        way = way if manifest.revision else "start one that has it"
        error.args = (f"{error} No other peer that can be reached offers {what}; you could also {way}.",)
        raise
