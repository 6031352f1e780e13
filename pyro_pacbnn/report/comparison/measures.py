"""The figures of one model in a comparison. One that fails leaves a note, and the rest go on."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from scipy.special import logsumexp

from pyro_pacbnn._random import generator
from pyro_pacbnn._warn import diverting
from pyro_pacbnn.certificates.certificate import Certificate
from pyro_pacbnn.certificates.certify import certify
from pyro_pacbnn.certificates.losses import Loss
from pyro_pacbnn.certificates.request import default_tolerance
from pyro_pacbnn.data.examples import Data, as_examples
from pyro_pacbnn.data.seen import Seen
from pyro_pacbnn.errors import CertificateError, DataError, TrainingWarning
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.dry_run import matched
from pyro_pacbnn.model.priors.patterns import some_names
from pyro_pacbnn.paper.estimates.gradient import gradient_bound
from pyro_pacbnn.report.diagnostics.importance import WeighedDraws
from pyro_pacbnn.sampling.kl import KL, deterministic_kl, kl
from pyro_pacbnn.uncertainty.evaluation import evaluate

# Each of an estimate's draws costs a backward pass, so it reads only some of the rows.
_ESTIMATE_ROWS = 1000
_ESTIMATE_DRAWS = 20


@dataclass
class Row:
    """What is known of one model so far.

    Attributes:
        failure: The last exception that kept a figure, or the model itself, from the row.
    """

    figures: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    model: BNN | None = None
    certificate: Certificate | None = None
    failure: Exception | None = None

    @contextmanager
    def trying(self, what: str) -> Iterator[None]:
        """A failure, and advice on training, become notes."""

        def advise(message: str) -> None:
            self.notes.append(f"Training: {message}.")

        with diverting(TrainingWarning, advise, "always"):
            try:
                yield
            except Exception as error:  # A user's prior may raise anything.
                self.failure = error
                is_ours = type(error).__module__.startswith("pyro_pacbnn")
                cause = str(error) if is_ours else f"{type(error).__name__}: {error}"
                self.notes.append(f"No {what}: {cause.rstrip('.')}.")


@dataclass(frozen=True, kw_only=True)
class Measures:
    """The same measurements for every model. `certifying` has further arguments of `certify`."""

    data: Data
    test: Data | None
    loss: str | Loss | None
    certifying: dict[str, Any]
    draws: int
    seed: int

    def fill(self, row: Row, bnn: BNN) -> None:
        # Two figures read it, and each gets its own note if it fails.
        measured_kl = cache(partial(kl, bnn, draws=self.draws, seed=self.seed))
        with row.trying("ELBO or LOO"):
            row.figures |= self._evidence(bnn, measured_kl)
        with row.trying("test figures"):
            row.figures |= self._on_the_test_rows(bnn)
        with row.trying("KL"):
            divergence = measured_kl()
            row.figures |= {"kl": divergence.value, "prior_price": divergence.prior_price}
        with row.trying("estimates"):
            row.figures |= self._estimates(bnn)
        with row.trying("certificate"):
            row.certificate = self._certificate(bnn)
            row.figures["certificate"] = row.certificate.bound
            row.figures["predictor"] = row.certificate.predictor

    def _evidence(self, bnn: BNN, measured_kl: Callable[[], KL]) -> dict[str, Any]:
        if bnn.provenance.split is not None or _has_seen(bnn.provenance.seen, bnn, self.data):
            raise CertificateError(
                "its prior was fitted on some of these rows, which would flatter both"
            )
        if points := measured_kl().point_estimates:
            raise CertificateError(
                f"{some_names(points)} were fitted without a prior, which would flatter both"
            )
        draws = WeighedDraws.of(bnn, self.data, self.draws, self.seed)
        loo = draws.leave_one_out()
        figures = {"loo": loo.elpd, "loo_se": loo.se, "loo_verdict": loo.verdict}
        log_weights = draws.log_weights
        if log_weights is None:
            return figures
        return figures | {
            "elbo": log_weights.mean(),
            "elbo_se": log_weights.std(ddof=1) / math.sqrt(self.draws),
            "evidence_bound": logsumexp(log_weights) - math.log(self.draws),
        }

    def _on_the_test_rows(self, bnn: BNN) -> dict[str, float]:
        if self.test is None:
            return {}
        if _has_seen(bnn.provenance.all_seen(bnn.net), bnn, self.test):
            raise DataError("it was trained on some of the test examples")
        table = evaluate(bnn, self.test, draws=self.draws, seed=self.seed)
        chosen = table.query("predictor == 'average' and metric in ('nll', 'error', 'rmse')")
        return dict(zip("test_" + chosen["metric"], chosen["value"], strict=True))

    def _estimates(self, bnn: BNN) -> dict[str, Any]:
        train = as_examples(matched(bnn, self.data))
        examples = train if self.test is None else as_examples(matched(bnn, self.test))
        rows = torch.randperm(len(examples), generator=generator(self.seed, "estimate rows"))
        split = bnn.provenance.split
        options: dict[str, Any] = {
            "data": examples.subset(rows[:_ESTIMATE_ROWS]),
            "draws": _ESTIMATE_DRAWS,
            "train_size": split.n if split else len(train),
            "seed": self.seed,
        }
        printed = gradient_bound(bnn, **options)
        return {
            "estimate": printed.gap,
            "estimate_diverges": printed.diverges,
            "corrected_estimate": gradient_bound(bnn, form="corrected", **options).gap,
        }

    def _certificate(self, bnn: BNN) -> Certificate:
        loss = self.loss
        if loss is None and bnn.output_likelihood.task == "regression":
            if self.test is None:
                raise CertificateError(
                    "a regression needs a loss, such as loss=losses.Tolerance(t), or test rows "
                    "whose spread can set that tolerance"
                )
            loss = default_tolerance(as_examples(matched(bnn, self.test)))
        # This follows from the form of the prior and the guide, so it is no choice to pay for.
        has_known_kl = deterministic_kl(bnn, without=bnn.nuisance_latents) is not None
        predictor = "gibbs" if has_known_kl else "draw"
        return certify(
            bnn, self.data, loss=loss, predictor=predictor, seed=self.seed, **self.certifying
        )


def _has_seen(samples: tuple[Seen, ...], bnn: BNN, data: Data) -> bool:
    if not samples:
        return False
    hashes = Seen.of(as_examples(matched(bnn, data)))
    return any(sample.shared_with(hashes) for sample in samples)
