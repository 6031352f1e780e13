"""Image models, behind their own processor of transformers or their own transform of timm."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms.functional import to_pil_image

from pyro_pacbnn.nets.backbones.base import Backbone, BackboneError, library
from pyro_pacbnn.nets.backbones.locations import Location
from pyro_pacbnn.nets.backbones.weights import whole_model

# From an RGB image, or floats [3, H, W] from 0 to 1, to the tensor that the model takes.
Transform = Callable[[Image.Image | Tensor], Tensor]
_OVERSHOOT = 0.5 / 255  # A float this far outside 0 to 1 still rounds to a byte.


class VisionBackbone(Backbone):
    """Takes grey or RGB images [N, C, H, W], as bytes or as floats from 0 to 1.

    Attributes:
        side: The size at which the model sees an image.
        keywords: What the model must be told at a size that is not its own.
        bits: In a run, the depth at which 16-bit images are read for it. None is each one's own.
    """

    bits: int | None = None

    def __init__(
        self,
        location: Location,
        model: nn.Module,
        transform: Transform,
        side: int,
        keywords: dict[str, bool] | None = None,
    ) -> None:
        super().__init__(location.name, location.commit)
        self.model = model
        self.transform = transform
        self.side = side
        self.keywords = keywords or {}
        self.freeze()

    def forward(self, images: Tensor) -> Tensor:
        if images.ndim != 4 or images.shape[1] not in (1, 3):
            raise ValueError(f"it takes images [N, 1 or 3, H, W], not {list(images.shape)}")
        return self.of_each(images)

    def of_each(self, images: Iterable[Tensor]) -> Tensor:
        """The features of images [C, H, W] that may differ in size."""
        anchor = next(self.parameters())
        # Some processors keep an image's proportions, and padding would change its features.
        alike = groupby(map(self._prepared, images), key=lambda pixels: pixels.shape)
        batches = (torch.stack([*batch]).to(anchor) for _, batch in alike)
        return torch.cat([pooled(self.model(batch, **self.keywords)) for batch in batches])

    def _prepared(self, image: Tensor) -> Tensor:
        scaled = _from_0_to_1(image).expand(3, -1, -1)
        if scaled.requires_grad:  # No gradient would pass the rounding to bytes.
            return self.transform(scaled)
        return self.transform(to_pil_image((255 * scaled).round().byte().cpu()))

    @torch.no_grad()
    def sample_outputs(self) -> Tensor:
        return self(self._sample_image())[0].cpu()

    @torch.no_grad()
    def outputs_in_a_batch(self) -> Tensor:
        image = self._sample_image()
        return self(torch.cat([image, image.square() / 4])).cpu()

    def _sample_image(self) -> Tensor:
        image = torch.linspace(0, 40, 3 * 24 * 32).sin().square().view(1, 3, 24, 32)
        return image.to(next(self.parameters()))


def pooled(outputs: Any) -> Tensor:
    """One vector for each image, from what a model of either library returns."""
    if isinstance(outputs, Tensor):
        return outputs
    states = outputs.last_hidden_state
    if states.ndim == 4:
        return states.mean((2, 3))
    # A vision transformer: its class token, and the mean of its patches.
    return torch.cat([states[:, 0], states[:, 1:].mean(1)], 1)


def _from_0_to_1(image: Tensor) -> Tensor:
    is_scaled = image.is_floating_point() or image.dtype == torch.bool
    scaled = image.float() if is_scaled else image.float() / 255
    if not (scaled.min() > -_OVERSHOOT and scaled.max() < 1 + _OVERSHOOT):
        raise ValueError(
            "a backbone takes pixels as integers from 0 to 255, or floats from 0 to 1, and "
            f"normalises them itself. These are {str(image.dtype).removeprefix('torch.')} from "
            f"{image.float().min():g} to {image.float().max():g}"
        )
    return scaled


def timm_model(location: Location, **options: Any) -> Any:
    """Without its classifier."""
    assert location.for_timm is not None
    create = library("timm").create_model
    return create(**location.for_timm, pretrained=True, num_classes=0, **options)


def from_timm(location: Location, side: int | None) -> VisionBackbone:
    model = timm_model(location)
    data = library("timm.data", "timm")
    config = data.resolve_model_data_config(model)
    channels, _, own_side = config["input_size"]
    if channels != 3:
        raise BackboneError(f"{location.name} is no model of RGB images. Choose another.")
    if side not in (None, own_side):
        config["input_size"] = (channels, side, side)
        if model.pretrained_cfg.get("fixed_input_size"):  # timm then resamples its positions.
            model = timm_model(location, img_size=side)
    return VisionBackbone(location, model, data.create_transform(**config), side or own_side)


def transformers_parts(location: Location) -> tuple[Any, Any]:
    """The model, or the image half of one like CLIP, and its processor."""
    transformers = library("transformers")
    model = whole_model(transformers.AutoModel, location)
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(
            location.source, **location.options
        )
    except OSError as error:
        raise BackboneError(
            f"The files of {location.name} lack preprocessor_config.json, which says how to "
            "prepare an image. Save the model's image processor beside it."
        ) from error
    return getattr(model, "vision_model", model), processor


def from_transformers(location: Location, side: int | None) -> VisionBackbone:
    model, processor = transformers_parts(location)
    size = {name: value for name, value in dict(processor.size).items() if value}
    is_cropped = getattr(processor, "do_center_crop", False)
    final = dict(processor.crop_size) if is_cropped else size
    own_side = final.get("height") or final.get("shortest_edge") or final["longest_edge"]
    if side is None or side == own_side:
        return VisionBackbone(location, model, _Processor(processor, {}), own_side)
    # In proportion, so that a crop keeps the same share of the image.
    sizes = {"size": {name: round(value * side / own_side) for name, value in size.items()}}
    if is_cropped:
        sizes["crop_size"] = {"height": side, "width": side}
    keywords = {}
    if _takes_other_sizes_on_request(model):
        keywords["interpolate_pos_encoding"] = True
    return VisionBackbone(location, model, _Processor(processor, sizes), side, keywords)


def _takes_other_sizes_on_request(model: nn.Module) -> bool:
    """A model may hand the keyword on to its embeddings without naming it."""
    layers = (model, getattr(model, "embeddings", model))
    return any(
        "interpolate_pos_encoding" in inspect.signature(layer.forward).parameters
        for layer in layers
    )


@dataclass(frozen=True)
class _Processor:
    """A processor of transformers as a `Transform`."""

    processor: Any
    sizes: dict[str, dict[str, int]]

    def __call__(self, image: Image.Image | Tensor) -> Tensor:
        if isinstance(image, Tensor):
            image = 255 * image
        return self.processor(image, return_tensors="pt", **self.sizes)["pixel_values"][0]
