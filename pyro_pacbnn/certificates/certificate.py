"""The result of `certify`."""

from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from pyro_pacbnn.certificates.claims.results import ProvenClaim
from pyro_pacbnn.certificates.evidence import Evidence, Terms
from pyro_pacbnn.certificates.losses.choosing import named
from pyro_pacbnn.certificates.predictors import PREDICTORS
from pyro_pacbnn.certificates.proven import FORMAT_3, Proven, count_in_words, rounded
from pyro_pacbnn.data.frames import in_order
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.predictors.ensemble import Ensemble, Reading
from pyro_pacbnn.predictors.rule import Rule, read_all


@dataclass(frozen=True, kw_only=True)
class Certificate(Evidence, Terms, Proven):
    """A proven bound on the risk: the expected loss on a new example.

    It holds with probability at least 1 - `delta` over the sample and the weight draws, given its
    `assumptions`.

    Attributes:
        bound: The bound, in the loss's own units.
        loss: The loss's name.
        predictor: Whose risk is bounded.
        empirical_risk: The mean loss measured on the n examples. For `"vote"` it is the Gibbs
            error, for `"tandem-vote"` the rate at which two draws both err, and for the 0-1 loss
            of `"average"` the mean of 1 - p(y).
        kl: KL(q || p) or an upper bound on it. For `"draw"` and `"ensemble"`, log q - log p at
            the draws.
        n: The number of examples that the bound counts.
        draws: The number of independent draws in the Monte Carlo step. For one fixed model, the
            number of candidates.
        delta: The total probability of failure.
        delta_mc: The part of `delta` that the Monte Carlo step spends.
        choices: The size of the grid of priors and settings that is paid for.
        inequality: The PAC-Bayes inequality, or `"binomial"` for the exact tail.
        mc_method: `"per-example"`, `"shared-betting"`, `"shared-kl"`, or `"none"`.
        loss_range: The least and greatest loss.
        seed: The seed of the draws.
        holdout_bound: With a fitted prior, the plain hold-out bound on the prior's own network.
            It is a separate claim with a `delta` of its own.
        assumptions: What the library cannot check.
        empirical_risk_bound: `empirical_risk` with the Monte Carlo slack added.
        trivial_risk: The risk of the best constant answer, measured on the n examples. In format
            1 it is that of guessing, or of answering the middle of a range.
        passes: The number of passes over the examples.
        batch_size: The number of examples that share a draw.
        batch_risks: For shared draws, each distinct mean loss of a batch, scaled to [0, 1], with
            its count.
        loss_settings: The loss's constants.
        model_digest: A hash of the certified model.
        data_digest: A hash of the n examples.
        platform: Where the draws can be repeated exactly.
        several_targets: Whether an example has more than one label or target.
        note: A further sentence that the statement needs, such as one about units.
        format: The version of these fields and of their meaning.
        network: For `"draw"` and `"ensemble"`, the certified network, as a plain module. Where a
            target has moved a threshold, the certified prediction is that of `decide`.
        claims: The further bounds of an ensemble, each a `claims.ProvenClaim`.
        rule: The thresholds that `decide` applies.
        members: The number of networks in the ensemble.
        is_hold_out: Whether the ensemble has seen none of the n examples, and so pays nothing.
        grid: The number of rules that `bound` pays for a choice among.
        by_subject: Whether the n examples are one random row of each subject.
        held_out: Whether the caller vouched that the network had not seen the data.
        set_aside: The number of rows that shaped the rule, for want of a prior's part.
        classes: The names of the classes, if they were given.
        columns: The names of the inputs, if they came as a DataFrame. `decide` matches by them.
        asked: The claims as they were passed. None stands for one that cannot be stored.
    """

    seed: int
    holdout_bound: float | None
    empirical_risk_bound: float = field(repr=False)
    loss_settings: dict[str, float] = field(repr=False, hash=False)
    model_digest: str = field(repr=False)
    data_digest: str = field(repr=False)
    platform: str = field(repr=False)
    several_targets: bool = field(default=False, repr=False)
    columns: tuple[str, ...] = field(default=(), repr=False, metadata=FORMAT_3)
    asked: tuple[Any, ...] = field(default=(), repr=False, hash=False, metadata=FORMAT_3)

    def __post_init__(self) -> None:
        rule: Any = self.rule
        claims = (ProvenClaim(**c) if isinstance(c, dict) else c for c in self.claims or ())
        if isinstance(rule, dict):
            rule = replace(Rule(**rule), offsets=(*rule["offsets"],))
        vars(self).update(claims=(*claims,), rule=rule)

    def decide(self, x: Any) -> pd.DataFrame:
        """Apply exactly the certified rule of an ensemble to some inputs.

        Returns:
            A row an example. `prediction` is always filled, and `answered` is false where the
            model does not know. With a coverage claim there is a `set`, or `low` and `high`.
            `confidence` is the predicted class's probability, and `novelty` the distance from the
            training inputs, which is above 1 for 1% of those. It is NaN, and declines nothing,
            where the data had no rows outside the bound's.
        """
        reading = self._read(x)
        assert self.rule is not None
        table = self.rule.table(reading, self.classes)
        return table.set_axis(x.index) if isinstance(x, pd.DataFrame) else table

    def _read(self, x: Any) -> Reading:
        if self.rule is None:
            raise CertificateError('only the certificate of predictor="ensemble" has a rule')
        if not isinstance(self.network, Ensemble):
            raise CertificateError(
                "to_dict leaves the network out. Call certify again with the same arguments, "
                "which gives the same one, or keep the whole certificate with torch.save"
            )
        if isinstance(x, pd.DataFrame):
            x = in_order(x, self.columns)
        return read_all(self.network, x)

    def _population(self) -> str:
        return "a random row of a new subject" if self.by_subject else super()._population()

    def _further(self) -> list[str]:
        return [claim.statement for claim in self.claims]

    @property
    def is_rate(self) -> bool:
        return named(self.loss, self.loss_settings).is_rate

    def _subject(self) -> str:
        subject = PREDICTORS[self.predictor].subject
        if self.rule is None or not any(self.rule.offsets):
            return subject
        if self.loss == "zero-one":
            return f"{subject}, with the thresholds that it decides by,"
        return f"{subject}, before its thresholds are moved for the claims below,"

    def _promise(self, hedge: str, risk: float, rounding: str) -> str:
        loss = named(self.loss, self.loss_settings)
        amount = rounded(risk, 3, rounding, 100 if loss.is_rate else 1) + "%" * loss.is_rate
        return loss.promise(f"{hedge} {amount}", self.several_targets)

    def _rows(self) -> dict[str, str]:
        rows = super()._rows() | {
            "empirical risk": f"{self.empirical_risk:.4g}",
            PREDICTORS[self.predictor].kl_label: f"{self.kl:,.1f} nats",
            "subjects" if self.by_subject else "examples": f"{self.n:,}",
            "draws": f"{self.draws:,} ({self.mc_method})",
            "inequality": self.inequality,
            "delta": f"{self.delta:g}",
            "choices": count_in_words(self.choices),
        }
        if self.members:
            rows["draws"] = f"{self.members:,} averaged, in each of {self.draws:,} candidates"
            rows["draws"] = rows["draws"] if self.draws > 1 else f"{self.members:,} averaged"
        if self.set_aside:
            rows["set aside"] = f"{self.set_aside:,} more, to shape the rule"
        if self.is_hold_out:
            rows["log q - log p"] = "0 (the model has not seen these examples)"
        if self.holdout_bound is not None:
            holdout = rounded(self.holdout_bound, 4)
            rows["hold-out bound"] = f"{holdout} (a separate claim, on the prior's network)"
        return rows
