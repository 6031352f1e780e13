"""Per-example losses and input gradients at given weights, for one forward and backward pass."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyro
import torch
from torch import Tensor

from pyro_pacbnn._private_names import version_of
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.forward.modes import recurrent_gradients
from pyro_pacbnn.model.likelihoods import Gaussian
from pyro_pacbnn.paper.estimates.sample import Sample

_EXACT_WIDTH = 64  # Up to this many inputs, a class's covariance is used whole.
_PARTNERS = 16  # Beyond it, each gradient meets this many examples of its class in a draw.


class Measured(NamedTuple):
    """One weight draw on all examples."""

    losses: np.ndarray  # The NLL, shifted to be at least 0.
    squares: np.ndarray  # |grad_x|^2, or grad' Sigma_y grad if whitened
    mean_square_norm: float


def measure(
    bnn: BNN, sample: Sample, draws: Sequence[Mapping[str, Tensor]], *, whiten: bool
) -> list[Measured]:
    """Each draw on every example. Draws come several at a time, so data is read less often."""
    total = len(sample.examples)
    losses = np.empty((len(draws), total))
    squares = np.empty((len(draws), total))
    norms = np.zeros(len(draws))
    floors = np.full(len(draws), np.inf)
    joint = whiten and bnn.output_likelihood.task == "regression"
    copy = _writes_to_its_input(bnn, sample, draws[0])
    start = 0
    for batch in _class_batches(sample):
        sizes = [len(group) for group in batch]
        x, y = map(bnn.place, sample.examples.take(torch.cat(batch)))
        span = slice(start, start + len(x))
        start = span.stop
        if whiten:
            points = _rows(x, y.to(x.dtype)) if joint else _rows(x)
            factors = [_covariance_factors(group) for group in points.split(sizes)]
        for index, weights in enumerate(draws):
            loss, floor, gradients = _differentiate(bnn, weights, x, y, joint, copy)
            square = torch.linalg.vector_norm(_rows(gradients[0]), dim=1).double().square()
            norms[index] += float(square.sum())
            if whiten:
                groups = zip(_rows(*gradients).split(sizes), factors, strict=True)
                square = torch.cat([_whitened(*pair) for pair in groups])
            losses[index, span] = loss.cpu().numpy()
            squares[index, span] = square.cpu().numpy()
            floors[index] = min(floors[index], floor)
    if not (np.isfinite(losses).all() and np.isfinite(squares).all()):
        raise CertificateError(
            "A loss or its gradient is not finite at a weight draw. Check the data for NaN. If the "
            'prior is wide or heavy-tailed, use bnn.double() or form="corrected".'
        )
    losses -= floors[:, None]
    return [Measured(*draw) for draw in zip(losses, squares, norms / total, strict=True)]


def _class_batches(sample: Sample) -> Iterator[list[Tensor]]:
    """The rows in order, as batches of groups that hold one class each."""
    batch: list[Tensor] = []
    room = sample.batch_size
    for rows in sample.class_rows():
        for group in rows.tensor_split(math.ceil(len(rows) / sample.batch_size)):
            if len(group) > room:
                yield batch
                batch = []
                room = sample.batch_size
            batch.append(group)
            room -= len(group)
    yield batch


def _writes_to_its_input(bnn: BNN, sample: Sample, weights: Mapping[str, Tensor]) -> bool:
    x = bnn.place(sample.examples.take(slice(2))[0]).clone()
    bnn.run(weights, x)
    return version_of(x) > 0


def _differentiate(
    bnn: BNN, weights: Mapping[str, Tensor], x: Tensor, y: Tensor, joint: bool, copy: bool
) -> tuple[Tensor, float, Sequence[Tensor]]:
    """The NLLs, the least NLL that any target could have had, and the gradients in x (and y)."""
    likelihood = bnn.likelihood
    variables = [x.detach().requires_grad_()]
    with torch.enable_grad(), recurrent_gradients(bnn.net, bnn.device):
        if joint:
            y = y.detach().to(x.dtype).requires_grad_()
            variables.append(y)
        seen = bnn.observe(weights, variables[0].clone() if copy else variables[0], y)
        outputs = seen.prediction
        loss = -(likelihood.log_prob(outputs, y) if seen.score is None else seen.score)
        # Examples do not interact, so the gradient of the sum holds each one's own.
        gradients: list[Any] = [None]
        if loss.requires_grad:
            gradients = list(torch.autograd.grad(loss.sum(), variables, allow_unused=True))
    if gradients[0] is None:
        if not (outputs == outputs[:1]).all():
            raise CertificateError(
                "The network is not differentiable in its input: it rounds it, detaches it or "
                "runs under no_grad. The paper's bound does not apply; certify does."
            )
        gradients[0] = torch.zeros_like(x)
    floor = 0.0
    if seen.score is not None and bnn.output_likelihood.task == "regression":
        with pyro.validation_enabled(False):
            at_the_mean = -seen.distribution.log_prob(outputs).nan_to_num(-math.inf)
        floor = float(torch.minimum(loss, at_the_mean).detach().min())
    elif isinstance(likelihood, Gaussian):
        floor = -float(likelihood.log_prob(outputs, likelihood.mean(outputs)).detach().max())
        floor = min(floor, float(loss.detach().min()))  # A skewed density peaks off its median.
    return loss.detach(), floor, gradients


def _covariance_factors(points: Tensor) -> Sequence[Tensor]:
    """Matrices F whose F'F average to the sample covariance of `points`.

    The whole d x d covariance would cost many times the network's own pass.
    """
    centred = (points - points.mean(0)) / math.sqrt(max(len(points) - 1, 1))
    if points.shape[1] <= _EXACT_WIDTH:
        return [torch.linalg.qr(centred, mode="r").R]
    parts = math.ceil(len(points) / _PARTNERS)
    return centred.mul_(math.sqrt(parts)).tensor_split(parts)


def _whitened(gradients: Tensor, factors: Sequence[Tensor]) -> Tensor:
    """grad' Sigma grad for each row, with one of the `factors`, drawn at random, for Sigma."""
    factor = factors[int(torch.randint(len(factors), ()))]
    return (gradients @ factor.T).double().square().sum(1)


def _rows(*tensors: Tensor) -> Tensor:
    flat = [tensor.reshape(len(tensor), -1) for tensor in tensors]
    return flat[0] if len(flat) == 1 else torch.cat(flat, 1)
