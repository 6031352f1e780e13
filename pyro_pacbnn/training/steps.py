"""The `loss_and_grads` that `pyro.infer.SVI` drives: through Pyro's traces, or the fast one."""

import math
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import pyro
import torch
from pyro import poutine
from torch import Tensor
from torch.nn import functional

from pyro_pacbnn.bounds.kl import gaussian_kl
from pyro_pacbnn.errors import TrainingError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.distributions import elementwise, is_family
from pyro_pacbnn.model.guides import Normals, marginal
from pyro_pacbnn.model.guides.mean_field import MeanField
from pyro_pacbnn.model.latents import latent_sites
from pyro_pacbnn.sampling.estimators import LocalReparameterisation, plan_estimator
from pyro_pacbnn.sampling.layers import UnplannedUseError
from pyro_pacbnn.sampling.noise import fill_with_noise
from pyro_pacbnn.training.objectives import Objective
from pyro_pacbnn.training.penalties import Flats, build_penalties, closed_form_priors


class NonFiniteLossError(TrainingError):
    pass


class Step:
    """One gradient of the objective on a batch.

    Attributes:
        kl: The KL at a recent step. It may be a one-draw estimate.
        outputs: The network's outputs at the last step.
    """

    def __init__(self, bnn: BNN, objective: Objective, estimator: str, x: Tensor) -> None:
        self.bnn, self.objective = bnn, objective
        self.estimator, self.kinds = plan_estimator(bnn, estimator, x)
        self.is_local = self.estimator is LocalReparameterisation
        self.kl = 0.0
        self.outputs = x.new_empty(0)

    def __call__(self, model: Any, guide: Any, x: Tensor, targets: Tensor) -> float:
        raise NotImplementedError

    def start_epoch(self) -> None:
        pass

    def data_term(
        self, weights: Mapping[str, Tensor], spreads: Mapping[str, Tensor], x: Tensor, y: Tensor
    ) -> Tensor:
        noise = self.estimator(weights, spreads, self.kinds, len(x)) if self.estimator else None
        try:
            with noise or nullcontext():
                outputs = self.bnn.run(weights, x)
        except UnplannedUseError as error:
            raise TrainingError(f'{error}: pass estimator="weights"') from error
        if outputs.requires_grad:
            outputs.register_hook(_without_denormals)
        self.outputs = outputs.detach()
        return self.objective.data_term(outputs, y)


def _without_denormals(gradient: Tensor) -> Tensor:
    """A confident softmax sends back gradients so small that a CPU slows down tenfold on them."""
    return functional.hardshrink(gradient, 1e-18)


def _finite(value: float) -> float:
    if not math.isfinite(value):
        raise NonFiniteLossError
    return value


class TracedStep(Step):
    """For any prior and any reparameterised guide."""

    def __call__(self, model: Any, guide: Any, x: Tensor, targets: Tensor) -> float:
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
        self.kl = _finite(float(kl.detach()))
        loss = data_term + self.objective.kl_factor(self.kl) * kl
        value = _finite(float(loss.detach()))
        loss.backward()
        return value

    def _kl(self, guide_trace: Any, prior_trace: Any, normals: Normals) -> Tensor:
        """log q - log p at the draw, with each Gaussian pair's term in closed form."""
        kl, exact = self.bnn.program.anchor, set()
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
            kl = kl + guide_trace.log_prob_sum()
        return kl - prior_trace.log_prob_sum(lambda name, _: name not in exact)


