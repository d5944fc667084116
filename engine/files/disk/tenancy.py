"""What the running peers of this machine use, so that none of it is freed, and how much they may store.

Each lists keys in a file that it keeps locked. It is the process's, like the disk, and no loader's argument.
"""

import fcntl
import threading
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TextIO

import platformdirs


class _Tenant:
    def __init__(self, limit: int | None) -> None:
        self.limit = limit
        self.keys: set[str] = set()
        self.file: TextIO | None = None  # None if the cache cannot be written


_tenants: list[_Tenant] = []
_threads = threading.RLock()


def cache_folder() -> Path:
    return platformdirs.user_cache_path("peerd")


@contextmanager
def tenancy(limit: int | None = None) -> Iterator[None]:
    """Inside it, `use` protects files, and what peerd stores is kept within `limit` bytes."""
    tenant, path = _Tenant(limit), cache_folder() / "in-use" / f"1-{uuid.uuid4().hex}"
    with ExitStack() as stack:
        with _locked(), suppress(OSError):
            tenant.file = stack.enter_context(path.open("a"))
            stack.callback(path.unlink, missing_ok=True)
            fcntl.flock(tenant.file, fcntl.LOCK_EX)
        _tenants.append(tenant)
        try:
            yield
        finally:
            tenant.file = None
            _tenants.remove(tenant)


def limit() -> int | None:
    return min((tenant.limit for tenant in _tenants if tenant.limit is not None), default=None)


def use(*keys: str) -> None:
    """Comes before looking whether the file is there."""
    for tenant in list(_tenants):
        if not tenant.keys.issuperset(keys):
            with _locked():
                new = set(keys) - tenant.keys
                tenant.keys |= new
                _write(tenant, new)


def release(prefixes: tuple[str, ...]) -> None:
    for tenant in list(_tenants):
        with _locked():
            tenant.keys = {key for key in tenant.keys if not key.startswith(prefixes)}
            _write(tenant, tenant.keys, afresh=True)


@contextmanager
def keys_in_use() -> Iterator[set[str]]:
    """Nobody begins to use another inside the block."""
    with _locked():
        keys = {key for tenant in _tenants for key in tenant.keys}
        for path in (cache_folder() / "in-use").glob("1-*"):
            with suppress(FileNotFoundError), path.open() as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    path.unlink()  # of a peer that was killed
                except OSError:
                    keys.update(file.read().splitlines())
        yield keys


def _write(tenant: _Tenant, keys: set[str], *, afresh: bool = False) -> None:
    if file := tenant.file:
        with suppress(OSError, ValueError):  # a full disk, or a load that has outlived its peer
            if afresh:
                file.truncate(0)
            file.writelines(f"{key}\n" for key in keys)
            file.flush()


@contextmanager
def _locked() -> Iterator[None]:
    with _threads, ExitStack() as stack:
        with suppress(OSError):  # a cache that is read-only, or without locks
            (folder := cache_folder() / "in-use").mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context((folder / "lock").open("a")), fcntl.LOCK_EX)
        yield
