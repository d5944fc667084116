"""An idle holder follows a long session, so that a failure costs no pause, and it costs others nothing."""

import msgspec
import pytest
import trio

from peerd.actors.session.entry import Entry
from peerd.actors.session.spares import Spares
from peerd.actors.span.following import Following
from peerd.actors.span.lending import Lending
from peerd.protocol import limits
from peerd.protocol.membership.contact import Address
from peerd.protocol.model import AdapterId, Blocks
from peerd.protocol.routes.spares import choose_spares, with_spares
from peerd.protocol.span.ledger import Ledger
from peerd.protocol.wire.messages import SESSION_SERVICE, ListSessions, Sessions
from tests.simulation.fake_model import WORDS
from tests.simulation.planting import plant
from tests.simulation.swarm import simulated

THIRDS = [(0, 2), (2, 4), (4, 6)]
PROMPT = [WORDS[n * n % 7] for n in range(40)]
BATCH = 4
NEAR = 2 * BATCH


@pytest.fixture(autouse=True)
def shorter_sessions_count(monkeypatch):
    monkeypatch.setattr(limits, "SPARE_TOKENS", 30)
    monkeypatch.setattr(limits, "SPARE_BATCH_TOKENS", BATCH)


async def streaming(swarm, *spares, tokens=24, legs=None, request=None, **options):
    """The spares are slower, and come too late to be on the route."""
    await swarm.add_peer(None)
    route = await swarm.add_peers(*THIRDS, **{"seconds": 0.016} | (legs or {}))
    client = await swarm.add_client()
    call = client.generate(PROMPT, max_new_tokens=tokens, **request or {})
    await call.until(routes=1)
    return route, await swarm.add_peers(*spares, **{"seconds": 0.017} | options), client, call


async def listed(client):
    (session,) = (await client.entries.ask(SESSION_SERVICE, ListSessions(), Sessions)).sessions
    return [(spare.peer, spare.start, spare.end) for spare in session.spares]


@pytest.mark.parametrize(
    ("lost", "spans", "rewinds"),
    [(0, [(0, 2)], True), (1, [(0, 6)], False), (2, [(3, 6)], True), (1, [(1, 3), (3, 5)], True)],
)
@simulated
async def test_after_a_kill_only_the_last_few_tokens_are_computed_again(swarm, lost, spans, rewinds):
    swarm.internet.delays["peer4"] = 0.0001  # so that a cold holder would be the better choice
    kind = {"rewinds": rewinds, "snapshots": 7}
    route, spares, _, call = await streaming(swarm, *spans, tokens=40, legs=kind, seconds=0.004, **kind)
    await call.until(tokens=35)
    cold = await swarm.add_peer(THIRDS[lost], seconds=0.0001, **kind)
    route[lost].kill()
    await call.assert_reference()
    assert cold.name not in {leg.peer for leg in call.routes[-1].legs}
    assert min(leg.cached for leg in call.routes[-1].legs) >= len(PROMPT) + 35 - NEAR
    assert {spare.name for spare in spares} < {leg.peer for leg in call.routes[-1].legs}
    assert all(p.engine.computed == 2 * (len(PROMPT) + 39) for p in route if p is not route[lost])
    await swarm.assert_clean()


@simulated
async def test_a_chats_next_turn_keeps_its_legs_and_its_spare_and_finds_the_spare_after_a_loss(swarm):
    swarm.internet.delays["peer4"] = 0.004
    route, (spare,), client, call = await streaming(swarm, (2, 4))
    await call.until(tokens=18)
    assert await listed(client) == [(spare.name, 2, 4)]
    (shown,) = [each for peer in (await client.status()).peers for each in peer.spares]
    assert shown.blocks == Blocks(2, 4) and len(PROMPT) < shown.cached <= shown.tokens
    await call.assert_reference()
    await swarm.assert_clean()
    chat = [*PROMPT, *call.ids, 2, 3]
    await swarm.add_peer((2, 4), seconds=0.0001)
    await (second := client.generate(chat, max_new_tokens=20)).assert_reference()
    assert swarm.holder(second, 2) is route[1]
    assert 2 * len(chat) < spare.engine.computed <= 2 * (len(chat) + 20 + NEAR)
    route[1].kill()
    await trio.sleep(5)
    await (third := client.generate([*chat, *second.ids, 2], max_new_tokens=2)).assert_reference()
    assert swarm.holder(third, 2) is spare


@pytest.mark.parametrize("fault", ["kill", "freeze", "crawl", "raise", "part"])
@simulated
async def test_a_spares_trouble_never_touches_the_call(swarm, fault):
    route, (spare,), _, call = await streaming(swarm, (2, 4))
    await call.until(tokens=10)
    assert spare.engine.computed
    match fault:
        case "crawl":
            spare.seconds = 0.5
        case "raise":
            spare.engine.run = lambda batch: 1 / 0
        case "part":
            swarm.internet.partition(spare.name, route[0].name)
        case _:
            getattr(spare, fault)()
    await call.assert_reference()
    assert len(call.routes) == 1 and call.longest_pause < 0.12 and call.ended - call.times[-1] < 0.05
    assert all(leg.confirmed for leg in call.ending.closed)
    spare.thaw()
    await swarm.assert_clean(after=18)


