"""Pretrained networks by name, as frozen maps from an image or a text to one vector."""

import copy
import hashlib
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from pyro_pacbnn._guard import in_full_precision
from pyro_pacbnn._random import seeded
from pyro_pacbnn.wording import first_line

_MOST_TOKENS = 512


class BackboneError(ValueError):
    """A pretrained network cannot be found, loaded or used."""


class Backbone(nn.Module):
    """What `backbone` returns. It is frozen, and stays in evaluation mode.

    Attributes:
        name: As it was asked for.
        width: The length of the vector that it gives for each example.
        checksum: The SHA-256 of its weights as they were loaded.
    """

    width: int

    def __init__(self, name: str, model: nn.Module) -> None:
        super().__init__()
        self.name = name
        self.model = model.float().requires_grad_(False)
        self.checksum = self.current_checksum()
        self.eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def current_checksum(self) -> str:
        """The SHA-256 of its weights as they are now.

        Names and order are left out, as the libraries change them between releases.
        """
        tensors = (t.detach().cpu().float().contiguous() for t in self.model.state_dict().values())
        parts = sorted({hashlib.sha256(t.reshape(-1).numpy().data).digest() for t in tensors})
        return hashlib.sha256(b"".join(parts)).hexdigest()

    def sample_outputs(self) -> Tensor:
        """Its vector for one fixed input, which shows a change in the code around the weights."""
        raise NotImplementedError


class ImageBackbone(Backbone):
    """Takes grey or RGB images [N, C, H, W] with pixels from 0 to 1, and resizes them whole."""

    def __init__(
        self, name: str, model: nn.Module, side: int, mean: Sequence[float], std: Sequence[float]
    ) -> None:
        super().__init__(name, model)
        self.side = side
        self.mean = mean
        self.std = std
        self.width = len(self.sample_outputs())

    def resized(self, images: Tensor) -> Tensor:
        """The images as the model takes them: square, in three channels, from 0 to 1."""
        if images.ndim != 4 or images.shape[1] not in (1, 3):
            raise ValueError(f"it takes images [N, 1 or 3, H, W], not {list(images.shape)}")
        images = images if images.is_floating_point() else images / 255
        if images.shape[2:] != (self.side, self.side):
            images = functional.interpolate(images, self.side, mode="bicubic", antialias=True)
        return images.clamp(0, 1).expand(-1, 3, -1, -1)

    def forward(self, images: Tensor) -> Tensor:
        images = self.resized(images)
        mean = images.new_tensor(self.mean).view(-1, 1, 1)
        std = images.new_tensor(self.std).view(-1, 1, 1)
        outputs = self.model((images - mean) / std)
        if isinstance(outputs, Tensor):
            return outputs
        states = outputs.last_hidden_state
        if states.ndim == 4:
            return states.mean((2, 3))
        # A vision transformer: its class token, and the mean of its patches.
        return torch.cat([states[:, 0], states[:, 1:].mean(1)], 1)

    @torch.no_grad()
    def sample_outputs(self) -> Tensor:
        image = torch.linspace(0, 40, 3 * 24 * 32).sin().square().view(1, 3, 24, 32)
        return self(image.to(next(self.parameters())))[0].cpu()


class TextBackbone(Backbone):
    """Takes what `tokenize` gives, and averages the last layer over the real tokens."""

    def __init__(self, name: str, model: Any, tokenizer: Any) -> None:
        super().__init__(name, model)
        tokenizer.padding_side = "right"
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        positions = getattr(model.config, "max_position_embeddings", None) or _MOST_TOKENS
        self.tokenizer = tokenizer
        self.most_tokens = min(tokenizer.model_max_length, positions, _MOST_TOKENS)
        self.width = len(self.sample_outputs())

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo[id(self.tokenizer)] = self.tokenizer  # It is large, and no part of the network.
        twin = type(self).__new__(type(self))
        memo[id(self)] = twin
        twin.__setstate__(copy.deepcopy(vars(self), memo))
        return twin

    def tokenize(self, texts: Sequence[str]) -> dict[str, Tensor]:
        """Inputs for `forward`. A text beyond `most_tokens` is cut there."""
        tokens = self.tokenizer(
            [text or " " for text in texts],  # Some tokenizers give nothing for an empty text.
            padding=True,
            truncation=True,
            max_length=self.most_tokens,
            return_tensors="pt",
        )
        return {name: tokens[name] for name in ("input_ids", "attention_mask")}

    def token_checksum(self) -> str:
        """A hash that changes with the vocabulary, and with where a long text is cut."""
        cut = self.most_tokens, self.tokenizer.truncation_side
        described = json.dumps([cut, self.tokenizer.get_vocab()], sort_keys=True)
        return hashlib.sha256(described.encode()).hexdigest()

    def uncut_tokens(self, texts: Sequence[str]) -> Iterator[list[int]]:
        """Yield all the tokens of each text, however long it is."""
        for start in range(0, len(texts), 1024):
            chunk = list(texts[start : start + 1024])
            yield from self.tokenizer(chunk, verbose=False)["input_ids"]

    def lengths(self, texts: Sequence[str]) -> list[int]:
        """How many tokens each text has before it is cut."""
        return [len(tokens) for tokens in self.uncut_tokens(texts)]

    def forward(self, input_ids: Any, attention_mask: Tensor | None = None) -> Tensor:
        if attention_mask is None:  # As the first layer of an `nn.Sequential` it gets the dict.
            attention_mask = input_ids["attention_mask"]
            input_ids = input_ids["input_ids"]
        states = self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        mask = attention_mask.unsqueeze(-1).to(states)
        return (states * mask).sum(1) / mask.sum(1).clamp_min(1)

    @torch.no_grad()
    def sample_outputs(self) -> Tensor:
        device = next(self.parameters()).device
        tokens = self.tokenize(["A Fixed sentence, with 12 words or fewer: café!"])
        return self(**{name: part.to(device) for name, part in tokens.items()})[0].cpu()


