"""Crowds on slow links, with activations as wide as a real model's."""

import pytest
import trio

from peerd.actors.session.call import Call
from peerd.actors.session.route import CurrentRoute
from peerd.actors.span.leg import Leg
from peerd.actors.span.schedule import Schedule
from peerd.network.connection import Connection
from peerd.network.outbox import Outbox
from peerd.protocol import limits
from peerd.protocol.requests.events import Waiting
from peerd.protocol.requests.options import Options
from peerd.protocol.wire import flow
from peerd.protocol.wire.flow import CreditWindow
from tests.simulation.fake_model import WORDS, reference
from tests.simulation.planting import plant
from tests.simulation.swarm import simulated

MBIT = 125_000  # bytes a second
HALVES = [(0, 3), (3, 6)]


async def slow_swarm(swarm, spans=HALVES, *, megabits=5, width=576, seconds=1e-4):
    """Returns a client, whose entry holds no blocks, and the other peers."""
    await swarm.add_peer(None)
    peers = await swarm.add_peers(*spans, tokens=10**5, width=width, seconds=seconds)
    for peer in swarm.peers:
        swarm.internet.rates[peer.name], swarm.internet.delays[peer.name] = megabits * MBIT, 0.001
    return await swarm.add_client(), peers


def long_prompts(swarm, client, count, tokens=1200, max_new_tokens=2):
    return [
        client.generate([*swarm.random.choices(WORDS, k=tokens - 1), 2], max_new_tokens=max_new_tokens)
        for _ in range(count)
    ]


def assert_bounded(swarm, width=576, steps=1):
    assert -steps * limits.STEP_TOKENS * (4 * width + 8) < swarm.observer.least_room


async def stream_beside(swarm, client, prompts):
    stream = client.generate([2, 3], max_new_tokens=2000)
    await stream.until(tokens=3)
    return stream, long_prompts(swarm, client, prompts)


@simulated
async def test_a_stream_flows_beside_long_prompts_and_a_cancel_is_confirmed(swarm):
    client, _ = await slow_swarm(swarm)
    stream, [doomed, *others] = await stream_beside(swarm, client, 8)
    await trio.sleep(5)
    cancelled = trio.current_time()
    doomed.dialogue.cancel()
    await doomed.end()
    assert doomed.code == "cancelled" and doomed.ended - cancelled < 0.5
    assert [leg.confirmed for leg in doomed.ending.closed] == [True, True]
    for request in others:
        await request.assert_reference()
    stream.dialogue.cancel()
    await stream.end()
    assert stream.longest_pause < 0.5 and not swarm.observer.find("route failed")
    assert_bounded(swarm)
    await swarm.assert_clean()


@simulated
async def test_guesses_and_wide_decoding_steps_overtake_prompts(swarm):
    client, _ = await slow_swarm(swarm, width=4096, megabits=20)
    stream, prompts = await stream_beside(swarm, client, 3)
    await trio.sleep(10)
    assert not any(request.ending for request in prompts) and stream.longest_pause < 0.5


@simulated
async def test_sessions_share_a_link_evenly(swarm):
    client, _ = await slow_swarm(swarm)
    [first] = long_prompts(swarm, client, 1, tokens=4000)
    await trio.sleep(1)
    [second] = long_prompts(swarm, client, 1, tokens=500)
    await second.assert_reference()
    alone = 500 * 4 * 576 / (5 * MBIT)
    assert first.ending is None and second.ended - second.started < 3 * alone


@simulated
async def test_each_of_a_crowd_gets_its_answer_or_busy(swarm):
    client, _ = await slow_swarm(swarm)
    requests = long_prompts(swarm, client, 60, tokens=500)
    for request in requests:
        await request.end()
        if request.code == "busy":
            assert request.ended - request.started < 1.5 * limits.QUEUE_SECONDS
            assert any(isinstance(event, Waiting) for event in request.events)
        else:
            await request.assert_reference()
    assert not swarm.observer.find("route failed")
    assert_bounded(swarm)
    await swarm.assert_clean()


@simulated
async def test_a_prompt_that_finds_no_place_on_the_link_gets_busy(swarm):
    client, _ = await slow_swarm(swarm, megabits=1)
    requests = long_prompts(swarm, client, 40, tokens=200)
    await trio.sleep(1.5 * limits.QUEUE_SECONDS)
    refused = [request for request in requests if request.code == "busy"]
    assert refused and "no room" in refused[0].ending.message
    for request in requests:
        if request not in refused:
            await request.assert_reference()


