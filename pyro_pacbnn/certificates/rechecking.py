"""Whether figures that were measured again agree with a certificate's, up to rounding."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import torch

from pyro_pacbnn.certificates.losses.base import SHIPPED
from pyro_pacbnn.certificates.proof import Terms
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.sampling.rounding import ANY_PLATFORM, CoarseRounding

Figures: TypeAlias = Mapping[str, float]
# Measures the figures again, with the model running inside the given context.
Measure: TypeAlias = Callable[[AbstractContextManager[Any]], Figures]

MATCHES = "the empirical risk matches the data"
_ROUNDING_ATTEMPTS = 8
# A risk that rounding moves by more than this share of its range is another risk.
_MOST_ROUNDING = 0.005


def require_close(
    name: str, stored: float, found: float, relative: float = 0.0, absolute: float = 0.0
) -> None:
    if not math.isclose(stored, found, rel_tol=relative, abs_tol=absolute):
        raise CertificateError(
            f"the certificate's {name} is {stored:.10g}, but recomputing it gives {found:.10g}"
        )


def require_positive_counts(*counts: int) -> None:
    if min(counts) < 1:
        raise CertificateError("the certificate's counts must all be positive")


def are_equal(terms: Terms, stored: Figures, found: Figures) -> bool:
    """But for their last digits. All figures are in the loss's units."""
    return _are_within(terms, stored, found, dict.fromkeys(stored, 0.0))


def rounding_explains(
    terms: Terms, stored: Figures, found: Figures, measure: Measure, dtype: torch.dtype
) -> bool:
    """Whether rounding that is coarser than any platform's moves the figures half as far."""
    most = _width(terms) * max(_MOST_ROUNDING, 3 / terms.n)
    if not _are_within(terms, stored, found, dict.fromkeys(stored, most)):
        return False
    moved = dict.fromkeys(stored, 0.0)
    for attempt in range(_ROUNDING_ATTEMPTS):
        coarse = measure(CoarseRounding(dtype, ANY_PLATFORM, attempt))
        moved = {name: max(moved[name], 2 * abs(coarse[name] - found[name])) for name in stored}
        if _are_within(terms, stored, found, moved):
            return True
    return False


def mismatch(stored: Figures, found: Figures) -> CertificateError:
    """Names the first figure that is clearly off, since the later ones follow from it."""
    gaps = {name: abs(stored[name] - found[name]) for name in stored}
    name = next(name for name, gap in gaps.items() if not gap < max(gaps.values()) / 4)
    return CertificateError(
        f"the certificate's {name} is {stored[name]:.10g}, but recomputing it gives "
        f"{found[name]:.10g}"
    )


def but_for_rounding(risk: float, bound: float) -> str:
    return f"{MATCHES} but for rounding, which tips borderline predictions; {here(risk, bound)}"


def here(risk: float, bound: float) -> str:
    return f"here the risk is {risk:.4g} and the bound {bound:.4g}"


def is_same_platform(terms: Terms, platform: str) -> bool:
    """Whatever the release, as all make the same draws."""
    return terms.platform.partition(",")[2] == platform.partition(",")[2]


def require_same_terms(stored: Terms, found: Terms) -> None:
    """Compare what enters no proof, but decides what the certificate says."""
    for limit, true in zip(stored.loss_range, found.loss_range, strict=True):
        require_close("loss range", limit, true, 1e-12)
    is_from_here = is_same_platform(stored, found.platform)
    # A loss of the user's is also tried at the network's outputs, which differ by platform.
    slack = _MOST_ROUNDING if is_from_here else 0.05
    if stored.loss in SHIPPED or stored.format == 1:
        slack = 1e-9
    gap = slack * _width(stored)
    require_close("trivial risk", stored.trivial_risk, found.trivial_risk, absolute=gap)
    if stored.format > 1:
        require_close("flag for several targets", stored.several_targets, found.several_targets)
    # Counted, not compared: their wording may improve.
    if is_from_here and len(set(stored.assumptions)) < len(found.assumptions):
        raise CertificateError("the certificate leaves out some of its assumptions")


def _width(terms: Terms) -> float:
    return terms.loss_range[1] - terms.loss_range[0]


def _are_within(terms: Terms, stored: Figures, found: Figures, gaps: Figures) -> bool:
    last_digits = 1e-7 * _width(terms)
    return all(abs(stored[name] - found[name]) <= gaps[name] + last_digits for name in stored)
