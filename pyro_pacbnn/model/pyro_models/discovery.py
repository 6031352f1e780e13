"""Find out, at the first batch, what a network's `forward` and its likelihood sample.

Their latents' priors are read on made-up inputs, so they cannot depend on the data.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, distributions, nn

from pyro_pacbnn._private_names import TraceSite
from pyro_pacbnn.data.bundles import each
from pyro_pacbnn.model.distributions import tensors_in
from pyro_pacbnn.model.forward.calling import Form, made_up_inputs, unfilled
from pyro_pacbnn.model.forward.sequences import run_at
from pyro_pacbnn.model.guides.geometry import middle_of
from pyro_pacbnn.model.likelihoods import Bernoulli, Categorical, Gaussian, Likelihood, is_plain
from pyro_pacbnn.model.likelihoods.base import InModel
from pyro_pacbnn.model.likelihoods.classification import for_log_probs
from pyro_pacbnn.model.local_params import ParamShelf
from pyro_pacbnn.model.priors.dependency_tracking import Follower
from pyro_pacbnn.model.pyro_models.likelihood_runner import Network, Observer
from pyro_pacbnn.model.pyro_models.observed_distribution import core_of
from pyro_pacbnn.model.pyro_models.pyro_sandbox import Sandbox, is_unweighted, own_scale


def usable_fill(run: Callable[[Tensor], object], form: Form) -> float | None:
    """A constant for the made-up inputs, if the usual ones are no valid codes for this network."""
    for fill in (None, 1.0, 0.0):
        with suppress(Exception), pyro.validation_enabled(False), exploring():
            run(made_up_inputs(form, 3, fill))
            return fill
    return None


class _Explore(Sandbox):
    """A sandbox that puts each latent that it meets at the middle of its prior."""

    def other_latent(self, site: TraceSite) -> None:
        try:
            site["value"] = middle_of(site["fn"])
        except RuntimeError:  # Made-up inputs may give a distribution nonsense.
            site["value"] = next(tensors_in(site["fn"])).new_zeros(site["fn"].shape())

    @property
    def latents(self) -> dict[str, TraceSite]:
        return {
            name: site
            for name, site in self.sites.items()
            if not site["is_observed"] and name != self.observed
        }


def exploring() -> Sandbox:
    """A sandbox for a model that may sample anything, which keeps it from Pyro's store."""
    return _Explore({}, ParamShelf())


def target_argument(net: nn.Module, x: Tensor) -> inspect.Parameter | None:
    """The argument of `forward` that may be for the targets, if it has one."""
    by_keyword = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    candidates = [argument for argument in unfilled(net, x) if argument.kind in by_keyword]
    usual = [argument for argument in candidates if argument.name in ("y", "obs")]
    return next(iter(usual or candidates), None)


def no_targets(net: nn.Module, x: Tensor) -> dict[str, None]:
    """The keyword with which `forward` runs without targets, if it requires one."""
    argument = target_argument(net, x)
    if argument is None or argument.default is not argument.empty:
        return {}
    return {argument.name: None}


def find_observer(
    net: nn.Module, network: Network, likelihood: Likelihood, x: Tensor, made_up: list[Tensor]
) -> Observer | None:
    """The model's observer, or None if the network samples nothing and the likelihood is plain.

    `made_up` holds two batches of different sizes: what grows between them is observed.
    """
    shelf = ParamShelf()
    argument = target_argument(net, x)

    def alone(x: Tensor) -> _Explore:
        with pyro.validation_enabled(False), _Explore({}, shelf) as sandbox:
            network(x, **no_targets(net, x))
        return sandbox

    samples = bool(alone(x).latents or shelf.constraints)
    if not samples and is_plain(likelihood):
        return None
    is_default = type(likelihood) in (Categorical, InModel) and not likelihood.settings()
    site = _growing_site(*map(alone, made_up))
    if site:
        if argument is None:
            raise ValueError(
                f"the network samples {site!r} for each example. If that is the target, write "
                "forward(x, y=None) and pass obs=y. A latent for each example is not supported"
            )
        if not is_default:
            raise ValueError(
                f"this model observes its targets itself, at {site!r}: pass no likelihood"
            )
        return Observer(site, argument.name, shelf)
    if is_default and argument and samples:
        raise ValueError(
            "the model's forward samples latents, but no site with a row for each example. Sample "
            "the targets with obs=y even when y is None, or pass a likelihood"
        )
    observer = Observer("", None, shelf)
    sandboxes = [_Explore({}, shelf) for _ in made_up]
    for sandbox, inputs in zip(sandboxes, made_up, strict=True):
        observer.run(network, likelihood, sandbox, inputs, None)
    observer.site = _growing_site(*sandboxes) or "obs"
    observer.needs_values = samples
    return observer