@in_full_precision()
def backbone(name: str | Path, *, image_size: int | None = None) -> Any:
    """A frozen pretrained network that turns each image or text into `.width` numbers.

    One for images takes [N, C, H, W] with pixels from 0 to 1. One for text takes the dict that its
    `tokenize(texts)` gives. No code that comes with a model is ever run. `save` stores its name
    and a hash in place of its weights, as long as they are unchanged.

    Args:
        name: A model on the Hugging Face Hub, a model of timm, or a local folder of either kind.
        image_size: The side that images are resized to. By default it is the model's own.
    """
    name = str(name)
    folder = Path(name).expanduser()
    if not folder.is_dir() and (folder.exists() or name.startswith(("/", ".", "~"))):
        raise BackboneError(f"There is no folder {name}. Name a model's folder, and not a file.")
    if folder.is_dir() and not (folder / "config.json").is_file():
        raise BackboneError(f"The folder {name} holds no model: it lacks config.json.")
    with _explained(name), seeded(0, "backbone"):
        if folder.is_dir():
            config = json.loads((folder / "config.json").read_bytes())
            if "pretrained_cfg" in config:
                return _from_timm(name, f"local-dir:{folder}", image_size)
            return _from_transformers(name, str(folder), image_size)
        if name.startswith("timm/"):
            return _from_timm(name, f"hf-hub:{name}", image_size)
        if "/" not in name and find_spec("timm") and import_module("timm").is_model(name):
            return _from_timm(name, name, image_size)
        return _from_transformers(name, name, image_size)


def _extra(package: str) -> ModuleType:
    """An optional package, or an error that says how to install it."""
    if not find_spec(package):
        raise BackboneError(f'This backbone needs {package}: pip install "pyro-pacbnn[{package}]".')
    return import_module(package)


def _from_timm(name: str, source: str, side: int | None) -> ImageBackbone:
    model = _extra("timm").create_model(source, pretrained=True, num_classes=0)
    config = model.pretrained_cfg
    return ImageBackbone(
        name, model, side or config["input_size"][-1], config["mean"], config["std"]
    )


def _from_transformers(name: str, source: str, side: int | None) -> Backbone:
    library = _extra("transformers")
    with _quietly(library.logging):
        model, report = library.AutoModel.from_pretrained(
            source, trust_remote_code=False, output_loading_info=True
        )
        # A pooler is never used here, and a classifier's file often lacks it.
        absent = [key for key in report["missing_keys"] if "pooler" not in key]
        if absent:
            raise BackboneError(f"The files of {name} lack weights, such as {absent[0]}.")
        if getattr(model, "pooler", None) is not None:
            model.pooler.apply(_blank)
        model = getattr(model, "vision_model", model)
        if model.main_input_name == "pixel_values":
            settings = library.AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
            size = dict(getattr(settings, "crop_size", None) or settings.size)
            side = side or size.get("height") or size["shortest_edge"]
            return ImageBackbone(name, model, side, settings.image_mean, settings.image_std)
        if model.main_input_name != "input_ids":
            raise BackboneError(f"{name} is a model of neither images nor text.")
        tokenizer = library.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    is_two_part = model.config.is_encoder_decoder
    return TextBackbone(name, model.get_encoder() if is_two_part else model, tokenizer)


def _blank(layer: nn.Module) -> None:
    """Zero a layer's parameters, so that random values in an unused one change no checksum."""
    for parameter in layer.parameters(recurse=False):
        nn.init.zeros_(parameter)


@contextmanager
def _quietly(logging: ModuleType) -> Iterator[None]:
    """Silence transformers, which would list a classifier's unused weights as unexpected."""
    level = logging.get_verbosity()
    has_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if has_bars and not sys.stderr.isatty():
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if has_bars:
            logging.enable_progress_bar()


@contextmanager
def _explained(name: str) -> Iterator[None]:
    """Turn any failure to load a backbone into a `BackboneError` that names the cause."""
    try:
        yield
    except BackboneError:
        raise
    except Exception as error:
        raise BackboneError(f"Cannot load the backbone {name}: {_cause(error)}.") from error


def _cause(error: BaseException) -> str:
    """A failure in plain words, from the classes of the Hub's errors, which the libraries wrap."""
    link: BaseException | None = error
    kinds: set[str] = set()
    while link is not None:
        kinds |= {kind.__name__ for kind in type(link).__mro__}
        link = link.__cause__ or link.__context__
    if "trust_remote_code" in str(error):
        return "it comes with code of its own, which is never run. Choose another model"
    if kinds & {"RepositoryNotFoundError", "RemoteEntryNotFoundError", "HFValidationError"}:
        return (
            "there is no such folder, and the Hugging Face Hub has no such model that you may "
            "read. Check the spelling, which is OWNER/MODEL, or log in for a private one"
        )
    if kinds & {"LocalEntryNotFoundError", "OfflineModeIsEnabled"}:
        return (
            "it is not on this computer, and the Hugging Face Hub cannot be reached or does not "
            "serve it. Check the name and the network, or name a folder that holds the model"
        )
    return first_line(error)
