"""Pieces of messages. Text from a file is quoted, shortened and kept on one line."""

from collections.abc import Sequence
from decimal import Decimal


class Caution(str):
    """A note that a user must see even where the others are only kept."""


class Placeholder(str):
    """A word that stands for a setting's value, such as COLUMN. No front end quotes it."""

    def __repr__(self) -> str:
        return str(self)


def shown(text: object, limit: int = 40) -> str:
    """The text in quotes, cut to `limit` characters."""
    text = str(text)
    return repr(text if len(text) <= limit else text[: limit - 3] + "...")


def listed(texts: Sequence[object], limit: int = 6) -> str:
    """The first `limit` texts in quotes, and how many more there are."""
    more = f" and {len(texts) - limit:,} more" if len(texts) > limit else ""
    return ", ".join(map(shown, texts[:limit])) + more


def counted(count: int, noun: str) -> str:
    """The count with its noun, as in "1 row" and "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_line(error: BaseException) -> str:
    """The start of another library's error, short enough to put in brackets."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[0][:120].rstrip(".")


def quantity(value: float, digits: int = 12) -> str:
    """A number as people write it, such as 71,100 or 0.00025, with at most these digits."""
    text = f"{value:.{digits}g}"
    return f"{Decimal(text):,f}" if 1e-7 <= abs(value) < 1e15 else text
