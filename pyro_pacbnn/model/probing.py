"""Try a network on a few inputs, so that a misfit is named before any long run."""

from typing import Any

import torch
from torch import Tensor

from pyro_pacbnn._random import seeded
from pyro_pacbnn.errors import CertificateError, DataError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.ownership import OnlyOwnParameters


def require_bnn(bnn: Any) -> None:
    if not isinstance(bnn, BNN):
        raise TypeError(
            f"expected a BNN, not {type(bnn).__name__}: wrap the network in BNN(net), or in "
            "baselines.maximum_likelihood(net) to keep its weights fixed"
        )


def require_finite(outputs: Tensor) -> None:
    if not outputs.isfinite().all():
        raise CertificateError(
            "the network gave an output that is not finite, and such an example has no loss. "
            "Check the scale of the inputs, the prior and the guide"
        )


def alike(first: Tensor, second: Tensor, share: float = 1e-5) -> bool:
    """Equal to within a share of each value, or of a typical one: never of the largest."""
    if first.shape != second.shape:
        return False
    sizes = second.abs()
    typical = float(sizes[sizes > 0].median().nan_to_num(0, 0))
    return torch.allclose(first, second, share, share * typical, equal_nan=True)


@torch.no_grad()
def trial_outputs(bnn: BNN, x: Tensor) -> Tensor:
    """The outputs at the centre of the posterior. Call it in evaluation mode."""
    require_bnn(bnn)
    weights = bnn.mean_weights()
    fixed = [parameter for name, parameter in bnn.net.named_parameters() if name not in bnn.sites]
    try:
        with seeded(0, "trial"), OnlyOwnParameters(fixed):
            outputs = bnn.run(weights, bnn.place(x))
    except (RuntimeError, IndexError) as error:
        shape = ", ".join(["N", *map(str, x.shape[1:])])
        raise DataError(
            f"the network cannot take inputs of shape [{shape}] and type {x.dtype}: {error}"
        ) from error
    dtype = "float32" if x.is_floating_point() else str(x.dtype).removeprefix("torch.")
    bnn.input_form = (list(x.shape[1:]), dtype)
    return outputs


@torch.no_grad()
def signature_outputs(bnn: BNN) -> Tensor | None:
    """Outputs on a made-up input, which tell two networks with the same tensors apart.

    None if the inputs' form is unknown, or if the network has noise or rejects that input.
    """
    if bnn.input_form is None:
        return None
    shape, dtype = torch.Size([2, *bnn.input_form[0]]), getattr(torch, bnn.input_form[1])
    x = torch.arange(shape.numel(), dtype=torch.float64).cos().reshape(shape).to(dtype)
    weights, runs = bnn.mean_weights(), []
    for seed in (0, 1):
        try:
            with seeded(seed, "signature"):
                runs.append(bnn.run(weights, bnn.place(x)).cpu())
        except (RuntimeError, IndexError, ValueError, AssertionError):
            return None
    return runs[0] if torch.equal(*runs) else None
