"""`laplace`: a posterior for the last layer of a network that is already trained."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from scipy.optimize import brentq, minimize
from torch import Tensor, nn

from pyro_pacbnn._checks import require_count, require_positive
from pyro_pacbnn._guard import in_full_precision
from pyro_pacbnn._random import seeded
from pyro_pacbnn.data.examples import Data, Examples, as_examples
from pyro_pacbnn.data.frames import column_names
from pyro_pacbnn.data.seen import Seen
from pyro_pacbnn.model import likelihoods, priors
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.dry_run import matched, require_finite, require_targets_fit
from pyro_pacbnn.model.forward.calling import called
from pyro_pacbnn.model.guides.kronecker import AutoKronecker
from pyro_pacbnn.training.loop import choose_device

_LOG_REACH = 15.0
# Draws may add this many times the training NLL that the quadratic approximation expects of them.
_TOLERATED_EXCESS = 2.0
_PROBED_ROWS = 2048
_PROBES = 4


@in_full_precision()
def laplace(
    net: nn.Module,
    data: Data,
    *,
    likelihood: likelihoods.Likelihood | None = None,
    prior_scale: float | None = None,
    batch_size: int = 128,
    device: str | torch.device = "auto",
) -> BNN:
    """Give a trained network a Gaussian posterior on its last linear layer, in one pass.

    The posterior is centred on the trained weights. Its precision is I / s^2 + G (x) A for the
    prior N(0, s^2), where A sums h h' over the layer's inputs h, and G is the mean Hessian of the
    NLL in the outputs (Ritter, Botev and Barber 2018). For a regression that is exact. The scale s
    maximises the approximation's evidence (MacKay 1992). Around a classifier that fits its data
    almost perfectly the loss is far from quadratic, and that s would drown the network in noise.
    So s is lowered until draws add at most twice the training NLL that the approximation expects.

    Args:
        net: A plain module whose outputs are those of an `nn.Linear`. It is not changed.
        data: The examples that it was trained on. No certificate will count them.
        likelihood: `Categorical()` by default, `Bernoulli()` or `Gaussian(scale)`. With
            `Gaussian("learned")` the evidence sets the noise too.
        prior_scale: s, if the evidence is not to choose it.
        batch_size: Examples in one forward pass.
        device: As in `fit`.

    Returns:
        A model for `predict`, `evaluate`, `to_arviz` and `save`. Its `prior.scale` is s.
    """
    require_count("batch_size", batch_size)
    if prior_scale is not None:
        require_positive("prior_scale", prior_scale)
    if isinstance(net, BNN):
        raise ValueError("laplace takes a plain module: pass bnn.network()")
    point = BNN(net, None, likelihood).to(choose_device(device))
    reader: Any = point.likelihood
    is_weighted = getattr(reader, "class_weights", None) or getattr(reader, "scale", 1) == "input"
    is_plain = likelihoods.is_plain(reader) and type(reader) is not likelihoods.TransformedGaussian
    if point.is_hand_written or not is_plain or is_weighted:
        raise ValueError(
            "laplace takes a plain module, and a Categorical, Bernoulli or Gaussian likelihood "
            "without class weights or a noise for each input. For any other, use fit"
        )
    examples = as_examples(matched(point, data))
    x, y = examples.take(slice(8))
    require_targets_fit(point, x, y)
    with torch.no_grad(), seeded(0, "laplace"):
        layer = _last_layer(point.net, point.place(x))
        curvature = _Curvature.of(point, layer, examples, batch_size)
        mean = torch.cat([parameter.flatten() for parameter in layer.parameters()])
        is_learned = getattr(reader, "scale", None) == "learned"
        noise = None if is_learned else float(getattr(reader, "scale", 1.0))
        scale, noise = curvature.best_scales(float(mean.square().sum()), prior_scale, noise)
        if prior_scale is None and not isinstance(reader, likelihoods.Gaussian):
            scale = curvature.narrowed(scale, reader)
        if is_learned:
            reader.log_scale.fill_(math.log(noise))
    point.net.requires_grad_(False)
    layer.requires_grad_(True)
    bnn = BNN(point.net, priors.Gaussian(scale), reader, AutoKronecker)
    guide: Any = bnn.variational.inner
    with torch.no_grad():
        guide.loc.copy_(mean)
        guide.left.copy_(curvature.left)
        guide.right.copy_(curvature.right)
        guide.log_scale.copy_(-0.5 * (curvature.values / noise**2 + scale**-2).log())
    # The prior's scale and the fixed layers have both learned from these examples.
    bnn.provenance.note_fitted_on([Seen.of_training(data, examples)])
    bnn.note_training(bnn.provenance.seen)
    bnn.columns = column_names(data)
    bnn.input_form = point.input_form
    return bnn


def _last_layer(net: nn.Module, x: Tensor) -> nn.Linear:
    """The linear layer whose outputs are the network's, found by running it on `x`."""
    runs: list[tuple[nn.Linear, Tensor]] = []
    hooks = [
        layer.register_forward_hook(lambda layer, _, outputs: runs.append((layer, outputs.clone())))
        for layer in net.modules()
        if type(layer) is nn.Linear
    ]
    outputs = called(net, x.clone())
    for hook in hooks:
        hook.remove()
    if (
        not runs
        or runs[-1][1].ndim != 2
        or not torch.equal(runs[-1][1].flatten(), outputs.flatten())
    ):
        raise ValueError(
            "the network's outputs must be those of an nn.Linear, with one vector for each "
            "example. Remove a final softmax or scaling"
        )
    layer = runs[-1][0]
    names = [n for n, p in net.named_parameters(remove_duplicate=False) if p is layer.weight]
    if not names:
        raise ValueError(
            "the last layer's weight is computed from others, as by spectral_norm or pruning: "
            "make it a plain parameter first, with remove_spectral_norm or prune.remove"
        )
    if len(names) > 1 or sum(other is layer for other, _ in runs) > 1:
        raise ValueError("the last layer's weights are used elsewhere too: give it its own")
    return layer