class FastStep(Step):
    """For the mean-field guide under Gaussian and scale-mixture priors.

    Autograd sees only the network. The draw, the chain rule through it and the KL's gradient are
    a few operations in place on flat vectors.
    """

    # The KL's value only sets the reported loss and the certificate's weight, and moves slowly.
    KL_INTERVAL = 8

    def __init__(
        self, bnn: BNN, objective: Objective, estimator: str, x: Tensor, priors: dict[str, Any]
    ) -> None:
        super().__init__(bnn, objective, estimator, x)
        guide = bnn.variational
        assert isinstance(guide, MeanField)
        self.guide = guide
        buffers = (torch.zeros_like(guide.loc) for _ in range(5))
        self.flats = flats = Flats(guide.loc.data, guide.log_scale.data, *buffers)
        self.penalties = build_penalties(bnn, priors, flats)
        views = {name: guide.unflatten(vector) for name, vector in vars(flats).items()}
        self.scales, self.offsets = views["scale"], views["offset"]
        self.loc_grads, self.log_scale_grads = views["loc_grad"], views["log_scale_grad"]
        self.leaves = {
            name: _leaf(views["loc" if name in self.kinds else "weights"][name])
            for name in bnn.sites
        }
        self.spreads = {
            name: _leaf(
                torch.empty_like(self.scales[name]) if self.is_local else self.offsets[name]
            )
            for name in self.kinds
        }
        self.drawn = self._spans_to_draw()
        self.steps = 0

    def _spans_to_draw(self) -> list[Flats]:
        """Locally reparameterised weights need no draw, unless the KL is sampled."""
        skipped = self.kinds if self.is_local else {}
        if any(penalty.needs_draw for penalty in self.penalties):
            skipped = {}
        spans: list[list[int]] = []
        start = 0
        for name, size in zip(self.bnn.latents, self.guide.sizes, strict=True):
            if name not in skipped:
                if not spans or spans[-1][1] != start:
                    spans.append([start, start])
                spans[-1][1] += size
            start += size
        return [self.flats.span(*span) for span in spans]

    def start_epoch(self) -> None:
        self.steps = 0

    def __call__(self, model: Any, guide: Any, x: Tensor, targets: Tensor) -> float:
        if self.penalties:
            self._draw()
        data_term = self.data_term(self.leaves, self.spreads, x, targets)
        value = _finite(float(data_term.detach()))
        data_term.backward()
        factor = self.objective.kl_factor(self.kl)
        if self.penalties:
            self._finish_gradients(factor)
        return value + factor * self.kl

    @torch.no_grad()
    def _draw(self) -> None:
        torch.exp(self.flats.log_scale, out=self.flats.scale)
        for span in self.drawn:
            torch.add(span.loc, fill_with_noise(span.offset).mul_(span.scale), out=span.weights)
        if self.is_local:
            for name, variance in self.spreads.items():
                torch.square(self.scales[name], out=variance)
        if self.steps % self.KL_INTERVAL == 0:
            self.kl = _finite(float(sum(penalty.value() for penalty in self.penalties)))
        self.steps += 1

    @torch.no_grad()
    def _finish_gradients(self, factor: float) -> None:
        entropy_grad = self.flats.loc.new_full((), -factor)
        for name, leaf in self.leaves.items():
            gradient = self.loc_grads[name].copy_(_take_gradient(leaf))
            # The offset's derivative by the log-scale is itself, and the variance's twice itself.
            through, times = self.offsets[name], 1
            if name in self.spreads:
                through, times = self.spreads[name], 2 if self.is_local else 1
                gradient = _take_gradient(through)
            torch.addcmul(
                entropy_grad, gradient, through, value=times, out=self.log_scale_grads[name]
            )
        for penalty in self.penalties:
            penalty.add_gradients(factor)
        self.guide.loc.grad, self.guide.log_scale.grad = (
            self.flats.loc_grad,
            self.flats.log_scale_grad,
        )


def _leaf(view: Tensor) -> Tensor:
    return view.data.requires_grad_()


def _take_gradient(leaf: Tensor) -> Tensor:
    gradient, leaf.grad = leaf.grad, None
    return leaf.new_zeros(()) if gradient is None else gradient


def build_step(bnn: BNN, objective: Objective, estimator: str, x: Tensor) -> Step:
    priors = None if objective.sampled_kl else closed_form_priors(bnn)
    if priors is None:
        return TracedStep(bnn, objective, estimator, x)
    return FastStep(bnn, objective, estimator, x, priors)
