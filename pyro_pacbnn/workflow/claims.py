"""From a claim's text, such as `recall:ill=0.9`, to the object that `certify` takes."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pyro_pacbnn.certificates import claims as kinds
from pyro_pacbnn.certificates.claims.groups import ReadColumn, groupings_of, require_few_groups
from pyro_pacbnn.certificates.claims.rates import ClaimSpec
from pyro_pacbnn.errors import UsageError
from pyro_pacbnn.tables.encode.spellings import name_like
from pyro_pacbnn.vocabulary import setting
from pyro_pacbnn.wording import listed

NO_AUTOMATIC = "no-automatic"
# Before the name of a grouping that was given row by row, and so is no column of the inputs.
LISTED = "(listed) "
RARE_SHARE = 0.1
# The claim, and the sign that may stand before its level in place of "=".
_KINDS: dict[str, tuple[Any, str]] = {
    "recall": (kinds.Recall, ">"),
    "precision": (kinds.Precision, ">"),
    "f1": (kinds.F1, ">"),
    "auc": (kinds.AUC, ""),
    "answered-error": (kinds.AnsweredError, "<"),
    "coverage": (kinds.Coverage, ">"),
}
_OF_A_CLASS = (kinds.Recall, kinds.Precision, kinds.F1, kinds.AUC)
_GROUP_ERROR = re.compile(r"group-error:(?P<column>.*)", re.S)
_IN_GROUPS = re.compile(
    r"(?P<kind>by|gap):(?P<column>.*?):(?P<claim>error|(?:recall|precision|coverage)\b.*)", re.S
)
_COST = re.compile(r"(.+?)=\s*(-?[\d.]+(?:e[+-]?\d+)?)\s*(?:,|$)", re.S)
_FORMS = (
    "recall:CLASS=0.9, precision:CLASS=0.9, f1:CLASS=0.8, auc:CLASS, answered-error=0.01, "
    "coverage=0.9, cost:TRUE/PREDICTED=10,..., group-error:COLUMN, by:COLUMN:CLAIM or "
    "gap:COLUMN:CLAIM, where CLAIM is error, a recall, a precision or a coverage"
)


def grouping_columns(claims: Sequence[Any]) -> list[str]:
    """The columns that these texts and objects name for their groups."""
    texts = (_grouping_of(claim) for claim in claims if isinstance(claim, str))
    named = [claim.by for claim in groupings_of(claims) if isinstance(claim.by, str)]
    return list(dict.fromkeys([*(found["column"] for found in texts if found), *named]))


def for_a_rare_class(
    asked: Sequence[str | ClaimSpec], labels: Mapping[str, Any], first_labels: np.ndarray
) -> tuple[str, ...]:
    """The recall and the precision of a rare class, as far as they are not asked for already.

    The error alone says little of a model whose constant answer is nearly always right.
    """
    if len(labels) != 2 or NO_AUTOMATIC in asked:
        return ()
    overall = [claim for claim in asked if not grouping_columns([claim])]
    claims: list[Any] = [c for c in parse_claims(overall, labels, {}) if c.grouping is None]

    def is_asked(kind: str, name: str) -> bool:
        alike = (claim for claim in claims if isinstance(claim, _KINDS[kind][0]))
        return any(claim.label is None or claim.label == labels[name] for claim in alike)

    rare = [name for i, name in enumerate(labels) if (first_labels == i).mean() < RARE_SHARE]
    wanted = [(kind, name) for name in rare for kind in ("recall", "precision")]
    return tuple(f"{kind}:{name}" for kind, name in wanted if not is_asked(kind, name))


def parse_claims(
    asked: Sequence[str | ClaimSpec], labels: Mapping[str, Any], columns: Mapping[str, np.ndarray]
) -> tuple[ClaimSpec, ...]:
    """The objects that `certify` takes.

    Args:
        asked: Texts, and objects, which stay as they are but for the column that they name.
        labels: The label of each class, by its text.
        columns: The values of each of the `grouping_columns`.
    """
    claims = []
    for given in asked:
        if given == NO_AUTOMATIC:
            continue
        try:
            claim = _of_a_text(given, labels) if isinstance(given, str) else given
            for name in grouping_columns([claim]):
                values = columns[name]
                require_few_groups(claim.grouping.title, len({*values}))
                by = values if name.startswith(LISTED) else ReadColumn(name, values)
                claim = claim.grouped_by(by, claim.grouping.title)
        except ValueError as error:
            raise UsageError(f"{setting('claims')} {given}: {error}.") from None
        claims.append(claim)
    return tuple(claims)


def _grouping_of(text: str) -> re.Match[str] | None:
    return _GROUP_ERROR.fullmatch(text) or _IN_GROUPS.fullmatch(text)


def _of_a_text(text: str, labels: Mapping[str, Any]) -> ClaimSpec:
    if text.lower().startswith("cost:"):
        return _cost(text.partition(":")[2], labels)
    found = _grouping_of(text)
    if found is None:
        return _with_level(text, labels)
    parts = found.groupdict()
    claim: Any = kinds.GroupError(parts["column"])
    if parts.get("claim", "error") != "error":
        claim = _with_level(parts["claim"], labels).grouped_by(parts["column"], parts["column"])
    return kinds.Gap(claim) if parts.get("kind") == "gap" else claim


def _cost(text: str, labels: Mapping[str, Any]) -> ClaimSpec:
    """From entries such as `ill/well=10`, the cost of predicting well for one who is ill."""
    _require_classes(labels)
    entries = _COST.findall(text)
    if not entries or _COST.sub("", text).strip():
        raise ValueError("write it as cost:TRUE/PREDICTED=10,TRUE/PREDICTED=1")
    matrix: dict[Any, dict[Any, float]] = {}
    for pair, cost in entries:
        # A class may have a slash in its own name.
        cuts = ((pair[: at.start()], pair[at.end() :]) for at in re.finditer("/", pair))
        readings = [[_find(name, list(labels)) for name in cut] for cut in cuts]
        known = [[labels[str(name)] for name in names] for names in readings if None not in names]
        if len(known) != 1:
            raise ValueError(f"{pair} is not TRUE/PREDICTED of the classes {listed([*labels], 20)}")
        ((true, predicted),) = known
        if predicted in matrix.setdefault(true, {}):
            raise ValueError(f"{pair} is given twice")
        matrix[true][predicted] = float(cost)
    return kinds.Cost(matrix)


def _require_classes(labels: Mapping[str, Any]) -> None:
    if not labels:
        raise ValueError(
            f"the target was read as a quantity; {setting('task', 'classification')} changes that"
        )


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
    if kind is kinds.AUC and level is not None:
        raise ValueError("auc takes no target, since no threshold changes it")
    if sign not in ("", right_sign):
        raise ValueError(f"a target for the {name} is written with = or {right_sign}=")
    if kind not in _OF_A_CLASS:
        if has_class:
            raise ValueError(f"{name} takes no class")
        return kind(level)
    _require_classes(labels)
    label = _find(wanted, classes)
    if has_class and label is None:
        raise ValueError(f"the model has the classes {listed(classes, 20)}")
    levels = () if level is None else (level,)
    return kind(None if label is None else labels[label], *levels)


def _find(name: str, classes: Sequence[str]) -> str | None:
    name = name_like(name, classes)
    alike = [known for known in classes if known.casefold() == name.strip().casefold()]
    return name if name in classes else alike[0] if len(alike) == 1 else None
