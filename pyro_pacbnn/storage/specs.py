"""A model's prior, likelihood and guide as plain values, and those objects again from the values.

Only the package's own classes can be named in a file. Anything else is stored as `OWN_CODE`, and
the user passes it to `load` again.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, TypeAlias

from pyro.infer.autoguide import AutoDelta

from pyro_pacbnn.model import likelihoods, priors
from pyro_pacbnn.model.guides import GuideFactory
from pyro_pacbnn.model.guides.kronecker import AutoKronecker
from pyro_pacbnn.model.likelihoods import Likelihood
from pyro_pacbnn.model.likelihoods.base import InModel
from pyro_pacbnn.model.provenance.fitted_prior import FittedPrior, PriorSpec
from pyro_pacbnn.storage.tensor_files import plain_number

# A JSON object. Its entry "type" says what the others are.
Spec: TypeAlias = dict[str, Any]

OWN_CODE = "custom"
_PRIORS = {name: getattr(priors, name) for name in priors.__all__ if name != "Site"}
_LIKELIHOODS = {
    name: getattr(likelihoods, name) for name in likelihoods.__all__ if name != "Likelihood"
} | {"InModel": InModel, "TransformedGaussian": likelihoods.TransformedGaussian}
_GUIDES = {"point": AutoDelta, "kronecker": AutoKronecker}


def as_json_values(values: Spec) -> Spec:
    """What a file would give back: lists in place of tuples, and Python's numbers for numpy's."""
    return json.loads(json.dumps(values, default=plain_number))


def describe_likelihood(likelihood: Likelihood) -> Spec:
    """Its class and settings."""
    kind = type(likelihood).__name__
    if _LIKELIHOODS.get(kind) is not type(likelihood) or likelihoods.is_patched(likelihood):
        return {"type": OWN_CODE}
    return as_json_values({"type": kind, **likelihood.settings()})


def build_likelihood(spec: Spec) -> Likelihood:
    """The likelihood that `describe_likelihood` described, unless it was the user's own."""
    settings = dict(spec)
    kind = settings.pop("type")
    return _LIKELIHOODS[kind](**settings)


def describe_guide(guide: str | GuideFactory) -> str:
    """Its name."""
    if isinstance(guide, str):
        return guide
    return next((name for name, known in _GUIDES.items() if guide is known), OWN_CODE)


def build_guide(name: str) -> str | GuideFactory:
    """What `BNN` takes for the guide of this name."""
    return _GUIDES.get(name, name)


def describe_prior(prior: Any) -> Spec:
    """Its class and settings. A fitted prior's tensors are stored apart from these."""
    if prior is None:
        return {"type": "none"}
    if isinstance(prior, FittedPrior):
        scales = dict(prior.scales) | dict.fromkeys(prior.tensor_scales, "for each weight")
        return {"type": "fitted", "scales": scales, "given": prior.given}
    if isinstance(prior, Mapping):
        patterns = [[pattern, describe_prior(part)] for pattern, part in prior.items()]
        return {"type": "patterns", "patterns": patterns}
    if _PRIORS.get(type(prior).__name__) is type(prior):
        given = {name: value for name, value in asdict(prior).items() if value is not None}
        return {"type": type(prior).__name__, **given}
    return {"type": OWN_CODE}


def has_own_code(prior: Spec) -> bool:
    """Whether this prior, or that of any of its patterns, is a function of the user's."""
    parts = (part for _, part in prior.get("patterns", []))
    return prior["type"] == OWN_CODE or any(map(has_own_code, parts))


def build_prior(spec: Spec) -> PriorSpec:
    """The prior that `describe_prior` described, unless it was fitted or has the user's code."""
    settings = dict(spec)
    kind = settings.pop("type")
    if kind == "none":
        return None
    if kind == "patterns":
        patterns: dict[str, Any] = {name: build_prior(part) for name, part in settings["patterns"]}
        return patterns
    return _PRIORS[kind](**settings)
