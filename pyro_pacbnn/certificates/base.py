"""What every kind of certificate has: a bound, its price, and its sentence."""

import html
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, Decimal
from typing import Any, Self

from pyro_pacbnn.certificates.wording import rounded, significant_digits

_TOGETHER = "With the same confidence, all of these hold with it:"


@dataclass(frozen=True, kw_only=True)
class CertificateBase(ABC):
    """`Certificate` explains each field."""

    bound: float
    trivial_risk: float = field(repr=False)
    assumptions: tuple[str, ...] = field(repr=False)
    delta: float
    format: int = field(default=1, repr=False)
    note: str = field(default="", repr=False)

    @property
    def vacuous(self) -> bool:
        """Whether the bound promises no more than a predictor that has learned nothing."""
        return self.bound >= self.trivial_risk

    @property
    def statement(self) -> str:
        """What is promised, and then what learning nothing achieves.

        The bound is rounded up, and the confidence down.
        """
        confidence = significant_digits(
            100 * (1 - Decimal(repr(self._stated_delta()))), 12, ROUND_FLOOR
        )
        promise = self._promise("at most", self.bound, ROUND_CEILING)
        if self.vacuous:
            promise += "; this bound is vacuous, as it promises no more than learning nothing would"
        sentence = f"With {confidence}% confidence, on {self._population()} from the same source, "
        sentence = " ".join([f"{sentence}{self._subject()} {promise}.", *self._conditions()])
        if self.format == 1:  # Its trivial risk is that of guessing.
            return sentence
        trivial = self._promise("about", self.trivial_risk, ROUND_HALF_EVEN)
        sentence += f" Measured on the same examples, the best constant answer {trivial}."
        return f"{sentence} {self.note}".rstrip()

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """The fields, ready for JSON. The certified function is left out."""

    @classmethod
    @abstractmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        """The inverse of `to_dict`, for any format. Only `verify` checks the numbers."""

    def figures(self) -> dict[str, str]:
        """The numbers behind the bound, by the labels under which they are printed."""
        meaning = "learning nothing" if self.format == 1 else "best constant"
        return {"bound": rounded(self.bound, 4), meaning: f"{self.trivial_risk:.4g}"}

    def _stated_delta(self) -> float:
        return self.delta

    def _population(self) -> str:
        return "new data"

    @abstractmethod
    def _subject(self) -> str: ...

    @abstractmethod
    def _promise(self, hedge: str, risk: float, rounding: str) -> str: ...

    def _conditions(self) -> list[str]:
        """Sentences without which the promise would mislead."""
        return []

    def _further(self) -> list[str]:
        """Sentences that hold together with the statement."""
        return []

    def _cautions(self) -> tuple[str, ...]:
        return ()

    def __str__(self) -> str:
        lines = [f"Certificate. {self.statement}"]
        if further := self._further():
            lines += [_TOGETHER, *(f"  - {sentence}" for sentence in further)]
        lines += [f"Caution: {caution}" for caution in self._cautions()]
        lines += [f"  {label:<17}{value}" for label, value in self.figures().items()]
        lines += ["Assumed:", *(f"  - {assumption}" for assumption in self.assumptions)]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        escape = html.escape
        parts = [f"<p><strong>Certificate.</strong> {escape(self.statement)}</p>"]
        if further := self._further():
            parts.append(f"<p>{_TOGETHER}</p>{_bullets(further)}")
        parts += [f"<p><strong>Caution:</strong> {escape(text)}</p>" for text in self._cautions()]
        rows = (f"<tr><th>{k}</th><td>{escape(v)}</td></tr>" for k, v in self.figures().items())
        parts.append(f"<table>{''.join(rows)}</table>")
        parts.append(f"<details><summary>Assumed</summary>{_bullets(self.assumptions)}</details>")
        return "".join(parts)


def _bullets(sentences: list[str] | tuple[str, ...]) -> str:
    return "<ul>" + "".join(f"<li>{html.escape(text)}</li>" for text in sentences) + "</ul>"
