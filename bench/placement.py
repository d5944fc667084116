"""How near self-placement comes to the best placement: `python -m bench.placement --swarms 1000`.

A simulation, with no clock. Peers of unequal memory and speed arrive one by one, and after each arrival all
call `next_move` until none wants to move. The result is compared with a brute force that tries every peer
on every run of blocks, and shares no code with the rules. `docs/placement.md` gives the method.
"""

import argparse
import math
import random
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from peerd.protocol.membership.contact import Contact
from peerd.protocol.membership.records import (
    Claim,
    DeviceOffer,
    Intent,
    Offer,
    PeerRecord,
    SpanInfo,
    SpanLoad,
)
from peerd.protocol.model import Blocks, CacheShape, Footprint
from peerd.protocol.placing.moves import Move, next_move
from peerd.protocol.placing.placement import cache_budget, spans_in
from peerd.protocol.version import WIRE

HOP_SECONDS = 0.001
CONTEXTS = (8192, 4096, 2048)
TOLERANCE = 1.10
_MB = 10**6
# Shaped like Llama 3.2 1B and 3B and Llama 3.1 8B in 16 bits, and Qwen2.5 14B in int8.
MODELS = (
    Footprint((122 * _MB,) * 16, 525 * _MB, 525 * _MB, 525 * _MB, CacheShape(2048, 8192)),
    Footprint((201 * _MB,) * 28, 788 * _MB, 788 * _MB, 788 * _MB, CacheShape(4096, 12288)),
    Footprint((436 * _MB,) * 32, 1051 * _MB, 1051 * _MB, 0, CacheShape(4096, 16384)),
    Footprint((275 * _MB,) * 48, 779 * _MB, 779 * _MB, 0, CacheShape(4096, 20480)),
)


class Swarm:
    """Peers that claim, check their claim, unload and load, in a random interleaving."""

    def __init__(self, total: int, chance: random.Random) -> None:
        self.total, self._chance = total, chance
        self.records: dict[str, PeerRecord] = {}
        self.moves: list[Move] = []  # joins are left out
        self.uncoverings = 0  # times that a move left a complete swarm with a gap

    def add(self, peer: str, offer: Offer, blocks: Blocks | None = None) -> None:
        spans = _loaded(blocks, offer) if blocks else ()
        self.records[peer] = PeerRecord(
            Contact(peer), 0, "model", "0", 60, spans, wire=WIRE, intent=Intent(offer)
        )

    def ask(self, peer: str) -> Move | None:
        return next_move(list(self.records.values()), peer, self.total)

    def claim(self, peer: str, claim: Claim | None) -> None:
        record = self.records[peer]
        self.records[peer] = replace(record, intent=replace(record.intent, claim=claim))

    def settle(self, rounds: int = 200) -> None:
        """In each round every peer takes one step. Those that claim do so unaware of each other."""
        for _ in range(rounds):
            peers = self._chance.sample(list(self.records), len(self.records))
            claiming = [peer for peer in peers if self.records[peer].intent.claim]
            wishes = {peer: move for peer in peers if peer not in claiming and (move := self.ask(peer))}
            if not wishes and not claiming:
                return
            for peer, move in wishes.items():
                self.claim(peer, Claim(move.blocks))
            for peer in claiming:
                self._advance(peer)
        raise RuntimeError(f"the swarm still moves after {rounds} rounds: {self.moves[-6:]}")

    def _advance(self, peer: str) -> None:
        record = self.records[peer]
        offer, claim = record.intent.offer, record.intent.claim
        assert offer
        assert claim
        if claim.stage:
            self.records[peer] = replace(record, spans=_loaded(claim.blocks, offer), intent=Intent(offer))
        elif (move := self.ask(peer)) and move.blocks == claim.blocks:
            was_complete = self.complete()
            self.records[peer] = replace(record, spans=(), intent=Intent(offer, Claim(claim.blocks, "load")))
            self.uncoverings += was_complete and not self.complete()
            self.moves += [move] * bool(record.spans)
        else:
            self.claim(peer, Claim(move.blocks) if move else None)

    def spans(self) -> list[SpanInfo]:
        return [load.span for record in self.records.values() for load in record.spans]

    def complete(self) -> bool:
        return (
            len({b for span in self.spans() for b in range(span.blocks.start, span.blocks.end)}) == self.total
        )

    def seconds(self, tokens: int) -> float:
        """A token's time on the fastest route with cache for `tokens`."""
        return _fastest([_legs_held(record, tokens) for record in self.records.values()], self.total)


