"""Gradients on the transformers path."""

import tracemalloc
from functools import partial
from itertools import accumulate

import numpy as np
import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaMLP

from peerd.engine.torch import backward as family_backward
from peerd.engine.torch import frozen
from peerd.protocol.model import Blocks
from tests.engine.differentiating import autograd, backward, error, forward, least_bytes, noise
from tests.engine.torch.checkpoints import BLOCKS, SMALL, save_family, whole_model
from tests.engine.torch.routes import load_span

WIDTH = SMALL["hidden_size"]
WHOLE = Blocks(0, BLOCKS)
LENGTHS = (1, 17, 45)  # computed again, kept as a graph, and cut into chunks


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr(family_backward, "CHUNK_TOKENS", 20)


@pytest.mark.parametrize("name", ["gpt2", "gemma2", "bloom", "mixtral", "lfm2"])
def test_outputs_and_gradients_equal_autograd(tmp_path, name):
    model = whole_model(save_family(tmp_path, name))
    hidden, gradient = noise(LENGTHS, WIDTH)
    for blocks in Blocks(0, 2), Blocks(2, 3):
        engine = load_span(tmp_path, blocks.start, blocks.end + 1)
        output, expected = autograd(model, blocks, LENGTHS, hidden, gradient)
        assert error(forward(engine, blocks, LENGTHS, hidden), output) < 2e-5
        assert error(backward(engine, blocks, LENGTHS, hidden, gradient), expected) < 2e-5


def test_small_gradients_survive_float16(tmp_path):
    engine = load_span(save_family(tmp_path, "llama"), 0, 1, dtype=torch.float16)
    hidden, gradient = noise([20], WIDTH)
    given = Blocks(0, 1), [20], hidden, gradient * 1e-9
    assert error(backward(engine, *given), autograd(whole_model(tmp_path), *given)[1]) < 0.01


@pytest.mark.parametrize("unpacks", [True, False], ids=["unpacked", "by unit vectors"])
def test_quantised_gradients_are_those_of_the_dequantised_matrices(tmp_path, monkeypatch, unpacks):
    folder, block = save_family(tmp_path, "qwen2", intermediate_size=512), Blocks(0, 1)
    plain, engine = load_span(folder, 0, 1), load_span(folder, 0, 1, quantize="int8")
    assert engine.info.backward == plain.info.backward  # so its graphs keep no float copy of a matrix
    monkeypatch.setattr(frozen, "SLICE_COLUMNS", 24)
    monkeypatch.setattr(frozen, "_unpacks", lambda _: unpacks)
    model = whole_model(folder)
    for name, weight in engine._backend._model.named_parameters():
        if hasattr(weight, "qdata"):
            model.get_parameter(name).data = weight.dequantize()
    given = block, LENGTHS, *noise(LENGTHS, WIDTH)
    assert error(backward(engine, *given), autograd(model, *given)[1]) < 2e-5


def test_blocks_that_autograd_cannot_follow_still_run_forward(tmp_path, monkeypatch):
    monkeypatch.setattr(LlamaMLP, "forward", lambda _, hidden: hidden.sigmoid().mul_(2))
    engine, (hidden, gradient) = load_span(save_family(tmp_path, "llama"), 0, BLOCKS), noise([3], WIDTH)
    assert engine.info.backward is None
    assert np.isfinite(forward(engine, WHOLE, [3], hidden)).all()
    with pytest.raises(ValueError, match="cannot be differentiated"):
        backward(engine, WHOLE, [3], hidden, gradient, 1 << 30)


def peak_bytes(work):
    """Torch's peak plus NumPy's."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()
        work()
        arrays = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return arrays + max(
        accumulate(each.nbytes() for each in sorted(changes, key=lambda each: each.start_ns()))
    )


@pytest.mark.parametrize(("lengths", "ample"), [([1100], False), ([256, 200], True)], ids=["long", "short"])
def test_attention_that_holds_its_scores_stays_within_the_budget(tmp_path, monkeypatch, lengths, ample):
    monkeypatch.undo()
    folder, blocks = save_family(tmp_path, "bloom"), Blocks(0, 2 + ample)
    engine = load_span(folder, 0, blocks.end)
    budget = (
        engine.ample_backward_bytes(blocks, sum(lengths)) if ample else least_bytes(engine, blocks, lengths)
    )
    peak = peak_bytes(partial(backward, engine, blocks, lengths, *noise(lengths, WIDTH), budget))
    assert budget / 5 < peak <= budget
