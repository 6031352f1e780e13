"""Checks that mean something for a guide. R-hat is not among them: its draws are independent."""

from pyro_pacbnn.report.diagnostics.by_layer import layers
from pyro_pacbnn.report.diagnostics.importance import GuideCheck, LeaveOneOut, guide_k, loo

__all__ = ["GuideCheck", "LeaveOneOut", "guide_k", "layers", "loo"]
