"""How often the check for related rows refuses, and how often a bound in time order is false.

Honest tables have independent rows, and every refusal of one is a nuisance. Planted tables have
related rows, and every one that passes can get a false certificate. The check's constants were set
with these problems and these public tables in view, so other data will show more of both errors.
"""

import time
import tracemalloc
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import special

import pyro_pacbnn as pb
from pyro_pacbnn.data.examples import as_examples
from pyro_pacbnn.data.named import data_folder
from pyro_pacbnn.data.related.check import findings
from pyro_pacbnn.data.related.sample import Sample
from studies import time_problems
from studies.coverage_problems import DELTA
from studies.related_problems import HONEST, PLANTED, dated
from studies.runner import Cell, Preset, Result, Table, cell

SIZES = (200, 1000, 4000)
CLASSES = (
    *("adult", "anneal", "churn", "cmc", "dermatology", "german", "glass", "heart", "letter"),
    *("mammography", "pendigits", "pima", "spambase", "splice", "sst2-train", "waveform"),
)
QUANTITIES = (
    *("abalone", "boston", "college", "concrete", "diamonds", "energy", "kin8nm", "power", "wage"),
)
NAMED = ("digits", "diabetes", "mnist", "mnist-binary", "fashion-mnist", "cifar10")
# (the correlation of neighbours, the share of the hidden cause's variance that has it)
SERIES = ((0.0, 1.0), (0.5, 1.0), (0.9, 1.0), (0.99, 1.0), (0.99, 0.1), (0.999, 0.1))


def relation(sample: Sample) -> str:
    return next((finding.relation for finding in findings(sample)), "")


def of_a_table(x: pd.DataFrame, y: np.ndarray, is_regression: bool) -> Sample:
    return Sample.of(x, y.__getitem__, np.arange(len(y)), is_regression=is_regression)


def of_tensors(data: Any, is_regression: bool = False) -> Sample:
    examples = as_examples(data)
    return Sample.of_examples(examples, np.arange(len(examples)), is_regression=is_regression)


def made_up(*, problem: str, sizes: tuple[int, ...], trials: int, seed: int) -> Result:
    result: Result = {"trials": trials}
    named: Counter[str] = Counter()
    for size in sizes:
        found = []
        for trial in range(trials):
            x, y = (HONEST | PLANTED)[problem](np.random.default_rng([seed, size, trial]), size)
            found.append(relation(of_a_table(x, y, y.dtype.kind == "f")))
        result[f"{size:,} rows"] = sum(map(bool, found))
        named.update(filter(None, found))
    return result | {"mostly as": max(named, key=named.__getitem__, default="")}


def public(*, name: str) -> Result:
    if name in NAMED:
        named = pb.load_dataset(name)
        assert named.train is not None
        sample = of_tensors(named.train, named.task == "regression")
        return {"rows": sample.total, "as published": relation(sample) or "passes"}
    table = pd.read_csv(data_folder() / f"{name}.csv")
    orders = {
        "as published": table,
        "sorted by the target": table.sort_values(table.columns[-1], kind="stable"),
        "sorted by the first input": table.sort_values(table.columns[0], kind="stable"),
    }
    result: Result = {"rows": len(table)}
    for order, rows in orders.items():
        sample = of_a_table(rows.iloc[:, :-1], rows.iloc[:, -1].to_numpy(), name in QUANTITIES)
        result[order] = relation(sample) or "passes"
    return result


def cost(*, scale: float) -> Result:
    """The data is made first, and is no part of the time or the memory."""
    stream = torch.Generator().manual_seed(0)

    def tensors(rows: int, *shape: int) -> Callable[[], Sample]:
        rows = round(rows * scale)
        x = torch.rand(rows, *shape, generator=stream)
        return partial(of_tensors, (x, torch.randint(10, (rows,), generator=stream)))

    def table(rows: int) -> Callable[[], Sample]:
        return partial(of_a_table, *dated(np.random.default_rng(0), round(rows * scale)), False)

    kinds = {
        "a table of 1,000 rows and 22 columns": partial(table, 1000),
        "a table of 1,000,000 rows and 22 columns": partial(table, 1_000_000),
        "100,000 vectors of 768 features": partial(tensors, 100_000, 768),
        "20,000 images of 3 x 32 x 32": partial(tensors, 20_000, 3, 32, 32),
        "1,000 images of 3 x 224 x 224": partial(tensors, 1000, 3, 224, 224),
    }
    result = {}
    for kind, make in kinds.items():
        sampled = make()
        start = time.process_time()
        relation(sampled())
        seconds = time.process_time() - start
        tracemalloc.start()
        relation(sampled())
        result[kind] = {"seconds": seconds, "MB": tracemalloc.get_traced_memory()[1] / 1e6}
        tracemalloc.stop()
    return result


