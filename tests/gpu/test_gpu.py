"""Needs a GPU, and is skipped without one, except under `make gpu`."""

import gc
import os

import numpy as np
import pytest
import torch

from bench.swarm import local_swarm
from peerd.actors.span.turn import run_turn
from peerd.client import connect
from peerd.engine.choice import EngineOptions, device_declines
from peerd.engine.engines import footprint, load_engine, open_adapters
from peerd.engine.torch import numerics
from peerd.protocol.engine import Work
from peerd.protocol.model import Blocks
from tests.adapters import save_adapter
from tests.engine.differentiating import autograd, backward, noise
from tests.engine.driving import checkpoint_of, load, quiet
from tests.engine.torch.checkpoints import FAMILIES, RECURRENT, edit_tensors, save_family, whole_model
from tests.engine.torch.routes import (
    OTHER,
    TOKENS,
    in_chunks,
    logits_of,
    open_route,
    relative_error,
    step,
    step_together,
)
from tests.models import CHAT_MODEL

DEVICE = "cuda:0" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else None
needs_cuda = pytest.mark.skipif(DEVICE != "cuda:0", reason="needs CUDA")


@pytest.fixture(autouse=True)
def _gpu():
    if DEVICE is None:
        (pytest.fail if os.environ.get("REQUIRE_GPU") else pytest.skip)("torch finds no GPU")


def gpu_options(**options):
    chosen = EngineOptions(1, device=DEVICE, **options)
    if reason := device_declines(chosen):
        pytest.skip(reason)
    return chosen


def on_gpu(model, start, end, **options):
    return load_engine(checkpoint_of(model), Blocks(start, end), gpu_options(**options), quiet)


@pytest.mark.parametrize("name", [*FAMILIES, *RECURRENT])
def test_a_route_over_the_gpu_and_the_cpu_is_close_to_the_whole_model(tmp_path, name):
    whole = whole_model(save_family(tmp_path, name, initializer_range=0.05))
    engines = [on_gpu(tmp_path, 0, 2), load(tmp_path, 2, 3), on_gpu(tmp_path, 3, 4)]
    sessions = [(open_route(engines), TOKENS), (open_route(engines), OTHER[:15])]
    for route, tokens in sessions:
        in_chunks(route, tokens[:-1])
    assert engines[0]._backend.pads and engines[0].info.precision.endswith("16")
    for logits, (_, tokens) in zip(step_together(sessions), sessions, strict=True):
        assert relative_error(logits, whole, tokens) < 0.08


# Heads as wide as published models', since torch picks its attention kernel by their width.
WIDE = {
    "hidden_size": 256,
    "head_dim": 64,
    "intermediate_size": 512,
    "initializer_range": 0.02,
    "max_position_embeddings": 512,
}
# Relative errors. A random model suffers more from int4 than a trained one.
TOLERANCES = {"none": 0.03, "int8": 0.04, "int4": 0.3}


@pytest.mark.parametrize("quantize", TOLERANCES)
@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3_moe"])
def test_long_sessions_in_each_format_are_close_to_the_whole_model(tmp_path, name, quantize):
    whole = whole_model(save_family(tmp_path, name, **WIDE))
    engines = [on_gpu(tmp_path, 0, 4, quantize=quantize)]
    sessions = [(open_route(engines), TOKENS * 7), (open_route(engines), OTHER[:15])]
    for route, tokens in sessions:
        in_chunks(route, tokens[:-1])
    for logits, (_, tokens) in zip(step_together(sessions), sessions, strict=True):
        assert relative_error(logits, whole, tokens) < TOLERANCES[quantize]


def test_int8_without_bfloat16_bears_large_activations(tmp_path, monkeypatch):
    monkeypatch.setattr(numerics, "has_bfloat16", lambda _: False)
    norm = "model.layers.1.post_attention_layernorm.weight"
    edit_tensors(save_family(tmp_path, "llama", **WIDE), lambda all: all | {norm: 200 * all[norm]})
    engine = on_gpu(tmp_path, 0, 4, quantize="int8")
    assert engine.info.precision == "transformers-int8-float16"
    logits = in_chunks(open_route([engine]), TOKENS)
    assert relative_error(logits, whole_model(tmp_path), TOKENS) < TOLERANCES["int8"]


@needs_cuda
def test_attention_is_not_cudnns_which_plans_anew_for_each_length(tmp_path):
    torch.backends.cuda.enable_cudnn_sdp(True)  # as in a new process
    route = open_route([on_gpu(save_family(tmp_path, "llama", **WIDE), 0, 4)])
    with torch.autograd.profiler.profile() as profile:
        in_chunks(route, TOKENS)
    kernels = {event.name for event in profile.function_events if "aten::_scaled_dot_product" in event.name}
    assert kernels and not any("cudnn" in name for name in kernels)


