"""How close the quantised weights and the float16 cache stay to exact arithmetic, on hard inputs too."""

import numpy as np
import pytest

from peerd.engine import native
from peerd.engine.native.loading import packing
from peerd.protocol.model import Blocks
from tests.engine.native.models import (
    FORMATS,
    HALF_CACHE,
    INT4,
    INT8,
    RandomWeights,
    assert_same_bits,
    load,
    logits_of,
    some_ids,
    step,
)

IDS = some_ids(70)
BLOCK = "model.layers.0."
QUANTISED = pytest.mark.parametrize("formats", [INT8, INT4], ids=["int8", "int4"])


def one_block(**changes):
    return RandomWeights("float32", num_hidden_layers=1, **changes)


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def error_of(weights, formats):
    return relative_error(logits_of(load(weights, formats=formats), IDS), logits_of(load(weights), IDS))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize(("name", "bound"), [("half cache", 1e-3), ("int8", 0.04), ("int4", 0.3)])
def test_logits_stay_close(dtype, name, bound):
    assert bound / 5 < error_of(RandomWeights(dtype, num_hidden_layers=1), FORMATS[name]) < bound


def test_int4_errs_less_than_plain_rounding_in_groups_of_32():
    weights = one_block(hidden_size=256, intermediate_size=256)
    weights.tensors[f"{BLOCK}self_attn.o_proj.weight"][:] = 0
    exact = logits_of(load(weights), IDS)
    ours = relative_error(logits_of(load(weights, formats=INT4), IDS), exact)
    for part in ("gate", "up", "down"):
        groups = weights.tensors[f"{BLOCK}mlp.{part}_proj.weight"].reshape(-1, 32)
        scales = np.take_along_axis(groups, np.abs(groups).argmax(axis=1)[:, None], axis=1) / -8
        groups[:] = np.clip(np.round(groups / scales), -8, 7) * scales
    assert ours < relative_error(logits_of(load(weights), IDS), exact)


def test_an_outlier_does_not_drown_the_inputs_beside_it():
    weights = one_block()
    weights.tensors["model.norm.weight"][5] = 100
    weights.tensors["lm_head.weight"][:, 5] = 0
    assert error_of(weights, INT8) < 0.14


@QUANTISED
@pytest.mark.parametrize("factor", [2.0**-40, 2.0**40])
def test_the_scale_of_a_matrix_changes_nothing(formats, factor):
    weights = one_block()
    expected = logits_of(load(weights, formats=formats), IDS)
    weights.tensors[f"{BLOCK}mlp.up_proj.weight"] *= factor
    weights.tensors[f"{BLOCK}mlp.down_proj.weight"] /= factor
    assert_same_bits(logits_of(load(weights, formats=formats), IDS), expected)


@QUANTISED
@pytest.mark.parametrize("variant", native.variants())
def test_zeros_stay_zeros(formats, variant):
    weights = one_block()
    weights.tensors[f"{BLOCK}self_attn.o_proj.weight"][:] = 0
    weights.tensors[f"{BLOCK}mlp.gate_proj.weight"][:] = 0
    backend, hidden = load(weights, formats=formats, variant=variant), np.ones((1, 78), np.float32)
    assert_same_bits(step(backend, backend.new_state(Blocks(0, 1)), 0, [0], hidden), hidden)


@QUANTISED
@pytest.mark.parametrize("variant", native.variants())
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_broken_weight_is_not_hidden(formats, variant, value):
    weights = one_block()
    weights.tensors[f"{BLOCK}mlp.up_proj.weight"][3, 70] = value
    assert not np.isfinite(logits_of(load(weights, formats=formats, variant=variant), IDS)).any()


@pytest.mark.parametrize(("large", "small"), [("k_proj", "q_proj"), ("v_proj", "o_proj")])
def test_the_cache_holds_values_beyond_the_range_of_float16(large, small):
    weights = one_block()
    weights.tensors[f"{BLOCK}self_attn.{large}.weight"] *= 1e7
    weights.tensors[f"{BLOCK}self_attn.{small}.weight"] /= 1e7
    assert error_of(weights, HALF_CACHE) < 1e-3


@QUANTISED
def test_slices_do_not_change_the_bits(formats, monkeypatch):
    weights = RandomWeights()
    expected = logits_of(load(weights, threads=1, formats=formats), IDS)
    monkeypatch.setattr(packing, "SLICE_BYTES", 1)
    assert_same_bits(logits_of(load(weights, threads=5, formats=formats), IDS), expected)
