"""Tell what a file's scores stand for, or ask where that is not certain.

The targets give the names of the classes and nothing else. How well the scores fit them is never
used, so a score's class is not guessed from it.
"""

import math
import re
from dataclasses import replace

import numpy as np

from pyro_pacbnn.errors import DataError, UsageError
from pyro_pacbnn.score_files.settings import ScoreSettings
from pyro_pacbnn.tables.encode.column_types import holds_numbers
from pyro_pacbnn.tables.encode.labels import Labels, label_key
from pyro_pacbnn.tables.encode.spellings import (
    has_exact_labels,
    like_the_labels,
    name_like,
    refuse_doubtful_spellings,
)
from pyro_pacbnn.tables.encode.target_cells import require_same_unit
from pyro_pacbnn.tables.encode.targets import infer_task
from pyro_pacbnn.tables.read import limits
from pyro_pacbnn.tables.read.cells import Cells, tidy
from pyro_pacbnn.tables.read.source import Source
from pyro_pacbnn.tables.read.table import Table
from pyro_pacbnn.vocabulary import setting
from pyro_pacbnn.wording import Placeholder, listed, shown
from pyro_pacbnn.workflow.scoring_system import ScoringSystem

_WORD = "(?:probability|proba|prob|score|logit|p)"
_AROUND_A_CLASS = re.compile(rf"{_WORD}(?:\((.+)\)|[ _.:](.+)|(\d+))|(.+)[ _.]{_WORD}", re.I)
_OF_SCORES = ("positive", "threshold", "raw")

# A column, and the class that the user named with it.
Named = tuple[Cells, str | None]


def system_of(source: Source, settings: ScoreSettings) -> ScoringSystem:
    """What the named columns of a labelled table mean."""
    table = source.inputs
    assert isinstance(table, Table) and source.target is not None
    named = [_column(table, text) for text in settings.scores]
    names = [cells.name for cells, _ in named]
    if source.target.name in names or len(set(names)) < len(names):
        raise UsageError(f"{setting('scores')} must name each column once, and not the target.")
    cells, its_class = named[0]
    has_scores = len(named) > 1 or its_class is not None or settings.positive is not None
    if _is_regression(source, settings, has_scores):
        settings.refuse(_OF_SCORES, "the target is read as a quantity")
        if has_scores:
            raise UsageError(f"For a quantity, {setting('scores')} is one column of predictions.")
        unit = source.target.measured_in
        if not source.options.is_first_edition:
            require_same_unit(cells, unit)
        date_order = source.options.date_order if unit == "days" else None
        system = ScoringSystem(
            kind="numbers", columns=(cells.name,), measured_in=unit, date_order=date_order
        )
    else:
        settings.refuse(("tolerance", "cap", "target_range"), "the target is read as classes")
        labels = _classes(source)
        if len(named) > 1:
            system = _of_a_score_per_class(named, labels, settings)
        elif has_scores:
            system = _of_one_score(cells, its_class, labels, settings)
        else:
            refuse_doubtful_spellings(cells, source.options)
            system = _of_labels(like_the_labels(cells, labels), labels, settings)
    return replace(
        system,
        is_percent=system.kind != "labels" and any(c.is_percent.any() for c, _ in named),
        mark="," if any(c.mark == "," for c, _ in named) else ".",
        fallback=_fallback(system, settings.fallback),
        missing=source.options.missing,
        not_missing=source.options.not_missing,
    )


def _column(table: Table, text: str) -> Named:
    """A class such as <=50K, and a column too, may have an equals sign in its name."""
    if not table.named(text):
        for sign in re.finditer("=", text):
            if table.named(text[sign.end() :]):
                return table.find(text[sign.end() :]), text[: sign.start()]
    try:
        return table.find(text if table.named(text) else text.rpartition("=")[2]), None
    except DataError as error:
        raise DataError(f"{setting('scores')}: {error}") from None


def _is_regression(source: Source, settings: ScoreSettings, has_scores: bool) -> bool:
    assert source.target is not None
    if source.options.task is not None:
        return source.options.task == "regression"
    if has_scores:
        return False
    if settings.regression_loss is not None and holds_numbers(source.target):
        return True
    return infer_task(source.target, source)[0] == "regression"


def _classes(source: Source) -> Labels:
    target = source.target
    assert target is not None
    refuse_doubtful_spellings(target, source.options)
    labels = Labels.fit(target, exact=has_exact_labels(target, source.options))
    if not 2 <= len(labels.keys) <= limits.MAX_CLASSES:
        raise DataError(
            f"The target {shown(target.name)} must have from 2 to {limits.MAX_CLASSES:,} classes, "
            f"and has {len(labels.keys):,} ({listed(labels.names, 3)})."
        )
    return labels


def _key(text: str, labels: Labels) -> str:
    """What a class is matched by that the user typed, or that a column is named after."""
    text = name_like(tidy(text), labels.names)
    if text in labels.names:
        return labels.keys[labels.names.index(text)]
    return text if labels.exact else label_key(text, _number(text))


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _index(text: str, labels: Labels, option: str) -> int:
    key = _key(text, labels)
    if key not in labels.keys:
        raise UsageError(
            f"{setting(option)} names {shown(text)}, and the classes are "
            f"{listed(labels.names, 20)}."
        )
    return labels.keys.index(key)