def series(*, correlation: float, slow_share: float, trials: int, seed: int) -> Result:
    """With a `slow_share` below 1, the inputs are independent, and only the failures drift."""
    counts: Counter[str] = Counter()
    bounds = []
    for trial in range(100_000 * seed, 100_000 * seed + trials):
        data = time_problems.readings(trial, correlation)
        truth = time_problems.TRUE_ERROR
        if slow_share < 1:
            rng = np.random.default_rng(trial)
            cause = slow_share**0.5 * time_problems.process(rng, correlation)
            cause += (1 - slow_share) ** 0.5 * time_problems.process(rng, 0.0)
            x = rng.normal(size=(len(cause), 1))
            data = x, ((x[:, 0] > 0) ^ (cause < special.ndtri(truth))).astype(int)
        plain = pb.certify(
            time_problems.by_its_sign, data, held_out=True, independent=True, delta=DELTA
        )
        counts["false if all rows count"] += plain.bound < truth
        certificate = time_problems.in_time_order(data, seed=trial)
        counts["false in time order"] += certificate is not None and certificate.bound < truth
        counts["refused"] += certificate is None
        bounds += [] if certificate is None else [certificate.bound]
    mean_bound = float(np.mean(bounds)) if bounds else None
    return {
        "trials": trials,
        **{name: int(n) for name, n in counts.items()},
        "mean bound": mean_bound,
    }


def cells(preset: Preset) -> dict[Any, Cell]:
    seed = preset.seed
    sizes = preset.pick(smoke=SIZES[:1], cpu=SIZES, paper=SIZES)
    trials = preset.pick(smoke=1, cpu=20, paper=200)
    problems = [*HONEST, *PLANTED][:: preset.pick(smoke=12, cpu=1, paper=1)]
    everything = (*sorted((*CLASSES, *QUANTITIES)), *NAMED)
    planned: dict[Any, Cell] = {
        name: cell(made_up, problem=name, sizes=sizes, trials=trials, seed=seed)
        for name in problems
    }
    for name in preset.pick(smoke=("diabetes",), cpu=everything, paper=everything):
        planned["public", name] = cell(public, name=name)
    trials = preset.pick(smoke=1, cpu=200, paper=3000)
    for correlation, share in SERIES:
        planned["series", correlation, share] = cell(
            series, correlation=correlation, slow_share=share, trials=trials, seed=seed
        )
    return planned | {"cost": cell(cost, scale=preset.pick(smoke=0.01, cpu=1, paper=1))}


def report(preset: Preset, results: Mapping[Any, Result]) -> Iterator[Table]:
    note = "Each size's column counts the refusals."
    for title, problems in (("honest", HONEST), ("planted", PLANTED)):
        rows = [{"data": name, **results[name]} for name in problems if name in results]
        yield Table(title, f"Refusals of {title} tables", rows, [note])
        note += " A subject has 10 rows of 20 inputs, whose spread among subjects is 1."
    rows = [{"data": label[1], **row} for label, row in results.items() if label[0] == "public"]
    yield Table("public", "Public data", rows, ["A named set is checked as it is loaded."])
    rows = [
        {"correlation": label[1], "share of the variance": label[2], **row}
        for label, row in results.items()
        if label[0] == "series"
    ]
    note = (
        f"One fixed model on {time_problems.ROWS:,} rows of a stationary series, at a delta of "
        f"{DELTA}. Its true error is {time_problems.TRUE_ERROR:.4f}. The columns count trials."
    )
    yield Table("series", "Rows in time order", rows, [note])
    rows = [{"data": kind, **row} for kind, row in results.get("cost", {}).items()]
    note = "Processor time on one core, and the peak of the arrays that numpy allocates."
    yield Table("cost", "The cost of the check", rows, [note])
