"""Run a Pyro model of the targets at given latents, and read what it observes.

That model is a likelihood, or the `forward` of the user's network. Its prediction is the observed
distribution's logits or mean, so one of the three plain likelihoods can read it for any loss.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions.util import scale_and_mask
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor, distributions, nn

from pyro_pacbnn._random import seeded
from pyro_pacbnn.errors import DataError
from pyro_pacbnn.model.distributions import elementwise, tensors_in
from pyro_pacbnn.model.isolation import ParamShelf, module_local_params
from pyro_pacbnn.model.likelihoods import Likelihood
from pyro_pacbnn.model.likelihoods.base import as_value_of, by_example

Site: TypeAlias = dict[str, Any]
# The user's network at some weights: a function of the inputs and of keywords.
Network: TypeAlias = Callable[..., Any]

_POINTS_FOR_A_MEAN = 256


@dataclass(frozen=True)
class Observation:
    """One run of a model on a batch. A plain likelihood leaves out all but the first three.

    Attributes:
        outputs: The network's. Where it observes the targets itself, they are the prediction.
        prediction: What `BNN.reader` reads.
        targets: The targets, if there are any, in the form that it takes.
        distribution: That of the targets, with one batch axis over the examples.
        score: The log-density that each example adds to the model's.
        sites: All that was sampled or observed.
    """

    outputs: Tensor
    prediction: Tensor
    targets: Any
    distribution: Any = None
    score: Tensor | None = None
    sites: Mapping[str, Site] = field(default_factory=dict)


class Watch(Messenger):
    """Supplies latents, serves parameters, and keeps every site from the handlers outside.

    Any other latent or parameter would escape the guide and the KL.
    """

    def __init__(
        self, values: Mapping[str, Tensor], shelf: ParamShelf | None = None, observed: str = ""
    ) -> None:
        self.values, self.shelf, self.observed = values, shelf, observed
        self.sites: dict[str, Site] = {}

    def _pyro_sample(self, msg: Site) -> None:
        name, msg["stop"] = msg["name"], True
        if site_is_subsample(msg):
            plate = msg["fn"]
            if msg["value"] is None:  # A random one would make the network noisy.
                count = min(plate.size, plate.subsample_size or plate.size)
                msg["value"] = torch.arange(count, device=plate.device)
            return
        self.sites[name] = msg
        if name == self.observed and not msg["is_observed"]:
            msg["value"] = next(tensors_in(msg["fn"])).new_zeros(msg["fn"].shape())
        elif name in self.values:
            msg["value"] = self.values[name]
        elif not msg["is_observed"]:
            self.other_latent(msg)

    def other_latent(self, msg: Site) -> None:
        raise ValueError(
            f"the model calls pyro.sample({msg['name']!r}) on some batches only. It must sample "
            "the same latents on every call"
        )

    def _pyro_param(self, msg: Site) -> None:
        msg["stop"] = True
        if "$$$" in msg["name"] and len(msg["args"]) > 1:  # `pyro.module` on a layer that we own.
            msg["value"], msg["done"] = msg["args"][1], True
        elif self.shelf is None:
            raise ValueError(f"the model calls pyro.param({msg['name']!r}) on some batches only")
        else:
            self.shelf.serve(msg)


class Observer(nn.Module):
    """What the first batch showed about a model.

    Attributes:
        site: The name of the observed site.
        argument: That of `forward`'s argument for the targets, if it observes them itself.
        reader: The plain likelihood that reads the predictions.
        unread: The model's own latents that no prediction depends on, such as a noise scale.
        needs_values: Whether the network alone would compute something else, outside a BNN.
        shelf: What it asks for with `pyro.param`.
    """

    def __init__(self, site: str, argument: str | None, shelf: ParamShelf) -> None:
        super().__init__()
        self.site, self.argument, self.shelf = site, argument, shelf
        self.reader: Any
        self.needs_values = False
        self.unread: frozenset[str] = frozenset()

    def watch(self, values: Mapping[str, Tensor]) -> Watch:
        return Watch(values, self.shelf, self.site)

    def run(
        self, network: Network, likelihood: Likelihood, watch: Watch, x: Tensor, y: Tensor | None
    ) -> Any:
        # Validation reads every value back, and would call a diverged guide a bad argument.
        with pyro.validation_enabled(False), watch:
            if self.argument:
                return network(x, **{self.argument: y})
            outputs = with_rows(network(x), x)
            with module_local_params():
                likelihood.observe(outputs, y)
            return outputs

    def forward(
        self,
        network: Network,
        likelihood: Likelihood,
        values: Mapping[str, Tensor],
        x: Tensor,
        y: Tensor | None = None,
    ) -> Observation:
        watch = self.watch(values)
        outputs = self.run(network, likelihood, watch, x, y)
        site = watch.sites.get(self.site)
        if site is None or site["is_observed"] != (y is not None):
            raise ValueError(f"the model must sample {self.site!r} with obs=y on every call")
        with pyro.validation_enabled(False):
            distribution = by_example(site["fn"], len(x))
            prediction = predicted(distribution)
            outputs, score = prediction if self.argument else outputs, None
            if y is not None:
                self._require_plain_targets(site["value"], y)
                y = self.reader.targets(prediction, likelihood.targets(outputs, y))
                observed = (s for s in watch.sites.values() if is_evidence(s))
                score = torch.stack([_log_density(s, len(x)) for s in observed]).sum(0)
        return Observation(outputs, prediction, y, distribution, score, watch.sites)

    def _require_plain_targets(self, value: Tensor, y: Tensor) -> None:
        if self.argument and value is not y:
            is_same = value.numel() == y.numel() and (value.flatten() == y.flatten()).all()
            if not is_same:
                raise ValueError(
                    f"the site {self.site!r} observes something other than y, so its predictions "
                    "would not be about y. Transform the targets beforehand, or use a "
                    "TransformedDistribution such as LogNormal"
                )

    def emit(self, seen: Observation) -> None:
        """Its sites again, for the handlers outside. Call it inside the plate over the data."""
        site, value = seen.sites[self.site], None
        if seen.score is not None:
            value = as_value_of(seen.distribution, site["value"])
        pyro.sample(self.site, seen.distribution, obs=value)
        is_alone = sum(map(is_evidence, seen.sites.values())) == 1
        if seen.score is not None and not (is_alone and is_unweighted(site)):
            pyro.factor(f"{self.site}_weight", seen.score - seen.distribution.log_prob(value))


class Predictor(nn.Module):
    """A network with its model's latents fixed. It returns the prediction, or the outputs."""

    def __init__(
        self,
        net: nn.Module,
        likelihood: Likelihood,
        observer: Observer,
        values: dict[str, Tensor],
        predicts: bool,
    ) -> None:
        super().__init__()
        self.net, self.likelihood, self.observer = net, likelihood, observer
        self.names, self.predicts = [*values], predicts
        for index, value in enumerate(values.values()):
            self.register_buffer(f"latent_{index}", value.detach().clone())

    def forward(self, x: Tensor) -> Tensor:
        values = dict(zip(self.names, self._buffers.values(), strict=True))
        seen = self.observer(self.net, self.likelihood, values, x)
        return seen.prediction if self.predicts else seen.outputs


