"""Shares a cache budget out between llama.cpp's cells and sequences, which it allocates once and for all.

A sequence takes whole pages of cells, and there are as many sequences as pages. So whatever a span's ledger
admits has room.
"""

from typing import NamedTuple

from peerd.engine.llamacpp.messages import BATCH_ROWS
from peerd.protocol.model import CacheShape, CacheTerm

_MOST_SEQUENCES = 127  # llama.cpp takes 256, but sizes its buffer of logits by their number
_LEAST_PAGE = 16

# A batch's attention mask, in RAM and on the device.
MASK_BYTES = 2 * 2 * BATCH_ROWS
# Beyond the budget: a batch for the head, and rounding by us and by llama.cpp.
SPARE_CELLS = 2 * BATCH_ROWS + _MOST_SEQUENCES
# Where sequences have a cost of their own, at most this share of the budget goes to all but the first.
SEQUENCES_SHARE = 1 / 3


class CacheCosts(NamedTuple):
    cell: int  # all that one position takes
    sequence: int  # whatever its length: recurrent states, windows and their snapshots


def paging(budget: int, costs: CacheCosts) -> tuple[int, int]:
    """How many pages there are, and how many cells each has."""
    rest = max(budget - costs.sequence, 0)
    more = int(rest * SEQUENCES_SHARE) // costs.sequence if costs.sequence else _MOST_SEQUENCES
    pages = max(1, min(1 + more, _MOST_SEQUENCES, rest // costs.cell // _LEAST_PAGE))
    cells = (rest - (pages - 1) * costs.sequence) // costs.cell
    return pages, max(1, -(-cells // pages))


def shape_of(budget: int, pages: int, page: int, blocks: int, width: int) -> CacheShape:
    """A cell spans all blocks, so a leg of some costs as much as one of all."""
    size = max(1, budget // (pages * page) - 4 * width)
    return CacheShape(size, 4 * width, page, terms=(CacheTerm(size, blocks=1, period=blocks),))
