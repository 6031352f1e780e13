"""From opened data to a certified model, as the command and the estimators both go."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
from torch import nn

import pyro_pacbnn as pb
from pyro_pacbnn._guard import with_global_lock
from pyro_pacbnn.model.initialisation import running_norms
from pyro_pacbnn.wording import Caution
from pyro_pacbnn.workflow import modelling
from pyro_pacbnn.workflow.certifying import Losses, certify_run, has_sampled_kl, rehearse
from pyro_pacbnn.workflow.claims import for_a_rare_class
from pyro_pacbnn.workflow.deciding import CertifiedModel
from pyro_pacbnn.workflow.inputs import Inputs, Opened, prepare, split
from pyro_pacbnn.workflow.priors import build_prior
from pyro_pacbnn.workflow.settings import Settings, UsageError
from pyro_pacbnn.workflow.user_code import is_user_code


@dataclass(frozen=True, eq=False)
class Job:
    """A model that is ready to train. There is a BNN already if its prior needs no data."""

    settings: Settings
    inputs: Inputs
    losses: Losses
    net: nn.Module
    bnn: pb.BNN | None

    @classmethod
    def set_up(cls, opened: Opened, settings: Settings, **how: Any) -> "Job":
        """All that can fail before training. `how` is the device and progress of a backbone."""
        inputs = prepare(opened, settings, **how)
        if settings.predictor == "ensemble" and not settings.claims and settings.prior == "split":
            labels = inputs.train[1][split(len(inputs.train[1]), settings, inputs.subjects)[0]]
            claims = for_a_rare_class(inputs.encoder.classes, labels.numpy())
            settings = replace(settings, claims=claims)
        losses = modelling.make_losses(settings, inputs)
        net = modelling.make_network(settings, inputs.encoder, inputs.train[0])
        bnn = None if settings.prior == "split" else _data_free_bnn(net, inputs, settings)
        if is_user_code(settings.net) or is_user_code(settings.prior) or settings.claims:
            rehearse(bnn or pb.BNN(net, *_stand_in(inputs)), inputs, settings, losses)
        return cls(settings, inputs, losses, net, bnn)

    @with_global_lock
    def run(
        self, checkpoints: Path | None, tell: Callable[[str], None], **common: Any
    ) -> tuple[CertifiedModel, pd.DataFrame]:
        """Train and certify. The history is that of the last training."""
        settings, inputs, bnn = self.settings, self.inputs, self.bnn
        if bnn is None:
            with _advice_to(tell, "--prior-epochs"):
                prior = modelling.train_prior(self.net, inputs, settings, checkpoints, **common)
            bnn = pb.BNN(self.net, prior, init_scale=settings.init_scale, seed=settings.seed)
            history = prior.history
        if settings.updates:
            # After a split prior the update is short on purpose.
            with _advice_to(tell, None if settings.prior == "split" else "--epochs"):
                history = modelling.train_posterior(
                    bnn, inputs, settings, self.losses[None], checkpoints, **common
                )
        certificates = certify_run(bnn, inputs, settings, self.losses)
        return CertifiedModel(settings, inputs.encoder, bnn, certificates), history


def _data_free_bnn(net: Any, inputs: Inputs, settings: Settings) -> pb.BNN:
    prior, likelihood = build_prior(settings), modelling.make_likelihood(inputs.encoder)
    try:
        bnn = pb.BNN(net, prior, likelihood, init_scale=settings.init_scale, seed=settings.seed)
    except Exception as error:  # The user's own function runs here for the first time.
        raise UsageError(f"--prior {settings.prior}: {type(error).__name__}: {error}") from error
    if settings.predictor == "gibbs" and has_sampled_kl(bnn):
        raise UsageError("The KL to this prior can only be sampled. Use --predictor draw.")
    if settings.objective == "elbo" and running_norms(bnn.net).keys() - set(bnn.frozen_norms):
        raise UsageError(
            "--objective elbo would fit the batch-norm statistics to the bound's examples. Use "
            "--prior split or --objective certificate."
        )
    return bnn


def _stand_in(inputs: Inputs) -> tuple[Any, Any]:
    """A prior and likelihood that ask of a network what the split prior will."""
    return pb.priors.Gaussian(0.01, loc="init"), modelling.make_likelihood(inputs.encoder)


@contextmanager
def _advice_to(tell: Callable[[str], None], flag: str | None) -> Iterator[None]:
    """Training's warnings become sentences of the run, with the flag that sets its length."""
    usual = warnings.showwarning

    def show(message: Any, category: type, *place: Any) -> None:
        if category is not pb.TrainingWarning:
            usual(message, category, *place)
        elif flag:
            tell(Caution(f"Warning: {message}.".replace("more epochs", f"more epochs ({flag})")))

    with warnings.catch_warnings(action="default", category=pb.TrainingWarning):
        warnings.showwarning = show  # type: ignore[assignment]
        yield
