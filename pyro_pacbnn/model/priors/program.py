"""The prior over a whole network's weights, as one Pyro model with a `PyroSample` per tensor."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.nn import PyroModule, PyroSample
from pyro.poutine.util import site_is_subsample
from torch import Tensor, nn

from pyro_pacbnn._private_names import Handler, TraceSite, buffer_slots, sample_slots
from pyro_pacbnn.model.distributions import as_one_event, moved, with_parameters_read
from pyro_pacbnn.model.initialisation import fan_ins, fresh_copy
from pyro_pacbnn.model.local_params import ParamShelf, keep_params_local, module_local_params
from pyro_pacbnn.model.priors import learned
from pyro_pacbnn.model.priors.site import Prior, Site

# Not "." or "/": AutoNormal cannot hold both `w` and `w.tau`, and ArviZ cannot hold a slash.
SCOPE_SEPARATOR = "__"


class Centre(NamedTuple):
    """The values that a weight's prior is centred on. `kind` is `"init"` or `"pretrained"`."""

    kind: str
    values: Tensor


class PriorProgram(nn.Module):
    """Calling it samples every latent and returns the weights by name. It ignores its arguments.

    Attributes:
        own_latents: Samples those that the network's `forward` or the likelihood would. They are
            returned with the weights, since a run of the model needs both.
        anchor: A scalar that follows `.to()`, and so tells the model's device and type.
        learned_names: The parameters that the prior may fit to the data: each `pyro.param`, and
            each trainable parameter of a `PyroModule` that it reads. Its first run settles them.
    """

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self.shelf = ParamShelf()
        self.own_latents: nn.Module | None = None
        self.learned_names: tuple[str, ...] | None = None
        self.anchor: Tensor
        self.register_buffer("anchor", like.new_zeros(()), persistent=False)

    def sample_weights(self) -> dict[str, Tensor]:
        """Run the priors' `pyro.sample` statements, and return the weights."""
        raise NotImplementedError

    def centre(self, name: str) -> Centre | None:
        """The values that the prior of this weight asked for, if it did."""
        return None

    def learned_parameters(self) -> dict[str, Tensor]:
        """The parameters in `learned_names`, unconstrained and before their rounding."""
        if not self.learned_names:
            return {}
        return {name: p for name, p in self.named_parameters() if name in self.learned_names}

    @property
    def learned_numbers(self) -> int:
        return sum(parameter.numel() for parameter in self.learned_parameters().values())

    @property
    def price(self) -> float:
        """The nats that a bound pays for the learned numbers."""
        return self.learned_numbers * learned.NATS_FOR_A_NUMBER

    def forward(self, *_: object, **__: object) -> dict[str, Tensor]:
        if self.learned_names is None:
            return self._first_run()
        if not self.learned_names:
            return self._run()
        with learned.rounding(self.learned_parameters().values()):
            return self._run()

    def _first_run(self) -> dict[str, Tensor]:
        """A run that also notes which of its trainable parameters the prior reads."""

        def may_learn(parameter: Tensor) -> bool:
            return parameter.requires_grad and any(parameter is own for own in self.parameters())

        with learned.StandIns(may_learn, learned.rounded) as run:
            weights = self._run()
        self.learned_names = tuple(name for name, p in self.named_parameters() if id(p) in run.read)
        return weights

    def _run(self) -> dict[str, Tensor]:
        device = self.anchor.device
        dtype = self.anchor.dtype
        with (
            tensor_defaults(device, dtype),
            module_local_params(),
            _NormaliseSites(device, dtype),
            self.shelf.serving(),
        ):
            weights = self.sample_weights()
            if self.own_latents is not None:
                weights |= self.own_latents(weights)
        return {name: value.to(device, dtype) for name, value in weights.items()}

    def trace(self, latents: Mapping[str, Tensor]) -> tuple[poutine.Trace, dict[str, Tensor]]:
        """Its trace and weights with `latents` fixed, hidden from any handler outside."""
        with poutine.block(), poutine.trace() as tracer, Supply(latents):
            weights = self()
        return tracer.trace, weights


class PriorsOnParameters(PriorProgram):
    """The program for a plain module: one site for each parameter that has a prior."""

    def __init__(self, net: nn.Module, priors: Mapping[str, Prior], seed: int) -> None:
        super().__init__(next(net.parameters()))
        fan_in = fan_ins(net)
        self.sites = _Sites()
        keep_params_local(self.sites)
        # A prior that is a PyroModule is copied, so that its parameters are this model's own.
        copies = {id(p): copy.deepcopy(p) for p in priors.values() if isinstance(p, PyroModule)}
        self.prior_modules = nn.ModuleList(copies.values())
        for module in self.prior_modules:
            keep_params_local(module)
        for name, prior in priors.items():
            shape = net.get_parameter(name).shape
            model = _SiteModel(copies.get(id(prior), prior), name, shape, fan_in[name])
            setattr(self.sites, name, PyroSample(model))
        self.sites.source = _CentreSource(net, seed)

    def sample_weights(self) -> dict[str, Tensor]:
        return self.sites()

    def centre(self, name: str) -> Centre | None:
        for kind in ("pretrained", "init"):
            values = buffer_slots(self.sites).get(_buffer_name(kind, name))
            if values is not None:
                return Centre(kind, values)
        return None

    def replace_priors(self, prior: Prior) -> None:
        """Give every weight this prior, which must sample the same latents as the one before.

        It works in place, since a guide may hold this program.
        """
        for model in sample_slots(self.sites).values():
            model.prior = prior

    def seal(self) -> None:
        """From here on the prior keeps the centres that it has, and gets no others."""
        self.sites.source = None


