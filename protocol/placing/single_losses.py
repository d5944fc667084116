"""Which peers the swarm cannot lose, and how many of them one spare would stand in for."""

from collections.abc import Sequence

from peerd.protocol.placing.holdings import Window


class SingleLosses:
    def __init__(self, windows: Sequence[Window], holders: Sequence[int]) -> None:
        """`holders` counts the `windows` over each block."""
        lone = sum(1 << block for block, count in enumerate(holders) if count == 1)
        self._held_alone = [alone for window in windows if (alone := _served(window) & lone)]

    def removed_by(self, spare: Window) -> int:
        """A peer counts only if the spare has all the blocks that it alone holds."""
        return sum(not alone & ~_served(spare) for alone in self._held_alone)


def _served(window: Window) -> int:
    return window._replace(start=window.end - window.limit).mask
