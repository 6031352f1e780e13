"""Warnings that point at the user's own line, however deep in the package they arise."""

import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

from pyro_pacbnn.wording import Caution

_PASSED_OVER = (__name__.partition(".")[0], "contextlib")


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    frames = traceback.walk_stack(sys._getframe())
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames)
    level = next((i for i, name in enumerate(packages, 1) if name not in _PASSED_OVER), 1)
    warnings.warn(message, category, stacklevel=level)


def warn_of_cautions(notes: Iterable[str]) -> None:
    """For a caller that shows no notes."""
    for note in notes:
        if isinstance(note, Caution):
            warn(str(note))


@contextmanager
def diverting(
    category: type[Warning], receive: Callable[[str], None], action: Literal["default", "always"]
) -> Iterator[None]:
    """Warnings of one category go to `receive`, and all others are shown as usual."""
    usual = warnings.showwarning

    def show(message: Any, its_category: type, *place: Any) -> None:
        if its_category is category:
            receive(str(message))
        else:
            usual(message, its_category, *place)

    with warnings.catch_warnings(action=action, category=category):
        warnings.showwarning = show  # type: ignore[assignment]
        yield
