"""The state between two epochs, from which a run goes on as if it had never stopped."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pyro_pacbnn._processes import Team
from pyro_pacbnn.data.seen import Seen
from pyro_pacbnn.errors import StorageError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.priors import Gaussian
from pyro_pacbnn.model.provenance import marks, record
from pyro_pacbnn.model.tensors import all_tensors
from pyro_pacbnn.storage.backbones import needs_earlier_backbones
from pyro_pacbnn.storage.migrations import training_defaults
from pyro_pacbnn.storage.models import hash_tensors, stored_sample
from pyro_pacbnn.storage.tensor_files import (
    plain_number,
    read_tensors,
    under_prefix,
    with_prefix,
    write_tensors,
)
from pyro_pacbnn.training.objectives import Objective
from pyro_pacbnn.training.optimisers import Optimiser

FORMAT = 3


@dataclass(frozen=True)
class Origin:
    """The format and the warm-up that a run began with, which it keeps to its end."""

    format: int
    warmup: float | None = None

    @classmethod
    def of(cls, path: Path | None, format_: int = FORMAT) -> "Origin":
        """That of the checkpoint there, or else of a new run in that format."""
        if path is None or not path.exists():
            return cls(format_)
        header = read_tensors(path)[1]
        if header.get("format") not in range(1, FORMAT + 1) or "history" not in header:
            raise StorageError(f"{path} is not a checkpoint that this release can read")
        return cls(int(header["format"]), header["settings"].get("warmup", 0))


@contextmanager
def under_prior_of(format_: int, bnn: BNN) -> Iterator[None]:
    """Give a model with the default prior the one of that format, unless the block fails."""
    before = bnn.prior
    scale = training_defaults(format_).prior_scale
    if scale is not None and bnn.has_default_prior:
        _set_prior(bnn, Gaussian(scale))
    try:
        yield
    except BaseException:
        if bnn.prior is not before:
            _set_prior(bnn, before)
        raise


def _set_prior(bnn: Any, prior: Any) -> None:
    bnn.program.replace_priors(prior)
    bnn.provenance.note_resumed_prior(prior, record.fingerprint(bnn.program, bnn.latents))


def snapshot(bnn: BNN) -> dict[str, Tensor]:
    """A copy of what training can change."""
    trainable = [(name, p) for name, p in bnn.named_parameters() if p.requires_grad]
    return {name: t.detach().clone() for name, t in (*trainable, *bnn.net.named_buffers("net"))}


@torch.no_grad()
def restore(bnn: BNN, state: dict[str, Tensor]) -> None:
    tensors = all_tensors(bnn)
    for name, value in state.items():
        tensors[name].copy_(value)


@dataclass
class Progress:
    """The history so far, and the best state if training stops early on validation."""

    rows: list[dict[str, float]] = field(default_factory=list)
    best_state: dict[str, Tensor] = field(default_factory=dict)

    @property
    def epochs_since_best(self) -> int:
        scores = [row.get("validation_nll", math.inf) for row in self.rows]
        return len(scores) - 1 - scores.index(min(scores)) if scores else 0


@dataclass(frozen=True)
class Checkpoint:
    """One file. `settings` describe the run, so that no other run resumes from it.

    `seen` are the run's own examples. Any others that the model has learned from are stored, so
    that a new model which resumes knows them too.
    """

    path: Path
    format: int
    settings: dict[str, Any]
    bnn: BNN
    optimiser: Optimiser
    objective: Objective
    team: Team
    seen: tuple[Seen, ...]

    def write(self, progress: Progress) -> None:
        self.team.by_first(lambda: self._write(progress))

    def _write(self, progress: Progress) -> None:
        tensors = (
            with_prefix("model", snapshot(self.bnn))
            | with_prefix("optimiser", self.optimiser.get_state())
            | with_prefix("best", progress.best_state)
        )
        samples = marks.distinct(chain(*marks.marks_on(self.bnn.net).values()))
        earlier = [sample for sample in samples if sample not in self.seen]
        for index, sample in enumerate(earlier):
            tensors |= with_prefix(f"seen/{index}", hash_tensors(sample))
        header = {
            "earlier_samples": len(earlier),
            "format": self.format,
            "settings": self.settings,
            "history": progress.rows,
            "objective": self.objective.running,
        }
        write_tensors(self.path, tensors, header)

    def read(self) -> Progress | None:
        found = self.team.by_first(lambda: read_tensors(self.path) if self.path.exists() else None)
        if found is None:
            return None
        tensors, header = found
        if needs_earlier_backbones(self.bnn.net, tensors):
            raise StorageError(
                f"{self.path} was trained on the features that backbones gave up to release 0.6.0. "
                "To resume it, build the network with nets.backbone(name, earlier=True)"
            )
        stored = header["settings"]
        ours = json.loads(json.dumps(self.settings, default=plain_number))
        if self.format <= 2 and self.bnn.program.learned_names:
            del stored["prior"]  # Those formats marked a learned prior at its present values.
        different = [key for key in stored if stored[key] != ours.get(key)]
        if different:
            raise StorageError(
                f"{self.path} belongs to a run with another {', '.join(different)}. Resume with "
                "the same arguments, or give this run a checkpoint of its own"
            )
        restore(self.bnn, under_prefix("model", tensors))
        earlier = range(header.get("earlier_samples", 0))
        self.bnn.note_training(tuple(stored_sample(tensors, index) for index in earlier))
        self.optimiser.set_state(under_prefix("optimiser", tensors))
        self.objective.running = header["objective"]
        return Progress(header["history"], under_prefix("best", tensors))