def _loaded(blocks: Blocks, offer: Offer) -> tuple[SpanLoad, ...]:
    loads = []
    for index, span in spans_in(blocks, offer).items():
        sizes, length = offer.devices[index].footprint, offer.max_length
        cache = cache_budget(span, sizes, offer.devices[index].memory, offer.cache, length)
        info = SpanInfo(f"span{index}", span, "native", "none", "fp32", True, sizes.cache, cache, length)
        loads.append(SpanLoad(info))
    return tuple(loads)


Legs = dict[int, list[tuple[int, float]]]  # by start: each end, and the leg's seconds


def _legs(device: DeviceOffer, runs: Iterable[Blocks]) -> Legs:
    sizes, legs = device.footprint, Legs()
    for run in runs:
        read = (
            sum(sizes.block_bytes[run.start : run.end])
            + (run.end == len(sizes.block_bytes)) * sizes.head_bytes
        )
        legs.setdefault(run.start, []).append((run.end, HOP_SECONDS + read / device.bytes_per_second))
    return legs


def _runs(within: Blocks) -> list[Blocks]:
    return [Blocks(a, b) for a in range(within.start, within.end) for b in range(a + 1, within.end + 1)]


def _legs_held(record: PeerRecord, tokens: int) -> Legs:
    if not record.spans or not record.intent.offer:
        return {}
    (load,), (device,) = record.spans, record.intent.offer.devices
    span = load.span
    return _legs(
        device, (r for r in _runs(span.blocks) if span.cache.size(r.count, tokens) <= span.cache_bytes)
    )


def _legs_possible(offer: Offer, tokens: int) -> Legs:
    (device,) = offer.devices
    sizes = device.footprint
    runs = _runs(Blocks(0, len(sizes.block_bytes)))
    return _legs(
        device, (r for r in runs if sizes.weights(r) + sizes.cache.size(r.count, tokens) <= device.memory)
    )


def best_seconds(offers: Sequence[Offer], tokens: int) -> float:
    """The brute force: a token's time in the best of all placements with cache for `tokens`."""
    total = len(offers[0].devices[0].footprint.block_bytes)
    return _fastest([_legs_possible(offer, tokens) for offer in offers], total)


def best_within_reach(swarm: Swarm, tokens: int) -> float:
    """No moves that keep `tokens` of context can beat this: a peer that others can never replace stays."""
    legs = {peer: _legs_held(record, tokens) for peer, record in swarm.records.items()}
    fixed = {peer: record.intent.offer for peer, record in swarm.records.items() if record.intent.offer}

    def replaceable(peer: str) -> bool:
        return _fastest([legs[other] for other in legs if other != peer], swarm.total) < math.inf

    while peer := next(filter(replaceable, fixed), None):
        legs[peer] = _legs_possible(fixed.pop(peer), tokens)
    return _fastest(list(legs.values()), swarm.total)


def _fastest(peers: Sequence[Legs], total: int) -> float:
    """Tries every order of every subset of the peers, with every boundary between them."""
    best: list[dict[int, float]] = [{0: 0.0}, *({} for _ in range(total))]
    for start in range(total):
        for used, so_far in best[start].items():
            for index, legs in enumerate(peers):
                if (now_used := used | 1 << index) != used:
                    for end, seconds in legs.get(start, ()):
                        if so_far + seconds < best[end].get(now_used, math.inf):
                            best[end][now_used] = so_far + seconds
    return min(best[total].values(), default=math.inf)


def random_offer(sizes: Footprint, chance: random.Random, least: float = 0.15, most: float = 0.9) -> Offer:
    """Memory is a share of the model's weights, and speed runs from a small laptop's to a GPU's."""
    memory = sizes.weights(Blocks(0, len(sizes.block_bytes))) * least * (most / least) ** chance.random()
    return Offer((DeviceOffer(sizes, int(memory), 1e10 * 30 ** chance.random()),), None, 32768, movable=True)


