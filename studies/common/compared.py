"""One row of `compare` as a cell: on a study's own problem, or on the user's data and network."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import nn

import pyro_pacbnn as pb
from pyro_pacbnn.model.bnn import LikelihoodSpec
from pyro_pacbnn.workflow.defaults import choose_settings
from pyro_pacbnn.workflow.inputs import prepare, require_unrelated_inputs
from pyro_pacbnn.workflow.modelling import make_likelihood, make_network
from studies.common.data import Data, Pair, load, subset
from studies.common.exports import exported
from studies.common.tables import standard_split
from studies.runner import Preset, Result, Table, measured
from studies.runner.own import OwnData, OwnGuide, OwnNet

RELEVANT = 3
SHOWN = (
    *("test_nll", "test_error", "test_rmse", "elbo", "elbo_se", "evidence_bound", "loo", "kl"),
    *("estimate", "corrected_estimate", "certificate", "relevant_share"),
)
_QUICK_ROWS = 4000
_QUICK_EPOCHS = 40


@dataclass(frozen=True, kw_only=True)
class Problem:
    """The data, the network and the guide that several priors are compared on.

    Attributes:
        name: "mnist", "concrete" or "sparse", unless there is `data` of the user's.
        preset: The preset's name.
        rows: The number of priors that share the certificates' 5%.
    """

    name: str
    preset: str
    seed: int
    rows: int
    data: OwnData | None = None
    net: OwnNet | None = None
    guide: OwnGuide | None = None

    @classmethod
    def of(cls, preset: Preset, name: str, rows: int) -> "Problem":
        """A network of the user's needs data that the command can read, and gets MNIST."""
        data = preset.data
        if preset.net and not data:
            data = OwnData("digits" if preset.name == "smoke" else "mnist")
        problem = cls(name=name, preset=preset.name, seed=preset.seed, rows=rows)
        name = data.name if data else name
        return replace(problem, name=name, data=data, net=preset.net, guide=preset.guide)

    @property
    def epochs(self) -> int | None:
        if self.preset == "smoke":
            return 1
        if self.data or self.name != "mnist":
            return None
        return _QUICK_EPOCHS if self.preset == "quick" else 20

    @property
    def most_rows(self) -> int | None:
        if self.preset == "quick":
            return _QUICK_ROWS
        return None if self.data else 20_000

    @property
    def description(self) -> str:
        length = f"{self.epochs} epochs" if self.epochs else "the default length"
        rows = f"At most {self.most_rows:,} training rows" if self.most_rows else "All its rows"
        guide = f" The guide is `{self.guide.name}`." if self.guide else ""
        if self.data:
            return (
                f"{rows}, read and split as `pacbnn run` does, the network "
                f"`{self.net.name if self.net else 'mlp:100'}` and {length}. A regression's "
                f"certificate bounds the rate of misses by over half the targets' spread.{guide}"
            )
        return {
            "mnist": f"{self.most_rows:,} training images, 100 hidden units and {length}.",
            "concrete": (
                f"The first standard split, 50 hidden units and {length}, in standard deviations "
                "of the target. Its scaling has read the training rows, so it has no certificate."
            ),
            "sparse": (
                "500 rows of 50 Gaussian inputs, of which three matter: y = tanh(a) + b c / 2, "
                "with noise of 0.3. The relevant share is theirs of the first layer's squared mean "
                "weights. The certificate bounds the rate of misses by over half the targets' "
                "standard deviation."
            ),
        }[self.name] + guide


class _Parts(NamedTuple):
    net: nn.Module
    train: Pair
    test: Pair
    likelihood: LikelihoodSpec = None
    can_certify: bool = True
    note: str = ""


