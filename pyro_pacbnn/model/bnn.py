"""The Bayesian neural network."""

import copy
import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.distributions import Distribution
from torch import Tensor, nn

from pyro_pacbnn._guard import with_global_lock
from pyro_pacbnn._private_names import is_deterministic
from pyro_pacbnn._random import seeded
from pyro_pacbnn.model.forward.activation_checkpointing import run_with_recomputation
from pyro_pacbnn.model.forward.calling import pack_inputs, with_rows
from pyro_pacbnn.model.forward.recording import Recording
from pyro_pacbnn.model.forward.sequences import is_stock, run_at
from pyro_pacbnn.model.guides import GuideFactory, Normals
from pyro_pacbnn.model.local_params import announce_params
from pyro_pacbnn.model.parts import DEFAULT_PRIOR, LikelihoodSpec, ModelParts
from pyro_pacbnn.model.plain_networks import copies_at
from pyro_pacbnn.model.priors.latents import fixed_priors, learned_values
from pyro_pacbnn.model.provenance.fitted_prior import PriorSpec
from pyro_pacbnn.model.pyro_models.likelihood_runner import (
    Network,
    Observation,
    WithFixedLatents,
)
from pyro_pacbnn.model.pyro_models.pyro_sandbox import Sandbox
from pyro_pacbnn.model.pyro_models.unsupported import refuse_unsupported_tools
from pyro_pacbnn.model.set_up import runs_layers_again

__all__ = ["BNN", "DEFAULT_PRIOR", "LikelihoodSpec", "PriorSpec"]


