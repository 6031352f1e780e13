"""The claims that are given by a label and levels, which a certificate can store."""

from dataclasses import dataclass, fields
from typing import Any

from pyro_pacbnn._checks import require_probability
from pyro_pacbnn.certificates.claims.rates import ClaimSpec
from pyro_pacbnn.errors import CertificateError

_OF_GROUPS = ("by", "name")


@dataclass(frozen=True)
class PlainClaim(ClaimSpec):
    """Each of its fields is a probability, but for `label` and those of a grouping."""

    def __post_init__(self) -> None:
        for name, value in self._settings().items():
            if name != "label" and value is not None:
                try:
                    require_probability(f"{type(self).__name__}'s {name}", value)
                except ValueError as error:
                    raise CertificateError(*error.args) from None
            if hasattr(value, "item"):  # JSON cannot hold NumPy's numbers.
                object.__setattr__(self, name, value.item())

    def stored(self) -> dict[str, Any] | None:
        is_shipped = type(self).__module__.startswith(f"{__package__}.")
        if not is_shipped or self.grouping is not None:
            return None
        return {"type": type(self).__name__, **self._settings()}

    def _settings(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(self) if f.name not in _OF_GROUPS}
