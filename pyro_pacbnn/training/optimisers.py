"""One torch optimiser behind Pyro's interface, with a learning rate for each layer."""

import math
from collections.abc import Callable, Iterable
from itertools import compress
from typing import Any, TypeAlias

import torch
from pyro.optim import PyroOptim
from torch import Tensor
from torch.nn import functional

from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.storage.migrations import training_defaults
from pyro_pacbnn.training.muon import Muon
from pyro_pacbnn.training.whitening import (
    SPREAD_BETAS,
    Betas,
    Piece,
    Whitening,
    pieces_by_name,
    trainable,
)

OptimiserFactory: TypeAlias = Callable[[list[Tensor]], torch.optim.Optimizer]

DEFAULT_RATES = {
    "auto": 0.02,
    "whitened-adam": 0.02,
    "adam": 1e-3,
    "adamw": 1e-3,
    "sgd": 0.01,
    "muon": 0.01,
}
SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "cosine": lambda done: _half_cosine(done),
    "one-cycle": lambda done: min(0.04 + done / 0.15, _half_cosine(max(0, done - 0.15) / 0.85)),
}
_STEPS_BETWEEN_MEASUREMENTS = 32
# A step within this factor of the wanted one is left alone, which spares a pass over the tensor.
_CLOSE_ENOUGH = 2.0
_FLUSH_INTERVAL = 128


def _half_cosine(done: float) -> float:
    return 0.5 * (1 + math.cos(math.pi * done))


