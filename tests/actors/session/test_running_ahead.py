"""Guesses that run ahead keep every peer busy with one stream, and stop when that does not pay."""

import msgspec
import pytest
import trio

from peerd.actors.span.leg import Leg
from tests.simulation import fake_model
from tests.simulation.fake_model import BLOCKS
from tests.simulation.speculating import COSTS, HALVES, chatting, editing, stream

SMALL, LARGE = COSTS["360M int8"], COSTS["1.7B exact"]
EDIT = editing(every=100, tokens=200)
THIRDS = [(0, 2), (2, 4), (4, 6)]


def test_more_peers_edit_a_text_faster():
    one, two, three = (stream(EDIT, LARGE, spans) for spans in ([(0, BLOCKS)], HALVES, THIRDS))
    assert one.steps_ahead == 0
    assert three.tokens_per_second > 1.15 * two.tokens_per_second > 1.15 * 1.4 * one.tokens_per_second


@pytest.mark.parametrize("entry", [0, 1])
def test_a_draft_that_shares_a_core_runs_ahead(entry):
    chat = stream(chatting(0.7, tokens=150), LARGE, HALVES, round_trip=0.005, entry=entry)
    assert chat.steps_ahead > 10
    assert chat.tokens_per_second * LARGE.plain > 1.35


def test_a_poor_draft_costs_next_to_nothing():
    assert stream(chatting(0.05, tokens=150), SMALL, HALVES).tokens_per_second * SMALL.plain > 0.9


def test_peers_of_one_device_run_ahead_only_to_hide_a_slow_link():
    near, far = (stream(EDIT, SMALL, HALVES, one_device=True, round_trip=trip) for trip in (0.001, 0.2))
    assert far.steps_ahead > near.steps_ahead == 0


def test_a_recurrent_cache_is_not_made_to_replay_for_short_runs(monkeypatch):
    story = editing(every=15, tokens=150)
    usual = stream(story, SMALL, HALVES)
    monkeypatch.setattr(fake_model, "SHAPE", msgspec.structs.replace(fake_model.SHAPE, state_bytes=1))
    assert usual.steps_ahead > stream(story, SMALL, HALVES).steps_ahead == 0


def test_a_session_of_another_entry_keeps_its_room():
    async def start_another(swarm):
        client = await swarm.add_client(swarm.peers[1])
        await client.generate(EDIT.prompt, max_new_tokens=len(EDIT.answer)).until(tokens=1)

    assert stream(EDIT, SMALL, HALVES, beside=start_another).steps_ahead == 0


def test_a_relayed_hop_carries_steps_that_run_ahead():
    async def part(swarm):
        swarm.peers[0].sessions.entry.relay("peer1", "peer2")
        await trio.sleep(0.1)

    assert stream(EDIT, SMALL, THIRDS, beside=part).steps_ahead > 5


@pytest.mark.parametrize("older", THIRDS)
def test_nothing_runs_ahead_through_a_leg_that_would_not_drop_it(monkeypatch, older):
    queue = Leg.queue

    def forgetting(leg, step):
        knows = leg.opening.blocks.start != older[0]
        queue(leg, step if knows else msgspec.structs.replace(step, ahead=False, stays=None))

    monkeypatch.setattr(Leg, "queue", forgetting)
    guessing = stream(EDIT, SMALL, THIRDS)
    assert guessing.steps_ahead == 0
    assert guessing.tokens_per_second * SMALL.plain > 3


def test_a_correction_overtakes_the_dead_steps_and_the_last_leg_runs_none(monkeypatch):
    story, begin, queue = editing(every=20, tokens=200), Leg.begin, Leg.queue
    text, sent, ran = story.prompt + story.answer, [], {0: [], 4: []}

    def queueing(leg, step):
        sent.extend([step] * (step.ahead and not leg.opening.blocks.start))
        queue(leg, step)

    def beginning(leg, need, share):
        work = begin(leg, need, share)
        if leg.steps[0].ahead:
            ran[leg.opening.blocks.start].append(
                text[: work.position + 1] == work.tokens[: work.position + 1]
            )
        return work

    monkeypatch.setattr(Leg, "queue", queueing)
    monkeypatch.setattr(Leg, "begin", beginning)
    monkeypatch.setattr("peerd.protocol.text.ring.Ring._running_ahead", lambda *_: [(6, 1e-9)])
    stream(story, SMALL, [(0, 4), (4, 6)])
    assert len(sent) - 10 > len(ran[0]) > len(ran[4]) > 0
    assert all(ran[4])
