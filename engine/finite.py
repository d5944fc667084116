"""The check that every activation and logit passes."""

import math
from typing import Any

from numpy.typing import NDArray


def all_finite(values: NDArray[Any]) -> bool:
    """Both extremes are NaN if any value is. With cold caches, this is much quicker than `np.isfinite`."""
    if not values.size:
        return True
    return math.isfinite(values.item(values.argmax())) and math.isfinite(values.item(values.argmin()))
