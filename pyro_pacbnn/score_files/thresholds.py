"""A certified rule in the units of the system's own scores, for that system to apply.

The thresholds of one score are found by asking the certified function itself, down to the last
digit of a float64. So they do not depend on how a score becomes a probability.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pyro_pacbnn.certificates.certificate import Certificate
from pyro_pacbnn.predictors.deployed import DeployedFunction
from pyro_pacbnn.predictors.rule import Rule
from pyro_pacbnn.tables.read.limits import MAX_MAGNITUDE
from pyro_pacbnn.workflow.scoring_system import ScorePredictor, ScoresInATable

FORMAT = 1
FORMAT_WITH_COSTS = 2
FORMAT_WITH_SHARES = 3


@dataclass(frozen=True)
class Thresholds:
    """The rule as numbers for a program, and as sentences for people."""

    values: dict[str, Any]
    sentences: list[str]

    @classmethod
    def of(cls, certificate: Certificate) -> "Thresholds":
        function = certificate.function
        assert function is not None and isinstance(function.predictor, ScoresInATable)
        system = function.predictor.system
        asked = _Asked(function.predictor.inner, function.rule)
        ways = {
            "one score": _of_one_score,
            "score per class": _of_a_score_per_class,
            "labels": _of_labels,
            "numbers": _of_numbers,
        }
        own = ways[system.kind](asked)
        values: dict[str, Any] = {"format": FORMAT, "kind": system.kind}
        values["columns"] = list(system.columns)
        sentences = own.sentences
        if system.is_percent:
            sentences = ["A value in per cent counts as its fraction: 85% is 0.85.", *sentences]
        if system.fallback is not None:
            is_label = system.kind == "labels"
            fallback = system.classes[int(system.fallback)] if is_label else system.fallback
            values["fallback"] = fallback
            sentences = [f"Where {system.columns[0]} is missing, take {fallback!r}.", *sentences]
        return cls(values | own.values, sentences)

    def to_dict(self) -> dict[str, Any]:
        """The content of thresholds.json."""
        return self.values | {"in_words": self.sentences}


@dataclass(frozen=True)
class _Asked:
    """Gives the certified decisions for one value of the system's only column."""

    predictor: ScorePredictor
    rule: Rule

    def __call__(self, value: float) -> dict[str, Any]:
        scores = self.predictor(np.array([[value]]))
        outputs = DeployedFunction(self.predictor, self.rule).outputs(scores)
        return {name: column[0].tolist() for name, column in outputs.items()}


def _of_one_score(asked: _Asked) -> Thresholds:
    """Each decision holds from some score up, for the positive class, or down, for the other."""
    system = asked.predictor.model
    ends = (-MAX_MAGNITUDE, MAX_MAGNITUDE) if system.is_raw else (0.0, 1.0)
    indices = {"positive": system.positive, "negative": 1 - system.positive}
    names = {side: system.classes[index] for side, index in indices.items()}
    conditions: dict[str, Callable[[dict[str, Any], int], bool]] = {
        "predict": lambda decided, index: decided["prediction"] == index,
        "answer": lambda decided, index: decided["prediction"] == index and decided["answered"],
    }
    if asked.rule.limit is not None:
        conditions["set"] = lambda decided, index: decided["set"][index]

    def border(decision: str, side: str) -> tuple[float | None, str]:
        outside, inside = ends if side == "positive" else ends[::-1]
        found = _border(lambda s: conditions[decision](asked(s), indices[side]), outside, inside)
        if found is None or found == outside:
            return found, "at no score" if found is None else "at any score"
        return found, f"where {system.columns[0]} {'>=' if side == 'positive' else '<='} {found!r}"

    values: dict[str, Any] = dict(names)
    words = {}
    for decision in conditions:
        values[f"{decision}_positive_from"], words[decision, 1] = border(decision, "positive")
        if decision != "predict":
            values[f"{decision}_negative_up_to"], words[decision, 0] = border(decision, "negative")
    positive = repr(names["positive"])
    negative = repr(names["negative"])
    sentences = [f"Predict {positive} {words['predict', 1]}, and otherwise {negative}."]
    if asked.rule.top_probability or asked.rule.confidence:
        sentences.append(
            f"If you decline close calls, answer {positive} {words['answer', 1]}, and {negative} "
            f"{words['answer', 0]}."
        )
    if "set" in conditions:
        sentences.append(
            f"A set holds {positive} {words['set', 1]}, and {negative} {words['set', 0]}."
        )
    return Thresholds(values, sentences)


def _border(holds: Callable[[float], bool], outside: float, inside: float) -> float | None:
    """The value nearest to `outside` at which a monotone condition holds, or None if at none."""
    if holds(outside):
        return outside
    if not holds(inside):
        return None
    fails_at = _rank(outside)
    holds_at = _rank(inside)
    while abs(holds_at - fails_at) > 1:
        middle = (holds_at + fails_at) // 2
        if holds(_of_rank(middle)):
            holds_at = middle
        else:
            fails_at = middle
    return _of_rank(holds_at)


def _rank(value: float) -> int:
    """Its place among all floats, so that a bisection ends within 64 steps."""
    place = int(np.float64(abs(value)).view(np.int64))
    return -place if value < 0 else place


