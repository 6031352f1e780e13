"""Train a committee: each member without one fold of the rows, on which it then earns its share."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from pyro_pacbnn._guard import for_training
from pyro_pacbnn._random import derive_seed, generator
from pyro_pacbnn._warn import diverting, warn
from pyro_pacbnn.data.examples import as_examples
from pyro_pacbnn.data.seen import Seen
from pyro_pacbnn.data.split import TrainingPart
from pyro_pacbnn.errors import TrainingWarning
from pyro_pacbnn.model.bnn import BNN, DEFAULT_PRIOR
from pyro_pacbnn.model.initialisation import fresh_copy
from pyro_pacbnn.model.likelihoods import Categorical, Gaussian, Likelihood, StudentT
from pyro_pacbnn.model.priors import Gaussian as GaussianPrior
from pyro_pacbnn.model.provenance import marks, record
from pyro_pacbnn.model.provenance.fitted_prior import FittedPrior, row_fields
from pyro_pacbnn.model.tensors import all_tensors
from pyro_pacbnn.nets.committee import Bag, committee_in
from pyro_pacbnn.sampling.draws import weight_draws
from pyro_pacbnn.training.committee_noise import fit_noise
from pyro_pacbnn.training.fitting import fit
from pyro_pacbnn.training.prior_fitting import means_and_scales


@dataclass(frozen=True)
class Regimen:
    """How the members of one kind are trained.

    Attributes:
        kl_weight: As in `fit`.
        prior_scale: That of a layer's weights, times the root of the number of its inputs. The
            first layer counts the table's inputs, and not the ramps that are made of them.
        rate: The peak step of a mean, in units of the prior's scale.
        length: Its epochs, as a share of the run's.
        degrees: For a quantity, those of a Student's t as the noise. None is a Gaussian.
    """

    kl_weight: float
    prior_scale: float
    rate: float
    length: float = 1.0
    degrees: float | None = None


# The `table-settings` study chose these.
REGIMENS = {
    "additive": Regimen(kl_weight=0.5, prior_scale=3.0, rate=0.15, length=0.4),
    "sparse": Regimen(kl_weight=0.4, prior_scale=3.0, rate=0.14, degrees=4.0),
    "fine": Regimen(kl_weight=0.02, prior_scale=3.0, rate=0.14),
    "smooth": Regimen(kl_weight=0.05, prior_scale=3.0, rate=0.1),
}
# With fewer members in a bag than this, each still leaves out only this share of the rows.
_FOLDS_OF_A_SMALL_BAG = 10
_LENGTH_ALONE = 1.5  # A kind with one wide member is for tables that take long to learn.
_DRAWS = 8
_BATCH = 512
# Each kind starts with this many rows' worth of support, so a few rows cannot rule one out.
_PSEUDO_ROWS = 0.5
_LEAST_PROBABILITY = 1e-4
_NOISE_PACE = 3.0
_SOFTPLUS_OF_ONE = math.log(math.e - 1)
_SKIPPED = -1


@for_training()
def fit_committee(
    net: nn.Module,
    train: TrainingPart,
    *,
    likelihood: Likelihood,
    target_units: tuple[float, float],
    epochs: int,
    seed: int,
    checkpoint: Path | None = None,
    **options: Any,
) -> FittedPrior:
    """The posterior of a network that begins with a `Committee`, as `fit_prior` would give it.

    Args:
        net: The network. It is not changed.
        train: The rows to learn from.
        likelihood: The whole model's. A quantity's noise is set from the rows that were left out.
        target_units: The mean and the scale of a transformed quantity, which the members predict
            standardised.
        epochs: The length of each kind's training.
        seed: Seeds the start, the folds and the training.
        checkpoint: Each kind writes a file beside it, with its name.
        options: For `fit`.
    """
    net = fresh_copy(net, derive_seed(seed, "prior"))
    committee = committee_in(net)
    assert committee is not None
    bags = {name: bag for name, bag in committee.bags.items() if isinstance(bag, Bag)}
    sizes = [bag.networks for bag in bags.values()]
    is_quantity = likelihood.task == "regression"
    x, y = train.examples.tensors()
    if isinstance(likelihood, Gaussian):
        y = (likelihood.transform.applied(y.flatten()) - target_units[0]) / target_units[1]
    are_alike = min(sizes) == max(sizes) > 2
    folds = draw_folds(train, sizes[0] if are_alike else max(*sizes, _FOLDS_OF_A_SMALL_BAG), seed)
    # The kinds are compared on the rows that each has left out.
    is_judged = (folds < min(sizes)) & (is_quantity | (y != _SKIPPED))

    weights = train.examples.row_weights
    scales = {"committee.choice": torch.ones(1)}
    trained = []
    for name, bag in bags.items():
        length = REGIMENS[name].length * (_LENGTH_ALONE if bag.networks == 1 < max(sizes) else 1)
        own = options | {
            "epochs": math.ceil(epochs * length),
            "seed": derive_seed(seed, "bag", name),
            "checkpoint": checkpoint and checkpoint.with_stem(f"{checkpoint.stem}-{name}"),
        }
        found = train_bag(bag, REGIMENS[name], (x, y), folds, is_judged, own, weights)
        scales |= {f"committee.bags.{name}.{leaf}": scale for leaf, scale in found.scales.items()}
        found.history["component"] = name
        if is_quantity:
            found.history["rmse"] *= target_units[1]
        trained.append(found)

    unseen = torch.stack([found.unseen for found in trained])
    of_all = torch.ones(len(y)) if weights is None else weights / weights.mean()
    of_the_judged = of_all[is_judged]
    shares = stacking_shares(unseen.mean(1), y[is_judged], of_the_judged)
    counts = torch.tensor(sizes)
    committee.shares.copy_((shares / counts).repeat_interleave(counts))
    if isinstance(likelihood, Gaussian) and is_judged.any():
        average = shares @ unseen.double().mean(1)
        noise = _noise(unseen, shares, average, y[is_judged], of_the_judged)
        if committee.noise is None:
            likelihood = Gaussian("learned", initial=target_units[1] * noise)
        else:
            fit_noise(committee, (x, y), is_judged, average.float(), noise, of_all)
    # That a kind does not suit the table is no fault, so only the leading one may complain.
    for message in trained[int(shares.argmax())].warnings:
        warn(message, TrainingWarning)
    marks.note_training(net, dict(net.named_parameters()), (Seen.of(train.examples),))
    return FittedPrior(
        state={name: tensor.detach().clone() for name, tensor in all_tensors(net).items()},
        scales=scales,
        **row_fields(train.record),
        given=tuple(name for name in record.other_buffers(net) if name != "committee.shares"),
        likelihood=likelihood,
        history=pd.concat([found.history for found in trained], ignore_index=True),
        device=trained[0].device,
    ).sealed(marks.marks_on(net))


def stacking_shares(predictions: Tensor, y: Tensor, row_weights: Tensor | float = 1.0) -> Tensor:
    """The weights of the average that predicts `y` best, under a weak pull toward equal ones.

    `predictions` are [models, rows] numbers, or [models, rows, classes] probabilities.
    """
    predictions = predictions.double()
    logits = torch.zeros(len(predictions), dtype=torch.float64, requires_grad=True)
    has_classes = predictions.ndim == 3
    if has_classes:
        predictions = predictions[:, torch.arange(len(y)), y] + _LEAST_PROBABILITY
    optimiser = torch.optim.LBFGS([logits], max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        average = logits.softmax(0) @ predictions
        # For numbers, the NLL under the Gaussian noise that fits best.
        losses = row_weights * (-average.log() if has_classes else (average - y).square())
        nll = losses.mean() if has_classes else losses.mean().clamp_min(1e-300).log() / 2
        value = nll - _PSEUDO_ROWS * logits.log_softmax(0).sum() / len(y)
        value.backward()
        return value

    if len(y):
        optimiser.step(loss)
    return logits.detach().softmax(0)


def draw_folds(train: TrainingPart, count: int, seed: int) -> Tensor:
    """The fold of each row. A subject's rows stay together."""
    codes = torch.arange(len(train.examples))
    if train.subjects:
        codes = train.subjects.codes.unique(return_inverse=True)[1]
    order = torch.randperm(int(codes.max()) + 1, generator=generator(seed, "folds"))
    return order[codes] % count


