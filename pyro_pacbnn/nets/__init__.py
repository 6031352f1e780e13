"""Ready-made networks, among them those of the studies.

Each is a plain `nn.Sequential` that returns logits, or means for regression. Its initial values
depend on `seed` alone. Any other `nn.Module` works just as well in a `BNN`.
"""

import math
from collections import OrderedDict
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import nn

from pyro_pacbnn._random import seeded
from pyro_pacbnn.nets.backbones import backbone
from pyro_pacbnn.nets.scattering import Scattering

__all__ = [
    "GaussianNoise",
    "Scattering",
    "backbone",
    "batch_norm_cnn",
    "cnn",
    "mlp",
    "mlp_with_budget",
    "normalised_cnn",
    "paper_cifar10",
    "paper_fashion_mnist",
    "paper_mnist",
    "slides_mlp",
]


class GaussianNoise(nn.Module):
    """Add independent N(0, scale^2) noise to every activation.

    Put before a nonlinearity, it makes the layer l = nl(N(W x + b, scale^2)). The noise is part
    of the model, so unlike dropout it stays on in eval mode.
    """

    def __init__(self, scale: float) -> None:
        super().__init__()
        if not 0 <= scale < math.inf:
            raise ValueError(f"scale must be finite and at least 0, not {scale!r}")
        self.scale = float(scale)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.scale * torch.randn_like(x)

    def extra_repr(self) -> str:
        return f"scale={self.scale}"


def mlp(
    inputs: int,
    outputs: int,
    *,
    hidden: Sequence[int] = (100,),
    dropout: float = 0.0,
    seed: int = 0,
) -> nn.Sequential:
    """A fully connected ReLU network that flattens its input.

    Args:
        inputs: The number of values in one example.
        outputs: The number of classes or targets.
        hidden: The width of each hidden layer; `()` gives a linear model.
        dropout: The dropout rate after each hidden layer.
        seed: Fixes the initial values.
    """
    with seeded(seed, "net"):
        return nn.Sequential(*_dense([inputs, *hidden, outputs], dropout))


def mlp_with_budget(
    inputs: int, outputs: int, *, depth: int, weights: int, seed: int = 0
) -> nn.Sequential:
    """The `mlp` of `depth` layers and equal hidden widths whose size is nearest to `weights`.

    Biases count as weights. Depth 1 is the linear model, which has no width to choose.
    """
    _check_sizes("inputs, outputs, depth and weights", [inputs, outputs, depth, weights])

    def size(width: int) -> int:
        hidden = [width] * (depth - 1)
        widths = [inputs, *hidden, outputs]
        return sum((fan_in + 1) * fan_out for fan_in, fan_out in pairwise(widths))

    if depth == 1:
        return mlp(inputs, outputs, hidden=(), seed=seed)
    if weights < size(1):
        raise ValueError(f"depth {depth} needs at least {size(1)} weights, not {weights}")
    width = 1
    while abs(size(width + 1) - weights) < abs(size(width) - weights):
        width += 1
    return mlp(inputs, outputs, hidden=[width] * (depth - 1), seed=seed)


