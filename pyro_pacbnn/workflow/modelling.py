"""The network, likelihood and loss of a run, and its training."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

import pyro_pacbnn as pb
from pyro_pacbnn._random import seeded
from pyro_pacbnn.data.files import Encoder
from pyro_pacbnn.data.split import split_indices
from pyro_pacbnn.model.bnn import DEFAULT_PRIOR
from pyro_pacbnn.workflow.inputs import Inputs, first_part, take
from pyro_pacbnn.workflow.networks import build_network, in_target_units, is_table_network
from pyro_pacbnn.workflow.settings import Settings, Training, UsageError

UNKNOWN_LABEL = -1


def make_network(settings: Settings, encoder: Encoder, x: Tensor) -> nn.Module:
    """Build the network for inputs like `x`, and try it."""
    shape, rows = tuple(x.shape[1:]), 2
    with seeded(settings.seed, "network"), torch.no_grad():
        try:
            net = build_network(settings.net, shape, encoder)
            # Not real rows: a layer may initialise itself from its first batch.
            outputs = net.eval()(x.new_zeros(rows, *shape))
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(
                f"--net {settings.net} fails on inputs of shape {shape}: {error}"
            ) from error
    fitting = [(rows, encoder.outputs)] + [(rows,)] * (encoder.task == "regression")
    if not isinstance(outputs, Tensor) or outputs.shape not in fitting:
        found = f"shape {tuple(outputs.shape[1:])}" if isinstance(outputs, Tensor) else "an object"
        raise UsageError(
            f"--net {settings.net} must give {encoder.outputs} outputs a row, not {found}."
        )
    if encoder.task == "regression":
        return in_target_units(net, encoder.target_mean, encoder.target_scale)
    return net


@torch.no_grad()
def network_outputs(network: nn.Module, bnn: pb.BNN, x: Tensor) -> Tensor:
    """The outputs of a network that was drawn from `bnn`, on the CPU."""
    return torch.cat([network(bnn.place(batch)) for batch in x.split(512)]).cpu()


def make_likelihood(encoder: Encoder) -> Any:
    if encoder.task == "regression":
        return pb.likelihoods.Gaussian("learned", initial=encoder.target_scale)
    return pb.likelihoods.Categorical(unknown_label=UNKNOWN_LABEL)


def make_losses(settings: Settings, inputs: Inputs) -> dict[str | None, Any]:
    """The main loss under None, and the further ones by name."""
    encoder = inputs.encoder
    if encoder.task == "regression":
        if settings.further_losses:
            raise UsageError("--nll applies to classification, and this is a regression.")
        return {None: _regression_loss(settings, inputs)}
    if (settings.tolerance, settings.cap, settings.target_range) != (None, None, None):
        raise UsageError(
            "--tolerance, --cap and --range apply to a regression, and the target was read as "
            "classes. Add --task regression if it is a quantity."
        )
    if settings.further_losses and settings.smoothing * encoder.outputs >= 1:
        raise UsageError(f"--smoothing must be below 1/{encoder.outputs}, one over the classes.")
    losses: dict[str | None, Any] = {None: pb.losses.ZeroOne()}
    if "nll" in settings.further_losses:
        losses["nll"] = pb.losses.SmoothedNLL(settings.smoothing)
    return losses


def _regression_loss(settings: Settings, inputs: Inputs) -> Any:
    if settings.cap is not None:
        return pb.losses.CappedSquaredError(settings.cap)
    if settings.target_range is None:
        half_spread = float(f"{inputs.encoder.target_scale / 2:.2g}")
        return pb.losses.Tolerance(settings.tolerance or half_spread)
    low, high = settings.target_range
    y = torch.cat([part[1] for part in (inputs.train, inputs.test) if part is not None])
    if (outside := y[(y < low) | (y > high)]).numel():
        raise UsageError(
            f"A target is {outside[0]:g}, outside --range {low:g} {high:g}. The range must be "
            "known without looking at the data; otherwise use --tolerance or --cap."
        )
    return pb.losses.ClippedSquaredError(low, high)


def train_prior(
    net: nn.Module, inputs: Inputs, settings: Settings, checkpoints: Path | None, **common: Any
) -> Any:
    keywords = {
        "likelihood": make_likelihood(inputs.encoder),
        "augment": _augmentation(settings.prior_training, settings),
        "precision": settings.precision,
        "seed": settings.seed,
        **settings.prior_training.keywords(),
        **common,
    }
    if settings.prior_weight_decays:
        own = first_part(inputs, settings)
        keywords["weight_decay"] = min(
            settings.prior_weight_decays,
            key=lambda decay: _validation_nll(net, own, keywords | {"weight_decay": decay}),
        )
    if settings.bayesian:
        rest = {} if settings.bayesian == "*" else {"*": None}
        gains = {"*.gain_logits": None} if is_table_network(settings.net) else {}
        prior = {**gains, settings.bayesian: DEFAULT_PRIOR, **rest}
        keywords |= {"bayesian": True, "prior": prior}
    return pb.fit_prior(
        net,
        inputs.examples,
        fraction=settings.fraction,
        groups=inputs.subjects,
        scale=settings.prior_scale,
        checkpoint=checkpoints and checkpoints / "prior.safetensors",
        resume=checkpoints is not None,
        **keywords,
    )


def _validation_nll(net: nn.Module, own: Inputs, keywords: dict[str, Any]) -> float:
    """Train on most of the prior's own rows, and score on the rest of them."""
    share, (rows, groups) = 0.75, (own.train, own.subjects)
    fitted = pb.fit_prior(net, rows, fraction=share, groups=groups, scale=1.0, **keywords)
    pilot = pb.BNN(net, fitted)
    x, y = take(rows, split_indices(len(rows[1]), share, keywords["seed"], groups)[1])
    with torch.no_grad(), seeded(keywords["seed"], "pilot"):
        outputs = network_outputs(pilot.network(), pilot, x)
        return -float(pilot.likelihood.log_prob(outputs, y).mean())


def train_posterior(
    bnn: pb.BNN,
    inputs: Inputs,
    settings: Settings,
    loss: Any,
    checkpoints: Path | None,
    **common: Any,
) -> pd.DataFrame:
    return pb.fit(
        bnn,
        inputs.examples,
        objective=settings.objective,
        loss=loss if settings.objective == "certificate" else None,
        augment=_augmentation(settings.training, settings),
        checkpoint=checkpoints and checkpoints / "posterior.safetensors",
        resume=checkpoints is not None,
        precision=settings.precision,
        seed=settings.seed,
        **settings.training.keywords(),
        **common,
    )


def _augmentation(training: Training, settings: Settings) -> Callable[[Tensor], Tensor] | None:
    if not training.augment:
        return None
    steps = [getattr(pb.augment, name)(**keywords) for name, keywords in training.augment.items()]

    def augment(x: Tensor) -> Tensor:
        # On raw pixels, so that what is shifted in from outside the image is black.
        x = x * settings.input_scale + settings.input_mean
        for step in steps:
            x = step(x)
        return (x - settings.input_mean) / settings.input_scale

    return augment
