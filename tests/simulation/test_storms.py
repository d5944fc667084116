"""Random faults from many seeds, and proof that the simulator would notice a bug."""

from collections import Counter

import pytest

from peerd.actors.session.drive import decode
from peerd.actors.session.generation import Generation
from peerd.actors.session.guessing import Guesser
from peerd.actors.session.route import CurrentRoute
from peerd.actors.span.actor import SpanActor
from peerd.actors.span.following import Following
from peerd.actors.span.leg import Leg
from peerd.client.transcript import Transcript
from peerd.network.connection import Connection
from peerd.protocol.span.ledger import Ledger
from tests.simulation.planting import plant
from tests.simulation.storm import run_storm

SEEDS = 200


def test_storms_break_no_invariant():
    seen = Counter()
    for seed in range(SEEDS):
        for _, _, event, fields in run_storm(seed):
            seen[fields.get("ending") or fields.get("fault") or event] += 1
            seen["guessed"] += fields.get("accepted_guesses", 0)
            seen["ran ahead"] += fields.get("steps_ahead", 0)
            seen["resumed"] += fields.get("resumed", False)
            seen["unconfirmed"] += fields.get("confirmed") is False
    # Or the storms have grown too mild to prove anything.
    endings = ["done", "cancelled", "deadline_exceeded", "too_long", "no_route", "internal", "unreachable"]
    others = ["route failed", "link", "guessed", "resumed", "unconfirmed", "moving"]
    others += ["ran ahead", "spare opened"]
    assert all(seen[what] for what in [*endings, *others]), seen
    assert seen["spreading a prompt"] > SEEDS / 20


def test_a_seed_replays_exactly():
    assert run_storm(7) == run_storm(7) != run_storm(8)


BUGS = {
    "a replacement starts at the wrong position": (CurrentRoute.known.fget, "min(", "max("),
    "a lost entry leaks its reservations": (SpanActor._handle, "self._close(leg, keep=False)", "leg.halt()"),
    "legs close from first to last": (
        CurrentRoute.close,
        "reversed(list(enumerate(self._legs)))",
        "enumerate(self._legs)",
    ),
    "legs are not halted first": (CurrentRoute.close, "leg.link.send(Halt())", "pass"),
    "the ending does not wait for the legs": (
        CurrentRoute.close,
        "while leg.unanswered and",
        "while False and",
    ),
    "a cache is freed under the engine": (SpanActor._handle, "if leg and leg.running", "if False"),
    "a prefix is reused past a difference": (
        Ledger._usable,
        "common_prefix(slot.ids, tokens)",
        "min(len(slot.ids), len(tokens))",
    ),
    "reservations overdraw the budget": (
        Ledger.reserve,
        "if spare < 0:\n        return None",
        "spare = max(spare, 0)",
    ),
    "activations are sent one position off": (
        Leg.finish,
        "end - work.outputs",
        "max(0, end - work.outputs - 1)",
    ),
    "a resumed call forgets held-back text": (
        Transcript.continued_by,
        "unsettled=self.unsettled",
        "unsettled=0",
    ),
    "a recovery samples with another seed": (
        Generation._serve,
        "tokens, admission.room, sampling,",
        "tokens, admission.room, type(sampling)(seed=sampling.seed + self._failures),",
    ),
    "a guess is kept after a wrong one": (decode, "sampled[: accepted + 1]", "sampled[: accepted + 2]"),
    "steps run ahead of the reservation": (Guesser.take_turn, "most - len(flights.guesses)", "most"),
    "the last leg answers a dead step": (Leg._refutes, "step.ahead and", "False and"),
    "a leg keeps its rejected guesses": (Leg.begin, "del self.slot.ids[position:]", "pass"),
    "a spare counts a token that it never computed": (
        Following._compute,
        "JoinedTokens(spare.tokens, end, [])",
        "JoinedTokens(spare.tokens, end - 1, [])",
    ),
    "a spare keeps its cache past its end": (
        Following._end,
        "self._host.ledger.unfollow(spare.slot)",
        "pass",
    ),
    "silence is never judged": (Connection._tick, 'self.fail("it fell silent")', "pass"),
}


@pytest.mark.parametrize("bug", BUGS)
def test_the_storms_catch_a_planted_bug(bug, monkeypatch):
    plant(monkeypatch, *BUGS[bug])
    with pytest.raises(AssertionError) as caught:
        for seed in range(SEEDS):
            run_storm(seed)
    assert f"--seed {seed}" in caught.value.__notes__[0]
