"""Run a Pyro model of the targets at given latents, and read what it observes.

That model is a likelihood, or the `forward` of the user's network. Its prediction is the observed
distribution's logits or mean, so one of the three plain likelihoods can read it for any loss.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import pyro
import torch
from torch import Tensor, nn

from pyro_pacbnn._guard import with_global_lock
from pyro_pacbnn._private_names import TraceSite, buffer_slots
from pyro_pacbnn.model.distributions import copy_of
from pyro_pacbnn.model.forward.calling import arguments, pack_inputs, with_rows
from pyro_pacbnn.model.likelihoods import Likelihood
from pyro_pacbnn.model.likelihoods.base import as_value_of, by_example
from pyro_pacbnn.model.local_params import ParamShelf, module_local_params
from pyro_pacbnn.model.pyro_models.observed_distribution import predicted
from pyro_pacbnn.model.pyro_models.pyro_sandbox import (
    Sandbox,
    is_evidence,
    is_unweighted,
    log_density,
)

# The user's network at some weights: a function of the inputs and of keywords.
Network: TypeAlias = Callable[..., Any]


@dataclass(frozen=True)
class Observation:
    """One run of a model on a batch. A plain likelihood leaves out all but the first three.

    Attributes:
        outputs: The network's. Where it observes the targets itself, they are the prediction.
        prediction: What `BNN.output_likelihood` reads.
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
    sites: Mapping[str, TraceSite] = field(default_factory=dict)

    @property
    def readable(self) -> Tensor:
        """All that a loss can read: a shipped one takes the prediction, the user's the outputs."""
        if self.outputs is self.prediction:
            return self.outputs
        return torch.cat([self.outputs.flatten(), self.prediction.flatten()])


class Observer(nn.Module):
    """What the first batch showed about a model.

    Attributes:
        site: The name of the observed site.
        argument: That of `forward`'s argument for the targets, if it observes them itself.
        reader: The plain likelihood that reads the predictions.
        unread: The latents that neither outputs nor prediction depend on, such as a noise scale.
        needs_values: Whether the network alone would compute something else, outside a BNN.
        fill: That of the made-up inputs that it accepts.
        shelf: What it asks for with `pyro.param`.
    """

    def __init__(self, site: str, argument: str | None, shelf: ParamShelf) -> None:
        super().__init__()
        self.site = site
        self.argument = argument
        self.shelf = shelf
        self.reader: Likelihood
        self.needs_values = False
        self.fill: float | None = None
        self.unread: frozenset[str] = frozenset()

    def watch(self, values: Mapping[str, Tensor]) -> Sandbox:
        """A sandbox in which the model runs with its own latents at `values`."""
        return Sandbox(values, self.shelf, self.site)

    def run(
        self,
        network: Network,
        likelihood: Likelihood,
        sandbox: Sandbox,
        x: Tensor,
        y: Tensor | None,
    ) -> Any:
        """Run the network and the likelihood inside `sandbox`, and return the network's result."""
        # Validation reads every value back, and would call a diverged guide a bad argument.
        with pyro.validation_enabled(False), sandbox:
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
        """Run the model with its own latents at `values`, and read what it observed."""
        sandbox = self.watch(values)
        outputs = self.run(network, likelihood, sandbox, x, y)
        site = sandbox.sites.get(self.site)
        if site is None or site["is_observed"] != (y is not None):
            raise ValueError(f"the model must sample {self.site!r} with obs=y on every call")
        with pyro.validation_enabled(False):
            observed = by_example(site["fn"], len(x))
            # A copy: some distributions cannot be expanded once they have cached a parameter.
            distribution = copy_of(observed)
            prediction = predicted(observed)
            if self.argument:
                outputs = prediction
            score = None
            if y is not None:
                self._require_plain_targets(site["value"], y)
                y = self.reader.targets(prediction, likelihood.targets(outputs, y))
                evidence = filter(is_evidence, sandbox.sites.values())
                score = torch.stack([log_density(each, len(x)) for each in evidence]).sum(0)
        return Observation(outputs, prediction, y, distribution, score, sandbox.sites)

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
        """Repeat a run's observations for the handlers outside, inside the plate over the data."""
        site = seen.sites[self.site]
        value = None
        if seen.score is not None:
            value = as_value_of(seen.distribution, site["value"])
        pyro.sample(self.site, seen.distribution, obs=value)
        is_alone = sum(map(is_evidence, seen.sites.values())) == 1
        if seen.score is not None and not (is_alone and is_unweighted(site)):
            pyro.factor(f"{self.site}_weight", seen.score - seen.distribution.log_prob(value))


class WithFixedLatents(nn.Module):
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
        self.net = net
        self.likelihood = likelihood
        self.observer = observer
        self.names = list(values)
        self.predicts = predicts
        for index, value in enumerate(values.values()):
            self.register_buffer(f"latent_{index}", value.detach().clone())

    @with_global_lock
    def forward(self, x: Any = None, *more: Any, **named: Any) -> Tensor:
        values = dict(zip(self.names, buffer_slots(self).values(), strict=True))
        seen = self.observer(self._network, self.likelihood, values, pack_inputs(x, *more, **named))
        return seen.prediction if self.predicts else seen.outputs

    def _network(self, x: Tensor, /, **targets: Tensor | None) -> Any:
        positional, named = arguments(self.net, x)
        return self.net(*positional, **named, **targets)
