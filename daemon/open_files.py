"""Shares the process's file descriptors out, so that no crowd of callers can take the last one."""

import resource
from contextlib import suppress

from peerd.protocol import limits

# The most that macOS grants, where the hard limit reads as unlimited.
WANTED_FILES = 10240
# For weights, the state folder, the admin socket, late imports and a GPU's driver.
RESERVED_FILES = 96
FEWEST_CONNECTIONS = 8


def raise_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if _finite(soft) < _finite(hard):
        with suppress(ValueError, OSError):  # `affordable` then makes do with the old one
            resource.setrlimit(resource.RLIMIT_NOFILE, (_finite(hard), hard))


def affordable(connections: int) -> int:
    """Under a low limit, the swarm's connections and the gateway's shrink in proportion."""
    spare = _file_limit() - RESERVED_FILES
    share = connections * spare // (limits.CONNECTIONS + limits.HTTP_CONNECTIONS)
    return min(connections, max(FEWEST_CONNECTIONS, share))


def advice_on_files() -> dict[str, str]:
    """For a log line about a lack of connections, if the limit is to blame."""
    enough = RESERVED_FILES + limits.CONNECTIONS + limits.HTTP_CONNECTIONS
    if (limit := _file_limit()) >= enough:
        return {}
    how = "`ulimit -n`, or LimitNOFILE under systemd"
    return {"advice": f"raise the limit on open files from {limit} to {enough} with {how}"}


def _file_limit() -> int:
    return _finite(resource.getrlimit(resource.RLIMIT_NOFILE)[0])


def _finite(limit: int) -> int:
    return WANTED_FILES if limit == resource.RLIM_INFINITY else min(limit, WANTED_FILES)
