"""The options of a peer's last start that worked, in a private file of its state folder."""

import os
import tempfile
from pathlib import Path
from typing import Any

import msgspec

from peerd.protocol.errors import DECODE_ERRORS, SetupError

FORMAT = 1
FILE_NAME = "options.json"


class LastRun(msgspec.Struct, frozen=True):
    format: int
    options: dict[str, Any] = {}  # from flags and variables, as a config file would give them
    config: str | None = None  # only its path, so that what is deleted there does not linger
    model: str | None = None  # the digest of the model that the peer started with


class _Versioned(msgspec.Struct):
    format: int


def read_last_run(folder: Path) -> LastRun | None:
    file = folder / FILE_NAME
    try:
        data = file.read_bytes()
        if (written := msgspec.json.decode(data, type=_Versioned).format) > FORMAT:
            raise SetupError(f"{file} has format {written}, and this peerd reads up to {FORMAT}.")
        return msgspec.json.decode(data, type=LastRun)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise SetupError(f"cannot read {file}: {error.strerror}.") from None
    except DECODE_ERRORS as error:
        raise SetupError(f"{file} is damaged: {error}.") from None


def write_last_run(folder: Path, run: LastRun) -> None:
    """Raises `OSError`, and then leaves the earlier file as it was."""
    data = msgspec.json.format(msgspec.json.encode(run))
    descriptor, draft = tempfile.mkstemp(dir=folder, prefix=FILE_NAME)  # for its owner alone
    try:
        with open(descriptor, "wb") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(descriptor)
        os.replace(draft, folder / FILE_NAME)
    finally:
        Path(draft).unlink(missing_ok=True)
