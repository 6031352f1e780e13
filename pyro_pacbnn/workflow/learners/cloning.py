"""A copy of a scikit-learn estimator that has learned nothing."""

from collections.abc import Iterator, Mapping
from typing import Any

from sklearn.base import BaseEstimator, clone

from pyro_pacbnn.errors import CertificateError


def unfitted_clone(estimator: BaseEstimator) -> BaseEstimator:
    """`clone`, but refuse a part that stays fitted, since it may have seen the counted rows."""
    for part in _parts(estimator):
        owner = getattr(part, "__self__", None)
        is_frozen = hasattr(type(part), "__sklearn_clone__") and clone(part) is part
        if is_frozen or isinstance(owner, BaseEstimator):
            name = type(part).__name__ if is_frozen else f"method of a {type(owner).__name__}"
            raise CertificateError(
                f"a {name} keeps what it has learned, and may have seen the rows that the bound "
                "counts. Pass the unfitted estimator in its place. Or fit the whole model "
                "yourself, and certify it on new rows with certify(model, data, held_out=True)"
            )
    return clone(estimator)


def _parts(value: Any) -> Iterator[Any]:
    """The value and all that its parameters hold, such as the candidates of a search."""
    yield value
    if isinstance(value, BaseEstimator):
        value = value.get_params(deep=False)
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _parts(item)
