"""What follows the certificate: test figures, the paper's estimate, posterior.nc and the page.

Their sizes come from a count of operations, not from the clock, so a seed repeats its numbers.
"""

import math
from collections import defaultdict
from itertools import accumulate
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from pyro_pacbnn._random import generator, seeded
from pyro_pacbnn.certificates.certificate import Certificate
from pyro_pacbnn.certificates.on_test_data import fixed_model_risk, scored
from pyro_pacbnn.data.examples import as_examples
from pyro_pacbnn.errors import CertificateError, DataError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.paper.estimates.estimate import Estimate
from pyro_pacbnn.paper.estimates.gradient import gradient_bound
from pyro_pacbnn.predictors.foreign import UNKNOWN_LABEL
from pyro_pacbnn.runs import folder
from pyro_pacbnn.runs.stored import is_the_digits
from pyro_pacbnn.sampling.kl import kl
from pyro_pacbnn.tables.encode.table_inputs import TableInputs
from pyro_pacbnn.uncertainty.evaluation import evaluate
from pyro_pacbnn.uncertainty.predicting import predict
from pyro_pacbnn.workflow.certified_model import CertifiedModel
from pyro_pacbnn.workflow.inputs import Inputs, take
from pyro_pacbnn.workflow.job import Job
from pyro_pacbnn.workflow.named_sets import Pair
from pyro_pacbnn.workflow.settings import Settings

_BUDGET = 3e11  # Operations in the forward passes of one step: some seconds on one core.
_DRAWS = 20
_ROWS_AT_ONCE = 4096
_SHOWN_OUTPUTS = 10**6  # The page holds every draw of this many rows x classes.
_ESTIMATE_DRAWS = 30  # The fewest that give a Pareto k.
_FEWEST_SHUFFLED = 50
_MOST_SHUFFLED = 1000
_TEST_METRICS = ("error", "nll", "ece", "rmse", "coverage")


def summarise(plan: dict[str, Any], job: Job, model: CertifiedModel) -> dict[str, Any]:
    """The content of summary.json, less the reports' share and the times."""
    encoder = model.encoder
    divergence = kl(model.bnn, draws=_DRAWS, seed=model.settings.seed)
    further = {name: c.to_dict() for name, c in model.proven.items() if name is not None}
    return {
        "format": folder.FORMAT,
        "data": plan["data"]["name"],
        "recipe": plan["recipe"],
        "method": model.settings.method,
        "task": encoder.task,
        "target": encoder.target,
        "classes": encoder.classes,
        "certificate": model.proven[None].to_dict(),
        "further_certificates": further,
        "kl": {"value": divergence.value, "kind": divergence.kind},
        "test": _test_figures(job, model),
        "estimate": None,
        "notes": job.inputs.notes,
    }


