"""What a BNN learns about itself at its first batch: what its `forward` and likelihood sample.

Nothing here changes the model. It runs on copies, as a layer may set itself up from the first
batch that it sees.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from pyro_pacbnn._private_names import TraceSite
from pyro_pacbnn._random import seeded
from pyro_pacbnn.model.distributions import tensors_in
from pyro_pacbnn.model.forward import calling
from pyro_pacbnn.model.forward.activation_checkpointing import uses_checkpoints
from pyro_pacbnn.model.forward.sequences import run_at
from pyro_pacbnn.model.likelihoods import Likelihood
from pyro_pacbnn.model.likelihoods.base import InModel
from pyro_pacbnn.model.provenance.attributes import copy_around, copy_attributes
from pyro_pacbnn.model.pyro_models import discovery
from pyro_pacbnn.model.pyro_models.likelihood_runner import Network, Observation, Observer
from pyro_pacbnn.model.tensors import all_tensors


@dataclass(frozen=True)
class Findings:
    """What the first batch showed.

    Attributes:
        likelihood: The model's likelihood, or `InModel` if the network observes the targets itself.
        observer: What runs the model, or None if it samples nothing and its likelihood is plain.
        own_latents: The names of the latents that are no weights.
        own_priors: A module that samples those, if there are any.
        read_tensors: The likelihood's tensors that reach a prediction.
    """

    likelihood: Likelihood
    observer: Observer | None = None
    own_latents: tuple[str, ...] = ()
    own_priors: nn.Module | None = None
    read_tensors: list[str] = field(default_factory=list)


def examine(
    net: nn.Module,
    likelihood: Likelihood,
    x: Tensor,
    *,
    slots: Mapping[str, str],
    weights: dict[str, Tensor],
    latents: Collection[str],
    place: Callable[[Tensor], Tensor],
    like: Tensor,
) -> Findings:
    """Run a model on its first batch and on made-up ones, and report what it samples.

    Args:
        net: The model's network.
        likelihood: Its likelihood.
        x: The first batch of inputs.
        slots: Where the random weights go in the network.
        weights: A value for each of them.
        latents: The names of the latents that the prior samples.
        place: Moves inputs to the model's device and type.
        like: A tensor of that device and type.
    """
    net = copy_attributes(net).eval()
    network = partial(run_at, net, slots, weights, None)
    form = calling.form_of(x)
    no_targets = discovery.no_targets(net, x)
    fill = discovery.usable_fill(lambda inputs: network(place(inputs), **no_targets), form)
    small = place(calling.made_up_inputs(form, 2, fill))
    large = place(calling.made_up_inputs(form, 3, fill))

    observer = discovery.find_observer(net, network, likelihood, x, [small, large])
    if observer is None:
        return Findings(likelihood)
    observer.to(like.device, like.dtype)
    observer.fill = fill
    if observer.argument:
        likelihood = InModel()

    trial = _Trial(observer, network, copy_attributes(likelihood).eval(), small, [large, x])
    observer.reader = discovery.reader_for(trial.run().distribution, likelihood)
    # A weight that is derived reads its latents before the model runs.
    are_weights_drawn = all(name in latents for name in weights)
    drawn = trial.values | weights if are_weights_drawn else trial.values
    observer.unread = frozenset(name for name, value in drawn.items() if not trial.reads(value))
    read_tensors = [name for name, tensor in all_tensors(likelihood).items() if trial.reads(tensor)]
    if observer.argument or observer.needs_values:
        read_latents = trial.values.keys() - observer.unread
        observer.needs_values = bool(read_latents or observer.shelf.constraints)
    own_priors = trial.own_priors(net, slots, weights)
    return Findings(likelihood, observer, tuple(trial.values), own_priors, read_tensors)


class _Trial:
    """A model on the made-up inputs `x`, with each of its own latents at the middle of its prior.

    It refuses a model whose latents have other priors on any of `other_inputs`.
    """

    def __init__(
        self,
        observer: Observer,
        network: Network,
        likelihood: Likelihood,
        x: Tensor,
        other_inputs: list[Tensor],
    ) -> None:
        self.observer = observer
        self.network = network
        self.likelihood = likelihood
        self.x = x
        self.sites = self._sites_on(x)
        for inputs in other_inputs:
            discovery.require_same_priors(self.sites, self._sites_on(inputs))
        self.values = {name: site["value"].clone() for name, site in self.sites.items()}

    def _sites_on(self, x: Tensor) -> dict[str, TraceSite]:
        return discovery.own_latents(self.observer, self.network, self.likelihood, x)

    def run(self) -> Observation:
        return self.observer(self.network, self.likelihood, self.values, self.x)

    def reads(self, tensor: Tensor) -> bool:
        """Whether the outputs or the prediction depend on this tensor."""
        return discovery.reaches([tensor], lambda: self.run().readable)

    def own_priors(
        self, net: nn.Module, slots: Mapping[str, str], weights: Mapping[str, Tensor]
    ) -> nn.Module | None:
        """A module that samples the model's own latents, and runs the model only if it must."""
        if not self.values:
            return None
        if self._are_priors_constant(weights):
            return discovery.ConstantPriors({name: site["fn"] for name, site in self.sites.items()})
        return discovery.RerunPriors(net, slots, self.likelihood, self.observer, self.x)

    def _are_priors_constant(self, weights: Mapping[str, Tensor]) -> bool:
        with torch.enable_grad():
            if any(tensor.requires_grad for tensor in tensors_in(self._priors())):
                return False
        return not discovery.reaches([*weights.values(), *self.values.values()], self._priors)

    def _priors(self) -> list[Distribution]:
        sandbox = self.observer.watch(self.values)
        self.observer.run(self.network, self.likelihood, sandbox, self.x, None)
        return [sandbox.sites[name]["fn"] for name in self.values]


def runs_layers_again(
    net: nn.Module, slots: Mapping[str, str], weights: Mapping[str, Tensor], x: Tensor
) -> bool:
    """Whether the network, in its present mode, uses activation checkpointing."""
    buffers = {name: buffer.clone() for name, buffer in net.named_buffers()}
    net = copy_around(net, all_tensors(net) | buffers)
    x = x[torch.arange(2) % len(x)]
    no_targets = discovery.no_targets(net, x)
    with torch.no_grad(), seeded(0, "checkpoints"), discovery.exploring():
        return uses_checkpoints(partial(run_at, net, slots, weights, None, x, **no_targets))
