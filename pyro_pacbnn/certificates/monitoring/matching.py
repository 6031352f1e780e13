"""New rows may spell a class, a group or a subject otherwise than the certified ones did."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd

from pyro_pacbnn.data.subjects import keys_of_spellings

_TRUTH_VALUES = {"true": "1", "false": "0"}


def places_among(texts: np.ndarray, known: Sequence[str]) -> np.ndarray:
    """For each text, its index in `known`: as it is, or else by its only other spelling, or -1."""
    codes, distinct = pd.factorize(texts)
    keys = _keys(known)
    times = Counter(keys)
    by_key = {key: place for place, key in enumerate(keys) if times[key] == 1}
    by_text = {text: place for place, text in enumerate(known)}
    pairs = zip(distinct, _keys(distinct), strict=True)
    places = [by_text.get(text, by_key.get(key, -1)) for text, key in pairs]
    return np.array(places, dtype=np.int64)[codes]


def subject_hashes(ids: np.ndarray, salt: str) -> np.ndarray:
    """One number for all spellings of an id. `salt` has 16 characters."""
    codes, distinct = pd.factorize(ids)
    return pd.util.hash_array(keys_of_spellings(distinct), hash_key=salt, categorize=False)[codes]


def _keys(texts: Sequence[str]) -> list[str]:
    return [_TRUTH_VALUES.get(key, key) for key in map(str, keys_of_spellings(texts))]
