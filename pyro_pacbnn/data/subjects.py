"""Several rows for one subject. Subjects are independent of one another, and their rows are not."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SequentialSampler

from pyro_pacbnn._random import generator
from pyro_pacbnn.data.examples import is_dealt_out, unpacked
from pyro_pacbnn.errors import DataError
from pyro_pacbnn.tables.encode.labels import label_key
from pyro_pacbnn.tables.read.cells import tidy
from pyro_pacbnn.tables.read.numerals import read_numbers


def require_aligned(values: Any, data: Any, what: str) -> None:
    """Entries go with rows by position, so refuse where there are signs of another order."""
    if isinstance(values, pd.Series) and isinstance(data, tuple | list):
        frames = [part for part in data if isinstance(part, pd.Series | pd.DataFrame)]
        if frames and not any(values.index.equals(frame.index) for frame in frames):
            raise DataError(
                f"{what} has another index than the data, so its entries may belong to other rows. "
                "Take it from the same DataFrame, or pass .to_numpy() to match by position"
            )
    is_in_order = not isinstance(getattr(data, "dataset", data), IterableDataset)
    if isinstance(data, DataLoader):
        sampler = getattr(data.batch_sampler, "sampler", None)
        is_in_order &= type(sampler) in (SequentialSampler, RandomSampler) or is_dealt_out(data)
    if not is_in_order:
        raise DataError(
            f"{what} follows the order of a Dataset's rows, which a sampler or a stream hides. "
            "Pass Subset(dataset, rows), and an entry for each of those rows"
        )


def subjects_of(groups: Any, data: Any, rows: int) -> "Subjects | None":
    """The subjects that `groups` lists for the rows of `data`, if it was given."""
    if groups is None:
        return None
    require_aligned(groups, data, "groups")
    return Subjects.of(groups, rows)


def subjects_column(groups: Any, x: Any) -> str | None:
    """The name that `groups` is, or that it has as a column of the inputs."""
    if isinstance(groups, pd.Series) and isinstance(x, pd.DataFrame):
        return str(groups.name) if groups.equals(x.get(str(groups.name))) else None
    return groups if isinstance(groups, str) else None


def row_labels(values: Any, rows: int, what: str) -> np.ndarray:
    """One text for each row, the same for 7, 7.0 and "7". A missing value is the empty text."""
    values = values.cpu() if isinstance(values, Tensor) else values
    values = values.names if isinstance(values, Subjects) else values
    array = np.asarray(values, dtype=object if isinstance(values, list | tuple) else None)
    if array.shape != (rows,):
        raise DataError(
            f"{what} needs one entry for each of the {rows:,} rows, and has shape {[*array.shape]}"
        )
    codes, distinct = pd.factorize(array)
    whole = (int(v) if isinstance(v, float) and v.is_integer() else v for v in distinct.tolist())
    return np.array([*map(str, whole), ""], dtype=object)[codes]


def subject_keys(texts: Sequence[str], numbers: np.ndarray) -> np.ndarray:
    """What ids are matched by, in a file as in Python. A long one is compared digit by digit."""
    unpadded = (text.lstrip("0") or text if text.isdecimal() else text for text in texts)
    return np.array([*map(label_key, unpadded, numbers.tolist())], dtype=object)


def keys_of_spellings(spellings: Sequence[str]) -> np.ndarray:
    """`subject_keys`, for texts as a user has them."""
    texts = [tidy(text.encode(errors="backslashreplace").decode()) for text in spellings]
    return subject_keys(texts, read_numbers(pa.array(texts, pa.large_string())).point)


@dataclass(frozen=True, eq=False)
class Subjects:
    """Whose each row is. `codes` number the subjects from 0, in the order of their names."""

    names: np.ndarray
    codes: Tensor

    @classmethod
    def of(cls, groups: Any, rows: int) -> "Subjects":
        """Spellings such as 7 and "0007", or "P1" and "p1 ", name one subject.

        Taking two subjects for one costs a row. Taking one for two makes a certificate false.
        """
        if isinstance(groups, Subjects) and len(groups.names) == rows:
            return groups
        codes, spellings = pd.factorize(row_labels(groups, rows, "groups"), sort=True)
        keys = keys_of_spellings(spellings)
        # A subject goes by its first spelling, which stored hashes hold.
        first_spellings = pd.Series(spellings, dtype=object).groupby(keys).transform("first")
        return cls.as_spelled(first_spellings.where(keys != "", "").to_numpy()[codes])

    @classmethod
    def as_spelled(cls, names: np.ndarray) -> "Subjects":
        """Each distinct text is a subject."""
        if (nameless := np.flatnonzero(names == "")).size:
            raise DataError(f"row {nameless[0]} has no subject: give every row one, or remove it")
        return cls(names, torch.from_numpy(pd.factorize(names, sort=True)[0]))

    def __len__(self) -> int:
        return len(self.codes.unique())

    def of_rows(self, rows: Tensor) -> "Subjects":
        """Those of some of the rows, under the numbers that they have among all."""
        return Subjects(self.names[rows.numpy()], self.codes[rows])

    def tagged(self, row_hashes: Tensor) -> Tensor:
        """A hash of each row with its subject. Unlike that of an id alone, it gives no id away."""
        pairs = zip(row_hashes.tolist(), self.names, strict=True)
        texts = (f"{row}:{name}".encode(errors="surrogatepass") for row, name in pairs)
        return unpacked(b"".join(hashlib.sha256(text).digest()[:8] for text in texts))

    def one_row_each(self, rows: Tensor, seed: int) -> Tensor:
        """One of `rows` for each subject among them, drawn uniformly and independently."""
        order = torch.randperm(len(rows), generator=generator(seed, "one row of each subject"))
        firsts = np.unique(self.codes[rows[order]].numpy(), return_index=True)[1]
        return rows[order[firsts].sort().values]
