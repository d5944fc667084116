"""Shares one engine call among the steps that wait for it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from peerd.protocol import limits

# Steps this short are someone waiting for a token. It is also the least that a prompt advances in a turn.
SHORT_STEP_TOKENS = 16

# How long a turn spends on prompts: briefly while other sessions would have to wait for it.
_SHARED_SECONDS = 0.08
_ALONE_SECONDS = 0.5


def share_turn(needs: Sequence[int], prompt_tokens: int, most_steps: int | None = None) -> dict[int, int]:
    """How many of its tokens each waiting step computes, by its index. The longest waiter comes first.

    Short steps run whole, and long ones share `prompt_tokens`. At most `most_steps` run.
    """
    shares: dict[int, int] = {}
    room = limits.TURN_TOKENS
    for index, need in enumerate(needs):
        share = need if need <= SHORT_STEP_TOKENS else min(need, prompt_tokens, room)
        if len(shares) == most_steps:
            break
        if share > room or (need and not share):
            continue
        shares[index] = share
        room -= share
        if need > SHORT_STEP_TOKENS:
            prompt_tokens -= share
    return shares


def steps_per_turn(machines: Iterable[int]) -> int:
    """`machines` has the length of each open leg's route.

    If all sessions moved as one batch, one machine would work while the others waited. Each takes its
    share instead, so the batches follow one another round the ring.
    """
    return math.ceil(round(sum(1 / count for count in machines), 6))


@dataclass
class Pace:
    """A span's measured seconds per token and block."""

    decoding: float | None = None
    reading: float | None = None

    def record(self, tokens: int, token_blocks: int, seconds: float) -> None:
        if seconds <= 0:
            return
        if tokens == 1:
            self.decoding = _blend(self.decoding, seconds / token_blocks, 0.1)
        elif tokens >= SHORT_STEP_TOKENS:
            self.reading = _blend(self.reading, seconds / token_blocks, 0.5)

    def prompt_tokens(self, blocks: int, *, shared: bool) -> int:
        """How many prompt tokens the next turn may take, in whole multiples of a short step."""
        if self.reading is None:
            return 2 * SHORT_STEP_TOKENS
        tokens = (_SHARED_SECONDS if shared else _ALONE_SECONDS) / (self.reading * blocks)
        return max(1, int(min(tokens, limits.TURN_TOKENS)) // SHORT_STEP_TOKENS) * SHORT_STEP_TOKENS


def _blend(average: float | None, sample: float, weight: float) -> float:
    return sample if average is None else average + weight * (sample - average)
