"""Keeps on disk the tokenizer and other files that a model's metadata gives, which are slow to make."""

import atexit
import contextlib
import hashlib
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

import platformdirs

from peerd.engine.files.gguf import text_files
from peerd.engine.files.gguf.header import Header
from peerd.engine.files.memo import recall, remember, try_to_write
from peerd.engine.files.stamps import HashedFiles
from peerd.protocol.errors import SetupError


def kept_text_files(name: str, header: Header) -> HashedFiles:
    """Files that are missing or damaged are made again."""
    folder = (
        platformdirs.user_cache_path("peerd") / "tokenizers" / f"{header.hash.hex()}-{text_files.VERSION}"
    )
    key = f"text files {folder.name}"
    if kept := _intact(folder, recall(key, dict[str, str]) or {}):
        return kept
    made = text_files.text_files(name, header.metadata)
    hashes = {file: hashlib.sha256(data).hexdigest() for file, data in made.items()}
    remember(key, hashes)
    if kept := _write(folder, made, hashes):
        return kept
    with contextlib.suppress(OSError):  # A cache that is full or read-only stops no model on a disk.
        atexit.register(shutil.rmtree, spare := tempfile.mkdtemp(prefix="peerd-"), ignore_errors=True)
        if kept := _write(Path(spare), made, hashes):
            return kept
    raise SetupError(
        f"Cannot save the tokenizer of {name} in {folder.parent}. "
        "Make room on that disk, or set XDG_CACHE_HOME to a folder on another."
    )


def _write(folder: Path, made: Mapping[str, bytes], hashes: Mapping[str, str]) -> HashedFiles | None:
    for file, data in made.items():
        try_to_write(folder / file, data)
    return _intact(folder, hashes)


def _intact(folder: Path, hashes: Mapping[str, str]) -> HashedFiles | None:
    try:
        files = HashedFiles({file: folder / file for file in hashes})
    except OSError:
        return None
    return files if files.hashes == hashes else None
