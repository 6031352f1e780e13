"""The time of a training step, over that of the same deterministic network with fused Adam."""

import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar
from unittest import mock

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from pyro.nn.module import PyroSample, to_pyro_module_
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import pyro_pacbnn as pb
from studies.benchmarks.problems import DEVICE, PROBLEMS, Problem, Row, images, interleaved, seconds

Step = Callable[[Tensor, Tensor], object]
T = TypeVar("T")

PRIOR_SCALE = 0.1
# Enough that every CUDA graph is captured in the epoch that warms up.
GPU_STEPS = 100
# Large enough that a GPU is busy with its matrix products.
WIDE = Problem(lambda: pb.nets.mlp(784, 10, hidden=(4096,) * 3), 4096, 40)


def layer_scale(site: pb.priors.Site) -> dist.Distribution:
    return dist.Normal(0.0, pyro.sample("scale", dist.LogNormal(-2.0, 0.5)))


MODELS: dict[str, dict[str, Any]] = {
    "all defaults": {},
    "auto-normal": {"guide": "auto-normal"},
    "a random scale for each layer": {"prior": layer_scale},
    "scale mixture": {"prior": pb.priors.ScaleMixture(0.5, 1.0, 0.0025)},
}


def torch_step(net: nn.Module, penalty: Callable[[], Tensor] | None = None) -> Step:
    optimiser = torch.optim.Adam(net.parameters(), fused=True)

    def step(x: Tensor, y: Tensor) -> None:
        optimiser.zero_grad()
        loss = cross_entropy(net(x), y)
        (loss if penalty is None else loss + penalty()).backward()
        optimiser.step()

    return step


def as_pyro_model(net: nn.Module, n: int) -> Step:
    to_pyro_module_(net)
    for layer in net.modules():
        for name, weight in list(layer.named_parameters(recurse=False)):
            prior = dist.Normal(torch.zeros_like(weight), PRIOR_SCALE)
            setattr(layer, name, PyroSample(prior.to_event()))

    def model(x: Tensor, y: Tensor) -> None:
        logits = net(x)
        with pyro.plate("data", n, subsample=y):
            pyro.sample("obs", dist.Categorical(logits=logits), obs=y)

    return model


def stock_pyro_step(net: nn.Module, n: int) -> Step:
    model = as_pyro_model(net, n)
    pyro.clear_param_store()
    return SVI(model, AutoNormal(model, init_scale=0.01), pyro.optim.Adam({}), Trace_ELBO()).step


def as_bayesian_torch(net: nn.Module) -> nn.Module:
    from bayesian_torch.models.dnn_to_bnn import dnn_to_bnn

    settings = {
        "prior_mu": 0.0,
        "prior_sigma": PRIOR_SCALE,
        "posterior_mu_init": 0.0,
        "posterior_rho_init": -4.6,
        "type": "Reparameterization",
        "moped_enable": False,
    }
    dnn_to_bnn(net, settings)
    return net.to(DEVICE)


def bayesian_torch_step(net: nn.Module, n: int) -> Step:
    from bayesian_torch.models.dnn_to_bnn import get_kl_loss

    return torch_step(as_bayesian_torch(net), lambda: get_kl_loss(net) / n)


def time_step(
    build: Callable[[nn.Module], Step], problem: Problem, data: tuple[Tensor, Tensor]
) -> float:
    """A new network each round, as for `fit`: late in training, denormals would slow it."""
    (x, y), step = data, build(problem.build().to(DEVICE))

    def epoch(steps: int) -> None:
        for rows in torch.randperm(len(x), device=DEVICE).split(problem.batch_size)[:steps]:
            step(x.index_select(0, rows), y.index_select(0, rows))

    epoch(5)
    return seconds(partial(epoch, problem.steps)) / problem.steps


def time_fit(
    problem: Problem, data: tuple[Tensor, Tensor], model: dict[str, Any], **options: Any
) -> float:
    """A whole epoch of `fit`, its bookkeeping included. The first one warms up."""
    bnn = pb.BNN(problem.build(), **model)
    options |= {"epochs": 2, "batch_size": problem.batch_size, "progress": False}
    with warnings.catch_warnings(action="ignore", category=pb.TrainingWarning):  # Random labels.
        history = pb.fit(bnn, data, **options)
    return history.seconds.iloc[-1] / problem.steps


def with_graphs(are_on: bool, work: Callable[[], T]) -> T:
    with mock.patch.dict(os.environ, PACBNN_CUDA_GRAPHS="1" if are_on else "0"):
        return work()


def step_times(rounds: int) -> Iterator[Row]:
    for name, problem in PROBLEMS.items():
        if DEVICE.type == "cuda":
            problem = replace(problem, steps=GPU_STEPS)
        n = problem.batch_size * problem.steps
        data = images(n)
        steps: dict[str, Callable[[nn.Module], Step]] = {
            "deterministic": torch_step,
            "stock Pyro, AutoNormal": partial(stock_pyro_step, n=n),
            "bayesian-torch": partial(bayesian_torch_step, n=n),
        }
        timers = {label: partial(time_step, step, problem, data) for label, step in steps.items()}
        ours = partial(time_fit, problem, data)
        timers |= {f"fit, {label}": partial(ours, model) for label, model in MODELS.items()}
        for label in ("all defaults", "scale mixture"):
            for estimator in ("weights", "flipout"):
                timers[f"fit, {label}, {estimator}"] = partial(
                    ours, MODELS[label], estimator=estimator
                )
        timers["fit, all defaults, weights, certificate"] = partial(
            ours, {}, estimator="weights", objective="certificate"
        )
        if DEVICE.type == "cuda":
            for label, are_on in {"CUDA graph": True, "eager": False}.items():
                timers[f"fit, {label}"] = partial(with_graphs, are_on, partial(ours, {}))
        times = interleaved(timers, rounds)
        for label, time in times.items():
            ratio = time / times["deterministic"]
            yield {"network": name, "step": label, "ms": 1000 * time, "ratio": ratio}


def precision_times(rounds: int) -> Iterator[Row]:
    """A step in each precision, for a small network and for one that fills a GPU."""
    problems = {"784-300-10": PROBLEMS["784-300-10"], "784-4096-4096-4096-10": WIDE}
    for name, problem in problems.items():
        data = images(problem.batch_size * problem.steps)
        timers = {
            f"{precision}, ms": partial(time_fit, problem, data, {}, precision=precision)
            for precision in ("float32", "bfloat16")
        }
        times = interleaved(timers, rounds)
        yield {"network": name} | {label: 1000 * time for label, time in times.items()}


def final_elbos(rounds: int) -> Iterator[Row]:
    """Five epochs on MNIST with and without graphs, from the same seeds. Each round is a seed."""
    data = pb.load_dataset("mnist").train
    assert data is not None

    def run(seed: int, precision: str = "float32") -> tuple[float, float]:
        bnn = pb.BNN(pb.nets.paper_mnist(seed=seed))
        history = pb.fit(bnn, data, epochs=5, precision=precision, seed=seed, progress=False)
        return history.loss.iloc[-1], history.seconds.sum()

    for seed in range(rounds):
        results = {
            "CUDA graph": with_graphs(True, partial(run, seed)),
            "eager": with_graphs(False, partial(run, seed)),
            "CUDA graph, bfloat16": with_graphs(True, partial(run, seed, "bfloat16")),
        }
        for label, (loss, time) in results.items():
            yield {"seed": str(seed), "step": label, "last -ELBO/n": f"{loss:.5f}", "seconds": time}
