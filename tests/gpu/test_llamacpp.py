"""The llama.cpp engine on the device that LLAMACPP_DEVICE names. `make gpu` and `make vulkan` set it."""

import functools
import os
from contextlib import closing
from itertools import accumulate, pairwise

import numpy as np
import pytest

from bench.swarm import local_swarm
from peerd.client import connect
from peerd.engine.backend import Segment
from peerd.engine.llamacpp import loading
from peerd.engine.llamacpp.offload import plan_offload
from peerd.protocol.model import Blocks
from tests.product.harness import GREEDY, launch_rigged, replace_held, rig, start_rigged, status_at
from tests.tiny_gguf import save_tiny_gguf

DEVICE = os.environ.get("LLAMACPP_DEVICE")
if not DEVICE:
    pytest.skip("LLAMACPP_DEVICE names no device", allow_module_level=True)

from tests.engine.llamacpp.architectures import MODELS, write  # noqa: E402
from tests.engine.llamacpp.driving import span_of, weights_of  # noqa: E402

DEPTH = 4
# From 32 rows up, llama.cpp copies the chosen experts out of RAM and multiplies on the device.
BATCHES = [[3 + 7 * each % 100 for each in range(40)], [5], [90], [41, 8, 77]]
# Relative errors. A cut only keeps some operations from being fused, but another device rounds throughout.
ACROSS_CUTS, ACROSS_DEVICES = 0.005, 0.02
LOGPROB_ERROR = 0.06


@pytest.fixture(scope="module")
def file_of(tmp_path_factory):
    @functools.cache
    def file_of(name):
        return write(MODELS[name] | {"num_hidden_layers": DEPTH}, tmp_path_factory.mktemp("model"))

    return file_of


def run_leg(backend, start, end, hidden):
    """Gives the logits if it ends the model."""
    state, outputs = backend.new_state(Blocks(start, end)), []
    for ids, position in zip(BATCHES, accumulate(map(len, BATCHES), initial=0), strict=False):
        rows = None if hidden is None else hidden[position : position + len(ids)].copy()
        (output,) = backend.forward([Segment(state, position, ids, rows)])
        outputs.append((backend.logits(output) if end == DEPTH else output).copy())
    return np.concatenate(outputs)


def over_spans(path, *cuts, **resources):
    hidden = None
    for start, end in pairwise([0, *cuts, DEPTH]):
        with closing(span_of(path, start, end, **resources)) as backend:
            hidden = run_leg(backend, start, end, hidden)
    return hidden


def over_legs(path, *cuts, **resources):
    hidden = None
    with closing(span_of(path, 0, DEPTH, **resources)) as backend:
        for start, end in pairwise([0, *cuts, DEPTH]):
            hidden = run_leg(backend, start, end, hidden)
    return hidden


def worst_error(actual, expected):
    """Of any token's logits."""
    return (np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()


@pytest.mark.parametrize("name", ["llama", "qwen3moe", "gpt-oss", "deepseek2"])
def test_spans_and_middle_legs_are_close_to_the_whole_and_that_to_the_cpu(file_of, name):
    path = file_of(name)
    whole = over_spans(path, device=DEVICE)
    assert 0 < worst_error(whole, over_spans(path)) < ACROSS_DEVICES  # the same bits would be the CPU's
    assert worst_error(over_spans(path, 1, 3, device=DEVICE), whole) < ACROSS_CUTS
    assert worst_error(over_legs(path, 1, 3, device=DEVICE), whole) < ACROSS_CUTS


@pytest.mark.parametrize("blocks_in_ram", [0, 2])
@pytest.mark.parametrize("name", ["qwen3moe", "gpt-oss"])
def test_legs_skip_blocks_whose_experts_are_in_ram(file_of, monkeypatch, name, blocks_in_ram):
    path, layers = file_of(name), DEPTH + 1 - blocks_in_ram

    def plan_with_the_least_room(device, _, *costs):
        """That keeps `layers` on the device."""
        plans = (plan_offload(device, room, *costs) for room in range(0, 1 << 30, 1024))
        plan = next(plan for plan in plans if plan.layers >= layers)
        assert (plan.layers, plan.experts_in_ram) == (layers, DEPTH)
        return plan

    expected = over_spans(path)
    monkeypatch.setattr(loading, "plan_offload", plan_with_the_least_room)
    whole = over_legs(path, device=DEVICE)
    assert 0 < worst_error(whole, expected) < ACROSS_DEVICES
    assert worst_error(over_legs(path, 1, 3, device=DEVICE), whole) < ACROSS_CUTS


def test_a_device_with_room_for_half_of_the_weights_shares_the_work_with_the_cpu(file_of):
    path = file_of("qwen3moe")
    room = sum(tensor.size for tensor in weights_of(path).contents.tensors.values()) // 2
    shared = over_legs(path, 1, 3, device=DEVICE, device_bytes=room, tokens=64)
    assert 0 < worst_error(shared, over_spans(path)) < ACROSS_DEVICES


async def test_two_peers_answer_as_the_cpu_does_through_a_kill(tmp_path):
    path, prompt = save_tiny_gguf(tmp_path / "tiny.gguf", "F16"), list(range(10, 50))
    engine, asking = ("--engine", "llamacpp"), GREEDY | {"logprobs": 10, "speculate": False}
    with local_swarm(path) as swarm:
        first, doomed = start_rigged(swarm, "0:2", "2:4", options=(*engine, "--device", DEVICE))
        rig(doomed, hold=len(prompt) + 8)
        async with (
            connect(first.invite) as client,
            client.generate(prompt, max_new_tokens=16, **asking) as stream,
        ):
            replace_held(doomed, spare := launch_rigged(swarm, "2:4", *engine, "--device", DEVICE))
            answer = [token async for token in stream]
        precisions = {peer.id: peer.precision for peer in status_at(first).peers}
        assert all(precisions[peer.id].endswith(DEVICE.partition(":")[0]) for peer in (first, spare))
    assert len(answer) == 16

    with local_swarm(path) as swarm:
        # `make vulkan` has its build on PYTHONPATH, and this peer must run the usual one.
        swarm.launch("0:4", *engine, "--device", "cpu", environment={"PYTHONPATH": ""}).wait_ready()
        async with connect(swarm.invite) as client:
            # Rounding may swap two tokens that are nearly tied, so the CPU is given the device's choices.
            for token in answer:
                async with client.generate(prompt, max_new_tokens=1, **asking) as stream:
                    (reference,) = [each async for each in stream]
                expected = {each.id: each.logprob for each in reference.top_logprobs}
                likeliest = {each.id: each.logprob for each in token.top_logprobs[:3]}
                assert likeliest == pytest.approx({id: expected[id] for id in likeliest}, abs=LOGPROB_ERROR)
                assert expected[token.id] > reference.logprob.logprob - 2 * LOGPROB_ERROR
                prompt = [*prompt, token.id]
