"""The Bayesian neural network."""

import copy
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, TypeAlias

import pyro
import torch
from pyro import poutine
from torch import Tensor, nn

from pyro_pacbnn._guard import with_global_lock
from pyro_pacbnn._random import seeded
from pyro_pacbnn.data.bundles import each
from pyro_pacbnn.data.seen import Seen, Visits
from pyro_pacbnn.model import building, pickles
from pyro_pacbnn.model.arguments import check_arguments, own_likelihood
from pyro_pacbnn.model.forward import calling
from pyro_pacbnn.model.forward.activation_checkpointing import run_with_recomputation
from pyro_pacbnn.model.forward.calling import pack_inputs, with_rows
from pyro_pacbnn.model.forward.recording import Recording
from pyro_pacbnn.model.forward.sequences import run_at
from pyro_pacbnn.model.guides import Guide, GuideFactory, Normals
from pyro_pacbnn.model.likelihoods import Categorical, Likelihood, is_plain
from pyro_pacbnn.model.local_params import announce_param
from pyro_pacbnn.model.priors import Gaussian
from pyro_pacbnn.model.priors.latents import Latent, fixed_priors
from pyro_pacbnn.model.priors.site import Prior
from pyro_pacbnn.model.provenance import marks, record
from pyro_pacbnn.model.provenance.attributes import copy_around
from pyro_pacbnn.model.provenance.fitted_prior import FittedPrior
from pyro_pacbnn.model.provenance.ownership import owned_copy
from pyro_pacbnn.model.pyro_models import pyro_module
from pyro_pacbnn.model.pyro_models.likelihood_runner import (
    Network,
    Observation,
    Observer,
    WithFixedLatents,
)
from pyro_pacbnn.model.pyro_models.pyro_sandbox import Sandbox
from pyro_pacbnn.model.set_up import recomputes, set_up
from pyro_pacbnn.model.tensors import all_tensors, digest

LikelihoodSpec: TypeAlias = Likelihood | Callable[[Tensor], Any] | None
PriorSpec: TypeAlias = Prior | Mapping[str, Prior | None] | FittedPrior | None
DEFAULT_PRIOR = Gaussian(3.0, fan_in=True)
# These are built from one another, so a new value for one would make the others false.
_SET_ONCE = ("prior", "net", "program", "sites", "latents", "provenance")


