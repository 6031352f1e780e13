"""Which spellings are one label, which are different labels, and which only the user can tell.

`Yes` and `yes` are one word. `AA` and `Aa` may be two genotypes, and `3.1` and `3.10` two versions.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pyro_pacbnn.errors import DataError
from pyro_pacbnn.tables.encode.labels import UNSEEN, Labels, spellings_by_key
from pyro_pacbnn.tables.read.cells import MISSING, Cells, tidy
from pyro_pacbnn.tables.read.numerals import matches
from pyro_pacbnn.tables.read.options import ReadOptions
from pyro_pacbnn.vocabulary import setting
from pyro_pacbnn.wording import shown

_WORD = re.compile(r"[^\W\d_]+")
# With fewer different letters, only a listed word is known not to be a code.
_FEWEST_LETTERS = 3
_SHORT_WORDS = frozenset(
    {"no", "ok", "on", "off", "all", "up", "in", "ja", "nee", "non", "si", "sí", "sì", "да"}
)
_LEADING_ZEROS = re.compile(r"^[-+]?(0+)\d")
_TRAILING_ZEROS = re.compile(r"[.,]\d*[1-9](0+)(?![\d.,])")
_MOST_COMPARED = 50
_TRUTH_VALUES = {"true": "1", "false": "0"}


def may_differ(first: str, second: str, number: float) -> bool:
    """Whether two spellings of one `label_key` may be different values. A word's number is NaN."""
    if not np.isnan(number):
        return _idle_zeros(first, number) != _idle_zeros(second, number)
    words = zip(_WORD.findall(first), _WORD.findall(second), strict=False)
    changed = [pair for pair in words if pair[0] != pair[1]]
    if not changed:
        return False
    are_cased_as_words = all(_is_cased_as_a_word(word) for pair in changed for word in pair)
    return not (are_cased_as_words and any(_is_a_word(word) for word, _ in changed))


def refuse_doubtful_spellings(cells: Cells, options: ReadOptions) -> None:
    """Stop where spellings would merge that may be different values, unless an option says."""
    is_settled = options.exact_labels or options.merges_every_spelling
    if is_settled or cells.is_category or cells.stored_type is not None:
        return
    for key, spellings in spellings_by_key(cells, exact=False).items():
        if not key or len(spellings) == 1:
            continue
        texts = [text for text, _ in spellings.most_common(_MOST_COMPARED)]
        number = cells.values[cells.texts.index(texts[0]).as_py()]
        for usual, other in combinations(texts, 2):
            if may_differ(usual, other, number):
                raise DataError(
                    f"{cells.cite(cells.spelled(frozenset({other})))}, and {shown(usual)} "
                    f"elsewhere. Pass {setting('exact_labels', True)} if these are different "
                    f"values, or {setting('merge_labels', True)} if they are one."
                )


def doubtful_matches(labels: Labels, cells: Cells, codes: np.ndarray) -> np.ndarray:
    """The rows that were given one of the `labels`, under a spelling that may be another value."""
    is_doubtful = np.zeros(len(cells.texts), bool)
    if not labels.exact and cells.stored_type is None:
        used, rows = np.unique(cells.codes, return_index=True)
        is_matched = (codes[rows] != UNSEEN) & ~cells.missing[rows]
        for code, row in zip(used[is_matched], rows[is_matched], strict=True):
            text = cells.text(row)
            name = labels.names[codes[row]]
            is_doubtful[code] = text != name and may_differ(text, name, cells.values[code])
    return is_doubtful[cells.codes]


def has_exact_labels(cells: Cells, options: ReadOptions) -> bool:
    """A categorical type has said which values there are."""
    return options.exact_labels or (cells.is_category and not options.is_first_edition)


def taken_literally(cells: Cells, options: ReadOptions) -> Cells:
    """The cells, where a word such as NA is a value unless an option makes it missing."""
    if options.is_first_edition or cells.stored_type is not None:
        return cells
    words = MISSING - {tidy(text).lower() for text in options.missing}
    return _with_real(cells, pc.is_in(pc.utf8_lower(cells.texts), _as_array(words, cells)))


def with_known_words(cells: Cells, labels: Labels) -> Cells:
    """The cells, where a word such as NA is a value if it is one of the exact `labels`."""
    words = {key for key in labels.keys if labels.exact and key.lower() in MISSING}
    return _with_real(cells, pc.is_in(cells.texts, _as_array(words, cells))) if words else cells


def group_names(cells: Cells, options: ReadOptions) -> np.ndarray:
    """Each row's group. A claim's sentence names them, so they merge only at the user's word."""
    exact = options.exact_labels or not options.merges_every_spelling
    cells = taken_literally(cells, options)
    labels = Labels.fit(cells, exact=exact)
    return np.array(labels.names, dtype=object)[labels.codes(cells)]


def mixes_truth_values(cells: Cells) -> bool:
    """Whether the column has both True or False and 1 or 0, and nothing else."""
    is_word = cells.matching("true|false")[cells.filled]
    is_digit = np.isin(cells.numbers[cells.filled], (0, 1))
    return bool(is_word.any() and is_digit.any() and (is_word | is_digit).all())


def like_the_labels(cells: Cells, labels: Labels) -> Cells:
    """Another column's cells, such as a system's predictions, as the `labels` would have them."""
    return truth_values_like(with_known_words(cells, labels), labels.names)


def name_like(text: str, names: Sequence[str]) -> str:
    """If the `names` are True and False, or 1 and 0, the one that the text stands for."""
    return _by_truth_value(names).get(_truth_value(text), text)


def truth_values_like(cells: Cells, names: Sequence[str]) -> Cells:
    """If the `names` are True and False, or 1 and 0, the cells with the other form respelled."""
    by_value = _by_truth_value(names)
    if not by_value:
        return cells
    texts = cells.texts
    values = cells.values.copy()
    for word, digit in _TRUTH_VALUES.items():
        name = by_value[digit]
        is_named_by_word = name.lower() == word
        is_other = cells.values == int(digit) if is_named_by_word else matches(cells.texts, word)
        texts = pc.if_else(is_other, name, texts)
        values[is_other] = np.nan if is_named_by_word else int(digit)
    return replace(cells, texts=texts, values=values)


def _by_truth_value(names: Sequence[str]) -> dict[str, str]:
    """The name for "1" and for "0", or nothing unless the names are just those two."""
    by_value = {_truth_value(name): name for name in names}
    return by_value if len(names) == 2 and set(by_value) == {"0", "1"} else {}


def _truth_value(text: str) -> str:
    """Its digit, if the text is a truth value in either form, and otherwise nothing."""
    digit = re.fullmatch(r"([01])(?:[.,]0+)?", text)
    return digit[1] if digit else _TRUTH_VALUES.get(text.lower(), "")


def _with_real(cells: Cells, is_real: pa.Array) -> Cells:
    return replace(cells, is_missing=cells.is_missing & ~is_real.to_numpy(zero_copy_only=False))


def _as_array(words: frozenset[str] | set[str], cells: Cells) -> pa.Array:
    return pa.array(sorted(words), cells.texts.type)


def _idle_zeros(text: str, number: float) -> tuple[list[str], list[str]]:
    """The zeros that do not change the number, but for those of 1.0, which programs add."""
    trailing = _TRAILING_ZEROS.findall(text) if number % 1 else []
    return _LEADING_ZEROS.findall(text), trailing


def _is_cased_as_a_word(word: str) -> bool:
    return word in (word.lower(), word.upper(), word.capitalize())


def _is_a_word(word: str) -> bool:
    return len(set(word.lower())) >= _FEWEST_LETTERS or word.lower() in _SHORT_WORDS
