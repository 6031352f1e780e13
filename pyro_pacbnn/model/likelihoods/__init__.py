"""Likelihoods: how a network's outputs become a distribution over targets.

A likelihood is any function from the outputs to a distribution, such as
`lambda outputs: dist.Poisson(outputs.exp())`. It may call `pyro.sample` for latents of its own.
"""

from pyro_pacbnn.model.likelihoods.base import Likelihood
from pyro_pacbnn.model.likelihoods.classification import Bernoulli, Categorical
from pyro_pacbnn.model.likelihoods.classification import Classification as Classification
from pyro_pacbnn.model.likelihoods.regression import Gaussian, Poisson, StudentT
from pyro_pacbnn.model.likelihoods.regression import TransformedGaussian as TransformedGaussian

__all__ = ["Bernoulli", "Categorical", "Gaussian", "Likelihood", "Poisson", "StudentT"]


def is_plain(likelihood: object) -> bool:
    """Whether its methods are known to agree, so that it need not be run as a Pyro model."""
    plain = (Categorical, Bernoulli, Gaussian, TransformedGaussian)
    return type(likelihood) in plain and not is_patched(likelihood)


def is_patched(likelihood: object) -> bool:
    """Whether a method was replaced on this instance, where its class does not show it."""
    return any(map(callable, vars(likelihood).values()))