@simulated
async def test_what_waits_for_cancelled_requests_is_not_sent(swarm):
    client, _ = await slow_swarm(swarm)
    requests = long_prompts(swarm, client, 8)
    await trio.sleep(3)
    before = swarm.internet.bytes_sent
    for request in requests:
        request.dialogue.cancel()
    await swarm.assert_clean(after=5)
    assert swarm.internet.bytes_sent - before < 0.1 * limits.BACKLOG_BYTES


@simulated
async def test_an_entry_that_relays_holds_one_window_for_all_sessions(swarm):
    client, peers = await slow_swarm(swarm, megabits=1000)
    entry = swarm.peers[0]
    swarm.internet.partition(*(peer.name for peer in peers))
    await client.generate([2], max_new_tokens=1).assert_reference()
    swarm.internet.rates[entry.name] = 20 * MBIT
    requests, most = long_prompts(swarm, client, 6), 0
    while not all(request.ending for request in requests):
        rooms = [link.room(flow.Lane.PROMPTS) for link in entry.network.links()]
        most = max(most, limits.BACKLOG_BYTES - min(rooms))
        await trio.sleep(0.05)
    assert 0 < most < limits.WINDOW_STEPS * limits.STEP_TOKENS * (4 * 576 + 8)
    for request in requests:
        await request.assert_reference()


@simulated
async def test_a_long_fast_link_is_filled(swarm):
    client, peers = await slow_swarm(swarm, megabits=100, width=4096)
    swarm.internet.delays[peers[1].name] = 0.025
    [request] = long_prompts(swarm, client, 1, tokens=3000)
    await request.assert_reference()
    assert request.ended - request.started < 1.25 * 3000 * 4 * 4096 / (100 * MBIT)


@pytest.mark.parametrize("megabits", [10, 100, 1000])
@simulated
async def test_a_crowd_recovers_together_and_no_healthy_peer_is_failed(swarm, megabits):
    client, [_, doomed] = await slow_swarm(swarm, megabits=1000, width=4096, seconds=2e-5)
    requests = long_prompts(swarm, client, 24, tokens=1100, max_new_tokens=2000)
    for request in requests:
        await request.until(tokens=1)
    await swarm.add_peer(HALVES[1], tokens=10**5, width=4096, seconds=2e-5)
    swarm.internet.rates = dict.fromkeys((peer.name for peer in swarm.peers), megabits * MBIT)
    doomed.kill()
    for request in requests:
        await request.until(routes=2)
    for request, had in [(request, len(request.tokens)) for request in requests]:
        swarm.nursery.start_soon(cancel_once_recovered, request, had)
    for request in requests:
        await request.end()
        assert request.code == "cancelled" and len(request.routes) == 2
    assert len(swarm.observer.find("route failed")) == len(requests)
    assert_bounded(swarm, 4096)
    await swarm.assert_clean()


async def cancel_once_recovered(request, had):
    await request.until(tokens=had + 3)
    options = Options(seed=1, ignore_eos=True, max_new_tokens=len(request.ids))
    assert request.ids == reference(request.message.prompt, options, None)[0]
    request.dialogue.cancel()


@simulated
async def test_a_peer_that_gives_no_credit_gets_whole_messages(swarm, monkeypatch):
    monkeypatch.setattr("peerd.protocol.version.CREDIT_WIRE", 1000)
    monkeypatch.setattr("peerd.network.outbox.piece_of", None)
    client, _ = await slow_swarm(swarm, megabits=20)
    for request in long_prompts(swarm, client, 4):
        await request.assert_reference()
    assert_bounded(swarm)
    assert not swarm.observer.find("route failed")


@pytest.mark.parametrize(("prompts", "tokens"), [(10, 10), (3, 200)])
@simulated
async def test_prompts_that_fill_a_link_do_not_lock_newcomers_out(swarm, prompts, tokens):
    client, _ = await slow_swarm(swarm, width=4096)
    running = long_prompts(swarm, client, prompts, tokens=3000)
    await trio.sleep(40)
    await long_prompts(swarm, client, 1, tokens=tokens)[0].assert_reference()
    assert sum(request.ending is None for request in running) >= 3


