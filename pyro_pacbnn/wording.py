"""Pieces of messages. Text from a file is quoted, shortened and kept on one line."""

import shlex
from collections.abc import Sequence


class Caution(str):
    """A note that a user must see even where the others are only kept."""


def shown(text: object, limit: int = 40) -> str:
    text = str(text)
    return repr(text if len(text) <= limit else text[: limit - 3] + "...")


def listed(texts: Sequence[object], limit: int = 6) -> str:
    more = f" and {len(texts) - limit:,} more" if len(texts) > limit else ""
    return ", ".join(map(shown, texts[:limit])) + more


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def flag(name: str, value: str) -> str:
    """An option as it can be pasted into a shell."""
    return f"--{name} {shlex.quote(value) if len(value) <= 60 and value.isprintable() else '...'}"


def first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:120].rstrip(".")