@pytest.mark.parametrize("quantize", TOLERANCES)
def test_gradients_are_close_to_autograds(tmp_path, quantize):
    whole, lengths = whole_model(save_family(tmp_path, "llama", **WIDE)), (1, 17, 300)
    hidden, gradient = noise(lengths, WIDE["hidden_size"])
    # Small inputs, or the gradient would be little but what the residual passes on.
    given = Blocks(1, 3), lengths, hidden / 50, gradient
    actual, expected = backward(on_gpu(tmp_path, 1, 3, quantize=quantize), *given), autograd(whole, *given)[1]
    assert np.linalg.norm(actual - expected) < TOLERANCES[quantize] * np.linalg.norm(expected)
    assert np.linalg.norm(gradient - expected) > 0.5 * np.linalg.norm(expected)


@pytest.mark.parametrize("quantize", TOLERANCES)
def test_an_adapter_is_close_to_pefts(tmp_path, quantize):
    model = save_family(tmp_path / "model", "llama", **WIDE)
    reference = save_adapter(tmp_path / "adapter", model, target_modules="all-linear")
    adapters = open_adapters(checkpoint_of(model), [("tuned", str(tmp_path / "adapter"))], quiet)
    engine = on_gpu(model, 0, 4, quantize=quantize, adapters=adapters)
    plain, tuned = open_route([engine]), open_route([engine])
    tuned[0].cache = engine.new_cache(engine.info.blocks, adapters[0].id.digest)
    errors = [
        relative_error(each, reference, TOKENS) for each in step_together([(tuned, TOKENS), (plain, TOKENS)])
    ]
    assert errors[0] < TOLERANCES[quantize] < errors[1]


@needs_cuda
@pytest.mark.parametrize("quantize", TOLERANCES)
def test_weights_take_the_memory_that_was_planned(quantize):
    options = gpu_options(quantize=quantize)
    on_gpu(CHAT_MODEL, 0, 1, quantize=quantize)  # The libraries' workspaces come with the first use.
    gc.collect()
    before = torch.cuda.memory_allocated()
    engine = on_gpu(CHAT_MODEL, 0, 30, quantize=quantize)
    planned = footprint(checkpoint_of(CHAT_MODEL), options).weights(engine.info.blocks)
    gc.collect()
    assert torch.cuda.memory_allocated() - before == pytest.approx(planned, rel=0.1)


@needs_cuda
def test_running_out_of_memory_fails_the_request_and_not_the_engine():
    engine = on_gpu(CHAT_MODEL, 0, 30)
    expected = step(open_route([engine]), TOKENS)
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + (64 << 20)) / total)
    try:
        works = {"huge": Work(engine.new_cache(Blocks(0, 30)), TOKENS * 200, 0)}
        assert "OutOfMemoryError" in run_turn(engine, [], works)[1]["huge"].reason
        del works
        assert step(open_route([engine]), TOKENS).argmax(1).tolist() == expected.argmax(1).tolist()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


async def answer_of_a_gpu_peer_and_a_cpu_peer(model, spans, quantize, prompt):
    gpu_options(quantize=quantize)
    with local_swarm(model) as swarm:
        quantizing = [] if quantize == "none" else ["--quantize", quantize]
        swarm.start(spans[0], options=("--device", DEVICE, *quantizing))
        swarm.start(spans[1], options=("--device", "cpu"))
        async with (
            connect(swarm.invite) as client,
            client.generate(prompt, temperature=0, max_new_tokens=12, ignore_eos=True) as stream,
        ):
            return [token async for token in stream]


@pytest.mark.parametrize("quantize", TOLERANCES)
async def test_a_gpu_peer_and_a_cpu_peer_choose_what_the_whole_model_ranks_highest(tmp_path, quantize):
    whole = whole_model(save_family(tmp_path, "llama", **WIDE))
    answer = await answer_of_a_gpu_peer_and_a_cpu_peer(tmp_path, ("0:3", "3:4"), quantize, TOKENS)
    ids = [token.id for token in answer]
    logits = logits_of(whole, TOKENS + ids)[len(TOKENS) - 1 : -1]
    # Rounding may swap two tokens that are nearly tied.
    shortfalls = logits.max(1) - logits[range(12), ids]
    assert shortfalls.max() < 3 * TOLERANCES[quantize] * logits.std()


@pytest.mark.parametrize("quantize", TOLERANCES)
async def test_a_gpu_peer_and_a_cpu_peer_answer_with_a_trained_model(quantize):
    question = "Monday, Tuesday, Wednesday,"
    answer = await answer_of_a_gpu_peer_and_a_cpu_peer(CHAT_MODEL, ("0:20", "20:30"), quantize, question)
    assert "Thursday" in "".join(token.text for token in answer)