class BNN(nn.Module):
    """A network, a prior on its weights, a likelihood and a guide.

    It is in evaluation mode except inside `fit`.

    Args:
        net: Any `nn.Module` from a batch of inputs to a batch of outputs, or to an object that has
            them as `.logits`; or a `PyroModule` with
            `PyroSample` priors of its own, whose `forward(x, y=None)` may also sample latents and
            observe `y`. It is copied and never changed. Parameters with `requires_grad=False`
            stay fixed.
        prior: A prior from `priors`, a function of a `priors.Site`, the result of `fit_prior`, or
            a dict from name patterns to priors, where the first match wins. `None` leaves
            parameters deterministic. A `PyroModule` with its own priors takes none. The
            default is N(0, 9 / fan-in), which suits inputs and targets of unit scale.
        likelihood: From `likelihoods`, or a function from the outputs to a distribution. The
            default is the fitted prior's, or else categorical. A network that observes `y` takes
            none. Latents that either samples join the guide at the first batch of inputs.
        guide: `"mean-field"`, `"auto-normal"`, or a function from a Pyro model to a guide.
        init_scale: The guide's first scale. By default, the prior's own where the prior is
            centred on a network, and at most 0.01 elsewhere.
        seed: Seeds the fresh initialisation that a prior may be centred on.

    Attributes:
        sites: The shape of each random weight, by name.
        prior: The prior as it was passed. It cannot be assigned: build another BNN.
        likelihood: The model's own copy of the likelihood.
        columns: The names of the inputs, if it was trained on a DataFrame. Later ones are matched
            by them.
    """

    prior: PriorSpec
    first_net: nn.Module
    slots: dict[str, str]
    frozen_norms: list[str]
    observer: Observer | None
    own_latents: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    gives_predictions = False
    has_default_prior = False
    examined: tuple[Likelihood, Likelihood] | None = None

    @with_global_lock
    def __init__(
        self,
        net: nn.Module,
        prior: PriorSpec = DEFAULT_PRIOR,
        likelihood: LikelihoodSpec = None,
        guide: str | GuideFactory = "mean-field",
        *,
        init_scale: float | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        check_arguments(net, guide, init_scale)
        self.is_hand_written = pyro_module.is_hand_written(net)
        if self.is_hand_written and prior is not DEFAULT_PRIOR and prior is not None:
            raise ValueError("this PyroModule has PyroSample priors of its own: pass no prior")
        vars(self)["prior"] = None if self.is_hand_written else prior
        self.has_default_prior = self.prior is DEFAULT_PRIOR
        self.guide_spec, self.init_scale, self.seed = guide, init_scale, seed

        self.net = owned_copy(net)
        self.has_pyro_modules = pyro_module.silence_pyro(self.net)
        self.program = building.prior_program(self, net)
        self.latents, self.variational, weights = self.build_guide()
        self.sites = {name: value.shape for name, value in weights.items()}
        building.settle_net(self, weights)

        if likelihood is None:
            likelihood = prior.likelihood if isinstance(prior, FittedPrior) else Categorical()
        self.likelihood = own_likelihood(likelihood).to(self.device, self.dtype)
        self.observer = None
        fitted = prior if isinstance(prior, FittedPrior) else None
        self.columns = fitted.columns if fitted else ()
        self.input_form: calling.Form | None = fitted.input_form if fitted else None
        self.provenance = record.record(
            self.net,
            self.outside_the_guide(),
            self.program,
            self.latents,
            self.sites,
            self.centred_on("pretrained"),
            fitted,
            self.likelihood,
        )
        self.eval()
        vars(self)["first_net"] = copy_around(self.net, all_tensors(self.net))
        self._visits = Visits()
        if fitted and self.device.type == "cpu" and fitted.device.type != "cpu":
            self.to(fitted.device)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(pickles.upgraded(state))

    def load_state_dict(self, *arguments: Any, **options: Any) -> Any:
        try:
            return super().load_state_dict(*arguments, **options)
        except RuntimeError as error:
            if not self.is_set_up:
                error.add_note("If the model samples latents of its own, call bnn(x) once first.")
            raise

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SET_ONCE and getattr(self, name, value) is not value:
            self.__delattr__(name)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if name in _SET_ONCE:
            raise AttributeError(
                f"the {name} of a BNN cannot be replaced: its guide, and the examples that a "
                "certificate may count, belong to the one that it was built with. Build a new BNN"
            )
        super().__delattr__(name)

    def build_guide(self) -> tuple[dict[str, Latent], Guide, dict[str, Tensor]]:
        return building.new_guide(self)

    def centred_on(self, kind: str) -> list[str]:
        return [name for name in self.sites if (self.program.centre(name) or [None])[0] == kind]

    @property
    def device(self) -> torch.device:
        return self.program.anchor.device

    @property
    def dtype(self) -> torch.dtype:
        return self.program.anchor.dtype

    @property
    def output_likelihood(self) -> Any:
        # The plain likelihood that reads this model's predictions.
        return self.likelihood if self.observer is None else self.observer.reader

    @property
    def nuisance_latents(self) -> frozenset[str]:
        return frozenset() if self.observer is None else self.observer.unread

    @property
    def is_set_up(self) -> bool:
        if self.examined is None:
            return False
        return self.examined[0] is self.likelihood if self.observer else is_plain(self.likelihood)

    def set_up(self, x: Tensor) -> None:
        """Learn what `forward` and the likelihood sample, which only a run can show."""
        if not self.is_set_up:
            with torch.inference_mode(False), torch.no_grad(), poutine.block(), seeded(self.seed):
                set_up(self, self.place(pack_inputs(x)).detach())

    def outside_the_guide(self) -> dict[str, Tensor]:
        """Each tensor that the KL does not pay for. A plain likelihood's reach no loss."""
        parts = {"": self.net, "prior:": self.program}
        if not is_plain(self.likelihood):
            parts["likelihood:"] = self.likelihood
        if self.observer is not None:
            parts["model:"] = self.observer
        return {kind + n: t for kind, part in parts.items() for n, t in all_tensors(part).items()}

    def model(self, x: Tensor, y: Tensor | None = None, size: int | None = None) -> Tensor:
        """The Pyro model. `size` is that of the whole data set when `x` is a minibatch."""
        x, y = pack_inputs(x), None if y is None else torch.as_tensor(y)
        self.set_up(x)
        weights = self.program()
        parts = {"net": self.net, "likelihood": self.likelihood, "observer": self.observer}
        for prefix, part in parts.items():
            for name, parameter in part.named_parameters(prefix) if part is not None else ():
                if parameter.requires_grad:
                    announce_param(name, parameter)
        seen = self.observe(weights, self.place(x), y if y is None else self.place(y))
        for name, site in seen.sites.items():
            if site["infer"].get("_deterministic"):
                pyro.deterministic(name, site["value"])
        share = 1.0 if size is None else size / len(x)
        with pyro.plate("data", len(x), device=self.device), poutine.scale(scale=share):
            if self.observer is None:
                self.likelihood.observe(seen.outputs, y)
            else:
                self.observer.emit(seen)
        if y is not None and torch.is_grad_enabled() and not torch.jit.is_tracing():
            self._visits.add(x, y)
        return seen.outputs

    def guide(self, x: Any = None, y: Any = None, size: int | None = None) -> Any:
        """The Pyro guide. It takes the model's arguments, and its draws depend on none of them."""
        if x is not None:
            self.set_up(x)
        return self.variational()

    @with_global_lock
    @torch.no_grad()
    def posterior(self) -> dict[str, Any]:
        """A snapshot of the guide's marginal distribution for each latent, element by element."""
        return copy.deepcopy(self.variational).requires_grad_(False).marginals()

    def network(self, weights: Mapping[str, Tensor] | None = None) -> nn.Module:
        """A copy of the user's module at `weights`, by default the centre of the posterior.

        If its `forward` samples or fetches values that shape the outputs, the copy is wrapped in
        a module that fixes those too.
        """
        return self.networks([self.mean_weights() if weights is None else weights])[0]

    @with_global_lock
    def networks(self, draws: Sequence[Mapping[str, Tensor]]) -> list[nn.Module]:
        """`network` for each draw. They share one copy of the frozen parameters."""
        self.note_training()
        own = self.net.named_parameters()
        frozen = [p for name, p in own if not p.requires_grad and name not in self.sites]
        shared = {id(parameter): copy.deepcopy(parameter) for parameter in frozen}
        return [self._filled(copy.deepcopy(self.net, dict(shared)).eval(), w) for w in draws]

    def _filled(self, plain: nn.Module, weights: Mapping[str, Tensor]) -> nn.Module:
        for name in self.sites:
            parameter = plain.get_parameter(name)
            parameter.detach().copy_(weights[name].detach())
            parameter.requires_grad_(True)
        if self.observer is None or not (self.gives_predictions or self.observer.needs_values):
            return plain
        model = copy.deepcopy((self.likelihood, self.observer))
        values = self._own_values(weights)
        return WithFixedLatents(plain, *model, values, self.gives_predictions).eval()

    def predicting(self) -> "BNN":
        """A view whose `run` and `network` give the predictions in place of the outputs."""
        view = copy.copy(self)
        view.gives_predictions = True
        return self if self.observer is None else view

    def note_training(self, seen: tuple[Seen, ...] = ()) -> None:
        """Mark whatever can have learned from `seen`, or from the examples given to `model`."""
        if self._visits.counts:
            seen, self._visits = (*seen, self._visits.seen()), Visits()
        if seen:
            vars(self)["provenance"] = replace(self.provenance, is_trained=True)
            trainable = [name for name, p in self.net.named_parameters() if p.requires_grad]
            before = self.provenance.digests
            moved = [name for name, b in self.net.named_buffers() if digest(b) != before.get(name)]
            learners = [*self.sites, *trainable, *moved]
            marks.note_training(self.net, learners, (*seen, *self.provenance.seen))
            if not is_plain(self.likelihood):
                marks.note_training(self.likelihood, all_tensors(self.likelihood), seen)

    def as_built(self) -> "BNN":
        """A view with today's tensors, in a new copy of the network as it was at first."""
        view, tensors = copy.copy(self), all_tensors(self.first_net) | all_tensors(self.net)
        view._modules = self._modules | {"net": copy_around(self.first_net, tensors)}
        if self.observer is not None and self.examined and self.is_set_up:
            first = self.examined[1]
            view.likelihood = copy_around(first, all_tensors(first) | all_tensors(self.likelihood))
            view.examined = (view.likelihood, first)
        return view

    @with_global_lock
    @torch.no_grad()
    def mean_weights(self) -> dict[str, Tensor]:
        """The weights at the median of each latent: for a Gaussian guide on them, their means."""
        return {
            n: w.detach().clone() for n, w in self.weights_at(self.variational.middle()).items()
        }

    def weights_at(self, latents: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if self.sites.keys() <= self.latents.keys():
            return {name: latents[name] for name in (*self.sites, *self.own_latents)}
        return self.program.trace(latents)[1]

    def weight_normals(self) -> Normals:
        """(loc, scale) of the weights that are independent Gaussians under the guide."""
        normals = self.variational.normals() or {}
        if not self.sites.keys() <= self.latents.keys():
            return {}  # A derived weight may be a function of these, and so not independent.
        return {
            n: pair for n, pair in normals.items() if n in self.sites and self.latents[n].is_real
        }

    def fixed_priors(self, without: Collection[str] = ()) -> dict[str, Any] | None:
        with seeded(0, "structure"), torch.no_grad():
            return fixed_priors(self.program, self.latents, without)

    def place(self, tensor: Tensor) -> Tensor:
        device, dtype = self.device, self.dtype
        to_gpu = device.type == "cuda"  # Only in that direction is it safe not to wait for a copy.
        return each(
            tensor, lambda t: t.to(device, dtype if t.is_floating_point() else None, to_gpu)
        )

    @with_global_lock
    def run(self, weights: Mapping[str, Tensor], x: Tensor) -> Tensor:
        """The network's outputs at the given weights."""
        return self.run_layers(weights, pack_inputs(x), None)

    def run_layers(self, weights: Mapping[str, Tensor], x: Tensor, layers: slice | None) -> Tensor:
        """`run` for part of an `nn.Sequential`, or with None for the whole network."""
        self.set_up(x)
        network, observer = self.at(weights, layers), self.observer
        if observer is None:
            with Sandbox({}) if self.has_pyro_modules else nullcontext():
                return with_rows(network(x), x)
        values, is_last = self._own_values(weights), layers is None or layers.stop is None
        if observer.argument or (self.gives_predictions and is_last):
            return observer(network, self.likelihood, values, x).prediction
        with observer.watch(values):
            return with_rows(network(x), x)

    def observe(self, weights: Mapping[str, Tensor], x: Tensor, y: Any = None) -> Observation:
        """One run of the whole model. A plain likelihood is left for the caller to apply."""
        self.set_up(x)
        if self.observer is None:
            outputs = self.run(weights, x)
            return Observation(outputs, outputs, y)
        return self.observer(self.at(weights), self.likelihood, self._own_values(weights), x, y)

    def at(self, weights: Mapping[str, Tensor], layers: slice | None = None) -> Network:
        values = self._blanks(weights) | dict(weights)

        def network(x: Tensor, /, **targets: Any) -> Any:
            is_whole = layers is None and not isinstance(x, Recording)
            if is_whole and torch.is_grad_enabled() and recomputes(self, x):
                return run_with_recomputation(self.net, self.slots, values, x)
            return run_at(self.net, self.slots, values, layers, x, **targets)

        return network

    def _blanks(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """NaN for each missing value that no prediction should read, so that a reading shows."""
        missing = (self.latents[name] for name in self.nuisance_latents if name not in weights)
        return {z.name: self.program.anchor.new_full((), math.nan).expand(z.shape) for z in missing}

    def _own_values(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        values = self._blanks(weights) | dict(weights)
        if not values.keys() >= {*self.own_latents}:
            values = self.mean_weights() | values
        return {name: values[name] for name in self.own_latents}

    @with_global_lock
    def forward(self, x: Any = None, *more: Any, **named: Any) -> Tensor:
        """The outputs under one draw of the weights from the guide."""
        x = pack_inputs(x, *more, **named)
        self.set_up(x)
        drawn = self.variational.trace().nodes
        weights = self.weights_at({name: drawn[name]["value"] for name in self.latents})
        x = x if isinstance(x, Recording) else self.place(x)
        outputs = self.run(weights, x)
        if outputs.requires_grad:  # A backward pass means a training loop of the user's own.
            outputs.register_hook(
                lambda _: self._visits.add(x, torch.empty(len(x), 0, device=x.device))
            )
        return outputs
