"""Stored models, and the tensor files that hold them."""

from pyro_pacbnn.storage.models import load, save

__all__ = ["load", "save"]
