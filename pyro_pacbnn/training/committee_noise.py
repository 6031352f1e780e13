"""Fit a committee's noise to its errors, so that intervals are wide where those are large."""

import math
import warnings

import numpy as np
import torch
from torch import Tensor

from pyro_pacbnn.nets.committee import Committee

_FEWEST_ROWS = 20
_MOST_ROWS = 8192
_BATCH = 512
_FOLDS = 5
_MANY_FEATURES = 300
# An error counts as at least this share of the typical one, and at most so many expected ones.
_LEAST_ERROR = 0.02
_MOST_SURPRISE = 6.0


@torch.no_grad()
def fit_noise(
    committee: Committee,
    data: tuple[Tensor, Tensor],
    is_judged: Tensor,
    unseen: Tensor,
    overall: float,
    row_weights: Tensor,
) -> None:
    """Set the weights of `committee.noise`.

    Args:
        committee: A trained one, with its shares.
        data: The inputs, and the standardised targets.
        is_judged: The rows that some member of each kind has left out.
        unseen: Those members' prediction for each of them.
        overall: The noise, if all rows had to share one.
        row_weights: With a mean of 1.
    """
    noise = committee.noise
    assert noise is not None
    x, y = data
    # In a large table few rows are judged. The others show the noise's shape, but not its level.
    rows = is_judged.int().argsort(descending=True, stable=True)[:_MOST_ROWS]
    judged = min(len(unseen), _MOST_ROWS)
    others = [rows[start : start + _BATCH] for start in range(judged, len(rows), _BATCH)]
    seen = (committee.shares @ committee.of_each_member(x[part])[..., 0] for part in others)
    predictions = torch.cat([unseen[:judged], *seen])
    x, weights = x[rows], row_weights[rows].double()
    errors = (predictions - y[rows]).abs().double()
    if not (weights * errors)[:judged].any():
        noise.log_level.fill_(math.log(overall))
        return
    kept = weights > 0
    if kept.sum() >= _FEWEST_ROWS:
        features = torch.cat(noise.features(x[kept], predictions[kept, None]), 1)
        noise.weight.copy_(_log_linear_fit(features.double(), errors[kept], weights[kept]))

    shape = noise(x[:judged], predictions[:judged, None]).flatten()
    squares = (weights * errors.square())[:judged]
    level = overall * ((squares / shape**2).sum() / squares.sum()).sqrt()
    noise.log_level.fill_(level.log())


def _log_linear_fit(features: Tensor, errors: Tensor, weights: Tensor) -> Tensor:
    """The coefficients of the errors' expected size, on a logarithmic scale.

    A lasso leaves out the columns that do not help on other rows, and may leave out all. It is
    first fitted to the logarithms, and then takes one step of Fisher scoring, which halves its
    variance.
    """
    from sklearn.linear_model import LassoCV  # Slow to import, and only needed here.

    inputs = features.numpy()
    sizes = errors.clamp_min(_LEAST_ERROR * errors.mean()).numpy()
    lasso = LassoCV(cv=_FOLDS, eps=0.01)
    rows, width = inputs.shape
    if width > _MANY_FEATURES:  # Penalties that let chance in would take most of the time.
        by_chance = math.sqrt(math.log(width) / rows) / 2
        lasso.set_params(alphas=by_chance * np.geomspace(8, 0.5, 9), precompute=False)
    with warnings.catch_warnings(action="ignore"):  # The weakest penalties need not converge.
        rough = lasso.fit(inputs, np.log(sizes), weights.numpy()).predict(inputs)
        ratios = sizes / np.exp(rough)
        surprises = np.minimum(ratios / np.median(ratios), _MOST_SURPRISE)
        lasso.fit(inputs, rough + surprises / surprises.mean(), weights.numpy())
    return torch.from_numpy(lasso.coef_)
