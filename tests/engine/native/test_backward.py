"""The kernel's gradients: equal to autograd's, and the same bits however they are computed."""

import subprocess
import sys
from functools import reduce
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from peerd.engine.files.weights import to_float32
from peerd.engine.native import backward as native_backward
from peerd.engine.native.extension import kernel
from peerd.engine.runner import Runner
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

pytestmark = pytest.mark.usefixtures("one_torch_thread")

WIDTH = CONFIG["hidden_size"]
LENGTHS = (1, 70, 290, 64)  # more than one call's rows, so a cut falls inside a sequence
INT4_LEVELS = np.array([0, 16, 27, 35, 43, 50, 56, 62, 67, 73, 79, 86, 92, 100, 109, 120])
CASES = {
    "llama with biases": ("bfloat16", {"attention_bias": True, "mlp_bias": True, "intermediate_size": 301}),
    "qwen2 with a window": ("float16", QWEN2_WITH_A_WINDOW),
    "qwen3 with everything": ("float32", QWEN3_WITH_EVERYTHING),
    "a window of one": ("bfloat16", {"model_type": "mistral", "sliding_window": 1, "head_dim": 6}),
    "a window of a page": ("bfloat16", {"model_type": "mistral", "sliding_window": 64, "head_dim": 128}),
}


def engine_of(weights, **options):
    model = SimpleNamespace(blocks=weights.config["num_hidden_layers"], vocabulary=131, context=1 << 16)
    return Runner(load(weights, **options), model, follow=None)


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


def dequantised(values, dtype):
    """Quantises a matrix, and reads it back as `src/matrix.h` and `src/quantized.h` lay it out."""
    matrix = kernel.new_matrix(dtype, *values.shape)
    kernel.pack(matrix, 0, "float32", values, "portable")
    packed = bytearray(kernel.packed_bytes(matrix))
    kernel.read_packed(matrix, 0, packed)
    panels, groups = (-(-size // 64) for size in values.shape)
    codes, scales = np.split(np.frombuffer(packed, np.uint8), [-panels * groups * 64 * 2])
    codes = codes.reshape(4, panels, -1, 16, 4).transpose(1, 0, 3, 2, 4).astype(int)
    levels = (
        codes - 128 if dtype == "int8" else INT4_LEVELS[np.concatenate([codes & 15, codes >> 4], -1)] - 64
    )
    scales = to_float32(scales.view(np.uint16)).reshape(panels, groups, 64).transpose(0, 2, 1)
    rotated = levels.reshape(-1, groups, 64) * scales.reshape(-1, groups, 1)
    signs = [-1 if 0x9E3779B97F4A7C15 >> bit & 1 else 1 for bit in range(64)]
    whole = rotated @ reduce(np.kron, [[[1, 1], [1, -1]]] * 6) * signs / 8
    return np.float32(whole.reshape(panels * 64, -1)[: values.shape[0], : values.shape[1]])


@pytest.mark.parametrize("formats", [INT8, INT4], ids=["int8", "int4"])
def test_quantised_gradients_are_those_of_the_dequantised_matrices(formats):
    weights, block = RandomWeights("float32", intermediate_size=201), Blocks(1, 2)
    hidden, gradient = noise([40], WIDTH)
    actual = backward(engine_of(weights, formats=formats), block, [40], hidden, gradient)
    for name, values in weights.tensors.items():
        if name.endswith("_proj.weight"):
            values[:] = dequantised(values, formats.matrix(name, "float32"))
    # What is left comes from rounding the products' inputs to int8, on the way forward.
    assert error(actual, autograd(reference(weights), block, [40], hidden, gradient)[1]) < 0.03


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


MEASURE = """
import sys, types, numpy, psutil
from peerd.engine import gradients
from peerd.engine.runner import Engine
from peerd.protocol.model import Blocks, Tensor
from tests.engine.native.models import RandomWeights, load

gradients.SLICE_SECONDS = 0
blocks, tokens, resident = Blocks(0, 6), 1500, lambda: psutil.Process().memory_info().rss
weights = RandomWeights(num_hidden_layers=6, num_attention_heads=2, intermediate_size=400)
engine = Engine(load(weights), types.SimpleNamespace(context=tokens), follow=None)
rows = Tensor("float32", (tokens, 78), numpy.random.default_rng(0).random((tokens, 78), "f").tobytes())
least, ample = engine.info.backward.size(6, tokens), engine.ample_backward_bytes(blocks, tokens)
before = resident()
for budget in least, (least + ample) // 2, ample:
    print((max(resident() for _ in engine.backward(blocks, [tokens], rows, rows, budget)) - before) / budget)
assert "torch" not in sys.modules
"""


def test_a_long_sequence_fills_most_of_its_budget_and_no_more_without_torch():
    root = Path(__file__).parents[3]
    result = subprocess.run([sys.executable, "-c", MEASURE], cwd=root, capture_output=True, text=True)
    assert result.stderr == ""
    least, middle, ample = map(float, result.stdout.split())
    assert 0.6 < min(least, middle, ample) <= max(least, middle, ample) <= 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"stage": 8}, "unknown stage"),
        ({"block": 3}, "not a part"),
        ({"record": np.zeros(5, np.float32)}, "record does not match"),
        ({"hidden": np.zeros((3, WIDTH), np.float32)}, "hidden states do not match"),
        ({"first": -1}, "rows lie outside"),
        ({"end": 3}, "rows lie outside"),
        ({"lengths": ()}, "no sequences"),
        ({"lengths": (2, 0)}, "out of range"),
        ({"lengths": (1 << 70,)}, "out of range"),
    ],
)
def test_the_kernel_refuses_what_would_take_it_out_of_bounds(change, message):
    span = load(RandomWeights()).gradients
    record, hidden = np.zeros((2, span.costs.record // 4), np.float32), np.zeros((2, WIDTH), np.float32)
    given = {
        "lengths": (2,),
        "stage": 0,
        "block": 0,
        "record": record,
        "hidden": hidden,
        "first": 0,
        "end": 2,
    }
    lengths, *arguments = (given | change).values()
    with pytest.raises(ValueError, match=message):
        kernel.run_stage(kernel.new_backward(span.model, lengths), *arguments)
