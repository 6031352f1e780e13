"""The past of one BNN, and each thing that may happen to it."""

import copy
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from torch import Tensor, nn

from pyro_pacbnn.data.seen import Seen, Visits
from pyro_pacbnn.data.split import SplitRecord
from pyro_pacbnn.model.likelihoods import Likelihood, is_plain
from pyro_pacbnn.model.provenance import marks
from pyro_pacbnn.model.provenance.attributes import (
    Module,
    changed_attributes,
    copy_around,
    copy_attributes,
)
from pyro_pacbnn.model.provenance.fitted_prior import PriorSpec
from pyro_pacbnn.model.provenance.record import Record, digests
from pyro_pacbnn.model.tensors import all_tensors, digest, full_name

_REPLACED_LIKELIHOOD = (
    "the likelihood was replaced after the model had seen data, so it may have been fitted outside "
    "the KL. Pass it to BNN, before training"
)


class Examined(NamedTuple):
    """The likelihood that a model was set up with, and a copy of it as it was then."""

    likelihood: Likelihood
    first_copy: Likelihood


class Provenance:
    """What a BNN was at first, and what it has learned since.

    A certificate pays only for the guide, so an audit compares everything else with what is kept
    here. The properties are read-only, and `Record` explains those that come from it. Each method
    whose name begins with `note_` stands for one event in the model's life.

    Args:
        record: The model's state at its construction.
        prior: The prior as it was passed.
        net: The model's network, before any training. It is copied around its tensors.
    """

    def __init__(self, record: Record, prior: PriorSpec, net: nn.Module) -> None:
        self._record = record
        self._prior = prior
        self._first_net = copy_attributes(net)
        self._examined: Examined | None = None
        self._visits = Visits()

    @property
    def record(self) -> Record:
        """The part that consists of plain values, and so can go into a file."""
        return self._record

    @property
    def prior(self) -> PriorSpec:
        return self._prior

    @property
    def first_net(self) -> nn.Module:
        """The network with the plain attributes that it was built with."""
        return self._first_net

    @property
    def examined(self) -> Examined | None:
        """None until the model is set up on its first batch."""
        return self._examined

    @property
    def digests(self) -> dict[str, str]:
        return dict(self._record.digests)

    @property
    def fingerprint(self) -> dict[str, float]:
        return dict(self._record.fingerprint)

    @property
    def given(self) -> tuple[str, ...]:
        return self._record.given

    @property
    def used_norms(self) -> tuple[str, ...]:
        return self._record.used_norms

    @property
    def seen(self) -> tuple[Seen, ...]:
        return self._record.seen

    @property
    def split(self) -> SplitRecord | None:
        return self._record.split

    @property
    def flaw(self) -> str | None:
        return self._record.flaw

    @property
    def is_trained(self) -> bool:
        return self._record.is_trained

    @property
    def noise(self) -> tuple[float, ...] | None:
        return self._record.noise

    def all_seen(self, net: nn.Module) -> tuple[Seen, ...]:
        """Each sample that any part of the model has learned from, its guide included."""
        return marks.distinct(chain(self.seen, *marks.marks_on(net).values()))

    # --- Events -----------------------------------------------------------------------------------

    def note_plain_set_up(self, likelihood: Likelihood) -> None:
        """The model cannot sample anything of its own, so its first batch showed nothing new."""
        self._examined = Examined(likelihood, likelihood)

    def note_set_up(self, likelihood: Likelihood) -> None:
        """The model was run on its first batch, or on the first since its likelihood changed."""
        if self._examined is not None and not is_plain(likelihood):
            self.note_flaw(_REPLACED_LIKELIHOOD)
        self._examined = Examined(likelihood, copy_attributes(likelihood))

    def note_new_parts(self, unpaid: Mapping[str, Tensor], fingerprint: dict[str, float]) -> None:
        """Setting up added tensors and latents. What was recorded of the others stays as it is."""
        self._record = replace(
            self._record,
            digests=digests(unpaid) | self._record.digests,
            fingerprint=fingerprint | self._record.fingerprint,
        )

    def note_fitted_on(self, seen: Iterable[Seen]) -> None:
        """Something outside the KL has learned from these examples, so none of them may count."""
        self._record = replace(self._record, seen=(*self.seen, *seen))

    def note_batch(self, x: Tensor, y: Tensor) -> None:
        """A training loop that is not ours took gradients on this batch."""
        self._visits.add(x, y)

    def note_training(
        self,
        net: nn.Module,
        sites: Collection[str],
        likelihood: Likelihood,
        seen: tuple[Seen, ...],
        samples_inside: bool,
    ) -> None:
        """Mark each tensor that can have learned from `seen`, or from the batches noted so far.

        Args:
            net: The model's network.
            sites: The names of its random weights.
            likelihood: The model's likelihood.
            seen: The examples of the training, if they are known.
            samples_inside: Whether its `forward` samples or fetches values that shape the outputs.
        """
        if self._visits.counts:
            seen = (*seen, self._visits.seen())
            self._visits = Visits()
        if not seen:
            return
        self._record = replace(self._record, is_trained=True)
        trainable = [name for name, parameter in net.named_parameters() if parameter.requires_grad]
        before = self._record.digests
        changed_buffers = [
            name for name, buffer in net.named_buffers() if digest(buffer) != before.get(name)
        ]
        # A tensor that was trained beside a pretrained one may have learned what that one knew.
        marks.note_training(net, [*sites, *trainable, *changed_buffers], (*seen, *self.seen))
        if samples_inside and not sites:  # No tensor of the network holds what it has learned.
            marks.add_marks(net, {marks.ATTRIBUTES: seen})
        if not is_plain(likelihood):
            marks.note_training(likelihood, all_tensors(likelihood), seen)

    def note_learning_attributes(self, net: nn.Module, seen: tuple[Seen, ...]) -> None:
        """Training on `seen` changed the outputs through plain attributes of some layer."""
        names = (full_name(path, marks.ATTRIBUTES) for path, _ in net.named_modules())
        marks.add_marks(net, dict.fromkeys(names, seen))

    def note_flaw(self, reason: str) -> None:
        """The model can have no certificate. The first reason is the one that is reported."""
        self._record = replace(self._record, flaw=self.flaw or reason)

    def note_resumed_prior(self, prior: PriorSpec, fingerprint: dict[str, float]) -> None:
        """The default prior gave way to the one that a checkpoint's run began with, or back."""
        self._prior = prior
        self._record = replace(self._record, fingerprint=fingerprint)

    def note_restored(self, record: Record) -> None:
        """The model took over the tensors of a file or of another process, and so their past."""
        self._record = record

    # --- Comparisons with the beginning -----------------------------------------------------------

    def changed_attributes(self, net: nn.Module, likelihood: Likelihood | None) -> list[str]:
        """The plain attributes that may differ from those that the model began with.

        Args:
            net: The model's network.
            likelihood: Its likelihood, or None if that is not run as a Pyro model.
        """
        changed = changed_attributes(self._first_net, net)
        if likelihood is not None and self._examined is not None:
            in_likelihood = changed_attributes(self._examined.first_copy, likelihood)
            changed += [f"likelihood.{name}" for name in in_likelihood]
        return changed

    def net_as_built(self, net: nn.Module) -> nn.Module:
        """A new copy of the network as it was at first, around the present tensors of `net`."""
        return _with_tensors_of(net, self._first_net)

    def fork(self) -> "Provenance":
        """A provenance for a view that has its own copy of the network, and is set up by itself."""
        return copy.copy(self)

    def rewind_likelihood(self) -> Likelihood:
        """For a fork: go on with a new copy of the first likelihood, around the present tensors."""
        assert self._examined is not None
        present, first = self._examined
        self._examined = Examined(_with_tensors_of(present, first), first)
        return self._examined.likelihood


def _with_tensors_of(present: nn.Module, first: Module) -> Module:
    return copy_around(first, all_tensors(first) | all_tensors(present))
