"""Export a model to ArviZ, at a size that does not grow with the network's."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyro
import torch
import xarray
from pyro.infer import MCMC
from torch import Tensor

from pyro_pacbnn import __version__, _arviz
from pyro_pacbnn._checks import require_count
from pyro_pacbnn._files import write_bytes
from pyro_pacbnn._guard import in_full_precision
from pyro_pacbnn._random import generator, seeded
from pyro_pacbnn.data.examples import Data, as_examples
from pyro_pacbnn.errors import DataError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.dry_run import matched, prepare, require_untransformed
from pyro_pacbnn.model.forward.modes import evaluating
from pyro_pacbnn.model.likelihoods.classification import is_labelled
from pyro_pacbnn.report.sample_stats import sample_stats
from pyro_pacbnn.sampling.draws import Values, latent_draws
from pyro_pacbnn.uncertainty.arrays import as_array, as_floats, shaped
from pyro_pacbnn.uncertainty.classification import class_labels
from pyro_pacbnn.uncertainty.evaluation import Labelled
from pyro_pacbnn.uncertainty.predicting import (
    BATCH_SIZE,
    Prediction,
    Samples,
    draw_count,
    run_draws,
    samples_of,
)
from pyro_pacbnn.uncertainty.regression import RegressionPrediction

DRAWS = 200
_SAMPLE_DIMS = ("chain", "draw")
_RESERVED = {*_SAMPLE_DIMS, "layer", "layer_mean", "layer_std"}


@in_full_precision()
def to_arviz(
    bnn: BNN,
    data: Data | None = None,
    *,
    draws: int | None = None,
    samples: Samples | None = None,
    chains: int = 1,
    max_weights: int = 2000,
    max_examples: int = 2000,
    class_names: Sequence[str] | None = None,
    seed: int = 0,
) -> Any:
    """The model as ArviZ's container: `InferenceData` under 0.23, a `DataTree` under 1.x.

    `posterior` and `prior` hold the weights and the prior's own latents by name, and the mean and
    standard deviation of every weight tensor in each draw, as `layer_mean` and `layer_std`. With
    `data`, `prior_predictive`, `posterior_predictive`, `log_likelihood` and `observed_data` hold
    `y`, or the site that a model observes itself, and draw s is the same network as in `prior` or
    `posterior`. An untrained model can be exported, to check its prior. A guide's draws are
    independent, so they form one chain, and R-hat and the effective sample size say nothing about
    them. An `MCMC` keeps its chains, and adds `sample_stats`.

    Args:
        bnn: The model. One without random weights exports its fixed ones, and no prior.
        data: Labelled examples. Those with the likelihood's unknown label are left out.
        draws: How many networks to draw. The default is 200, or all of `samples`.
        samples: An `MCMC` that has run on `bnn.model`, or its samples, in place of the guide.
        chains: How many chains `samples` holds, one after the other. An `MCMC` knows its own.
        max_weights: The most values to keep of a draw, shared evenly among the tensors. One that
            does not fit is cut to a seeded subset, whose flat positions are `NAME_index`.
        max_examples: The most examples to keep: a subset, whose rows are `example`. It is the
            same for every model and seed, so that `az.compare` compares like with like.
        class_names: Stored as `class_name` in `constant_data`.
        seed: Fixes the draws and the subset of the weights.
    """
    mcmc = samples if isinstance(samples, MCMC) else None
    if mcmc is not None:
        if draws is not None or chains not in (1, mcmc.num_chains):
            raise ValueError("an MCMC is exported whole, so leave out draws and chains")
        chains = mcmc.num_chains
    samples = samples_of(samples)
    count = draw_count(bnn, draws, samples, DRAWS)
    require_count("max_weights", max_weights, least=0)
    require_count("max_examples", max_examples)
    require_count("chains", chains)
    if chains > 1 and (not samples or count % chains or count != max(map(len, samples.values()))):
        raise ValueError("chains must divide the number of samples, and needs all of them")

    if data is not None:
        rows, x, y = _chosen_examples(bnn, data, max_examples)
    recorder = _Recorder(bnn, max_weights, seed)
    groups = {}
    name = _variable_name(bnn.observer.site) if bnn.observer and bnn.observer.argument else "y"

    def networks(source: str) -> Iterator[Values]:
        given = samples if source == "posterior" else None
        return recorder.record(
            latent_draws(bnn, count, seed, "export", source=source, samples=given)
        )

    for source in ("posterior", "prior") if bnn.latents else ("posterior",):
        count_of_chains = chains if source == "posterior" else 1
        if data is None:
            _exhaust(networks(source))
        elif source == "posterior":
            prediction = run_draws(bnn, x.split(BATCH_SIZE), partial(networks, source), seed=seed)
            groups = _data_groups(bnn, prediction, name, rows, y, chains, class_names, seed)
        else:
            drawn = _prior_targets(bnn, x, networks(source), seed)
            groups["prior_predictive"] = _one_chain(drawn, groups["posterior_predictive"][name])
        groups[source] = recorder.dataset(count_of_chains)
    if mcmc is not None:
        groups["sample_stats"] = sample_stats(mcmc, seed)
    groups["posterior"].attrs["draws_from"] = "guide" if samples is None else "samples"
    for group in groups.values():
        group.attrs.update(inference_library="pyro_pacbnn", inference_library_version=__version__)
    return _arviz.container(groups)


def write_posterior(
    path: str | Path,
    bnn: BNN,
    data: Data | None = None,
    *,
    class_names: Sequence[str] | None = None,
    seed: int = 0,
) -> None:
    """Write `to_arviz` as a NetCDF file, which ArviZ opens without this package."""
    exported = to_arviz(bnn, data, class_names=class_names, seed=seed)
    write_bytes(path, _arviz.netcdf(exported))


class _Recorder:
    """Keeps a little of each draw as it goes by."""

    def __init__(self, bnn: BNN, max_weights: int, seed: int) -> None:
        self.fixed = {} if bnn.sites else {n: p.detach() for n, p in bnn.net.named_parameters()}
        self.layers = list(bnn.sites or self.fixed)
        self.shapes = {
            **bnn.sites,
            **{name: latent.shape for name, latent in bnn.latents.items()},
            **{name: value.shape for name, value in self.fixed.items()},
        }
        self.positions = {}
        sizes = {name: shape.numel() for name, shape in self.shapes.items()}
        for name, kept in _even_shares(sizes, max_weights).items():
            if kept:
                chosen = _subset(sizes[name], kept, seed, "export weights", name)
                self.positions[name] = chosen.to(bnn.device)
        self.rows: list[np.ndarray] = []

    def record(self, draws: Iterable[tuple[Values, Values]]) -> Iterator[Values]:
        """Yield each draw's weights. What was recorded before is forgotten."""
        self.rows = []
        for latents, weights in draws:
            values = {**self.fixed, **latents, **weights}
            parts = [values[name].reshape(-1)[kept] for name, kept in self.positions.items()]
            parts += [_mean_and_std(values[name]) for name in self.layers]
            self.rows.append(as_array(torch.cat(parts)))
            yield weights

    def dataset(self, chains: int) -> xarray.Dataset:
        """What was recorded, as an ArviZ group."""
        table = np.stack(self.rows).reshape(chains, len(self.rows) // chains, -1)
        *parts, summaries = np.split(
            table, np.cumsum([len(kept) for kept in self.positions.values()], dtype=int), axis=-1
        )
        variables: dict[str, tuple[object, ...]] = {}
        coords: dict[str, object] = {"layer": self.layers}
        for (name, kept), part in zip(self.positions.items(), parts, strict=True):
            shape = self.shapes[name]
            key = _variable_name(name)
            if len(kept) == shape.numel():
                axes = {f"{key}_dim_{axis}": np.arange(size) for axis, size in enumerate(shape)}
            else:
                axes = {f"{key}_index": as_array(kept)}
            values = part.reshape(*table.shape[:2], *map(len, axes.values()))
            variables[key] = ((*_SAMPLE_DIMS, *axes), values, {"full_shape": str(list(shape))})
            coords |= axes
        variables["layer_mean"] = ((*_SAMPLE_DIMS, "layer"), summaries[..., 0::2])
        variables["layer_std"] = ((*_SAMPLE_DIMS, "layer"), summaries[..., 1::2])
        return xarray.Dataset(variables, _sample_coords(table) | coords)


def _mean_and_std(values: Tensor) -> Tensor:
    mean = values.mean()  # Two passes take a fraction of the time of torch.std_mean on the CPU.
    return torch.stack([mean, (values - mean).square_().mean().sqrt()])


def _variable_name(name: str) -> str:
    """A name that NetCDF can store, and that no dimension has."""
    return f"{name}_" if name in _RESERVED else name.replace("/", "_")


def _sample_coords(values: np.ndarray) -> dict[str, np.ndarray]:
    return {dim: np.arange(size) for dim, size in zip(_SAMPLE_DIMS, values.shape, strict=False)}


def _even_shares(sizes: Mapping[str, int], total: int) -> dict[str, int]:
    """Share `total` evenly; what a small tensor does not need goes to the larger ones."""
    shares: dict[str, int] = {}
    for name in sorted(sizes, key=sizes.__getitem__):
        shares[name] = min(sizes[name], total // (len(sizes) - len(shares)))
        total -= shares[name]
    return {name: shares[name] for name in sizes}


def _subset(size: int, count: int, seed: int, *purpose: str) -> Tensor:
    """`count` seeded positions below `size`, in rising order."""
    return torch.randperm(size, generator=generator(seed, *purpose))[:count].sort().values


def _exhaust(draws: Iterable[Values]) -> None:
    for _ in draws:
        pass


def _chosen_examples(bnn: BNN, data: Data, most: int) -> tuple[Tensor, Tensor, Tensor]:
    """The positions, inputs and targets of a fixed subset, less those without a known label."""
    examples = as_examples(matched(bnn, data))
    rows = _subset(len(examples), most, 0, "export examples")
    x, y = examples.take(rows)
    prepare(bnn, x[:8])
    require_untransformed(bnn, examples)
    if getattr(bnn.output_likelihood, "skipped_labels", ()):
        known = is_labelled(bnn.output_likelihood, y).cpu()
        unknown_label = bnn.output_likelihood.unknown_label
        if unknown_label is not None:
            known &= (y != unknown_label).reshape(len(y), -1).all(1).cpu()
        if not known.any():
            raise DataError("no example has a known label: export the model without data")
        return rows[known], x[known], y[known]
    return rows, x, y


@torch.no_grad()
def _prior_targets(bnn: BNN, x: Tensor, networks: Iterable[Values], seed: int) -> Tensor:
    """Targets drawn from each network. Where a wide prior overflows they are NaN, to show it."""

    def targets(weights: Values, batch: Tensor) -> Tensor:
        seen = bnn.observe(weights, batch)
        law = seen.distribution or bnn.likelihood.distribution(seen.outputs)
        try:
            values = law.sample()
        except RuntimeError:
            return torch.full(law.shape(), math.nan)
        return values.long() if bnn.output_likelihood.task == "classification" else values

    batches = bnn.place(x).split(BATCH_SIZE)
    with evaluating(bnn), seeded(seed, "prior targets"), pyro.validation_enabled(False):
        return torch.stack([torch.cat([targets(w, b).cpu() for b in batches]) for w in networks])


def _one_chain(drawn: Tensor, like: xarray.DataArray) -> xarray.Dataset:
    """The draws as one chain, with the name and the other axes of `like`."""
    chain = as_array(drawn)[None]
    coords = {dim: like[dim].values for dim in like.dims} | _sample_coords(chain)
    values = chain.reshape(1, -1, *like.shape[2:])
    return xarray.Dataset({like.name: (like.dims, values)}, coords)


def _data_groups(
    bnn: BNN,
    prediction: Prediction,
    variable: str,
    rows: Tensor,
    y: Tensor,
    chains: int,
    class_names: Sequence[str] | None,
    seed: int,
) -> dict[str, xarray.Dataset]:
    """The groups that hold the examples' targets, and the posterior's predictions of them."""
    groups = {}
    if isinstance(prediction, RegressionPrediction):
        drawn = prediction.sample(seed)
        scores = prediction.log_likelihood(y)
    else:
        scores = Labelled.of(bnn, prediction, y).log_likelihood()
        probs = prediction.draw_probs
        noise = generator(seed, "export targets")
        drawn = probs.flatten(0, -2).multinomial(1, generator=noise).view(probs.shape[:-1])
        if class_names is not None:
            # NetCDF cannot hold a NUL in a string.
            names = [name.replace("\0", " ") for name in class_labels(class_names, probs.shape[-1])]
            groups["constant_data"] = xarray.Dataset(
                {"class_name": ("class", names)}, {"class": np.arange(len(names))}
            )
    outputs = drawn.shape[2:]
    axes = {"example": as_array(rows)} | {
        "output" if len(outputs) == 1 else f"output_{axis}": np.arange(size)
        for axis, size in enumerate(outputs)
    }
    observed = shaped(as_floats(y, "y"), tuple(drawn.shape[1:]), "y").astype(as_array(drawn).dtype)
    groups["observed_data"] = xarray.Dataset({variable: (tuple(axes), observed)}, axes)
    log_likelihood = _arviz.fit_for_loo(as_array(scores))
    by_draw = {"posterior_predictive": as_array(drawn), "log_likelihood": log_likelihood}
    for name, values in by_draw.items():
        array = values.reshape(chains, -1, *values.shape[1:])
        coords = _sample_coords(array) | dict(list(axes.items())[: array.ndim - 2])
        groups[name] = xarray.Dataset({variable: (tuple(coords), array)}, coords)
    return groups