def compared(problem: Problem, prior: Any) -> Result:
    """The prior's row of the table, the paper's estimates of its test NLL, and its ArviZ file."""
    parts = _own_parts(problem, problem.data) if problem.data else _parts(problem)
    seed = problem.seed
    table = pb.compare(
        parts.net,
        parts.train,
        priors={"it": prior},
        guides={"it": problem.guide.load()} if problem.guide else None,
        test=parts.test,
        likelihood=parts.likelihood,
        delta=0.05 / problem.rows,
        independent=not parts.can_certify,  # Its certificate is dropped in any case.
        epochs=problem.epochs,
        draws=30 if problem.preset in ("smoke", "quick") else 100,
        seed=seed,
        progress=False,
    )
    row = {key: None if pd.isna(value) else value for key, value in table.iloc[0].items()}
    (bnn,) = table.models.values()
    scores = pb.evaluate(bnn, subset(parts.train, 2000, seed), seed=seed)
    nll = scores.set_index(["predictor", "metric"])["value"]["gibbs", "nll"]
    for column, gap in {"estimated_nll": "estimate", "corrected_nll": "corrected_estimate"}.items():
        row[column] = None if row[gap] is None else nll + row[gap]
    if not parts.can_certify:
        row["certificate"] = None
    row["note"] = f"{row['note']} {parts.note}".strip()
    if problem.name == "sparse" and not problem.data:
        first = next(weight for weight in bnn.mean_weights().values() if weight.ndim == 2).square()
        row["relevant_share"] = float(first[:, :RELEVANT].sum() / first.sum())
    return row | exported(bnn, parts.test, seed, problem.preset == "smoke")


def _parts(problem: Problem) -> _Parts:
    seed = problem.seed
    smoke = problem.preset == "smoke"
    if problem.name == "mnist":
        splits = load(Data(name="mnist", gain=3.0, stand_in=smoke))
        net = pb.nets.mlp(784, 10, hidden=(4 if smoke else 100,), seed=seed)
        return _Parts(net, subset(splits.train, problem.most_rows, seed), splits.test)
    noise = pb.likelihoods.Gaussian("learned")
    if problem.name == "concrete":
        split = standard_split("concrete", 0, smoke)
        net = pb.nets.mlp(split.train[0].shape[1], 1, hidden=(50,), seed=seed)
        return _Parts(net, split.train, split.test, noise, can_certify=False)
    return _Parts(pb.nets.mlp(50, 1, hidden=(50,), seed=seed), *sparse_data(seed), noise)


def sparse_data(seed: int) -> tuple[Pair, Pair]:
    """500 rows to train on and 2,000 to test on, whose target depends on 3 of 50 inputs."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(2500, 50, generator=generator)
    signal = x[:, 0].tanh() + 0.5 * x[:, 1] * x[:, 2]
    y = signal + 0.3 * torch.randn(2500, generator=generator)
    return (x[:500], y[:500]), (x[500:], y[500:])


def _own_parts(problem: Problem, data: OwnData) -> _Parts:
    """As under a data-free prior: the rows that set a table's encoding are not trained on."""
    opened = data.load()
    options: dict[str, Any] = {"prior": "gaussian", "seed": problem.seed}
    if problem.net:
        problem.net.load()  # It refuses a file that has been edited since.
        options["net"] = problem.net.spec
    settings = choose_settings(opened, None, options)
    inputs = prepare(opened, settings)
    if inputs.test is None:
        raise pb.DataError(f"{data.name} has too few rows to set some aside for a test")
    note = ""
    try:
        require_unrelated_inputs(opened, settings, inputs)
    except pb.RelatedRowsError as error:
        note = f"No certificate, and the test figures are too good. {error}"
    train = subset(inputs.train, problem.most_rows, problem.seed)
    net = make_network(settings, inputs.encoder)
    likelihood = make_likelihood(settings, inputs.encoder)
    return _Parts(net, train, inputs.test, likelihood, not note, note)


def table_of(problem: Problem, results: Mapping[str, Result | None]) -> Table:
    """A row for each prior by name, and under the table what `compare` has noted about them."""
    finished = {name: row for name, row in results.items() if row}
    columns = [c for c in SHOWN if any(row.get(c) is not None for row in finished.values())]
    rows = [{"name": name} | measured(row, columns) for name, row in results.items()]
    notes = [f"{name}: {row['note']}" for name, row in finished.items() if row["note"]]
    name = "data" if problem.data else problem.name
    return Table(name, f"The table for {problem.name}", rows, [problem.description, *notes])
