"""The hashes by which a row is known again, in a split or in a later sample."""

import torch
from torch import Tensor

from pyro_pacbnn._random import seeded
from pyro_pacbnn.data.bundles import parts_of
from pyro_pacbnn.data.examples import Examples, row_hashes
from pyro_pacbnn.errors import CertificateError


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