@dataclass(frozen=True)
class _Curvature:
    """The eigenvectors of G and A, and the eigenvalues of their product at a noise of 1.

    `features` and `outputs` are the layer's inputs and outputs on some of the `rows` examples.
    """

    left: Tensor
    right: Tensor
    values: Tensor
    squared_error: float
    targets: int
    features: Tensor
    outputs: Tensor
    rows: int

    @classmethod
    def of(cls, point: BNN, layer: nn.Linear, examples: Examples, size: int) -> "_Curvature":
        reader: Any = point.likelihood
        inputs: list[Tensor] = []
        hook = layer.register_forward_pre_hook(lambda _, given: inputs.append(given[0]))
        by_inputs = by_outputs = torch.zeros((), dtype=torch.float64, device=point.device)
        squared_error = 0.0
        count = 0
        step = math.ceil(len(examples) / _PROBED_ROWS)
        probed = []
        for x, y in examples.batches(size):
            outputs = called(point.net, point.place(x).clone()).double()
            require_finite(outputs)
            features = inputs.pop().double()
            y = reader.targets(outputs, y)
            if isinstance(reader, likelihoods.Gaussian):
                squared_error += float((reader.mean(outputs) - y).square().sum())
            elif (known := reader.known(y)[1]) is not None:
                features, outputs = (part[known.flatten()] for part in (features, outputs))
            if layer.bias is not None:
                features = nn.functional.pad(features, (0, 1), value=1)
            by_inputs = by_inputs + features.T @ features
            outputs = outputs.view(-1, layer.out_features)
            by_outputs = by_outputs + _summed_hessian(reader, outputs)
            chosen = slice(-count % step, None, step)
            probed.append([part[chosen].to("cpu", copy=True) for part in (features, outputs)])
            count += len(features)
        hook.remove()
        (first, left), (second, right) = map(
            torch.linalg.eigh, (by_outputs / max(1, count), by_inputs)
        )
        values = torch.outer(first.clamp_min(0), second.clamp_min(0)).cpu()
        targets = count * layer.out_features if isinstance(reader, likelihoods.Gaussian) else 0
        features, outputs = map(torch.cat, zip(*probed, strict=True))
        return cls(left, right, values, squared_error, targets, features, outputs, count)

    def best_scales(
        self, square_norm: float, scale: float | None, noise: float | None
    ) -> tuple[float, float]:
        """Those of the prior and of the noise that maximise the evidence, where they are None."""

        def cost(logs: Sequence[float]) -> float:
            """Twice the negative log-evidence, but for a constant."""
            prior_variance = math.exp(2 * logs[0])
            variance = math.exp(2 * logs[1])
            fit = self.squared_error / variance + 2 * self.targets * logs[1]
            volume = float((self.values * prior_variance / variance).log1p().sum())
            return fit + square_norm / prior_variance + volume

        typical = square_norm / self.values.numel(), self.squared_error / max(1, self.targets)
        start = [
            math.log(given or math.sqrt(square) or 1.0)
            for given, square in zip((scale, noise), typical, strict=True)
        ]
        reach = [0.0 if given else _LOG_REACH for given in (scale, noise)]
        limits = [(s - r, s + r) for s, r in zip(start, reach, strict=True)]
        logs = minimize(cost, start, method="Powell", bounds=limits, tol=1e-9).x
        return scale or math.exp(logs[0]), noise or math.exp(logs[1])

    def narrowed(self, scale: float, reader: likelihoods.Likelihood) -> float:
        """The widest prior, up to `scale`, under which a classifier's draws do tolerable harm."""
        expected = 0.5 * float((self.values / (self.values + scale**-2)).sum())
        tolerated = _TOLERATED_EXCESS * max(expected, 0.5)
        squares = (self.features @ self.right.cpu()).square()
        noise = torch.randn(_PROBES, *self.outputs.shape, dtype=torch.float64)
        left = self.left.cpu()

        def harm(log_scale: float) -> float:
            variances = squares @ (self.values + math.exp(-2 * log_scale)).reciprocal().T
            shifts = (noise * variances.sqrt()) @ left.T
            # With each shift in both directions, the labels' part of the NLL cancels.
            drawn = _log_partition(reader, self.outputs + torch.cat([shifts, -shifts]))
            added = drawn - _log_partition(reader, self.outputs)
            return self.rows * float(added.mean()) - tolerated

        widest = math.log(scale)
        if not harm(widest) > 0:
            return scale
        return math.exp(brentq(harm, widest - 3 * _LOG_REACH, widest, xtol=1e-3))


def _log_partition(reader: likelihoods.Likelihood, logits: Tensor) -> Tensor:
    if isinstance(reader, likelihoods.Bernoulli):
        return nn.functional.softplus(logits).sum(-1)
    return logits.logsumexp(-1)


def _summed_hessian(reader: likelihoods.Likelihood, outputs: Tensor) -> Tensor:
    """The Hessian of the NLL in the outputs, summed over the examples."""
    if isinstance(reader, likelihoods.Gaussian):
        return len(outputs) * torch.eye(outputs.shape[1]).to(outputs)
    if isinstance(reader, likelihoods.Bernoulli):
        return (outputs.sigmoid() * (-outputs).sigmoid()).sum(0).diag()
    probs = outputs.softmax(1)
    return probs.sum(0).diag() - probs.T @ probs
