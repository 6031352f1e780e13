"""A model of the studies, the cell that trains it, and the way back from that cell's result."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

import pyro_pacbnn as pb
from studies.common.data import Data, load
from studies.runner import OwnPrior, Result

WHITENED_RATE, BASELINE_RATE, WARMUP_SHARE = 0.05, 3e-3, 0.25


@dataclass(frozen=True, kw_only=True)
class Model:
    """Everything that decides a trained model. The optimiser's defaults are the paper's.

    Attributes:
        depth, weights: An MLP of that depth and size. None is the data set's net in Table 5.
        sigma: The scale of the Gaussian prior. None is the softmax baseline.
        prior: The user's own, in place of that Gaussian.
        initial_scale: The posterior's scale before training, as a share of `sigma`.
        converged: Train with Adam on a one-cycle schedule, in place of the paper's SGD.
        tempered: Take the library's default prior and training, with `kl_weight="auto"`.
    """

    data: Data
    epochs: int
    depth: int | None = None
    weights: int = 0
    sigma: float | None = 0.1
    prior: OwnPrior | None = None
    dropout: float = 0.0
    initial_scale: float = 1.0
    kl_weight: float = 1.0
    lr: float = 0.01
    weight_decay: float = 0.0
    batch_size: int = 128
    converged: bool = False
    tempered: bool = False

    @property
    def seed(self) -> int:
        return self.data.seed


def train(*, model: Model, scratch: Path) -> Result:
    bnn, data = build(model), load(model.data).train
    # On a small table, writing a checkpoint takes longer than the epoch.
    checkpoint = scratch / "checkpoint" if model.data.name != "boston" else None
    history = pb.fit(
        bnn,
        data,
        epochs=model.epochs,
        batch_size=model.batch_size,
        kl_weight="auto" if model.tempered else model.kl_weight,
        weight_decay=model.weight_decay,
        checkpoint=checkpoint,
        resume=checkpoint is not None,
        seed=model.seed,
        progress=False,
        **_optimisation(model, bnn),
    )
    kl_weight = history.get("kl_weight", model.kl_weight)
    history["objective"] = history["nll"] + kl_weight * history["kl"] / len(data[1])
    history = history.drop(columns="validation_nll", errors="ignore")  # It has gaps.
    return {"state": packed(bnn), "history": history.to_dict("list")}


def _optimisation(model: Model, bnn: pb.BNN) -> dict[str, Any]:
    if model.tempered:
        return {}
    if not model.converged:
        sgd = {"optimizer": "sgd", "lr": model.lr, "schedule": "constant", "warmup": 0}
        return {"estimator": "weights", **sgd}
    if model.sigma is None:
        return {"optimizer": "adam", "lr": BASELINE_RATE}
    # A whitened step is a share of the prior's scale, which is too long under a vague prior.
    scales = pb.diagnostics.layers(bnn, draws=2)["prior_scale"]
    widest = max([0.3, *scales[scales < math.inf].round(3)])
    return {
        "optimizer": "whitened-adam",
        "lr": WHITENED_RATE * 0.3 / widest,
        "warmup": WARMUP_SHARE * model.epochs,
    }


def restore(model: Model, trained: Result, *, mc_dropout: bool = False) -> pb.BNN:
    bnn = unpacked(build(model), trained["state"])
    if mc_dropout:
        bnn = pb.baselines.mc_dropout(bnn.network())
    return on_best_device(bnn)


def packed(bnn: pb.BNN) -> bytes:
    state = {name: value.cpu().contiguous().clone() for name, value in bnn.state_dict().items()}
    return safetensors.torch.save(state)


def unpacked(bnn: pb.BNN, state: bytes) -> pb.BNN:
    bnn.load_state_dict(safetensors.torch.load(state))
    return bnn


def on_best_device(bnn: pb.BNN) -> pb.BNN:
    return bnn.cuda() if torch.cuda.is_available() else bnn


def build(model: Model) -> pb.BNN:
    if model.sigma is None:
        return pb.baselines.maximum_likelihood(_network(model))
    if model.tempered:
        return pb.BNN(_network(model), seed=model.seed)
    # With a variance of 1/2 the NLL is the squared error, up to a constant.
    squared_error = pb.likelihoods.Gaussian(math.sqrt(0.5))
    return pb.BNN(
        _network(model),
        prior=model.prior.load() if model.prior else pb.priors.Gaussian(model.sigma),
        likelihood=squared_error if model.data.name == "boston" else pb.likelihoods.Categorical(),
        init_scale=model.initial_scale * model.sigma,
        seed=model.seed,
    )


def _network(model: Model) -> nn.Module:
    name, dropout, seed = model.data.name, model.dropout, model.seed
    if model.depth is not None:
        columns = 10 if model.data.stand_in else 13
        shape = (columns, 1) if name == "boston" else (784, 10)
        return pb.nets.mlp_with_budget(*shape, depth=model.depth, weights=model.weights, seed=seed)
    if name == "mnist-binary":
        return pb.nets.mlp(784, 2, hidden=(300,), dropout=dropout, seed=seed)
    if name == "mnist":
        return pb.nets.paper_mnist(dropout=dropout, seed=seed)
    builder = pb.nets.paper_cifar10 if name == "cifar10" else pb.nets.paper_fashion_mnist
    return nn.Sequential(_ChannelsLast(), *builder(dropout=dropout, seed=seed))


class _ChannelsLast(nn.Module):
    """Changes no value. In this layout a CPU convolves and pools about a quarter faster."""

    def forward(self, x: Tensor) -> Tensor:
        return (
            x.permute(0, 2, 3, 1).clone(memory_format=torch.contiguous_format).permute(0, 3, 1, 2)
        )
