"""The user's own claims, of which nothing is taken on trust."""

from collections.abc import Callable
from dataclasses import fields
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pyro_pacbnn.certificates.claims.rates import (
    DECLINED_TOO,
    Asked,
    Outcomes,
    Rate,
    Scope,
    everyone,
)
from pyro_pacbnn.errors import CertificateError


class Claim(Asked):
    """Subclass it for an upper bound on how often `failed` holds, among the examples of `among`.

    Each returns a boolean for each row, from that row alone and from nothing that was fitted to
    the bound's examples.

    Attributes:
        name: The claim's name. By default, its class's.
        sentence: What is promised, with `{}` for the amount.
    """

    name: str | None = None
    sentence: str | None = None

    def among(self, rows: Outcomes) -> Tensor:
        """The examples that the claim is about: by default all."""
        return everyone(rows)

    def failed(self, rows: Outcomes) -> Tensor:
        """Those that count against the model: by default the wrong ones."""
        return rows.wrong

    def rates(self, scope: Scope) -> list[Rate]:
        name = self.name or type(self).__name__
        sentence = self.sentence or f"The failure {name!r} happens at most {{}} of the time"
        before, blank, after = sentence.rstrip(".").partition("{}")
        if not blank:
            raise CertificateError(f"the sentence of {name} needs {{}} where the amount goes")
        words = (before.rstrip(), after.lstrip() + DECLINED_TOO)
        among, failed = (
            partial(_row_by_row, name, event, scope) for event in (self.among, self.failed)
        )
        return [Rate(name=name, words=words, among=among, failed=failed)]


def _row_by_row(
    name: str, event: Callable[[Outcomes], Tensor], scope: Scope, rows: Outcomes
) -> Tensor:
    class Guarded(Outcomes):
        def __getattribute__(self, field: str) -> Any:
            if field == "wrong":
                scope.require_wrong(name)
            return super().__getattribute__(field)

    def on(part: Tensor) -> Tensor:
        found = event(Guarded(*(getattr(rows, f.name)[part] for f in fields(Outcomes))))
        if (found := torch.as_tensor(found)).dtype != torch.bool or found.shape != part.shape:
            raise CertificateError(f"the claim {name} must give one boolean for each row")
        return found

    positions = torch.arange(len(rows.y))
    whole = on(positions)
    # Pairs of one row: a mean or a rank among the others cannot survive that.
    if any((on(row.repeat(2)) != whole[row]).any() for row in positions[:: 1 + len(whole) // 200]):
        raise CertificateError(
            f"what the claim {name} says of a row depends on the other rows, or on chance. "
            "Fix any threshold beforehand"
        )
    return whole
