"""How long a route takes to read a prompt, and the steps in which it does so soonest.

Long steps leave machines idle while the ring fills and empties. Short ones read the weights more often.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from peerd.protocol import limits
from peerd.protocol.routes.reading_pace import weight_at, work_of
from peerd.protocol.routes.routing import HolderName, Hop, machine_of

_STEP_SECONDS = 1.5e-3  # of a leg's machine, to take a step, pass it on and report it
_MOST_PARTS = 4  # so that the shortest step is still a prompt's, and does not jump the queues
_SIZES_TRIED = 12
_GRAINS = 8  # in the longest step. A span cuts its turns at such multiples, and a rest would cost a turn


class BlockCost(NamedTuple):
    """Seconds for one block."""

    token: float  # at the start of a prompt
    weights: float  # to read them all, as a step of many tokens does even in a mixture of experts


class ReadingForecast(NamedTuple):
    block: Callable[[HolderName], BlockCost]
    delay: Callable[[str | None, str | None], float]  # from a peer to a peer; None is the entry
    rate: Callable[[str, str], float]  # bytes a second


class Pipeline:
    """A route that is to read up to position `total`. Some legs already have `known` tokens."""

    def __init__(
        self, hops: Sequence[Hop], known: Mapping[Hop, int], total: int, forecast: ReadingForecast
    ) -> None:
        lacking = [range(min(known.get(hop, 0), total - 1), total) for hop in hops]
        self._positions = max(lacking, key=len)
        shape = hops[0].holder.span.cache
        self._width = shape.width
        self._machines: dict[object, list[tuple[float, float]]] = defaultdict(list)
        for hop, positions in zip(hops, lacking, strict=True):
            cost, blocks = forecast.block(hop.holder.name), hop.blocks.count
            share = len(positions) / len(self._positions)  # of the steps; it only passes the others on
            arithmetic = blocks * cost.token * work_of(positions, self._width)
            self._machines[machine_of(hop.holder)].append((arithmetic, blocks * cost.weights * share))
        peers = [hop.holder.peer for hop in hops]
        self._transfers = [
            len(positions) * shape.output_bytes / forecast.rate(*pair)
            for pair, positions in zip(itertools.pairwise(peers), lacking[1:], strict=True)
        ]
        self._delay = sum(itertools.starmap(forecast.delay, itertools.pairwise([None, *peers, None])))

    def seconds_in(self, steps: int) -> float:
        """The first step goes round, and each other follows at the pace of the slowest part."""
        # The weights arrive during the arithmetic, so only the longer of the two counts in full.
        stages = [
            sum(_STEP_SECONDS + math.hypot(arithmetic / steps, weights) for arithmetic, weights in legs)
            for legs in self._machines.values()
        ]
        stages += [seconds / steps for seconds in self._transfers]
        ring = sum(stages) + self._delay
        return ring + (steps - 1) * max(*stages, ring / limits.WINDOW_STEPS)

    @property
    def steps(self) -> int:
        tokens, longest = len(self._positions), limits.STEP_TOKENS
        fewest = math.ceil(tokens / longest)
        most = max(fewest, tokens // math.ceil(longest / _MOST_PARTS))
        counts = {fewest + (most - fewest) * index // _SIZES_TRIED for index in range(_SIZES_TRIED + 1)}
        return min(sorted(counts), key=self.seconds_in)

    @property
    def seconds(self) -> float:
        return self.seconds_in(self.steps)

    def step_ends(self) -> Iterator[int]:
        """Steps take equal times, since the others wait for the dearest. So later ones are shorter."""
        position, total, longest = self._positions.start, self._positions.stop, limits.STEP_TOKENS
        steps, grain = self.steps, math.ceil(longest / _GRAINS)
        work = work_of(self._positions, self._width) / steps
        while position < total:
            size = longest
            if steps > math.ceil(len(self._positions) / longest):
                size = grain * round(work / weight_at(position + work / 2, self._width) / grain)
            position = min(total, position + min(max(size, math.ceil(longest / _MOST_PARTS)), longest))
            yield position
