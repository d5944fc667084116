"""How fast a span reads prompts, in a measure that does not depend on where in a prompt it was taken."""

from collections.abc import Sequence

from peerd.protocol import limits

_LEAST_HORIZON = 1024
_REMEMBERED_TOKENS = 1024


def weight_at(position: float, width: int) -> float:
    """A token's cost against a prompt's first. Attention equals all else at about twice the width."""
    return 1 + position / max(_LEAST_HORIZON, 2 * width)


def work_of(positions: range, width: int) -> float:
    return len(positions) * weight_at((positions.start + positions.stop) / 2, width)


class ReadingPace:
    def __init__(self, width: int) -> None:
        self._width = width
        self._work = self._seconds = 0.0

    @property
    def seconds_per_block(self) -> float | None:
        """For a token at the start of a prompt. None until measured."""
        return self._seconds / self._work if self._work else None

    def record(self, works: Sequence[tuple[range, int]], samples: int, seconds: float) -> None:
        """A turn ran those positions on so many blocks. If it sampled often, the time is the head's."""
        tokens = sum(len(positions) for positions, _ in works)
        if tokens > limits.GUESSES and samples <= 1 and seconds > 0:
            fade = max(0, 1 - tokens / _REMEMBERED_TOKENS)
            self._work = fade * self._work + sum(work_of(at, self._width) * blocks for at, blocks in works)
            self._seconds = fade * self._seconds + seconds