def cnn(input_shape: Sequence[int], outputs: int, *, seed: int = 0) -> nn.Sequential:
    """Two pooled 5x5 convolutions of 16 and 32 channels, then 128 hidden units.

    Args:
        input_shape: (channels, height, width) of one image, at least 4x4. Images under 16x16
            are padded.
        outputs: The number of classes or targets.
        seed: Fixes the initial values.
    """
    if len(input_shape) != 3 or min(input_shape[1:]) < 4:
        raise ValueError(
            f"cnn needs images of shape (channels, height, width), at least 4x4, not "
            f"{tuple(input_shape)}. Use mlp for other inputs."
        )
    _check_sizes("input_shape", input_shape)
    channels, *sides = input_shape
    padding = 0 if min(sides) >= 16 else 2
    for _ in range(2):
        sides = [(side + 2 * padding - 4) // 2 for side in sides]
    with seeded(seed, "net"):
        return nn.Sequential(
            *_pooled_convolution(channels, 16, 5, padding),
            *_pooled_convolution(16, 32, 5, padding),
            *_dense([32 * math.prod(sides), 128, outputs], 0.0),
        )


def normalised_cnn(input_shape: Sequence[int], outputs: int, *, seed: int = 0) -> nn.Sequential:
    """Two 5x5 convolutions of 16 and 64 channels, `conv1` and `conv2`, and a linear `head`.

    It is made for a data-free prior. Each image's features are centred after each convolution,
    since a part that all of them share would only magnify the weights' noise.

    Args:
        input_shape: (channels, height, width) of one image, at least 16x16.
        outputs: The number of classes or targets.
        seed: Fixes the initial values.
    """
    if len(input_shape) != 3 or min(input_shape[1:]) < 16:
        raise ValueError(f"it needs images of at least 16x16, not the shape {tuple(input_shape)}")
    channels, *sides = input_shape
    layers: dict[str, nn.Module] = OrderedDict()
    with seeded(seed, "net"):
        for depth, (before, after) in enumerate(pairwise([channels, 16, 64]), 1):
            layers[f"conv{depth}"] = nn.Conv2d(before, after, 5, bias=False)
            norm = nn.GroupNorm(1, after, affine=False)
            layers[f"pool{depth}"] = nn.Sequential(nn.ReLU(), nn.AvgPool2d(2), norm)
            sides = [(side - 4) // 2 for side in sides]
        head = nn.Linear(64 * math.prod(sides), outputs)
    return nn.Sequential(OrderedDict(layers, flatten=nn.Flatten(), head=head))


def batch_norm_cnn(
    input_shape: Sequence[int], outputs: int, *, width: int = 32, seed: int = 0
) -> nn.Sequential:
    """Five 3x3 convolutions with batch norm, named `body`, and a linear layer named `head`.

    It is made for `fit_prior`, which freezes the batch-norm statistics. The first layer
    standardises the pixels, so they need no preprocessing.

    Args:
        input_shape: (channels, height, width) of one image, at least 8x8.
        outputs: The number of classes or targets.
        width: The convolutions have 1, 2, 2, 4 and 4 times as many channels.
        seed: Fixes the initial values.
    """
    if len(input_shape) != 3 or min(input_shape[1:]) < 8:
        raise ValueError(
            f"batch_norm_cnn needs images of shape (channels, height, width), at least 8x8, not "
            f"{tuple(input_shape)}. Use mlp for other inputs."
        )
    _check_sizes("input_shape, outputs and width", [*input_shape, outputs, width])
    channels = [input_shape[0], width, 2 * width, 2 * width, 4 * width, 4 * width]
    body: list[nn.Module] = [nn.BatchNorm2d(channels[0], affine=False), _ChannelsLast()]
    with seeded(seed, "net"):
        for depth, (before, after) in enumerate(pairwise(channels)):
            body.append(nn.Conv2d(before, after, 3, padding=1, bias=False))
            if depth in (0, 1, 3):
                body.append(nn.MaxPool2d(2))
            body += [nn.BatchNorm2d(after), nn.ReLU()]
        body += [_GlobalMax(), nn.Flatten()]
        head = nn.Linear(channels[-1], outputs)
    return nn.Sequential(OrderedDict(body=nn.Sequential(*body), head=head))


class _GlobalMax(nn.Module):
    """`AdaptiveMaxPool2d(1)`, which on CUDA has no deterministic backward pass."""

    stored_as = "AdaptiveMaxPool2d"

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return images.flatten(2).max(2).values[..., None, None]


class _ChannelsLast(nn.Module):
    """The same values, in the memory layout that convolution and pooling are fastest in."""

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        # `contiguous` would leave images of one channel in the usual layout.
        copy = images.permute(0, 2, 3, 1).clone(memory_format=torch.contiguous_format)
        return copy.permute(0, 3, 1, 2)


def paper_mnist(*, dropout: float = 0.0, seed: int = 0) -> nn.Sequential:
    """The 784-300-10 network of "PAC-Bayesian Neural Network Bounds", Table 5."""
    return mlp(784, 10, hidden=(300,), dropout=dropout, seed=seed)


def paper_fashion_mnist(*, dropout: float = 0.0, seed: int = 0) -> nn.Sequential:
    """Table 5's network for 1x28x28 images: convolutions of 10 and 20, then 120-82-10.

    The table gives widths only. Here kernels are 5x5 and unpadded, and dropout follows each
    hidden fully connected layer.
    """
    with seeded(seed, "net"):
        return nn.Sequential(
            *_pooled_convolution(1, 10, 5),
            *_pooled_convolution(10, 20, 5),
            *_dense([20 * 4 * 4, 120, 82, 10], dropout),
        )


def paper_cifar10(*, dropout: float = 0.0, seed: int = 0) -> nn.Sequential:
    """Table 5's network for 3x32x32 images: four convolutions of 64, then 128-10.

    The table gives widths only. Here kernels are 3x3 and unpadded, and dropout follows the
    hidden fully connected layer.
    """
    with seeded(seed, "net"):
        return nn.Sequential(
            nn.Conv2d(3, 64, 3),
            nn.ReLU(),
            *_pooled_convolution(64, 64, 3),
            *_pooled_convolution(64, 64, 3),
            *_pooled_convolution(64, 64, 3),
            *_dense([64 * 2 * 2, 128, 10], dropout),
        )


def slides_mlp(*, dropout: float = 0.2, seed: int = 0) -> nn.Sequential:
    """The 784-512-256-128-10 network of Linjun Huang's slides "Bayesian Neural Network".

    Batch norm follows the first two hidden layers, and dropout all three. The slides give
    neither the rate nor the nonlinearity, which is ReLU here.
    """
    with seeded(seed, "net"):
        return nn.Sequential(
            nn.Flatten(),
            nn.Linear(784, 512),
            nn.ReLU(),
            nn.BatchNorm1d(512),
            nn.Dropout(dropout),
            nn.Linear(512, 256),
            nn.ReLU(),
            nn.BatchNorm1d(256),
            nn.Dropout(dropout),
            nn.Linear(256, 128),
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.Linear(128, 10),
        )


def _check_sizes(name: str, sizes: Sequence[int]) -> None:
    if any(size < 1 for size in sizes):
        raise ValueError(f"{name} must be at least 1, not {tuple(sizes)}")


def _dense(widths: Sequence[int], dropout: float) -> list[nn.Module]:
    """Linear layers between these widths, with a ReLU after each but the last."""
    _check_sizes("every layer's width", widths)
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, not {dropout!r}")
    layers: list[nn.Module] = [nn.Flatten()]
    for fan_in, fan_out in pairwise(widths[:-1]):
        layers += [nn.Linear(fan_in, fan_out), nn.ReLU()]
        if dropout:
            layers.append(nn.Dropout(dropout))
    return [*layers, nn.Linear(widths[-2], widths[-1])]


def _pooled_convolution(
    inputs: int, outputs: int, kernel: int, padding: int = 0
) -> list[nn.Module]:
    # ReLU commutes with max pooling, and has a quarter of the work after it.
    return [nn.Conv2d(inputs, outputs, kernel, padding=padding), nn.MaxPool2d(2), nn.ReLU()]
