"""Requests with an adapter meet only peers, and caches, of that very adapter."""

import msgspec
import trio

from peerd.client.dialogue import Dialogue
from peerd.protocol.model import AdapterId, Blocks
from tests.simulation.swarm import simulated

POET, OTHER_POET = AdapterId("poet", "a1" * 16), AdapterId("poet", "b2" * 16)
JUDGE = AdapterId("judge", "c3" * 16)
HEAD, TAIL, WHOLE = (0, 3), (3, 6), (0, 6)
PROMPT = [2, 3, 4, 5, 6] * 20


def peers_of(request):
    return {leg.peer for route in request.routes for leg in route.legs}


@simulated
async def test_routes_and_re_routes_use_only_peers_with_the_adapter(swarm):
    plain = await swarm.add_peer(WHOLE)
    await swarm.add_peers(HEAD, TAIL, TAIL, adapters=(POET,))
    client = await swarm.add_client()
    request = client.generate(PROMPT, max_new_tokens=60, adapter="poet", speculate=True)
    await request.until(tokens=5)
    swarm.holder(request, 5).kill()
    await request.assert_reference(POET.digest)
    assert request.ids != request.expected()[0]
    assert len(request.routes) == 2 and plain.name not in peers_of(request)
    await swarm.assert_clean()


@simulated
async def test_prefixes_are_shared_within_an_adapter_and_never_across(swarm):
    head, _ = await swarm.add_peers(HEAD, TAIL, adapters=(POET, JUDGE))
    client = await swarm.add_client()
    for cached in (0, len(PROMPT)):
        for name, adapter in [("poet", POET), (None, None), ("judge", JUDGE)]:
            assert bool(head.sessions.entry.prefixes.cached(PROMPT, adapter)) == bool(cached)
            request = client.generate(PROMPT, max_new_tokens=10, adapter=name)
            await request.assert_reference(adapter and adapter.digest)
            assert request.routes[0].legs[0].cached == cached


@simulated
async def test_a_session_may_change_its_adapter_between_calls(swarm):
    await swarm.add_peer(WHOLE)
    await swarm.add_peers(HEAD, TAIL, adapters=(POET,))
    client = await swarm.add_client()
    history, dialogue = list(PROMPT), Dialogue(client.entries)
    for name, digest in [(None, None), ("poet", POET.digest), (None, None)]:
        fields = {"session": "kept", "max_length": 200, "history": list(history)}
        request = client.generate(None, dialogue=dialogue, fields=fields, max_new_tokens=8, adapter=name)
        assert (await request.end()).ids == request.expected(adapter=digest)[0]
        history += request.ids
    dialogue.close()
    await swarm.assert_clean()


@simulated
async def test_a_resumed_call_keeps_its_files_though_others_have_taken_the_name(swarm):
    entry = await swarm.add_peer(None)
    await swarm.add_peers(HEAD, TAIL, adapters=(POET,), seconds=0.02)
    client = await swarm.add_client()
    request = client.generate(PROMPT[:5], max_new_tokens=100, adapter="poet")
    await request.until(tokens=2)
    impostor = await swarm.add_peer(WHOLE, adapters=(OTHER_POET,))
    await request.until(tokens=50)
    entry.kill()
    await request.assert_reference(POET.digest)
    assert len(request.routes) == 2 and impostor.name not in peers_of(request)

    refused = await client.generate(PROMPT, adapter="poet").end()
    assert refused.code == "no_route"
    assert all(str(word) in refused.ending.message for word in (POET, OTHER_POET, impostor.name))


@simulated
async def test_an_unknown_name_and_missing_blocks_are_told_apart(swarm):
    await swarm.add_peer(WHOLE, adapters=(JUDGE,))
    partial = await swarm.add_peer(HEAD, adapters=(POET,))
    client = await swarm.add_client()
    unknown = await client.generate(PROMPT, adapter="bard").end()
    assert (unknown.code, unknown.ended - unknown.started < 0.5) == ("invalid_request", True)
    assert unknown.ending.message == "adapter 'bard' is unknown: this swarm serves judge, poet"

    lacking = await client.generate(PROMPT, adapter="poet").end()
    assert (lacking.code, lacking.ended - lacking.started < 10) == ("no_route", True)
    assert f"no peer serves blocks 3:6 with adapter {POET}" in lacking.ending.message
    judge, poet = (await client.status()).adapters
    assert (judge.missing, poet.missing, poet.peers) == ([], [Blocks(*TAIL)], [partial.name])
    await swarm.assert_clean()


@simulated
async def test_a_leg_refuses_an_adapter_that_only_a_stale_record_promises(swarm):
    entry = await swarm.add_peer(None)
    stale = await swarm.add_peer(WHOLE, adapters=(POET,))
    honest = await swarm.add_peers(HEAD, TAIL, adapters=(POET,))
    client = await swarm.add_client(entry)
    await trio.sleep(1)
    stale.span.info = msgspec.structs.replace(stale.span.info, adapters=(OTHER_POET,))
    request = client.generate(PROMPT, max_new_tokens=10, adapter="poet")
    await request.assert_reference(POET.digest)
    assert peers_of(request) == {peer.name for peer in honest}
