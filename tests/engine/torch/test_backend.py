"""How the transformers path keeps caches, batches, fails, and runs in a GPU's formats."""

import gc
import weakref

import numpy as np
import pytest
import torch

from peerd.actors.span.turn import run_turn
from peerd.engine import torch as torch_engine
from peerd.engine.choice import EngineOptions
from peerd.engine.engines import load_engine
from peerd.engine.torch import backend
from peerd.engine.torch.ragged import Ragged
from peerd.protocol.engine import Work
from peerd.protocol.errors import SetupError
from peerd.protocol.model import Blocks
from tests.engine.driving import checkpoint_of, quiet, values
from tests.engine.torch.checkpoints import GROUPED, save_family, whole_model
from tests.engine.torch.routes import (
    OTHER,
    TOKENS,
    assert_matches,
    in_chunks,
    load_span,
    load_spans,
    open_route,
    relative_error,
    step,
    step_together,
)
from tests.models import save_tiny_llama


def out_of_memory(*_, **__):
    raise torch.OutOfMemoryError("CUDA out of memory")


def test_decoding_neither_moves_nor_pads_a_cache(tiny, monkeypatch):
    engines = load_spans(tiny, 0, 6)
    sessions = [(open_route(engines), TOKENS[:30]), (open_route(engines), OTHER[:12])]
    step_together([(route, tokens[:-3]) for route, tokens in sessions])
    states = [route[0].cache.state for route, _ in sessions]
    before = [state.attention[3][0] for state in states]
    monkeypatch.setattr(Ragged, "_pad", lambda _: pytest.fail("a cache was copied"))
    for left in (2, 1, 0):
        step_together([(route, tokens[: len(tokens) - left]) for route, tokens in sessions])
    assert all(state.attention[3][0] is keys for state, keys in zip(states, before, strict=True))


def test_a_cache_gives_its_memory_back(tiny):
    (leg,) = route = open_route(load_spans(tiny, 0, 6))
    step(route, TOKENS)
    leg.engine.truncate(leg.cache, 5)
    held = sum(
        each.untyped_storage().nbytes() for pair in leg.cache.state.attention.values() for each in pair
    )
    shape = leg.engine.info.cache
    assert held == 6 * shape.page * shape.block_bytes
    leg.held = 5
    gc.disable()
    try:
        step(route, TOKENS[:6])
        keys, leg.cache = weakref.ref(leg.cache.state.attention[0][0]), None
        assert keys() is None
    finally:
        gc.enable()


def test_short_sessions_are_not_padded_to_a_very_long_one(tiny, monkeypatch):
    monkeypatch.setattr(backend, "PADDING_POSITIONS", 0)
    (engine,) = engines = load_spans(tiny, 0, 6)
    sessions = [(open_route(engines), TOKENS[:length]) for length in (3, 40, 4, 5)]
    step_together([(route, tokens[:-1]) for route, tokens in sessions])
    sizes = []
    with engine._backend._model.model.embed_tokens.register_forward_pre_hook(
        lambda _, ids: sizes.append(len(*ids))
    ):
        engine.run([Work(route[0].cache, tokens, len(tokens) - 1) for route, tokens in sessions])
    assert sizes == [3, 1]


def test_a_family_that_ignores_padding_runs_unequal_sessions_apart(tiny, monkeypatch):
    monkeypatch.setattr(torch_engine.TorchBackend, "_padding", lambda *_: {})
    engines = load_spans(tiny, 0, 6)
    sessions = [(open_route(engines), TOKENS), (open_route(engines), OTHER[:7])]
    step_together([(route, tokens[:-1]) for route, tokens in sessions])
    for logits, (_, tokens) in zip(step_together(sessions), sessions, strict=True):
        assert_matches(logits, whole_model(tiny), tokens)


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5"])
@pytest.mark.parametrize("stage", ["last block", "head"])
def test_running_out_of_memory_fails_one_request_and_leaves_its_batch_right(tmp_path, name, stage):
    """By then the blocks, or all but one, have taken in the innocent request's token too."""
    whole = whole_model(save_family(tmp_path, name))
    (engine,) = engines = load_spans(tmp_path, 0, 4)
    innocent, guilty = open_route(engines), open_route(engines)
    step_together([(innocent, TOKENS[:20]), (guilty, OTHER[:9])])
    works = {
        "innocent": Work(innocent[0].cache, TOKENS[:21], 20, outputs=21, samples=1),
        "guilty": Work(guilty[0].cache, OTHER[:10], 9, samples=1),
    }
    turns = iter([out_of_memory, lambda: None, out_of_memory])  # together, then one by one
    model = engine._backend._model
    module = model.lm_head if stage == "head" else model.model.layers[3].mlp
    with module.register_forward_pre_hook(lambda *_: next(turns)()):
        outcomes, failures = run_turn(engine, [], works)
    assert failures == {"guilty": ("request", "OutOfMemoryError: CUDA out of memory")}
    assert_matches(engine._backend.logits(values(outcomes["innocent"].hidden)), whole, TOKENS[:21])
    innocent[0].held = 21
    assert_matches(step(innocent, TOKENS), whole, TOKENS)


