"""Whether inference is running, to which transfers yield."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import trio

from peerd.protocol.errors import SwarmError
from peerd.protocol.membership.records import PeerRecord
from peerd.protocol.wire.links import Network, ask
from peerd.protocol.wire.messages import DHT_SERVICE, GetRecord, View

_LOOK_SECONDS = 0.25
_LINGER_SECONDS = 5.0  # An agent's next request follows soon.


class Activity:
    """Only legs count, since sessions may be waiting for the very weights."""

    def __init__(self, network: Network) -> None:
        self.live: Callable[[], Sequence[PeerRecord]] = tuple  # until the DHT runs
        self._network = network
        self._loop = trio.lowlevel.current_trio_token()
        self._looked = self._seen = -math.inf

    def is_busy(self) -> bool:
        """Off the loop."""
        if (now := time.monotonic()) > self._looked + _LOOK_SECONDS:
            self._looked = now
            if trio.from_thread.run(self._has_legs, trio_token=self._loop):
                self._seen = now
        return now < self._seen + _LINGER_SECONDS

    async def _has_legs(self) -> bool:
        network = self._network
        records = [record for record in self.live() if record.peer != network.peer]
        with suppress(SwarmError):
            records += (await ask(network, network.contact, DHT_SERVICE, GetRecord(), View)).live
        return any(load.legs for record in records for load in record.spans)
