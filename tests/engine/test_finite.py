import numpy as np
import pytest

from peerd.engine.finite import all_finite


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("shape", [(1, 1), (3, 67), (2, 1000)])
def test_one_bad_value_is_found_wherever_it_lies(bad, shape):
    values = np.random.default_rng(0).normal(0, 1e37, shape).astype(np.float32)
    assert all_finite(values) and all_finite(values[:0])
    for index in np.ndindex(shape):
        spoilt = values.copy()
        spoilt[index] = bad
        assert not all_finite(spoilt) and not all_finite(spoilt.T)