def _of_one_score(
    cells: Cells, its_class: str | None, labels: Labels, settings: ScoreSettings
) -> ScoringSystem:
    if len(labels.keys) > 2:
        raise UsageError(
            f"One score tells two classes apart, and the target has {len(labels.keys):,} "
            f"({listed(labels.names, 8)}). Repeat {setting('scores')} with a column for each."
        )
    if its_class is None:
        positive = _index(settings.positive or "", labels, "positive")
    else:
        settings.refuse(("positive",), f"{setting('scores')} names the class")
        positive = _index(its_class, labels, "scores")
    threshold = settings.threshold
    if settings.raw and threshold is None:
        raise UsageError(
            f"Raw scores need {setting('threshold')}: the least score at which the system predicts "
            f"{shown(labels.names[positive])}. For a logit or a margin that is 0."
        )
    threshold = 0.5 if threshold is None else threshold
    if not settings.raw and not 0 < threshold < 1:
        raise UsageError(
            f"{setting('threshold')} must lie between 0 and 1. If the scores are no "
            f"probabilities, add {setting('raw', True)}."
        )
    return ScoringSystem(
        kind="one score",
        columns=(cells.name,),
        labels=labels,
        is_raw=settings.raw,
        positive=positive,
        threshold=float(threshold),
    )


def _of_a_score_per_class(
    named: list[Named], labels: Labels, settings: ScoreSettings
) -> ScoringSystem:
    settings.refuse(("positive", "threshold", "fallback"), "each class has a score of its own")
    texts = [_class_in_the_name(cells, labels) if text is None else text for cells, text in named]
    keys = [_key(text, labels) for text in texts]
    if len(set(keys)) < len(keys):
        raise UsageError(f"{setting('scores')} gives one class two columns: {listed(texts, 20)}.")
    spelled = dict(zip(labels.keys, labels.names, strict=True))
    if not spelled.keys() <= set(keys):  # A class that the targets lack is then likely a slip.
        for text in texts:
            _index(text, labels, "scores")
    names = tuple(spelled.get(key, text) for key, text in zip(keys, texts, strict=True))
    return ScoringSystem(
        kind="score per class",
        columns=tuple(cells.name for cells, _ in named),
        labels=Labels(names, tuple(keys), labels.exact),
        is_raw=settings.raw,
    )


def _class_in_the_name(cells: Cells, labels: Labels) -> str:
    """As in ill, p(ill), prob_ill or ill_score."""
    found = _AROUND_A_CLASS.fullmatch(cells.name)
    texts = [cells.name, *(found.groups() if found else ())]
    fitting = [text for text in texts if text and _key(text, labels) in labels.keys]
    if len(fitting) != 1:
        example = setting("scores", f"{labels.names[0]}={cells.name}")
        raise UsageError(
            f"The name of column {shown(cells.name)} does not say which of "
            f"{listed(labels.names, 20)} it scores. Name each column's class, as in {example}."
        )
    return fitting[0]


def _of_labels(cells: Cells, labels: Labels, settings: ScoreSettings) -> ScoringSystem:
    """The system may predict a class that no target has."""
    predicted = Labels.fit(cells.take(np.flatnonzero(cells.filled)), exact=labels.exact)
    pairs = zip(predicted.keys, predicted.names, strict=True)
    further = {key: name for key, name in pairs if key not in labels.keys}
    shares_a_class = len(further) < len(predicted.keys)
    are_whole = not (cells.numbers % 1 > 0).any()
    may_be_codes = len(labels.keys) > 2 and are_whole and shares_a_class
    if further and holds_numbers(cells) and not may_be_codes:
        way_out = f"Name the class that a high score stands for, with {_positive()}"
        if len(labels.keys) > 2:
            way_out = f"Repeat {setting('scores')} with a column for each class"
        raise UsageError(
            f"Column {shown(cells.name)} holds numbers, and the classes are "
            f"{listed(labels.names, 20)}. {way_out}. If it predicts a quantity, pass "
            f"{setting('task', 'regression')}."
        )
    if further and not shares_a_class:
        raise DataError(
            f"Column {shown(cells.name)} has {listed(predicted.names, 4)}, and the classes are "
            f"{listed(labels.names, 20)}. Write the predictions as the targets are written."
        )
    settings.refuse(_OF_SCORES, f"the column is read as predicted labels without {_positive()}")
    every = Labels((*labels.names, *further.values()), (*labels.keys, *further), labels.exact)
    return ScoringSystem(kind="labels", columns=(cells.name,), labels=every)


def _positive() -> str:
    return setting("positive", Placeholder("CLASS"))


def _fallback(system: ScoringSystem, text: str | None) -> float | None:
    if text is None:
        return None
    if system.kind == "labels":
        assert system.labels is not None
        return float(_index(text, system.labels, "fallback"))
    value = _number(text)
    is_probability = system.kind == "one score" and not system.is_raw
    if not math.isfinite(value) or (is_probability and not 0 <= value <= 1):
        wanted = "a probability" if is_probability else "a number"
        raise UsageError(f"{setting('fallback')} must be {wanted}, not {shown(text)}.")
    return value
