"""Prediction, certification and the gradient bound, in plain forward passes."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

import pyro_pacbnn as pb
from studies.benchmarks.problems import DEVICE, PROBLEMS, Row, images, interleaved, seconds

EXAMPLES = 10_000
FORWARD_BATCHES = (256, 1024)
REPEATS = 5


@torch.no_grad()
def forward_pass(net: nn.Module, x: Tensor, batch_size: int) -> None:
    for batch in x.split(batch_size):
        net(batch)


def inference_costs(rounds: int) -> Iterator[Row]:
    """A call's cost is a fixed part, for checks and set-up, and a part for each draw or pass."""
    data = images(EXAMPLES)
    for name, problem in PROBLEMS.items():
        net = problem.build().to(DEVICE).eval()
        tasks = _tasks(pb.BNN(net), data)
        timers = {
            f"forward {size}": partial(seconds, partial(forward_pass, net, data[0], size))
            for size in FORWARD_BATCHES
        }
        for label, task in tasks.items():
            for count in (2, 2 + REPEATS):
                timers[f"{label} {count}"] = partial(seconds, partial(task, count))
        times = interleaved(timers, rounds)
        forward = min(times[f"forward {size}"] for size in FORWARD_BATCHES)
        for label in tasks:
            each = (times[f"{label} {2 + REPEATS}"] - times[f"{label} 2"]) / REPEATS
            yield {
                "network": name,
                "call": label,
                "forward pass, ms": 1000 * forward,
                "each draw or pass": each / forward,
                "fixed": (times[f"{label} 2"] - 2 * each) / forward,
            }


def _tasks(bnn: pb.BNN, data: tuple[Tensor, Tensor]) -> dict[str, Callable[[int], object]]:
    return {
        "predict": lambda count: pb.predict(bnn, data[0], draws=count),
        "certify": lambda count: pb.certify(bnn, data, passes=count),
        "gradient_bound": lambda count: pb.gradient_bound(bnn, data, draws=count),
    }


def ensemble_costs(rounds: int) -> Iterator[Row]:
    """Twenty members and five claims, three with targets, against twenty forward passes."""
    data, claims = images(EXAMPLES + EXAMPLES // 10), pb.claims
    x = data[0][:EXAMPLES]
    asked = [
        *(claims.Recall(1, at_least=0.9), claims.Precision(1), claims.Coverage(0.9)),
        *(claims.AnsweredError(at_most=0.01), claims.GroupError(torch.arange(len(data[1])) % 2)),
    ]
    for name, problem in PROBLEMS.items():
        net = problem.build().to(DEVICE).eval()
        options = {"bayesian": True, "kl_weight": 1.0, "epochs": 1, "progress": False}
        with warnings.catch_warnings(action="ignore", category=pb.TrainingWarning):
            bnn = pb.BNN(net, pb.fit_prior(net, data, fraction=1 / 11, **options))  # type: ignore[arg-type]
        timers = {
            f"forward {size}": partial(seconds, partial(forward_pass, net, x, size))
            for size in FORWARD_BATCHES
        }
        timers["certify"] = partial(
            seconds, partial(pb.certify, bnn.to(DEVICE), data, claims=asked)
        )
        times = interleaved(timers, rounds)
        forward = min(times[f"forward {size}"] for size in FORWARD_BATCHES)
        ratio = times["certify"] / (20 * forward)
        yield {"network": name, "certify, s": times["certify"], "over 20 passes": ratio}


def full_certificate(rounds: int) -> Iterator[Row]:
    """Three passes over data of MNIST's size, against 150,000 passes that share their draws."""
    data, net = images(60_000), PROBLEMS["784-600-600-600-10"].build().to(DEVICE)
    bnn = pb.BNN(net)
    timers = {
        "certify": partial(seconds, lambda: pb.certify(bnn, data, passes=3)),
        "forward": partial(seconds, partial(forward_pass, net, data[0], 1024)),
    }
    times = interleaved(timers, min(rounds, 3))
    yield {
        "draws": 180_000,
        "certify, s": times["certify"],
        "150,000 forward passes, h (extrapolated)": times["forward"] * 150_000 / 3600,
    }
