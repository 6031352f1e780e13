"""How a message names a setting: as a keyword in Python, and as a flag on the command line.

Code below the front ends calls `setting("decimal", ",")` while it builds a message. The front end
that is running decides whether that reads `decimal=','` or `--decimal ,`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# What a caller of `fit` can set, and a user of the command or of an estimator cannot.
OF_FIT_ALONE = ("kl_weight",)


class Vocabulary:
    """Python's keywords. A front end with other names subclasses it."""

    def name(self, setting: str) -> str:
        """The setting alone."""
        return f"`{setting}`"

    def given(self, setting: str, value: object) -> str:
        """The setting with a value, as the user would write it. True switches it on."""
        return f"{setting}={value!r}"

    def offers(self, setting: str) -> bool:
        """Whether the user can change it here. Advice to change another is left out."""
        return True


_CURRENT: ContextVar[Vocabulary] = ContextVar("vocabulary")


def setting(name: str, value: object = None) -> str:
    """A setting, with its value if there is one, in the words of the running front end."""
    vocabulary = _CURRENT.get(Vocabulary())
    return vocabulary.name(name) if value is None else vocabulary.given(name, value)


def is_offered(name: str) -> bool:
    """Whether the running front end has this setting."""
    return _CURRENT.get(Vocabulary()).offers(name)


@contextmanager
def speaking(vocabulary: Vocabulary) -> Iterator[None]:
    """Word the messages that are built inside the block for one front end."""
    token = _CURRENT.set(vocabulary)
    try:
        yield
    finally:
        _CURRENT.reset(token)
