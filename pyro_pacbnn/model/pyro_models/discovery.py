"""Find out, at the first batch, what a network's `forward` and its likelihood sample.

Their latents' priors are read on made-up inputs, so they cannot depend on the data.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import pyro
import torch
from torch import Tensor, distributions, nn

from pyro_pacbnn.data.bundles import each
from pyro_pacbnn.model.distributions import tensors_in
from pyro_pacbnn.model.forward.calling import Form, made_up_inputs, unfilled
from pyro_pacbnn.model.forward.sequences import run_at
from pyro_pacbnn.model.guides.guide_init import middle_of
from pyro_pacbnn.model.likelihoods import Bernoulli, Categorical, Gaussian, Likelihood, is_plain
from pyro_pacbnn.model.likelihoods.base import InModel
from pyro_pacbnn.model.likelihoods.classification import for_log_probs
from pyro_pacbnn.model.local_params import ParamShelf
from pyro_pacbnn.model.priors.dependency_tracking import Follower
from pyro_pacbnn.model.pyro_models.likelihood_runner import Network, Observer
from pyro_pacbnn.model.pyro_models.observed_distribution import core_of
from pyro_pacbnn.model.pyro_models.pyro_sandbox import Sandbox, TraceSite, is_unweighted, own_scale


def usable_fill(run: Callable[[Tensor], Any], form: Form) -> float | None:
    """A constant for the made-up inputs, if the usual ones are no valid codes for this network."""
    for fill in (None, 1.0, 0.0):
        with suppress(Exception), pyro.validation_enabled(False), exploring():
            run(made_up_inputs(form, 3, fill))
            return fill
    return None


class _Explore(Sandbox):
    def other_latent(self, msg: TraceSite) -> None:
        try:
            msg["value"] = middle_of(msg["fn"])
        except RuntimeError:  # Made-up inputs may give a distribution nonsense.
            msg["value"] = next(tensors_in(msg["fn"])).new_zeros(msg["fn"].shape())

    @property
    def latents(self) -> dict[str, TraceSite]:
        return {n: s for n, s in self.sites.items() if not s["is_observed"] and n != self.observed}


def exploring() -> Sandbox:
    """Lets a model run that may sample anything, and keeps that from Pyro's store."""
    return _Explore({}, ParamShelf())


def second_argument(net: nn.Module, x: Tensor) -> list[inspect.Parameter]:
    """The argument of `forward` that may be for the targets, if it has one."""
    named = [a for a in unfilled(net, x) if a.kind in (a.POSITIONAL_OR_KEYWORD, a.KEYWORD_ONLY)]
    return ([a for a in named if a.name in ("y", "obs")] or named)[:1]


def no_targets(net: nn.Module, x: Tensor) -> dict[str, None]:
    return {a.name: None for a in second_argument(net, x) if a.default is a.empty}


def find_observer(
    net: nn.Module, network: Network, likelihood: Likelihood, x: Tensor, made_up: list[Tensor]
) -> Observer | None:
    """None for a network that samples nothing, under a plain likelihood.

    `made_up` holds two batches of different sizes: what grows between them is observed.
    """
    shelf, named = ParamShelf(), second_argument(net, x)

    def alone(x: Tensor) -> _Explore:
        with pyro.validation_enabled(False), _Explore({}, shelf) as watch:
            network(x, **no_targets(net, x))
        return watch

    samples = bool(alone(x).latents or shelf.constraints)
    if not samples and is_plain(likelihood):
        return None
    is_default = type(likelihood) in (Categorical, InModel) and not likelihood.settings()
    if site := _growing_site(*map(alone, made_up)):
        if not named:
            raise ValueError(
                f"the network samples {site!r} for each example. If that is the target, write "
                "forward(x, y=None) and pass obs=y. A latent for each example is not supported"
            )
        if not is_default:
            raise ValueError(
                f"this model observes its targets itself, at {site!r}: pass no likelihood"
            )
        return Observer(site, named[0].name, shelf)
    if is_default and named and samples:
        raise ValueError(
            "the model's forward samples latents, but no site with a row for each example. Sample "
            "the targets with obs=y even when y is None, or pass a likelihood"
        )
    observer, watches = Observer("", None, shelf), [_Explore({}, shelf) for _ in made_up]
    for watch, inputs in zip(watches, made_up, strict=True):
        observer.run(network, likelihood, watch, inputs, None)
    observer.site, observer.needs_values = _growing_site(*watches) or "obs", samples
    return observer


