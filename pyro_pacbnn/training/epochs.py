"""One epoch of training, whose steps never wait for the device."""

import math
import time
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from pyro.infer import SVI
from torch import Tensor
from tqdm.auto import tqdm

from pyro_pacbnn._processes import Team
from pyro_pacbnn._random import seeded
from pyro_pacbnn.data.examples import Examples
from pyro_pacbnn.errors import TrainingError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.initialisation import running_norms
from pyro_pacbnn.sampling.frozen import FrozenFeatures
from pyro_pacbnn.training.checkpoints import restore, snapshot
from pyro_pacbnn.training.defaults import Pace
from pyro_pacbnn.training.feeding import Feed
from pyro_pacbnn.training.history import Meter, validation_scores
from pyro_pacbnn.training.optimisers import SCHEDULES, Optimiser
from pyro_pacbnn.training.particles import Figures, averaged
from pyro_pacbnn.training.pyro_optimisers import PyroOptimiser
from pyro_pacbnn.training.steps import Program, Step

# The figures are read back this often, and after these first steps, in which they move fastest.
_STEPS_BETWEEN_READINGS = 32
_EARLY_READINGS = (4, 12)


class _NonFiniteLossError(Exception):
    pass


class _Unread(NamedTuple):
    """One step's figures, still on the device. `share` is this process's part of its batch."""

    loss: Tensor
    kl: Tensor
    risk: Tensor
    share: float
    size: int
    ramp: float


