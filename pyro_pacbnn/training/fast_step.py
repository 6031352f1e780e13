"""The step for factorised Gaussian guides."""

from itertools import accumulate, groupby, pairwise

import torch
from torch import Tensor

from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.sampling.noise import fill_with_noise
from pyro_pacbnn.training.flat_guides import FlatFactorised, FlatGuide, Flats
from pyro_pacbnn.training.kl_terms import Factor, Plan, ProgramTerm, build_penalties
from pyro_pacbnn.training.objectives import Objective
from pyro_pacbnn.training.steps import Program, Step


class FastStep(Step):
    """Autograd sees only the network, and the prior's small latents.

    The draw, the chain rule through it and the KL's gradient are a few operations in place on
    flat vectors. While the spreads rest, a step skips their gradient and reuses their values, and
    those of a prior's sampled scales.
    """

    # The KL's value only sets the reported loss and the certificate's weight, and moves slowly.
    KL_INTERVAL = 8

    def __init__(
        self,
        bnn: BNN,
        objective: Objective,
        estimator: str,
        x: Tensor,
        guide: FlatGuide,
        plan: Plan,
    ) -> None:
        super().__init__(bnn, objective, estimator, x)
        self.guide = guide
        self.flats = guide.flats
        self.steps = 0
        # A draw that the batch shares gives so noisy a gradient that longer steps would run away.
        is_quiet = self.is_local and bnn.sites.keys() <= self.kinds.keys()
        self.can_rest = is_quiet and not isinstance(guide, FlatFactorised)
        self.has_old_spreads = True
        ends = accumulate((z.free_shape.numel() for z in bnn.latents.values()), initial=0)
        spans = dict(zip(bnn.latents, pairwise(ends), strict=True))
        self.parts = {
            name: self.flats.span(*span).view(bnn.latents[name].free_shape)
            for name, span in spans.items()
        }
        self.penalties = build_penalties(bnn, plan, self.flats)
        self.program = None
        is_direct = plan.fixed.keys() == bnn.latents.keys() == bnn.sites.keys()
        if not is_direct or not all(latent.is_real for latent in bnn.latents.values()):
            self.program = ProgramTerm(bnn, plan, self.penalties)
        self.spreads = {
            name: torch.empty_like(part.scale) if self.is_local else part.offset
            for name, part in self.parts.items()
            if name in self.kinds
        }
        # The estimator writes a layer's gradients straight into the flat vectors.
        self.homes = {name: (p.loc_grad, p.log_scale_grad) for name, p in self.parts.items()}
        # Locally reparameterised weights need no draw, unless the KL is sampled.
        needs_all = any(penalty.needs_draw for penalty in self.penalties.values())
        skipped = self.kinds if self.is_local and not needs_all else {}
        self.drawn: list[Flats] = []
        for is_skipped, names in groupby(spans, lambda name: name in skipped):
            if not is_skipped:
                neighbours = [spans[name] for name in names]
                self.drawn.append(self.flats.span(neighbours[0][0], neighbours[-1][1]))

    def start_epoch(self) -> None:
        self.steps = 0
        self.has_old_spreads = True

    def __call__(self, model: Program, guide: Program, x: Tensor, targets: Tensor) -> Tensor:
        measures_kl = self.steps % self.KL_INTERVAL == 0 and not self.rests
        self.steps += 1
        data_term = self.write_gradients(x, targets, measures_kl)
        return torch.add(data_term, self.kl, alpha=self.objective.kl_factor(self.kl))

    def kl_factor(self) -> Factor:
        """The KL's weight in this step's gradient."""
        return self.objective.kl_factor(self.kl)

    def write_gradients(self, x: Tensor, targets: Tensor, measures_kl: bool) -> Tensor:
        """Leave the whole objective's gradient on the parameters, and return its data term."""
        self._draw()
        leaves = {n: _leaf(p.loc if n in self.kinds else p.weights) for n, p in self.parts.items()}
        spreads = {n: s if self.rests else _leaf(s) for n, s in self.spreads.items()}
        weights, kl_term = leaves, None
        if self.program and not (self.rests and self.program.only_sets_scales):
            weights, kl_term = self.program.run(leaves)
        if measures_kl:
            self.kl = self._kl_value()
        data_term = self.data_term(weights, spreads, x, targets)
        factor = self.kl_factor()
        (data_term if kl_term is None else data_term + factor * kl_term).backward()
        self._finish_gradients(leaves, spreads, factor)
        return data_term.detach()

    def _kl_value(self) -> Tensor:
        terms = [penalty.value() for penalty in self.penalties.values()]
        if self.program:
            terms.append(self.program.value())
        return (sum(terms) - self.guide.log_scales().sum()).detach()

    @torch.no_grad()
    def _draw(self) -> None:
        """Fill the flat vectors with this step's scales, noise and weights."""
        self.guide.read_means()
        if self.has_old_spreads:
            self._read_spreads()
        self.has_old_spreads = not self.rests
        for span in self.drawn:
            torch.add(span.loc, fill_with_noise(span.offset).mul_(span.scale), out=span.weights)

    def _read_spreads(self) -> None:
        self.guide.read_scales()
        if self.is_local:
            for name, variance in self.spreads.items():
                torch.square(self.parts[name].scale, out=variance)

    @torch.no_grad()
    def _finish_gradients(
        self, leaves: dict[str, Tensor], spreads: dict[str, Tensor], factor: Factor
    ) -> None:
        """Carry the network's gradients back to the means and log-scales, and add the KL's."""
        for name, part in self.parts.items():
            part.loc_grad.copy_(_gradient(leaves[name]))
        if not self.rests:
            self._carry_to_the_scales(spreads, factor)
        for penalty in self.penalties.values():
            penalty.add_gradients(factor, to_scales=not self.rests)
        if self.rests and self.program and self.program.only_sets_scales:
            # The weights' pull on these was skipped, so their own prior's must not act alone.
            for name in self.parts.keys() - self.program.bnn.sites.keys():
                self.parts[name].loc_grad.zero_()
        self.guide.write_gradients(to_scales=not self.rests)

    def _carry_to_the_scales(self, spreads: dict[str, Tensor], factor: Factor) -> None:
        entropy_grad = (
            -factor if isinstance(factor, Tensor) else self.flats.loc.new_full((), -factor)
        )
        for name, part in self.parts.items():
            gradient = part.loc_grad
            # The offset's derivative by the log-scale is itself, and the variance's twice itself.
            through = part.offset
            times = 2 if self.is_local and name in spreads else 1
            if name in spreads:
                through = spreads[name]
                gradient = _gradient(through)
            torch.addcmul(entropy_grad, gradient, through, value=times, out=part.log_scale_grad)


def _leaf(view: Tensor) -> Tensor:
    """A new one for each step: torch caches casts of a leaf, and cuDNN may move its storage."""
    return view.data.requires_grad_()


def _gradient(leaf: Tensor) -> Tensor:
    return leaf.new_zeros(()) if leaf.grad is None else leaf.grad
