"""Whitened steps: each piece of a model's parameters moves in a unit of its own."""

import math
from collections.abc import Mapping
from itertools import groupby
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from pyro_pacbnn._private_names import unconstrained_name
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.dry_run import noise_parameters
from pyro_pacbnn.model.guides.geometry import spread
from pyro_pacbnn.model.guides.mean_field import MeanField
from pyro_pacbnn.model.initialisation import fan_ins
from pyro_pacbnn.training.flat_guides import FlatFactorised, flatten
from pyro_pacbnn.training.step_sizes import (
    NOISE_UNIT,
    PLAIN_UNIT,
    latent_steps,
    measured_steps,
    noise_latents,
    spread_parameters,
)

# How long Adam remembers gradients, and their squares.
Betas: TypeAlias = tuple[float, float]
# A noise scale soon forgets the huge gradients of the first steps.
_NOISE_BETAS = (0.5, 0.7)
# The gradient of a spread falls with its square, so one that Adam divided by its first gradients
# would stop far short of a narrow posterior.
SPREAD_BETAS = (0.9, 0.97)
# The Gaussian nearest to a half-Cauchy's logarithm has a spread of 1.46. A wider one is held back
# only by rare huge draws, which Adam discounts, so it would grow until the loss overflows.
_WIDEST_HALF_CAUCHY = 1.5


class Piece(NamedTuple):
    """A parameter, or a span of a flat one, with the unit that its learning rate is in."""

    parameter: Tensor
    unit: float
    span: slice | None = None
    betas: Betas | None = None

    def of(self, whole: Tensor) -> Tensor:
        """This piece of a tensor that is shaped like the parameter."""
        return whole if self.span is None else whole[self.span]


def trainable(bnn: BNN) -> dict[str, Tensor]:
    return {name: p for name, p in bnn.named_parameters() if p.requires_grad and p.numel()}


class Whitening:
    """Cuts the parameters into pieces, and says what step each element of the guide should take."""

    def __init__(self, bnn: BNN, is_automatic: bool) -> None:
        self.bnn = bnn
        self.is_automatic = is_automatic
        self.steps = latent_steps(bnn, is_automatic)
        self.in_guide = [p for n, p in trainable(bnn).items() if n.startswith("variational.")]
        self.in_prior = set(map(id, bnn.program.learned_parameters().values()))

    def pieces(self) -> list[Piece]:
        """All trainable parameters. Where they are cut does not depend on their values."""
        wanted = self.wanted(0)
        noise = set(map(id, noise_parameters(self.bnn)))
        pieces = []
        for name, parameter in trainable(self.bnn).items():
            if name == "variational.loc":
                units = {n: _rounded(float(step.unit.mean())) for n, step in self.steps.items()}
                pieces += _spans(self.bnn, units, merges=not self.in_prior)
            elif id(parameter) in wanted:
                pieces.append(Piece(parameter, _rounded(float(wanted[id(parameter)].median()))))
            elif id(parameter) in self.in_prior:
                pieces.append(Piece(parameter, 1.0))
            else:
                pieces.append(Piece(parameter, _plain_unit(name, id(parameter) in noise)))
        if self.is_automatic:
            spreads = set(map(id, spread_parameters(self.bnn.variational, self.in_guide)))
            pieces = [
                piece._replace(betas=SPREAD_BETAS) if id(piece.parameter) in spreads else piece
                for piece in pieces
            ]
        return _with_noise_betas(self.bnn, pieces)

    def ceilings(self) -> list[tuple[Tensor, float]]:
        """Views of the guide's parameters, each with a value that it must not pass."""
        names = [name for name, step in self.steps.items() if step.is_half_cauchy]
        flat = flatten(self.bnn.variational) if names and self.is_automatic else None
        if flat is None or isinstance(flat, FlatFactorised):
            return []
        return [flat.ceiling(name, _WIDEST_HALF_CAUCHY) for name in names]

    @torch.no_grad()
    def wanted(self, seed: int) -> dict[int, Tensor]:
        """The step of each element of the guide at its present values, by its parameter's `id`."""
        guide = self.bnn.variational
        if not self.in_guide:
            return {}
        if self.in_prior:
            self.steps = latent_steps(self.bnn, self.is_automatic)
        if isinstance(guide, MeanField):
            parts = [self.steps[n].at(loc) for n, loc in guide.unflatten(guide.loc.data).items()]
            return {id(guide.loc): torch.cat([part.flatten() for part in parts])}
        units = measured_steps(guide, self.in_guide, self.steps, seed)
        return dict(zip(map(id, self.in_guide), units, strict=True))


def _plain_unit(name: str, is_noise: bool) -> float:
    if is_noise:
        return NOISE_UNIT
    return 1.0 if "scale" in name and not name.startswith("net.") else PLAIN_UNIT


def _with_noise_betas(bnn: BNN, pieces: list[Piece]) -> list[Piece]:
    if bnn.observer is None:
        return pieces
    return [p._replace(betas=_NOISE_BETAS) if p.unit == NOISE_UNIT else p for p in pieces]


def _rounded(unit: float) -> float:
    """To three digits, so that similar pieces share one of the optimiser's groups."""
    return float(f"{unit:.3g}")


def _spans(bnn: BNN, units: Mapping[str, float], merges: bool = True) -> list[Piece]:
    """The default guide's means, by latent. With `merges`, neighbours of one unit stay together."""
    pieces = []
    start = 0
    for _, run in groupby(bnn.latents, key=lambda name: units[name] if merges else name):
        names = list(run)
        stop = start + sum(bnn.latents[name].free_shape.numel() for name in names)
        pieces.append(
            Piece(bnn.get_parameter("variational.loc"), units[names[0]], slice(start, stop))
        )
        start = stop
    return pieces


def pieces_by_name(bnn: BNN, is_automatic: bool) -> list[Piece]:
    """The pieces that checkpoints of formats 1 and 2 store their optimiser's state by."""
    noise = set(map(id, noise_parameters(bnn)))
    noisy = noise_latents(bnn)
    means_of_noise = [unconstrained_name(f"variational.inner.locs.{name}") for name in noisy]
    priors = bnn.fixed_priors() or {}
    fan_in = fan_ins(bnn.net)
    units = {}
    for name, latent in bnn.latents.items():
        is_weight = name in bnn.sites
        width = spread(priors.get(name)) if latent.is_real else None
        limit = 2 / math.sqrt(fan_in[name]) if is_automatic and is_weight else math.inf
        unit = min(width or (PLAIN_UNIT if is_weight else 1.0), limit)
        units[name] = NOISE_UNIT if name in noisy else _rounded(unit)
    pieces = []
    for name, parameter in trainable(bnn).items():
        if name == "variational.loc":
            pieces += _spans(bnn, units)
        else:
            is_noise = id(parameter) in noise or name in means_of_noise
            pieces.append(Piece(parameter, _plain_unit(name, is_noise)))
    return _with_noise_betas(bnn, pieces)