class Optimiser(PyroOptim):
    """Steps all of a BNN's parameters at once, whichever ones SVI saw.

    Pyro's own makes an optimiser for each tensor, and keys its state by the global store.
    """

    def __init__(
        self,
        bnn: BNN,
        kind: str | OptimiserFactory,
        lr: float | None,
        weight_decay: float,
        default_lr: float | None = None,
        checkpoint_format: int = 3,
        spread_interval: int = 1,
    ) -> None:
        self.bnn = bnn
        self.parameters = list(trainable(bnn).values())
        if not self.parameters:
            raise ValueError("there is nothing to train: every parameter is frozen")
        self.kind = "adam" if kind == "auto" and lr is not None else kind
        self.weight_decay = weight_decay
        self.steps = 0
        self.spreads_rest = False
        self.measuring_interval = _STEPS_BETWEEN_MEASUREMENTS * spread_interval
        self.whitening: Whitening | None = None
        # For a piece whose elements need other steps than its unit, the factor of each.
        self.stretches: dict[int, Tensor] = {}
        self.pieces = [Piece(parameter, 1.0) for parameter in self.parameters]
        if callable(self.kind) and (lr is not None or weight_decay):
            raise ValueError("with an optimizer of your own, set lr and weight_decay in it")
        self.lr = 0.0 if callable(self.kind) else lr or default_lr or DEFAULT_RATES[self.kind]
        if self.kind in ("auto", "whitened-adam"):
            if training_defaults(checkpoint_format).measures_steps:
                self.whitening = Whitening(bnn, self.kind == "auto")
                self.pieces = self.whitening.pieces()
            else:
                self.pieces = pieces_by_name(bnn, self.kind == "auto")
        self.ceilings = self.whitening.ceilings() if self.whitening else []
        self._build()
        self.lr = self.lr or self.peak_rates[0]
        self.clear_gradients()

    def _build(self) -> None:
        self.tensors = [
            piece.parameter if piece.span is None else piece.of(piece.parameter.data)
            for piece in self.pieces
        ]
        fused = self.bnn.device.type in ("cpu", "cuda")
        if callable(self.kind):
            self.inner = self.kind(list(self.parameters))
        elif self.kind == "sgd":
            self.inner = torch.optim.SGD(self._groups(), momentum=0.9, fused=fused)
        elif self.kind == "muon":
            self.inner = Muon(self._groups(), self.lr)
        else:
            adam = torch.optim.AdamW if self.kind == "adamw" else torch.optim.Adam
            self.inner = adam(self._groups(), fused=fused)
        self.peak_rates = [group["lr"] for group in self.inner.param_groups]

    def _groups(self) -> list[dict[str, Any]]:
        """torch's parameter groups: one for each learning rate and weight decay."""
        decayed = set(map(id, self.bnn.net.parameters()))
        if self.whitening:
            decayed -= self.whitening.in_prior
        groups: dict[tuple[float, float, Betas | None], list[Tensor]] = {}
        for piece, tensor in zip(self.pieces, self.tensors, strict=True):
            decay = self.weight_decay if id(piece.parameter) in decayed else 0.0
            groups.setdefault((self.lr * piece.unit, decay, piece.betas), []).append(tensor)
        return [
            {"params": tensors, "lr": rate, "weight_decay": decay}
            | ({"betas": betas} if betas else {})
            for (rate, decay, betas), tensors in groups.items()
        ]

    @property
    def works_in_place(self) -> bool:
        """Whether it is known to leave each parameter in its memory. A user's class may not."""
        return type(self.inner).__module__.startswith(("torch.optim.", "pyro_pacbnn."))

    def scale_rates(self, factor: float, of_spreads: float = 1.0) -> None:
        """Set each learning rate to this share of its peak.

        Those of the guide's spreads get a further factor. At 0 they skip the step.
        """
        self.spreads_rest = of_spreads == 0
        for group, peak in zip(self.inner.param_groups, self.peak_rates, strict=True):
            is_spread = group.get("betas") == SPREAD_BETAS
            group["lr"] = peak * factor * (of_spreads if is_spread else 1.0)

    def __call__(self, params: Iterable[Tensor], *args: object, **kwargs: object) -> None:
        for piece, tensor in zip(self.pieces, self.tensors, strict=True):
            if piece.span is not None:
                whole = piece.parameter.grad
                tensor.grad = None if whole is None else piece.of(whole)
            if self.spreads_rest and piece.betas == SPREAD_BETAS:
                tensor.grad = None
        if self.whitening and self.steps % self.measuring_interval == 0:
            self._measure(self.whitening)
        stretched = (index for index in self.stretches if self.tensors[index].grad is not None)
        before = {index: self.tensors[index].data.clone() for index in stretched}
        if self.works_in_place:
            self.inner.step()
        else:
            self._step_back_into_place()
        for index, start in before.items():
            after = self.tensors[index].data
            torch.lerp(start, after, self.stretches[index], out=after)
        for values, ceiling in self.ceilings:
            values.clamp_max_(ceiling)
        self.clear_gradients()
        self.steps += 1
        if self.steps % _FLUSH_INTERVAL == 0:
            self._flush_momenta()

    @torch.no_grad()
    def _measure(self, whitening: Whitening) -> None:
        """Fit the guide's steps to where it now is."""
        wanted = whitening.wanted(self.steps)
        stretches = {
            index: piece.of(wanted[id(piece.parameter)]) / piece.unit
            for index, piece in enumerate(self.pieces)
            if id(piece.parameter) in wanted
        }
        if stretches:
            ends = torch.stack([torch.stack(torch.aminmax(s)) for s in stretches.values()])
            is_needed = (ends.log().abs().amax(1) > math.log(_CLOSE_ENOUGH)).tolist()
            self.stretches = dict(compress(stretches.items(), is_needed))

    def _step_back_into_place(self) -> None:
        """After `p.data = ...`, the fast step would go on reading the memory that p has left."""
        homes = [parameter.data for parameter in self.parameters]
        self.inner.step()
        for parameter, home in zip(self.parameters, homes, strict=True):
            if parameter.data_ptr() != home.data_ptr():
                parameter.data = home.copy_(parameter.data)

    def clear_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def _flush_momenta(self) -> None:
        """The momentum of a dead unit decays into denormals, on which a CPU crawls."""
        for state in self.inner.state.values():
            for key in ("exp_avg", "momentum_buffer"):
                if isinstance(momentum := state.get(key), Tensor):
                    momentum.copy_(functional.hardshrink(momentum, 1e-25))

    def get_state(self) -> dict[str, Tensor]:
        state = {
            f"{index}.{key}": torch.as_tensor(value)
            for index, values in self.inner.state_dict()["state"].items()
            for key, value in values.items()
            if value is not None
        }
        if self.whitening:
            units = [piece.unit for piece in self.pieces]
            state["units"] = torch.tensor(units, dtype=torch.float64)
            state |= {f"stretch:{index}": stretch for index, stretch in self.stretches.items()}
        return state | {"steps": torch.tensor(self.steps)}

    def set_state(self, state_dict: dict[str, Tensor]) -> None:
        if self.whitening:  # The units were measured where the run began.
            pairs = zip(self.pieces, state_dict["units"].tolist(), strict=True)
            self.pieces = [piece._replace(unit=unit) for piece, unit in pairs]
            self._build()
        states: dict[int, dict[str, Tensor]] = {}
        for name, value in state_dict.items():
            index, _, key = name.partition(".")
            if key:
                states.setdefault(int(index), {})[key] = value
            elif name.startswith("stretch:"):
                self.stretches[int(name.removeprefix("stretch:"))] = value.to(self.bnn.device)
        self.inner.load_state_dict(self.inner.state_dict() | {"state": states})
        self.steps = int(state_dict["steps"])
