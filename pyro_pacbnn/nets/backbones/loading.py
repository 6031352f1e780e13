"""From a name to a backbone, or to an error that names the cause."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from pyro_pacbnn._checks import require_count
from pyro_pacbnn._guard import in_full_precision
from pyro_pacbnn._random import seeded
from pyro_pacbnn.nets.backbones import earlier, language, vision
from pyro_pacbnn.nets.backbones.base import Backbone, BackboneError, library
from pyro_pacbnn.nets.backbones.locations import Location, locate
from pyro_pacbnn.wording import first_line


class UnknownRevisionError(BackboneError):
    """The Hub has the model, but not at this revision."""


def backbone(
    name: str | Path,
    *,
    image_size: int | None = None,
    revision: str | None = None,
    earlier: bool = False,
) -> Any:
    """A frozen pretrained network that turns each image or text into `.width` numbers.

    One for images takes [N, C, H, W], as bytes or as floats from 0 to 1. One for text takes the
    dict that its `tokenize(texts)` gives. The model's own library prepares both. No code that
    comes with a model is ever run. `save` stores its name and a hash in place of its weights, as
    long as they are unchanged.

    Args:
        name: A model on the Hugging Face Hub, a model of timm, or a local folder of either kind.
        image_size: The side at which the model sees images. By default it is the model's own.
        revision: A commit, tag or branch on the Hub, which `NAME@REVISION` also gives. The result
            has the commit as `.revision`.
        earlier: Prepare the inputs by hand, as for a stored checkpoint that asks for this.

    Raises:
        ValueError: If it cannot be loaded, or its features are random or of no use.
    """
    if image_size is not None:
        require_count("image_size", image_size)
    return load_backbone(str(name), image_size, revision, is_earlier=earlier)


@in_full_precision()
def load_backbone(
    name: str, side: int | None, revision: str | None, *, is_earlier: bool
) -> Backbone:
    """With `is_earlier`, it has the features of the releases up to 0.6.0."""
    with _explained(name), seeded(0, "backbone"):
        location = locate(name, revision)
        if location.for_timm:
            model = _for_images(location, side, is_earlier)
        else:
            with _quietly(library("transformers").logging):
                if _reads_images(location):
                    model = _for_images(location, side, is_earlier)
                else:
                    model = _for_text(location, is_earlier)
        if not is_earlier:
            model.require_usable()
    return model


def _for_images(location: Location, side: int | None, is_earlier: bool) -> Backbone:
    if is_earlier:
        return earlier.ImageBackbone(location, side)
    load = vision.from_timm if location.for_timm else vision.from_transformers
    return load(location, side)


def _for_text(location: Location, is_earlier: bool) -> Backbone:
    if is_earlier:
        return earlier.TextBackbone(location)
    library("sentence_transformers", "transformers")
    return language.from_sentence_transformers(location)


def _reads_images(location: Location) -> bool:
    transformers = library("transformers")
    config = transformers.AutoConfig.from_pretrained(location.source, **location.options)
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config, trust_remote_code=False)
    reads = getattr(model, "vision_model", model).main_input_name
    if reads not in ("pixel_values", "input_ids"):
        raise BackboneError(f"{location.name} is a model of neither images nor text.")
    return bool(reads == "pixel_values")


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
        kinds = _kinds_behind(error)
        if "RevisionNotFoundError" in kinds:
            raise UnknownRevisionError(
                f"Cannot load the backbone {name}: the Hugging Face Hub has no such revision of it."
            ) from error
        raise BackboneError(f"Cannot load the backbone {name}: {_cause(error, kinds)}.") from error


def _kinds_behind(error: BaseException) -> set[str]:
    """The classes of an error and of its causes, since the libraries wrap those of the Hub."""
    link: BaseException | None = error
    kinds: set[str] = set()
    while link is not None:
        kinds |= {kind.__name__ for kind in type(link).__mro__}
        link = link.__cause__ or link.__context__
    return kinds


def _cause(error: BaseException, kinds: set[str]) -> str:
    """A failure in plain words."""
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
            "serve it. Check the name, any revision and the network, or name a folder with it"
        )
    return first_line(error)
