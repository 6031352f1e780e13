"""The `loss_and_grads` that `pyro.infer.SVI` drives: through Pyro's traces."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TypeAlias

import pyro
import torch
from pyro import poutine
from pyro.distributions.util import detach
from pyro.infer import Trace_ELBO
from torch import Tensor
from torch.nn import functional

from pyro_pacbnn.errors import TrainingError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.distributions import elementwise, is_family
from pyro_pacbnn.model.dry_run import noise_parameters
from pyro_pacbnn.model.forward.modes import evaluating
from pyro_pacbnn.model.guides import Normals, marginal
from pyro_pacbnn.model.priors.latents import latent_sites
from pyro_pacbnn.model.pyro_models.likelihood_runner import Observation
from pyro_pacbnn.sampling.elementwise_kl import gaussian_kl
from pyro_pacbnn.sampling.estimators import LocalReparameterisation, plan_estimator
from pyro_pacbnn.sampling.layers import UnplannedUseError
from pyro_pacbnn.training.objectives import CertificateObjective, Objective

# A Pyro model or guide.
Program: TypeAlias = Callable[..., object]
# The share of training after which the guide is taken to be near its end.
_SETTLING = 0.5
_GAUSSIANS = ("Normal", "MultivariateNormal", "LowRankMultivariateNormal")


class Step:
    """One gradient of the objective on a batch. A call returns the loss, still on the device.

    Attributes:
        kl: The KL at a recent step. It may be a one-draw estimate.
        seen: The last step's run of the model.
        is_mixed: Whether the network runs in bfloat16.
        can_rest: Whether it can leave out the gradient of the guide's spreads.
        rests: Whether the next call does so.
    """

    is_mixed = False
    can_rest = False
    rests = False

    def __init__(self, bnn: BNN, objective: Objective, estimator: str, x: Tensor) -> None:
        self.bnn = bnn
        self.objective = objective
        self.estimator, self.kinds = plan_estimator(bnn, estimator, x)
        self.is_local = self.estimator is LocalReparameterisation
        self.kl = bnn.program.anchor.double()
        self.homes: dict[str, tuple[Tensor, Tensor]] = {}
        self.seen: Observation
        for_bound = isinstance(objective, CertificateObjective)
        self.fits_noise_aside = for_bound and bool(bnn.nuisance_latents or noise_parameters(bnn))

    def __call__(self, model: Program, guide: Program, x: Tensor, targets: Tensor) -> Tensor:
        raise NotImplementedError

    def start_epoch(self) -> None:
        """Called before each epoch's first step."""

    def close(self) -> None:
        """Free what the step holds on the device."""

    def precision(self) -> AbstractContextManager[object]:
        """The context in which the network runs."""
        if not self.is_mixed:
            return nullcontext()
        return torch.autocast(self.bnn.device.type, torch.bfloat16, cache_enabled=False)

    def data_term(
        self, weights: Mapping[str, Tensor], spreads: Mapping[str, Tensor], x: Tensor, y: Tensor
    ) -> Tensor:
        """The objective's data term, with the estimator adding the noise that `spreads` sets."""
        arguments = (weights, spreads, self.kinds, len(x), self.homes)
        try:
            with self.precision(), self.estimator(*arguments) if self.estimator else nullcontext():
                self.seen = self.bnn.observe(weights, x, y)
        except UnplannedUseError as error:
            raise TrainingError(f'{error}: pass estimator="weights"') from error
        if self.seen.outputs.requires_grad:
            self.seen.outputs.register_hook(_without_denormals)
        term = self.objective.data_term(self.seen)
        if self.fits_noise_aside:  # No loss reads the noise, so it is fitted to the residuals.
            held = {
                n: w if n in self.bnn.nuisance_latents else w.detach() for n, w in weights.items()
            }
            nll = Objective.data_term(self.objective, self.bnn.observe(held, x, y))
            term = term + (nll - nll.detach())
        return term


