"""The fast step as a CUDA graph: one launch in place of a hundred.

A replay repeats kernels and runs no Python. So only steps made of torch's code and ours are
captured, and the numbers that change from step to step are read from the device. The optimiser
stays outside the graph, with its schedule and its state.
"""

import os
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from pyro_pacbnn._private_names import (
    has_global_hooks,
    has_gradient_hooks,
    has_hooks,
    is_stock_function,
)
from pyro_pacbnn.certificates.losses.base import SHIPPED
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.pyro_models.likelihood_runner import Observation
from pyro_pacbnn.model.tensors import all_tensors
from pyro_pacbnn.training import cuda_graphs
from pyro_pacbnn.training.fast_step import FastStep
from pyro_pacbnn.training.flat_guides import FlatGuide
from pyro_pacbnn.training.kl_terms import Plan
from pyro_pacbnn.training.objectives import CertificateObjective, Objective

# A capture costs a few steps, which a shape of batch that seldom comes would not repay.
_USES_BEFORE_CAPTURE = 3
_MOST_GRAPHS = 6
_KNOWN_LAYERS = ("torch.nn.modules.", "pyro_pacbnn.")


def may_use_graphs(bnn: BNN, objective: Objective) -> bool:
    """Whether the model is on a GPU, and no code of the user's runs in its step."""
    if bnn.device.type != "cuda" or os.environ.get("PACBNN_CUDA_GRAPHS") != "1":
        return False
    return runs_only_known_code(bnn, objective)


def runs_only_known_code(bnn: BNN, objective: Objective) -> bool:
    """A user's code may branch, count its calls or log, and a replay would skip all of that."""
    if isinstance(objective, CertificateObjective) and type(objective.loss) not in SHIPPED.values():
        return False
    if type(bnn) is not BNN or bnn.observer is not None or has_global_hooks():
        return False
    if any(map(has_gradient_hooks, bnn.parameters())):
        return False
    return all(map(_is_known, _layers(bnn)))


def _layers(bnn: BNN) -> list[nn.Module]:
    return [*bnn.net.modules(), *bnn.likelihood.modules()]


def _is_known(layer: nn.Module) -> bool:
    functions = [value for value in vars(layer).values() if callable(value)]
    return (
        type(layer).__module__.startswith(_KNOWN_LAYERS)
        and not isinstance(layer, nn.RNNBase)  # cuDNN moves its weights and keeps its own noise.
        and not has_hooks(layer)
        and all(map(is_stock_function, functions))
    )


def _settings(bnn: BNN) -> list[object]:
    """All that a graph has built in, and that a callback may change between two epochs."""
    attributes = [
        (id(layer), name, id(value) if isinstance(value, Tensor) else repr(value))
        for layer in _layers(bnn)
        for name, value in vars(layer).items()
        if not name.startswith("_")
    ]
    memory = [(tensor.data_ptr(), tensor.requires_grad) for tensor in all_tensors(bnn).values()]
    return [attributes, memory, torch.are_deterministic_algorithms_enabled()]


@dataclass(frozen=True)
class _Results:
    """What a step leaves behind. Each replay overwrites these tensors."""

    data_term: Tensor
    outputs: Tensor
    kl: Tensor
    risk: Tensor | None
    gradients: list[tuple[nn.Parameter, Tensor]]


@dataclass(frozen=True)
class _Graph:
    """A captured step, and the memory that it reads its batch from."""

    x: Tensor
    targets: Tensor
    captured: cuda_graphs.Captured[_Results]


