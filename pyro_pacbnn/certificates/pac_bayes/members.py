"""Draw an ensemble from a BNN, which turns it into one fixed function."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from pyro_pacbnn._random import generator
from pyro_pacbnn.certificates.holdout.proof import HoldOut
from pyro_pacbnn.certificates.losses import Loss
from pyro_pacbnn.certificates.pac_bayes.proof import same_kl, same_values
from pyro_pacbnn.certificates.pac_bayes.terms import assumptions_of, draw_stream
from pyro_pacbnn.certificates.pac_bayes.updated_ensemble import UpdatedEnsemble
from pyro_pacbnn.data.examples import Examples
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.distributions import is_family
from pyro_pacbnn.nets.committee import committee_in
from pyro_pacbnn.predictors.ensemble import Ensemble
from pyro_pacbnn.predictors.familiarity import EDITION, fit_familiarity
from pyro_pacbnn.predictors.frozen_shortcut import FrozenShortcut
from pyro_pacbnn.predictors.network import NetworkPredictor
from pyro_pacbnn.sampling.density import scored_draws

DEFAULT_MEMBERS = 20
_DRAWS_OF_A_COMMITTEE = 4  # Each holds many networks already.
_OWN_NOISE = "The noise that the BNN was built with had not seen the bound's examples."


class Ensembles:
    """The ensembles that one seed draws from one model.

    Args:
        bnn: An audited model.
        model_digest: Its hash.
        seed: That of the certificate.
        reference: The rows by which an input counts as familiar. Without them none is measured.
        columns: The names of the inputs.
        edition: That of the familiarity.

    Attributes:
        are_free: Whether the guide is still the prior, so that the members cost nothing.
    """

    def __init__(
        self,
        bnn: BNN,
        model_digest: str,
        seed: int,
        reference: Examples | None,
        columns: tuple[str, ...] = (),
        edition: int = EDITION,
    ) -> None:
        self.bnn = bnn
        self.model_digest = model_digest
        self.columns = columns
        self.stream = draw_stream(seed, model_digest)
        self.are_free = guide_is_prior(bnn)
        self.has_reference = reference is not None
        has_classes = bnn.output_likelihood.task == "classification"
        self.familiarity = None
        if reference is not None:
            self.familiarity = fit_familiarity(reference, has_classes, edition)

    def size(self, asked: int | None) -> int:
        """A member of a trained guide costs about the KL, so by default there is only one."""
        if not self.bnn.latents:
            return 1
        free = DEFAULT_MEMBERS if committee_in(self.bnn.net) is None else _DRAWS_OF_A_COMMITTEE
        return asked or (free if self.are_free else 1)

    def draw(self, members: int, candidate: int = 0) -> tuple[NetworkPredictor, float]:
        """One ensemble, and the sum of its members' log q - log p.

        That includes the price of a learned prior, once, since all members share that prior.
        """
        if self.are_free:
            noise = generator(self.stream, "members", candidate)
            weights = list(_from_the_prior(self.bnn, members, noise))
            log_ratio = 0.0
        else:
            draws = list(scored_draws(self.bnn, members, self.stream, "members", candidate))
            weights = [draw.weights for draw in draws]
            log_ratio = math.fsum(draw.log_ratio for draw in draws) + self.bnn.program.price
        assumed = assumptions_of(self.bnn)
        if self.bnn.provenance.noise:
            assumed.append(_OWN_NOISE)
        predictor = NetworkPredictor(
            Ensemble.drawn_from(self.bnn, weights, self.familiarity),
            self.model_digest,
            columns=self.columns,
            seen=self.bnn.provenance.seen,
            assumptions=tuple(assumed),
            shortcut=FrozenShortcut(self.bnn, weights),
        )
        return predictor, log_ratio

    def certified(self, proof: HoldOut, network: nn.Module | None) -> list[NetworkPredictor]:
        """For `verify`: the candidates that fit a proof's price, and the network that it holds."""
        kl = proof.kl if isinstance(proof, UpdatedEnsemble) else 0.0
        if proof.is_hold_out and not self.are_free:
            raise CertificateError("the certificate pays nothing for a guide that is not the prior")
        drawn = (self.draw(proof.members, candidate) for candidate in range(proof.draws))
        alike = [predictor for predictor, log_ratio in drawn if same_kl(log_ratio, kl)]
        if not alike:
            raise CertificateError(
                f"the certificate's log q - log p is {kl:.10g}, which its draws do not give"
            )
        if network is not None:
            if not any(_same_members(network, predictor.ensemble) for predictor in alike):
                raise CertificateError("the stored network is not the certified ensemble")
            if self.has_reference:
                alike[0].ensemble.require_same_familiarity(network)
        return alike


def require_averageable(bnn: BNN, loss: Loss) -> None:
    observer = bnn.observer
    if observer is not None and not observer.argument and not loss.reads_predictions:
        raise CertificateError(
            "an ensemble averages this likelihood's predictions, and your loss reads the network's "
            'outputs: use a loss from `losses`, or predictor="draw"'
        )


def guide_is_prior(bnn: BNN) -> bool:
    """No training has touched it, and its tensors are the prior's but for the rounding of a log."""
    bnn.note_training()
    if bnn.program.learned_numbers:  # The prior itself may know the examples.
        return False
    if not bnn.latents:
        return True
    normals = bnn.variational.normals()
    priors = bnn.fixed_priors()
    if bnn.provenance.is_trained or normals is None or priors is None:
        return False
    return all(
        name in priors
        and is_family(priors[name], "Normal")
        and bool((priors[name].loc == loc).all())
        and torch.allclose(scale, priors[name].scale, rtol=2e-6, atol=0)
        for name, (loc, scale) in normals.items()
    )


def _from_the_prior(bnn: BNN, count: int, noise: torch.Generator) -> Iterator[dict[str, Tensor]]:
    """The noise is drawn on the CPU, so that a seed names the same members on any device."""
    priors = bnn.fixed_priors() or {}
    for _ in range(count):
        steps = {n: torch.randn(z.shape, generator=noise) for n, z in bnn.latents.items()}
        latents = {n: priors[n].loc + priors[n].scale * bnn.place(e) for n, e in steps.items()}
        yield bnn.weights_at(latents)


def _same_members(stored: nn.Module, drawn: Ensemble) -> bool:
    if not isinstance(stored, Ensemble) or (stored.noise is None) != (drawn.noise is None):
        return False
    if stored.of_committees != drawn.of_committees:
        return False
    if stored.noise is not None and not torch.allclose(stored.noise.cpu(), drawn.noise.cpu()):  # type: ignore[union-attr]
        return False
    return same_values(stored.body, drawn.body) and same_values(stored.members, drawn.members)
