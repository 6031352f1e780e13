"""Choose, on the first part, the scale on which a network learns a quantity."""

import warnings
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pyro_pacbnn._random import derive_seed, generator
from pyro_pacbnn.model.likelihoods.transform import Transform
from pyro_pacbnn.stats.spread import spread_without_outliers
from pyro_pacbnn.tables.encode.columns import moments
from pyro_pacbnn.tables.encode.encoder import Encoder
from pyro_pacbnn.tables.encode.targets import Transformed
from pyro_pacbnn.vocabulary import setting
from pyro_pacbnn.wording import shown
from pyro_pacbnn.workflow.settings import Settings

_KNEES = 8
_PILOT_ROWS = 4000
_PILOT_COLUMNS = 32
_TREES = 32
# A transform turns means into medians, so it must gain clearly: in nats for each row, and in all.
_LEAST_GAIN = 0.05
_LEAST_EVIDENCE = 5.0


def with_transform(encoder: Encoder, first: tuple[Tensor, Tensor], settings: Settings) -> Encoder:
    """The encoder of a quantity, with the transform that suits the first part."""
    x, y = first[0], first[1].double().flatten()
    knee = _best_knee(x, y, settings.seed) if settings.transform == "auto" else None
    # A series may drift below 0, unless it has stopped there or its noise shrinks on the way.
    may_drift = settings.time is not None and knee is None and bool((y > 0).all())
    transformed = Transformed(
        knee,
        bool((y >= 0).all()) and not may_drift,
        *moments(Transform(knee).applied(y).numpy()),
        spread=spread_without_outliers(y.numpy()),
    )
    return replace(encoder, output=replace(encoder.output, transformed=transformed))


def target_units(encoder: Encoder) -> tuple[float, float, Transform]:
    """The mean and the scale of the transformed target, and that transform."""
    found = encoder.output.transformed
    if found is None:
        return encoder.target_mean, encoder.target_scale, Transform()
    return found.mean, found.scale, Transform(found.knee, found.is_nonnegative)


def notes_on_the_transform(encoder: Encoder) -> tuple[str, ...]:
    if target_units(encoder)[2].knee is None:
        return ()
    return (
        f"The target {shown(encoder.target)} has a long tail, so it is learned on a logarithmic "
        "scale. A prediction is in its own unit, and is a typical value: nearer the median than "
        "the mean. Such values do not add up to totals: for means use "
        f"{setting('transform', 'none')}.",
    )


def _best_knee(x: Tensor, y: Tensor, seed: int) -> float | None:
    """The one under which a quick model's errors on unseen rows are likeliest as a Gaussian.

    The target's own histogram would not do: it is also skewed where only an input is.
    """
    rows = torch.randperm(len(y), generator=generator(seed, "transform"))[:_PILOT_ROWS]
    x, y = x[rows].flatten(1), y[rows]
    if y.min() == y.max():
        return None
    transforms = [Transform(), *map(Transform, _knees(y))]
    values = torch.stack([transform.applied(y) for transform in transforms], 1)
    scales = values.std(0)
    errors = _errors_on_unseen_rows(x, (values - values.mean(0)) / scales, seed) * scales
    slopes = torch.stack([transform.log_slope(y).mean() for transform in transforms])
    likelihoods = slopes - errors.log()
    best = int(likelihoods.argmax())
    gain = float(likelihoods[best] - likelihoods[0])
    return transforms[best].knee if gain > max(_LEAST_GAIN, _LEAST_EVIDENCE / len(y)) else None


def _knees(y: Tensor) -> list[float]:
    """From nearly a logarithm to nearly a line."""
    sizes = y[y != 0].abs().numpy()
    low, high = np.quantile(sizes, [0.05, 0.95])
    # At a zero the density grows without end as the knee falls, which must not pass for a gain.
    least = low if len(sizes) < len(y) else max(sizes.min() / 2, low / 100)
    return [float(f"{knee:.2g}") for knee in np.geomspace(least, high, _KNEES)]


def _errors_on_unseen_rows(x: Tensor, targets: Tensor, seed: int) -> Tensor:
    """The root mean square error of a forest, for each column of `targets`."""
    from sklearn.ensemble import ExtraTreesRegressor  # Slow to import, and only needed here.

    forest = ExtraTreesRegressor(
        _TREES,
        min_samples_leaf=2,
        max_features=min(_PILOT_COLUMNS, x.shape[1]),
        bootstrap=True,
        oob_score=True,
        random_state=derive_seed(seed, "transform") % 2**32,
    )
    with warnings.catch_warnings(action="ignore"):  # Of a few rows, some are in every tree.
        forest.fit(x.numpy(), targets.numpy())
    errors = torch.from_numpy(forest.oob_prediction_) - targets
    return errors.square().mean(0).sqrt().clamp_min(1e-6)
