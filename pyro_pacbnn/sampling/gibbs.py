"""The Gibbs predictor: every example meets a network that was drawn for it alone."""

import hashlib
from contextlib import suppress

import torch
from torch import Tensor

from pyro_pacbnn._random import derive_seed, seeded
from pyro_pacbnn.data.bundles import as_rows
from pyro_pacbnn.data.examples import as_examples
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.forward.modes import evaluating
from pyro_pacbnn.sampling.draws import device_generator, weight_draws
from pyro_pacbnn.sampling.layers import UnplannedUseError
from pyro_pacbnn.sampling.per_example import plan_per_example
from pyro_pacbnn.sampling.reference_forward import ReferenceForward


@torch.no_grad()
def gibbs_outputs(bnn: BNN, x: Tensor, seed: int) -> Tensor:
    """The outputs for each input, under weights that were drawn for it alone.

    The draws depend on the inputs too, or calls with one row each would share a network.
    """
    inputs_hash = hashlib.sha256(as_rows(x).cpu().numpy().tobytes()).hexdigest()
    seed = derive_seed(seed, "gibbs", inputs_hash)
    with evaluating(bnn), seeded(seed, "own noise"):
        definition = ReferenceForward(bnn, as_examples((x, torch.zeros(len(x)))))
        plan = plan_per_example(definition, at_any_cost=True)
        if not isinstance(plan, str):
            generator = device_generator(bnn.device, seed)
            with suppress(UnplannedUseError):
                batches = (plan.features(bnn.place(part)) for part in x.split(plan.batch_size))
                return torch.cat([plan.draw(batch, generator)[0] for batch in batches]).cpu()
        rows = zip(weight_draws(bnn, len(x), seed), x.split(1), strict=True)
        return torch.cat([bnn.run(weights, bnn.place(row)) for weights, row in rows]).cpu()