def _without_denormals(gradient: Tensor) -> Tensor:
    """A confident softmax sends back gradients so small that a CPU slows down tenfold on them."""
    return functional.hardshrink(gradient, 1e-18)


class TracedStep(Step):
    """For any prior and any reparameterised guide."""

    def __call__(self, model: Program, guide: Program, x: Tensor, targets: Tensor) -> Tensor:
        loss = self.loss(guide, x, targets)
        loss.backward()
        return loss.detach()

    def loss(self, guide: Program, x: Tensor, targets: Tensor) -> Tensor:
        # Validation would turn a diverged guide into an error about arguments, and is slow.
        with pyro.validation_enabled(False):
            guide_trace = poutine.trace(guide).get_trace(x, targets)
            with poutine.trace() as tracer, poutine.replay(trace=guide_trace):
                weights = self.bnn.program()
            normals = self.bnn.variational.normals() or {}
            kl = self._kl(guide_trace, tracer.trace, normals)
        means = {name: normals[name][0] for name in self.kinds}
        spreads = {
            name: normals[name][1].square() if self.is_local else weights[name] - mean
            for name, mean in means.items()
        }
        data_term = self.data_term(weights | means, spreads, x, targets)
        self.kl = kl.detach()
        return data_term + self.objective.kl_factor(self.kl) * kl

    def _kl(
        self, guide_trace: poutine.Trace, prior_trace: poutine.Trace, normals: Normals
    ) -> Tensor:
        """log q - log p at the draw, with each Gaussian pair's term in closed form."""
        kl = self.bnn.program.anchor
        exact = set()
        for name, (loc, scale) in normals.items():
            site = prior_trace.nodes[name]
            prior = elementwise(site["fn"])
            is_plain = (
                site["mask"] is None and not torch.is_tensor(site["scale"]) and site["scale"] == 1
            )
            is_gaussian = is_family(prior, "Normal") or is_family(prior, "LogNormal")
            if is_plain and is_gaussian and not self.objective.sampled_kl:
                kl = kl + gaussian_kl(loc, scale, prior.loc, prior.scale).sum()
                exact.add(name)
            else:
                kl = kl + marginal(self.bnn.latents[name], loc, scale).log_prob(site["value"]).sum()
        if not normals:
            for name, site in latent_sites(guide_trace).items():
                if not site["fn"].has_rsample:
                    raise ValueError(f"the guide's site {name!r} must be reparameterised (rsample)")
            kl = kl + self._log_q(guide_trace)
        return kl - prior_trace.log_prob_sum(lambda name, _: name not in exact)

    def _log_q(self, guide_trace: poutine.Trace) -> Tensor:
        """log q at the draw. Late in training, a Gaussian's gradient goes through the draw alone.

        The part left out has mean zero. Without it the noise vanishes as the guide nears a Gaussian
        posterior, but is larger far from it.
        """
        if _SETTLING <= self.objective.done < 1:
            for site in latent_sites(guide_trace).values():
                if any(is_family(elementwise(site["fn"]), name) for name in _GAUSSIANS):
                    site["fn"] = detach(site["fn"])
        return guide_trace.log_prob_sum()


class StockStep(TracedStep):
    """For a BNN whose `model` or `guide` is overridden: Pyro's own ELBO on those."""

    def loss(self, guide: Program, x: Tensor, targets: Tensor) -> Tensor:
        goal = self.objective
        if type(goal) is not Objective or goal.kl_weight * goal.ramp != 1:
            raise ValueError(
                "with an overridden model or guide, fit can only follow their own ELBO: leave "
                "objective, kl_weight and warmup at their defaults"
            )
        if self.is_mixed:
            raise ValueError('an overridden model or guide trains only in precision="float32"')
        with torch.no_grad(), evaluating(self.bnn):
            super().loss(self.bnn.variational, x, targets)  # For the history's figures.
        with pyro.validation_enabled(False):
            return (
                Trace_ELBO().differentiable_loss(self.bnn.model, guide, x, targets, goal.n) / goal.n
            )
