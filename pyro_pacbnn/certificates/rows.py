"""Which examples a bound may count."""

import hashlib
import math
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from pyro_pacbnn._random import generator, seeded
from pyro_pacbnn.data.bundles import parts_of
from pyro_pacbnn.data.examples import Data, Examples, as_examples, packed, row_hashes, unpacked
from pyro_pacbnn.data.frames import frame_of
from pyro_pacbnn.data.seen import Seen, target_order
from pyro_pacbnn.data.split import SplitRecord, locate
from pyro_pacbnn.data.subjects import Subjects, require_aligned
from pyro_pacbnn.errors import CertificateError, DataError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.dry_run import matched, prepare, require_bnn, require_untransformed
from pyro_pacbnn.model.likelihoods.classification import is_labelled

_SHARE_SET_ASIDE, _MOST_SET_ASIDE = 0.2, 2000


class _UnusableDataError(CertificateError, DataError):
    """Bad data is both: callers catch either."""


@dataclass(frozen=True)
class Rows:
    """The data, divided.

    Attributes:
        counted_rows: The examples of the bound.
        reference_rows: Others, in random order, which may shape a rule: the prior's part if the
            data has it, and otherwise any that were set aside.
        digest: A hash of the bound's examples that ignores their order.
        data: As the user passed it.
    """

    examples: Examples
    counted_rows: Tensor
    reference_rows: Tensor
    set_aside: int
    digest: str
    data: Any

    @property
    def frame(self) -> pd.DataFrame | None:
        return frame_of(self.data)

    @property
    def counted(self) -> Examples:
        return self.examples.subset(self.counted_rows)

    @property
    def reference(self) -> Examples:
        return self.examples.subset(self.reference_rows)


def divide_rows(
    bnn: BNN, data: Data, groups: Any = None, seed: int = 0, needs_reference: bool = False
) -> Rows:
    require_bnn(bnn)
    try:
        examples = as_examples(matched(bnn, data))
        hashes = stable_hashes(examples)
        if groups is not None:
            require_aligned(groups, data, "groups")
        subjects = None if groups is None else Subjects.of(groups, len(examples))
        prepare(bnn, examples.take(slice(8))[0])
        require_untransformed(bnn, examples)
    except DataError as error:
        raise _UnusableDataError(*error.args) from error
    keys = hashes if subjects is None else subjects.tagged(hashes)
    # Equal rows may belong to different groups, so their places in the data must not decide.
    order = _shuffled(torch.arange(len(keys)), seed, "equal rows")
    parts = _parts(bnn.provenance.split, keys[order], subjects is not None)
    rows, reference = (order[part] for part in parts)
    if bnn.provenance.seen:
        _require_unseen(bnn, examples, Seen.of(examples.subset(rows.sort().values)))
    if getattr(bnn.output_likelihood, "ignore_label", None) is not None:
        labelled = torch.cat(
            [is_labelled(bnn.output_likelihood, y).cpu() for _, y in examples.batches(512)]
        )
        rows, reference = rows[labelled[rows]], reference[labelled[reference]]
        if not len(rows):
            raise _UnusableDataError("every label of the bound's examples is the ignored one")
    if subjects is not None:
        rows = subjects.one_row_each(rows, seed)
    set_aside = 0
    if needs_reference and not len(reference):
        if len(rows) < 2:
            raise CertificateError("these claims need rows of their own, and there is only one")
        set_aside = min(math.ceil(_SHARE_SET_ASIDE * len(rows)), _MOST_SET_ASIDE)
        is_aside = _shuffled(torch.arange(len(rows)), seed, "set aside") < set_aside
        rows, reference = rows[~is_aside], rows[is_aside]
    digest = hashlib.sha256(packed(keys[rows])).hexdigest()[:16]
    return Rows(examples, rows, _shuffled(reference, seed, "reference"), set_aside, digest, data)


def _parts(split: SplitRecord | None, keys: Tensor, by_subject: bool) -> tuple[Tensor, Tensor]:
    """The bound's rows and the prior's, each in the order of the keys, which shuffling keeps."""
    if split is None:
        return keys.argsort(stable=True), keys[:0]
    if by_subject != bool(split.tagged):
        raise CertificateError(
            "the prior was split by rows, so subjects straddle its split and it has seen those of "
            "the bound. Pass the same groups to fit_prior"
            if by_subject
            else "the prior was split by subject, whose rows are not independent: pass groups"
        )
    if by_subject:
        split = SplitRecord(split.tagged[: len(split.prior)], split.tagged[len(split.prior) :])
    rows, lack = split.held_back(keys)
    if lack:
        same = ", with the same groups: other subjects may straddle its split" * by_subject
        raise CertificateError(
            f"{lack}. Pass all the data that fit_prior was given, unchanged, in any order{same}"
        )
    others = torch.ones(len(keys), dtype=torch.bool).index_fill(0, rows, False).nonzero()[:, 0]
    found, missing = locate(unpacked(split.prior), keys[others])
    return rows, others[found[:0] if missing else found]


def _shuffled(rows: Tensor, seed: int, purpose: str) -> Tensor:
    return rows[torch.randperm(len(rows), generator=generator(seed, purpose))]


def _require_unseen(bnn: BNN, examples: Examples, counted: Seen) -> None:
    shared = max(seen.shared_with(counted) for seen in bnn.provenance.seen)
    orders = [seen.target_order for seen in bnn.provenance.seen if seen.target_order]
    if orders and target_order(examples) in orders:
        shared = len(unpacked(counted.rows))
    if shared:
        raise CertificateError(
            "the network's pretrained, frozen or fixed values come from one that was fitted on "
            f"these examples: it has seen at least {shared:,} of the bound's, more than repeats "
            "in the data explain. Certify on other data, or use fit_prior on a new network. If "
            "the two samples really are independent, vouch for that: load the trained network's "
            "state_dict into a newly built one, and use that"
        )


def stable_hashes(examples: Examples) -> Tensor:
    """The examples' hashes, if each comes once, and the same in a second reading."""
    if examples.flaw:
        raise CertificateError(
            f"the DataLoader or Dataset {examples.flaw}, so n would be wrong. Pass each example "
            "exactly once, such as the plain Dataset"
        )
    with seeded(0, "reading"):
        examples.require_equal_targets()
        hashes = row_hashes(examples)
        if not examples.in_memory and not torch.equal(hashes, row_hashes(examples, 383)):
            raise CertificateError(
                "the Dataset reads differently the second time, as it does with random "
                "augmentation, or with a collate_fn that sorts or changes each batch in its own "
                "way. It may only pad the inputs. Augment through fit_prior(augment=...)"
            )
    return hashes


def check_hashes_tell_rows_apart(examples: Examples, hashes: Tensor, dtype: torch.dtype) -> None:
    """Hashes see float32. Rows that differ only beyond it could swap sides of a split."""

    def as_seen(x: Tensor) -> list[Tensor]:
        return [part.to(dtype if part.is_floating_point() else None) for part in parts_of(x)]

    order = hashes.argsort()
    repeats = (hashes[order].diff() == 0).nonzero().flatten()
    for positions in repeats.split(512) if len(repeats) else ():
        first, second = (as_seen(examples.take(order[positions + shift])[0]) for shift in (0, 1))
        if not all(map(torch.equal, first, second)):
            raise CertificateError(
                "some examples differ only beyond float32's seven digits, as long ids and "
                "timestamps do, so the split cannot be recognised. Renumber or shift them"
            )
