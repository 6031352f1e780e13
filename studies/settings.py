"""The paper does not give the posterior's initial scale, the weight of the KL term or the scaling
of the inputs. This study chooses them from short runs, on a sixth of the training set held out
for validation, with the paper's SGD. Both arms of the other studies use its choice for the `cpu`
preset and seed 0.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

from studies.common.measures import Effort, score
from studies.common.models import Model, train
from studies.common.protocol import budget_mlp, table5_model
from studies.runner import Cell, Preset, Result, Table, cell, measured

# (input gain, initial scale as a share of the prior's, KL weight)
CANDIDATES = {
    "dense": [*product([1.0, 3.0], [0.1, 0.5, 0.9], [1.0]), (3.0, 0.1, 0.1), (3.0, 0.5, 0.1)],
    "convolutional": [(1.0, 0.1, 1.0), (3.0, 0.1, 1.0), (3.0, 0.5, 1.0)],
    "regression": list(product([1.0], [0.1, 0.5], [1.0, 0.1, 0.01])),
}
TOLERANCE = 0.1


def _base(preset: Preset, family: str) -> Model:
    preset = replace(preset, arm="paper-sgd")
    if family == "regression":
        return budget_mlp(preset, "boston", 3)
    if family == "dense":
        return replace(budget_mlp(preset, "mnist", 3), epochs=preset.pick(smoke=1, cpu=8, paper=50))
    model = table5_model(preset, "fashion-mnist", "bnn", 0.1)
    return replace(model, epochs=preset.pick(smoke=1, cpu=2, paper=50))


def cells(preset: Preset) -> dict[Any, Cell]:
    planned = {}
    for family, candidates in CANDIDATES.items():
        base = _base(preset, family)
        for gain, scale, weight in candidates[: preset.pick(smoke=2, cpu=None, paper=None)]:
            data = replace(base.data, gain=gain, validation=True)
            model = replace(base, data=data, initial_scale=scale, kl_weight=weight)
            planned[family, gain, scale, weight] = cell(
                score, model=model, trained=cell(train, model=model), effort=Effort(5, 100)
            )
    return planned


def choose(results: Mapping[Any, Result], family: str) -> Any:
    """The least KL among the runs whose validation loss is within the tolerance of the best."""
    runs = {label: result for label, result in results.items() if label[0] == family}
    limit = (1 + TOLERANCE) * min((result["test loss"] for result in runs.values()), default=0)
    good = [label for label, result in runs.items() if result["test loss"] <= limit]
    return min(good, key=lambda label: runs[label]["KL"], default=None)


def report(preset: Preset, results: Mapping[Any, Result]) -> Iterator[Table]:
    rows = []
    for family, candidates in CANDIDATES.items():
        for gain, scale, weight in candidates:
            label = (family, gain, scale, weight)
            values = measured(results.get(label), ["test loss", "test acc. %", "KL"])
            rows.append(
                {"family": family, "gain": gain, "initial_scale": scale, "kl_weight": weight}
                | {name.replace("test", "validation"): value for name, value in values.items()}
                | {"chosen": "yes" if label == choose(results, family) else None}
            )
    epochs = {family: _base(preset, family).epochs for family in CANDIDATES}
    notes = [
        f"Dense: three layers on MNIST, {epochs['dense']} epochs. Convolutional: Table 5's "
        f"network on Fashion-MNIST, {epochs['convolutional']} epochs. Regression: three layers on "
        f"Boston, {epochs['regression']} epochs. The prior's scale is 0.1; predictions average 5 "
        "draws.",
        "Pixels in [0, 1] are multiplied by the gain. The initial scale is a share of the prior's.",
        f"Chosen: the least KL among the runs whose validation loss is within {TOLERANCE:.0%} of "
        "the best, since the paper reports both small losses and small KLs.",
        "CIFAR-10 takes the convolutional choice, with its pixels centred. Boston's validation "
        "rows recur in the folds of the `depth` study.",
    ]
    yield Table("settings", "Candidates", rows, notes)