@dataclass
class Trainer:
    """Runs epochs through Pyro's `SVI`, and gives a row of the history for each.

    Attributes:
        losses: That of each step so far, at the full weight of the KL.
    """

    bnn: BNN
    feed: Feed
    step: Step
    optimiser: Optimiser
    pace: Pace
    schedule: str
    seed: int
    frozen: FrozenFeatures | None
    team: Team
    particles: int = 1
    losses: list[float] = field(default_factory=list)
    _unread: list[_Unread] = field(default_factory=list)
    _loss_sum: float = 0.0
    _count: int = 0
    _kl: float = 0.0

    def epoch(self, index: int, validation: Examples | None, bar: tqdm) -> dict[str, float]:
        """Train for one epoch. If that fails or is interrupted, go back to where it began."""
        last_good = snapshot(self.bnn)
        began = time.perf_counter()
        try:
            with seeded(self.seed, "training", index):
                row = self._train(index, bar)
        except (_NonFiniteLossError, torch.linalg.LinAlgError):
            restore(self.bnn, last_good)
            cause = "the inputs or targets are very large, or the network itself gives NaN"
            if index or self.losses or (self._unread and self._unread[0].loss.isfinite()):
                cause = (
                    f"the learning rate ({self.optimiser.lr:g}) is too high, or the data unscaled"
                )
            raise TrainingError(
                f"the loss stopped being finite in epoch {index + 1}, most likely because {cause}. "
                "The model is back in its state from before that epoch"
            ) from None
        except KeyboardInterrupt:
            restore(self.bnn, last_good)
            raise
        finally:
            self.optimiser.clear_gradients()
        if validation is not None:  # By one process, so that all stop at the same epoch.
            scored = (self.bnn, validation, self.seed, self.frozen)
            row |= self.team.by_first(lambda: validation_scores(*scored))
        if isinstance(self.optimiser, PyroOptimiser):
            self.optimiser.end_epoch(row)
        shown = {key: f"{row[key]:.4g}" for key in row if key not in ("epoch", "lr", "nll")}
        bar.set_description(f"epoch {index + 1}/{self.pace.epochs}", refresh=False)
        bar.set_postfix(shown, refresh=False)
        return row | {"seconds": time.perf_counter() - began}

    def _train(self, index: int, bar: tqdm) -> dict[str, float]:
        bnn = self.bnn
        feed = self.feed
        step = self.step
        goal = self.step.objective
        svi = SVI(bnn.model, bnn.guide, self.optimiser, loss=step, loss_and_grads=self._gradients)
        meter = Meter(bnn.output_likelihood)
        rate = 1.0
        self._loss_sum = 0.0
        self._count = 0
        epochs = self.pace.epochs
        warmup = self.pace.warmup
        interval = self.pace.spread_interval if step.can_rest else 1
        # Spreads that rest make up for it with longer steps.
        stride = feed.steps / math.ceil(feed.steps / interval)
        step.start_epoch()
        for number, (x, targets) in enumerate(feed):
            is_early = index * feed.steps + number in _EARLY_READINGS
            if self._unread and (is_early or number % _STEPS_BETWEEN_READINGS == 0):
                self._read()
            elapsed = index + number / feed.steps
            rate = SCHEDULES[self.schedule](elapsed / epochs)
            step.rests = number % interval > 0
            self.optimiser.scale_rates(rate, 0.0 if step.rests else stride)
            goal.done = elapsed / epochs
            goal.ramp = min(1.0, elapsed / warmup) if warmup else 1.0
            svi.step(x, targets)
            if feed.portion.is_counted:
                meter.add(step.seen)
            bar.update()
        self._average_statistics()
        with torch.no_grad():
            # Zero unless a value is not finite.
            flaws = torch.stack([(p * 0).sum() for p in self.optimiser.parameters]).sum()
        *totals, flaw = self._read(*meter.totals().to(bnn.device), flaws)
        if flaw != 0:
            raise _NonFiniteLossError
        return {
            "epoch": index + 1,
            "loss": self._loss_sum / self._count,
            **meter.means(totals),
            "kl": self._kl,
            **goal.summary(self._kl),
            "lr": self.optimiser.lr * rate,
        }

    def _gradients(self, model: Program, guide: Program, x: Tensor, targets: Tensor) -> float:
        """SVI would read back the loss that it gets, so it gets none."""
        goal = self.step.objective
        own = self.feed.portion

        def particle() -> Figures:
            loss = self.step(model, guide, x, targets)
            return Figures(loss, self.step.kl, loss if goal.risk is None else goal.risk)

        figures = averaged(particle, self.particles, self.optimiser.parameters)
        self._unread.append(_Unread(*figures, own.share, own.size, goal.ramp))
        if self.team.size > 1:
            self._sum_gradients(own.share)
        return 0.0

    @torch.no_grad()
    def _sum_gradients(self, share: float) -> None:
        """Give every process the gradient of the whole batch, in one exchange."""
        parameters = self.optimiser.parameters
        parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
        whole = self.team.summed(torch.cat([part.flatten() for part in parts]).mul_(share))
        for p, part in zip(parameters, whole.split([p.numel() for p in parameters]), strict=True):
            p.grad = torch.empty_like(p).copy_(part.view(p.shape))

    def _average_statistics(self) -> None:
        """Each process's batch norms have seen only its own examples."""
        if self.team.size == 1:
            return
        for norm in running_norms(self.bnn.net).values():
            if norm.training:
                self.team.summed(norm.running_mean.div_(self.team.size))
                self.team.summed(norm.running_var.div_(self.team.size))

    def _read(self, *more: Tensor) -> list[float]:
        """Bring the steps' figures and `more` to the host at once, summed over the processes."""
        steps = self._unread
        goal = self.step.objective
        columns = (
            [step.loss for step in steps],
            [step.kl for step in steps],
            [step.risk for step in steps],
        )
        figures = torch.stack([torch.stack(column).double() for column in columns], 1)
        if self.team.size > 1:
            figures *= figures.new_tensor([step.share for step in steps])[:, None]
        whole = torch.cat([figures.flatten(), *(value.double().view(1) for value in more)])
        values = self.team.summed(whole).tolist()
        count = figures.numel()
        losses, kls, risks = (values[start:count:3] for start in range(3))
        if not all(map(math.isfinite, losses + kls)):
            raise _NonFiniteLossError
        for step, loss, kl in zip(steps, losses, kls, strict=True):
            self.losses.append(loss + (1 - step.ramp) * goal.kl_weight * kl / goal.n)
            self._loss_sum += loss * step.size
            self._count += step.size
        self._kl = kls[-1]
        self._unread = []
        goal.note(risks, self._kl, self.step.seen)
        return values[count:]
