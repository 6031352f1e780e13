"""The one place that knows how ArviZ 0.23 and 1.x differ. ArviZ is imported on first use."""

import math
import os
import tempfile
import warnings
from collections.abc import Mapping
from functools import cache
from types import ModuleType
from typing import Any
from unittest.mock import patch

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import logsumexp

FEWEST_DRAWS = 30  # The fit takes a fifth of the draws, and in 1.x needs six.
_GRID = 2.0**-40
_FLAT = 1e-9  # Log weights this close are equal but for rounding.


@cache
def _arviz() -> ModuleType:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # 0.23 announces 1.x on import.
        try:
            import arviz
        except OSError:
            # It notes the date of that in a cache file: a read-only home, or two processes
            # at once, make the import fail.
            with (
                tempfile.TemporaryDirectory() as folder,
                patch.dict(os.environ, XDG_CACHE_HOME=folder),
            ):
                import arviz
    return arviz


def _is_legacy() -> bool:
    return _arviz().__version__.startswith("0.")


def container(groups: Mapping[str, Any]) -> Any:
    """Bundle xarray Datasets as `InferenceData` (0.23) or a `DataTree` (1.x)."""
    if _is_legacy():
        return _arviz().InferenceData(**groups)
    import xarray

    return xarray.DataTree.from_dict(dict(groups))


def netcdf(bundle: Any) -> memoryview:
    """The content of a NetCDF file that holds a `container`."""
    tree = bundle.to_datatree() if _is_legacy() else bundle
    packed = {
        node.path: {
            name: {"zlib": True} for name, values in node.items() if values.dtype.kind in "biuf"
        }
        for node in tree.children.values()
    }
    return tree.to_netcdf(engine="h5netcdf", encoding=packed)


def fit_for_loo(log_likelihood: NDArray[np.float64]) -> NDArray[np.float64]:
    """Move [draws, examples] values by about 1e-12, so that `az.loo` runs under both lines.

    A saturated softmax gives an example nearly the same value in every draw. 0.23 returns nan
    where they differ by less than `exp` resolves, and 1.x raises where the least are all equal.
    So round them to a grid, and put each example's least value one step lower.
    """
    steps = np.round(log_likelihood / _GRID)
    steps[steps.argmin(0), np.arange(steps.shape[1])] -= 1
    return steps * _GRID


def psis(log_weights: ArrayLike) -> tuple[NDArray[np.float64], float]:
    """Pareto-smooth independent importance weights: their normalised logs, and k.

    Where no Pareto tail can be fitted the weights are only normalised, and k is the same under
    both lines of ArviZ: nan for fewer than 30 draws or a nan among them, -inf where the largest
    weights are all equal (there is no tail), and inf where a few outweigh the rest altogether.
    """
    values = np.array(log_weights, dtype=np.float64).ravel()
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        plain = values - logsumexp(values) if len(values) else values
        if len(values) < FEWEST_DRAWS or np.isnan(values).any():
            return plain, math.nan
        if not np.isfinite(values.max()):
            return plain, math.inf
        tail = np.sort(values)[-int(min(len(values) / 5, 3 * math.sqrt(len(values)))) :]
        if tail[-1] - tail[0] < _FLAT:
            return plain, -math.inf
        smoothed, k = _psislw(values)
    if not np.isfinite(k) or np.isnan(smoothed).any():
        return plain, math.inf
    return smoothed, float(k)


def _psislw(values: NDArray[np.float64]) -> tuple[NDArray[np.float64], float]:
    if _is_legacy():
        return _arviz().psislw(values)
    from arviz_stats.base import array_stats

    return array_stats.psislw(-values)  # 1.x takes log-likelihoods, and negates them itself.


def pareto_k(log_weights: ArrayLike) -> float:
    """The Pareto shape k of the weights' right tail. Above 0.7 their mean is unreliable.

    It may be nan, -inf or inf: see `psis`.
    """
    return psis(log_weights)[1]
