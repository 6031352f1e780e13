"""The Bayesian neural network."""

import copy
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, TypeAlias

import pyro
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoNormal
from torch import Tensor, nn
from torch.func import functional_call

from pyro_pacbnn._checks import require_one_of, require_positive
from pyro_pacbnn._random import seeded
from pyro_pacbnn.data.seen import Seen, Visits
from pyro_pacbnn.errors import DataError
from pyro_pacbnn.model import hand_written, marks, provenance, sequences
from pyro_pacbnn.model.attributes import copy_around
from pyro_pacbnn.model.fitted_prior import FittedPrior
from pyro_pacbnn.model.guides import Guide, GuideFactory, Normals
from pyro_pacbnn.model.guides.from_pyro import PyroGuide
from pyro_pacbnn.model.guides.mean_field import MeanField
from pyro_pacbnn.model.initialisation import is_frozen, running_norms
from pyro_pacbnn.model.isolation import announce_param
from pyro_pacbnn.model.latents import find_latents, fixed_priors
from pyro_pacbnn.model.likelihoods import Categorical, Likelihood
from pyro_pacbnn.model.ownership import owned_copy
from pyro_pacbnn.model.patterns import match_patterns
from pyro_pacbnn.model.priors import Gaussian
from pyro_pacbnn.model.program import PriorProgram, PriorsOnParameters
from pyro_pacbnn.model.site import Prior
from pyro_pacbnn.model.start import choose_start, typical_trace
from pyro_pacbnn.model.tensors import all_tensors, digest

PriorSpec: TypeAlias = Prior | Mapping[str, Prior | None] | FittedPrior | None
DEFAULT_PRIOR = Gaussian(0.1)
# These are built from one another, so a new value for one would make the others false.
_SET_ONCE = ("prior", "net", "program", "sites", "latents", "provenance")


