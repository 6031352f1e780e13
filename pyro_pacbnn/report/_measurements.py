"""The page's figures on the test examples, each with its meaning in plain words."""

import math
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from pyro_pacbnn.certificates.certificate import Certificate
from pyro_pacbnn.certificates.claims.thresholds import ScoredRows
from pyro_pacbnn.certificates.losses.base import SHIPPED
from pyro_pacbnn.certificates.on_test_data import fixed_model_risk, scored
from pyro_pacbnn.certificates.pac_bayes.gibbs import Gibbs
from pyro_pacbnn.data.examples import Data, Examples, as_examples
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.dry_run import matched
from pyro_pacbnn.model.likelihoods import Gaussian
from pyro_pacbnn.model.likelihoods.classification import for_log_probs, is_labelled
from pyro_pacbnn.uncertainty.classification import default_threshold
from pyro_pacbnn.uncertainty.evaluation import MetricValues, score
from pyro_pacbnn.uncertainty.predicting import predict_labelled

LEVEL = 0.9
BINS = 15

_MEANINGS = {
    "error": ("Error", "share of wrong answers"),
    "rmse": ("RMSE", "typical size of a miss, in the target's units"),
    "nll": ("NLL", "negative log-likelihood, in nats; lower is better"),
    "brier": ("Brier score", "squared error of the probabilities; lower is better"),
    "ece": ("Calibration error", f"mean gap between confidence and accuracy (ECE, {BINS} bins)"),
    "coverage": ("Interval coverage", f"share of targets inside their {LEVEL:.0%} interval"),
    "interval_width": ("Interval width", "mean width of that interval"),
}
_RATES = ("error", "ece", "coverage")


@dataclass(frozen=True, eq=False)
class Measurements:
    """One prediction of the test examples.

    Attributes:
        risk: The certified quantity on them, if it is known.
        certified: The scores that the certified function gives them, if there is one.
    """

    bnn: BNN
    examples: Examples
    prediction: Any
    y: Tensor
    threshold: float | None
    scores: MetricValues
    risk: float | None
    risk_is_rate: bool
    decisions: pd.DataFrame | None
    certified: ScoredRows | None

    @classmethod
    def of(
        cls,
        bnn: BNN,
        test: Data,
        certificate: Certificate | None,
        threshold: float | None,
        *,
        draws: int,
        seed: int,
        is_declined: Tensor | None = None,
    ) -> "Measurements":
        examples = as_examples(matched(bnn, test))
        prediction, y = predict_labelled(bnn, examples, draws=draws, seed=seed)
        if bnn.output_likelihood.task != "classification":
            threshold = None
        elif threshold is None:
            threshold = default_threshold(prediction.probs.shape[-1])
        scores = score(bnn, prediction, y, bins=BINS, level=LEVEL, threshold=threshold)
        risk = rows = decisions = None
        if certificate is not None:
            if certificate.function is not None:
                rows = scored(certificate.function.predictor, examples, is_declined)
                decisions = _decisions(certificate, rows)
            risk = _certified_risk(bnn, certificate, rows, prediction, y, scores)
        is_rate = certificate is not None and certificate.is_rate
        return cls(bnn, examples, prediction, y, threshold, scores, risk, is_rate, decisions, rows)

    @property
    def risk_text(self) -> str:
        return _shown(self.risk, self.risk_is_rate)

    def rows(self) -> list[tuple[str, str, str, str]]:
        """Name, meaning, and the values for one drawn network and for the average."""
        return [
            (
                name,
                meaning,
                _shown(self.scores.get(("gibbs", metric)), metric in _RATES),
                _shown(self.scores["average", metric], metric in _RATES),
            )
            for metric, (name, meaning) in _MEANINGS.items()
            if ("average", metric) in self.scores
        ]

    def remarks(self) -> list[str]:
        remarks = [] if self.threshold is None else [self._abstention(self.threshold)]
        if self.decisions is not None:
            answered = self.decisions.query("answered")
            remarks = [f"The certified model answers {len(answered):,} of {len(self.decisions):,}."]
            if len(answered):
                remarks[0] += f" {_shown(answered['wrong'].mean(), True)} of the answers are wrong."
        if share := self.scores.get(("average", "unknown_label")):
            remarks.append(
                f"{share:.1%} of the examples are of a class that the model does not know. They "
                "count as errors, and are left out of the NLL."
            )
        return remarks

    def _abstention(self, threshold: float) -> str:
        declined = self.prediction.abstain(threshold)
        rule = (
            "Allowed to say “I don't know” when no class has a median probability of at least "
            f"{threshold:g}, the model"
        )
        if not declined.any():
            return f"{rule} still answers every time."
        accuracies = [
            f"{accuracy:.1%} of the {group}"
            for group in ("answered", "declined")
            if not math.isnan(accuracy := self.scores["average", f"accuracy_{group}"])
        ]
        return (
            f"{rule} declines {int(declined.sum()):,} of {declined.numel():,}. Its best guess is "
            f"right for {' and '.join(accuracies)}."
        )


def _decisions(certificate: Certificate, rows: ScoredRows) -> pd.DataFrame | None:
    """What the certified rule does with each example, where one can be right or wrong."""
    rule = certificate.rule
    if rule is None or certificate.several_targets or not (rule.offsets or rule.tolerance):
        return None
    decided = rows.under(rule, "answer")
    sure = rule.chance_right(rows.scores)
    columns = {"wrong": decided.wrong, "answered": decided.answered, "sure": sure}
    return pd.DataFrame({name: values.numpy() for name, values in columns.items()})


def _shown(value: float | None, is_rate: bool) -> str:
    if value is None or math.isnan(value):
        return ""
    if is_rate:
        return f"{value:.2%}" if value < 0.1 else f"{value:.1%}"
    return f"{value:,.0f}" if 100 <= abs(value) < 1e12 else f"{value:#.3g}".rstrip(".")


@torch.no_grad()
def _certified_risk(
    bnn: BNN,
    certificate: Certificate,
    rows: ScoredRows | None,
    prediction: Any,
    y: Tensor,
    scores: MetricValues,
) -> float | None:
    """The certificate's own loss of its own predictor, or None where they cannot be rebuilt."""
    predictor = (
        certificate.proof.variant.scored_as if isinstance(certificate.proof, Gibbs) else None
    )
    if certificate.loss == "zero-one" and predictor:
        return scores[predictor, "error"]
    if certificate.loss not in SHIPPED or not (predictor or rows is not None):
        return None
    try:
        if rows is not None:
            return fixed_model_risk(certificate, rows)
        loss = SHIPPED[certificate.loss](**certificate.loss_settings)
        likelihood: Any
        if bnn.output_likelihood.task == "classification":
            likelihood = for_log_probs(bnn.output_likelihood)
            averaged = predictor == "average"
            by_draw = prediction.probs.log()[None] if averaged else prediction.draw_log_probs
        else:
            likelihood = Gaussian()
            by_draw = prediction.mean[None] if predictor == "average" else prediction.draw_means
        targets = likelihood.targets(by_draw[0], y)
        values = torch.stack([loss(likelihood, out, targets) for out in by_draw])
        return values[:, is_labelled(likelihood, y)].mean().item()
    except CertificateError:  # A test target lies outside the declared range.
        return None
