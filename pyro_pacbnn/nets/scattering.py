"""Image features that are fixed by a formula, and so cost no KL."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

_ORIENTATIONS = 8
_BRIGHTNESS_WEIGHT = 0.4
# Keeps the gradient of a square root finite on blank regions.
_TINY = 1e-20


class Scattering(nn.Module):
    """A two-level wavelet scattering transform, normalised within each image.

    It has no parameters and reads no statistics of the data, so it may stand before a data-free
    prior. Each channel gives 81 maps: itself, the moduli of Morlet wavelets at 8 orientations and
    2 scales, and the moduli of the 8 coarse wavelets applied to the 8 fine maps. Each map is
    averaged around the points of a `grid` x `grid` lattice, and its square root is taken.

    The noise that a random linear layer adds grows with the norm of its input. So what all images
    share is removed: the mean over positions, and over each axis of orientations. The output
    `[N, 81 * channels * grid**2]` has a mean square of 1 in each row, or is 0 for a black image.

    The wavelets suit images of about 28x28 pixels, with values from 0 upward. Their constants were
    picked with MNIST and Fashion-MNIST in view: on those sets, certify with `choices=16**16`.

    Args:
        grid: The number of pooling windows along each side, at least 2.
    """

    fine: Tensor
    coarse: Tensor
    second: Tensor

    def __init__(self, grid: int = 6) -> None:
        super().__init__()
        if not isinstance(grid, int) or grid < 2:
            raise ValueError(f"grid must be a whole number of at least 2, not {grid!r}")
        self.grid = grid
        # The second level reads maps of half the resolution, so its wavelets are half as wide.
        for name, width, size in (("fine", 0.8, 7), ("coarse", 1.6, 11), ("second", 0.8, 5)):
            self.register_buffer(name, _morlet_filters(width, size), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        if images.ndim != 4 or min(images.shape[2:]) < 2:
            raise ValueError(
                f"Scattering needs images [N, C, H, W] of at least 2x2, not {tuple(images.shape)}."
            )
        fine = _moduli(images, self.fine)
        coarse = _moduli(images, self.coarse, stride=2)
        second = _moduli(functional.avg_pool2d(fine.flatten(1, 2), 2), self.second)
        second = second.unflatten(1, (-1, _ORIENTATIONS))
        parts = [_BRIGHTNESS_WEIGHT * self._summary(images)]
        parts += [self._summary(maps) for maps in (fine, coarse, second)]
        features = torch.cat(parts, dim=1)
        return functional.normalize(features, dim=1, eps=0.1) * math.sqrt(features.shape[1])

    def _summary(self, maps: Tensor) -> Tensor:
        """From `[N, C, *orientations, H, W]` to centred rows of norm 1."""
        down = _windows(maps.shape[-2], self.grid)
        across = _windows(maps.shape[-1], self.grid)
        pooled = maps.flatten(-2) @ torch.kron(down, across).T.to(maps)
        pooled = pooled.clamp_min(_TINY).sqrt()
        for axis in range(2, pooled.ndim):
            pooled = pooled - pooled.mean(axis, keepdim=True)
        return functional.normalize(pooled.flatten(1), dim=1, eps=1e-4)

    def extra_repr(self) -> str:
        return f"grid={self.grid}"


def _morlet_filters(width: float, size: int) -> Tensor:
    """Real and then imaginary parts, each of mean zero: `[2 * orientations, 1, size, size]`."""
    offsets = torch.arange(size) - (size - 1) / 2
    angles = (torch.arange(_ORIENTATIONS) * math.pi / _ORIENTATIONS).view(-1, 1, 1)
    along = offsets[:, None] * angles.cos() + offsets * angles.sin()
    across = offsets * angles.cos() - offsets[:, None] * angles.sin()
    envelope = torch.exp(-(along**2 + (across / 2) ** 2) / (2 * width**2))
    envelope = envelope / envelope.sum((1, 2), keepdim=True)
    phase = 0.6 * math.pi / width * along
    offset = (envelope * phase.cos()).sum((1, 2), keepdim=True)
    return torch.cat([envelope * (phase.cos() - offset), envelope * phase.sin()]).unsqueeze(1)


def _moduli(maps: Tensor, filters: Tensor, stride: int = 1) -> Tensor:
    """|map * wavelet| for each map and orientation: `[N, maps, orientations, H, W]`."""
    planes = maps.flatten(0, 1).unsqueeze(1)
    responses = functional.conv2d(planes, filters, stride=stride, padding=filters.shape[-1] // 2)
    real, imaginary = responses.chunk(2, dim=1)
    return (real * real + imaginary * imaginary + _TINY).sqrt().unflatten(0, maps.shape[:2])


def _windows(side: int, grid: int) -> Tensor:
    """Gaussian weights `[grid, side]`, half a cell wide, that sum to 1 along each row."""
    pixels = (torch.arange(side) + 0.5) / side * grid
    centres = torch.arange(grid) + 0.5
    return torch.softmax(-2 * (pixels - centres[:, None]) ** 2, dim=1)
