"""The flag for each setting that a message may name."""

import shlex

from pyro_pacbnn.vocabulary import OF_FIT_ALONE, Vocabulary

_RENAMED = {"claims": "claim", "path": "state", "further_losses": "nll", "target_range": "range"}
_LONGEST_VALUE = 60


class Flags(Vocabulary):
    """Words a setting so that it can be pasted into a shell."""

    def name(self, setting: str) -> str:
        return "--" + _RENAMED.get(setting, setting).replace("_", "-")

    def given(self, setting: str, value: object) -> str:
        if value is True:
            return self.name(setting)
        if value is False:
            return self.name(f"no_{setting}")
        parts = value if isinstance(value, tuple) else (value,)
        return " ".join([self.name(setting), *map(_typed, parts)])

    def offers(self, setting: str) -> bool:
        return setting not in OF_FIT_ALONE


def _typed(value: object) -> str:
    text = f"{value:g}" if isinstance(value, float) else str(value)
    if len(text) > _LONGEST_VALUE or not text.isprintable():
        return "..."
    return shlex.quote(text)
