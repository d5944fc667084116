"""A family is one new file, and its blocks may all differ."""

from pathlib import Path

import numpy as np
import pytest

from peerd.engine import native
from peerd.engine.backend import Factors, Segment
from peerd.engine.native import models
from peerd.protocol.model import Blocks
from tests.engine.differentiating import autograd, backward, error, forward, noise
from tests.engine.native.models import CONFIG, FORMATS, WHOLE, RandomWeights, assert_same_bits, load, step
from tests.engine.native.span.test_backward import engine_of, reference

pytestmark = pytest.mark.usefixtures("one_torch_thread")

BLOCKS = [
    {"model_type": "qwen3", "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 10},
    {"intermediate_size": 301, "head_dim": 64, "rope_theta": 100.0, "attention_bias": True, "mlp_bias": True},
    {"model_type": "mistral", "intermediate_size": 33, "num_key_value_heads": 6, "sliding_window": 21},
]
ONE, LENGTHS = Blocks(0, 1), (1, 70, 290)
HIDDEN, GRADIENT = noise(LENGTHS, CONFIG["hidden_size"])
# Each block, as a model of a family whose blocks are all alike.
ALONE = [RandomWeights("float16", num_hidden_layers=1, **changes) for changes in BLOCKS]


def moved(named, block):
    return {name.replace("layers.0.", f"layers.{block}."): value for name, value in named.items()}


@pytest.fixture
def weights(monkeypatch):
    weights = RandomWeights("float16", model_type="uneven", blocks=BLOCKS)
    for block, alone in enumerate(ALONE):
        weights.tensors |= moved(alone.tensors, block)
    assert "model_type" in native.declines(weights.config)
    monkeypatch.setattr(models, "__path__", [*models.__path__, str(Path(__file__).parent)])
    return weights


def test_outputs_and_gradients_agree_with_transformers(weights):
    inputs, gradient = [HIDDEN], GRADIENT
    for alone in ALONE:
        inputs.append(autograd(reference(alone), ONE, LENGTHS, inputs[-1], gradient)[0])
    for alone, hidden in zip(ALONE[::-1], inputs[-2::-1], strict=True):
        gradient = autograd(reference(alone), ONE, LENGTHS, hidden, gradient)[1]
    engine = engine_of(weights)
    assert error(forward(engine, WHOLE, LENGTHS, HIDDEN), inputs[-1]) < 2e-5
    assert error(backward(engine, WHOLE, LENGTHS, HIDDEN, GRADIENT), gradient) < 2e-5


@pytest.mark.parametrize("formats", FORMATS.values(), ids=FORMATS)
def test_each_block_gives_the_bits_and_takes_the_bytes_that_it_does_alone(weights, formats):
    engines, inputs, gradient = [engine_of(alone, formats=formats) for alone in ALONE], [HIDDEN], GRADIENT
    for engine in engines:
        inputs.append(forward(engine, ONE, LENGTHS, inputs[-1]))
    for engine, hidden in zip(engines[::-1], inputs[-2::-1], strict=True):
        gradient = backward(engine, ONE, LENGTHS, hidden, gradient)
    whole = engine_of(weights, formats=formats)
    assert_same_bits(forward(whole, WHOLE, LENGTHS, HIDDEN), inputs[-1])
    assert_same_bits(forward(whole, Blocks(1, 3), LENGTHS, inputs[1]), inputs[-1])
    assert_same_bits(backward(whole, WHOLE, LENGTHS, HIDDEN, GRADIENT), gradient)

    sizes, *alone = (native.footprint(each.config, "float16", formats) for each in (weights, *ALONE))
    assert sizes.block_bytes == tuple(each.block_bytes[0] for each in alone)
    assert sizes.cache.block_bytes == max(each.cache.block_bytes for each in alone)


def test_an_adapter_and_a_copied_cache_follow_each_blocks_shape(weights):
    random, ids = np.random.default_rng(0), [0] * len(HIDDEN)
    whole, all_factors, expected = load(weights), {}, HIDDEN
    for block, alone in enumerate(ALONE):
        factors = {
            name: Factors(
                *(random.normal(0, 0.1, shape).astype("f") for shape in [(3, inputs), (outputs, 3)])
            )
            for name, _, outputs, inputs in native.linear_layers(alone.config)
        }
        all_factors |= moved(factors, block)
        (backend := load(alone)).add_adapter("digest", factors)
        [expected] = backend.forward([Segment(backend.new_state(ONE, "digest"), 0, ids, expected)])
    whole.add_adapter("digest", all_factors)
    state, copy = whole.new_state(WHOLE, "digest"), whole.new_state(WHOLE, "digest")
    assert_same_bits(step(whole, state, 0, ids, HIDDEN), expected)
    whole.copy_prefix(state, copy, 100)
    assert_same_bits(step(whole, copy, 100, ids[100:], HIDDEN[100:]), expected[100:])
