"""The small files of a safetensors model that the swarm describes."""

import hashlib
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from huggingface_hub import errors, utils

from peerd.engine.files.disk.freeing import make_room
from peerd.engine.files.disk.records import small_files_folder
from peerd.engine.files.hub import HubModel
from peerd.engine.files.memo import try_to_write
from peerd.engine.files.shared.copies import after_members
from peerd.engine.files.shared.members import Members, stocks_of
from peerd.engine.files.shared.patience import patiently
from peerd.engine.files.sources import Folder, Source
from peerd.protocol import limits
from peerd.protocol.engine import OnProgress
from peerd.protocol.errors import SetupError
from peerd.protocol.membership.stock import MemberLost, Piece
from peerd.protocol.model import REVISION, Manifest

_TRIES = 2  # at each member


class SharedSource:
    """It gathers them in one folder, as transformers wants. Weight files come from the origin alone."""

    original = None

    def __init__(self, manifest: Manifest, members: Members) -> None:
        self.name, self.revision = manifest.name, manifest.revision
        self.files = frozenset(manifest.all_files)
        self.origin = _origin(manifest)
        self._manifest = manifest
        self._members = members

    def has(self, file: str) -> bool:
        """What lies at another peer's path is not known to be the same, so members come first."""
        return isinstance(self.origin, HubModel) and self.origin.has(file)

    def fetch(self, file: str, progress: OnProgress) -> Path:
        if file.endswith(".safetensors"):
            return self._from_origin(file, progress)
        path, sha256 = small_files_folder(self._manifest) / file, self._manifest.all_files[file]
        with suppress(OSError):
            if _sha256(path.read_bytes()) == sha256:
                return path
        data = patiently(lambda: self._read(file, sha256, progress), self._members, self._manifest, progress)
        make_room(len(data), file)
        if not try_to_write(path, data):
            raise SetupError(
                f"Cannot save {file} in {path.parent}. "
                "Make room on that disk, or set XDG_CACHE_HOME to a folder on another."
            )
        return path

    def weights_hash(self, file: str, progress: OnProgress) -> str:
        return self._manifest.files.get(file, "")

    def sizes(self, files: Collection[str], progress: OnProgress) -> dict[str, int]:
        return self.origin.sizes(files, progress) if self.origin else {}

    def _read(self, file: str, sha256: str, progress: OnProgress) -> bytes:
        if self.has(file) or (data := self._from_members(file, sha256, progress)) is None:
            with after_members(self._manifest, file):
                if _sha256(data := self._from_origin(file, progress).read_bytes()) != sha256:
                    raise SetupError(f"The {file} of {self.name} here differs from the swarm's.")
        return data

    def _from_origin(self, file: str, progress: OnProgress) -> Path:
        if self.origin is None:
            raise SetupError(f"There is no folder {self.name} on this machine.")
        return self.origin.fetch(file, progress)

    def _from_members(self, file: str, sha256: str, progress: OnProgress) -> bytes | None:
        stocks = stocks_of(self._members, sha256, progress)
        for peer in [
            peer for peer, stock in stocks.items() if stock.size <= limits.SMALL_FILE_BYTES
        ] * _TRIES:
            data = bytearray()
            with suppress(MemberLost), self._members.connect(peer, sha256) as read:
                for chunk in read([Piece(0, stocks[peer].size)]):
                    data += chunk
                    progress(f"Fetching {file} from 1 peer", len(data), stocks[peer].size)
            if _sha256(data) == sha256:
                return bytes(data)
        return b"" if sha256 == _sha256(b"") else None


def _origin(manifest: Manifest) -> Source | None:
    with suppress(OSError, errors.HFValidationError):
        if manifest.revision is None:
            return Folder(Path(manifest.name), manifest.name, None, manifest)
        utils.validate_repo_id(manifest.name)  # type: ignore[attr-defined]
        if re.fullmatch(REVISION, manifest.revision):
            return HubModel(manifest.name, manifest.revision, manifest.all_files, manifest.all_files)
    return None


def _sha256(data: bytes | bytearray) -> str:
    return hashlib.sha256(data).hexdigest()
