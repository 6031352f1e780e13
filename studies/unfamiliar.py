"""Whether the model of `pacbnn run`, with all its defaults, knows when it does not know."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

import pyro_pacbnn as pb
from pyro_pacbnn.runs import pipeline
from pyro_pacbnn.runs.stored import open_run
from studies.runner import Cell, Preset, Result, Table, cell

OTHERS = {"digits": (), "mnist": ("fashion-mnist", "notmnist")}


def default_run(*, name: str, prior_epochs: int | None, seed: int, scratch: Path) -> Result:
    options = {"seed": seed} | ({"prior_epochs": prior_epochs} if prior_epochs else {})
    pipeline.run(name, scratch / "run", options=options, resume=True, reports=False, progress=False)
    return shown_others(scratch / "run", name)


def shown_others(folder: Path, name: str) -> Result:
    def test_images(data: str) -> torch.Tensor:
        test = pb.load_dataset(data).test
        assert test is not None
        return test[0]

    run, own = open_run(folder), test_images(name)
    noise = torch.rand(own[:1000].shape, generator=torch.Generator().manual_seed(0))
    shown = {"its own test images": own} | {other: test_images(other) for other in OTHERS[name]}
    shown |= {"uniform noise": noise, "its own, times 10": 10 * own[:1000]}
    shown["its own, inverted"] = 1 - own[:1000]
    certificate, settings, result = run.proven[None], run.settings, {}
    tables = {
        label: certificate.decide((x - settings.input_mean) / settings.input_scale)
        for label, x in shown.items()
    }
    familiar = tables["its own test images"]
    for label, table in tables.items():
        result[label] = {"answered": table.answered.mean(), "confidence": table.confidence.mean()}
        if table is not familiar:
            result[label] |= {
                f"AUROC by {column}": pb.metrics.auroc(
                    *(sign * torch.tensor(t[column].to_numpy()) for t in (familiar, table))
                )
                for column, sign in (("novelty", 1), ("confidence", -1))
            }
    return result


def cells(preset: Preset) -> dict[Any, Cell]:
    epochs = preset.pick(smoke=2, cpu=None, paper=None)
    return {
        name: cell(default_run, name=name, prior_epochs=epochs, seed=preset.seed)
        for name in [*OTHERS][: preset.pick(smoke=1, cpu=None, paper=None)]
    }


def report(preset: Preset, results: Mapping[Any, Result]) -> Iterator[Table]:
    rows = [
        {"trained on": name, "shown": label} | figures
        for name, result in results.items()
        for label, figures in result.items()
    ]
    note = (
        "`answered`, `confidence` and `novelty` are columns of `certificate.decide`. The AUROC "
        "tells the images shown from the model's own test images. None of this is certified."
    )
    yield Table("unfamiliar", "Unfamiliar images", rows, [note])
