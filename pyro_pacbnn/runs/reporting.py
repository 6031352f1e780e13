"""What follows the certificate: test figures, the paper's estimate, posterior.nc and the page.

Their sizes come from a count of operations, not from the clock, so a seed repeats its numbers.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

import pyro_pacbnn as pb
from pyro_pacbnn._random import generator, seeded
from pyro_pacbnn.certificates.on_test_data import fixed_model_risk
from pyro_pacbnn.data.examples import as_examples
from pyro_pacbnn.runs import folder
from pyro_pacbnn.workflow.inputs import Inputs, Pair, take
from pyro_pacbnn.workflow.modelling import UNKNOWN_LABEL
from pyro_pacbnn.workflow.settings import Settings

_BUDGET = 3e11  # Operations in the forward passes of one step: some seconds on one core.
_DRAWS = 20
_ESTIMATE_DRAWS = 30  # The fewest that give a Pareto k.
_TEST_METRICS = ("error", "nll", "ece", "rmse", "coverage")


def summarise(
    plan: dict[str, Any],
    inputs: Inputs,
    bnn: pb.BNN,
    certificates: Mapping[str | None, pb.Certificate],
    loss: Any,
    seed: int,
) -> dict[str, Any]:
    """The content of summary.json, less the reports' share and the times."""
    encoder, kl = inputs.encoder, pb.kl(bnn, draws=_DRAWS, seed=seed)
    return {
        "format": folder.FORMAT,
        "data": plan["data"]["name"],
        "recipe": plan["recipe"],
        "task": encoder.task,
        "target": encoder.target,
        "classes": encoder.classes,
        "certificate": certificates[None].to_dict(),
        "further_certificates": {n: c.to_dict() for n, c in certificates.items() if n is not None},
        "kl": {"value": kl.value, "kind": kl.kind},
        "test": inputs.test and _test_figures(bnn, inputs.test, certificates[None], loss, seed),
        "estimate": None,
        "notes": inputs.notes,
    }


def write_reports(
    path: Path,
    plan: dict[str, Any],
    inputs: Inputs,
    bnn: pb.BNN,
    certificate: pb.Certificate,
    history: pd.DataFrame | None,
    settings: Settings,
) -> dict[str, Any]:
    """Write posterior.nc and report.html, and return what they add to the summary."""
    from pyro_pacbnn.report.export import write_posterior
    from pyro_pacbnn.report.page import write_report

    encoder, seed, notes = inputs.encoder, settings.seed, list(inputs.notes)
    passes = _affordable_passes(bnn, inputs.train[0])
    try:
        estimate = _estimate(bnn, inputs, passes, settings)
    except (pb.CertificateError, pb.DataError) as error:
        estimate = None
        notes.append(f"The paper's estimate does not apply here: {error}")
    test, shown, exported = inputs.test, None, None
    if test is not None and len((known := take(test, _with_known_label(test[1])))[1]):
        shown = _sample(test, min(max(passes // _DRAWS, 200), 10_000), seed)
        if len(shown[1]) < len(test[1]):
            notes.append(f"The report uses {len(shown[1]):,} of {len(test[1]):,} test examples.")
        exported = _sample(known, min(max(passes // 200, 20), 500), seed)
    class_names = encoder.classes or None
    write_posterior(path / folder.POSTERIOR, bnn, exported, class_names=class_names, seed=seed)
    is_digits = plan["data"]["name"] == "digits" and plan["data"]["path"] is None
    write_report(
        path / folder.REPORT,
        title=plan["data"]["name"],
        bnn=bnn,
        certificate=certificate,
        estimate=estimate,
        history=history,
        test=shown,
        class_names=class_names,
        target_name=encoder.target,
        image_shape=(8, 8) if is_digits else None,
        notes=tuple(notes),
        draws=_DRAWS,
        seed=seed,
    )
    return {"estimate": estimate and estimate.to_dict(), "notes": notes}


def _estimate(bnn: pb.BNN, inputs: Inputs, passes: int, settings: Settings) -> pb.Estimate:
    rows = inputs.bound_rows[_with_known_label(inputs.train[1][inputs.bound_rows])]
    size = min(max(passes // (3 * _ESTIMATE_DRAWS), 32), 1000)
    return pb.gradient_bound(
        bnn,
        take(inputs.train, rows[_sample_rows(len(rows), size, settings.seed)]),
        draws=_ESTIMATE_DRAWS,
        delta=settings.delta,
        train_size=len(inputs.bound_rows),
        seed=settings.seed,
    )


def _test_figures(
    bnn: pb.BNN, test: Pair, certificate: pb.Certificate, loss: Any, seed: int
) -> dict[str, Any]:
    x, y = test
    draws = min(max(2 * _affordable_passes(bnn, x) // len(y), 3), _DRAWS)
    figures: dict[str, Any] = {"examples": len(y), "draws": draws, "gibbs": {}, "average": {}}
    for row in pb.evaluate(bnn, test, draws=draws, seed=seed).itertuples():
        if row.predictor in figures and row.metric in _TEST_METRICS:
            figures[row.predictor][row.metric] = row.value if math.isfinite(row.value) else None
    if certificate.rule is not None:
        figures["answered"] = float(certificate.decide(x)["answered"].mean())
    if certificate.network is not None:
        return figures | {"risk": fixed_model_risk(certificate, bnn, as_examples(test))}
    if bnn.output_likelihood.task != "regression":
        return figures | {"risk": figures["gibbs"]["error"]}
    outputs = pb.predict(bnn, x, draws=draws, seed=seed).draw_means
    risks = [loss(bnn.output_likelihood, drawn.double(), y).mean() for drawn in outputs]
    return figures | {"risk": float(torch.stack(risks).mean())}


def _affordable_passes(bnn: pb.BNN, x: Tensor) -> int:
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
