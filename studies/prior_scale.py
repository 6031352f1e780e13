"""Table 1 of the paper: how the prior's scale changes a five-layer network and its bound. With
your own data, network or guide, and under the quick preset, `compare` trains each scale.
"""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

import pyro_pacbnn as pb
from studies.common import convergence, protocol
from studies.common.compared import Problem, compared, table_of
from studies.common.exports import posteriors
from studies.common.measures import FIT_COLUMNS
from studies.common.published import published
from studies.runner import (
    Cell,
    OwnPrior,
    Part,
    Plot,
    Preset,
    Result,
    Table,
    cell,
    measured,
    new_figure,
)

NAMES = ["mnist", "fashion-mnist"]
SIGMAS = [0.05, 0.1, 0.2, 0.3]
# Other data may want scales far from the paper's.
OWN_SIGMAS = [0.03, 0.1, 0.3, 1.0]


def one_scale(*, problem: Problem, prior: float | OwnPrior) -> Result:
    chosen = prior.load() if isinstance(prior, OwnPrior) else pb.priors.Gaussian(prior)
    return compared(problem, chosen)


def _own_problem(preset: Preset) -> Problem | None:
    if preset.name == "quick" or preset.data or preset.net or preset.guide:
        return Problem.of(preset, "mnist", len(_priors(preset)))
    return None


def _priors(preset: Preset) -> dict[str, float | OwnPrior]:
    scales = preset.pick(smoke=[0.1], quick=OWN_SIGMAS, cpu=OWN_SIGMAS, paper=OWN_SIGMAS)
    own = {f"your {prior.name}": prior for prior in preset.priors}
    return {**{f"Gaussian({scale})": scale for scale in scales}, **own}


def cells(preset: Preset) -> dict[Any, Cell]:
    if problem := _own_problem(preset):
        priors = _priors(preset).items()
        return {name: cell(one_scale, problem=problem, prior=prior) for name, prior in priors}
    planned: dict[Any, Cell] = {}
    for name, stage in zip(NAMES, (3, 6), strict=True):
        for sigma in preset.pick(smoke=[0.1], cpu=SIGMAS, paper=SIGMAS):
            model = protocol.budget_mlp(preset, name, 5, sigma)
            planned |= protocol.measurements(preset, (name, sigma), model, stage=stage)
    return planned


def report(preset: Preset, results: Mapping[Any, Result]) -> Iterator[Part]:
    if problem := _own_problem(preset):
        yield table_of(problem, {name: results.get(name) for name in _priors(preset)})
        yield from posteriors(results)
    else:
        yield from _table1(preset, results)
        yield from protocol.posteriors(results)


def _table1(preset: Preset, results: Mapping[Any, Result]) -> Iterator[Part]:
    fits, bounds = [], []
    for source in published("table1"):
        name, sigma = label = source["data"], float(source["sigma"])
        start = {"data": name, "sigma": sigma}
        fits.append(start | measured(results.get((*label, "score")), FIT_COLUMNS, source))
        bounds.append(start | protocol.bound_columns(results, label, source))
    notes = [protocol.training_note(preset, protocol.budget_mlp(preset, n, 5)) for n in NAMES]
    notes.append("The paper trains for 50 epochs. It gives no widths: ours are those of Table 2.")
    yield Table("fit", "Table 1: loss and accuracy", fits, notes)
    yield Table("bounds", "Table 1: bounds", bounds, protocol.bound_notes(preset, NAMES))
    yield from convergence.parts(preset, results, ["data", "sigma"], [*product(NAMES, SIGMAS)])

    figure, axes = new_figure(1, 2)
    for ax, name in zip(axes, NAMES, strict=True):
        sigmas = [sigma for sigma in SIGMAS if (name, sigma, "estimates") in results]
        for column in ("printed bound", "corrected estimate"):
            values = [results[name, sigma, "estimates"][column] for sigma in sigmas]
            ax.plot(sigmas, values, "o-", label=column)
        theirs = [float(row["printed bound"]) for row in published("table1") if row["data"] == name]
        ax.plot(SIGMAS, theirs, "x--", color="grey", label="the paper's table")
        ax.set(title=name, xlabel="prior scale", ylabel="bound on the gap (nats)", yscale="log")
    axes[0].legend()
    yield Plot("bounds", "The bound against the prior's scale", figure)