def _growing_site(small: _Explore, large: _Explore) -> str | None:
    """The site that has a row for each example, judged from a small batch and a larger one."""
    shapes = {name: site["value"].shape for name, site in small.latents.items()}
    growing = [
        name for name, site in large.latents.items() if site["value"].shape != shapes.get(name)
    ]
    if len(growing) > 1 or not small.latents.keys() >= set(growing):
        raise ValueError(
            f"the model samples {growing} for each example, and only its targets may be: one "
            "vectorised site, with obs=y. Sum any other out, as StudentT does a random scale"
        )
    for name in growing:
        first = small.sites[name]
        second = large.sites[name]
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
    observer: Observer, network: Network, likelihood: Likelihood, x: Tensor, y: Tensor | None = None
) -> dict[str, TraceSite]:
    """The latents that the network or the likelihood samples, each at the middle of its prior."""
    sandbox = _Explore({}, observer.shelf, observer.site)
    observer.run(network, likelihood, sandbox, x, y)
    weighted = [name for name, site in sandbox.latents.items() if not is_unweighted(site)]
    if weighted:
        raise ValueError(f"the latent {weighted[0]!r} is scaled or masked: use fit's kl_weight")
    return sandbox.latents


def require_same_priors(first: Mapping[str, TraceSite], second: Mapping[str, TraceSite]) -> None:
    """Refuse latents whose priors differ between two runs, by their densities at a few points."""
    for name in {**first, **second}:
        with pyro.validation_enabled(False):
            sites = [run[name] for run in (first, second) if name in run]
            points = [site["value"] for site in sites] + [sites[0]["value"] * 1.1 + 0.1]
            densities = [
                torch.stack([site["fn"].log_prob(p).sum() for p in points]) for site in sites
            ]
        if len(densities) < 2 or not torch.allclose(densities[0], densities[1], equal_nan=True):
            raise ValueError(
                f"the prior of {name!r} depends on the inputs or the targets, so it would change "
                "with each minibatch. Give it constants, or other latents"
            )


def reader_for(distribution: dist.Distribution, likelihood: Likelihood) -> Likelihood:
    """The plain likelihood that can read the predictions of this distribution."""
    core = core_of(distribution)
    if isinstance(core, distributions.Categorical):
        return for_log_probs(likelihood)
    return Bernoulli() if isinstance(core, distributions.Bernoulli) else Gaussian()


def reaches(tensors: Iterable[Tensor], compute: Callable[..., object]) -> bool:
    """Whether the tensors that `compute()` gives, alone or in distributions, depend on these."""
    with Follower(tensors) as follower:
        result = compute()
    return follower.escaped or follower.marks(result)


class ConstantPriors(nn.Module):
    """Samples a model's own latents, where their priors read nothing that can change."""

    def __init__(self, priors: dict[str, distributions.Distribution]) -> None:
        super().__init__()
        self.priors = priors

    def forward(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: pyro.sample(name, prior) for name, prior in self.priors.items()}


class _Release(Sandbox):
    """A sandbox that lets the latents through, so that the handlers outside sample them."""

    def other_latent(self, site: TraceSite) -> None:
        site["stop"] = False
        site["is_released"] = True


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
        self.net = net.eval()
        self.slots = slots
        self.x = x
        self.likelihood = likelihood
        self.observer = observer

    def train(self, mode: bool = True) -> "RerunPriors":
        return self  # A prior must not change with the mode.

    def forward(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        network = partial(run_at, self.net, self.slots, weights, None)
        like = torch.zeros(())  # The program has set torch's defaults.
        x = each(self.x, lambda t: t.to(like.device, like.dtype if t.is_floating_point() else None))
        sandbox = _Release({}, self.observer.shelf, self.observer.site)
        self.observer.run(network, self.likelihood, sandbox, x, None)
        return {
            name: site["value"] for name, site in sandbox.sites.items() if "is_released" in site
        }
