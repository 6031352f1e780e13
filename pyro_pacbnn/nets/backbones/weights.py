"""A model of transformers, with no weight that its files lack."""

from typing import Any

from torch import nn

from pyro_pacbnn.nets.backbones.base import BackboneError
from pyro_pacbnn.nets.backbones.locations import Location


def whole_model(kind: Any, location: Location, **options: Any) -> Any:
    """`kind.from_pretrained`, which by itself would fill missing weights with random numbers."""
    model, report = kind.from_pretrained(
        location.source, output_loading_info=True, **location.options, **options
    )
    # A pooler is never used here, and a classifier's file often lacks it.
    absent = sorted(key for key in report["missing_keys"] if "pooler" not in key)
    if absent:
        raise BackboneError(f"The files of {location.name} lack weights, such as {absent[0]}.")
    blank_pooler(model)
    return model


def blank_pooler(model: nn.Module) -> None:
    """So that random values in that unused layer change no checksum."""
    pooler = getattr(model, "pooler", None)
    if pooler is not None:
        for parameter in pooler.parameters():
            nn.init.zeros_(parameter)