def _growing_site(small: _Explore, large: _Explore) -> str | None:
    shapes = {name: site["value"].shape for name, site in small.latents.items()}
    growing = [n for n, site in large.latents.items() if site["value"].shape != shapes.get(n)]
    if len(growing) > 1 or not small.latents.keys() >= {*growing}:
        raise ValueError(
            f"the model samples {growing} for each example, and only its targets may be: one "
            "vectorised site, with obs=y. Sum any other out, as StudentT does a random scale"
        )
    for name in growing:
        first, second = small.sites[name], large.sites[name]
        if first["value"].shape[1:] != second["value"].shape[1:]:
            raise ValueError(
                f"for {len(second['value'])} examples the site {name!r} has shape "
                f"{list(second['value'].shape)}, and only its first axis may count them. "
                "Outputs of shape [N, 1] broadcast against a plate: use squeeze(-1) or to_event(1)"
            )
        scales = [torch.as_tensor(own_scale(site)).double() for site in (first, second)]
        if not scales[0].ndim and not torch.isclose(scales[0], scales[1]):
            raise ValueError(f"fit scales each minibatch: remove the poutine.scale around {name!r}")
    return growing[0] if growing else None


def own_latents(
    observer: Observer, network: Network, likelihood: Likelihood, x: Tensor, y: Any = None
) -> dict[str, TraceSite]:
    """Each at the middle of its prior."""
    watch = _Explore({}, observer.shelf, observer.site)
    observer.run(network, likelihood, watch, x, y)
    if weighted := [name for name, site in watch.latents.items() if not is_unweighted(site)]:
        raise ValueError(f"the latent {weighted[0]!r} is scaled or masked: use fit's kl_weight")
    return watch.latents


def require_same_priors(first: Mapping[str, TraceSite], second: Mapping[str, TraceSite]) -> None:
    for name in {**first, **second}:
        with pyro.validation_enabled(False):
            sites = [run[name] for run in (first, second) if name in run]
            points = [site["value"] for site in sites] + [sites[0]["value"] * 1.1 + 0.1]
            marks = [torch.stack([site["fn"].log_prob(p).sum() for p in points]) for site in sites]
        if len(marks) < 2 or not torch.allclose(marks[0], marks[1], equal_nan=True):
            raise ValueError(
                f"the prior of {name!r} depends on the inputs or the targets, so it would change "
                "with each minibatch. Give it constants, or other latents"
            )


def reader_for(distribution: Any, likelihood: Likelihood) -> Likelihood:
    core = core_of(distribution)
    if isinstance(core, distributions.Categorical):
        return for_log_probs(likelihood)
    return Bernoulli() if isinstance(core, distributions.Bernoulli) else Gaussian()


def reaches(tensors: Iterable[Tensor], compute: Any) -> bool:
    """Whether the tensors that `compute()` gives, alone or in distributions, depend on these."""
    with Follower(tensors) as follower:
        result = compute()
    return follower.escaped or follower.marks(result)


class ConstantPriors(nn.Module):
    def __init__(self, priors: dict[str, Any]) -> None:
        super().__init__()
        self.priors = priors

    def forward(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: pyro.sample(name, prior) for name, prior in self.priors.items()}


class _Release(Sandbox):
    def other_latent(self, msg: TraceSite) -> None:
        msg["stop"], msg["is_released"] = False, True


class RerunPriors(nn.Module):
    """For priors that read other latents or parameters: the model again, on made-up inputs."""

    def __init__(
        self,
        net: nn.Module,
        slots: Mapping[str, str],
        likelihood: Likelihood,
        observer: Observer,
        x: Tensor,
    ) -> None:
        super().__init__()
        self.net, self.slots, self.x = net.eval(), slots, x
        self.likelihood, self.observer = likelihood, observer

    def train(self, mode: bool = True) -> "RerunPriors":
        return self

    def forward(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        network = partial(run_at, self.net, self.slots, weights, None)
        observer, like = self.observer, torch.zeros(())  # The program has set torch's defaults.
        x = each(self.x, lambda t: t.to(like.device, like.dtype if t.is_floating_point() else None))
        watch = _Release({}, observer.shelf, observer.site)
        observer.run(network, self.likelihood, watch, x, None)
        return {name: site["value"] for name, site in watch.sites.items() if "is_released" in site}
