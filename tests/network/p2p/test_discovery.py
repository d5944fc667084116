import contextlib
import signal

import trio

from peerd.network.identity import new_secret
from peerd.network.p2p import discovery
from tests.network.p2p.helpers import assert_works, client, connect, contact, echo_process, server


async def test_a_third_peer_is_found_through_one_and_clients_never_are():
    async with server() as hub, server() as first, server() as second, client() as visitor:
        for dialling in (first, second, visitor):
            await connect(dialling, hub)
        assert await visitor.discover("model") == []
        assert await first.discover("model") == []
        assert await second.discover("model") == [contact(first)]
        await hub.discover("model")
        found = await first.discover("model")
        assert len(found) == 2
        assert set(found) == {contact(hub), contact(second)}
        assert await first.discover("another model") == []


async def test_a_peer_that_was_only_dialled_asks_afresh_each_time():
    async with server() as early, server() as late:
        await early.discover("model")
        assert await late.discover("model") == []
        await connect(early, late)
        assert await late.discover("model") == [contact(early)]


async def test_a_peer_that_moved_is_found_at_its_new_address():
    secret = new_secret()
    async with server() as hub, server() as watcher:
        await connect(watcher, hub)
        for _ in range(2):
            async with server(secret=secret) as mover:
                await connect(mover, hub)
                await mover.discover("model")
                assert await watcher.discover("model") == [contact(mover)]


async def test_twenty_dead_offers_do_not_shut_a_newcomer_out():
    async with server() as hub, server() as watcher:
        for _ in range(21):
            async with server() as passing:
                await connect(passing, hub)
                await passing.discover("model")
        await connect(watcher, hub)
        assert contact(passing) in await watcher.discover("model")


async def test_offers_that_are_not_renewed_are_forgotten(monkeypatch):
    async with server() as hub:
        async with server() as passing:
            await connect(passing, hub)
            await passing.discover("model")
        assert await hub.discover("model") == [contact(passing)]
        monkeypatch.setattr(discovery, "_OFFER_SECONDS", 0)
        assert await hub.discover("model") == []


async def test_many_peers_can_ask_one_at_once():
    async with server() as hub, contextlib.AsyncExitStack() as stack:
        await hub.discover("model")
        peers = [await stack.enter_async_context(server()) for _ in range(14)]
        for peer in peers:
            await connect(peer, hub)

        async def check(peer):
            assert contact(hub) in await peer.discover("model")

        async with trio.open_nursery() as nursery:
            for peer in peers:
                nursery.start_soon(check, peer)


async def test_a_frozen_peer_hides_nobody_and_cancelled_queries_disturb_no_pipe(short_silence):
    async with echo_process() as (process, frozen), server() as asking, server() as live:
        await live.discover("model")
        await asking.dial(frozen)
        pipes = await connect(asking, live)
        process.send_signal(signal.SIGSTOP)
        for milliseconds in range(20):
            with trio.move_on_after(milliseconds / 1000):
                await asking.discover("model")
            await assert_works(*pipes)
        with trio.fail_after(10):
            assert await asking.discover("model") == [contact(live)]
