"""A safetensors file as pieces."""

from pathlib import Path

from peerd.engine.files.memo import hash_and_show, note_copy, recall, remember
from peerd.engine.files.pieces.piece import PieceHasher, WholeFile
from peerd.engine.files.weights import read_header
from peerd.protocol.engine import OnProgress


def hash_shard(path: Path, progress: OnProgress) -> tuple[str, WholeFile]:
    """Its SHA-256 and its pieces' hashes, from one reading, which is remembered."""
    header = read_header(path)
    key = f"shard {path.resolve()} {tuple(header.stamp)}"
    if (known := recall(key, tuple[str, list[bytes]])) is None:
        hasher = PieceHasher(header.pieces)
        remember(key, known := (hash_and_show(path, header.stamp, hasher.update, progress), hasher.hashes))
    note_copy(known[0], path)
    return known[0], WholeFile(path, dict(zip(header.pieces, known[1], strict=True)))