class GraphedStep(FastStep):
    """Replays a graph for each common shape of batch, and runs any other batch eagerly.

    A replay and an eager step run the same kernels on the same noise. So it does not matter which
    steps are replayed, and a resumed run equals an unbroken one.
    """

    def __init__(
        self,
        bnn: BNN,
        objective: Objective,
        estimator: str,
        x: Tensor,
        guide: FlatGuide,
        plan: Plan,
    ) -> None:
        super().__init__(bnn, objective, estimator, x, guide, plan)
        self._graphs: dict[Hashable, _Graph] = {}
        self._uses: Counter[Hashable] = Counter()
        self._settings: list[object] = []
        self._may_capture = False
        self._has_failed = False
        self._is_capturing = False
        self._factor = self.flats.loc.new_zeros(())
        self._done = self.flats.loc.new_zeros(())

    def start_epoch(self) -> None:
        super().start_epoch()
        # A program is a prior of the user's, which runs at each step.
        self._may_capture = self.program is None and runs_only_known_code(self.bnn, self.objective)
        settings = _settings(self.bnn)
        if settings != self._settings or not self._may_capture:
            self.close()
        self._settings = settings

    def close(self) -> None:
        self._graphs.clear()
        self._uses.clear()

    def kl_factor(self) -> Tensor:
        if not self._is_capturing:
            self._factor.fill_(self.objective.kl_factor(self.kl))
        return self._factor

    def write_gradients(self, x: Tensor, targets: Tensor, measures_kl: bool) -> Tensor:
        if isinstance(self.objective, CertificateObjective):
            self._done.fill_(self.objective.done)
        if graph := self._graph_for(x, targets, measures_kl):
            return self._replay(graph, x, targets, measures_kl)
        return self._run(x, targets, measures_kl).data_term

    def _graph_for(self, x: Tensor, targets: Tensor, measures_kl: bool) -> _Graph | None:
        # Several inputs, or the features of a frozen body, come as other types.
        if not self._may_capture or type(x) is not type(targets) or not isinstance(x, Tensor):
            return None
        key = (x.shape, x.stride(), x.dtype, targets.shape, targets.dtype, measures_kl)
        if key not in self._graphs and len(self._graphs) < _MOST_GRAPHS and not self._has_failed:
            self._uses[key] += 1
            if self._uses[key] > _USES_BEFORE_CAPTURE:
                self._capture(key, x.clone(), targets.clone(), measures_kl)
        return self._graphs.get(key)

    def _capture(self, key: Hashable, x: Tensor, targets: Tensor, measures_kl: bool) -> None:
        with self._capturing():
            work = partial(self._run_afresh, x, targets, measures_kl)
            captured = cuda_graphs.capture(work, self.bnn.device)
        if captured is None:
            self._has_failed = True
        else:
            self._graphs[key] = _Graph(x, targets, captured)

    @contextmanager
    def _capturing(self) -> Iterator[None]:
        """A capture is no step of training, so all that its trial run changes is put back."""
        kl = self.kl
        buffers = [(buffer, buffer.clone()) for buffer in self.bnn.net.buffers()]
        self._is_capturing = True
        try:
            yield
        finally:
            self._is_capturing = False
            self.kl = kl
            self.bnn.zero_grad()
            for buffer, before in buffers:
                buffer.copy_(before)

    def _run_afresh(self, x: Tensor, targets: Tensor, measures_kl: bool) -> _Results:
        self.bnn.zero_grad()
        return self._run(x, targets, measures_kl)

    def _run(self, x: Tensor, targets: Tensor, measures_kl: bool) -> _Results:
        """The eager step, with the share of training that has passed read from the device."""
        done = self.objective.done
        self.objective.done = self._done  # type: ignore[assignment]
        try:
            data_term = super().write_gradients(x, targets, measures_kl)
        finally:
            self.objective.done = done
        # Autograd's nodes remember their stream, so none may live on into a capture.
        outputs = self.seen.outputs.detach()
        self.seen = Observation(outputs, outputs, targets)
        gradients = [(p, p.grad) for p in self.bnn.parameters() if p.grad is not None]
        return _Results(data_term, outputs, self.kl, self.objective.risk, gradients)

    def _replay(self, graph: _Graph, x: Tensor, targets: Tensor, measures_kl: bool) -> Tensor:
        graph.x.copy_(x)
        graph.targets.copy_(targets)
        self.kl_factor()
        graph.captured.replay()
        results = graph.captured.result
        for parameter, gradient in results.gradients:
            parameter.grad = gradient
        # The history reads these many steps later.
        outputs = results.outputs.clone()
        self.seen = Observation(outputs, outputs, targets)
        if measures_kl:
            self.kl = results.kl.clone()
        if results.risk is not None:
            self.objective.risk = results.risk.clone()
        return results.data_term
