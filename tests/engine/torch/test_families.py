"""Every family, split, against transformers running it whole."""

from types import SimpleNamespace

import pytest

from peerd.engine.choice import EngineOptions
from peerd.engine.engines import footprint
from peerd.protocol.model import Blocks
from tests.engine.driving import checkpoint_of
from tests.engine.torch.checkpoints import FAMILIES, RECURRENT, save_family, whole_model
from tests.engine.torch.routes import (
    OTHER,
    TOKENS,
    Leg,
    assert_matches,
    in_chunks,
    load_spans,
    open_route,
    step,
    step_together,
)


@pytest.fixture(scope="module", params=[*FAMILIES, *RECURRENT])
def split(request, tmp_path_factory):
    folder = save_family(tmp_path_factory.mktemp(request.param), request.param)
    engines = load_spans(folder, 0, 1, 3, 4)
    assert {engine.info.rewinds for engine in engines} == {request.param in FAMILIES}
    return SimpleNamespace(folder=folder, engines=engines, whole=whole_model(folder))


def test_chunks_past_the_window_give_the_whole_models_logits(split):
    assert_matches(in_chunks(open_route(split.engines), TOKENS), split.whole, TOKENS)


def test_sessions_at_unequal_positions_share_one_forward(split):
    sessions = [(open_route(split.engines), tokens) for tokens in (TOKENS[:6], OTHER[:35], TOKENS[5:20])]
    step_together([(route, tokens[:-4]) for route, tokens in sessions])
    calls = []
    middle = split.engines[1]._backend._model
    with middle.register_forward_pre_hook(lambda *_: calls.append(1)):
        for left in (3, 2, 0):
            logits = step_together([(route, tokens[: len(tokens) - left]) for route, tokens in sessions])
    assert len(calls) == (4 if split.engines[1]._backend.stepwise else 3)
    for each, (_, tokens) in zip(logits, sessions, strict=True):
        assert_matches(each, split.whole, tokens)


def test_a_step_can_be_taken_back(split):
    """As rejected guesses are, and the steps of a batch that failed."""
    route = open_route(split.engines)
    step(route, TOKENS[:30])
    step(route, TOKENS[:30] + OTHER[:5])
    for leg in route:
        leg.held = 32 if leg.engine.info.rewinds else 30
    tokens = TOKENS[:30] + OTHER[:2] + TOKENS[:4]
    assert_matches(step(route, tokens), split.whole, tokens)


def test_a_copied_prefix_and_its_source_go_their_own_ways(split):
    source, copy = open_route(split.engines), open_route(split.engines)
    step(source, TOKENS[:20])
    for old, new in zip(source, copy, strict=True):
        new.held = 13 if old.engine.info.rewinds else 20
        old.engine.copy_prefix(old.cache, new.cache, new.held)
    tokens = TOKENS[: copy[0].held] + OTHER[:9]
    assert_matches(in_chunks(copy, tokens, ends=[21]), split.whole, tokens)
    assert_matches(step(source, TOKENS), split.whole, TOKENS)


def test_a_lost_span_is_replaced_by_two_legs_fed_from_the_survivors(split):
    first, _, last = route = open_route(split.engines)
    in_chunks(route, TOKENS[:25])
    (spare,) = load_spans(split.folder, 0, 4)
    route = [first, Leg(spare, Blocks(1, 2)), Leg(spare, Blocks(2, 3)), last]
    for end in (26, 27, 40):
        logits = step(route, TOKENS[:end])
    assert_matches(logits, split.whole, TOKENS)


def test_the_config_alone_gives_the_memory_that_is_used(split):
    predicted = footprint(checkpoint_of(split.folder), EngineOptions(1, "transformers"))
    route = open_route(split.engines)
    in_chunks(route, TOKENS, ends=[39])
    cached = []
    for leg in route:
        weights = sum(weight.nbytes for weight in leg.engine._backend._model.parameters())
        assert (weights, leg.engine.info.cache) == (predicted.weights(leg.cache.blocks), predicted.cache)
        state = leg.cache.state
        cached += [(keys.nbytes + values.nbytes) // 64 for keys, values in state.attention.values()]
        for tensors in state.recurrent.values():
            assert 2 * sum(tensor.nbytes for tensor in tensors.values()) == predicted.cache.state_bytes
    assert max(cached, default=0) == predicted.cache.block_bytes
