"""The lock on the disk's records, which `swarmctl rm` may hold for long."""

import trio

from peerd.daemon import run_peer
from peerd.engine.files.disk import tenancy


async def test_a_peer_never_waits_for_it_on_the_loop(tiny_model, monkeypatch):
    on_loop, locked = set(), tenancy._locked

    def noting():
        on_loop.add(trio.lowlevel.in_trio_run())
        return locked()

    monkeypatch.setattr(tenancy, "_locked", noting)
    async with run_peer(tiny_model, listen="127.0.0.1:0", max_length=64):
        pass
    assert on_loop == {False}
