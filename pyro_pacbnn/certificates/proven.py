"""What every kind of certificate has: a bound, its price, its sentence and its stored form."""

import hashlib
import html
import json
import math
from dataclasses import MISSING, asdict, dataclass, field, fields
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, Context, Decimal
from typing import Any, ClassVar, Self

from pyro_pacbnn.errors import CertificateError

FORMAT = 3
FORMAT_3 = {"since": 3}
_TOGETHER = "With the same confidence, all of these hold with it:"


@dataclass(frozen=True, kw_only=True)
class Proven:
    """A field with a default came with format 2, or with the one in its metadata."""

    bound: float
    trivial_risk: float = field(repr=False)
    assumptions: tuple[str, ...] = field(repr=False)
    delta: float
    format: int = field(default=1, repr=False)
    note: str = field(default="", repr=False)

    _has_checksum: ClassVar[bool] = True

    @property
    def vacuous(self) -> bool:
        """Whether the bound promises no more than a predictor that has learned nothing."""
        return self.bound >= self.trivial_risk

    @property
    def statement(self) -> str:
        """What is promised, and then what learning nothing achieves.

        The bound is rounded up, and the confidence down.
        """
        confidence = significant_digits(100 * (1 - Decimal(repr(self.delta))), 12, ROUND_FLOOR)
        vacuous = "; this bound is vacuous, as it promises no more than learning nothing would"
        promise = self._promise("at most", self.bound, ROUND_CEILING) + vacuous * self.vacuous
        sentence = f"With {confidence}% confidence, on {self._population()} from the same source, "
        sentence += f"{self._subject()} {promise}."
        if self.format == 1:
            return sentence
        trivial = self._promise("about", self.trivial_risk, ROUND_HALF_EVEN)
        sentence += f" Measured on the same examples, the best constant answer {trivial}."
        return f"{sentence} {self.note}".rstrip()

    def to_dict(self) -> dict[str, Any]:
        """The fields, ready for JSON. A `network` is left out."""
        values = {name: getattr(self, name) for name in self._stored(self.format)}
        stored = json.loads(json.dumps(values, default=asdict))
        return stored | ({"checksum": _checksum(stored)} if self._has_checksum else {})

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        """The inverse of `to_dict`, for any format. Only `verify` checks the numbers."""
        try:
            version = stored.get("format", 1)
            values = {name: stored[name] for name in cls._stored(version) if version <= FORMAT}
            if values and cls._has_checksum and stored["checksum"] != _checksum(values):
                raise ValueError("its checksum does not match, so it has been edited")
            for f in fields(cls):
                kinds: Any = {float: (int, float), int: int, str: str}.get(f.type, object)  # type: ignore[arg-type]
                value = values.get(f.name)
                if f.name in values and (not isinstance(value, kinds) or value != value):
                    raise ValueError(f"{f.name} is {value!r}")
            if values:
                certificate = cls(**{name: _tuples(value) for name, value in values.items()})
                str(certificate)  # It fails on a name or a setting that means nothing.
                return certificate
        except (AttributeError, KeyError, TypeError, ValueError, ArithmeticError) as error:
            raise CertificateError(
                f"the stored certificate is damaged: {type(error).__name__} {error}"
            ) from error
        raise CertificateError(f"the certificate has format {version}: upgrade pyro-pacbnn")

    @classmethod
    def _stored(cls, version: int) -> list[str]:
        since = {f: f.metadata.get("since", 1 if f.default is MISSING else 2) for f in fields(cls)}
        return [f.name for f, first in since.items() if f.compare and version >= first]

    def _population(self) -> str:
        return "new data"

    def _further(self) -> list[str]:
        """Sentences that hold together with the statement."""
        return []

    def _subject(self) -> str:
        raise NotImplementedError

    def _promise(self, hedge: str, risk: float, rounding: str) -> str:
        raise NotImplementedError

    def _rows(self) -> dict[str, str]:
        meaning = "learning nothing" if self.format == 1 else "best constant"
        return {"bound": rounded(self.bound, 4), meaning: f"{self.trivial_risk:.4g}"}

    def __str__(self) -> str:
        rows = [f"  {label:<17}{value}" for label, value in self._rows().items()]
        assumed = [f"  - {assumption}" for assumption in self.assumptions]
        further = [f"  - {sentence}" for sentence in self._further()]
        further = [_TOGETHER, *further] if further else []
        return "\n".join([f"Certificate. {self.statement}", *further, *rows, "Assumed:", *assumed])

    def _repr_html_(self) -> str:
        escape = html.escape
        rows = "".join(
            f"<tr><th>{k}</th><td>{escape(v)}</td></tr>" for k, v in self._rows().items()
        )
        assumed = "".join(f"<li>{escape(assumption)}</li>" for assumption in self.assumptions)
        further = "".join(f"<li>{escape(sentence)}</li>" for sentence in self._further())
        further = further and f"<p>{_TOGETHER}</p><ul>{further}</ul>"
        return (
            f"<p><strong>Certificate.</strong> {escape(self.statement)}</p>{further}"
            f"<table>{rows}</table>"
            f"<details><summary>Assumed</summary><ul>{assumed}</ul></details>"
        )


def _checksum(values: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def rounded(value: float, digits: int, direction: str = ROUND_CEILING, times: int = 1) -> str:
    return significant_digits(times * Decimal(repr(value)), digits, direction)


def significant_digits(value: Decimal, digits: int, direction: str) -> str:
    return f"{Context(digits, direction).create_decimal(value).normalize():f}"


def count_in_words(count: int) -> str:
    return f"{count:,}" if count < 10**6 else f"2^{math.log2(count):.4g}"
