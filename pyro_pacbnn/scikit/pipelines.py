"""A step in front of an estimator is fitted on all rows, those that its certificate counts too."""

import inspect
from collections.abc import Iterator

from sklearn.base import BaseEstimator
from sklearn.compose import ColumnTransformer
from sklearn.feature_selection import SelectorMixin, VarianceThreshold
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.utils import get_tags

from pyro_pacbnn.errors import CertificateError


def refuse_supervised_steps_before(estimator: BaseEstimator) -> None:
    """Refuse to be fitted by a `Pipeline` in which an earlier step has learned from the targets."""
    for step in _earlier_steps():
        for part in _parts_of(step):
            if _learns_from_targets(part):
                name = type(part).__name__
                raise CertificateError(
                    f"{name} comes before {type(estimator).__name__} in a Pipeline, so it has "
                    "learned from the targets of the rows that the certificate would count. Put "
                    f"it inside, where it sees only the training rows: BNNClassifier(preprocess="
                    f"{name}(...)), or CertifiedClassifier(make_pipeline({name}(...), model)), "
                    "and likewise for a regressor"
                )


def _earlier_steps() -> Iterator[object]:
    """scikit-learn does not tell a step which `Pipeline` fits it, so this asks the callers."""
    frame = inspect.currentframe()
    while frame is not None:
        caller = frame.f_locals.get("self") if frame.f_code.co_name.startswith("fit") else None
        if isinstance(caller, Pipeline):
            for _, step in caller.steps[:-1]:
                yield step
        frame = frame.f_back


def _parts_of(step: object) -> Iterator[object]:
    """The step, or the single transformers that it is composed of."""
    if isinstance(step, Pipeline):
        members = step.steps
    elif isinstance(step, FeatureUnion):
        members = step.transformer_list
    elif isinstance(step, ColumnTransformer):
        members = [*step.transformers, ("remainder", step.remainder)]
    else:
        yield step
        return
    for member in members:
        yield from _parts_of(member[1])


def _learns_from_targets(step: object) -> bool:
    if isinstance(step, FrozenEstimator) or not isinstance(step, BaseEstimator):
        return False
    # Selectors and resamplers take the targets without declaring it.
    if isinstance(step, SelectorMixin) or hasattr(step, "fit_resample"):
        return not isinstance(step, VarianceThreshold)
    y = inspect.signature(step.fit).parameters.get("y")
    return get_tags(step).target_tags.required or (y is not None and y.default is y.empty)