class BNN(ModelParts):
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
            `"mixture"` averages five mean-field posteriors from different starts, and
            `"mixture:K"` averages K. They disagree away from the data, where one is too sure.
        init_scale: The guide's first scale. By default, the prior's own where the prior is
            centred on a network, and elsewhere one that moves a weight by at most 0.01.
        seed: Seeds the fresh initialisation that a prior may be centred on.

    Attributes:
        sites: The shape of each random weight, by name.
        prior: The prior as it was passed. It cannot be assigned: build another BNN.
        likelihood: The model's own copy of the likelihood.
        columns: The names of the inputs, if it was trained on a DataFrame. Later ones are matched
            by them.
        kl_weight: The weight of the KL in its last `fit`, or None. Below 1, the posterior is
            tempered: narrower than Bayes' rule would make it.
    """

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
        super().__init__(net, prior, likelihood, guide, init_scale, seed)

    # --- As a Pyro model and guide ----------------------------------------------------------------

    def model(self, x: Tensor, y: Tensor | None = None, size: int | None = None) -> Tensor:
        """The Pyro model. `size` is that of the whole data set when `x` is a minibatch."""
        refuse_unsupported_tools()
        x = pack_inputs(x)
        y = None if y is None else torch.as_tensor(y)
        self.set_up(x)
        inputs = self.place(x)
        if torch.is_grad_enabled() and not isinstance(inputs, Recording):
            # This copies the network once, and Pyro then unlinks the parameters that SVI has seen.
            self.recomputes(inputs)
        weights = self.program()
        self._announce_parameters()
        observation = self.observe(weights, inputs, None if y is None else self.place(y))
        for name, site in observation.sites.items():
            if is_deterministic(site):
                pyro.deterministic(name, site["value"])
        scale = 1.0 if size is None else size / len(x)
        with pyro.plate("data", len(x), device=self.device), poutine.scale(scale=scale):
            if self.observer is None:
                self.likelihood.observe(observation.outputs, y)
            else:
                self.observer.emit(observation)
        if y is not None and torch.is_grad_enabled() and not torch.jit.is_tracing():
            self.provenance.note_batch(x, y)
        return observation.outputs

    def _announce_parameters(self) -> None:
        """Show stock SVI the deterministic parameters, so that it trains them too."""
        parts = {"net": self.net, "likelihood": self.likelihood, "model": self.observer}
        for prefix, part in parts.items():
            if part is not None:
                announce_params(part, prefix)

    def guide(self, x: Any = None, y: Any = None, size: int | None = None) -> Any:
        """The Pyro guide. It takes the model's arguments, and its draws depend on none of them."""
        refuse_unsupported_tools()
        if x is not None:
            self.set_up(x)
        return self.variational()

    # --- Its weights ------------------------------------------------------------------------------

    @with_global_lock
    @torch.no_grad()
    def posterior(self) -> dict[str, Distribution]:
        """A snapshot on the CPU of the guide's marginal for each latent, element by element.

        Under a mixture or a correlated guide, samples of the marginals are no draw of a network.
        """
        return copy.deepcopy(self.variational).cpu().requires_grad_(False).marginals()

    @with_global_lock
    @torch.no_grad()
    def learned_prior(self) -> dict[str, Tensor]:
        """The values that the prior has learned, by their names in Pyro, as it reads them."""
        return learned_values(self.program, self.latents)

    def weight_normals(self) -> Normals:
        """(loc, scale) of the weights that are independent Gaussians under the guide."""
        normals = self.variational.normals() or {}
        if not self.sites.keys() <= self.latents.keys():
            return {}  # A derived weight may be a function of these, and so not independent.
        return {
            name: normal
            for name, normal in normals.items()
            if name in self.sites and self.latents[name].is_real
        }

    def fixed_priors(self, without: Collection[str] = ()) -> dict[str, Distribution] | None:
        """The prior of each latent not in `without`, or None if any depends on another latent."""
        with seeded(0, "structure"), torch.no_grad():
            return fixed_priors(self.program, self.latents, without)

    def network(self, weights: Mapping[str, Tensor] | None = None) -> nn.Module:
        """A copy of the user's module at `weights`, by default the centre of the posterior.

        If its `forward` samples or fetches values that shape the outputs, the copy is wrapped in
        a module that fixes those too.
        """
        return self.networks([self.mean_weights() if weights is None else weights])[0]

    @with_global_lock
    def networks(self, draws: Sequence[Mapping[str, Tensor]]) -> list[nn.Module]:
        """`network` for each draw. They share one copy of the frozen parameters."""
        self.note_training()  # The copies must carry the marks of a loop that is not ours.
        copies = copies_at(self.net, self.sites, draws)
        if self.observer is None or not (self.gives_predictions or self.observer.needs_values):
            return copies
        wrapped: list[nn.Module] = []
        for plain, weights in zip(copies, draws, strict=True):
            likelihood, observer = copy.deepcopy((self.likelihood, self.observer))
            values = self._own_values(weights)
            fixed = WithFixedLatents(plain, likelihood, observer, values, self.gives_predictions)
            wrapped.append(fixed.eval())
        return wrapped

    # --- Running it -------------------------------------------------------------------------------

    def predicting(self) -> "BNN":
        """A view whose `run` and `network` give the predictions in place of the outputs.

        It has the same network, and so shares the model's provenance.
        """
        if self.observer is None:
            return self
        view = copy.copy(self)
        view.gives_predictions = True
        return view

    @with_global_lock
    def run(self, weights: Mapping[str, Tensor], x: Tensor) -> Tensor:
        """The network's outputs at the given weights."""
        return self.run_layers(weights, pack_inputs(x), None)

    def run_layers(self, weights: Mapping[str, Tensor], x: Tensor, layers: slice | None) -> Tensor:
        """`run` for part of an `nn.Sequential`, or with None for the whole network."""
        self.set_up(x)
        network = self.at(weights, layers)
        if self.observer is None:
            with Sandbox({}) if self.has_pyro_modules else nullcontext():
                return with_rows(network(x), x)
        values = self._own_values(weights)
        reaches_the_end = layers is None or layers.stop is None
        if self.observer.argument or (self.gives_predictions and reaches_the_end):
            return self.observer(network, self.likelihood, values, x).prediction
        with self.observer.watch(values):
            return with_rows(network(x), x)

    def observe(
        self, weights: Mapping[str, Tensor], x: Tensor, y: Tensor | None = None
    ) -> Observation:
        """One run of the whole model. A plain likelihood is left for the caller to apply."""
        self.set_up(x)
        if self.observer is None:
            outputs = self.run(weights, x)
            return Observation(outputs, outputs, y)
        return self.observer(self.at(weights), self.likelihood, self._own_values(weights), x, y)

    def at(self, weights: Mapping[str, Tensor], layers: slice | None = None) -> Network:
        """The network, or some of its layers, as a function of the inputs at these weights."""
        values = self._with_blanks(weights)

        def network(x: Tensor, /, **targets: Tensor | None) -> Any:
            is_whole = layers is None and not isinstance(x, Recording)
            if is_whole and torch.is_grad_enabled() and self.recomputes(x):
                return run_with_recomputation(self.net, self.slots, values, x)
            return run_at(self.net, self.slots, values, layers, x, **targets)

        return network

    def recomputes(self, x: Tensor) -> bool:
        """Whether it uses activation checkpointing in its present mode. One run settles that."""
        mode = self.net.training
        if mode not in self._recomputes_in_mode:
            found = not is_stock(self.net) and runs_layers_again(
                self.net, self.slots, self.mean_weights(), x
            )
            if found and self.has_pyro_modules:
                raise ValueError(
                    "activation checkpointing would run Pyro's statements twice: remove it"
                )
            self._recomputes_in_mode[mode] = found
        return self._recomputes_in_mode[mode]

    def _with_blanks(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Add NaN for each missing nuisance latent, so that any use of it shows in the outputs."""
        blanks = {
            name: self.program.anchor.new_full((), math.nan).expand(self.latents[name].shape)
            for name in self.nuisance_latents
            if name not in weights
        }
        return blanks | dict(weights)

    def _own_values(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The model's own latents. Those that `weights` lacks are at the posterior's centre."""
        values = self._with_blanks(weights)
        if any(name not in values for name in self.own_latents):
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
                lambda _: self.provenance.note_batch(x, torch.empty(len(x), 0, device=x.device))
            )
        return outputs
