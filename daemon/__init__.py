"""One peer put together. `run_peer` runs one inside a program; see `docs/client.md`.

    settings/  flags, variables and the config file
    state/     the state folder
    admin/     the socket for the peer's owner
    gateway/   HTTP

`peer.py` starts and stops it all. The daemon may import `actors`, `engine`, `network` and `protocol`.
"""

from typing import TYPE_CHECKING, Any

from peerd.protocol.errors import SetupError

if TYPE_CHECKING:
    from peerd.daemon.embedded import Peer, run_peer

__all__ = ["Peer", "SetupError", "run_peer"]


def __getattr__(name: str) -> Any:
    # `swarmctl` imports this package for the admin socket, and should not wait for the engine and libp2p.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from peerd.daemon import embedded

    return getattr(embedded, name)
