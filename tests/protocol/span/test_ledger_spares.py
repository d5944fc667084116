"""What a spare may do to a prefix that a leg has just left."""

from types import SimpleNamespace

import pytest

from peerd.protocol.model import Blocks
from peerd.protocol.span.ledger import CacheKey, Ledger


@pytest.mark.parametrize("rewinds", [True, False])
def test_a_fresh_prefix_outlasts_the_spare_that_extends_it(rewinds):
    key, prefix = CacheKey(Blocks(0, 1), ""), list(range(100))
    ledger = Ledger(1000, SimpleNamespace(size=lambda _, room: room), lambda *_: object(), rewinds=rewinds)
    slot, _ = ledger.reserve(key, [], 100)
    slot.ids = list(prefix)
    ledger.release(slot)
    spare, _ = ledger.follow(key, [*prefix, 1], 200, lambda: None)
    spare.ids.append(1)
    ledger.unfollow(spare)
    assert ledger.follow(key, [999], 950, lambda: None) is None
    assert ledger.reserve(key, [*prefix, 2], 200)[0].ids == prefix
