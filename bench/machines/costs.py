"""What the kernel takes on one core, as tables from which the simulator prices any turn."""

import statistics
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial

import msgspec
import numpy as np

from bench.kernel import CHUNK, load_whole
from bench.machines.rig import QUANTIZE, on_core, size_of
from peerd.engine.backend import Segment, SequenceState
from peerd.protocol.model import Blocks

_BLOCK_TOKENS, _HEAD_ROWS = (1, 2, 4, 8, 16, 32, 128), (1, 2, 4, 8, 16)
_FAR, _FAR_BLOCKS, _FAR_TOKENS = 1536, 4, 64
_TIMED_TOKENS = 40


class Costs(msgspec.Struct, frozen=True):
    """In seconds."""

    blocks: int
    head_blocks: float
    width: int
    block: dict[int, float]  # by the tokens in a turn
    head: dict[int, float]  # by the tokens sampled
    cache_read: float  # for each earlier position, in a block, once for each step
    attention: float  # likewise, but for each of the step's tokens

    def turn(self, steps: Sequence[tuple[int, int]], blocks: int, samples: int) -> float:
        """`steps` has the position and the tokens of each."""
        attention = sum(at * (self.cache_read + count * self.attention) for at, count in steps if count)
        weights = _look_up(self.block, sum(count for _, count in steps))
        return blocks * (weights + attention) + _look_up(self.head, samples)


def _look_up(table: dict[int, float], count: int) -> float:
    """Between entries it interpolates, and past the last it keeps that one's rate."""
    return float(np.interp(count, [0, *table], [0, *table.values()])) * max(1, count / max(table))


def measure_costs(model: str, rounds: int) -> Costs:
    backend, (blocks, head_blocks) = load_whole(model, 1, QUANTIZE), size_of(model)
    whole, few = backend.new_state(Blocks(0, blocks)), backend.new_state(Blocks(0, _FAR_BLOCKS))

    def run(state: SequenceState, position: int, count: int) -> np.ndarray:
        return backend.forward([Segment(state, position, list(range(count)), None)])[0]

    def seconds(action: Callable[[], object]) -> float:
        samples = []
        for _ in range(rounds):
            run(whole, 0, 1)  # which empties the processor's caches, as the rest of a token does
            began = time.perf_counter()
            action()
            samples.append(time.perf_counter() - began)
        return statistics.median(samples)

    hidden = run(whole, 0, CHUNK)
    near = [seconds(partial(run, few, 0, count)) for count in (1, _FAR_TOKENS)]
    for position in range(0, _FAR, CHUNK):
        run(few, position, CHUNK)
    far = [seconds(partial(run, few, _FAR, count)) for count in (1, _FAR_TOKENS)]
    one, many = (max(0, late - early) / _FAR / _FAR_BLOCKS for early, late in zip(near, far, strict=True))
    attention = max(0, many - one) / (_FAR_TOKENS - 1)
    return Costs(
        blocks,
        head_blocks,
        backend.width,
        {count: seconds(partial(run, whole, 0, count)) / blocks for count in _BLOCK_TOKENS},
        {count: seconds(partial(backend.logits, hidden[:count])) for count in _HEAD_ROWS},
        max(0, one - attention),
        attention,
    )


def measure_crowding(model: str, cores: Sequence[int], rounds: int) -> list[float]:
    """How much longer a token takes on one core while the other decodes too. Real machines would give 1."""
    blocks = Blocks(0, size_of(model)[0])
    backends = [load_whole(model, 1, QUANTIZE) for _ in range(2)]

    def decode(index: int, enough: Callable[[int], bool]) -> float:
        state, samples = backends[index].new_state(blocks), list[float]()
        with on_core(cores[index]):
            while not enough(len(samples)):
                began = time.perf_counter()
                backends[index].forward([Segment(state, 0, [0], None)])
                samples.append(time.perf_counter() - began)
        return statistics.median(samples)

    def ratio() -> float:
        alone, ended = decode(0, _TIMED_TOKENS.__eq__), threading.Event()
        other = threading.Thread(target=decode, args=(1, lambda _: ended.is_set()))
        other.start()
        together = decode(0, _TIMED_TOKENS.__eq__)
        ended.set()
        other.join()
        return together / alone

    return [ratio() for _ in range(rounds)]
