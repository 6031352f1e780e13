"""Which examples a bound may count."""

import hashlib

import torch
from torch import Tensor

from pyro_pacbnn._random import seeded
from pyro_pacbnn.data.examples import Data, Examples, as_examples, packed, row_hashes, unpacked
from pyro_pacbnn.data.seen import Seen, target_order
from pyro_pacbnn.errors import CertificateError, DataError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.probing import prepare, require_bnn, require_untransformed


class _UnusableDataError(CertificateError, DataError):
    """Bad data is both: callers catch either."""


def bound_examples(bnn: BNN, data: Data) -> tuple[Examples, str]:
    """The examples that the bound may count, and a digest of them that ignores their order."""
    require_bnn(bnn)
    try:
        examples = as_examples(data)
        hashes = stable_hashes(examples)
        prepare(bnn, examples.take(slice(8))[0])
        require_untransformed(bnn, examples)
    except DataError as error:
        raise _UnusableDataError(*error.args) from error
    # In the order of their hashes, so that shuffling the data changes nothing.
    split = bnn.provenance.split
    rows, lack = split.held_back(hashes) if split else (hashes.argsort(stable=True), None)
    if lack:
        raise CertificateError(
            f"{lack}. Pass all the data that fit_prior was given, unchanged, in any order"
        )
    counted = examples.subset(rows)
    if bnn.provenance.seen:
        _require_unseen(bnn, examples, Seen.of(examples.subset(rows.sort().values)))
    return counted, hashlib.sha256(packed(hashes[rows])).hexdigest()[:16]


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
        hashes = row_hashes(examples)
        if not examples.in_memory and not torch.equal(hashes, row_hashes(examples, 383)):
            raise CertificateError(
                "the Dataset reads differently the second time, as it does with random "
                "augmentation, or with a collate_fn that sorts or pads each batch in its own way. "
                "Pad to one length, keep the order, and augment through fit_prior(augment=...)"
            )
    return hashes


def check_hashes_tell_rows_apart(examples: Examples, hashes: Tensor, dtype: torch.dtype) -> None:
    """Hashes see float32. Rows that differ only beyond it could swap sides of a split."""
    order = hashes.argsort()
    repeats = (hashes[order].diff() == 0).nonzero().flatten()
    for positions in repeats.split(512) if len(repeats) else ():
        first, second = (examples.take(order[positions + shift])[0] for shift in (0, 1))
        as_seen = dtype if first.is_floating_point() else first.dtype
        if not torch.equal(first.to(as_seen), second.to(as_seen)):
            raise CertificateError(
                "some examples differ only beyond float32's seven digits, as long ids and "
                "timestamps do, so the split cannot be recognised. Renumber or shift them"
            )
