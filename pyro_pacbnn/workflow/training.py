"""The training of a run: on the first part, and for PAC-Bayes on the counted rows too."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from pyro_pacbnn._random import seeded
from pyro_pacbnn._warn import diverting
from pyro_pacbnn.certificates.losses import Loss
from pyro_pacbnn.data.examples import Examples
from pyro_pacbnn.data.split import Split, TrainingPart
from pyro_pacbnn.errors import TrainingWarning
from pyro_pacbnn.model.bnn import BNN, DEFAULT_PRIOR
from pyro_pacbnn.model.provenance.fitted_prior import FittedPrior
from pyro_pacbnn.tables.encode.encoder import Encoder
from pyro_pacbnn.training import augment
from pyro_pacbnn.training.committee import fit_committee
from pyro_pacbnn.training.fitting import fit
from pyro_pacbnn.training.prior_fitting import fit_prior
from pyro_pacbnn.vocabulary import setting
from pyro_pacbnn.wording import Caution
from pyro_pacbnn.workflow.modelling import make_likelihood
from pyro_pacbnn.workflow.networks import is_committee, is_table_network
from pyro_pacbnn.workflow.settings import Settings, Training
from pyro_pacbnn.workflow.skewed_targets import target_units

_PILOT_SHARE = 0.75


@dataclass(frozen=True, eq=False)
class Trainer:
    """Calls `fit_prior` and `fit` as the settings say.

    Attributes:
        checkpoints: The folder in which training saves its state, and from which it resumes.
        tell: Receives each warning of training as it comes.
        cautions: Those warnings.
    """

    settings: Settings
    encoder: Encoder
    device: torch.device
    progress: bool = False
    checkpoints: Path | None = None
    tell: Callable[[str], None] = lambda sentence: None
    cautions: list[str] = field(default_factory=list)

    def on_the_first_part(self, net: nn.Module, train: TrainingPart) -> tuple[BNN, pd.DataFrame]:
        """A model whose prior has learned the first part, and the history of that training."""
        settings = self.settings
        keywords = self._keywords(settings.prior_training)
        keywords["likelihood"] = make_likelihood(settings, self.encoder)
        with self._advising("epochs" if settings.method == "holdout" else "prior_epochs"):
            prior = self._fitted(net, train, keywords)
        self._label(prior.history)
        return BNN(net, prior, init_scale=settings.init_scale, seed=settings.seed), prior.history

    def _fitted(self, net: nn.Module, train: TrainingPart, keywords: dict[str, Any]) -> FittedPrior:
        settings = self.settings
        checkpoint = self._checkpoint("prior")
        if is_committee(settings.net):
            units = target_units(self.encoder)[:2]
            return fit_committee(net, train, target_units=units, **keywords, **checkpoint)
        if settings.prior_weight_decays:
            keywords["weight_decay"] = min(
                settings.prior_weight_decays,
                key=lambda decay: _pilot_nll(net, train, keywords | {"weight_decay": decay}),
            )
        if settings.bayesian:
            keywords |= {"bayesian": True, "prior": self._random_layers(settings.bayesian)}
        return fit_prior(net, train, scale=settings.prior_scale, **keywords, **checkpoint)

    def update(self, bnn: BNN, examples: Examples, loss: Loss) -> pd.DataFrame:
        """Train the posterior on the counted rows, which the KL then pays for."""
        settings = self.settings
        keywords = self._keywords(settings.training) | self._checkpoint("posterior")
        if settings.objective == "certificate":
            keywords["loss"] = loss
        # After a split prior the update is short on purpose.
        with self._advising(None if settings.prior == "split" else "epochs"):
            history = fit(bnn, examples, objective=settings.objective, **keywords)
        self._label(history)
        return history

    def _label(self, history: pd.DataFrame) -> None:
        """An RMSE on the logarithmic scale must not pass for one in the target's unit."""
        if target_units(self.encoder)[2].knee:
            history.columns = history.columns.str.replace("rmse", "transformed_rmse")

    def _keywords(self, training: Training) -> dict[str, Any]:
        return {
            "augment": self._augmentation(training),
            "precision": self.settings.precision,
            "seed": self.settings.seed,
            **training.keywords(),
            "device": self.device,
            "progress": self.progress,
        }

    def _checkpoint(self, name: str) -> dict[str, Any]:
        if self.checkpoints is None:
            return {}
        return {"checkpoint": self.checkpoints / f"{name}.safetensors", "resume": True}

    def _random_layers(self, pattern: str) -> dict[str, Any]:
        """The prior of a posterior on the layers that match the pattern."""
        gains = {"*.gain_logits": None} if is_table_network(self.settings.net) else {}
        rest = {} if pattern == "*" else {"*": None}
        return {**gains, pattern: DEFAULT_PRIOR, **rest}

    def _augmentation(self, training: Training) -> Callable[[Tensor], Tensor] | None:
        if not training.augment:
            return None
        steps = [getattr(augment, name)(**keywords) for name, keywords in training.augment.items()]
        mean = self.settings.input_mean
        scale = self.settings.input_scale

        def augmented(x: Tensor) -> Tensor:
            # On raw pixels, so that what is shifted in from outside the image is black.
            x = x * scale + mean
            for step in steps:
                x = step(x)
            return (x - mean) / scale

        return augmented

    @contextmanager
    def _advising(self, length: str | None) -> Iterator[None]:
        """Training's warnings become cautions, which name the setting for its length."""

        def advise(message: str) -> None:
            if length:
                advice = f"{message}.".replace("more epochs", f"more epochs ({setting(length)})")
                self.cautions.append(Caution(advice[0].upper() + advice[1:]))
                self.tell(Caution(f"Warning: {advice}"))

        with diverting(TrainingWarning, advise, "default"):
            yield


def _pilot_nll(net: nn.Module, train: TrainingPart, keywords: dict[str, Any]) -> float:
    """Train on most of the first part, and score on the rest of it."""
    seed = keywords["seed"]
    split = Split.undivided(train.examples, subjects=train.subjects, seed=seed).drawn(_PILOT_SHARE)
    pilot = BNN(net, fit_prior(net, split.train, scale=1.0, **keywords))
    network = pilot.network()
    x, y = train.examples.take(split.held_rows)
    with torch.no_grad(), seeded(seed, "pilot"):
        outputs = torch.cat([network(pilot.place(batch)) for batch in x.split(512)])
        return -float(pilot.likelihood.log_prob(outputs, y).mean())
