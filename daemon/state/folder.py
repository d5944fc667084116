"""The state folder: a peer's identity and its swarm, private, locked and written atomically."""

import errno
import fcntl
import os
import secrets
import shlex
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, Annotated

import msgspec

from peerd.protocol.errors import DECODE_ERRORS, SetupError
from peerd.protocol.membership.contact import Address, Contact
from peerd.protocol.membership.keys import Key, KeyHistory, Keys
from peerd.protocol.membership.records import DefaultModel
from peerd.protocol.model import Manifest

FORMAT = 1


class Membership(msgspec.Struct, frozen=True):
    key: Key
    manifest: Manifest  # of this peer's model
    contacts: tuple[Contact, ...] = ()
    quantization: str = "none"
    default: DefaultModel | None = None
    others: tuple[Manifest, ...] = ()  # of the swarm's other models
    history: KeyHistory = KeyHistory()
    names: dict[str, str] = {}  # of the contacts, by id

    @property
    def keys(self) -> Keys:
        return Keys(self.key, self.history)

    def with_keys(self, keys: Keys) -> "Membership":
        return msgspec.structs.replace(self, key=keys.key, history=keys.history)


class State(msgspec.Struct, frozen=True):
    format: int
    secret: Key
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)] | None = None
    swarm: Membership | None = None
    addresses: tuple[Address, ...] = ()  # where a copy of this folder can find the original


class _Versioned(msgspec.Struct):
    format: int


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


class StateFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = path / "state.json"
        self._writing = threading.RLock()
        self._keys: Keys | None = None  # if they have changed in this run
        self.state = self._read() if self._file.exists() else State(FORMAT, secrets.token_bytes(32))

    def _read(self) -> State:
        data = self._file.read_bytes()
        try:
            written = msgspec.json.decode(data, type=_Versioned).format
            if written > FORMAT:
                raise SetupError(
                    f"{self._file} has format {written}, and this peerd reads up to {FORMAT}. "
                    "Upgrade peerd, or give another --state-dir."
                )
            return msgspec.json.decode(data, type=State)
        except DECODE_ERRORS as error:
            raise SetupError(
                f"{self._file} is damaged: {error}. Restore it, or move it away to start as a new peer."
            ) from None

    def save(self, *, port: int, swarm: Membership, addresses: tuple[Address, ...]) -> None:
        with self._writing:
            swarm = swarm.with_keys(self._keys) if self._keys else swarm
            self._change(port=port, swarm=swarm, addresses=addresses)

    def save_keys(self, joined: Membership, keys: Keys) -> None:
        """A peer that is still joining writes only if its invite would no longer let it start again."""
        with self._writing:
            if (saved := self.state.swarm) and saved.key in keys.known:
                self._change(swarm=saved.with_keys(keys))
            elif keys.key != joined.key:
                self._change(swarm=joined.with_keys(keys))
            self._keys = keys

    def renew_identity(self) -> None:
        self._change(secret=secrets.token_bytes(32), addresses=())

    def _change(self, **changes: object) -> None:
        with self._writing:
            old, new = self.state, msgspec.structs.replace(self.state, format=FORMAT, **changes)
            if old.swarm and new.swarm and old.swarm.key not in new.swarm.keys.known:
                self._write(self.path / "state.previous.json", old)  # it may be the only copy of that key
            if new != old:
                self._write(self._file, new)
                self.state = new

    def _write(self, file: Path, state: State) -> None:
        draft = file.with_suffix(".new")
        try:
            with open(draft, "wb", opener=_private) as stream:
                stream.write(msgspec.json.format(msgspec.json.encode(state)))
                stream.flush()
                os.fsync(stream.fileno())
            draft.replace(file)
        except OSError as error:
            with suppress(OSError):
                draft.unlink()
            raise _unusable(self.path, error) from None


def _unusable(path: Path, error: OSError) -> SetupError:
    advice = "Free some space, or give" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Give"
    return SetupError(
        f"cannot use the state folder {path}: {error.strerror}. {advice} another with --state-dir."
    )


def _try_lock(lock: IO[str], kind: int) -> bool:
    try:
        fcntl.flock(lock, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_in_use(path: Path) -> bool:
    try:
        with open(path / "lock") as lock:
            return not _try_lock(lock, fcntl.LOCK_SH)
    except OSError:
        return False


@contextmanager
def open_state_folder(path: Path) -> Iterator[StateFolder]:
    """The system drops the lock with the process, so a killed peer leaves none behind."""
    with ExitStack() as stack:
        try:
            made = [folder for folder in (path, *path.parents) if not folder.exists()]
            stack.callback(_remove_if_empty, made)
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not any(path.iterdir()):
                path.chmod(0o700)  # a folder that also holds other things keeps its owner's choice
            lock = stack.enter_context(open(path / "lock", "a+", opener=_private))
            _take(lock, path)
            stack.callback(_remove_lock_of_no_state, path)
            folder = StateFolder(path)
            # A new peer learns of a full disk now, not after loading. One that returns can do without.
            with suppress(OSError) if folder.state.swarm else nullcontext():
                lock.truncate(0)
                os.write(lock.fileno(), str(os.getpid()).encode())
        except OSError as error:
            raise _unusable(path, error) from None
        yield folder


def _remove_if_empty(folders: list[Path]) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()


def _remove_lock_of_no_state(path: Path) -> None:
    with suppress(OSError):
        if not (path / "state.json").exists():
            (path / "lock").unlink()


def _take(lock: IO[str], path: Path) -> None:
    # `is_in_use` holds a shared lock for an instant, which is worth waiting out. A peer's is exclusive.
    while not _try_lock(lock, fcntl.LOCK_EX):
        if is_in_use(path):
            lock.seek(0)
            raise SetupError(
                f"the state folder {path} is in use by another peerd (process {lock.read(20) or 'unknown'}). "
                "Give this peer its own with --state-dir, or stop the other with "
                f"`swarmctl stop --state-dir {shlex.quote(str(path))}`."
            )
        time.sleep(0.01)
    if os.fstat(lock.fileno()).st_nlink == 0:  # holding it would keep nobody out
        raise SetupError(f"another peerd has just failed to start in {path}. Try again.")
