"""How settled a study's posteriors are: over the epochs, and from one seed to the next."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from studies.runner import Plot, Preset, Result, Table, measured, new_figure

SPREADS = {
    "score": ["test loss", "test acc. %", "observed gap", "KL", "ECE"],
    "estimates": ["printed bound", "corrected estimate"],
    "certificate": ["certificate"],
}


def parts(
    preset: Preset,
    results: Mapping[Any, Result],
    keys: Sequence[str],
    labels: Sequence[tuple[Any, ...]],
) -> Iterator[Table | Plot]:
    """`labels` are those of the study's BNNs, and `keys` name their parts."""
    if not preset.is_converged:
        return
    rows = []
    for label in labels:
        if not {*label} & {"fashion-mnist", "cifar10"}:
            rows.append(dict(zip(keys, label, strict=True)))
            for kind, columns in SPREADS.items():
                has_none = "boston" in label and kind == "certificate"
                result = {} if has_none else results.get((*label, kind))
                rows[-1] |= measured(result and result["spread"], columns)
    yield Table("spread", "Standard deviations over the seeds", rows)

    panels = [*dict.fromkeys(label[0] for label in labels)]
    figure, axes = new_figure(1, len(panels))
    for label in labels:
        if result := results.get((*label, "score")):
            curve, ax = result["objective by epoch"], axes[panels.index(label[0])]
            ax.plot(range(1, len(curve) + 1), curve, label=f"{keys[-1]} {label[-1]}")
            ax.set(title=label[0], xlabel="epoch", ylabel="NLL + weighted KL / n", yscale="log")
            ax.legend(fontsize="small")
    yield Plot("convergence", "Convergence: the objective of the first seed", figure)
