"""The minibatches of an epoch, on the model's device."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset
from tqdm.auto import tqdm

from pyro_pacbnn._private_names import is_batch_norm
from pyro_pacbnn._processes import Team
from pyro_pacbnn._warn import warn
from pyro_pacbnn.data.batches import Batch, as_batch
from pyro_pacbnn.data.bundles import Bundle
from pyro_pacbnn.data.examples import Data, Examples, as_examples, row_hashes
from pyro_pacbnn.data.frames import column_names
from pyro_pacbnn.data.seen import Seen
from pyro_pacbnn.data.split import SplitRecord
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.dry_run import matched, require_targets_fit
from pyro_pacbnn.model.forward.calling import pack_inputs
from pyro_pacbnn.model.provenance.fitted_prior import FittedPrior
from pyro_pacbnn.model.pyro_models.observed_distribution import require_in_support
from pyro_pacbnn.sampling.frozen import FrozenFeatures
from pyro_pacbnn.training.batching import Batching, Portion

Augmentation = Callable[[Any], Any]


@dataclass(frozen=True)
class Stage:
    """One part of a longer run.

    Attributes:
        rows: The rows of the data that it trains on.
        n: The number of examples that they stand for.
        format: That of the run's first checkpoint, whose defaults all its stages keep.
        run_steps: The length that the whole run was given, in steps.
    """

    rows: Tensor
    n: int
    format: int
    run_steps: int


class Feed:
    """Tensors move to the device once. A DataLoader keeps its own batches, sampler and workers.

    Attributes:
        n: The number of examples that the objective stands for.
        steps: The number of batches in an epoch.
        team: The processes that share out each batch.
        portion: This one's part of the last batch.
    """

    def __init__(
        self,
        bnn: BNN,
        data: Data,
        batch_size: int,
        augment: Augmentation | None,
        for_bound: bool,
        stage: Stage | None = None,
    ) -> None:
        self.bnn = bnn
        self.augment = augment
        self.team = Team()
        self.portion = Portion(batch_size)
        self.examples = everything = as_examples(matched(bnn, data))
        self.n = len(everything)
        # A posterior that serves as the prior has had its part once already.
        is_update = isinstance(bnn.prior, FittedPrior) and bnn.prior.is_posterior
        if (for_bound or is_update) and (split := bnn.provenance.split):
            self.examples = _bound_part(split, everything)
            self.n = split.n
        elif stage and len(stage.rows) < len(everything):
            self.examples = everything.subset(stage.rows)
            self.n = stage.n
        is_indexed = isinstance(data, DataLoader) and not isinstance(data.dataset, IterableDataset)
        keeps_loader = is_indexed and self.examples is everything
        self.loader: Any = data if keeps_loader and not everything.in_memory else None
        x, y = self.examples.take(slice(8))
        self._trial = require_targets_fit(bnn, x, y)
        self.probe = bnn.place(x)
        self._outputs = self._trial.outputs.to(y.device)
        bnn.columns = bnn.columns or column_names(data)
        self.tensors: Batch | None = None
        self.frozen: FrozenFeatures | None = None
        self.places: Tensor | None = None
        if self.examples.in_memory:
            self.tensors = self.prepared(*self.examples.tensors())

        trains_batch_norm = not for_bound and any(
            is_batch_norm(layer) and name not in bnn.frozen_norms
            for name, layer in bnn.net.named_modules()
        )
        self.batching = Batching(
            len(self.examples),
            batch_size,
            self.loader,
            trains_batch_norm,
            self.examples.row_weights,
        )
        self.steps = self.batching.steps

    def run_frozen_part_once(self, progress: bool) -> None:
        """Call it in the mode of training. Augmented inputs never come twice."""
        self.frozen = None if self.augment else FrozenFeatures.open(self.bnn, self.probe)
        if self.frozen is not None and self.tensors is not None:
            batches = self.tensors[0].split(max(self.batching.sizes))
            bar = tqdm(batches, "frozen layers", disable=not progress, leave=False, delay=1)
            places = [*takewhile(lambda found: found is not None, map(self.frozen.places, bar))]
            self.places = torch.cat(places) if len(places) == len(batches) else None  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Batch]:
        for x, y in self._shuffled():
            if self.augment is not None:
                x = pack_inputs(self.augment(x.as_given() if isinstance(x, Bundle) else x))
            yield (self.frozen(x) if self.frozen and self.places is None else x), y

    def checked(self, data: Data) -> Examples:
        """Other data for the same model, tried now so that it does not fail after an epoch."""
        examples = as_examples(matched(self.bnn, data))
        x, y = examples.tensors() if examples.in_memory else examples.take(slice(8))
        require_targets_fit(self.bnn, x[:8], y[:8])
        self.prepared(x[:1], y)
        return examples

    def seen(self) -> Seen:
        """Each example once, however often a sampler picks it."""
        return Seen.of_training(self.loader, self.examples)

    def _shuffled(self) -> Iterator[Batch]:
        if self.batching.is_the_loaders(self.team):
            for batch in self.loader:
                x, y = self.prepared(*as_batch(batch, True))
                self.portion = Portion(len(y))
                yield x, y
            return
        parts = self.batching.epoch(self.team, "cpu" if self.tensors is None else self.bnn.device)
        for (_, portion), batch in zip(parts, self._read([rows for rows, _ in parts]), strict=True):
            self.portion = portion
            yield batch

    def _read(self, batches: list[Tensor]) -> Iterator[Batch]:
        if self.loader is not None:
            return (self.prepared(*as_batch(b, True)) for b in self.batching.loaded(batches))
        if self.tensors is None:
            return (self.prepared(*self.examples.take(rows)) for rows in batches)
        x, y = self.tensors
        frozen = self.frozen
        places = self.places
        if frozen is not None and places is not None:
            return ((frozen.at(places[rows]), y.index_select(0, rows)) for rows in batches)
        return ((x.index_select(0, rows), y.index_select(0, rows)) for rows in batches)

    def prepared(self, x: Tensor, y: Tensor) -> Batch:
        """A batch on the model's device, with its targets checked."""
        bnn = self.bnn
        trial = self._trial
        targets = bnn.likelihood.targets(trial.outputs if bnn.observer else self._outputs, y)
        if bnn.observer is None:  # They were checked where they lay, so no step waits for that.
            return bnn.place(x), bnn.place(targets)
        if not getattr(bnn.output_likelihood, "skipped_labels", ()):
            require_in_support(trial.distribution, targets)
        return bnn.place(x), bnn.place(y)  # The user's model gets them as the user gave them.


def _bound_part(split: SplitRecord, examples: Examples) -> Examples:
    """The certificate counts only these, and the prior's own would flatter the risk."""
    rows, lack = split.held_back(row_hashes(examples))
    if lack:
        warn(f"{lack}, so training uses all of it. certify will need the original data")
    return examples if lack else examples.subset(rows)
