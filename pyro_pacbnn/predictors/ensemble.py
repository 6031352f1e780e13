"""A fixed average of drawn networks, as a plain module."""

import copy
import math
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.special import entr

from pyro_pacbnn._guard import LOCK
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.forward.calling import Form, Takes, arguments, called, pack_inputs, with_rows
from pyro_pacbnn.model.forward.recording import record
from pyro_pacbnn.model.forward.sequences import fixed_depth
from pyro_pacbnn.model.likelihoods import Categorical, Likelihood
from pyro_pacbnn.nets.committee import committee_in
from pyro_pacbnn.predictors.base import Scores
from pyro_pacbnn.predictors.familiarity import Familiarity

# Beyond the familiar range the weight of the members' opinion falls at this rate, to this floor.
_FADING = 3.0
_LEAST_TRUST = 1e-3
# No log-probability is lower, so that the thresholds' grids reach beyond them all.
LEAST_LOG_PROBABILITY = -100.0


class Ensemble(nn.Module):
    """Gives the logarithm of its members' mean probabilities, or the mean of their predictions.

    On unfamiliar inputs the probabilities fade toward the base rates. It reads the members, the
    familiarity, and a noise from before the BNN's training, and nothing else.
    """

    noise: Tensor | None
    of_committees = False

    def __init__(
        self,
        networks: Sequence[Any],
        likelihood: Likelihood,
        *,
        random_names: Sequence[str] = (),
        input_form: Form | None = None,
        familiarity: Familiarity | None = None,
        noise: Sequence[float] | None = None,
        of_committees: bool = False,
    ) -> None:
        """Average `networks`, which it keeps without a copy.

        Args:
            networks: The members.
            likelihood: The plain likelihood that reads their outputs.
            random_names: The parameters in which they differ. What comes before those runs once.
            input_form: The shapes and keywords of their inputs, if those are known.
            familiarity: The distance from the training inputs.
            noise: For a regression, the standard deviation of each target's noise.
            of_committees: Whether each network begins with a `Committee`, and stands for all its
                members by their shares, in place of the one that it would pick.
        """
        super().__init__()
        depth = fixed_depth(networks[0], random_names)
        self.body = networks[0][:depth] if depth else nn.Identity()
        self.members = nn.ModuleList(net[depth:] if depth else net for net in networks)
        self.of_committees = of_committees
        self.familiarity = familiarity
        self.random_names = tuple(random_names) if not depth and len(networks) > 1 else ()
        self.input_form = input_form
        self.takes = Takes.of(networks[0], input_form)
        self.takes_reals = input_form is not None and input_form[1] == "float32"
        self.reader: Any = copy.deepcopy(likelihood)
        for parameter in self.reader.parameters():  # A noise that `fit` may have learned.
            parameter.detach().zero_()
        self.has_noise_head = getattr(self.reader, "scale", None) == "input"
        self.register_buffer("noise", None if noise is None else torch.tensor(noise))
        self.to(first_tensor(self.members, self.body).device).eval()

    @classmethod
    def drawn_from(
        cls, bnn: BNN, draws: Sequence[Mapping[str, Tensor]], familiarity: Familiarity | None
    ) -> "Ensemble":
        """The average of a BNN's network at each of these draws of its weights."""
        ensemble = cls(
            bnn.predicting().networks(draws),
            bnn.output_likelihood,
            random_names=list(bnn.slots) if bnn.observer is None else (),
            input_form=bnn.input_form,
            familiarity=familiarity,
            noise=bnn.provenance.noise,
            of_committees=bnn.observer is None and committee_in(bnn.net) is not None,
        )
        ensemble.takes = Takes.of(bnn.net, bnn.input_form)  # A member may wrap the network.
        return ensemble

    def require_same_familiarity(self, stored: nn.Module) -> None:
        """For `verify`, where this one was fitted anew on the certificate's data."""
        ours = self.familiarity
        theirs = getattr(stored, "familiarity", None)
        if not (ours.agrees_with(theirs) if ours and theirs else ours is theirs):
            raise CertificateError("the stored network is not the one that this data gives")

    def forward(self, x: Any = None, *more: Any, **named: Any) -> Tensor:
        x = pack_inputs(x, *more, **named)
        predictions = self.predictions(x)
        outputs = self.scores(x, predictions).outputs.to(predictions.dtype)
        is_moved = isinstance(self.reader, Categorical) and self.reader.class_axis != -1
        return outputs.movedim(-1, self.reader.class_axis) if is_moved else outputs

    def predictions(self, x: Tensor) -> Tensor:
        """Each member's, along a new first axis."""
        if self.of_committees:
            return torch.cat([_of_each_member(network, x) for network in self.members])
        if self.random_names and not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
            first = self.members[0]
            weights = {name: first.get_parameter(name) for name in self.random_names}
            with LOCK:  # A recording swaps the first member's weights for a moment.
                if recording := record(first, weights, x):
                    return torch.stack([recording.replay(member, {}) for member in self.members])
        if isinstance(self.body, nn.Identity):  # Copies, as a first layer may work in place.
            return torch.stack([called(member, x.clone()) for member in self.members])
        positional, named = arguments(self.body, x.clone())
        features = self.body(*positional, **named)
        copied = torch.clone if isinstance(features, Tensor) else copy.deepcopy
        return torch.stack([with_rows(member(copied(features)), x) for member in self.members])

    def scores(self, x: Tensor, predictions: Tensor) -> Scores:
        """Those of the inputs `x`, from each member's predictions of them."""
        size = predictions.shape[:2]
        flat = predictions.flatten(0, 1).double()
        novelty = flat.new_full(x.shape[:1], torch.nan)
        if self.familiarity is not None:
            novelty = self.familiarity(x).double()
        if self.reader.task == "classification":
            return self._of_classes(self.reader.log_probs(flat).unflatten(0, size), novelty)
        noise = None if self.noise is None else self.noise.double().square()
        if self.has_noise_head:
            noise = self._mean(self.reader.noise(flat).unflatten(0, size).square())
        return self._of_numbers(self.reader.mean(flat).unflatten(0, size), noise, novelty)

    def _of_numbers(self, numbers: Tensor, noise: Tensor | None, novelty: Tensor) -> Scores:
        """The members are averaged on the scale where the variance `noise` is Gaussian."""
        transform = self.reader.transform
        transformed = transform.applied(numbers)
        between = self._variance(transformed)
        variance = torch.ones_like(between) if noise is None else between + noise
        widening = _by_row(novelty.nan_to_num().clamp_min(1), variance)
        return Scores(
            outputs=transform.undone(self._mean(transformed)),
            spread=transform.widened(variance.sqrt(), widening),
            novelty=novelty,
            epistemic=self._variance(numbers).sqrt(),
            transform=transform,
            knows_its_noise=noise is not None,
        )

    def _of_classes(self, log_probs: Tensor, novelty: Tensor) -> Scores:
        probs = log_probs.exp()
        mean = self._mean(probs)
        top = mean.argmax(-1, keepdim=True).expand(probs.shape[0], *mean.shape[:-1], 1)
        trust = (-_FADING * (novelty.nan_to_num() - 1)).exp().clamp(_LEAST_TRUST, 1)
        trust = _by_row(trust, mean)
        ignored = getattr(self.reader, "ignore_label", None)
        rates = None if self.familiarity is None else self.familiarity.base_rates(mean, ignored)
        rest = (1 - trust) / mean.shape[-1] if rates is None else (1 - trust) * rates
        faded = (trust * mean + rest).clamp_min(math.exp(LEAST_LOG_PROBABILITY))
        spread = self._variance(probs.gather(-1, top).squeeze(-1)).sqrt()
        information = (entr(mean).sum(-1) - self._mean(entr(probs).sum(-1))).clamp_min(0)
        return Scores(faded.log(), spread, novelty, information)

    def _mean(self, values: Tensor) -> Tensor:
        """Over the first axis, which is that of `predictions`."""
        if not self.of_committees:
            return values.mean(0)
        networks: Any = self.members
        shares = torch.cat([network[0].shares for network in networks]).to(values)
        return (_by_row(shares / shares.sum(), values) * values).sum(0)

    def _variance(self, values: Tensor) -> Tensor:
        if not self.of_committees:
            return values.var(0, False)
        return self._mean((values - self._mean(values)).square())


def first_tensor(*modules: nn.Module) -> Tensor:
    """It shows where they compute, and in what precision. Without any, that is float32 on a CPU."""
    tensors = (t for module in modules for t in chain(module.parameters(), module.buffers()))
    return next((t for t in tensors if t.is_floating_point()), torch.zeros(()))


def _of_each_member(network: Any, x: Tensor) -> Tensor:
    committee, *later_layers = network
    outputs: Tensor = committee.of_each_member(x)
    for layer in later_layers:
        outputs = layer(outputs)
    return outputs


def _by_row(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *(1,) * (like.ndim - 1))
