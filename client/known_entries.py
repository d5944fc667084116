"""A swarm's entries as last seen, in the user's cache folder, so that an invite outlives its issuer."""

import contextlib
import hashlib
import os
import uuid
from collections.abc import Sequence
from pathlib import Path

import msgspec
import platformdirs

from peerd.protocol.membership.contact import Contact

# Each one costs a dial while the issuer is away.
_KEPT = 4


def recall_entries(key: bytes) -> list[Contact]:
    try:
        return msgspec.json.decode(_path(key).read_bytes(), type=list[Contact])
    except (OSError, msgspec.DecodeError):
        return []


def remember_entries(key: bytes, entries: Sequence[Contact]) -> None:
    path, kept = _path(key), list(entries[:_KEPT])
    if kept != recall_entries(key):
        draft = path.with_suffix(f".{uuid.uuid4().hex}")
        with contextlib.suppress(OSError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            draft.write_bytes(msgspec.json.encode(kept))
            os.replace(draft, path)


def _path(key: bytes) -> Path:
    return platformdirs.user_cache_path("peerd") / "entries" / hashlib.sha256(b"entries" + key).hexdigest()