def write_reports(
    path: Path,
    plan: dict[str, Any],
    inputs: Inputs,
    model: CertifiedModel,
    history: pd.DataFrame | None,
) -> dict[str, Any]:
    """Write posterior.nc and report.html, and return what they add to the summary."""
    from pyro_pacbnn.report.export import write_posterior
    from pyro_pacbnn.report.page import write_report

    bnn = model.bnn
    seed = model.settings.seed
    certificate = model.proven[None]
    notes = [note for note in inputs.notes if note not in certificate.cautions]
    passes = _affordable_passes(bnn, inputs.train[0])
    estimate = None
    remarks = []
    try:
        estimate = _estimate(bnn, inputs, passes, model.settings)
    except (CertificateError, DataError) as error:
        remarks.append(f"The paper's estimate does not apply here: {error}")
    test = _unseen_examples(inputs, model.settings)
    shown = exported = None
    is_declined = _unseen_declined(inputs)
    if test is not None and _with_known_label(test[1]).any():
        most = min(max(_SHOWN_OUTPUTS // model.encoder.outputs, 200), 10_000)
        rows = _sample_rows(len(test[1]), min(max(passes // _DRAWS, 200), most), seed)
        shown = take(test, rows)
        is_declined = None if is_declined is None else is_declined[rows]
        if len(shown[1]) < len(test[1]):
            remarks.append(f"The report uses {len(shown[1]):,} of {len(test[1]):,} test examples.")
        known = take(test, _with_known_label(test[1]))
        exported = _sample(known, min(max(passes // 200, 20), 500), seed)
    class_names = model.encoder.classes or None
    write_posterior(path / folder.POSTERIOR, bnn, exported, class_names=class_names, seed=seed)
    write_report(
        path / folder.REPORT,
        title=plan["data"]["name"],
        bnn=bnn,
        certificate=certificate,
        estimate=estimate,
        history=history,
        test=shown,
        is_counted=inputs.test is None,
        is_declined=is_declined,
        class_names=class_names,
        target_name=model.encoder.target,
        image_shape=(8, 8) if is_the_digits(plan) else None,
        importances=shown and _importances(model, shown, passes),
        notes=(*notes, *remarks),
        draws=_DRAWS,
        seed=seed,
    )
    return {"estimate": estimate and estimate.to_dict(), "notes": [*inputs.notes, *remarks]}


def _importances(model: CertifiedModel, test: Pair, passes: int) -> pd.Series | None:
    """For a table of several columns, if there are rows enough within the budget."""
    from pyro_pacbnn.report._audit import column_importances

    inputs = model.encoder.inputs
    certificate = model.proven[None]
    if not isinstance(inputs, TableInputs) or certificate.function is None:
        return None
    affordable = passes // (max(1, certificate.members) * len(inputs.columns))
    if len(inputs.columns) < 2 or affordable < _FEWEST_SHUFFLED or model.settings.features:
        return None
    ends = list(accumulate(column.width for column in inputs.columns))
    columns = {
        c.name: slice(end - c.width, end) for c, end in zip(inputs.columns, ends, strict=True)
    }
    seed = model.settings.seed
    x, y = _sample(test, min(affordable, _MOST_SHUFFLED), seed)
    return column_importances(certificate.function.predictor, x, y, columns, seed)


def _unseen_examples(inputs: Inputs, settings: Settings) -> Pair | None:
    """The test examples, or else the counted rows if the model has not learned from them."""
    if inputs.test is None and settings.method == "holdout":
        return take(inputs.train, inputs.split.counted_rows.sort().values)
    return inputs.test


def _unseen_declined(inputs: Inputs) -> torch.Tensor | None:
    """Which of those the encoder leaves unanswered."""
    split = inputs.split
    if inputs.test is not None or split.is_declined is None:
        return inputs.test_is_declined
    return split.is_declined[split.counted_rows.sort().values]


def _estimate(bnn: BNN, inputs: Inputs, passes: int, settings: Settings) -> Estimate:
    held = inputs.split.held_rows
    rows = held[_with_known_label(inputs.train[1][held])]
    size = min(max(passes // (3 * _ESTIMATE_DRAWS), 32), 1000)
    return gradient_bound(
        bnn,
        take(inputs.train, rows[_sample_rows(len(rows), size, settings.seed)]),
        draws=_ESTIMATE_DRAWS,
        delta=settings.delta,
        train_size=len(held),
        seed=settings.seed,
    )


def _test_figures(job: Job, model: CertifiedModel) -> dict[str, Any] | None:
    test = _unseen_examples(job.inputs, model.settings)
    if test is None:
        return None
    x, y = test
    bnn = model.bnn
    seed = model.settings.seed
    draws = min(max(2 * _affordable_passes(bnn, x) // len(y), 3), _DRAWS)
    figures: dict[str, Any] = {
        "rows": "counted" if job.inputs.test is None else "test",
        "examples": len(y),
        "draws": draws,
        "gibbs": {},
        "average": {},
    }
    for row in evaluate(bnn, test, draws=draws, seed=seed).itertuples():
        if row.predictor in ("gibbs", "average") and row.metric in _TEST_METRICS:
            figures[row.predictor][row.metric] = row.value if math.isfinite(row.value) else None
    certificate = model.proven[None]
    if certificate.function is not None:
        return figures | _of_the_fixed_model(certificate, test, _unseen_declined(job.inputs))
    if model.encoder.classes:
        return figures | {"risk": figures["gibbs"]["error"]}
    outputs = predict(bnn, x, draws=draws, seed=seed).draw_means
    loss = job.losses[None]
    risks = [loss(bnn.output_likelihood, drawn.double(), y).mean() for drawn in outputs]
    return figures | {"risk": float(torch.stack(risks).mean())}


def _of_the_fixed_model(
    certificate: Certificate, test: Pair, is_declined: Tensor | None
) -> dict[str, float]:
    """Its risk and the share that it answers, from a bounded number of rows at a time."""
    assert certificate.function is not None
    totals: dict[str, float] = defaultdict(float)
    for at in torch.arange(len(test[1])).split(_ROWS_AT_ONCE):
        declined = None if is_declined is None else is_declined[at]
        rows = scored(certificate.function.predictor, as_examples(take(test, at)), declined)
        if certificate.rule is not None:
            totals["answered"] += float(certificate.rule.answered(rows.scores).sum())
        totals["risk"] += fixed_model_risk(certificate, rows) * len(at)
    return {name: total / len(test[1]) for name, total in totals.items()}


def _affordable_passes(bnn: BNN, x: Tensor) -> int:
    """How many single examples can go through the network within the budget."""
    with torch.no_grad(), seeded(0, "count"), FlopCounterMode(display=False) as counter:
        bnn.run(bnn.mean_weights(), bnn.place(x[:1]))
    return int(_BUDGET / max(counter.get_total_flops(), 1))


def _with_known_label(y: Tensor) -> Tensor:
    """A class that the network has no output for has no likelihood, and so no gradient."""
    return (y != UNKNOWN_LABEL) | y.is_floating_point()


def _sample_rows(total: int, size: int, seed: int) -> Tensor:
    return torch.randperm(total, generator=generator(seed, "report rows"))[:size].sort().values


def _sample(pair: Pair, size: int, seed: int) -> Pair:
    return take(pair, _sample_rows(len(pair[1]), size, seed))
