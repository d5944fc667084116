"""Bad input ends one request or one link, never the peer."""

import math

import msgspec
import pytest
import trio

from peerd.actors.span.turn import run_turn
from peerd.network.transport import PipeBroken
from peerd.protocol import limits
from peerd.protocol.engine import EngineLost, Outcome, Work
from peerd.protocol.membership.contact import Contact
from peerd.protocol.model import Blocks, Sampling
from peerd.protocol.span.ledger import CacheEdit, CacheKey, Slot
from peerd.protocol.wire.frames import Frame, FrameReader, Greeting, Kind
from peerd.protocol.wire.links import Mailbox
from peerd.protocol.wire.messages import (
    SESSION_SERVICE,
    Cancel,
    LegFailed,
    LegOpened,
    LinkLost,
    OpenLeg,
    Step,
)
from tests.simulation.fake_model import MODEL, POISON, FakeEngine
from tests.simulation.fake_network import FakeTransport
from tests.simulation.swarm import simulated


async def beside_a_stream(swarm):
    peers = await swarm.add_peers((0, 3), (3, 6))
    client = await swarm.add_client()
    stream = client.generate([2], max_new_tokens=100)
    await stream.until(tokens=1)
    return peers, client, stream


async def assert_undisturbed(swarm, stream):
    await stream.until()
    await stream.assert_reference()
    assert len(stream.routes) == 1
    await swarm.assert_clean()


@simulated
async def test_the_entry_checks_what_a_client_did_not(swarm):
    _, client, stream = await beside_a_stream(swarm)
    for field, prompt, options in [
        ("temperature", [2], {"temperature": math.nan}),
        ("top_k", [2], {"top_k": -1}),
        ("top_p", [2], {"top_p": 0.0}),
        ("timeout", [2], {"timeout": math.inf}),
        ("stop", [2], {"stop": ("",)}),
        ("stop", [2], {"stop": ("a",) * (limits.STOP_STRINGS + 1)}),
        ("adapter", [2], {"adapter": "none"}),
        ("prompt", "", {}),
        ("prompt", None, {}),
        ("prompt", None, {"max_new_tokens": 0}),
        ("prompt", [MODEL.vocabulary], {}),
        ("prompt", [-1], {}),
    ]:
        request = await client.generate(prompt, **options).end()
        assert request.code == "invalid_request"
        assert request.ending.message.startswith(field)
    await assert_undisturbed(swarm, stream)


@simulated
async def test_a_request_that_makes_the_engine_raise_fails_alone(swarm):
    peers, client, stream = await beside_a_stream(swarm)
    sizes, run = [], peers[0].engine.run
    peers[0].engine.run = lambda batch: sizes.append(len(batch)) or run(batch)
    requests = [client.generate([3, token, 3], max_new_tokens=5) for token in (2, 3, POISON, 4, 5)]
    poisoned = await requests.pop(2).end()
    assert poisoned.code == "internal"
    assert "not finite" in poisoned.ending.message
    assert len(poisoned.routes) == 1
    assert max(sizes) > 2
    for request in requests:
        await request.assert_reference()
    await assert_undisturbed(swarm, stream)


@simulated
async def test_an_engine_that_loses_its_caches_costs_its_sessions_only_a_new_route(swarm):
    peers, client, stream = await beside_a_stream(swarm)
    await client.generate([3, 4, 3], max_new_tokens=5).end()
    engine = peers[1].engine

    def lose(batch):
        del engine.run
        for cache in engine.caches:
            cache.rows.clear()
        raise EngineLost("its process died")

    engine.run = lose
    await stream.end()
    again = await client.generate([3, 4, 3], max_new_tokens=5).end()
    for request in stream, again:
        await request.assert_reference()
    assert (len(stream.routes), len(again.routes)) == (2, 1)
    await swarm.assert_clean()


@simulated
async def test_a_span_is_withdrawn_for_as_long_as_its_engine_is_out(swarm):
    peers, client = await swarm.add_peers((0, 3), (3, 6)), await swarm.add_client()
    peers[1].engine.outage = "its file is gone"
    await trio.sleep(15)
    assert (await client.status()).missing == [Blocks(3, 6)]
    peers[1].engine.outage = None
    await trio.sleep(15)
    await client.generate([2], max_new_tokens=5).assert_reference()


def test_an_evicted_cache_that_was_owed_an_edit_is_gone_before_another_takes_its_place():
    engine, alive = FakeEngine(Blocks(0, 6)), []
    key = CacheKey(engine.info.blocks, "")
    edits, new = [CacheEdit(Slot(key, engine.new_cache(key.blocks)), 0)], engine.new_cache(key.blocks)
    engine.run = lambda batch: alive.append(len(engine.caches)) or [Outcome()]
    run_turn(engine, edits, {Slot(key, new): Work(new, [2], 0)})
    assert alive == [1]


OPENING = OpenLeg("leg", "session", MODEL.manifest.digest, Blocks(3, 6), [2, 3], 10, "", Sampling(), None)


