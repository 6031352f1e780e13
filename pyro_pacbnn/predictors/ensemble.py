"""A fixed average of drawn networks, as a plain module."""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.special import entr

from pyro_pacbnn._guard import LOCK
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.forward.calling import Takes, arguments, called, pack_inputs, with_rows
from pyro_pacbnn.model.forward.recording import record
from pyro_pacbnn.model.forward.sequences import fixed_depth
from pyro_pacbnn.model.likelihoods import Categorical, Gaussian
from pyro_pacbnn.predictors.familiarity import Familiarity

# Beyond the familiar range the weight of the members' opinion falls at this rate, to this floor.
_FADING, _LEAST_TRUST = 3.0, 1e-3


class Reading(NamedTuple):
    """All that a decision may read about each example, in float64.

    Attributes:
        outputs: Log-probabilities of the classes, or the predicted number.
        spread: The members' standard deviation on the top class's probability, or the
            standard deviation of the predicted number with its noise.
        novelty: The distance from the training inputs. Above 1 an input is unfamiliar. It is
            NaN where no rows were free to measure it by.
        epistemic: The mutual information, or the standard deviation of the members' numbers.
    """

    outputs: Tensor
    spread: Tensor
    novelty: Tensor
    epistemic: Tensor

    @classmethod
    def joined(cls, parts: Iterable["Reading"]) -> "Reading":
        return cls(*(torch.cat(field).cpu() for field in zip(*parts, strict=True)))


class Ensemble(nn.Module):
    """Gives the logarithm of its members' mean probabilities, or the mean of their predictions.

    On unfamiliar inputs the probabilities fade toward equal ones, in the same order. It reads the
    members, the familiarity, and a noise from before the BNN's training, and nothing else.
    """

    noise: Tensor | None
    takes = Takes()
    random_names: tuple[str, ...] = ()

    def __init__(
        self, bnn: BNN, draws: Sequence[Mapping[str, Tensor]], familiarity: Familiarity | None
    ) -> None:
        super().__init__()
        networks: list[Any] = bnn.predicting().networks(draws)
        depth = fixed_depth(networks[0], bnn.slots)
        self.body = networks[0][:depth] if depth else nn.Identity()
        self.members = nn.ModuleList(net[depth:] if depth else net for net in networks)
        self.familiarity, self.takes = familiarity, Takes.of(bnn.net, bnn.input_form)
        if not depth and len(draws) > 1 and bnn.observer is None:
            self.random_names = (*bnn.slots,)
        self.takes_reals = bnn.input_form is not None and bnn.input_form[1] == "float32"
        self.reader = copy.deepcopy(bnn.output_likelihood)
        for parameter in self.reader.parameters():  # A noise that `fit` may have learned.
            parameter.detach().zero_()
        self.has_noise_head = type(self.reader) is Gaussian and self.reader.scale == "input"
        noise = bnn.provenance.noise
        self.register_buffer("noise", None if noise is None else torch.tensor(noise))
        self.to(bnn.device).eval()

    def forward(self, x: Any = None, *more: Any, **named: Any) -> Tensor:
        x = pack_inputs(x, *more, **named)
        predictions = self.predictions(x)
        outputs = self.read(x, predictions).outputs.to(predictions.dtype)
        is_moved = isinstance(self.reader, Categorical) and self.reader.class_axis != -1
        return outputs.movedim(-1, self.reader.class_axis) if is_moved else outputs

    def predictions(self, x: Tensor) -> Tensor:
        """Each member's, along a new first axis."""
        if self.random_names and not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
            first, names = self.members[0], self.random_names
            with LOCK:  # A recording swaps the first member's weights for a moment.
                if recording := record(first, {n: first.get_parameter(n) for n in names}, x):
                    return torch.stack([recording.replay(member, {}) for member in self.members])
        if isinstance(self.body, nn.Identity):  # Copies, as a first layer may work in place.
            return torch.stack([called(member, x.clone()) for member in self.members])
        positional, named = arguments(self.body, x.clone())
        features = self.body(*positional, **named)
        copied = torch.clone if isinstance(features, Tensor) else copy.deepcopy
        return torch.stack([with_rows(member(copied(features)), x) for member in self.members])

    def read(self, x: Tensor, predictions: Tensor) -> Reading:
        size, flat = predictions.shape[:2], predictions.flatten(0, 1).double()
        novelty = flat.new_full(x.shape[:1], torch.nan)
        if self.familiarity is not None:
            novelty = self.familiarity(x).double()
        if self.reader.task == "classification":
            return _of_classes(self.reader.log_probs(flat).unflatten(0, size), novelty)
        means = self.reader.mean(flat).unflatten(0, size)
        if self.has_noise_head:
            noise = self.reader.noise(flat).unflatten(0, size).square().mean(0)
        else:
            noise = None if self.noise is None else self.noise.double().square()
        between = means.var(0, False)
        variance = torch.ones_like(between) if noise is None else between + noise
        widening = _by_row(novelty.nan_to_num().clamp_min(1), variance)
        return Reading(means.mean(0), variance.sqrt() * widening, novelty, between.sqrt())


def _of_classes(log_probs: Tensor, novelty: Tensor) -> Reading:
    probs = log_probs.exp()
    mean = probs.mean(0)
    top = mean.argmax(-1, keepdim=True).expand(probs.shape[0], *mean.shape[:-1], 1)
    trust = _by_row((-_FADING * (novelty.nan_to_num() - 1)).exp().clamp(_LEAST_TRUST, 1), mean)
    faded = trust * mean + (1 - trust) / mean.shape[-1]
    spread = probs.gather(-1, top).squeeze(-1).std(0, False)
    information = (entr(mean).sum(-1) - entr(probs).sum(-1).mean(0)).clamp_min(0)
    return Reading(faded.clamp_min(math.exp(-100)).log(), spread, novelty, information)


def _by_row(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *(1,) * (like.ndim - 1))