class _CentreSource:
    """The user's network, and a fresh initialisation of it that is made only if it is asked for."""

    def __init__(self, net: nn.Module, seed: int) -> None:
        self.nets = {"pretrained": net}
        self.seed = seed

    def values(self, kind: str, name: str) -> Tensor:
        given = self.nets["pretrained"]
        if kind not in self.nets:
            with torch.device("cpu"):
                self.nets[kind] = fresh_copy(given, self.seed)
        like = given.get_parameter(name)
        return self.nets[kind].get_parameter(name).detach().to(like, copy=True)


class _Sites(PyroModule):
    """Has a `PyroSample` for each weight, and a buffer for each centre that a prior has read."""

    source: _CentreSource | None

    def forward(self) -> dict[str, Tensor]:
        self.shared_latents: dict[str, Tensor] = {}
        try:
            return {name: getattr(self, name) for name in sample_slots(self)}
        finally:
            self.shared_latents = {}

    def centre(self, kind: str, name: str) -> Tensor:
        key = _buffer_name(kind, name)
        if key not in buffer_slots(self):
            if self.source is None:
                raise ValueError(f"the prior of {name!r} must read site.{kind} always or never")
            self.register_buffer(key, self.source.values(kind, name))
        return buffer_slots(self)[key]

    def shared(self, name: str, distribution: dist.Distribution) -> Tensor:
        if name not in self.shared_latents:
            self.shared_latents[name] = pyro.sample(
                _scoped("shared", name), distribution, infer={"is_shared": True}
            )
        return self.shared_latents[name]


class _SiteModel:
    """A user's prior for one tensor, in the form that `PyroSample` takes."""

    def __init__(self, prior: Prior, name: str, shape: torch.Size, fan_in: int) -> None:
        self.prior = prior
        self.name = name
        self.shape = shape
        self.fan_in = fan_in

    def __call__(self, sites: _Sites) -> dist.Distribution | Tensor:
        with _Scope(self.name):
            result = self.prior(
                Site(self.name, self.shape, self.fan_in, sites.centre, sites.shared)
            )
        if isinstance(result, Tensor):
            # Broadcasting here would tie the weights to each other without a word.
            if result.shape == self.shape:
                return result
            found = f"weights of shape {list(result.shape)}"
        elif isinstance(result, torch.distributions.Distribution):
            shape = result.batch_shape + result.event_shape
            batch_shape = self.shape[: max(0, len(self.shape) - len(result.event_shape))]
            pairs = zip(reversed(result.batch_shape), reversed(batch_shape), strict=False)
            fits = len(shape) <= len(self.shape) and all(have in (1, want) for have, want in pairs)
            if fits and batch_shape + result.event_shape == self.shape:
                return result.expand(batch_shape)
            found = f"a distribution of shape {list(shape)}"
        else:
            found = type(result).__name__
        raise ValueError(
            f"the prior of {self.name!r} must return a distribution or weights of shape "
            f"{list(self.shape)} (site.shape), but returned {found}"
        )


class _Scope(Handler):
    """Puts a weight's name before the names of the sites that its prior makes."""

    def __init__(self, scope: str) -> None:
        self.scope = scope

    def on_sample(self, site: TraceSite) -> None:
        if not (site["infer"] or {}).get("is_shared"):
            site["name"] = _scoped(self.scope, site["name"])

    on_param = on_sample


class _NormaliseSites(Handler):
    """Makes each latent one event, on the network's device and in its dtype."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    def on_sample(self, site: TraceSite) -> None:
        if site_is_subsample(site):
            site["stop"] = True
        elif isinstance(site["fn"], torch.distributions.Distribution):
            if _only_records_its_value(site):
                site["fn"] = dist.MaskedDistribution(site["fn"], False)  # As a deterministic one.
            site["fn"] = with_parameters_read(site["fn"])  # Only here are they read rounded.
            site["fn"] = as_one_event(moved(site["fn"], self.device, self.dtype))
            site["cond_indep_stack"] = ()


def _only_records_its_value(site: TraceSite) -> bool:
    """Whether it is the point mass that some of Pyro's reparameterisers leave in a site's place."""
    point = site["fn"]
    if not site["is_observed"] or type(point) is not dist.Delta:
        return False
    return point.v is site["value"] and not point.log_density.any()


class Supply(Handler):
    """Like `poutine.condition`, but the sites stay latent."""

    def __init__(self, values: Mapping[str, Tensor]) -> None:
        self.values = values

    def on_sample(self, site: TraceSite) -> None:
        if not site["is_observed"] and site["name"] in self.values:
            site["value"] = self.values[site["name"]]
            site["done"] = True


@contextmanager
def tensor_defaults(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Let a prior write `torch.zeros(site.shape)` and `Normal(0.0, 0.1)` on any device."""
    with ExitStack() as stack:
        if device.type != "cpu":
            stack.enter_context(device)
        if dtype != torch.get_default_dtype():
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(dtype)
        yield


def _scoped(scope: str, name: str) -> str:
    return scope + SCOPE_SEPARATOR + name.replace("/", "_").replace(".", "_")


def _buffer_name(kind: str, name: str) -> str:
    return f"{kind}:{name.replace('.', '/')}"
