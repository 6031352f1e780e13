"""Per-layer settings, chosen by patterns on parameter names."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import TypeVar

from torch import nn

Choice = TypeVar("Choice")
_NAMES_SHOWN = 8


def match_patterns(net: nn.Module, patterns: Mapping[str, Choice]) -> dict[str, Choice]:
    """Give each trainable parameter the value of the first pattern that matches it.

    A pattern is a glob on parameter names, or the name of a layer.
    """
    parameters = dict(net.named_parameters())
    # A tied parameter has several names, and a pattern may match any of them.
    names_of: dict[int, list[str]] = {}
    for alias, parameter in net.named_parameters(remove_duplicate=False):
        names_of.setdefault(id(parameter), []).append(alias)

    def matches(name: str, pattern: str) -> bool:
        aliases = names_of[id(parameters[name])]
        return any(
            fnmatchcase(alias, pattern) or fnmatchcase(alias, pattern + ".*") for alias in aliases
        )

    chosen: dict[str, Choice] = {}
    for pattern, value in patterns.items():
        matched = [name for name in parameters if matches(name, pattern)]
        if not matched:
            raise ValueError(
                f"the pattern {pattern!r} matches no parameter; there are {some_names(parameters)}"
            )
        if pattern != "*" and chosen.keys() >= set(matched):
            raise ValueError(
                f"the pattern {pattern!r} has no effect, because earlier ones match all that it "
                "does. The first match wins: put the specific patterns first"
            )
        chosen = dict.fromkeys(matched, value) | chosen
    trainable = [name for name, parameter in parameters.items() if parameter.requires_grad]
    missed = [name for name in trainable if name not in chosen]
    if missed:
        raise ValueError(
            f'no pattern matches {some_names(missed)}. End with "*" and a prior for the rest, or '
            '"*": None to leave the rest deterministic'
        )
    return {name: chosen[name] for name in trainable}


def some_names(names: Iterable[str]) -> str:
    """The first few names and a count of the others, for a message."""
    listed = list(names)
    shown = ", ".join(listed[:_NAMES_SHOWN])
    hidden = len(listed) - _NAMES_SHOWN
    return f"{shown} and {hidden} more" if hidden > 0 else shown