@simulated
async def test_a_link_is_filled_again_after_its_round_trip_grows(swarm):
    client, peers = await slow_swarm(swarm, megabits=100, width=4096)
    await long_prompts(swarm, client, 1, tokens=200)[0].end()
    swarm.internet.delays[peers[1].name] = 0.06
    for _ in range(2):
        request = await long_prompts(swarm, client, 1, tokens=1000)[0].end()
    assert request.ended - request.started < 2 * 1000 * 4 * 4096 / (100 * MBIT)


@simulated
async def test_a_link_that_slowed_while_it_was_idle_is_not_flooded(swarm):
    client, peers = await slow_swarm(swarm, megabits=1000, width=4096)
    await long_prompts(swarm, client, 1, tokens=1000)[0].end()
    await trio.sleep(20)
    swarm.internet.rates[peers[0].name] = 5 * MBIT
    await long_prompts(swarm, client, 1, tokens=300)[0].assert_reference()
    assert swarm.internet.longest_queue < 0.5


@pytest.mark.parametrize("slow", ["engine", "link"])
@simulated
async def test_a_relayed_prompt_is_turned_away_only_by_a_slow_link(swarm, slow):
    client, peers = await slow_swarm(swarm, megabits=1000, seconds=0.05 if slow == "engine" else 1e-4)
    swarm.internet.partition(*(peer.name for peer in peers))
    await client.generate([2], max_new_tokens=1).assert_reference()
    if slow == "link":
        swarm.internet.rates[swarm.peers[0].name] = MBIT / 2
    requests = long_prompts(swarm, client, 16 if slow == "link" else 4, tokens=300)
    await trio.sleep(1)
    await client.generate([2, 3], max_new_tokens=1).assert_reference()
    codes = {(await request.end()).code for request in requests}
    assert codes == ({"done", "busy"} if slow == "link" else {"done"})


# Each with the story that must notice it.
BUGS = {
    "bytes leave without credit": (
        test_a_stream_flows_beside_long_prompts_and_a_cancel_is_confirmed,
        (CreditWindow.next_piece_bytes, "self.in_flight < self.size", "True"),
    ),
    "the credit never grows": (
        test_a_long_fast_link_is_filled,
        (CreditWindow.credit, "max(size, ", "max(0, "),
    ),
    "the credit ignores a growing delay": (
        test_a_stream_flows_beside_long_prompts_and_a_cancel_is_confirmed,
        (CreditWindow.credit, "max(trip, wanted_trip / 2)", "(wanted_trip / 2)"),
    ),
    "a round trip that grew is taken for a queue": (
        test_a_link_is_filled_again_after_its_round_trip_grows,
        (CreditWindow.credit, "self.size == limits.LEAST_CREDIT_BYTES", "False"),
    ),
    "unused credit lasts for ever": (
        test_a_link_that_slowed_while_it_was_idle_is_not_flooded,
        (CreditWindow.next_piece_bytes, "0.5**halvings", "1"),
    ),
    "decoding waits behind prompts": (
        test_guesses_and_wide_decoding_steps_overtake_prompts,
        (flow.lane_of, "return Lane.SHORT_STEPS", "return Lane.PROMPTS"),
    ),
    "one session keeps the link": (
        test_sessions_share_a_link_evenly,
        (
            Outbox._rejoin,
            "self._turns[queue[0].lane][link] = None",
            "self._turns[queue[0].lane] = {link: None} | self._turns[queue[0].lane]",
        ),
    ),
    "legs produce for a full link": (
        test_each_of_a_crowd_gets_its_answer_or_busy,
        (Schedule._within_room, "if not size or", "if True or"),
    ),
    "a link with room again wakes nobody": (
        test_a_long_fast_link_is_filled,
        (Outbox._relieve, "wake()", "pass"),
    ),
    "a halted leg's bytes are still sent": (
        test_what_waits_for_cancelled_requests_is_not_sent,
        (Leg.halt, "self.outlet.discard()", "pass"),
    ),
    "a prompt waits for a link for ever": (
        test_a_prompt_that_finds_no_place_on_the_link_gets_busy,
        (Call._may_turn_away, "not self._reached and", "False and"),
    ),
    "each relayed session has a window of its own": (
        test_an_entry_that_relays_holds_one_window_for_all_sessions,
        (CurrentRoute.open, "if shares else None", "if False else None"),
    ),
    "no credit is given back": (
        test_sessions_share_a_link_evenly,
        (Connection._handle, "self.outbox.put(Frame(Kind.CREDIT))", "pass"),
    ),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_noticed(bug, monkeypatch):
    story, change = BUGS[bug]
    plant(monkeypatch, *change)
    with pytest.raises(AssertionError):
        story()