class BNN(nn.Module):
    """A network, a prior on its weights, a likelihood and a guide.

    It is in evaluation mode except inside `fit`.

    Args:
        net: Any `nn.Module` from a batch of inputs to a batch of outputs, or a `PyroModule` with
            `PyroSample` priors of its own. It is copied and never changed. Parameters with
            `requires_grad=False` stay fixed.
        prior: A prior from `priors`, a function of a `priors.Site`, the result of `fit_prior`, or
            a dict from name patterns to priors, where the first match wins. `None` leaves
            parameters deterministic. A `PyroModule` with its own priors takes none.
        likelihood: From `likelihoods`. The default is the fitted prior's, or else categorical.
        guide: `"mean-field"`, `"auto-normal"`, or a function from a Pyro model to a guide.
        init_scale: The guide's first scale. By default, the prior's own where the prior is
            centred on a network, and at most 0.01 elsewhere.
        seed: Seeds the fresh initialisation that a prior may be centred on.

    Attributes:
        sites: The shape of each random weight, by name.
        prior: The prior as it was passed. It cannot be assigned: build another BNN.
        likelihood: The model's own copy of the likelihood.
    """

    prior: PriorSpec
    first_net: nn.Module

    def __init__(
        self,
        net: nn.Module,
        prior: PriorSpec = DEFAULT_PRIOR,
        likelihood: Likelihood | None = None,
        guide: str | GuideFactory = "mean-field",
        *,
        init_scale: float | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        _check_arguments(net, likelihood, guide, init_scale)
        self.is_hand_written = bool(hand_written.declared_samples(net))
        if self.is_hand_written and prior is not DEFAULT_PRIOR and prior is not None:
            raise ValueError("this PyroModule has PyroSample priors of its own: pass no prior")
        vars(self)["prior"] = None if self.is_hand_written else prior
        self.guide_spec, self.seed = guide, seed

        self.input_form: tuple[list[int], str] | None = None
        self.net = owned_copy(net)
        self._has_pyro_modules = hand_written.silence_pyro(self.net)
        self.program = self._build_program(net)
        with seeded(seed, "start"):
            trace, weights = typical_trace(self.program)
            self.latents = find_latents(trace)
            own = None if self.is_hand_written else {n: self.net.get_parameter(n) for n in weights}
            start = choose_start(self.program, trace, self.latents, own, init_scale)
        self.sites = {name: value.shape for name, value in weights.items()}
        self._settle_net(weights)

        if likelihood is None:
            likelihood = prior.likelihood if isinstance(prior, FittedPrior) else Categorical()
        self.likelihood = copy.deepcopy(likelihood).to(self.device, self.dtype)
        self.variational: Guide
        if guide == "mean-field" or not self.latents:
            self.variational = MeanField(self.latents, start, self.program.anchor)
        else:
            factory = AutoNormal if isinstance(guide, str) else guide
            self.variational = PyroGuide(factory, self.program, self.latents, start)
        fitted = prior if isinstance(prior, FittedPrior) else None
        self.provenance = provenance.record(
            self.net, self.program, self.latents, self.sites, self.centred_on("pretrained"), fitted
        )
        self.eval()
        vars(self)["first_net"] = copy_around(self.net, all_tensors(self.net))
        self._visits = Visits()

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

    def _build_program(self, original: nn.Module) -> PriorProgram:
        if self.is_hand_written:
            floats = (t for t in all_tensors(self.net).values() if t.is_floating_point())
            return hand_written.DeclaredPriors(original, self.net, next(floats, torch.zeros(())))
        priors: Mapping[str, Prior | None]
        if isinstance(self.prior, FittedPrior):
            priors = self.prior.install(self.net)
        else:
            patterns = self.prior if isinstance(self.prior, Mapping) else {"*": self.prior}
            priors = match_patterns(self.net, patterns)
        for prior in priors.values():
            if prior is not None and (isinstance(prior, type) or not callable(prior)):
                raise TypeError(
                    "a prior is a function of a site, such as priors.Gaussian(0.1) or `lambda "
                    f"site: dist.Normal(0.0, 0.1)`, and fit_prior's stands alone; got {prior!r}"
                )
            if isinstance(prior, torch.distributions.Distribution):
                raise TypeError("pass a distribution as a prior with `lambda site: distribution`")
        random = {name: prior for name, prior in priors.items() if prior is not None}
        return PriorsOnParameters(self.net, random, self.seed)

    def _settle_net(self, weights: dict[str, Tensor]) -> None:
        """Leave in `net` only what is not random, and note where the random weights go."""
        if isinstance(self.program, PriorsOnParameters):
            self.program.seal()
        else:
            hand_written.turn_samples_into_parameters(self.net, weights)
        norms = running_norms(self.net)
        fitted = isinstance(self.prior, FittedPrior)
        self.frozen_norms = [name for name, norm in norms.items() if fitted or is_frozen(norm)]
        for name in self.centred_on("init"):
            if (layer := name.rpartition(".")[0]) in norms:
                norms[layer].reset_running_stats()
        site_of = {id(self.net.get_parameter(name)): name for name in self.sites}
        # Tied weights sit in several slots, and a layer used twice is one slot with two names.
        self._slots = {
            f"{path}.{leaf}".lstrip("."): site_of[id(parameter)]
            for path, module in self.net.named_modules()
            for leaf, parameter in module._parameters.items()
            if id(parameter) in site_of
        }
        for name in self.sites:
            self.net.get_parameter(name).requires_grad_(False)

    def centred_on(self, kind: str) -> list[str]:
        return [name for name in self.sites if (self.program.centre(name) or [None])[0] == kind]

    @property
    def device(self) -> torch.device:
        return self.program.anchor.device

    @property
    def dtype(self) -> torch.dtype:
        return self.program.anchor.dtype

    def model(self, x: Tensor, y: Tensor | None = None, size: int | None = None) -> Tensor:
        """The Pyro model. `size` is that of the whole data set when `x` is a minibatch."""
        weights = self.program()
        for prefix, module in (("net", self.net), ("likelihood", self.likelihood)):
            for name, parameter in module.named_parameters(prefix):
                if parameter.requires_grad:
                    announce_param(name, parameter)
        x = torch.as_tensor(x)
        outputs = self.run(weights, self.place(x))
        share = 1.0 if size is None else size / len(outputs)
        with pyro.plate("data", len(outputs), device=self.device), poutine.scale(scale=share):
            self.likelihood.observe(outputs, None if y is None else torch.as_tensor(y))
        if y is not None and torch.is_grad_enabled() and not torch.jit.is_tracing():
            self._visits.add(x, torch.as_tensor(y))
        return outputs

    def guide(self, x: Any = None, y: Any = None, size: int | None = None) -> Any:
        """The Pyro guide. It takes the model's arguments and reads none of them."""
        return self.variational()

    @torch.no_grad()
    def posterior(self) -> dict[str, Any]:
        """A snapshot of the guide's marginal distribution for each latent, element by element."""
        return copy.deepcopy(self.variational).requires_grad_(False).marginals()

    def network(self, weights: Mapping[str, Tensor] | None = None) -> nn.Module:
        """A copy of the user's module at `weights`, by default the centre of the posterior."""
        weights = self.mean_weights() if weights is None else weights
        self.note_training()
        plain = copy.deepcopy(self.net).eval()
        for name in self.sites:
            parameter = plain.get_parameter(name)
            parameter.detach().copy_(weights[name].detach())
            parameter.requires_grad_(True)
        return plain

    def note_training(self, seen: tuple[Seen, ...] = ()) -> None:
        """Mark whatever can have learned from `seen`, or from the examples given to `model`."""
        if self._visits.counts:
            seen, self._visits = (*seen, self._visits.seen()), Visits()
        if seen:
            trainable = [name for name, p in self.net.named_parameters() if p.requires_grad]
            before = self.provenance.digests
            moved = [name for name, b in self.net.named_buffers() if digest(b) != before.get(name)]
            learners = [*self.sites, *trainable, *moved]
            marks.note_training(self.net, learners, (*seen, *self.provenance.seen))

    def as_built(self) -> "BNN":
        """A view with today's tensors, in a new copy of the network as it was at first."""
        view, tensors = copy.copy(self), all_tensors(self.first_net) | all_tensors(self.net)
        view._modules = self._modules | {"net": copy_around(self.first_net, tensors)}
        return view

    @torch.no_grad()
    def mean_weights(self) -> dict[str, Tensor]:
        """The weights at the median of each latent: for a Gaussian guide on them, their means."""
        return {
            n: w.detach().clone() for n, w in self.weights_at(self.variational.middle()).items()
        }

    def weights_at(self, latents: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if self.sites.keys() <= self.latents.keys():
            return {name: latents[name] for name in self.sites}
        return self.program.trace(latents)[1]

    def weight_normals(self) -> Normals:
        """(loc, scale) of the weights that are independent Gaussians under the guide."""
        normals = self.variational.normals() or {}
        if not self.sites.keys() <= self.latents.keys():
            return {}  # A derived weight may be a function of these, and so not independent.
        return {
            n: pair for n, pair in normals.items() if n in self.sites and self.latents[n].is_real
        }

    def fixed_priors(self) -> dict[str, Any] | None:
        with seeded(0, "structure"), torch.no_grad():
            return fixed_priors(self.program, self.latents)

    def place(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, self.dtype if tensor.is_floating_point() else None)

    def run(self, weights: Mapping[str, Tensor], x: Tensor) -> Tensor:
        """The network's outputs at the given weights."""
        return self.run_layers(weights, x, None)

    def run_layers(self, weights: Mapping[str, Tensor], x: Tensor, layers: slice | None) -> Tensor:
        """`run` for part of an `nn.Sequential`, or with None for the whole network."""
        slots = {slot: weights[name] for slot, name in self._slots.items()}
        inputs = x.clone()  # A first layer may work in place.
        with hand_written.NoSitesInForward() if self._has_pyro_modules else nullcontext():
            if layers is None:
                outputs = functional_call(self.net, slots, (inputs,), tie_weights=False)
            else:
                outputs = sequences.run_layers(self.net, layers, slots, inputs)
        if len(x) == 1 and isinstance(outputs, Tensor) and outputs.shape[:1] != (1,):
            outputs = outputs.unsqueeze(0)  # A final `squeeze()` took the batch axis too.
        if not isinstance(outputs, Tensor) or outputs.shape[:1] != x.shape[:1]:
            found = f"shape {list(outputs.shape)}" if isinstance(outputs, Tensor) else type(outputs)
            raise DataError(
                f"the network must return one tensor with a row for each of its {len(x)} inputs, "
                f"but returned {found}"
            )
        return outputs

    def forward(self, x: Tensor) -> Tensor:
        """The outputs under one draw of the weights from the guide."""
        drawn = self.variational.trace().nodes
        weights = self.weights_at({name: drawn[name]["value"] for name in self.latents})
        return self.run(weights, self.place(x))


def _check_arguments(net: Any, likelihood: Any, guide: Any, init_scale: float | None) -> None:
    if not isinstance(net, nn.Module):
        raise TypeError(f"net must be a torch.nn.Module, not {type(net).__name__}")
    if isinstance(net, torch.jit.ScriptModule):
        raise TypeError("the weights of a TorchScript module cannot be swapped: pass it unscripted")
    if isinstance(net, nn.DataParallel | nn.parallel.DistributedDataParallel):
        raise TypeError("a BNN runs on one device: pass net.module, without the parallel wrapper")
    if any(map(nn.parameter.is_lazy, net.parameters())):
        raise ValueError("the network has lazy layers: run it on one batch first")
    if next(net.parameters(), None) is None and not hand_written.declared_samples(net):
        raise ValueError("the network has no parameters")
    if likelihood is not None and not isinstance(likelihood, Likelihood):
        raise TypeError(
            f"likelihood must be one such as likelihoods.Categorical(), not {likelihood!r}"
        )
    if not callable(guide):
        require_one_of("guide, unless it is a function,", guide, ("mean-field", "auto-normal"))
    if init_scale is not None:
        require_positive("init_scale", init_scale)