def _noise(
    unseen: Tensor, shares: Tensor, average: Tensor, y: Tensor, row_weights: Tensor
) -> float:
    """What the networks' disagreement leaves of the error. `unseen` is [kinds, draws, rows]."""
    error = (row_weights * (average - y).square()).mean()
    disagreement = shares @ (unseen - average).square().mean((1, 2))
    return max(float((error - disagreement).maximum(error / 4).sqrt()), 1e-6)


@dataclass(frozen=True)
class TrainedBag:
    """`unseen` has, for each draw and judged row, the prediction of the member that left it out."""

    scales: dict[str, Tensor]
    unseen: Tensor
    history: pd.DataFrame
    warnings: list[str]
    device: torch.device


class _OnOwnRows(nn.Module):
    """A bag in training. The last input is the row's fold, which is member number `fold`'s to skip.

    A label is skipped by its value. For a quantity, the outputs and the target become constants.
    """

    def __init__(self, bag: Bag, is_quantity: bool) -> None:
        super().__init__()
        self.bag = bag
        self.noise = nn.Parameter(torch.zeros(bag.networks)) if is_quantity else None

    def forward(self, x: Tensor) -> Tensor:
        outputs = self.bag(x[:, :-1]).transpose(0, 1)
        if self.noise is None:
            return outputs
        learns = x[:, -1:] != torch.arange(self.bag.networks, device=x.device)
        noise = _SOFTPLUS_OF_ONE + _NOISE_PACE * self.noise * learns
        return torch.cat([outputs[..., 0] * learns, noise], 1)


