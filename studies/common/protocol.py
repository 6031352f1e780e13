"""What each preset trains and measures. Studies that ask for the same model share its cells."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from studies.common import exports
from studies.common.data import FOLDS, Data
from studies.common.measures import (
    BOUND_COLUMNS,
    CHOICES,
    Effort,
    certificate,
    estimates,
    for_arviz,
    score,
)
from studies.common.models import BASELINE_RATE, WARMUP_SHARE, WHITENED_RATE, Model, train
from studies.runner import Cell, Posteriors, Preset, Result, cell, measured, repeated

# What the paper leaves open, as the `settings` study chooses it on validation data.
CHOSEN = {
    "dense": {"gain": 3.0, "initial_scale": 0.1, "kl_weight": 1.0},
    "convolutional": {"gain": 3.0, "initial_scale": 0.1, "kl_weight": 1.0},
    "regression": {"gain": 1.0, "initial_scale": 0.1, "kl_weight": 0.01},
}
WEIGHTS = {"mnist": 80_000, "fashion-mnist": 800_000, "boston": 1500}
SIGMA = 0.1
_ONE_SEED = ("fashion-mnist", "cifar10")
# The converged arm's epochs under the `cpu` preset, for Tables 1 and 2 and for the others.
MLP_EPOCHS = {"mnist": 30, "fashion-mnist": 12, "boston": 300}
TABLE5_EPOCHS = {"mnist": 20, "mnist-binary": 15, "fashion-mnist": 12, "cifar10": 10}


def budget_mlp(preset: Preset, name: str, depth: int, sigma: float = SIGMA) -> Model:
    """A BNN of Tables 1 and 2."""
    model = replace(
        _model(preset, name, "regression" if name == "boston" else "dense"),
        depth=depth,
        weights=WEIGHTS[name] // preset.pick(smoke=10, cpu=1, paper=1),
        epochs=preset.pick(smoke=1, cpu=10 if name == "fashion-mnist" else 50, paper=50),
        batch_size=32 if name == "boston" else 128,
    )
    return _in_arm(preset, _under_prior(preset, model, sigma), MLP_EPOCHS[name])


def table5_model(preset: Preset, name: str, method: str, rate: float) -> Model:
    """A model of Tables 3 to 8. MC dropout is the softmax model, with dropout left on."""
    model = _model(preset, name, "dense" if name.startswith("mnist") else "convolutional")
    epochs = {"mnist": 20, "fashion-mnist": 10, "cifar10": 3}.get(name, 20)
    if name == "mnist-binary":
        model = replace(model, lr=0.1, epochs=preset.pick(smoke=1, cpu=20, paper=20))
    else:
        model = replace(model, epochs=preset.pick(smoke=1, cpu=epochs, paper=50))
    model = _in_arm(preset, model, TABLE5_EPOCHS[name])
    if method == "bnn":
        return _under_prior(preset, model, rate)
    if method == "tempered-bnn":
        return replace(model, tempered=True)
    if method == "wide-bnn":
        return replace(model, sigma=rate, initial_scale=0.9)
    decay = 0.0 if name == "mnist-binary" else 1e-5
    return replace(
        model, sigma=None, dropout=rate, weight_decay=decay, initial_scale=1.0, kl_weight=1.0
    )


def _under_prior(preset: Preset, model: Model, sigma: float) -> Model:
    """The user's prior takes the place of the paper's main one. Other scales stay, to compare."""
    return replace(model, sigma=sigma, prior=preset.prior if sigma == SIGMA else None)


def _in_arm(preset: Preset, model: Model, epochs: int) -> Model:
    if not preset.is_converged:
        return model
    return replace(
        model,
        converged=True,
        epochs=preset.pick(smoke=1, cpu=epochs, paper=max(200, 4 * epochs)),
        batch_size={"boston": 102, "cifar10": 100}.get(model.data.name, 250),
    )


def seeds(preset: Preset, model: Model) -> range:
    """Three for the converged posteriors of MNIST and Boston, and one for the rest."""
    is_repeated = model.converged and model.sigma and model.data.name not in _ONE_SEED
    count = preset.pick(smoke=2, cpu=3, paper=3) if is_repeated else 1
    return range(count * preset.seed, count * (preset.seed + 1))


def over_runs(
    preset: Preset, function: Callable[..., Result], model: Model, stage: int, **settings: Any
) -> Cell:
    """The mean of a measurement over the model's seeds, and for Boston over its folds."""

    def run(seed: int, fold: int | None) -> Cell:
        one = replace(model, data=replace(model.data, seed=seed, fold=fold))
        return cell(function, stage=stage, model=one, trained=cell(train, model=one), **settings)

    count = preset.pick(smoke=1, cpu=FOLDS, paper=FOLDS)
    folds = range(count) if model.data.name == "boston" else [None]
    return repeated([repeated([run(s, fold) for fold in folds]) for s in seeds(preset, model)])


