"""From a prior's text, such as `gaussian:0.05`, to a prior that needs no data."""

import math
from collections.abc import Callable
from typing import Any

from pyro_pacbnn.errors import UsageError
from pyro_pacbnn.model import priors
from pyro_pacbnn.vocabulary import setting
from pyro_pacbnn.workflow.settings import Settings
from pyro_pacbnn.workflow.user_code import import_object, is_user_code

# Each entry takes the scale. Run folders store only name and scale, so entries never change.
PRIORS: dict[str, Callable[[float], Any]] = {
    "gaussian": lambda scale: priors.Gaussian(scale, loc="init"),
    "learned": lambda scale: priors.Gaussian("learned", loc="init", start=scale),
    "zero-gaussian": priors.Gaussian,
    "scale-mixture": lambda scale: priors.ScaleMixture(0.5, scale, scale / 10),
    "laplace": priors.Laplace,
    "student-t": lambda scale: priors.StudentT(3.0, scale),
    "horseshoe": priors.Horseshoe,
}
DEFAULT_SCALE = 0.1


def parse_prior(spec: str) -> tuple[str, float | None]:
    """Split `gaussian:0.05` into its name and its scale."""
    if is_user_code(spec):
        return spec, None
    name, _, text = spec.partition(":")
    if name != "split" and name not in PRIORS:
        raise UsageError(
            f"Unknown {setting('prior')} {spec!r}. Use split, {', '.join(PRIORS)}, or "
            "file.py:function."
        )
    try:
        scale = float(text) if text else None
    except ValueError:
        scale = math.nan
    if scale is not None and not 0 < scale < math.inf:
        raise UsageError(f"{setting('prior', name)} takes one positive scale, as in {name}:0.05.")
    return name, scale


def build_prior(settings: Settings) -> Any:
    """What `BNN` takes as its prior. Not for `split`, which is trained."""
    if is_user_code(settings.prior):
        return import_object(settings.prior, setting("prior"))
    name = parse_prior(settings.prior)[0]
    make = PRIORS[name]
    scale = settings.prior_scale
    if name == "learned" and scale is None:
        return priors.Gaussian("learned", loc="init")
    if isinstance(scale, dict):
        return {pattern: None if s is None else make(s) for pattern, s in scale.items()}
    return make(scale or DEFAULT_SCALE)
