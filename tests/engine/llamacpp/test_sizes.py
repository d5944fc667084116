from hypothesis import given
from hypothesis import strategies as st

from peerd.engine.llamacpp.costs import BlockCosts
from peerd.engine.llamacpp.messages import Offload
from peerd.engine.llamacpp.offload import plan_offload
from peerd.engine.llamacpp.sizes import CacheCosts, paging, shape_of
from tests.protocol.seeded import seeded

WIDTH = 64


@seeded()
@given(st.integers(2000, 10**6), st.sampled_from([0, 10**5, 10**8]), st.integers(1, 10**6))
def test_a_ledger_admits_just_the_pages_that_the_budget_pays_for(cell, sequence, tokens):
    budget = sequence + tokens * cell
    pages, page = paging(budget, CacheCosts(cell, sequence))
    assert pages * (sequence + (page - 1) * cell) <= budget
    assert pages * page >= tokens * (2 / 3 if sequence else 1) - 1
    assert budget // shape_of(budget, pages, page, 5, WIDTH).size(2, 1) == pages


def test_experts_go_to_ram_before_any_block_does():
    def plan(room, device="cuda:0"):
        return plan_offload(device, room, [BlockCosts(weights=100, experts=90)] * 4, 50, cache_bytes=40)

    assert plan(None) == plan(490) == Offload("cuda:0", layers=5, experts_in_ram=0)
    assert plan(489) == plan(400) == Offload("cuda:0", layers=5, experts_in_ram=2)
    assert plan(220) == Offload("cuda:0", layers=5, experts_in_ram=4)
    assert plan(219) == Offload("cuda:0", layers=4, experts_in_ram=4)
    assert plan(140) == Offload("cuda:0", layers=1, experts_in_ram=4)
    assert plan(0) == Offload("cuda:0", layers=0, experts_in_ram=4)
    assert plan(0, "cpu") == Offload()
