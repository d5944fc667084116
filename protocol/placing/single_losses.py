"""Which peers the swarm cannot lose, and what one spare would do about that."""

from collections.abc import Sequence
from typing import NamedTuple

from peerd.protocol.placing.holdings import Window


class Relief(NamedTuple):
    """Blocks count first: several spares may be needed for a large peer, which until then cannot move."""

    blocks: int = 0  # that gain a second holder
    peers: int = 0  # that then hold none alone


class SingleLosses:
    def __init__(self, windows: Sequence[Window], holders: Sequence[int]) -> None:
        """`holders` counts the `windows` over each block. While blocks are missing, nothing is a spare."""
        self._lone = 0 if 0 in holders else sum(1 << at for at, count in enumerate(holders) if count == 1)
        self._held_alone = [alone for window in windows if (alone := _served(window) & self._lone)]

    def relief(self, spare: Window) -> Relief:
        served = _served(spare)
        return Relief(
            (served & self._lone).bit_count(), sum(not alone & ~served for alone in self._held_alone)
        )


def _served(window: Window) -> int:
    return (1 << window.end) - (1 << window.end - window.limit)
