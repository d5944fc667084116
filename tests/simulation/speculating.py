"""One stream on simulated peers of one core each, at the costs of real models. Run it for a table."""

import random
from typing import NamedTuple
from unittest import mock

import msgspec
import trio

from peerd.protocol.membership.contact import Address
from peerd.protocol.text.ring import Ring
from tests.simulation import fake_model
from tests.simulation import swarm as swarms
from tests.simulation.fake_model import BLOCKS, MODEL, FakeDraft
from tests.simulation.swarm import Peer, open_swarm
from tests.simulation.virtual_time import run_seeded

VOCABULARY = 2000
SLICE_SECONDS = 0.01
HALVES = [(0, 3), (3, 6)]


class Costs(NamedTuple):
    """Seconds on one core, for the whole model."""

    plain: float
    per_guess: float


# From docs/benchmarks.md: a guess costs as much as a prompt's token, and one core reads memory at 0.6 of two.
COSTS = {
    "360M int8": Costs(0.031, 0.0024),
    "360M exact": Costs(0.047, 0.0061),
    "1.7B int8": Costs(0.127, 0.011),
    "1.7B exact": Costs(0.167, 0.040),
}
DRAFT = Costs(0.012, 0.0009)  # 135M int8


class Story(NamedTuple):
    prompt: list[int]
    answer: list[int]
    acceptance: float | None = None  # of the draft, if there is one


def words(source, count):
    return source.choices(range(2, VOCABULARY - 2), k=count)


def editing(every, tokens=400):
    """The answer is the prompt, but once in `every` it has one token for the two of a misspelt word."""
    source = random.Random(1)
    answer, misspelt = words(source, tokens), set(source.sample(range(tokens), tokens // every))
    spelt = (words(source, 2) if at in misspelt else [token] for at, token in enumerate(answer))
    return Story([token for word in spelt for token in word], answer)


def chatting(acceptance, tokens=400):
    source = random.Random(2)
    return Story(words(source, 20), words(source, tokens), acceptance)


class ErringDraft(FakeDraft):
    def __init__(self, acceptance):
        super().__init__(errors=MODEL.context)
        self._acceptance = acceptance

    def _run_one(self, work):
        wrong = random.Random(len(work.tokens)).random() > self._acceptance
        outcome = super()._run_one(work)
        return msgspec.structs.replace(outcome, sampled=[token + wrong for token in outcome.sampled])


class OneCore(Peer):
    """Its span and its draft share `core`, a slice at a time."""

    def __init__(self, swarm, blocks, costs, acceptance, core):
        overhead = (costs.plain - costs.per_guess) * (blocks[1] - blocks[0]) / BLOCKS
        options = {"seconds": costs.per_guess / BLOCKS, "overhead": overhead, "draft_errors": acceptance}
        super().__init__(swarm, f"peer{len(swarm.peers)}", blocks, tokens=4000, **options)
        self._core = core

    async def boot(self, services):
        await super().boot(services)
        if self.draft:
            self.draft.engine, self.draft.compute = ErringDraft(self._draft_errors), self._compute_draft

    async def _compute(self, function):
        before, result = self.engine.computed, function()
        await self._occupy(self.overhead + self.seconds * (self.engine.computed - before))
        return result

    async def _compute_draft(self, function):
        batches = self.draft.engine.batches
        before, result = len(batches), function()
        await self._occupy(sum(DRAFT.plain + DRAFT.per_guess * (count - 1) for (count,) in batches[before:]))
        return result

    async def _occupy(self, seconds):
        with trio.CancelScope(shield=True):
            while seconds > 0:
                async with self._core:
                    await trio.sleep(min(seconds, SLICE_SECONDS))
                seconds -= SLICE_SECONDS


def telling(story):
    """Makes the fake model answer as in the story."""
    text = story.prompt + story.answer
    return mock.patch.multiple(
        fake_model, sample=lambda _, tokens, seed: text[len(tokens)], PIECES=[b"a"] * VOCABULARY
    )


class Stream(NamedTuple):
    tokens_per_second: float
    steps_ahead: int


def stream(story, costs, spans, *, round_trip=0.001, entry=0, speculate=True, one_device=False, beside=None):
    """`beside` is awaited with the swarm, just before the request."""

    async def main():
        async with open_swarm() as swarm:
            shared = None
            if one_device:
                swarm.addresses, shared = (Address("one-host", 1),), trio.Lock()
            for index, blocks in enumerate(spans):
                acceptance = story.acceptance if index == entry else None
                swarm.peers.append(OneCore(swarm, blocks, costs, acceptance, shared or trio.Lock()))
                swarm.internet.delays[(await swarm.peers[-1].start()).name] = round_trip / 4
            client = await swarm.add_client(swarm.peers[entry])
            if beside:
                await beside(swarm)
            request = client.generate(story.prompt, max_new_tokens=len(story.answer), speculate=speculate)
            assert (await request.end()).ids == story.answer
            ((*_, ended),) = swarm.observer.find("session ended", session=request.message.session)
            rate = (len(request.times) - 1) / (request.times[-1] - request.times[0])
            return Stream(rate, ended.get("steps_ahead", 0))

    model = msgspec.structs.replace(MODEL, vocabulary=VOCABULARY)
    with telling(story), mock.patch.object(swarms, "MODEL", model):
        return run_seeded(0, main)


def main():
    def row(title, story, costs, alone, **options):
        ahead = stream(story, costs, HALVES, **options)
        with mock.patch.object(Ring, "_running_ahead", lambda *_: ()):
            single = stream(story, costs, HALVES, **options)
        ratios = (f"{each.tokens_per_second / alone.tokens_per_second:.2f}" for each in (ahead, single))
        print(f"{title:58}", *ratios, sep="  ")

    print("Two peers against one: running ahead, and with one step at a time")
    for name, costs in COSTS.items():
        for every in (25, 100):
            story = editing(every)
            row(f"{name}, editing one token in {every}", story, costs, stream(story, costs, [(0, BLOCKS)]))
    for name in ("1.7B int8", "1.7B exact"):
        alone = stream(chatting(None, tokens=20), COSTS[name], [(0, BLOCKS)], speculate=False)
        for acceptance in (0.5, 0.6, 0.7):
            for entry, place in enumerate(("first", "last")):
                title = f"{name}, chat, {acceptance:.0%} accepted, draft on the {place} peer"
                row(title, chatting(acceptance), COSTS[name], alone, round_trip=0.005, entry=entry)


if __name__ == "__main__":
    main()
