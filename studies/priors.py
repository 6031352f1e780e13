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
import torch
from torch import Tensor, nn

import pyro_pacbnn as pb
from studies.common.data import Data, Pair, load, subset
from studies.common.tables import standard_split
from studies.runner import Cell, OwnPrior, Plot, Preset, Result, Table, cell, measured, new_figure

RELEVANT = 3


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
DATA = {
    "mnist": "20,000 training images, 100 hidden units and 20 epochs.",
    "concrete": (
        "The first standard split, 50 hidden units and the default length, in standard deviations "
        "of the target. Its scaling has read the training rows, so it has no certificate."
    ),
    "sparse": (
        "500 rows of 50 Gaussian inputs, of which three matter: y = tanh(a) + b c / 2, with noise "
        "of 0.3. The relevant share is theirs of the first layer's squared mean weights. The "
        "certificate bounds the rate of misses by over half the targets' standard deviation."
    ),
}
# Each criterion's column, and the sign that makes a lower value the better one.
CRITERIA = {
    "ELBO": ("elbo", -1),
    "LOO": ("loo", -1),
    "certificate": ("certificate", 1),
    "the paper's gap": ("estimate", 1),
    "training NLL + the paper's gap": ("estimated_nll", 1),
    "training NLL + the corrected gap": ("corrected_nll", 1),
}
SHOWN = (
    *("test_nll", "test_error", "test_rmse", "elbo", "elbo_se", "evidence_bound", "loo", "kl"),
    *("estimate", "corrected_estimate", "certificate", "relevant_share"),
)


def _problem(name: str, smoke: bool, seed: int) -> tuple[nn.Module, Pair, Pair]:
    if name == "mnist":
        splits = load(Data(name=name, gain=3.0, stand_in=smoke))
        net = pb.nets.mlp(784, 10, hidden=(4 if smoke else 100,), seed=seed)
        return net, subset(splits.train, 20_000, seed), splits.test
    if name == "concrete":
        split = standard_split(name, 0, smoke)
        train, test = split.train, split.test
    else:
        generator = torch.Generator().manual_seed(seed)
        x = torch.randn(2500, 50, generator=generator)
        signal = x[:, 0].tanh() + 0.5 * x[:, 1] * x[:, 2]
        y = signal + 0.3 * torch.randn(2500, generator=generator)
        train, test = (x[:500], y[:500]), (x[500:], y[500:])
    return pb.nets.mlp(train[0].shape[1], 1, hidden=(50,), seed=seed), train, test


def one_prior(*, name: str, prior: str | OwnPrior, smoke: bool, seed: int) -> Result:
    net, train, test = _problem(name, smoke, seed)
    table = pb.compare(
        net,
        train,
        priors={"it": prior.load() if isinstance(prior, OwnPrior) else PRIORS[prior]},
        test=test,
        likelihood=None if name == "mnist" else pb.likelihoods.Gaussian("learned"),
        delta=0.05 / (len(PRIORS) + 1),  # With room for one of the user's.
        epochs=1 if smoke else 20 if name == "mnist" else None,
        draws=30 if smoke else 100,
        seed=seed,
        progress=False,
    )
    row = {key: None if pd.isna(value) else value for key, value in table.iloc[0].items()}
    bnn = table.models["it"]
    scores = pb.evaluate(bnn, subset(train, 2000, seed), seed=seed).set_index(
        ["predictor", "metric"]
    )
    nll = scores["value"]["gibbs", "nll"]
    for column, gap in {"estimated_nll": "estimate", "corrected_nll": "corrected_estimate"}.items():
        row[column] = None if row[gap] is None else nll + row[gap]
    if name == "concrete":  # Its scaling has read the training rows, which a bound does not allow.
        row["certificate"] = None
    if name == "sparse":
        first = next(weight for weight in bnn.mean_weights().values() if weight.ndim == 2).square()
        row["relevant_share"] = float(first[:, :RELEVANT].sum() / first.sum())
    return row


def _priors(preset: Preset) -> dict[str, str | OwnPrior]:
    """The user's prior takes the place of the default, and the page shows both."""
    names = preset.pick(smoke=["default", "ARD"], cpu=[*PRIORS], paper=[*PRIORS])
    first = {preset.prior.name: preset.prior} if preset.prior else {"default": "default"}
    return {**first, **{name: name for name in names[1:]}}


def cells(preset: Preset) -> dict[Any, Cell]:
    smoke = preset.name == "smoke"
    return {
        (name, label): cell(one_prior, name=name, prior=prior, smoke=smoke, seed=preset.seed)
        for name in DATA
        for label, prior in _priors(preset).items()
    }


def report(preset: Preset, results: Mapping[Any, Result]) -> Iterator[Table | Plot]:
    labels = [*_priors(preset)]
    frames = {
        name: pd.DataFrame([results.get((name, label), {}) for label in labels], labels)
        for name in DATA
    }
    picks = [
        _pick(name, frame, criterion) for name, frame in frames.items() for criterion in CRITERIA
    ]
    note = (
        f"The rank is that of the picked prior's test NLL among {len(labels)}, and 1 is the best. "
        "The training NLL is the Gibbs predictor's, as in the paper."
    )
    yield Table("picks", "What each criterion picks", picks, [note])
    for name, description in DATA.items():
        columns = [c for c in SHOWN if c in frames[name] and frames[name][c].notna().any()]
        rows = [{"name": label} | measured(results.get((name, label)), columns) for label in labels]
        yield Table(name, f"The table for {name}", rows, [description])

    figure, axes = new_figure(1, len(DATA))
    for ax, (name, frame) in zip(axes, frames.items(), strict=True):
        if "estimate" in frame:
            ax.plot(frame["estimate"], frame["test_nll"], "o")
        ax.set(
            title=name, xlabel="the paper's estimate of the gap", ylabel="test NLL", xscale="log"
        )
    yield Plot("estimate", "Each prior's test NLL against the paper's estimate", figure)


def _pick(name: str, frame: pd.DataFrame, criterion: str) -> dict[str, Any]:
    column, sign = CRITERIA[criterion]
    row = {"data": name, "criterion": criterion, "picks": None, "test NLL": None, "rank": None}
    values = sign * frame.get(column, pd.Series()).astype(float)
    if not values.map(math.isfinite).any():
        return row
    best = values.idxmin()
    nll = frame["test_nll"]
    return row | {"picks": best, "test NLL": nll[best], "rank": int(nll.rank(method="min")[best])}
