"""One torch optimiser behind Pyro's interface, with a learning rate for each layer."""

import math
from collections.abc import Callable, Iterable
from itertools import groupby
from typing import Any, TypeAlias

import torch
from pyro.optim import PyroOptim
from torch import Tensor
from torch.nn import functional

from pyro_pacbnn._private_names import unconstrained_name
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.dry_run import noise_parameters
from pyro_pacbnn.model.guides.guide_init import spread
from pyro_pacbnn.model.guides.mean_field import MeanField
from pyro_pacbnn.model.initialisation import fan_ins
from pyro_pacbnn.training.muon import Muon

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
# The size, under whitening, of a parameter that has no prior scale of its own.
_PLAIN_UNIT = 0.1
# A noise scale must follow residuals that shrink by orders of magnitude. So it takes long steps,
# and soon forgets the huge gradients of the first ones.
_NOISE_UNIT = 10.0
_NOISE_BETAS = (0.5, 0.7)
_FLUSH_INTERVAL = 128


def _half_cosine(done: float) -> float:
    return 0.5 * (1 + math.cos(math.pi * done))


def _noise_latents(bnn: BNN) -> list[str]:
    """Not the layers of a network that gives the noise: those are weights like any others."""
    return [
        n
        for n in bnn.nuisance_latents
        if n in bnn.own_latents or not bnn.latents[n].is_real or "." not in n
    ]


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
    ) -> None:
        self.parameters = [p for p in bnn.parameters() if p.requires_grad and p.numel()]
        if not self.parameters:
            raise ValueError("there is nothing to train: every parameter is frozen")
        self.views: list[tuple[Tensor, Tensor, slice]] = []
        self.steps = 0
        if callable(kind):
            if lr is not None or weight_decay:
                raise ValueError("with an optimizer of your own, set lr and weight_decay in it")
            self.inner = kind(list(self.parameters))
        else:
            kind = "adam" if kind == "auto" and lr is not None else kind
            lr = lr or default_lr or DEFAULT_RATES[kind]
            groups = self._groups(bnn, kind, lr, weight_decay)
            fused = bnn.device.type in ("cpu", "cuda")
            if kind == "sgd":
                self.inner = torch.optim.SGD(groups, momentum=0.9, fused=fused)
            elif kind == "muon":
                self.inner = Muon(groups, lr)
            else:
                adam = torch.optim.AdamW if kind == "adamw" else torch.optim.Adam
                self.inner = adam(groups, fused=fused)
        self.peak_rates = [group["lr"] for group in self.inner.param_groups]
        self.lr = lr or self.peak_rates[0]
        self.clear_gradients()

    def _groups(self, bnn: BNN, kind: str, lr: float, weight_decay: float) -> list[dict[str, Any]]:
        """torch's parameter groups: one for each learning rate and weight decay."""
        is_whitened = kind in ("auto", "whitened-adam")
        decayed = {id(parameter) for parameter in bnn.net.parameters()}
        noise = set(map(id, noise_parameters(bnn)))
        means_of_noise = [
            unconstrained_name(f"variational.inner.locs.{name}") for name in _noise_latents(bnn)
        ]
        groups: dict[tuple[float, float, bool], list[Tensor]] = {}
        for name, parameter in bnn.named_parameters():
            if not (parameter.requires_grad and parameter.numel()):
                continue
            decay = weight_decay if id(parameter) in decayed else 0.0
            parts: list[tuple[float, Tensor]] = [(1.0, parameter)]
            if is_whitened and name == "variational.loc":
                parts = self._views_by_unit(bnn, is_capped=kind == "auto")
            elif is_whitened and (id(parameter) in noise or name in means_of_noise):
                parts = [(_NOISE_UNIT, parameter)]
            elif is_whitened and (name.startswith("net.") or "scale" not in name):
                parts = [(_PLAIN_UNIT, parameter)]
            for unit, tensor in parts:
                is_noise = unit == _NOISE_UNIT and bnn.observer is not None
                groups.setdefault((lr * unit, decay, is_noise), []).append(tensor)
        return [
            {"params": tensors, "lr": rate, "weight_decay": decay}
            | ({"betas": _NOISE_BETAS} if is_noise else {})
            for (rate, decay, is_noise), tensors in groups.items()
        ]

    def _views_by_unit(self, bnn: BNN, is_capped: bool) -> list[tuple[float, Tensor]]:
        """Pieces of the flat mean vector, each with its prior's scale."""
        guide = bnn.variational
        priors = bnn.fixed_priors() or {}
        fan_in = fan_ins(bnn.net)
        assert isinstance(guide, MeanField)

        def unit(name: str) -> float:
            if name in _noise_latents(bnn):
                return _NOISE_UNIT
            fallback = _PLAIN_UNIT if name in bnn.sites else 1.0
            width = spread(priors.get(name)) if bnn.latents[name].is_real else None
            # Under a vague prior, weights still stay near the size that keeps a signal alive.
            cap = 2 / math.sqrt(fan_in[name]) if is_capped and name in bnn.sites else math.inf
            return float(f"{min(width or fallback, cap):.3g}")

        parts = []
        start = 0
        for size, names in groupby(bnn.latents, key=unit):
            span = slice(start, start + sum(bnn.latents[n].free_shape.numel() for n in names))
            view = guide.loc.data[span]
            self.views.append((view, guide.loc, span))
            parts.append((size, view))
            start = span.stop
        return parts

    @property
    def works_in_place(self) -> bool:
        """Whether it is known to leave each parameter in its memory. A user's class may not."""
        return type(self.inner).__module__.startswith(("torch.optim.", "pyro_pacbnn."))

    def scale_rates(self, factor: float) -> None:
        """Set each learning rate to this share of its peak."""
        for group, peak in zip(self.inner.param_groups, self.peak_rates, strict=True):
            group["lr"] = peak * factor

    def __call__(self, params: Iterable[Tensor], *args: object, **kwargs: object) -> None:
        for view, whole, span in self.views:
            view.grad = None if whole.grad is None else whole.grad[span]
        if self.works_in_place:
            self.inner.step()
        else:
            self._step_back_into_place()
        self.clear_gradients()
        self.steps += 1
        if self.steps % _FLUSH_INTERVAL == 0:
            self._flush_momenta()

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
        return {
            f"{index}.{key}": torch.as_tensor(value)
            for index, state in self.inner.state_dict()["state"].items()
            for key, value in state.items()
            if value is not None
        } | {"steps": torch.tensor(self.steps)}

    def set_state(self, state_dict: dict[str, Tensor]) -> None:
        states: dict[int, dict[str, Tensor]] = {}
        for name, value in state_dict.items():
            index, _, key = name.partition(".")
            if key:
                states.setdefault(int(index), {})[key] = value
        self.inner.load_state_dict(self.inner.state_dict() | {"state": states})
        self.steps = int(state_dict["steps"])
