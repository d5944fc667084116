"""The kernel's gradients: equal to autograd's, and the same bits however they are computed."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from peerd.engine.native import backward as native_backward
from peerd.engine.native.extension import kernel
from peerd.engine.runner import Engine
from peerd.protocol.model import Blocks
from tests.engine.differentiating import apart, autograd, backward, error, forward, least_bytes, noise
from tests.engine.native.models import (
    CONFIG,
    FORMATS,
    INT4,
    INT8,
    QWEN2_WITH_A_WINDOW,
    QWEN3_WITH_EVERYTHING,
    WHOLE,
    RandomWeights,
    assert_same_bits,
    load,
)

WIDTH = CONFIG["hidden_size"]
LENGTHS = (1, 70, 290, 64)
CASES = {
    "llama with biases": ("bfloat16", {"attention_bias": True, "mlp_bias": True, "intermediate_size": 301}),
    "qwen2 with a window": ("float16", QWEN2_WITH_A_WINDOW),
    "qwen3 with everything": ("float32", QWEN3_WITH_EVERYTHING),
    "a window of one": ("bfloat16", {"model_type": "mistral", "sliding_window": 1, "head_dim": 6}),
    "a window of a page": ("bfloat16", {"model_type": "mistral", "sliding_window": 64, "head_dim": 128}),
}


def engine_of(weights, **options):
    model = SimpleNamespace(blocks=weights.config["num_hidden_layers"], vocabulary=131, context=1 << 16)
    return Engine(load(weights, **options), model, follow=None)


def reference(weights):
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**weights.config)).eval()
    model.load_state_dict({name: torch.tensor(weights.as_float32(name)) for name in weights.tensors})
    return model


@pytest.mark.parametrize(("dtype", "changes"), CASES.values(), ids=CASES)
def test_outputs_and_gradients_equal_autograd(dtype, changes):
    weights = RandomWeights(dtype, **changes)
    hidden, gradient = noise(LENGTHS, WIDTH)
    for span, blocks in (WHOLE, WHOLE), (Blocks(1, 3), Blocks(1, 2)):
        engine = engine_of(weights, blocks=span)
        output, expected = autograd(reference(weights), blocks, LENGTHS, hidden, gradient)
        assert error(forward(engine, blocks, LENGTHS, hidden), output) < 2e-5
        assert error(backward(engine, blocks, LENGTHS, hidden, gradient), expected) < 2e-5


@pytest.mark.parametrize("formats", [INT8, INT4], ids=["int8", "int4"])
def test_quantised_gradients_follow_the_engines_own_outputs(formats):
    """So they are those of the dequantised matrices, which for int4 lie far from the checkpoint's."""
    engine, block, lengths = engine_of(RandomWeights(), formats=formats), Blocks(0, 1), [3] * 200
    hidden, gradient = noise(lengths, WIDTH)
    direction = backward(engine, block, lengths, hidden, gradient) - gradient
    step = 0.1 * np.random.default_rng(1).choice(np.float32([-1, 1]), hidden.shape)
    change = forward(engine, block, lengths, hidden + step) - forward(engine, block, lengths, hidden - step)
    measured = ((change / 2 - step) * gradient).reshape(200, -1).sum(1)
    predicted = (direction * step).reshape(200, -1).sum(1)
    assert np.linalg.norm(measured - predicted) < 0.15 * np.linalg.norm(measured)


@pytest.mark.parametrize("formats", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize("changes", [QWEN2_WITH_A_WINDOW, QWEN3_WITH_EVERYTHING], ids=["qwen2", "qwen3"])
def test_no_budget_split_batch_slice_thread_count_or_variant_changes_a_bit(monkeypatch, changes, formats):
    weights = RandomWeights(**changes)
    engine, (hidden, gradient) = engine_of(weights, formats=formats), noise(LENGTHS, WIDTH)
    expected = backward(engine, WHOLE, LENGTHS, hidden, gradient)

    least, ample = least_bytes(engine, WHOLE, LENGTHS), engine.ample_backward_bytes(WHOLE, sum(LENGTHS))
    for budget in least, (least + ample) // 2:
        assert_same_bits(backward(engine, WHOLE, LENGTHS, hidden, gradient, budget), expected)

    early, late = Blocks(0, 2), Blocks(2, 3)
    between = backward(engine, late, LENGTHS, forward(engine, early, LENGTHS, hidden), gradient)
    assert_same_bits(backward(engine, early, LENGTHS, hidden, between), expected)

    monkeypatch.setattr(native_backward, "_MOST_ROWS", 23)
    alone = [apart(rows, LENGTHS)[1] for rows in (hidden, gradient, expected)]
    for threads, variant in enumerate(kernel.variants(), start=3):
        other = engine_of(weights, formats=formats, threads=threads, variant=variant)
        assert_same_bits(backward(other, WHOLE, LENGTHS[1:2], *alone[:2]), alone[2])
