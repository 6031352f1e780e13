"""The options that settle what a file leaves ambiguous."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, Literal

from pyro_pacbnn.errors import DataError
from pyro_pacbnn.vocabulary import setting
from pyro_pacbnn.wording import shown

Task = Literal["classification", "regression"]

# The rules by which a file is read. Edition 1 is that of the releases up to 0.5.0, and edition 2
# that of 0.6.0. What a release stored is read by its edition for good, since a certificate is about
# one reading of its data.
EDITION = 3

OPTION_HELP = {
    "target": "The column to predict (in an .npz file, the array).",
    "task": "classification or regression. Default: inferred from the target.",
    "drop": "Leave this column out. Repeat for several.",
    "categorical": "Read this column as categories. Repeat for several.",
    "numeric": "Read this column as numbers, and any text in it as missing. Repeat for several.",
    "text": "Read this column as sentences, with a pretrained model. Repeat for several.",
    "exact_labels": "Keep apart labels that differ only in spelling, like Yes and yes, 1 and 1.0.",
    "merge_labels": "Read as one the labels that may only differ in spelling, like AA and Aa.",
    "image_size": "Resize images to a square of this many pixels a side.",
    "delimiter": "The character between fields, or tab or space. Default: detected.",
    "decimal": "The decimal mark, . or , (a comma). Default: detected.",
    "encoding": "The text encoding, such as cp1251. Default: detected.",
    "header": "The line that holds the column names, or 0 if none does. Default: detected.",
    "sheet": "The sheet of an Excel workbook.",
    "missing": "One more spelling of a missing value, such as -999. Repeat for several.",
    "not_missing": "A spelling that is a real value here, such as NA. Repeat for several.",
    "date_order": "dmy or mdy: how to read a date like 01/02/2024.",
}
_CHOICES = {
    "task": ("classification", "regression"),
    "decimal": (".", ","),
    "date_order": ("dmy", "mdy"),
}
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}


def either(name: str) -> str:
    """Both values of an option that has two, for a message that asks the user to choose."""
    return " or ".join(setting(name, value) for value in _CHOICES[name])


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How to read a file. `OPTION_HELP` describes each option, and the command has a flag for it.

    Attributes:
        edition: That of the reading rules. It is no option: a stored run or encoder sets it.
    """

    target: str | None = None
    task: Task | None = None
    drop: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    numeric: tuple[str, ...] = ()
    text: tuple[str, ...] = ()
    exact_labels: bool = False
    merge_labels: bool = False
    image_size: int | None = None
    delimiter: str | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    header: int | None = None
    sheet: str | None = None
    missing: tuple[str, ...] = ()
    not_missing: tuple[str, ...] = ()
    date_order: Literal["dmy", "mdy"] | None = None
    edition: int = EDITION

    def __post_init__(self) -> None:
        for name in ("drop", "categorical", "numeric", "text", "missing", "not_missing"):
            values = getattr(self, name)
            if isinstance(values, str) or not isinstance(values, Iterable):
                values = [] if values in (None, "") else [values]
            object.__setattr__(self, name, tuple(map(str, values)))
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in (None, *choices):
                raise DataError(
                    f"{setting(name)} must be {choices[0]!r} or {choices[1]!r}, "
                    f"not {shown(getattr(self, name))}."
                )
        if self.exact_labels and self.merge_labels:
            raise DataError(
                f"Pass {setting('exact_labels')} or {setting('merge_labels')}, not both."
            )
        if self.delimiter is not None:
            delimiter = _DELIMITER_NAMES.get(self.delimiter.lower(), self.delimiter)
            if len(delimiter) != 1 or delimiter in '"\r\n':
                raise DataError(
                    f"{setting('delimiter')} must be one character, tab or space, "
                    f"not {shown(delimiter)}."
                )
            object.__setattr__(self, "delimiter", delimiter)
        if self.header is not None and self.header < 0:
            raise DataError(
                f"{setting('header')} must be a line number from 1, or 0 for no header."
            )
        if self.image_size is not None and self.image_size < 1:
            raise DataError(f"{setting('image_size')} must be a positive number of pixels.")

    @property
    def is_first_edition(self) -> bool:
        return self.edition == 1

    @property
    def has_earlier_backbones(self) -> bool:
        """Whether a backbone's inputs are prepared as they were before its library did it."""
        return self.edition < 3

    @property
    def merges_every_spelling(self) -> bool:
        """Whether spellings such as AA and Aa are one label without a question."""
        return self.merge_labels or self.is_first_edition

    def to_dict(self) -> dict[str, Any]:
        """The options as plain JSON values. Those of the first edition are as it stored them."""
        content = {k: list(v) if isinstance(v, tuple) else v for k, v in asdict(self).items()}
        if self.is_first_edition:
            del content["edition"], content["merge_labels"]
        return content

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> "ReadOptions":
        """The inverse of `to_dict`."""
        unstated: dict[str, Any] = {"edition": 1}
        return cls(**unstated | content)
