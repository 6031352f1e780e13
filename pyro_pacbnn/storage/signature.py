"""A model's outputs on a made-up input, by which `load` knows that it has the right code."""

import pyro
import torch
from torch import Tensor

from pyro_pacbnn._random import seeded
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.dry_run import made_up_inputs
from pyro_pacbnn.model.likelihoods.base import as_value_of
from pyro_pacbnn.model.pyro_models.likelihood_runner import Observation


@torch.no_grad()
def signature_outputs(bnn: BNN) -> Tensor | None:
    """Outputs on a made-up input, which tell two networks with the same tensors apart.

    None if the inputs' form is unknown, or if the network has noise or rejects that input.
    """
    if bnn.input_form is None:
        return None
    x = made_up_inputs(bnn)
    runs = []
    for seed in (0, 1):
        try:
            with seeded(seed, "signature"):
                runs.append(_signature(bnn.observe(bnn.mean_weights(), x)).cpu())
        except (RuntimeError, IndexError, ValueError, AssertionError):
            return None
    return runs[0] if torch.equal(*runs) else None


def _signature(observation: Observation) -> Tensor:
    """The outputs; or where a Pyro model observes them, its prediction and a density."""
    distribution = observation.distribution
    if distribution is None:
        return observation.outputs
    ones = observation.outputs.new_ones(distribution.shape())
    with pyro.validation_enabled(False):
        density = distribution.log_prob(as_value_of(distribution, ones))
    return torch.cat([observation.prediction.flatten(), density]).nan_to_num(0.0, 0.0, 0.0)
