"""The estimators' argument for each setting that a message may name."""

from pyro_pacbnn.vocabulary import OF_FIT_ALONE, Vocabulary
from pyro_pacbnn.wording import Placeholder

_RENAMED = {"seed": "random_state", "target": "y"}
_ESTIMATOR_FOR = {"classification": "BNNClassifier", "regression": "BNNRegressor"}
# These say how a file is written, and an estimator reads none.
_OF_FILES = ("delimiter", "encoding", "header", "sheet", "image_size", "target")
# These have no argument of their own, and go into `options`.
FURTHER_OPTIONS = (
    *("method", "predictor", "objective", "inequality", "passes", "prior", "prior_scale"),
    *("prior_epochs", "batch_size", "lr", "init_scale", "precision", "features", "cap"),
    *("target_range", "transform", "image_size"),
)


class Arguments(Vocabulary):
    """Words a setting as an argument of an estimator's constructor."""

    def name(self, setting: str) -> str:
        return super().name(_RENAMED.get(setting, setting))

    def given(self, setting: str, value: object) -> str:
        if setting == "task":
            return _ESTIMATOR_FOR[str(value)]
        if setting == "group" and str(value).isdecimal():  # An array's column has no name.
            return f"groups=X[:, {value}] in fit"
        if setting == "time" and str(value).isdecimal():
            return f"time='at', with X as a DataFrame in which column {value} is named 'at'"
        if setting == "group" and isinstance(value, Placeholder):
            return f"group={value} (a search does not pass its groups on to fit)"
        if setting in FURTHER_OPTIONS:
            return f"options={{{setting!r}: {value!r}}}"
        return super().given(_RENAMED.get(setting, setting), value)

    def offers(self, setting: str) -> bool:
        return setting not in (*_OF_FILES, *OF_FIT_ALONE)
