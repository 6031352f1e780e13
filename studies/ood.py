"""Tables 4 and 8 of the paper: the models of the `classification` study on images of another
kind. We add the AUROC, because a model that is unsure everywhere also has a high entropy there.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import pyro_pacbnn as pb
from studies import classification
from studies.common import protocol
from studies.common.data import Pair, load, subset, unfamiliar
from studies.common.measures import Effort
from studies.common.models import Model, restore
from studies.common.published import published
from studies.runner import NOT_RUN, Cell, Plot, Preset, Result, Table, measured, new_figure

SOURCE = {
    (r["data"], r["other"], r["method"], float(r["rate"])): r for r in published("tables4and8")
}
SOURCE |= {("mnist", other, "wide-bnn", 0.1): {} for other in ("fashion-mnist", "notmnist")}
SOURCE |= {(*label[:2], *classification.TEMPERED): {} for label in SOURCE}
COLUMNS = [f"{split} {m}" for split in ("train", "test") for m in ("loss", "acc. %", "entropy")]
BINS = 20


def elsewhere(
    *, model: Model, trained: Result, mc_dropout: bool, other: str, effort: Effort
) -> Result:
    bnn = restore(model, trained, mc_dropout=mc_dropout)
    draws = effort.draws if model.sigma or mc_dropout else 1

    def predicted(pair: Pair) -> tuple[Any, Any]:
        x, y = subset(pair, effort.examples, model.seed)
        return pb.predict(bnn, x, draws=draws, seed=model.seed), y

    outside = {split: predicted(pair) for split, pair in unfamiliar(other, model.data).items()}
    result: Result = dict.fromkeys(COLUMNS, NOT_RUN)
    for split, (prediction, y) in outside.items():
        log_likelihood = prediction.log_likelihood(y).logsumexp(0) - math.log(draws)
        result[f"{split} loss"] = -log_likelihood.mean().item()
        result[f"{split} acc. %"] = 100 * pb.metrics.accuracy(prediction.probs, y)
        result[f"{split} entropy"] = prediction.entropy.mean().item()
    familiar, strange = predicted(load(model.data).test)[0].entropy, outside["test"][0].entropy
    return result | {
        "familiar entropy": familiar.mean().item(),
        "AUROC": pb.metrics.auroc(familiar, strange),
        "histogram": strange.histc(BINS, 0, math.log(10)) / len(strange),
    }


def _effort(preset: Preset) -> Effort:
    return preset.pick(smoke=Effort(2, 12), cpu=Effort(10, 2000), paper=Effort(20, None))


def cells(preset: Preset) -> dict[Any, Cell]:
    planned = {}
    stages = classification.stages(preset)
    for name, other, method, rate in SOURCE:
        if (name, method, rate) in stages and (other != "svhn" or preset.name != "cpu"):
            model = protocol.table5_model(preset, name, method, rate)
            planned[name, other, method, rate] = protocol.over_runs(
                preset,
                elsewhere,
                model,
                stages[name, method, rate],
                mc_dropout=method == "mc-dropout",
                other=other,
                effort=_effort(preset),
            )
    return planned


def report(preset: Preset, results: Mapping[Any, Result]) -> Iterator[Table | Plot]:
    table4: list[dict[str, Any]] = []
    table8: list[dict[str, Any]] = []
    for label, source in SOURCE.items():
        if not classification.is_in_arm(preset, label[2]):
            continue
        row = dict(zip(("trained on", "shown", "method", "rate"), label, strict=True))
        row |= measured(results.get(label), [*COLUMNS, "familiar entropy", "AUROC"], source)
        in_table4 = label[0] != "mnist" and label[2:] in classification.TABLE3
        (table4 if in_table4 else table8).append(row)
    effort = _effort(preset)
    notes = [
        '"Train" and "test" are the splits of the data shown. The familiar entropy is on the '
        "model's own test set. The AUROC tells the two test sets apart by entropy.",
        f"{effort.draws} draws (the paper: 20) on {effort} images of each split. The "
        "`classification` study lists how the models were trained.",
        "notMNIST is a sample of 10,000 test images, so its training split is not run. The `cpu` "
        "preset leaves out SVHN.",
    ]
    yield Table("table4", "Table 4", table4, notes)
    yield Table("table8", "Table 8: other rates, and models trained on MNIST", table8, notes)

    pairs = list(dict.fromkeys(label[:2] for label in results))
    figure, axes = new_figure(1, len(pairs), panel=(3.0, 2.7))
    edges = [math.log(10) * i / BINS for i in range(BINS + 1)]
    for ax, (name, other) in zip(axes, pairs, strict=True):
        for colour, model in enumerate(classification.TABLE3):
            if result := results.get((name, other, *model)):
                ax.stairs(result["histogram"], edges, color=f"C{colour}", label=model[0])
        ax.set(title=f"{name} to {other}", xlabel="entropy (nats)", ylabel="share of images")
    axes[0].legend()
    yield Plot("entropy", "Entropy on unfamiliar images", figure)
