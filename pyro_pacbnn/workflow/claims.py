"""From a claim's text, such as `recall:ill=0.9`, to the object that `certify` takes."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pyro_pacbnn.certificates.claims import kinds
from pyro_pacbnn.certificates.claims.rates import ClaimSpec
from pyro_pacbnn.errors import UsageError
from pyro_pacbnn.tables.encode.spellings import name_like
from pyro_pacbnn.vocabulary import setting
from pyro_pacbnn.wording import listed

_RARE_SHARE = 0.1
_GROUP_ERROR = "group-error:"
# The claim, and the sign that may stand before its level in place of "=".
_KINDS: dict[str, tuple[Any, str]] = {
    "recall": (kinds.Recall, ">"),
    "precision": (kinds.Precision, ">"),
    "answered-error": (kinds.AnsweredError, "<"),
    "coverage": (kinds.Coverage, ">"),
}
_FORMS = (
    "recall:CLASS=0.9, precision:CLASS=0.9, answered-error=0.01, coverage=0.9 or group-error:COLUMN"
)


def grouping_columns(claims: Sequence[Any]) -> list[str]:
    texts = (claim for claim in claims if isinstance(claim, str))
    return [text.removeprefix(_GROUP_ERROR) for text in texts if text.startswith(_GROUP_ERROR)]


def for_a_rare_class(classes: Sequence[str], first_labels: np.ndarray) -> tuple[str, ...]:
    """The error alone says little of a model whose constant answer is nearly always right."""
    if len(classes) != 2:
        return ()
    rare = [name for i, name in enumerate(classes) if (first_labels == i).mean() < _RARE_SHARE]
    return tuple(f"{kind}:{name}" for name in rare for kind in ("recall", "precision"))


def parse_claim(
    text: str | ClaimSpec, labels: Mapping[str, Any], columns: Mapping[str, np.ndarray]
) -> ClaimSpec:
    """An object stays as it is.

    Args:
        text: The claim.
        labels: The label of each class, by its text.
        columns: The values of each column that a `group-error` names.
    """
    if not isinstance(text, str):
        return text
    try:
        for name in grouping_columns([text]):
            kinds.require_few_groups(name, len({*columns[name]}))
            return kinds.GroupError(columns[name], name=name)
        return _with_level(text, labels)
    except ValueError as error:
        raise UsageError(f"{setting('claims')} {text}: {error}.") from None


def _with_level(text: str, labels: Mapping[str, Any]) -> ClaimSpec:
    classes = list(labels)
    head = text
    sign = ""
    level = None
    # A class may be named "<=50K", "<none>" or even "=1".
    is_plain = _find(text.partition(":")[2], classes) is not None
    if not is_plain and (found := re.fullmatch(r"(.*?)([<>]?)=\s*(-?[\d.e-]+)(%?)", text, re.S)):
        head, sign, number, percent = found.groups()
        level = float(number) / (100 if percent else 1)
        if _find(head.partition(":")[2] + sign, classes) is not None:
            head += sign
            sign = ""
    name, has_class, wanted = head.partition(":")
    if (name := name.strip().lower()) not in _KINDS:
        raise ValueError(f"write it as {_FORMS}")
    kind, right_sign = _KINDS[name]
    if sign not in ("", right_sign):
        raise ValueError(f"a target for the {name} is written with = or {right_sign}=")
    if kind not in (kinds.Recall, kinds.Precision):
        if has_class:
            raise ValueError(f"{name} takes no class")
        return kind(level)
    if not classes:
        raise ValueError(
            f"the target was read as a quantity; {setting('task', 'classification')} changes that"
        )
    label = _find(wanted, classes)
    if has_class and label is None:
        raise ValueError(f"the model has the classes {listed(classes, 20)}")
    return kind(None if label is None else labels[label], level)


def _find(name: str, classes: Sequence[str]) -> str | None:
    name = name_like(name, classes)
    alike = [known for known in classes if known.casefold() == name.strip().casefold()]
    return name if name in classes else alike[0] if len(alike) == 1 else None