def with_rows(outputs: Any, x: Tensor) -> Tensor:
    if len(x) == 1 and isinstance(outputs, Tensor) and outputs.shape[:1] != (1,):
        outputs = outputs.unsqueeze(0)  # A final `squeeze()` took the batch axis too.
    if not isinstance(outputs, Tensor) or outputs.shape[:1] != x.shape[:1]:
        found = f"shape {list(outputs.shape)}" if isinstance(outputs, Tensor) else type(outputs)
        raise DataError(
            f"the network must return one tensor with a row for each of its {len(x)} inputs, "
            f"but returned {found}"
        )
    return outputs


def core_of(distribution: Any) -> Any:
    while isinstance(distribution := elementwise(distribution), dist.MaskedDistribution):
        distribution = distribution.base_dist
    return distribution


def predicted(distribution: Any) -> Tensor:
    """The logits over classes; or else the mean, and where there may be none, the centre."""
    core, shape = core_of(distribution), distribution.shape()
    if isinstance(core, distributions.Categorical):
        return core.logits.expand(*shape, -1)
    if isinstance(core, distributions.Bernoulli):
        return core.logits.expand(shape)
    if isinstance(core, distributions.StudentT | distributions.Cauchy):
        return core.loc.expand(shape)
    with suppress(NotImplementedError):
        return distribution.mean
    with suppress(NotImplementedError):
        levels = (torch.arange(_POINTS_FOR_A_MEAN) + 0.5) / _POINTS_FOR_A_MEAN
        levels = levels.to(next(tensors_in(core))).view(-1, *(1,) * len(shape))
        return core.icdf(levels.expand(-1, *shape)).mean(0)
    with seeded(0, "mean"):
        return distribution.sample((_POINTS_FOR_A_MEAN,)).mean(0)


def require_in_support(distribution: Any, y: Tensor) -> None:
    core = core_of(distribution)
    support = type(core).support  # That of the class, which is the same for every example.
    is_fixed = isinstance(support, distributions.constraints.Constraint)
    if is_fixed and not distributions.constraints.is_dependent(support):
        inside = support.check(values := as_value_of(distribution, y))
        if not inside.all():
            raise DataError(
                f"the target {values[~inside].flatten()[0]:g} is not a value that a "
                f"{type(core).__name__} distribution can take"
            )


def is_evidence(site: Site) -> bool:
    return site["is_observed"] and not site["infer"].get("_deterministic")


def own_scale(site: Site) -> Any:
    """Without that of subsampling plates: `BNN.model` and `fit` scale the minibatches."""
    return site["scale"] * math.prod(f.size / f.full_size for f in site["cond_indep_stack"])


def is_unweighted(site: Site) -> bool:
    scale = own_scale(site)
    return site["mask"] is None and not torch.is_tensor(scale) and math.isclose(scale, 1)


def _log_density(site: Site, count: int) -> Tensor:
    try:
        whole = by_example(site["fn"], count)
    except DataError as error:
        raise DataError(f"at the site {site['name']!r}, {error}") from None
    terms = whole.base_dist.log_prob(as_value_of(whole, site["value"]))
    if not is_unweighted(site):
        terms = terms.reshape(*site["fn"].batch_shape, -1).sum(-1)
        terms = scale_and_mask(terms, own_scale(site), site["mask"])
    return terms.reshape(count, -1).sum(1)
