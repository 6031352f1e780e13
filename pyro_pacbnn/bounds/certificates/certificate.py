"""A certificate: its parts, the bound that follows from them, and what it says in words."""

import hashlib
import html
import json
import math
from dataclasses import dataclass, field, fields
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from typing import TYPE_CHECKING, Any

from pyro_pacbnn.errors import CertificateError

if TYPE_CHECKING:
    from torch import nn

_PREDICTORS = {
    "gibbs": "the network with fresh weights drawn for each prediction",
    "draw": "this one drawn network",
    "vote": "the majority vote over all weight draws",
    "tandem-vote": "the majority vote over all weight draws",
    "average": "the average prediction over all weight draws",
}


@dataclass(frozen=True, kw_only=True)
class Certificate:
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
        trivial_risk: The risk that needs no learning, such as that of guessing.
        passes: The number of passes over the examples.
        batch_size: The number of examples that share a draw.
        batch_risks: For shared draws, each distinct mean loss of a batch, scaled to [0, 1], with
            its count.
        loss_settings: The loss's constants.
        model_digest: A hash of the certified model.
        data_digest: A hash of the n examples.
        platform: Where the draws can be repeated exactly.
        network: For `"draw"`, the certified network, as a plain module.
    """

    bound: float
    loss: str
    predictor: str
    empirical_risk: float
    kl: float
    n: int
    draws: int
    delta: float
    delta_mc: float
    choices: int
    inequality: str
    mc_method: str
    loss_range: tuple[float, float]
    seed: int
    holdout_bound: float | None
    assumptions: tuple[str, ...] = field(repr=False)
    empirical_risk_bound: float = field(repr=False)
    trivial_risk: float = field(repr=False)
    passes: int = field(repr=False)
    batch_size: int = field(repr=False)
    batch_risks: tuple[tuple[float, int], ...] = field(repr=False)
    loss_settings: dict[str, float] = field(repr=False, hash=False)
    model_digest: str = field(repr=False)
    data_digest: str = field(repr=False)
    platform: str = field(repr=False)
    network: "nn.Module | None" = field(default=None, repr=False, compare=False)

    @property
    def vacuous(self) -> bool:
        """Whether the bound promises no more than a predictor that has learned nothing."""
        return self.bound >= self.trivial_risk

    @property
    def statement(self) -> str:
        """What is promised, in one sentence. The bound is rounded up, the confidence down."""
        confidence = significant_digits(100 * (1 - Decimal(repr(self.delta))), 12, ROUND_FLOOR)
        sentence = (
            f"With {confidence}% confidence, on new data from the same source, "
            f"{_PREDICTORS[self.predictor]} {self._promise()}"
        )
        vacuous = "; this bound is vacuous, as it promises no more than learning nothing would"
        return sentence + (vacuous if self.vacuous else "") + "."

    def _promise(self) -> str:
        settings = self.loss_settings
        value, percent = (
            significant_digits(Decimal(repr(self.bound)) * factor, 3, ROUND_CEILING)
            for factor in (1, 100)
        )
        match self.loss:
            case "zero-one":
                return f"is wrong at most {percent}% of the time"
            case "tolerance":
                miss = f"misses by more than {settings['tolerance']:g}"
                return f"{miss} at most {percent}% of the time"
            case "nll":
                quantity = f"NLL, with probabilities smoothed by {settings['smoothing']:g},"
            case "clipped-squared-error":
                limits = f"[{settings['low']:g}, {settings['high']:g}]"
                quantity = f"squared error, with predictions clipped to {limits},"
            case "capped-squared-error":
                quantity = f"squared error, with each one capped at {settings['cap']:g},"
            case _:
                quantity = f"loss ({self.loss})"
        return f"has a mean {quantity} of at most {value}"

    def to_dict(self) -> dict[str, Any]:
        """Every field but `network`, and a checksum of them, ready for JSON."""
        stored = {f.name: getattr(self, f.name) for f in fields(self) if f.name != "network"}
        stored |= {
            "loss_range": list(self.loss_range),
            "assumptions": list(self.assumptions),
            "batch_risks": [list(pair) for pair in self.batch_risks],
            "loss_settings": dict(self.loss_settings),
        }
        return stored | {"checksum": _checksum(stored)}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Certificate":
        """The inverse of `to_dict`. It notices an edit, but only `verify` checks the numbers."""
        try:
            values = {f.name: stored[f.name] for f in fields(cls) if f.name != "network"}
            if stored["checksum"] != _checksum(values):
                raise ValueError("its checksum does not match, so it has been edited")
            low, high = values["loss_range"]
            values["loss_range"] = (float(low), float(high))
            values["assumptions"] = tuple(values["assumptions"])
            values["batch_risks"] = tuple((risk, count) for risk, count in values["batch_risks"])
            for f in fields(cls):
                kinds = {float: (int, float), int: (int,), str: (str,)}.get(f.type)  # type: ignore[arg-type]
                if kinds and (
                    not isinstance(values[f.name], kinds) or values[f.name] != values[f.name]
                ):
                    raise ValueError(f"{f.name} is {values[f.name]!r}")
            if values["predictor"] not in _PREDICTORS:
                raise ValueError(f"predictor is {values['predictor']!r}")
        except (KeyError, TypeError, ValueError) as error:
            raise CertificateError(
                f"the stored certificate is damaged: {type(error).__name__} {error}"
            ) from error
        return cls(**values)

    def _rows(self) -> dict[str, str]:
        rows = {
            "bound": significant_digits(Decimal(repr(self.bound)), 4, ROUND_CEILING),
            "empirical risk": f"{self.empirical_risk:.4g}",
            "log q - log p" if self.predictor == "draw" else "KL": f"{self.kl:,.1f} nats",
            "examples": f"{self.n:,}",
            "draws": f"{self.draws:,} ({self.mc_method})",
            "inequality": self.inequality,
            "delta": f"{self.delta:g}",
            "choices": count_in_words(self.choices),
        }
        if self.holdout_bound is not None:
            holdout = significant_digits(Decimal(repr(self.holdout_bound)), 4, ROUND_CEILING)
            rows["hold-out bound"] = f"{holdout} (a separate claim, on the prior's network)"
        return rows

    def __str__(self) -> str:
        rows = [f"  {label:<16}{value}" for label, value in self._rows().items()]
        assumed = [f"  - {assumption}" for assumption in self.assumptions]
        return "\n".join([f"Certificate. {self.statement}", *rows, "Assumed:", *assumed])

    def _repr_html_(self) -> str:
        escape = html.escape
        rows = "".join(
            f"<tr><th>{k}</th><td>{escape(v)}</td></tr>" for k, v in self._rows().items()
        )
        assumed = "".join(f"<li>{escape(assumption)}</li>" for assumption in self.assumptions)
        return (
            f"<p><strong>Certificate.</strong> {escape(self.statement)}</p><table>{rows}</table>"
            f"<details><summary>Assumed</summary><ul>{assumed}</ul></details>"
        )


def _checksum(values: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def significant_digits(value: Decimal, digits: int, direction: str) -> str:
    return f"{Context(digits, direction).create_decimal(value).normalize():f}"


def count_in_words(count: int) -> str:
    return f"{count:,}" if count < 10**6 else f"2^{math.log2(count):.4g}"