def test_running_out_of_memory_while_loading_says_what_to_do(tiny, monkeypatch):
    monkeypatch.setattr(torch_engine.Numerics, "place_block", out_of_memory)
    with pytest.raises(SetupError, match=r"ran out of memory while loading blocks 1:3\. Hold fewer"):
        load_span(tiny, 1, 3)


def test_a_recurrent_cache_refuses_to_go_further_back(tmp_path):
    (leg,) = route = open_route(load_spans(save_family(tmp_path, "lfm2"), 0, 4))
    in_chunks(route, TOKENS)
    with pytest.raises(ValueError, match="cannot go back to 10"):
        leg.engine.truncate(leg.cache, 10)
    assert leg.engine.info.cache.size(4, 1) > 4 * leg.engine.info.cache.state_bytes > 0


@pytest.mark.parametrize("name", ["gemma3", "gpt2", "gpt_oss", "deepseek_v3", "qwen3_5", "mamba"])
def test_sixteen_bit_spans_batch_and_stay_close(tmp_path, name):
    whole = whole_model(save_family(tmp_path, name, initializer_range=0.05))
    engines = load_spans(tmp_path, 0, 2, 4, dtype=torch.bfloat16)
    sessions = [(open_route(engines), TOKENS), (open_route(engines), OTHER[:15])]
    step_together([(route, tokens[:-1]) for route, tokens in sessions])
    assert {(engine._backend.pads, engine._backend.stepwise) for engine in engines} == {
        (True, name == "mamba")
    }
    for logits, (_, tokens) in zip(step_together(sessions), sessions, strict=True):
        assert 1e-4 < relative_error(logits, whole, tokens) < 0.06


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_hidden_states_travel_in_the_dtype_they_were_computed_in(tiny, dtype):
    engine = load_span(tiny, 0, 2, dtype=getattr(torch, dtype))
    cache = engine.new_cache(Blocks(0, 2))
    hidden = engine.run([Work(cache, TOKENS, 0, outputs=40)])[0].hidden
    assert (hidden.dtype, len(hidden.data), engine.info.precision) == (
        dtype,
        40 * 128 * 2,
        f"transformers-{dtype}",
    )
    np.testing.assert_array_equal(values(hidden), cache.outputs.read(0, 40))


def test_torchao_shrinks_a_span_as_predicted(tiny):
    engine = load_span(tiny, 2, 4, dtype=torch.bfloat16, quantize="int8")
    parts = [
        part
        for weight in engine._backend._model.parameters()
        for part in ([weight.qdata, weight.scale, weight.zero_point] if weight.ndim == 2 else [weight])
    ]
    sizes = torch_engine.SplitModel(checkpoint_of(tiny).config).footprint(
        torch_engine.Numerics("cuda:0", torch.bfloat16, "int8")
    )
    assert sum(part.nbytes for part in parts) == sizes.weights(Blocks(2, 4))
    assert engine.info.quantization == "int8"


def test_peers_of_different_paths_dtypes_and_quantisation_chain(tmp_path):
    folder = save_tiny_llama(tmp_path, blocks=5)
    engines = [
        load_span(folder, 0, 1, dtype=torch.bfloat16),
        load_engine(checkpoint_of(folder), Blocks(1, 2), EngineOptions(1, quantize="int8"), quiet),
        load_span(folder, 2, 3, dtype=torch.float16),
        load_span(folder, 3, 4, dtype=torch.bfloat16, quantize="int8"),
        load_span(folder, 4, 5),
    ]
    assert len({engine.info.precision for engine in engines}) == 5
    assert relative_error(in_chunks(open_route(engines), TOKENS), whole_model(folder), TOKENS) < 0.08


def test_a_family_whose_blocks_read_the_caches_length_is_right_beside_a_longer_session(tmp_path):
    experts = {"num_local_experts": 2, "intermediate_size_mlp": 64, "no_rope_layers": [1, 0, 1, 0]}
    folder = save_family(tmp_path, "llama4_text", floor_scale=16, **GROUPED, **experts)
    engines = load_spans(folder, 0, 4)
    sessions = [(open_route(engines), TOKENS), (open_route(engines), OTHER[:7])]
    step_together([(route, tokens[:-1]) for route, tokens in sessions])
    for logits, (_, tokens) in zip(step_together(sessions), sessions, strict=True):
        assert_matches(logits, whole_model(folder), tokens)


def test_a_cache_is_allocated_once_for_its_reservation(tiny):
    (engine,) = load_spans(tiny, 0, 6)
    cache = engine.new_cache(engine.info.blocks)
    engine.run([Work(cache, TOKENS[:2], 0, room=100)])
    keys = cache.state.attention[0][0]
    engine.run([Work(cache, TOKENS * 2, 2, room=100)])
    engine.run([Work(cache, TOKENS[:3], 2, room=100)])
    assert cache.state.attention[0][0] is keys
