"""The search behind the `data-free-cnn` recipe: small convolutional networks on MNIST's pixels,
each trained briefly for its certificate under a prior that has seen no data.
"""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import nn

import pyro_pacbnn as pb
from studies.runner import Cell, Plot, Preset, Result, Table, cell


@dataclass(frozen=True)
class Candidate:
    """`scale` is the filters' prior scale, as a share of one over the root of their fan-in.

    Under the prior "learned" the scales only start there, and under "learned, default start" they
    start where the library puts them.
    """

    channels: tuple[int, ...] = (16, 64)
    kernel: int = 5
    pooling: str = "mean"
    scale: float = 0.1
    epochs: int = 3
    prior: str = "fixed"


CANDIDATES = [
    Candidate(prior="learned"),
    Candidate(prior="learned, default start"),
    Candidate(),
    Candidate(scale=0.3),
    Candidate(channels=(48,), kernel=7),
    Candidate(pooling="max"),
    Candidate(channels=(12, 128)),
    Candidate(scale=0.05),
]


def network(c: Candidate) -> nn.Sequential:
    layers: list[nn.Module] = []
    pool = nn.AvgPool2d if c.pooling == "mean" else nn.MaxPool2d
    for before, after in zip((1, *c.channels), c.channels, strict=False):
        layers += [nn.Conv2d(before, after, c.kernel, bias=False), nn.ReLU()]
        layers += [pool(2) if len(c.channels) > 1 else pool(4, 3)]
        layers += [nn.GroupNorm(1, after, affine=False)]
    body = nn.Sequential(*layers, nn.Flatten())
    return nn.Sequential(body, nn.Linear(body(torch.zeros(1, 1, 28, 28)).shape[1], 10))


def _gaussian(c: Candidate, scale: float, fan_in: bool) -> pb.priors.Gaussian:
    if c.prior == "fixed":
        return pb.priors.Gaussian(scale, "init", fan_in=fan_in)
    start = scale if c.prior == "learned" else None
    return pb.priors.Gaussian("learned", "init", fan_in=fan_in, start=start)


def trained(*, candidate: Candidate, rows: int, seed: int) -> Result:
    data = torch.rand(rows, 1, 28, 28), torch.arange(rows) % 10
    data = data if rows < 1000 else pb.load_dataset("mnist").train or data
    torch.manual_seed(seed)
    filters = _gaussian(candidate, candidate.scale, fan_in=True)
    head = _gaussian(candidate, 0.04, fan_in=False)
    bnn = pb.BNN(network(candidate), {"0.*": filters, "*": head}, seed=seed)
    history = pb.fit(
        bnn,
        data,
        objective="certificate",
        epochs=candidate.epochs,
        batch_size=250,
        optimizer="whitened-adam",
        lr=0.1,
        warmup=candidate.epochs / 10,
        seed=seed,
        progress=False,
    )
    kl = pb.kl(bnn)
    return {
        "error": history.error.iloc[-1],
        "KL": kl.value,
        "KL of the filters": sum(part for name, part in kl.by_site.items() if name[0] == "0"),
        "estimate of the bound": history.bound_estimate.iloc[-1],
    }


def cells(preset: Preset) -> dict[Any, Cell]:
    rows = preset.pick(smoke=20, cpu=60_000, paper=60_000)
    return {
        c: cell(trained, candidate=c, rows=rows, seed=preset.seed)
        for c in CANDIDATES[: 1 if rows < 1000 else None]
    }


def report(preset: Preset, results: Mapping[Any, Result]) -> Iterator[Table | Plot]:
    note = (
        "The figures are those of training's last epoch, and no certificates. The recipe takes "
        "the first row, and trains it for longer."
    )
    yield Table("grid", "Candidates", [asdict(c) | r for c, r in results.items()], [note])