def random_offers(chance: random.Random) -> list[Offer]:
    """Three to seven peers that can hold the model between them."""
    while True:
        sizes = chance.choice(MODELS)
        offers = [random_offer(sizes, chance) for _ in range(chance.randint(3, 7))]
        if best_seconds(offers, CONTEXTS[-1]) < math.inf:
            return offers


def grown(offers: Sequence[Offer], chance: random.Random, together: bool = False) -> Swarm:
    swarm = Swarm(len(offers[0].devices[0].footprint.block_bytes), chance)
    for name, offer in zip(chance.sample(range(1000), len(offers)), offers, strict=True):
        swarm.add(f"peer{name}", offer)
        if not together:
            swarm.settle()
    swarm.settle()
    return swarm


class Outcome(NamedTuple):
    """Times per token, against the best placement that has the context which the swarm ended with."""

    short_stream: float  # of 2,048 tokens
    long_stream: float  # of that whole context
    out_of_reach: bool  # no moves from there bring the long stream within the tolerance
    short_of_context: bool  # some placement has a longer context
    moves: int
    slowed_by_joiner: bool  # one more peer, slower than all, then left some stream slower
    uncoverings: int


def slowed_by_joiner(swarm: Swarm, like: Offer, chance: random.Random) -> bool:
    before = [swarm.seconds(tokens) for tokens in CONTEXTS]
    (device,) = random_offer(like.devices[0].footprint, chance, most=1.5).devices
    swarm.add("slow", replace(like, devices=(replace(device, bytes_per_second=5e9),)))
    swarm.settle()
    return any(swarm.seconds(t) > seconds * 1.000001 for t, seconds in zip(CONTEXTS, before, strict=True))


def trial(seed: int, together: bool = False) -> Outcome:
    chance = random.Random(seed)
    offers = random_offers(chance)
    swarm = grown(offers, chance, together)
    tokens = next((tokens for tokens in CONTEXTS if swarm.seconds(tokens) < math.inf), CONTEXTS[-1])
    seconds, best = swarm.seconds(tokens), best_seconds(offers, tokens)
    return Outcome(
        swarm.seconds(CONTEXTS[-1]) / best,
        seconds / best,
        seconds > best * TOLERANCE and best_within_reach(swarm, tokens) > best * TOLERANCE,
        tokens < CONTEXTS[0] and best_seconds(offers, 2 * tokens) < math.inf,
        len(swarm.moves),
        slowed_by_joiner(swarm, offers[0], chance),  # changes the swarm, so it follows the measures
        swarm.uncoverings,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--swarms", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--together", action="store_true", help="start each swarm's peers at one moment")
    options = parser.parse_args()
    if options.swarms < 1:
        parser.error("--swarms must be at least 1")
    seeds = range(options.first_seed, options.first_seed + options.swarms)
    outcomes = [trial(seed, options.together) for seed in seeds]
    moves = [outcome.moves for outcome in outcomes]
    for name in ("short_stream", "long_stream"):
        ratios = [getattr(outcome, name) for outcome in outcomes]
        over = [seed for seed, ratio in zip(seeds, ratios, strict=True) if ratio > TOLERANCE]
        print(
            f"{name.replace('_', ' ')}: mean {statistics.fmean(ratios):.3f}, worst {max(ratios):.3f}, ",
            end="",
        )
        print(f"{len(over)} of {len(ratios)} over {TOLERANCE:.2f}, seeds {over}")
    missed = {s: o for s, o in zip(seeds, outcomes, strict=True) if o.long_stream > TOLERANCE}
    unproven = {seed: o for seed, o in missed.items() if not o.out_of_reach}
    print(f"of those, out of reach without a gap or less context: {len(missed) - len(unproven)}")
    print(f"not shown to be so: {len(unproven)}, seeds {list(unproven)}")
    print(f"of these, a short stream beats that best: {sum(o.short_stream < 1 for o in unproven.values())}")
    print(f"with a shorter context than the best: {sum(outcome.short_of_context for outcome in outcomes)}")
    print(f"moves for each swarm: mean {statistics.fmean(moves):.2f}, most {max(moves)}")
    slowed = [seed for seed, outcome in zip(seeds, outcomes, strict=True) if outcome.slowed_by_joiner]
    print(f"left slower by a slower joiner: {len(slowed)}, seeds {slowed}")
    print(f"moves that uncovered a block: {sum(outcome.uncoverings for outcome in outcomes)}")


if __name__ == "__main__":
    main()
