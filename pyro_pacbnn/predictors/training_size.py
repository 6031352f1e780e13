"""How many rows a scikit-learn estimator was fitted on, where it happens to record that."""

from collections.abc import Iterator
from numbers import Real
from typing import Any

from pyro_pacbnn._private_names import rows_at_the_first_root

_INNER = ("best_estimator_", "estimator_", "regressor_")


def training_sizes(model: Any) -> Iterator[int]:
    """The counts that the estimator and its parts hold. Many hold none."""
    for name in ("n_samples_fit_", "n_samples_seen_", "n_samples_"):
        count = getattr(model, name, None)
        if isinstance(count, Real):
            yield int(count)  # type: ignore[call-overload]
    if hasattr(model, "shape_fit_"):
        yield model.shape_fit_[0]
    if hasattr(model, "class_count_"):
        yield int(model.class_count_.sum())
    if hasattr(model, "tree_"):
        # A forest's tree counts distinct rows, and weighs each by how often it was drawn.
        yield int(model.tree_.weighted_n_node_samples[0])
    if rows := rows_at_the_first_root(model):
        yield rows
    for part in _parts(model):
        yield from training_sizes(part)


def _parts(model: Any) -> list[Any]:
    parts = [step for _, step in getattr(model, "steps", ())]
    parts += [getattr(model, name) for name in _INNER if hasattr(model, name)]
    members = getattr(model, "estimators_", ())
    return parts + list(getattr(members, "flat", members)[:1])
