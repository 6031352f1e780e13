"""Tables 3, 5 and 7 and Figure 2b of the paper: a BNN against the dropout softmax and MC dropout,
on MNIST, Fashion-MNIST and CIFAR-10.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

import pyro_pacbnn as pb
from studies.common import convergence, protocol
from studies.common.measures import FIT_COLUMNS
from studies.common.published import published
from studies.runner import Cell, Part, Plot, Preset, Result, Table, measured, new_figure

NETS = {
    "mnist": pb.nets.paper_mnist,
    "fashion-mnist": pb.nets.paper_fashion_mnist,
    "cifar10": pb.nets.paper_cifar10,
}
TABLE3 = [("softmax", 0.3), ("mc-dropout", 0.3), ("bnn", 0.1)]
SOURCE = {(r["data"], r["method"], float(r["rate"])): r for r in published("tables3and7")}
# SGD hardly moves the posterior's scales, so only a wide start gives a KL like the paper's.
WIDE = ("mnist", "wide-bnn", 0.1)
SOURCE[WIDE] = {}
# Ours too. Its rate is the gain of the default prior.
TEMPERED = ("tempered-bnn", 3.0)
SOURCE |= {(name, *TEMPERED): {} for name in NETS}
TABLE3.append(TEMPERED)


def stages(preset: Preset) -> dict[tuple[str, str, float], int]:
    """The (data, method, rate) that the preset trains, and how late."""
    main = {"mnist": 1, "fashion-mnist": 2, "cifar10": 9}
    others = {"mnist": 5, "fashion-mnist": 7}
    others = preset.pick(smoke={"mnist": 5}, cpu=others, paper=others | {"cifar10": 10})
    return {
        label: stage
        for label in SOURCE
        if is_in_arm(preset, label[1])
        and (stage := (main if label[1:] in TABLE3 or label == WIDE else others).get(label[0]))
    }


def is_in_arm(preset: Preset, method: str) -> bool:
    return method != ("wide-bnn" if preset.is_converged else "tempered-bnn")


def cells(preset: Preset) -> dict[Any, Cell]:
    planned: dict[Any, Cell] = {}
    for label, stage in stages(preset).items():
        model, dropping = protocol.table5_model(preset, *label), label[1] == "mc-dropout"
        planned |= protocol.measurements(preset, label, model, stage=stage, mc_dropout=dropping)
    return planned


def report(preset: Preset, results: Mapping[Any, Result]) -> Iterator[Part]:
    table3: list[dict[str, Any]] = []
    table7: list[dict[str, Any]] = []
    bounds = []
    shown = {label: row for label, row in SOURCE.items() if is_in_arm(preset, label[1])}
    for label, source in shown.items():
        start = dict(zip(("data", "method", "rate"), label, strict=True))
        columns = [*FIT_COLUMNS, "gen. acc. %", "ECE", "MCE"]
        row = start | measured(results.get((*label, "score")), columns, source)
        (table3 if label[1:] in TABLE3 else table7).append(row)
        if label[1].endswith("bnn"):
            weight = results.get((*label, "score"), {}).get("KL weight", 1.0)
            bounds.append(
                start | {"KL weight": weight} | protocol.bound_columns(results, label, source)
            )
    notes = [
        "The rate is a baseline's dropout rate, or the scale of a BNN's prior. ECE and MCE are of "
        "the top label on the test set, in 15 equal bins.",
        *(
            protocol.training_note(preset, protocol.table5_model(preset, n, "bnn", 0.1))
            for n in NETS
        ),
        "The paper does not say how long it trains these models, and averages 20 draws. Softmax "
        "and MC dropout share one trained network, with the weight decay of 1e-5 that the paper "
        "gives to MC dropout.",
        *protocol.baseline_notes(preset),
    ]
    if preset.is_converged:
        notes.append(
            'The tempered BNN is ours: `fit(kl_weight="auto")` with the same epochs and batches, '
            "and all else at its default. Its rate is the gain of the default prior."
        )
    yield Table("table3", "Table 3", table3, notes)
    yield Plot("calibration", "Figure 2b: calibration of Table 3's models", _calibration(results))
    misprint = "The paper's 35.1 for CIFAR-10 is a misprint: its accuracies differ by 3.0."
    wide = (
        "The wide BNN is ours: Table 3's, with its posterior started at 0.9 of the prior's scale, "
        "near where the paper's Figure 2a puts it."
    )
    yield Table(
        "table7", "Table 7: other rates", table7, [*notes, *[wide] * (WIDE in shown), misprint]
    )
    yield Table("bounds", "Bounds of the BNNs", bounds, protocol.bound_notes(preset, list(NETS)))
    bnns = [label for label in stages(preset) if label[1] == "bnn"]
    yield from convergence.parts(preset, results, ["data", "method", "rate"], bnns)
    note = (
        "The paper gives widths only. Kernels (5x5 for Fashion-MNIST, 3x3 for CIFAR-10, unpadded) "
        "and the place of dropout (after hidden fully connected layers) are our choice."
    )
    yield Table("table5", "Table 5: networks", [_architecture(name) for name in NETS], [note])
    yield from protocol.posteriors(results)


def _architecture(name: str) -> dict[str, Any]:
    net = NETS[name]()
    names = {nn.Linear: "FC", nn.Conv2d: "Conv", nn.MaxPool2d: "MaxPool"}
    layers = [
        f"{names[type(m)]}({m.kernel_size if isinstance(m, nn.MaxPool2d) else len(m.weight)})"
        for m in net
        if isinstance(m, nn.Linear | nn.Conv2d | nn.MaxPool2d)
    ]
    weights = sum(parameter.numel() for parameter in net.parameters())
    return {"data": name, "layers": ", ".join(layers), "weights": weights}


def _calibration(results: Mapping[Any, Result]) -> Any:
    figure, axes = new_figure(1, 2)
    for ax, metric in zip(axes, ("ECE", "MCE"), strict=True):
        for offset, model in enumerate(TABLE3):
            scores = [results.get((name, *model, "score"), {}) for name in NETS]
            heights = [score.get(metric, float("nan")) for score in scores]
            ax.bar([i + 0.2 * (offset - 1.5) for i in range(3)], heights, 0.2, label=model[0])
        ax.set_xticks(range(3), list(NETS))
        ax.set(ylabel=f"{metric} (lower is better)", xlim=(-0.5, 2.5))
    axes[0].legend()
    return figure
