"""From opened data to a certified model, as the command and the estimators both go."""

from dataclasses import dataclass, replace
from functools import partial

import pandas as pd
from torch import nn

from pyro_pacbnn._guard import with_global_lock
from pyro_pacbnn.certificates.certificate import Certificate
from pyro_pacbnn.certificates.fixed_models import certify_predictor
from pyro_pacbnn.certificates.pac_bayes.terms import split_for
from pyro_pacbnn.certificates.posteriors import SamplingBudget, certify_posterior
from pyro_pacbnn.certificates.request import Request
from pyro_pacbnn.certificates.row_structure import as_declared
from pyro_pacbnn.data.split import Split
from pyro_pacbnn.errors import UsageError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.initialisation import running_norms
from pyro_pacbnn.model.priors import Gaussian
from pyro_pacbnn.sampling.kl import kl
from pyro_pacbnn.vocabulary import setting
from pyro_pacbnn.wording import Caution
from pyro_pacbnn.workflow.certified_model import CertifiedModel
from pyro_pacbnn.workflow.claims import for_a_rare_class
from pyro_pacbnn.workflow.inputs import Inputs
from pyro_pacbnn.workflow.learners.network import NetworkLearner
from pyro_pacbnn.workflow.modelling import Losses, make_likelihood, make_losses, make_network
from pyro_pacbnn.workflow.priors import build_prior
from pyro_pacbnn.workflow.settings import Settings
from pyro_pacbnn.workflow.training import Trainer
from pyro_pacbnn.workflow.user_code import is_user_code

_ROWS_REHEARSED = 16

Certificates = dict[str | None, Certificate]


