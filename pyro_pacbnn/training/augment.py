"""Random changes to a batch of images, for the `augment` option of `fit_prior` and `fit`.

Each image gets its own change, drawn from torch's global generator, which those functions seed.
Augmentation only shapes training: a certificate is always computed on the original examples.
"""

import math
from dataclasses import dataclass

import torch
from torch.nn import functional

__all__ = ["Affine"]


@dataclass(frozen=True, kw_only=True)
class Affine:
    """Shift, mirror, rotate and zoom each image of a batch `[N, C, H, W]` at random.

    Edge pixels are repeated to fill the gaps. Without `rotate` and `zoom`, shifts are whole
    pixels, so nothing is blurred.

    Attributes:
        shift: The largest shift along each axis, in pixels.
        flip: Whether to mirror half of the images left to right.
        rotate: The largest rotation either way, in degrees.
        zoom: The largest relative change of size: 0.1 is between 0.9 and 1.1 times.
    """

    shift: int = 0
    flip: bool = False
    rotate: float = 0.0
    zoom: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.shift, int) or self.shift < 0:
            raise ValueError(f"shift must be a whole number of pixels from 0, not {self.shift!r}")
        if not 0 <= self.rotate <= 180:
            raise ValueError(f"rotate must lie between 0 and 180 degrees, not {self.rotate!r}")
        if not 0 <= self.zoom < 1:
            raise ValueError(f"zoom must be at least 0 and below 1, not {self.zoom!r}")

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        if images.ndim != 4 or not images.is_floating_point():
            raise ValueError(
                "Affine needs a batch of floating-point images [N, C, H, W], not "
                f"{images.dtype} of shape {tuple(images.shape)}."
            )
        if self.flip:
            mirrored = torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5
            images = torch.where(mirrored, images.flip(3), images)
        if self.rotate or self.zoom:
            return self._resample(images)
        return self._crop(images) if self.shift else images

    def _crop(self, images: torch.Tensor) -> torch.Tensor:
        count, _, height, width = images.shape
        padded = functional.pad(images, [self.shift] * 4, mode="replicate")
        windows = padded.unfold(2, height, 1).unfold(3, width, 1)
        top, left = torch.randint(2 * self.shift + 1, (2, count), device=images.device)
        return windows[torch.arange(count, device=images.device), :, top, left]

    def _resample(self, images: torch.Tensor) -> torch.Tensor:
        count, _, height, width = images.shape
        turn, size, right, down = images.new_empty(4, count).uniform_(-1, 1)
        angle = math.radians(self.rotate) * turn
        size = 1 + self.zoom * size
        cos = angle.cos() / size
        sin = angle.sin() / size
        # The grid runs from -1 to 1 along both sides, so a true rotation needs their ratio.
        rows = [
            *(cos, -sin * height / width, right * 2 * self.shift / width),
            *(sin * width / height, cos, down * 2 * self.shift / height),
        ]
        theta = torch.stack(rows, dim=1).view(count, 2, 3)
        grid = functional.affine_grid(theta, list(images.shape), align_corners=False)
        return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
