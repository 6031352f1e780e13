"""The result of `certify`."""

from dataclasses import dataclass, field

from pyro_pacbnn.bounds.certificates.evidence import Evidence, Terms
from pyro_pacbnn.bounds.certificates.predictors import PREDICTORS
from pyro_pacbnn.bounds.certificates.proven import Proven, count_in_words, rounded
from pyro_pacbnn.bounds.losses.choosing import named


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
        kl: KL(q || p) or an upper bound on it. For `"draw"`, log q - log p at the draw.
        n: The number of examples that the bound counts.
        draws: The number of independent draws in the Monte Carlo step. For `"draw"`, the number
            of candidates.
        delta: The total probability of failure.
        delta_mc: The part of `delta` that the Monte Carlo step spends.
        choices: The size of the grid of priors and settings that is paid for.
        inequality: The PAC-Bayes inequality.
        mc_method: `"per-example"`, `"shared-betting"`, `"shared-kl"`, or `"none"` for `"draw"`.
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
        network: For `"draw"`, the certified network, as a plain module.
    """

    seed: int
    holdout_bound: float | None
    empirical_risk_bound: float = field(repr=False)
    loss_settings: dict[str, float] = field(repr=False, hash=False)
    model_digest: str = field(repr=False)
    data_digest: str = field(repr=False)
    platform: str = field(repr=False)
    several_targets: bool = field(default=False, repr=False)

    @property
    def is_rate(self) -> bool:
        return named(self.loss, self.loss_settings).is_rate

    def _subject(self) -> str:
        return PREDICTORS[self.predictor].subject

    def _promise(self, hedge: str, risk: float, rounding: str) -> str:
        loss = named(self.loss, self.loss_settings)
        amount = rounded(risk, 3, rounding, 100 if loss.is_rate else 1) + "%" * loss.is_rate
        return loss.promise(f"{hedge} {amount}", self.several_targets)

    def _rows(self) -> dict[str, str]:
        rows = super()._rows() | {
            "empirical risk": f"{self.empirical_risk:.4g}",
            PREDICTORS[self.predictor].kl_label: f"{self.kl:,.1f} nats",
            "examples": f"{self.n:,}",
            "draws": f"{self.draws:,} ({self.mc_method})",
            "inequality": self.inequality,
            "delta": f"{self.delta:g}",
            "choices": count_in_words(self.choices),
        }
        if self.holdout_bound is not None:
            holdout = rounded(self.holdout_bound, 4)
            rows["hold-out bound"] = f"{holdout} (a separate claim, on the prior's network)"
        return rows
