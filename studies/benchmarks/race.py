"""The time to a fixed ELBO on MNIST, beside stock Pyro and bayesian-torch.

All train the small network under the prior N(0, 0.1^2), in batches of 128, on a one-cycle schedule.
Each doubles its epochs until one judge finds the goal met. The two peers first get the best of
three peak rates for free, and `fit` keeps its defaults.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import pyro
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, softplus
from torch.optim.lr_scheduler import OneCycleLR

import pyro_pacbnn as pb
from studies.benchmarks.problems import DEVICE, PROBLEMS, Row, seconds
from studies.benchmarks.training import PRIOR_SCALE, as_bayesian_torch, as_pyro_model

Pair = tuple[Tensor, Tensor]
# The mean and the scale of each weight, by its name.
Posterior = dict[str, Pair]

GOAL = 0.35
LENGTHS = (1, 2, 4, 8, 16)
RATES = (0.01, 0.03, 0.1)
PROBLEM = PROBLEMS["784-300-10"]


def batches(data: Pair, epochs: int) -> Iterator[Pair]:
    x, y = data
    for _ in range(epochs):
        for rows in torch.randperm(len(x), device=DEVICE).split(PROBLEM.batch_size):
            yield x.index_select(0, rows), y.index_select(0, rows)


def one_cycle(data: Pair, epochs: int, rate: float) -> dict[str, float]:
    steps = epochs * math.ceil(len(data[1]) / PROBLEM.batch_size)
    return {"max_lr": rate, "total_steps": steps, "pct_start": 0.15}


def by_fit(data: Pair, epochs: int, rate: float | None) -> Posterior:
    bnn = pb.BNN(PROBLEM.build(), pb.priors.Gaussian(PRIOR_SCALE))
    with warnings.catch_warnings(action="ignore", category=pb.TrainingWarning):
        pb.fit(bnn, data, epochs=epochs, batch_size=PROBLEM.batch_size, progress=False)
    return {name: (law.mean, law.stddev) for name, law in bnn.posterior().items()}


def by_stock_pyro(data: Pair, epochs: int, rate: float) -> Posterior:
    net = PROBLEM.build().to(DEVICE)
    start = {name: weight.detach().clone() for name, weight in net.named_parameters()}
    model = as_pyro_model(net, len(data[1]))
    pyro.clear_param_store()
    guide = AutoNormal(model, init_loc_fn=lambda site: start[site["name"]], init_scale=0.01)
    settings = {"optimizer": torch.optim.Adam, "optim_args": {}, **one_cycle(data, epochs, rate)}
    schedule = pyro.optim.OneCycleLR(settings)
    svi = SVI(model, guide, schedule, Trace_ELBO())
    for x, y in batches(data, epochs):
        svi.step(x, y)
        schedule.step()
    return {
        n: (pyro.param(f"AutoNormal.locs.{n}"), pyro.param(f"AutoNormal.scales.{n}")) for n in start
    }


def by_bayesian_torch(data: Pair, epochs: int, rate: float) -> Posterior:
    net = as_bayesian_torch(PROBLEM.build())
    optimiser = torch.optim.Adam(net.parameters(), fused=True)
    schedule = OneCycleLR(optimiser, **one_cycle(data, epochs, rate))  # type: ignore[arg-type]
    for x, y in batches(data, epochs):
        optimiser.zero_grad()
        # Its own `get_kl_loss` takes each tensor's mean, and the ELBO has the sum.
        (cross_entropy(net(x), y) + kl(posterior_of(net)) / len(data[1])).backward()
        optimiser.step()
        schedule.step()
    return posterior_of(net)


def posterior_of(net: nn.Module) -> Posterior:
    values = dict(net.named_parameters())
    return {
        name.replace("mu_", ""): (mean, softplus(values[name.replace("mu_", "rho_")]))
        for name, mean in values.items()
        if "mu_" in name
    }


def kl(posterior: Posterior) -> Tensor:
    terms = [
        ((mean**2 + scale**2) / (2 * PRIOR_SCALE**2) - (scale / PRIOR_SCALE).log() - 0.5).sum()
        for mean, scale in posterior.values()
    ]
    return torch.stack(terms).sum()


@torch.no_grad()
def negative_elbo(posterior: Posterior, data: Pair) -> float:
    """Per example, with the exact KL and a new draw of the weights for each 500 examples."""
    net = PROBLEM.build().to(DEVICE)
    losses = []
    for x, y in zip(*(part.split(500) for part in data), strict=True):
        draw = {name: torch.normal(*pair).to(DEVICE) for name, pair in posterior.items()}
        losses.append(cross_entropy(torch.func.functional_call(net, draw, (x,)), y))
    return float(torch.stack(losses).mean()) + float(kl(posterior)) / len(data[1])


def timed(train: Callable[[], Posterior], data: Pair) -> tuple[float, float]:
    """The -ELBO/n that `train` reaches, and its seconds."""
    torch.manual_seed(0)
    found: Posterior = {}
    time = seconds(lambda: found.update(train()))
    return negative_elbo(found, data), time


def time_to_an_elbo(rounds: int) -> Iterator[Row]:
    train = pb.load_dataset("mnist").train
    assert train is not None
    data = train[0].to(DEVICE), train[1].to(DEVICE)
    contenders: dict[str, tuple[Callable[..., Posterior], tuple[float | None, ...]]] = {
        "fit": (by_fit, (None,)),
        "bayesian-torch": (by_bayesian_torch, RATES),
        "stock Pyro": (by_stock_pyro, RATES),
    }
    for name, (contender, rates) in contenders.items():
        tried = {rate: timed(partial(contender, data, 2, rate), data)[0] for rate in rates}
        rate = min(tried, key=tried.__getitem__)
        for epochs in LENGTHS:
            loss, time = timed(partial(contender, data, epochs, rate), data)
            row: Row = {"library": name, "peak rate": rate or "default", "epochs": epochs}
            yield row | {"-ELBO/n": loss, "seconds": time}
            if loss <= GOAL:
                break
