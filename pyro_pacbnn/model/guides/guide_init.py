"""Where a guide starts. Pyro's default, all means at zero, barely trains a network."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import pyro
import torch
from pyro import poutine
from torch import Tensor

from pyro_pacbnn.model.distributions import elementwise, is_family
from pyro_pacbnn.model.guides.geometry import Linearised, random_signs, root_mean_square, spread
from pyro_pacbnn.model.priors.latents import Latent, fixed_priors, latent_sites
from pyro_pacbnn.model.priors.program import PriorProgram

DEFAULT_SCALE = 0.01
# A start is implausible where it is as unlikely as this many standard deviations of a Gaussian.
_IMPLAUSIBLE = 10.0
_SOLVER_STEPS = 30
_SOLVED = 1e-10
_MOST_HALVINGS = 30


@dataclass(frozen=True)
class Start:
    """Each latent's first value, and the guide's first scale for it."""

    values: dict[str, Tensor]
    scales: dict[str, float | Tensor]  # A tensor where the prior has a scale for each weight.


@torch.no_grad()
def choose_start(
    program: PriorProgram,
    trace: poutine.Trace,
    latents: Mapping[str, Latent],
    middle_weights: Mapping[str, Tensor],
    net_values: Mapping[str, Tensor] | None,
    init_scale: float | None,
) -> Start:
    """Start a prior that has a centre at that centre, and any other at the network's values.

    Where the prior cannot give those values, or finds them implausible, the start is a draw from
    it that is no larger than they are.

    Args:
        program: The prior.
        trace: Its trace with each latent at its middle.
        latents: What it samples.
        middle_weights: The weights that it gives there.
        net_values: The network's values, or None for a hand-written module, which has none.
        init_scale: The user's choice of a first scale, if any.
    """
    sites = latent_sites(trace)
    priors = {name: site["fn"] for name, site in sites.items()}
    middles = {name: site["value"] for name, site in sites.items()}
    targets = _targets(program, priors, middle_weights, net_values)
    derived = [name for name in middle_weights if name not in latents]
    noise = {
        name: latent
        for name, latent in latents.items()
        if derived and latent.is_real and name not in middle_weights
    }

    values = dict(middles)
    for name, target in targets.items():
        if name in latents and _is_inside(latents[name], target):
            values[name] = target
    moving = [name for name in derived if name in targets]
    to_moving = Linearised(program, noise, middles, moving) if noise else None
    stuck: list[str] = []
    if to_moving is not None and moving:
        sizes = {name: spread(elementwise(priors[name])) or 1.0 for name in noise}
        offsets = {name: targets[name] - middle_weights[name] for name in to_moving.weights}
        steps, stuck = _solve(to_moving, sizes, offsets)
        values |= {name: middles[name] + step for name, step in steps.items()}
    implausible = [
        name
        for name, latent in latents.items()
        if latent.is_real and _is_implausible(priors[name], middles[name], values[name])
    ]
    # A hierarchical prior can widen to meet the weights.
    if implausible and fixed_priors(program, latents) is None:
        implausible = [name for name in implausible if name in noise]
    draws = {name: priors[name].sample() - middles[name] for name in (*stuck, *implausible)}
    if draws:
        values |= _shrunk(program, draws, values | {name: middles[name] for name in draws}, targets)

    gains = to_moving.gains(dict.fromkeys(moving, 1.0)) if to_moving else {}
    centred = _centred(program, latents, noise, middles, middle_weights)
    scales = {
        name: init_scale or _first_scale(priors[name], latent, name in centred, gains.get(name))
        for name, latent in latents.items()
    }
    return Start(values, scales)


def _is_constant(values: Tensor) -> bool:
    return not (values != values.flatten()[:1]).any()


def _targets(
    program: PriorProgram,
    priors: Mapping[str, object],
    middle_weights: Mapping[str, Tensor],
    net_values: Mapping[str, Tensor] | None,
) -> dict[str, Tensor]:
    """Where each weight should start, unless it stays at the middle of its prior."""
    targets = {}
    for name, middle in middle_weights.items():
        if program.centre(name) is not None or not _is_constant(middle):
            continue
        if net_values is not None:
            targets[name] = net_values[name].detach().clone()
        elif middle.ndim > 1:
            # As torch initialises a layer, so that its units do not all start alike.
            width = spread(elementwise(priors[name])) if name in priors else None
            limit = min(1 / math.sqrt(middle[0].numel()), width or 1.0)
            targets[name] = middle + torch.empty_like(middle).uniform_(-limit, limit)
    return targets


def _is_inside(latent: Latent, values: Tensor) -> bool:
    if latent.is_real:
        return True
    is_elementwise = latent.support.event_dim == 0
    # At an end of the support, the unconstrained value is infinite.
    return is_elementwise and all(
        bool(latent.support.check(values + nudge).all()) for nudge in (-1e-4, 1e-4)
    )


def _is_implausible(prior: torch.distributions.Distribution, middle: Tensor, value: Tensor) -> bool:
    if value is middle:
        return False
    with pyro.validation_enabled(False):
        surprise = float(prior.log_prob(middle).sum() - prior.log_prob(value).sum())
    return not 2 * surprise <= _IMPLAUSIBLE**2 * value.numel()


def _solve(
    linear: Linearised, sizes: Mapping[str, float], offsets: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], list[str]]:
    """The smallest change of the latents, in their `sizes`, that best moves the weights as asked.

    Also gives the latents of the weights that do not move at all, such as a product of two zeros.
    """
    probe = {name: random_signs(free) * sizes[name] for name, free in linear.free.items()}
    reach = {name: root_mean_square(effect) for name, effect in linear.push(probe).items()}
    # In units of its own reach, every layer is solved at the same pace.
    weighting = {name: 1 / size if size else 0.0 for name, size in reach.items()}

    def pull(residual: Mapping[str, Tensor]) -> dict[str, Tensor]:
        pulled = linear.pull({name: part * weighting[name] for name, part in residual.items()})
        return {name: part * sizes[name] for name, part in pulled.items()}

    # Conjugate gradients on the normal equations.
    steps = {name: torch.zeros_like(free) for name, free in linear.free.items()}
    residual = {name: offset * weighting[name] for name, offset in offsets.items()}
    direction = pull(residual)
    first = _squares(direction)
    left = first
    for _ in range(_SOLVER_STEPS):
        if not left > _SOLVED * first:
            break
        move = {name: part * sizes[name] for name, part in direction.items()}
        effect = {name: part * weighting[name] for name, part in linear.push(move).items()}
        length = left / _squares(effect)
        steps = {name: step + length * move[name] for name, step in steps.items()}
        residual = {name: part - length * effect[name] for name, part in residual.items()}
        gradient = pull(residual)
        before = left
        left = _squares(gradient)
        direction = {name: gradient[name] + left / before * direction[name] for name in gradient}
    return steps, linear.read_by([name for name, size in reach.items() if not size])


def _squares(tensors: Mapping[str, Tensor]) -> float:
    return sum(float(tensor.double().square().sum()) for tensor in tensors.values())


def _shrunk(
    program: PriorProgram,
    draws: Mapping[str, Tensor],
    values: Mapping[str, Tensor],
    targets: Mapping[str, Tensor],
) -> dict[str, Tensor]:
    """`values` plus `draws`, which are halved until they move no weight by more than its size."""
    _, before = program.trace(values)
    for halvings in range(_MOST_HALVINGS):
        shrunk = {name: values[name] + draw / 2**halvings for name, draw in draws.items()}
        _, after = program.trace(dict(values) | shrunk)
        if all(
            root_mean_square(after[name] - before[name]) <= (root_mean_square(target) or math.inf)
            for name, target in targets.items()
        ):
            break
    return shrunk


def _centred(
    program: PriorProgram,
    latents: Mapping[str, Latent],
    noise: Mapping[str, Latent],
    middles: Mapping[str, Tensor],
    middle_weights: Mapping[str, Tensor],
) -> set[str]:
    """The latents that are, or that shift, weights whose prior is centred on a network."""
    centred = {
        name
        for name, middle in (dict(middles) | dict(middle_weights)).items()
        if program.centre(name) is not None or not _is_constant(middle)
    }
    derived = [name for name in centred if name not in latents]
    if noise and derived:
        gains = Linearised(program, noise, middles, derived).gains(dict.fromkeys(derived, 1.0))
        centred |= {name for name, gain in gains.items() if gain}
    return centred


def _first_scale(
    prior: object, latent: Latent, has_centre: bool, gain: float | None
) -> float | Tensor:
    """The prior's own scale where it is centred on a network, and a small one elsewhere."""
    base = elementwise(prior)
    width = spread(base) if latent.is_real else None
    if has_centre:
        if is_family(base, "Normal") and base.scale.min() != base.scale.max():
            return base.scale.detach().clone()
        if width:
            return width
    return min(width or 1.0, DEFAULT_SCALE / (gain or 1.0))
