"""bfloat16 weights take twelve bits each, and lose nothing, however they are spread."""

from types import SimpleNamespace

import numpy as np
import pytest

from peerd.engine import native
from peerd.engine.native.extension import kernel
from peerd.engine.native.layout import matrix_bytes
from peerd.engine.runner import Runner
from peerd.protocol.model import Blocks
from tests.engine.differentiating import backward, error, noise
from tests.engine.native.models import RandomWeights, assert_same_bits, load, logits_of, some_ids, step

IDS = some_ids(90)
BLOCK = Blocks(0, 1)
EMBEDDING = "model.embed_tokens.weight"


def narrowed(values):
    return (np.float32(values).view(np.uint32) >> 16).astype(np.uint16)


def hard_weights():
    """Rows that span strips. Most weights are zero, or too small beside their row's few large ones."""
    weights, random = RandomWeights(num_hidden_layers=1, intermediate_size=1101), np.random.default_rng(1)
    for name, values in weights.tensors.items():
        if values.ndim == 2:
            factors = random.choice([0, 2.0**-30, 1], values.shape, p=[0.3, 0.5, 0.2])
            factors[::3] = factors[::3] == 1
            weights.tensors[name] = narrowed(weights.as_float32(name) * factors)
    return weights


def widened(weights):
    weights.tensors = {name: weights.as_float32(name) for name in weights.tensors}
    return weights


@pytest.mark.parametrize("shuffled", [False, True])
def test_every_bfloat16_is_read_back_as_it_was(shuffled):
    weights = RandomWeights(num_hidden_layers=1, vocab_size=841)
    patterns = np.resize(np.arange(1 << 16, dtype=np.uint16), 841 * 78)
    if shuffled:
        np.random.default_rng(0).shuffle(patterns)
    weights.tensors[EMBEDDING] = patterns.reshape(841, 78)
    rows = np.empty((841, 78), np.float32)
    kernel.embed(load(weights)._model, tuple(range(841)), rows)
    np.testing.assert_array_equal(rows.view(np.uint32), weights.as_float32(EMBEDDING).view(np.uint32))


def test_products_equal_those_of_the_same_weights_in_float32():
    assert error(logits_of(load(hard_weights()), IDS), logits_of(load(widened(hard_weights())), IDS)) < 1e-5


@pytest.mark.parametrize("name", ["model.layers.0.mlp.down_proj.weight", "lm_head.weight"])
def test_one_bfloat16_matrix_may_lie_among_float32_ones(name):
    mixed, plain = (widened(RandomWeights(num_hidden_layers=1, tie_word_embeddings=False)) for _ in range(2))
    mixed.tensors[name] = narrowed(mixed.tensors[name])
    assert error(logits_of(load(mixed), IDS), logits_of(load(plain), IDS)) < 1e-5


def test_gradients_equal_those_of_the_same_weights_in_float32():
    model = SimpleNamespace(blocks=1, vocabulary=131, context=100)
    compact, plain = (
        backward(Runner(load(weights), model, follow=None), BLOCK, [40], *noise([40], 78))
        for weights in (hard_weights(), widened(hard_weights()))
    )
    assert error(compact, plain) < 1e-5


@pytest.mark.parametrize("variant", native.variants())
def test_few_and_many_tokens_give_the_same_bits(variant):
    backend = load(hard_weights(), variant=variant)
    state, logits = backend.new_state(BLOCK), []
    for size in (1, 7, 16, 66):
        position = len(logits)
        logits.extend(backend.logits(step(backend, state, position, IDS[position : position + size])))
    assert_same_bits(np.array(logits), logits_of(load(hard_weights()), IDS))


@pytest.mark.parametrize("factor", [2.0**-40, 2.0**40])
def test_the_scale_of_a_matrix_changes_nothing(factor):
    weights = RandomWeights(num_hidden_layers=1)
    expected = logits_of(load(weights), IDS)
    for part, change in ("up", factor), ("down", 1 / factor):
        name = f"model.layers.0.mlp.{part}_proj.weight"
        weights.tensors[name] = narrowed(weights.as_float32(name) * change)
    assert_same_bits(logits_of(load(weights), IDS), expected)


@pytest.mark.parametrize("tokens", [1, 90])
def test_an_input_beyond_the_limit_is_not_finite_in_any_batch(tokens):
    weights, name = RandomWeights(num_hidden_layers=1), "model.layers.0.mlp.{}_proj.weight"
    for part, change in ("up", 2.0**80), ("down", 2.0**-80):
        weights.tensors[name.format(part)] = narrowed(weights.as_float32(name.format(part)) * change)
    assert not np.isfinite(logits_of(load(weights), IDS[:tokens])).any()


def test_a_matrix_takes_three_quarters_of_the_checkpoints_bytes():
    size = kernel.packed_bytes(kernel.new_matrix("bfloat16", 2560, 960))
    assert size == matrix_bytes(2560, 960, "bfloat16") == pytest.approx(0.75 * 2 * 2560 * 960, rel=0.002)
