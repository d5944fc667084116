"""The admin socket's requests, and the side that `swarmctl` uses. Only the folder's owner can reach it."""

import os
import shlex
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, TypeVar

import msgspec

from peerd.daemon.settings.peer_settings import FIRST_MODEL, default_state_dir
from peerd.daemon.state.folder import is_in_use
from peerd.protocol.errors import Unreachable
from peerd.protocol.requests.events import Error

Reply = TypeVar("Reply")
Command = Literal[
    "invite", "status", "sessions", "cancel", "drain", "pause", "resume", "stop", "serve", "remove", "approve"
]

SOCKET_NAME = "admin.sock"
_SOCKET_PATH_BYTES = 100  # systems allow 104 or 108
_ANSWER_SECONDS = 15
BEAT_SECONDS = 5
WITH_NAME = "with name"  # as the argument of `stop`, since an older swarmctl expects the bare id


class AdminRequest(msgspec.Struct, frozen=True):
    command: Command
    argument: str = ""


class AdminReply(msgspec.Struct, frozen=True):
    """One line of an answer. All but the last are notes, which are empty if there is nothing to say."""

    note: str | None = None
    result: msgspec.Raw = msgspec.Raw(b"null")
    error: Error | None = None


class Handover(msgspec.Struct, frozen=True):
    peer: str
    complete: bool  # False if some sessions were still running when the time was up
    name: str | None = None


class Stopped(msgspec.Struct, frozen=True):
    peer: str
    name: str | None = None


class Serving(msgspec.Struct, frozen=True):
    model: str
    followers: list[str]


@contextmanager
def socket_path(folder: Path) -> Iterator[str]:
    """A path to the folder's socket that is short enough to bind or connect to, however deep the folder."""
    if len(os.fsencode(folder / SOCKET_NAME)) <= _SOCKET_PATH_BYTES:
        yield str(folder / SOCKET_NAME)
        return
    with tempfile.TemporaryDirectory(dir="/tmp") as short:
        Path(short, "state").symlink_to(folder.absolute())
        yield f"{short}/state/{SOCKET_NAME}"


def ask_peer(
    folder: Path,
    command: Command,
    expected: type[Reply],
    argument: str = "",
    *,
    show: Callable[[str], None] = lambda _: None,
) -> Reply:
    try:
        with socket.socket(socket.AF_UNIX) as connection, socket_path(folder) as path:
            connection.settimeout(_ANSWER_SECONDS)
            connection.connect(path)
            connection.sendall(msgspec.json.encode(AdminRequest(command, argument)))
            connection.shutdown(socket.SHUT_WR)
            lines = connection.makefile("rb")
            while (reply := msgspec.json.decode(lines.readline(), type=AdminReply)).note is not None:
                if reply.note:
                    show(reply.note)
    except PermissionError:
        raise Unreachable(
            f"the state folder {folder} belongs to another user; run this as that user"
        ) from None
    except (OSError, msgspec.DecodeError):
        if is_in_use(folder):
            raise Unreachable(
                f"the peer of {folder} is starting, stopping or frozen; try again shortly"
            ) from None
        raise Unreachable(f"no peer is running with the state folder {folder}. {_ways_in(folder)}") from None
    if reply.error is not None:
        raise reply.error.exception()
    return msgspec.json.decode(reply.result, type=expected)


def _ways_in(folder: Path) -> str:
    peerd = "peerd" if folder == default_state_dir() else shlex.join(["peerd", "--state-dir", str(folder)])
    if os.path.exists(folder / "state.json"):
        return f"Start it again with `{peerd}`."
    return (
        f"Start a swarm with a model, as in `{peerd} {FIRST_MODEL}`, or join one with `{peerd} --pair`. "
        "To reach another peer, give its --state-dir, or --join and the invite from its `swarmctl invite`."
    )
