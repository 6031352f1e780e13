"""The choice of the fastest step that is right for a model."""

from torch import Tensor

from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.overrides import is_overridden
from pyro_pacbnn.training.fast_step import FastStep
from pyro_pacbnn.training.flat_guides import FlatFactorised, flatten
from pyro_pacbnn.training.graphed_step import GraphedStep, may_use_graphs
from pyro_pacbnn.training.kl_terms import plan_penalties
from pyro_pacbnn.training.objectives import Objective
from pyro_pacbnn.training.steps import Step, StockStep, TracedStep


def build_step(
    bnn: BNN, objective: Objective, estimator: str, x: Tensor, keeps_memory: bool = False
) -> Step:
    """The step for batches like `x`.

    `keeps_memory` says that the optimiser updates each parameter where it lies, as a CUDA graph
    needs.
    """
    if is_overridden(bnn):
        return StockStep(bnn, objective, "weights", x)
    guide = None if objective.sampled_kl else flatten(bnn.variational)
    plan = plan_penalties(bnn) if guide else None
    if guide is None or plan is None:
        return TracedStep(bnn, objective, estimator, x)
    is_capturable = keeps_memory and not isinstance(guide, FlatFactorised)
    kind = GraphedStep if is_capturable and may_use_graphs(bnn, objective) else FastStep
    return kind(bnn, objective, estimator, x, guide, plan)
