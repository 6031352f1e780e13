"""A standard deviation that a few outliers cannot set."""

import numpy as np

# In typical distances from the median. A Gaussian passes that once in 400,000 draws.
_OUTLYING = 7.0
_MOST_LEFT_OUT = 0.1  # More than that are no outliers, but a second cluster or a long tail.


def spread_without_outliers(values: np.ndarray) -> float:
    """That of the values that are not far from their median, which are at least nine in ten."""
    distances = np.abs(values - np.median(values))
    if not distances.any():
        return 0.0
    typical = np.median(distances[distances > 0])  # Many equal values would make it 0.
    reach = max(_OUTLYING * typical, np.quantile(distances, 1 - _MOST_LEFT_OUT))
    return float(values[distances <= reach].std())
