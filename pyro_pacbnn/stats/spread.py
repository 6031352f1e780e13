"""A standard deviation that a few outliers cannot set."""

import numpy as np

# In typical distances from the median. A Gaussian passes that once in 400,000 draws.
_OUTLYING = 7.0


def spread_without_outliers(values: np.ndarray) -> float:
    """That of the values within `_OUTLYING` typical distances of their median."""
    distances = np.abs(values - np.median(values))
    if not distances.any():
        return 0.0
    typical = np.median(distances[distances > 0])  # Many equal values would make it 0.
    return float(values[distances <= _OUTLYING * typical].std())