def _of_rank(rank: int) -> float:
    return math.copysign(float(np.int64(abs(rank)).view(np.float64)), rank)


def _of_a_score_per_class(asked: _Asked) -> Thresholds:
    system = asked.predictor.model
    rule = asked.rule
    terms = [name if system.is_raw else f"log({name})" for name in system.columns]
    if rule.costs:
        terms = [f"-log(regret of {name!r})" for name in system.classes]
    if rule.is_moved:
        pairs = zip(terms, rule.offsets, strict=True)
        compared = [f"{term} {'-' if by < 0 else '+'} {abs(by)!r}" for term, by in pairs]
    else:
        compared = list(system.columns)
    listing = ", ".join(
        f"{t} for {name!r}" for t, name in zip(compared, system.classes, strict=True)
    )
    shares = "the softmax of the scores" if system.is_raw else "the scores, divided by their sum"
    least_in_a_set = None if rule.limit is None else math.exp(-rule.limit)
    needs = []
    if rule.confidence:
        needs.append(f"the predicted class has a share of at least {rule.confidence!r}")
    if rule.top_probability:
        moved = ", once each is multiplied by exp(offset) and they sum to 1 again,"
        if rule.costs:
            moved = " in the softmax of those values"
        needs.append(
            f"the largest share{moved if rule.is_moved else ''} is at least "
            f"{rule.top_probability!r}"
        )
    sentences = [f"Predict the class with the largest of: {listing}. In a tie, take the first."]
    if rule.costs:
        sentences.append(
            f"The costs[true][predicted] are {list(map(list, rule.costs))}. The regret of a "
            "prediction sums, over the true classes, each one's score times what that prediction "
            "costs beyond the right one."
        )
    if needs or least_in_a_set is not None:
        sentences.append(f"The classes' shares are {shares}.")
    if needs:
        sentences.append(f"If you decline close calls, answer where {' and '.join(needs)}.")
    if least_in_a_set is not None:
        sentences.append(
            "A set holds the predicted class, that of the largest share, and each class with a "
            f"share of at least {least_in_a_set!r}."
        )
    values = {
        "classes": list(system.classes),
        "is_raw": system.is_raw,
        "offsets": list(rule.offsets),
        "answer_share_from": rule.confidence,
        "answer_moved_share_from": rule.top_probability,
        "set_share_from": least_in_a_set,
    }
    if rule.costs:
        # A program that knows only the offsets must not take them for the whole rule.
        values |= {"format": FORMAT_WITH_COSTS, "costs": list(map(list, rule.costs))}
    return Thresholds(values, sentences)


def _of_labels(asked: _Asked) -> Thresholds:
    system = asked.predictor.model
    decisions = {}
    sentences = []
    for index, name in enumerate(system.classes):
        decided = asked(index)
        entry = {
            "prediction": system.classes[decided["prediction"]],
            "answered": decided["answered"],
        }
        changes = [] if entry["prediction"] == name else [f"predict {entry['prediction']!r}"]
        if not entry["answered"]:
            changes.append("count it as a close call")
        if "set" in decided:
            pairs = zip(system.classes, decided["set"], strict=True)
            entry["set"] = [label for label, is_held in pairs if is_held]
            changes.append(f"give the set {entry['set']}")
        decisions[name] = entry
        if changes:
            sentences.append(f"Where {system.columns[0]} is {name!r}, {' and '.join(changes)}.")
    is_changed = any(entry["prediction"] != name for name, entry in decisions.items())
    start = "Otherwise predict" if is_changed else "Predict"
    sentences.append(f"{start} the label in {system.columns[0]} as it is.")
    return Thresholds({"decisions": decisions}, sentences)


def _of_numbers(asked: _Asked) -> Thresholds:
    (column,) = asked.predictor.model.columns
    if asked.rule.is_relative:
        return _of_numbers_by_their_size(asked, column)
    clip = asked.rule.clip
    at_zero = asked(0.0)
    how = "as it is" if clip is None else f"clipped to the range from {clip[0]!r} to {clip[1]!r}"
    sentences = [f"Predict the number in {column} {how}."]
    if "high" in at_zero:
        sentences.append(
            f"An interval reaches {at_zero['high']!r} either way from {column}, and a millionth "
            "of that number's size further."
        )
    if not at_zero["answered"]:
        sentences.append("No example counts as answered.")
    values = {
        "clip": clip and list(clip),
        "half_width": at_zero.get("high"),
        "answered": at_zero["answered"],
    }
    return Thresholds(values, sentences)


def _of_numbers_by_their_size(asked: _Asked, column: str) -> Thresholds:
    """Under a tolerance in per cent, an interval is in proportion to its prediction."""
    at_one = asked(1.0)
    share = at_one["high"] - 1 if "high" in at_one else None
    values = {
        "format": FORMAT_WITH_SHARES,
        "half_width_as_a_share": share,
        "answered": at_one["answered"],
        "answered_at_zero": asked(0.0)["answered"],
    }
    sentences = [f"Predict the number in {column} as it is."]
    if share is not None:
        sentences.append(f"An interval reaches {share!r} times that number's size either way.")
    if not values["answered"]:
        sentences.append("No example counts as answered.")
    elif not values["answered_at_zero"]:
        sentences.append("A prediction of 0 does not count as answered.")
    return Thresholds(values, sentences)