@pytest.mark.parametrize(
    ("changes", "step", "words"),
    [
        ({"model": "other"}, None, "not model 'other'"),
        ({"backward": (2,), "sampling": Sampling(grammar="start: /a/")}, None, "follows no grammar"),
        ({"blocks": Blocks(2, 6)}, None, "holds blocks 3:6"),
        ({"blocks": Blocks(3, 5)}, None, "last block"),
        ({"reserve": 10**12}, None, "over its limit"),
        ({}, Step("leg", 1, [3], ()), "starts at 1"),
        ({}, Step("leg", 0, [2], ()), "lacks the activations"),
        ({}, Step("leg", 0, [2] * 11, ()), "past the 10 tokens"),
        ({}, Step("leg", 0, [2], (), samples=2), "does not fit"),
    ],
)
@simulated
async def test_a_leg_checks_what_its_entry_did_not(swarm, changes, step, words):
    peers, client, stream = await beside_a_stream(swarm)
    mailbox = Mailbox()
    link = client.network.open(Contact(peers[1].name), peers[1].span.info.service, mailbox)
    link.send(msgspec.structs.replace(OPENING, **changes))
    if step:
        assert isinstance((await mailbox.receive())[1], LegOpened)
        link.send(step)
    _, refusal = await mailbox.receive()
    assert isinstance(refusal, LegFailed)
    assert words in refusal.reason
    link.close()
    await assert_undisturbed(swarm, stream)


async def replies_to(swarm, peer, data):
    """The frames that a bare connection gets until it ends, or a link on it does."""
    pipe = await FakeTransport(swarm.internet, "stranger").dial(Contact(peer.name))
    await pipe.send(data)
    reader, frames = FrameReader(), []
    with trio.fail_after(0.1):
        try:
            while not frames or frames[-1].kind != Kind.CLOSE:
                frames += reader.feed(await pipe.receive())
        except PipeBroken:
            pass
    pipe.close()
    return frames


GREETING = Greeting().frame().encode()


@pytest.mark.parametrize(
    "data",
    [
        b"\xff" * 9,
        Frame(Kind.MESSAGE, 1, b"hello").encode(),
        Greeting("9.0", wire=9, oldest_wire=8).frame().encode(),
        GREETING + (limits.FRAME_BYTES + 1).to_bytes(4) + bytes(5),
        GREETING + Frame(Kind.OPEN, 2, b"session").encode(),
    ],
)
@simulated
async def test_a_malformed_frame_ends_its_connection(swarm, data):
    peers, _, stream = await beside_a_stream(swarm)
    assert [frame.kind for frame in await replies_to(swarm, peers[0], data)] == [Kind.GREETING]
    await assert_undisturbed(swarm, stream)


@simulated
async def test_a_malformed_message_ends_its_link(swarm):
    peers, _, stream = await beside_a_stream(swarm)
    frames = [
        Frame(99, 0, b"from a later release"),
        Frame(Kind.OPEN, 1, b"session"),
        Frame(Kind.MESSAGE, 1, b"\xc1"),
    ]
    *_, last = await replies_to(swarm, peers[0], GREETING + b"".join(frame.encode() for frame in frames))
    assert (last.kind, last.link) == (Kind.CLOSE, 1)
    assert b"malformed message" in last.payload
    await assert_undisturbed(swarm, stream)


@simulated
async def test_links_past_the_limit_are_refused(swarm, monkeypatch):
    monkeypatch.setattr(limits, "LINKS_PER_CONNECTION", 10)
    peers, client, stream = await beside_a_stream(swarm)
    mailbox = Mailbox()
    links = [client.network.open(Contact(peers[0].name), SESSION_SERVICE, mailbox) for _ in range(10)]
    assert await mailbox.receive() == (links[-1], LinkLost("the connection already carries 10 links"))
    for link in links:
        link.close()
    await assert_undisturbed(swarm, stream)


@simulated
async def test_an_opening_behind_a_stray_message_leaves_no_reservation(swarm):
    peers, _, stream = await beside_a_stream(swarm)
    link = peers[1].network.open(Contact(peers[1].name), peers[1].span.info.service, Mailbox())
    link.send(Cancel())
    link.send(OPENING)
    await assert_undisturbed(swarm, stream)


@simulated
async def test_a_peer_whose_engine_always_raises_is_routed_round_and_then_avoided(swarm):
    broken, _ = await swarm.add_peers((0, 6), (0, 6))
    broken.engine.run = lambda batch: 1 / 0
    client = await swarm.add_client()
    first, second = [await client.generate([2], max_new_tokens=3).end() for _ in range(2)]
    await first.assert_reference()
    await second.assert_reference()
    assert (len(first.routes), len(second.routes)) == (2, 1)


@simulated
async def test_a_request_that_makes_two_engines_raise_blames_neither(swarm):
    peers = await swarm.add_peers((0, 6), (0, 6), (0, 6))
    request = await (await swarm.add_client()).generate([POISON], max_new_tokens=3).end()
    assert (request.code, len(request.routes)) == ("internal", 2)
    assert set(peers[0].sessions.entry.penalties(()).values()) == {0}
