"""What every kind of certificate has: a bound, its price, and its sentence."""

import html
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, Decimal
from typing import Any, Self

from pyro_pacbnn.certificates.wording import rounded, significant_digits
from pyro_pacbnn.wording import quantity

_TOGETHER = "Together with those:"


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
        promise = self._promise("at most", self.bound, ROUND_CEILING)
        if self.vacuous and not self._claims():
            promise += "; this bound is vacuous, as it promises no more than learning nothing would"
        sentence = " ".join(
            [f"{self._opening()} {self._subject()} {promise}.", *self._conditions()]
        )
        if self.format == 1:  # Its trivial risk is that of guessing.
            return sentence
        trivial = self._promise("about", self.trivial_risk, ROUND_HALF_EVEN)
        sentence += f" Measured on the same examples, the best constant answer {trivial}."
        if self.vacuous and self._claims():
            sentence += " So this bound by itself shows no skill."
        return " ".join([sentence, *self._remarks(), self.note]).rstrip()

    @property
    def heading_of_claims(self) -> str:
        """What stands before the claims' own sentences."""
        return f"{self._opening()} all of these hold together for this one fixed model:"

    @property
    def sentences(self) -> tuple[str, ...]:
        """All that is promised: any claims first, since those were asked for, and then the loss."""
        claims = self._claims()
        if not claims:
            return (self.statement,)
        items = (f"  - {sentence}" for sentence in claims)
        return (self.heading_of_claims, *items, f"{_TOGETHER} {self.statement}")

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
        return {"bound": rounded(self.bound, 4), meaning: quantity(self.trivial_risk, 4)}

    def _opening(self) -> str:
        percent = 100 * (1 - Decimal(repr(self._stated_delta())))
        confidence = significant_digits(percent, 12, ROUND_FLOOR)
        return f"With {confidence}% confidence, on {self._population()} from the same source,"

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

    def _remarks(self) -> list[str]:
        """Measurements without which it would."""
        return []

    def _claims(self) -> list[str]:
        """Sentences that hold together with the statement."""
        return []

    def _cautions(self) -> tuple[str, ...]:
        return ()

    def __str__(self) -> str:
        first, *lines = self.sentences
        lines.insert(0, f"Certificate. {first}")
        lines += [f"Caution: {caution}" for caution in self._cautions()]
        lines += [f"  {label:<17}{value}" for label, value in self.figures().items()]
        lines += ["Assumed:", *(f"  - {assumption}" for assumption in self.assumptions)]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        escape = html.escape
        parts = [f"<p><strong>Certificate.</strong> {escape(self.sentences[0])}</p>"]
        if claims := self._claims():
            parts.append(f"{_bullets(claims)}<p>{escape(self.sentences[-1])}</p>")
        parts += [f"<p><strong>Caution:</strong> {escape(text)}</p>" for text in self._cautions()]
        rows = (f"<tr><th>{k}</th><td>{escape(v)}</td></tr>" for k, v in self.figures().items())
        parts.append(f"<table>{''.join(rows)}</table>")
        parts.append(f"<details><summary>Assumed</summary>{_bullets(self.assumptions)}</details>")
        return "".join(parts)


def _bullets(sentences: list[str] | tuple[str, ...]) -> str:
    return "<ul>" + "".join(f"<li>{html.escape(text)}</li>" for text in sentences) + "</ul>"