def _model(preset: Preset, name: str, family: str) -> Model:
    chosen = CHOSEN[family]
    data = Data(
        name=name,
        gain=chosen["gain"],
        centre=0.5 if name == "cifar10" else 0.0,
        stand_in=preset.name == "smoke",
        seed=preset.seed,
    )
    return Model(
        data=data, epochs=0, initial_scale=chosen["initial_scale"], kl_weight=chosen["kl_weight"]
    )


def score_effort(preset: Preset, name: str) -> Effort:
    cpu = {
        "fashion-mnist": Effort(10, 5000),
        "cifar10": Effort(5, 2000),
        "boston": Effort(20, None),
    }
    return preset.pick(
        smoke=Effort(2, None), cpu=cpu.get(name, Effort(20, 10_000)), paper=Effort(20, None)
    )


def estimate_effort(preset: Preset, name: str) -> Effort:
    cpu = {"cifar10": Effort(5, 500), "boston": Effort(30, None)}
    return preset.pick(
        smoke=Effort(2, None), cpu=cpu.get(name, Effort(20, 1000)), paper=Effort(200, None)
    )


def measurements(
    preset: Preset, label: tuple[Any, ...], model: Model, *, stage: int, mc_dropout: bool = False
) -> dict[Any, Cell]:
    """The cells behind one row of a table, each labelled (*label, its kind)."""
    name, measure = model.data.name, partial(over_runs, preset, model=model, stage=stage)
    cells = {"score": measure(score, effort=score_effort(preset, name), mc_dropout=mc_dropout)}
    if model.sigma is not None:
        cells["estimates"] = measure(estimates, effort=estimate_effort(preset, name))
        # Boston's scaling is fitted to the training rows, which a data-free prior does not allow.
        if name != "boston":
            cells["certificate"] = measure(certificate)
    if model.sigma == SIGMA:
        fold = 0 if name == "boston" else None
        first = replace(model, data=replace(model.data, seed=seeds(preset, model)[0], fold=fold))
        cells["arviz"] = cell(for_arviz, stage=stage, model=first, trained=cell(train, model=first))
    return {(*label, kind): planned for kind, planned in cells.items()}


def posteriors(results: Mapping[Any, Result]) -> Iterator[Posteriors]:
    """The ArviZ files of the first seed of each model that has the paper's main prior."""
    files = {label[:-1]: result for label, result in results.items() if label[-1] == "arviz"}
    return exports.posteriors({" ".join(map(str, label)): file for label, file in files.items()})


def bound_columns(
    results: Mapping[Any, Result], label: tuple[Any, ...], source: Mapping[str, str]
) -> dict[str, Any]:
    """The paper's bound, and beside it the corrected estimate and the certificate."""
    kinds = ["score", "score", *["estimates"] * 3, "score", "certificate"]
    row: dict[str, Any] = {}
    for column, kind in zip(BOUND_COLUMNS, kinds, strict=True):
        result: Result | None = {} if (label[0], kind) == ("boston", "certificate") else None
        row |= measured(results.get((*label, kind), result), [column], source)
    return row


def training_note(preset: Preset, model: Model) -> str:
    """How a BNN was trained and scored, with what the paper leaves open."""
    data, effort = model.data, score_effort(preset, model.data.name)
    pixels = f"(x - {data.centre})" if data.centre else "x"
    inputs = f"pixels x in [0, 1] become {data.gain:g}{pixels}"
    method = f"SGD (rate {model.lr}, momentum 0.9"
    if model.converged:
        method = (
            f"whitened Adam (one cycle up to {WHITENED_RATE}, local reparameterisation, the KL "
            f"ramped up over the first {WARMUP_SHARE:.0%}"
        )
    count = len(seeds(preset, model))
    return (
        f"{data.name}: {model.epochs} epochs of {method}, batches of "
        f"{model.batch_size}); {'standardised columns' if data.name == 'boston' else inputs}; the "
        f"posterior starts at {model.initial_scale:g} of the prior's scale; KL weight "
        f"{model.kl_weight:g}. Predictions average {effort.draws} draws, on {effort} training "
        "examples and the whole test set."
        + (f" A BNN's figures are means over {count} seeds." if count > 1 else "")
    )


def baseline_notes(preset: Preset) -> list[str]:
    note = (
        f"The baselines train for as many epochs as the BNNs, with one cycle of Adam up to "
        f"{BASELINE_RATE}, and have one seed."
    )
    return [note] * preset.is_converged


def bound_notes(preset: Preset, names: list[str]) -> list[str]:
    efforts = {name: estimate_effort(preset, name) for name in names}
    return [
        "The observed gap is the Gibbs predictor's test loss minus its training loss. The printed "
        "bound and the corrected estimate are estimates of a bound on that gap, at delta = 0.05, "
        "and prove nothing. Where the printed bound diverges, its true value is infinite and the "
        "number describes typical prior draws only.",
        "Both are evaluated on held-out data: "
        + "; ".join(f"{n}, {e.draws} draws on {e} test examples" for n, e in efforts.items())
        + ".",
        "The certificate is a proven bound on the Gibbs predictor's error rate, at 95%, paying "
        f"for a choice among {CHOICES} priors. These models are not trained to make it small. "
        "Under `--prior`, one whose KL has no proven bound gets the "
        "certificate of one drawn network.",
    ]