def train_bag(
    bag: Bag,
    regimen: Regimen,
    data: tuple[Tensor, Tensor],
    folds: Tensor,
    is_judged: Tensor,
    options: dict[str, Any],
    row_weights: Tensor | None = None,
) -> TrainedBag:
    """It leaves the posterior's means in `bag`."""
    x, y = data
    is_quantity = y.is_floating_point()
    learns = folds[:, None] != torch.arange(bag.networks)
    likelihood: Likelihood = Categorical(unknown_label=_SKIPPED)
    if is_quantity:
        likelihood = StudentT(regimen.degrees, "input") if regimen.degrees else Gaussian("input")
    prior: dict[str, Any] = {
        "bag.layers.0": GaussianPrior(regimen.prior_scale / math.sqrt(bag.inputs))
    }
    if bag.kind.hidden:
        prior["bag.layers"] = GaussianPrior(regimen.prior_scale, fan_in=True)
    if bag.indexed:
        prior["bag.embeddings"] = DEFAULT_PRIOR
    prior["*"] = None
    bnn = BNN(_OnOwnRows(bag, is_quantity), prior, likelihood, seed=options["seed"])
    if not options.keys() & {"optimizer", "lr"}:
        # A step moves a wide layer's outputs further.
        narrowness = math.sqrt(32 / max((32, *bag.kind.hidden)))
        options = options | {"optimizer": "whitened-adam", "lr": regimen.rate * narrowness}
    x = torch.cat([x, folds[:, None].to(x)], 1)
    targets = y[:, None].where(learns, 0 if is_quantity else _SKIPPED)
    warnings: list[str] = []
    with diverting(TrainingWarning, warnings.append, "always"):
        examples = replace(as_examples((x, targets)), weights=row_weights)
        history = fit(bnn, examples, kl_weight=regimen.kl_weight, warmup=0, **options)

    means, scales = means_and_scales(bnn, options["seed"])
    state = all_tensors(bnn.net) | means
    with torch.no_grad():
        for name, parameter in bag.named_parameters():
            parameter.copy_(state[f"bag.{name}"])
    history[["loss", "nll", "kl"]] /= bag.networks
    mass = torch.ones(len(y)) if row_weights is None else row_weights.float()
    learned = max(float(mass @ learns.float().mean(1) / mass.sum()), 1 / len(y))
    # A skipped quantity was counted as met exactly, and a skipped label as wrong.
    if is_quantity:
        history["rmse"] /= math.sqrt(learned)
    else:
        history["error"] = (1 - (1 - history["error"]) / learned).clip(lower=0)
    return TrainedBag(
        scales={name.removeprefix("bag."): scale for name, scale in scales.items()},
        unseen=_unseen_predictions(bnn, x[is_judged], options["seed"]),
        history=history.assign(kl_weight=regimen.kl_weight),
        warnings=warnings,
        device=bnn.device,
    )


@torch.no_grad()
def _unseen_predictions(bnn: BNN, x: Tensor, seed: int) -> Tensor:
    members = x[:, -1].long()
    inputs = x.index_fill(1, torch.tensor(x.shape[1] - 1), _SKIPPED)  # No member's fold.
    draws = []
    for weights in weight_draws(bnn, _DRAWS, seed, "stacking"):
        outputs = torch.cat([bnn.run(weights, bnn.place(b)).cpu() for b in inputs.split(_BATCH)])
        own = outputs[torch.arange(len(x)), members]
        draws.append(own.softmax(-1) if own.ndim == 2 else own)
    return torch.stack(draws)
