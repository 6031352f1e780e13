"""The quantity that a certificate of one fixed model bounds, measured on other examples."""

from typing import Any

import torch

from pyro_pacbnn._guard import in_full_precision
from pyro_pacbnn._random import seeded
from pyro_pacbnn.certificates.certificate import Certificate
from pyro_pacbnn.certificates.losses.choosing import named
from pyro_pacbnn.data.examples import Examples
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.forward.calling import called
from pyro_pacbnn.model.likelihoods import Gaussian
from pyro_pacbnn.model.likelihoods.classification import for_log_probs, is_labelled


@in_full_precision()
@torch.no_grad()
def fixed_model_risk(certificate: Certificate, bnn: BNN, examples: Examples) -> float:
    """It needs the certificate's network, and a loss from `losses`."""
    network, rule, loss = certificate.network, certificate.rule, certificate.loss
    assert network is not None
    with seeded(certificate.seed, "report"):
        pairs = [(called(network, bnn.place(x)).cpu(), y) for x, y in examples.batches(512)]
    outputs, y = (torch.cat(parts) for parts in zip(*pairs, strict=True))
    outputs = outputs.double()
    reader: Any = bnn.output_likelihood
    if rule is not None:
        outputs = outputs.movedim(getattr(reader, "class_axis", -1), -1)
        reader = for_log_probs(reader) if rule.offsets else Gaussian()
        if loss == "zero-one":
            outputs = outputs + outputs.new_tensor(rule.offsets)
    values = named(loss, certificate.loss_settings)(reader, outputs, reader.targets(outputs, y))
    return float(values[is_labelled(reader, y)].mean())
