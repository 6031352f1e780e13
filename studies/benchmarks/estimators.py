"""Each estimator's gradient noise, and how soon it reaches a given ELBO on MNIST."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import pyro_pacbnn as pb
from studies.benchmarks.problems import PROBLEMS, Row

ESTIMATORS = ("weights", "local", "flipout")
EPOCHS = 8


class Recorder(torch.optim.Optimizer):
    """Takes no step, and sums each gradient and its square."""

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__(tensors, {"lr": 1.0})
        self.tensors, self.count = tensors, 0
        self.sums = [torch.zeros(2, len(t), dtype=torch.float64, device=t.device) for t in tensors]

    def step(self, closure: Any = None) -> Any:
        self.count += 1
        for tensor, sums in zip(self.tensors, self.sums, strict=True):
            assert tensor.grad is not None
            sums += torch.stack([tensor.grad, tensor.grad.square()])

    def variances(self) -> list[float]:
        return [float((s[1] - s[0] ** 2 / self.count).sum()) / (self.count - 1) for s in self.sums]


def gradient_variances(bnn: pb.BNN, batch: tuple[Tensor, Tensor], estimator: str) -> list[float]:
    """Summed over the means, and over the log-scales, on one fixed batch."""
    recorders: list[Recorder] = []

    def record(tensors: list[Tensor]) -> Recorder:
        recorders.append(Recorder(tensors))
        return recorders[0]

    pb.fit(
        copy.deepcopy(bnn),
        batch,
        epochs=200,
        warmup=0,
        estimator=estimator,
        optimizer=record,
        progress=False,
    )
    return recorders[0].variances()


def estimator_race(rounds: int) -> Iterator[Row]:
    data = pb.load_dataset("mnist").train
    assert data is not None
    models = {name: pb.BNN(PROBLEMS["784-300-10"].build()) for name in ESTIMATORS}
    histories = {
        name: pb.fit(
            bnn, data, epochs=EPOCHS, warmup=0, estimator=name, schedule="constant", progress=False
        )
        for name, bnn in models.items()
    }
    goal = max(history.loss.min() for history in histories.values())
    for name, history in histories.items():
        means, scales = gradient_variances(models["weights"], (data[0][:128], data[1][:128]), name)
        yield {
            "estimator": name,
            "variance, means": means,
            "variance, log-scales": scales,
            "last -ELBO/n": history.loss.iloc[-1],
            "seconds to the worst one's best": history.seconds.cumsum()[history.loss <= goal].iloc[
                0
            ],
            "last epoch over first": history.seconds.iloc[-1] / history.seconds.iloc[0],
        }
