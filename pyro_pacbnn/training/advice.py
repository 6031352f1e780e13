"""Warnings that say why training goes badly, and what to change."""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, variance

import torch
from torch import Tensor

from pyro_pacbnn._random import seeded
from pyro_pacbnn._warn import warn
from pyro_pacbnn.errors import TrainingWarning
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.forward.final_activation import last_squash
from pyro_pacbnn.model.initialisation import running_norms
from pyro_pacbnn.model.likelihoods import Classification, Gaussian
from pyro_pacbnn.model.overrides import is_overridden
from pyro_pacbnn.training.feeding import Feed
from pyro_pacbnn.training.options import Options
from pyro_pacbnn.vocabulary import is_offered

_EXAMPLES_READ = 1024
_FAR = 20.0  # A scale is far from 1 beyond this factor.
_NEAR_A_CONSTANT = 0.97
_FALL_THAT_MATTERS = 0.02  # In nats for each of an example's targets.
_FALL_IN_SHARE = 0.04
_HEAVY_KL = 0.2  # In nats for each example.
_MUCH_UNEXPLAINED = 1 / 3


class Adviser:
    """Looks at a model before its training, and at the figures of that training after it."""

    def __init__(self, bnn: BNN, feed: Feed, options: Options) -> None:
        self.bnn = bnn
        self.n = feed.n
        is_elbo = options.objective != "certificate" and not is_overridden(bnn)
        self.has_whole_kl = bool(bnn.latents) and is_elbo and options.kl_weight >= 1
        self.has_light_kl = is_elbo and options.kl_weight < 1
        step = math.ceil(len(feed.examples) / _EXAMPLES_READ)
        x, y = feed.tensors or feed.prepared(*feed.examples.take(slice(None, None, step)))
        self.x = x[::step] if feed.tensors else x
        row_weights = feed.examples.row_weights
        if row_weights is not None and not feed.tensors:
            row_weights = row_weights[::step]
        self.row_weights = row_weights
        weights = {name: w.requires_grad_() for name, w in bnn.mean_weights().items()}
        with torch.enable_grad(), seeded(0, "trial"):
            first = bnn.as_built().observe(weights, feed.probe).prediction
        self.squash = last_squash(first)
        self.first = first.detach()  # A live autograd graph would stand in a CUDA graph's way.
        self.targets = bnn.output_likelihood.targets(self.first, y)
        if isinstance(bnn.output_likelihood, Gaussian):  # The history's RMSE is on that scale too.
            self.targets = bnn.output_likelihood.transform.applied(self.targets)
        self.has_warned_of_scale = False

    def before(self) -> None:
        """Warn of a final softmax, and of inputs or targets that are far from unit scale."""
        squash = self.squash
        if squash and isinstance(self.bnn.likelihood, Classification):
            _warn(
                f"the network ends in a {squash}, but the likelihood reads its outputs as logits, "
                f"so the probabilities will be wrong. Remove the {squash}"
            )
        # Only where the first outputs show that the network does not scale them itself.
        is_loud = _size(self.first) > _FAR / 4 and not running_norms(self.bnn.net)
        causes = [*self._input_scale()] if is_loud and not self._predicts_far() else []
        if causes or not self._predicts_far():
            causes += self._target_scale()
        for cause in causes:
            self.has_warned_of_scale = True
            _warn(f"training is likely to fail: {cause}")

    def after(self, last: Mapping[str, float], losses: Sequence[float]) -> None:
        """`last` is the history's last row, and `losses` are those of the steps, at full KL."""
        causes = [*self._input_scale()]
        if causes or not self._predicts_far():
            causes += self._target_scale()
        hint = "" if self.has_warned_of_scale else "".join(f". Also, {cause}" for cause in causes)
        if self._is_like_a_constant(last):
            lighter = ""
            if self.bnn.sites and is_offered("kl_weight"):
                step = 'pass kl_weight="auto"' if self.has_whole_kl else "lower kl_weight"
                lighter = f"; {step} or widen the prior, if the KL outweighs the data"
            elif self.bnn.sites and not self.has_light_kl and is_offered("prior"):
                lighter = "; widen the prior, if it is too narrow for the network to learn"
            _warn(
                "on its own training data the model is little or no better than a constant answer. "
                f"Train for more epochs{lighter}; or check that the inputs "
                f"say anything about the targets{hint}"
            )
        elif self._is_held_back(last):
            tempering = ""
            if is_offered("kl_weight"):
                tempering = (
                    'pass kl_weight="auto", which tempers the posterior as far as validation rows '
                    "support, or "
                )
            _warn(
                f"the KL, at {last['kl'] / self.n:.2g} nats an example, seems to hold the fit "
                f"back. For a more accurate model {tempering}train for more epochs{hint}"
            )
        elif self._was_still_falling(last, losses):
            _warn(f"the loss was still falling when training ended. Train for more epochs{hint}")

    def _was_still_falling(self, last: Mapping[str, float], losses: Sequence[float]) -> bool:
        gain = _fall(losses) * self._unexplained(last)
        if self.has_light_kl and "error" in last:
            # A light KL goes on falling long after the labels are fitted, which helps no one.
            gain = min(gain, last["nll"])
        return gain > _FALL_THAT_MATTERS * self.targets[0].numel()

    def _predicts_far(self) -> bool:
        """Whether the untrained network already answers on the scale of the targets."""
        reader = self.bnn.output_likelihood
        if not isinstance(reader, Gaussian):
            return False
        size = _size(reader.transform.applied(reader.mean(self.first)))
        wanted = _size(self.targets)
        return wanted / 30 < size < wanted * 4

    def _input_scale(self) -> Iterator[str]:
        if not self.x.is_floating_point():
            return
        size = float(self.x.double().square().mean(0).max().sqrt())
        if size > _FAR or 0 < size < 1 / _FAR:
            yield (
                f"the inputs are far from unit scale (the largest are about {size:.3g}). "
                "Standardise them, unless the network does"
            )

    def _target_scale(self) -> Iterator[str]:
        if not isinstance(self.bnn.likelihood, Gaussian) and not self._is_located():
            return
        targets = self.targets.double()
        mean = float(targets.mean())
        spread = float(targets.std(correction=0))
        if _size(targets) > _FAR or 0 < spread < 1 / _FAR:
            yield (
                f"the targets are far from unit scale (mean {mean:.3g}, standard deviation "
                f"{spread:.3g}). Standardise them, and undo that with the prediction's `rescaled`"
            )

    def _is_located(self) -> bool:
        """Real targets of a user's own likelihood. Counts and rates have a link of their own."""
        return self.bnn.output_likelihood.task == "regression" and bool((self.targets % 1).any())

    def _unexplained(self, last: Mapping[str, float]) -> float:
        """A regression's NLL falls with its noise long after that has stopped mattering."""
        if "rmse" not in last:
            return 1.0
        spread = float(self.targets.double().var(0, correction=0).mean())
        return last["rmse"] ** 2 / spread if spread else 0.0

    def _is_held_back(self, last: Mapping[str, float]) -> bool:
        """On noisy data much stays unexplained too, but there the KL ends small."""
        if not self.has_whole_kl or last["kl"] < _HEAVY_KL * self.n:
            return False
        if "rmse" in last:
            return self._unexplained(last) > _MUCH_UNEXPLAINED
        return last["nll"] > _MUCH_UNEXPLAINED * self._constant_scores()[1]

    def _is_like_a_constant(self, last: Mapping[str, float]) -> bool:
        if not isinstance(self.bnn.output_likelihood, Classification):
            return self._unexplained(last) >= _NEAR_A_CONSTANT**2
        error, entropy = self._constant_scores()
        # A model of a rare class may never predict it, and still know much about it.
        return (
            last["error"] >= _NEAR_A_CONSTANT * error > 0
            and last["nll"] >= _NEAR_A_CONSTANT * entropy
        )

    def _constant_scores(self) -> tuple[float, float]:
        """The error and the NLL of the best constant classifier."""
        reader = self.bnn.output_likelihood
        labels, known = reader.known(self.targets.reshape(len(self.targets), -1).cpu())
        counts = torch.zeros(int(labels.max()) + 1, labels.shape[1])
        mass = torch.ones(labels.shape) if known is None else known.float()
        if self.row_weights is not None:  # Training met the rows in these proportions.
            mass = mass * (self.row_weights / self.row_weights.mean()).to(mass)[:, None]
        counts.scatter_add_(0, labels, mass)
        error = 1 - counts.amax(0).sum() / counts.sum()
        entropy = -counts.xlogy(counts / counts.sum(0).clamp_min(1)).sum() / len(labels)
        return float(error), float(entropy)


def _fall(losses: Sequence[float]) -> float:
    """From the third quarter of the steps to the last, or 0 if noise or annealing explains it."""
    quarter = len(losses) // 4
    if quarter < 2:
        return losses[0] - losses[-1] if losses else 0.0
    earlier = losses[-2 * quarter : -quarter]
    later = losses[-quarter:]
    fall = fmean(earlier) - fmean(later)
    noise = math.sqrt(2 * variance(later) / quarter)
    return fall if fall > max(_FALL_IN_SHARE * abs(fmean(later)), 2 * noise) else 0.0


def _size(values: Tensor) -> float:
    return float(values.double().square().mean().sqrt())


def _warn(message: str) -> None:
    warn(message, TrainingWarning)
