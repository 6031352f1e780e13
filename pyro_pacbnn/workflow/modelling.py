"""The network, the likelihood and the losses of a run."""

from collections.abc import Iterable
from dataclasses import asdict

import torch
from torch import Tensor, nn

from pyro_pacbnn._random import seeded
from pyro_pacbnn.certificates import losses
from pyro_pacbnn.certificates.losses.regression import tolerance_loss
from pyro_pacbnn.certificates.request import half_of
from pyro_pacbnn.errors import UsageError
from pyro_pacbnn.model.likelihoods import Categorical, Gaussian, Likelihood, TransformedGaussian
from pyro_pacbnn.predictors.foreign import UNKNOWN_LABEL
from pyro_pacbnn.tables.encode.encoder import Encoder
from pyro_pacbnn.vocabulary import setting
from pyro_pacbnn.workflow.networks import (
    apply_features,
    build_network,
    in_target_units,
    is_committee,
)
from pyro_pacbnn.workflow.settings import Settings
from pyro_pacbnn.workflow.skewed_targets import target_units

# The main loss under None, and the further ones by name.
Losses = dict[str | None, losses.Loss]

_ROWS_TRIED = 2


def make_network(settings: Settings, encoder: Encoder) -> nn.Module:
    """Build the network for the encoder's inputs, and try it."""
    # Not real rows: a layer may initialise itself from its first batch.
    x = apply_features(settings.features, torch.zeros(_ROWS_TRIED, *encoder.input_shape))
    shape = tuple(x.shape[1:])
    named = setting("net", settings.net)
    with seeded(settings.seed, "network"), torch.no_grad():
        try:
            net = build_network(settings.net, shape, encoder)
            outputs = net.eval()(torch.zeros_like(x))
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(f"{named} fails on inputs of shape {shape}: {error}") from error
    width = 2 if _gives_noise(settings, encoder) else encoder.outputs
    fitting: list[tuple[int, ...]] = [(_ROWS_TRIED, width)]
    if encoder.task == "regression":
        fitting.append((_ROWS_TRIED,))
    if not isinstance(outputs, Tensor) or outputs.shape not in fitting:
        found = f"shape {tuple(outputs.shape[1:])}" if isinstance(outputs, Tensor) else "an object"
        raise UsageError(f"{named} must give {encoder.outputs} outputs a row, not {found}.")
    if encoder.task == "regression":
        return in_target_units(net, encoder)
    return net


def make_likelihood(settings: Settings, encoder: Encoder) -> Likelihood:
    if encoder.task == "classification":
        return Categorical(unknown_label=UNKNOWN_LABEL)
    _, scale, transform = target_units(encoder)
    if encoder.output.transformed is None:
        return Gaussian("learned", initial=scale)
    noise = "input" if _gives_noise(settings, encoder) else "learned"
    return TransformedGaussian(noise, initial=scale, **asdict(transform))


def _gives_noise(settings: Settings, encoder: Encoder) -> bool:
    """Only a committee has errors on unseen rows, by which to fit a noise for each input."""
    return is_committee(settings.net) and encoder.output.transformed is not None


def make_losses(settings: Settings, encoder: Encoder, targets: Iterable[Tensor]) -> Losses:
    """`targets` are all that the run has, so that one outside a stated range is named at once."""
    if encoder.task == "regression":
        if settings.further_losses:
            raise UsageError(
                f"{setting('further_losses')} applies to classification, and this is a regression."
            )
        return {None: _regression_loss(settings, encoder, torch.cat(list(targets)))}
    if (settings.tolerance, settings.cap, settings.target_range) != (None, None, None):
        raise UsageError(
            f"{setting('tolerance')}, {setting('cap')} and {setting('target_range')} apply to a "
            f"regression, and the target was read as classes. Use {setting('task', 'regression')} "
            "if it is a quantity."
        )
    chosen: Losses = {None: losses.ZeroOne()}
    if "nll" in settings.further_losses:
        if settings.smoothing * encoder.outputs >= 1:
            raise UsageError(
                f"{setting('smoothing')} must be below 1/{encoder.outputs}, one over the classes."
            )
        chosen["nll"] = losses.SmoothedNLL(settings.smoothing)
    return chosen


def _regression_loss(settings: Settings, encoder: Encoder, y: Tensor) -> losses.Loss:
    if settings.cap is not None:
        return losses.CappedSquaredError(settings.cap)
    if settings.target_range is None:
        transformed = encoder.output.transformed
        default = half_of(encoder.target_scale if transformed is None else transformed.spread)
        return default if settings.tolerance is None else tolerance_loss(settings.tolerance)
    low, high = settings.target_range
    outside = y[(y < low) | (y > high)]
    if len(outside):
        raise UsageError(
            f"A target is {outside[0]:g}, outside {setting('target_range', (low, high))}. The "
            "range must be known without looking at the data; otherwise use "
            f"{setting('tolerance')} or {setting('cap')}."
        )
    return losses.ClippedSquaredError(low, high)
