"""The result of evaluating one of the paper's bounds on a sample."""

import math
import textwrap
from dataclasses import dataclass, fields
from html import escape
from typing import Any

import numpy as np
import pandas as pd

from pyro_pacbnn.errors import StorageError


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Estimate:
    """A bound's formula with sample values in place of unknown quantities. It proves nothing.

    It estimates a bound on the *gap*, the Gibbs NLL on new data minus that on the training data.

    Attributes:
        gap: the least value on the curve, in nats; `gradient_term + kl_term`.
        lam: the lambda that gives it.
        gradient_term: the log-partition term over lambda.
        kl_term: the KL and the price of confidence, over lambda.
        curve: one row per lambda, with columns `lam`, `gap`, `gradient_term` and `kl_term`.
        source: `"Theorem 2"` or `"Corollary 1"`.
        form: which version of it, such as `"paper"` or `"corrected"`.
        kl: KL(posterior || prior) in nats, with any price of a learned prior.
        m: the number of training examples.
        delta: the failure probability in the formula.
        diverges: whether the structure of the model leaves the estimated term without a finite
            value. `gap` then describes typical prior draws only.
        draws: the number of weight draws; 0 for a closed form.
        gradient_norm: the mean squared norm of the loss's gradient in the input, over the prior
            for the paper's form and over the posterior for the corrected one.
        pareto_k: the tail index of exp(T(w)) over the prior draws, at `lam`. Above 0.7 their mean
            is unreliable. A low value does not show that it is reliable.
        ess: the effective number of those draws.
        caveats: why this is no guarantee, in sentences.

    The last diagnostics are None where they do not apply or cannot be computed.
    """

    gap: float
    lam: float
    gradient_term: float
    kl_term: float
    curve: pd.DataFrame
    source: str
    form: str
    kl: float
    m: int
    delta: float
    diverges: bool = False
    draws: int = 0
    gradient_norm: float | None = None
    pareto_k: float | None = None
    ess: float | None = None
    caveats: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values, marked with `"kind": "estimate"`."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        curve = self.curve.to_dict("list")
        return {"kind": "estimate", **values, "curve": curve, "caveats": list(self.caveats)}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Estimate":
        """The inverse of `to_dict`."""
        try:
            known = {field.name: values[field.name] for field in fields(cls)}
            known.update(curve=pd.DataFrame(known["curve"]), caveats=tuple(known["caveats"]))
        except (KeyError, TypeError, ValueError) as error:
            raise StorageError(
                f"This is not a stored estimate ({error!r}). Compute the estimate again."
            ) from error
        return cls(**known)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Estimate) and self.to_dict() == other.to_dict()

    def __repr__(self) -> str:
        return (
            f"Estimate(gap={self.gap:.4g}, lam={self.lam:.4g}, source={self.source!r}, "
            f"form={self.form!r}, diverges={self.diverges})"
        )

    def __str__(self) -> str:
        rows = [f"  {name:<22}{value}" for name, value in self._rows()]
        caveats = [
            textwrap.fill(caveat, 96, initial_indent="  - ", subsequent_indent="    ")
            for caveat in self.caveats
        ]
        return "\n".join([self._headline(), *rows, *caveats])

    def _repr_html_(self) -> str:
        rows = "".join(f"<tr><th>{name}</th><td>{value}</td></tr>" for name, value in self._rows())
        caveats = "".join(f"<li>{escape(caveat)}</li>" for caveat in self.caveats)
        return f"<p><b>{escape(self._headline())}</b></p><table>{rows}</table><ul>{caveats}</ul>"

    def _headline(self) -> str:
        return f"Estimate, not a guarantee: {self.source}, {self.form} form"

    def _rows(self) -> list[tuple[str, str]]:
        warning = " (typical draws only: the formula diverges)" if self.diverges else ""
        numbers = {
            "gradient term": self.gradient_term,
            "KL term": self.kl_term,
            "lambda": self.lam,
            "KL": self.kl,
            "squared gradient norm": self.gradient_norm,
            "Pareto k": self.pareto_k,
        }
        rows = [("NLL gap", f"{self.gap:.4g}{warning}")]
        rows += [(name, _short(value)) for name, value in numbers.items() if value is not None]
        if self.ess is not None:
            rows.append(("effective draws", f"{self.ess:.1f} of {self.draws}"))
        return [*rows, ("examples, delta", f"{self.m:,}, {self.delta:g}")]


def best_on_curve(lams: np.ndarray, log_partition: np.ndarray, cost: float) -> dict[str, Any]:
    """Theorem 1 at each lambda, as the first five fields of an `Estimate`.

    `cost` is the KL plus the price of confidence.
    """
    terms = {"gradient_term": log_partition / lams, "kl_term": cost / lams}
    curve = pd.DataFrame({"lam": lams, "gap": sum(terms.values()), **terms})
    best = curve.loc[curve["gap"].idxmin()]
    return {"curve": curve, **{name: float(value) for name, value in best.items()}}


def _short(value: float) -> str:
    return f"{value:,.0f}" if 3 <= math.log10(abs(value) or 1) < 9 else f"{value:.4g}"
