"""Does the paper's bound choose a good prior? `compare` trains one network under nine priors, on
images, a regression table and sparse data. Each column of its table then picks a prior, and test
rows judge the pick.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd
import pyro
import pyro.distributions as dist
from torch import Tensor

import pyro_pacbnn as pb
from studies.common.compared import Problem, compared, table_of
from studies.common.exports import posteriors
from studies.runner import Cell, OwnPrior, Part, Plot, Preset, Result, Table, cell, new_figure


def ard(site: pb.priors.Site) -> Tensor:
    """Automatic relevance determination, non-centred: a scale for each input of a layer."""
    inputs = site.shape[-1:] if len(site.shape) > 1 else ()
    scale = pyro.sample("scale", dist.HalfNormal(3.0).expand(inputs))
    noise = pyro.sample("z", dist.Normal(0.0, 1.0).expand(site.shape))
    return noise * scale / site.fan_in**0.5


PRIORS: dict[str, Any] = {
    "default": pb.priors.Gaussian(3.0, fan_in=True),
    "Gaussian(0.03)": pb.priors.Gaussian(0.03),
    "Gaussian(0.1)": pb.priors.Gaussian(0.1),
    "learned": pb.priors.Gaussian("learned"),
    "scale mixture": pb.priors.ScaleMixture(0.5, 1.0, 0.01),
    "Laplace(0.1)": pb.priors.Laplace(0.1),
    "StudentT(3, 0.1)": pb.priors.StudentT(3, 0.1),
    "horseshoe": pb.priors.Horseshoe(),
    "ARD": ard,
}
DATA = ("mnist", "concrete", "sparse")
# Each criterion's column, and the sign that makes a lower value the better one.
CRITERIA = {
    "ELBO": ("elbo", -1),
    "LOO": ("loo", -1),
    "certificate": ("certificate", 1),
    "the paper's gap": ("estimate", 1),
    "training NLL + the paper's gap": ("estimated_nll", 1),
    "training NLL + the corrected gap": ("corrected_nll", 1),
}


def one_prior(*, problem: Problem, prior: str | OwnPrior) -> Result:
    return compared(problem, prior.load() if isinstance(prior, OwnPrior) else PRIORS[prior])


def _priors(preset: Preset) -> dict[str, str | OwnPrior]:
    few = ["default", "learned"]
    names = preset.pick(smoke=["default", "ARD"], quick=few, cpu=[*PRIORS], paper=[*PRIORS])
    own = {f"your {prior.name}": prior for prior in preset.priors}
    return {**own, **{name: name for name in names}}


def _problems(preset: Preset) -> dict[str, Problem]:
    names = preset.pick(smoke=DATA, quick=("mnist", "sparse"), cpu=DATA, paper=DATA)
    # With room for one prior of the user's, which then leaves the others' cells as they are.
    rows = len(_priors(preset)) + (not preset.priors)
    problems = (Problem.of(preset, name, rows) for name in names)
    return {problem.name: problem for problem in problems}


def cells(preset: Preset) -> dict[Any, Cell]:
    return {
        (name, label): cell(one_prior, problem=problem, prior=prior)
        for name, problem in _problems(preset).items()
        for label, prior in _priors(preset).items()
    }


def report(preset: Preset, results: Mapping[Any, Result]) -> Iterator[Part]:
    labels = [*_priors(preset)]
    problems = _problems(preset)
    frames = {
        name: pd.DataFrame([results.get((name, label), {}) for label in labels], labels)
        for name in problems
    }
    picks = [
        _pick(name, frame, criterion) for name, frame in frames.items() for criterion in CRITERIA
    ]
    note = (
        f"The rank is that of the picked prior's test NLL among {len(labels)}, and 1 is the best. "
        "The training NLL is the Gibbs predictor's, as in the paper."
    )
    yield Table("picks", "What each criterion picks", picks, [note])
    for name, problem in problems.items():
        yield table_of(problem, {label: results.get((name, label)) for label in labels})

    figure, axes = new_figure(1, len(problems))
    for ax, (name, frame) in zip(axes, frames.items(), strict=True):
        if "estimate" in frame:
            ax.plot(frame["estimate"], frame["test_nll"], "o")
        ax.set(
            title=name, xlabel="the paper's estimate of the gap", ylabel="test NLL", xscale="log"
        )
    yield Plot("estimate", "Each prior's test NLL against the paper's estimate", figure)
    yield from posteriors({f"{name} {label}": row for (name, label), row in results.items()})


def _pick(name: str, frame: pd.DataFrame, criterion: str) -> dict[str, Any]:
    column, sign = CRITERIA[criterion]
    row = {"data": name, "criterion": criterion, "picks": None, "test NLL": None, "rank": None}
    values = sign * frame.get(column, pd.Series()).astype(float)
    if not values.map(math.isfinite).any():
        return row
    best = values.idxmin()
    nll = frame["test_nll"]
    return row | {"picks": best, "test NLL": nll[best], "rank": int(nll.rank(method="min")[best])}
