"""The features of the releases up to 0.6.0, for what they stored and certified. Never change them.

Pickles name these classes and their attributes.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from pyro_pacbnn.nets.backbones.base import Backbone, library
from pyro_pacbnn.nets.backbones.language import USUAL_LENGTH, LanguageBackbone, pad_on_the_right
from pyro_pacbnn.nets.backbones.locations import Location
from pyro_pacbnn.nets.backbones.vision import (
    VisionBackbone,
    pooled,
    timm_model,
    transformers_parts,
)
from pyro_pacbnn.nets.backbones.weights import whole_model
from pyro_pacbnn.tables.read.pixels import FULL_DEPTH


class ImageBackbone(VisionBackbone):
    """Stretches the whole image to a square."""

    is_earlier = True
    bits = FULL_DEPTH

    def __init__(self, location: Location, side: int | None) -> None:
        Backbone.__init__(self, location.name, location.commit)
        if location.for_timm:
            self.model = timm_model(location)
            config = self.model.pretrained_cfg
            self.side = side or config["input_size"][-1]
            self.mean = config["mean"]
            self.std = config["std"]
        else:
            self.model, processor = transformers_parts(location)
            size = dict(getattr(processor, "crop_size", None) or processor.size)
            self.side = side or size.get("height") or size["shortest_edge"]
            self.mean = processor.image_mean
            self.std = processor.image_std
        self.freeze()

    def of_each(self, images: Iterable[Tensor]) -> Tensor:
        device = next(self.parameters()).device
        return self(torch.cat([self._stretched(image[None].to(device)) for image in images]))

    def forward(self, images: Tensor) -> Tensor:
        batch = self._stretched(images)
        mean = batch.new_tensor(self.mean).view(-1, 1, 1)
        std = batch.new_tensor(self.std).view(-1, 1, 1)
        return pooled(self.model((batch - mean) / std))

    def _stretched(self, images: Tensor) -> Tensor:
        images = images if images.is_floating_point() else images / 255
        if images.shape[2:] != (self.side, self.side):
            images = functional.interpolate(images, self.side, mode="bicubic", antialias=True)
        return images.clamp(0, 1).expand(-1, 3, -1, -1)


class TextBackbone(LanguageBackbone):
    """Averages the last layer over at most 512 tokens."""

    is_earlier = True

    def __init__(self, location: Location) -> None:
        super().__init__(location.name, location.commit)
        transformers = library("transformers")
        model = whole_model(transformers.AutoModel, location)
        self.model = model.get_encoder() if model.config.is_encoder_decoder else model
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(
            location.source, **location.options
        )
        pad_on_the_right(self.tokenizer)
        positions = getattr(self.model.config, "max_position_embeddings", None) or USUAL_LENGTH
        self.most_tokens = min(self.tokenizer.model_max_length, positions, USUAL_LENGTH)
        self.freeze()

    def tokenize(self, texts: Sequence[str]) -> dict[str, Tensor]:
        tokens = self.tokenizer(
            [text or " " for text in texts],
            padding=True,
            truncation=True,
            max_length=self.most_tokens,
            return_tensors="pt",
        )
        return {name: tokens[name] for name in ("input_ids", "attention_mask")}

    def of_tokens(self, tokens: dict[str, Tensor]) -> Tensor:
        mask = tokens["attention_mask"]
        states = self.model(input_ids=tokens["input_ids"], attention_mask=mask).last_hidden_state
        mask = mask.unsqueeze(-1).to(states)
        return (states * mask).sum(1) / mask.sum(1).clamp_min(1)
