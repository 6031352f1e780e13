"""A BNN seen as logistic regression: fixed features, then one random linear layer."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from pyro_pacbnn._private_names import child_slots
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.dry_run import require_finite
from pyro_pacbnn.model.likelihoods import Bernoulli, Categorical
from pyro_pacbnn.sampling.reference_forward import ReferenceForward


@dataclass(frozen=True, eq=False)
class LinearHead:
    """The last layer's posterior, a row a class. A bias is the weight of a constant input."""

    bnn: BNN
    body: nn.Sequential
    layer: nn.Linear
    names: tuple[str, ...]
    mean: Tensor
    variance: Tensor

    def features(self, x: Tensor) -> Tensor:
        """What the last layer sees, in float64, with the constant input."""
        features = self.body(self.bnn.place(x)).double()
        require_finite(features)
        if features.ndim != 2:
            raise CertificateError(
                "The last layer must see one vector for each example: flatten it."
            )
        return features if self.layer.bias is None else nn.functional.pad(features, (0, 1), value=1)

    def check_outputs(self, definition: ReferenceForward) -> None:
        """A hook could make the network compute something other than its layers suggest."""
        rows = definition.rows
        weights = self.bnn.mean_weights()
        definition.require_separate_examples()
        outputs = (self.features(definition.x.clone()) @ self.mean.T)[:, -self.layer.out_features :]
        if not definition.agrees(outputs, None, rows, [weights] * len(rows)):
            raise CertificateError("The outputs are not those of the last layer: remove its hooks.")

    @property
    def square_norm(self) -> float:
        """E_q |W|_F^2 once the mean row is subtracted from W, which leaves the softmax as it is."""
        centred = self.mean - self.mean.mean(0)
        return float(centred.square().sum() + (1 - 1 / len(centred)) * self.variance.sum())

    def any_prior_term(self, c0: float, m: int) -> tuple[np.ndarray, np.ndarray]:
        """64 values of lambda that do not depend on the posterior, and c0 lam^2 E_q|W|^2 / m."""
        lams = math.sqrt(m / c0) * 2.0 ** (np.arange(-32, 32) / 3)
        return lams, c0 * lams**2 * self.square_norm / m


def linear_head(bnn: BNN) -> LinearHead:
    """The model's last layer. A model that is no logistic regression raises `CertificateError`."""
    children = child_slots(bnn.net) if type(bnn.net) is nn.Sequential else {"": bnn.net}
    *body, layer = children.values()
    prefix = f"{list(children)[-1]}.".lstrip(".")
    if type(layer) is not nn.Linear or not bnn.sites.keys() <= {f"{prefix}weight", f"{prefix}bias"}:
        raise CertificateError(
            "Corollary 1 is for logistic regression: an nn.Linear, or an nn.Sequential that ends "
            "in one and has no other random weights. For other networks use certify."
        )
    is_binary = type(bnn.likelihood) is Bernoulli and layer.out_features == 1
    if not is_binary and type(bnn.likelihood) is not Categorical:
        raise CertificateError(
            "Corollary 1 needs a categorical likelihood, or a Bernoulli one with a single output."
        )
    normals = bnn.weight_normals()
    if not normals or normals.keys() != bnn.latents.keys():
        raise CertificateError(
            'Corollary 1 needs independent Gaussian weights: use guide="mean-field" and a prior '
            "without latents of its own."
        )
    fixed = {prefix + name: (p, torch.zeros_like(p)) for name, p in layer.named_parameters()}
    means, scales = zip(*(fixed | normals).values(), strict=True)
    mean = torch.column_stack(means).detach().double()
    scale = torch.column_stack(scales).detach().double()
    if is_binary:  # Two classes, of which the first has the logit 0.
        mean = nn.functional.pad(mean, (0, 0, 1, 0))
        scale = nn.functional.pad(scale, (0, 0, 1, 0))
    return LinearHead(bnn, nn.Sequential(*body), layer, tuple(fixed), mean, scale.square())  # type: ignore[arg-type]
