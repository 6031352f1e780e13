"""The estimators' argument for each setting that a message may name."""

from pyro_pacbnn.vocabulary import Vocabulary

_RENAMED = {"seed": "random_state", "target": "y"}
_ESTIMATOR_FOR = {"classification": "BNNClassifier", "regression": "BNNRegressor"}
# These say how a file is written, and an estimator reads none.
_OF_FILES = ("delimiter", "encoding", "header", "sheet", "image_size", "target")


class Arguments(Vocabulary):
    """Words a setting as an argument of an estimator's constructor."""

    def name(self, setting: str) -> str:
        return super().name(_RENAMED.get(setting, setting))

    def given(self, setting: str, value: object) -> str:
        if setting == "task":
            return _ESTIMATOR_FOR[str(value)]
        return super().given(_RENAMED.get(setting, setting), value)

    def offers(self, setting: str) -> bool:
        return setting not in _OF_FILES
