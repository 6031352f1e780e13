"""The quantity that a certificate of one fixed model bounds, measured on other examples."""

from typing import Any

import torch

from pyro_pacbnn._random import seeded
from pyro_pacbnn.bounds.certificates.certificate import Certificate
from pyro_pacbnn.bounds.losses.choosing import named
from pyro_pacbnn.data.examples import Examples
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.likelihoods import Categorical, Gaussian


@torch.no_grad()
def fixed_model_risk(certificate: Certificate, bnn: BNN, examples: Examples) -> float:
    """It needs the certificate's network, and a loss from `losses`."""
    network, rule, loss = certificate.network, certificate.rule, certificate.loss
    assert network is not None
    with seeded(certificate.seed, "report"):
        pairs = [(network(bnn.place(x)).cpu(), y) for x, y in examples.batches(512)]
    outputs, y = (torch.cat(parts) for parts in zip(*pairs, strict=True))
    outputs = outputs.double()
    reader: Any = bnn.reader
    if rule is not None:
        unknown = getattr(reader, "unknown_label", None)
        reader = Categorical(unknown_label=unknown) if rule.offsets else Gaussian()
        if loss == "zero-one":
            outputs = outputs + outputs.new_tensor(rule.offsets)
    values = named(loss, certificate.loss_settings)(reader, outputs, reader.targets(outputs, y))
    return float(values.mean())
