"""A service's file, which is replaced only while it is as it was written."""

import hashlib
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from peerd.protocol.errors import InvalidRequest, SetupError

_SEAL = "Written by `swarmctl service`, which keeps this file once it is edited. Format 1, checksum "


@dataclass(frozen=True)
class Unit:
    file: Path
    body: str
    comment: str  # a line of comment, with {} for its text
    start: list[list[str]]  # commands, which also put a changed file into effect
    log: list[str]

    @property
    def text(self) -> str:
        return self._sealed(self.body)

    def _sealed(self, body: str) -> str:
        checksum = hashlib.sha256(body.encode()).hexdigest()[:16]
        return body + self.comment.format(_SEAL + checksum) + "\n"

    def write(self) -> None:
        """Only its owner can read the file, since variables may hold keys."""
        try:
            if os.path.lexists(self.file) and not self._is_untouched():
                raise InvalidRequest(
                    f"{self.file} was edited or written by hand, so it is left as it is. "
                    "Move it away and try again, or see the new one with --print."
                )
            self.file.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.file.parent, prefix=".") as folder:
                (draft := Path(folder, "draft")).touch(0o600)
                draft.write_bytes(self.text.encode())
                draft.replace(self.file)
        except OSError as error:
            raise SetupError(f"cannot write {self.file}: {error.strerror}. --print shows the unit.") from None

    def _is_untouched(self) -> bool:
        if self.file.is_symlink():  # masked, or kept elsewhere
            return False
        text = self.file.read_bytes().decode(errors="replace")
        return text == self._sealed(text[: text.rfind("\n", 0, -1) + 1])
