"""Numbers as people write them: either decimal mark, grouped thousands, currency, per cent."""

import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_SYMBOL = r"[$€£¥₹%]"
_LIKE_THOUSANDS = r"^-?[1-9]\d{0,2}\.\d{3}$"


def matches(texts: pa.Array, pattern: str) -> np.ndarray:
    """Which of the texts match the whole pattern, in either letter case."""
    found = pc.match_substring_regex(texts, f"(?i)^(?:{pattern})$")
    return found.to_numpy(zero_copy_only=False)


@dataclass(frozen=True)
class Readings:
    """The value of each text under each decimal mark: NaN where it is then no number."""

    point: np.ndarray
    comma: np.ndarray
    symbols: tuple[str, ...] = ()

    @property
    def mark(self) -> str | None:
        """The mark under which more of the texts are numbers, if there is one."""
        lead = int(np.isnan(self.comma).sum()) - int(np.isnan(self.point).sum())
        return None if lead == 0 else "." if lead > 0 else ","

    @property
    def ambiguous(self) -> np.ndarray:
        """The texts that are a number under each mark, and not the same one."""
        return (self.point != self.comma) & ~np.isnan(self.point) & ~np.isnan(self.comma)


def cell_text(value: object, decimal: str | None) -> str:
    """A value among text cells, written so that it reads back as itself under that decimal mark."""
    if isinstance(value, float):
        # A stored 1.234 must not be taken for 1234.
        text = re.sub(_LIKE_THOUSANDS, r"\g<0>0", repr(float(value)))
        return text.replace(".", decimal or ".")
    return "" if value is None else str(value)


def stored_numbers(texts: pa.Array) -> Readings:
    """The readings of a column whose type is a number, which no decimal mark can change."""
    values = pc.if_else(pc.equal(texts, ""), "nan", texts).cast(pa.float64()).to_numpy()
    return Readings(values, values)


def read_numbers(texts: pa.Array) -> Readings:
    """The readings of a column of text, with any signs of currency or per cent in it."""
    if not matches(texts, rf".*{_SYMBOL}.*|\(.*\)").any():
        return Readings(_values(texts, "."), _values(texts, ","))
    bare = pc.replace_substring_regex(texts, rf"^([-+(]?){_SYMBOL} ?| ?{_SYMBOL}(\)?)$", r"\1\2")
    bare = pc.replace_substring_regex(bare, r"^\((\d.*)\)$", r"-\1")  # An accountant's minus.
    divisor = np.where(matches(texts, ".*%.*"), 100, 1)
    point = _values(bare, ".") / divisor
    comma = _values(bare, ",") / divisor
    numbers = texts.filter(pa.array((np.nan_to_num(point) != 0) | (np.nan_to_num(comma) != 0)))
    symbols = set(pc.unique(pc.replace_substring_regex(numbers, "[^$€£¥₹%]", "")).to_pylist())
    # 5 among $5 is clear, and 5 among 5% is not.
    return Readings(point, comma, tuple(sorted(symbols if "%" in symbols else symbols - {""})))


def _values(texts: pa.Array, mark: str) -> np.ndarray:
    """Each text's number under one decimal mark, or NaN."""
    group = "[, '\u2019]" if mark == "." else "[. '\u2019]"
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:{group}\d{{3}})+)"
    if mark == ".":
        whole = rf"(?:{whole}|[1-9]\d?(?:,\d\d)+,\d{{3}})"  # Lakhs and crores.
    finite = rf"(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[-+]?\d+)?"
    valid = matches(texts, rf"[-+]?(?:{finite}|inf|infinity|∞)")
    plain = pc.replace_substring_regex(texts.filter(pa.array(valid)), rf"^\+|{group}", "")
    plain = pc.replace_substring(pc.replace_substring(plain, ",", "."), "∞", "inf")
    values = np.full(len(texts), np.nan)
    values[valid] = pc.cast(plain, pa.float64()).to_numpy()
    return values
