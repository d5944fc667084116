"""Every row of the table of weight formats names formats that the kernel has."""

import pytest

from peerd.engine import native
from peerd.protocol.weight_formats import WEIGHT_FORMATS
from tests.engine.differentiating import error
from tests.engine.native.models import WHOLE, RandomWeights, load, logits_of, some_ids


def measure(name):
    weights, formats, ids = RandomWeights(), native.Formats(name), some_ids(40)
    backend = load(weights, formats=formats)
    assert backend.info.quantization == name
    size = native.footprint(weights.config, "bfloat16", formats).weights(WHOLE)
    return error(logits_of(backend, ids), logits_of(load(weights), ids)), size


def test_each_row_runs_and_is_less_exact_and_smaller_than_the_one_before():
    errors, sizes = zip(*map(measure, WEIGHT_FORMATS), strict=True)
    assert list(errors) == sorted(set(errors)) and errors[-1] < 1
    assert list(sizes[1:]) == sorted(set(sizes[1:]), reverse=True)  # rows this narrow pad more than they save


@pytest.mark.parametrize("sensitive", ["bfloat16", "int4"])
def test_a_new_row_may_mix_any_of_the_kernels_formats(monkeypatch, sensitive):
    row = WEIGHT_FORMATS["int8"]._replace(name="mixed", sensitive_matrices=sensitive)
    monkeypatch.setitem(WEIGHT_FORMATS, "mixed", row)
    mixed, int8, int4 = (measure(name)[0] for name in ("mixed", "int8", "int4"))
    assert 0 < mixed < int8 if sensitive == "bfloat16" else int8 < mixed < 2 * int4
