"""Pretrained networks by name, as frozen maps from an image or a text to one vector."""

from pyro_pacbnn.nets.backbones.loading import backbone

__all__ = ["backbone"]