@dataclass(frozen=True, eq=False)
class Job:
    """A model that is ready to train. There is a BNN already if its prior needs no data."""

    settings: Settings
    inputs: Inputs
    losses: Losses
    net: nn.Module
    bnn: BNN | None

    @classmethod
    def set_up(cls, inputs: Inputs, settings: Settings, *, adds_claims: bool = True) -> "Job":
        """All that can fail before training. A rare class gets claims, if it `adds_claims`."""
        encoder = inputs.encoder
        if settings.predictor == "ensemble" and adds_claims and settings.prior == "split":
            first_labels = inputs.train[1][inputs.split.first_rows].numpy()
            added = for_a_rare_class(settings.claims, inputs.labels, first_labels)
            settings = replace(settings, claims=(*settings.claims, *added))
        targets = [part[1] for part in (inputs.train, inputs.test) if part is not None]
        losses = make_losses(settings, encoder, targets)
        net = make_network(settings, encoder)
        bnn = None if settings.prior == "split" else _data_free_bnn(net, inputs, settings)
        job = cls(settings, inputs, losses, net, bnn)
        if is_user_code(settings.net) or is_user_code(settings.prior) or settings.claims:
            job._rehearse()
        return job

    @property
    def certifies_one_draw(self) -> bool:
        """Without a predictor in the settings, a KL that can only be sampled decides that."""
        if self.settings.predictor is not None:
            return self.settings.predictor == "draw"
        return self.bnn is not None and _has_sampled_kl(self.bnn)

    @with_global_lock
    def run(self, trainer: Trainer) -> tuple[CertifiedModel, pd.DataFrame]:
        """Train and certify. The history is that of the last training."""
        by_method = self._hold_out if self.settings.method == "holdout" else self._pac_bayes
        bnn, certificates, history = by_method(trainer)
        inputs = self.inputs
        declared = partial(
            as_declared, distinct=self.settings.distinct, independent=self.settings.independent
        )
        certificates = {name: declared(certificate) for name, certificate in certificates.items()}
        cautions = [note for note in inputs.notes if isinstance(note, Caution)] + trainer.cautions
        completed = {
            name: replace(
                certificate,
                assumptions=(*certificate.assumptions, *inputs.encoder.assumptions),
                cautions=(*certificate.cautions, *map(str, cautions)),
                note=inputs.unit_note,
            )
            for name, certificate in certificates.items()
        }
        return CertifiedModel(self.settings, inputs.encoder, bnn, completed), history

    def _hold_out(self, trainer: Trainer) -> tuple[BNN, Certificates, pd.DataFrame]:
        split = self.inputs.split
        learner = NetworkLearner(self.net, trainer)
        predictor = learner.fit(split.train)
        requests = self._requests(self.inputs).items()
        certificates = {n: certify_predictor(predictor, split, asked) for n, asked in requests}
        return learner.bnn, certificates, learner.history

    def _pac_bayes(self, trainer: Trainer) -> tuple[BNN, Certificates, pd.DataFrame]:
        split = self.inputs.split
        bnn = self.bnn or trainer.on_the_first_part(self.net, split.train)[0]
        history = trainer.update(bnn, split.examples, self.losses[None])
        requests = self._requests(self.inputs).items()
        budget = SamplingBudget(passes=self.settings.passes)
        certificates = {n: self._of_a_posterior(bnn, split, asked, budget) for n, asked in requests}
        return bnn, certificates, history

    def _of_a_posterior(
        self, bnn: BNN, split: Split, request: Request, budget: SamplingBudget
    ) -> Certificate:
        predictor = self.settings.predictor or ("draw" if self.certifies_one_draw else "gibbs")
        counted = split_for(bnn, split)
        return certify_posterior(bnn, counted, request, predictor, self.settings.inequality, budget)

    def _requests(self, inputs: Inputs) -> dict[str | None, Request]:
        """One seed, and for an ensemble one list of claims, give every loss the same function."""
        settings = self.settings
        request = Request(
            claims=inputs.claims(settings.claims),
            classes=inputs.classes,
            delta=settings.delta,
            choices=settings.choices,
            seed=settings.seed,
        )
        return {name: replace(request, loss=loss) for name, loss in self.losses.items()}

    def _rehearse(self) -> None:
        """Certify the untrained model on a few rows, so that a refusal comes before training."""
        self._requests(self.inputs)  # A grouping may have too many values only in the whole data.
        split = self.inputs.split
        rows = split.first_rows if len(split.first_rows) else split.held_rows
        few = self.inputs.only(rows[:_ROWS_REHEARSED], by_subject=False)
        # This prior asks of a network what the split prior will.
        stand_in = Gaussian(0.01, loc="init")
        bnn = self.bnn or BNN(
            self.net, stand_in, make_likelihood(self.settings, self.inputs.encoder)
        )
        for request in self._requests(few).values():
            self._of_a_posterior(bnn, few.split, replace(request, delta=1e-9), SamplingBudget(1))


def _has_sampled_kl(bnn: BNN) -> bool:
    return kl(bnn, draws=2).kind == "monte-carlo"


def _data_free_bnn(net: nn.Module, inputs: Inputs, settings: Settings) -> BNN:
    prior = build_prior(settings)
    likelihood = make_likelihood(settings, inputs.encoder)
    try:
        bnn = BNN(net, prior, likelihood, init_scale=settings.init_scale, seed=settings.seed)
    except Exception as error:  # The user's own function runs here for the first time.
        named = setting("prior", settings.prior)
        raise UsageError(f"{named}: {type(error).__name__}: {error}") from error
    if settings.predictor == "gibbs" and _has_sampled_kl(bnn):
        raise UsageError(
            f"The KL to this prior can only be sampled. Use {setting('predictor', 'draw')}."
        )
    if settings.objective == "elbo" and running_norms(bnn.net).keys() - set(bnn.frozen_norms):
        raise UsageError(
            f"{setting('objective', 'elbo')} would fit the batch-norm statistics to the bound's "
            f"examples. Use {setting('prior', 'split')} or {setting('objective', 'certificate')}."
        )
    return bnn
