"""Needs a GPU, and is skipped without one, except under `make gpu`."""

import os

import pytest
import torch

from bench.swarm import local_swarm
from peerd.actors.span.turn import run_turn
from peerd.client import connect
from peerd.engine.engines import EngineOptions, device_declines, footprint, load_engine
from peerd.protocol.engine import Work
from peerd.protocol.model import Blocks
from tests.engine.driving import checkpoint_of, load, quiet
from tests.engine.torch.checkpoints import FAMILIES, RECURRENT, save_family, whole_model
from tests.engine.torch.routes import (
    OTHER,
    TOKENS,
    in_chunks,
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


def on_gpu(model, start, end, **options):
    return load_engine(
        checkpoint_of(model), Blocks(start, end), EngineOptions(1, device=DEVICE, **options), quiet
    )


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


@needs_cuda
@pytest.mark.parametrize("quantize", ["none", "int8", "int4"])
def test_weights_take_the_memory_that_was_planned(quantize):
    options = EngineOptions(1, quantize=quantize, device=DEVICE)
    if reason := device_declines(options):
        pytest.skip(reason)
    on_gpu(CHAT_MODEL, 0, 1, quantize=quantize)  # The libraries' workspaces come with the first use.
    before = torch.cuda.memory_allocated()
    engine = on_gpu(CHAT_MODEL, 0, 30, quantize=quantize)
    planned = footprint(checkpoint_of(CHAT_MODEL), options).weights(engine.info.blocks)
    assert torch.cuda.memory_allocated() - before <= 1.1 * planned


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


@pytest.mark.parametrize("quantize", ["none", "int8", "int4"])
async def test_a_gpu_peer_and_a_cpu_peer_answer_together(quantize):
    if reason := device_declines(EngineOptions(1, quantize=quantize, device=DEVICE)):
        pytest.skip(reason)
    with local_swarm(CHAT_MODEL) as swarm:
        swarm.start(
            "0:20", options=("--device", DEVICE, *(["--quantize", quantize] if quantize != "none" else []))
        )
        swarm.start("20:30", options=("--device", "cpu"))
        question = "Monday, Tuesday, Wednesday,"
        async with (
            connect(swarm.invite) as client,
            client.generate(question, temperature=0, max_new_tokens=12) as stream,
        ):
            assert "Thursday" in "".join([token.text async for token in stream])