@simulated
async def test_a_request_takes_a_spares_cache_and_time_and_the_spare_spares_its_prefix(swarm):
    await swarm.add_peer(None)
    leg = await swarm.add_peer((0, 6), tokens=120, seconds=0.04)
    client = await swarm.add_client()
    call = client.generate(PROMPT, max_new_tokens=70)
    await call.until(tokens=1)
    spare = await swarm.add_peer((0, 6), tokens=150, seconds=0.002)
    await call.until(tokens=10)
    small = (await swarm.add_client(spare)).generate([3] * 5, max_new_tokens=20, seed=2)
    spare.seconds = 0.02
    await small.until(tokens=1)
    before = len(spare.engine.batches)
    await small.assert_reference()
    assert set(map(tuple, spare.engine.batches[before:][:17])) == {(1,)}
    spare.seconds = 0.002
    await trio.sleep(6)
    assert await listed(client)
    large = client.generate([4] * 100, max_new_tokens=2)
    await large.assert_reference()
    assert swarm.holder(large, 0) is spare and large.routes[0].legs[0].cached == 0
    assert not swarm.observer.find("leg failed") and swarm.holder(call, 0) is leg
    await call.assert_reference()
    kept = {tuple(slot.ids[:5]) for slot in spare.span.ledger._cached}
    assert kept == {(3,) * 5, (4,) * 5}
    await swarm.assert_clean()


@pytest.mark.parametrize("why", ["short", "same device", "older", "older source", "precision", "adapter"])
@simulated
async def test_no_spare_where_it_would_not_help(swarm, why, monkeypatch):
    def see(entry, live, see=Entry.see):
        older = {"older": "peer4", "older source": "peer1"}.get(why)
        see(entry, [msgspec.structs.replace(r, wire=3) if r.peer == older else r for r in live])

    monkeypatch.setattr(Entry, "see", see)
    monkeypatch.setattr(limits, "SPARE_TOKENS", 60 if why == "short" else 30)
    swarm.addresses = (Address("one-host", 1),) if why == "same device" else ()
    adapter = AdapterId("tuned", "ab" * 16)
    _, (idle,), _, call = await streaming(
        swarm,
        (2, 4),
        tokens=2,
        legs={"adapters": (adapter,)},
        request={"adapter": "tuned"} if why == "adapter" else {},
        precision="rough" if why == "precision" else "exact",
    )
    await call.assert_reference(adapter.digest if why == "adapter" else None)
    assert not idle.engine.computed and not swarm.observer.find("spare opened")


@simulated
async def test_the_last_legs_spare_keeps_the_adapter_and_may_have_another_precision(swarm):
    adapters = {"adapters": (AdapterId("tuned", "ab" * 16),)}
    route, _, _, call = await streaming(
        swarm, (4, 6), legs=adapters, request={"adapter": "tuned"}, precision="rough", **adapters
    )
    await call.until(tokens=20)
    route[2].kill()
    await call.assert_reference("ab" * 16)
    assert call.routes[-1].legs[2].cached >= len(PROMPT) + 20 - NEAR


@pytest.mark.parametrize(("seconds", "warm"), [(20, True), (1.5, False)])
@simulated
async def test_a_drain_warms_its_successor_for_as_long_as_its_time_allows(swarm, seconds, warm):
    swarm.addresses = (Address("one-host", 1),)  # so that it was no spare before
    route, (successor,), _, call = await streaming(swarm, (2, 4), tokens=50, seconds=0.02)
    await call.until(tokens=5)
    assert await route[1].span.drain(seconds)
    await call.assert_reference()
    assert swarm.holder(call, 2) is successor and swarm.observer.find("spare opened")
    assert (call.longest_pause < 0.8) == warm
    assert not swarm.observer.find("route failed")
    await swarm.assert_clean()


def kill_in_the_middle():
    test_after_a_kill_only_the_last_few_tokens_are_computed_again(
        lost=1, spans=[(1, 3), (3, 5)], rewinds=True
    )


contend = test_a_request_takes_a_spares_cache_and_time_and_the_spare_spares_its_prefix
chat = test_a_chats_next_turn_keeps_its_legs_and_its_spare_and_finds_the_spare_after_a_loss
BUGS = {
    "outputs are lent one position off": (Lending._lend, "end, []), end", "end - 1, []), end - 1", None),
    "a spare caches under another key": (choose_spares, "upstream_precision(before)", "''", None),
    "a spare outruns the spare before it": (Spares._advance, "source.known or 0", "len(tokens)", None),
    "spares outlive their call": (Spares.run, "self._dismiss(following)", "pass", chat),
    "a chat forgets its spare": (with_spares, "warmed.items()", "()", chat),
    "a spare runs beside a leg": (Following.next_turn, "else legs", "else False", contend),
    "a spare evicts a request's prefix": (Ledger.follow, "evicts or slot.expendable", "True", contend),
    "a spare is evicted last": (Ledger._worth, "not slot.expendable", "slot.expendable", contend),
}


@pytest.mark.parametrize("bug", BUGS)
def test_the_stories_catch_a_planted_bug(bug, monkeypatch):
    *change, story = BUGS[bug]
    plant(monkeypatch, *change)
    with pytest.raises(AssertionError):
        (story or kill_in_the_middle)()
