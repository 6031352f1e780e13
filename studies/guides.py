"""How sure is each guide, where it has seen data and where it has not? Each is set beside NUTS, on
small networks that fit a curve whose inputs have a gap.
"""

import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pyro
import torch
from pyro.infer import MCMC, NUTS, autoguide
from pyro.ops.stats import split_gelman_rubin
from torch import Tensor, nn
from torch.nn import functional

import pyro_pacbnn as pb
from studies.common.data import Pair
from studies.common.exports import exported, posteriors
from studies.runner import Cell, Part, Plot, Preset, Result, Table, cell, new_figure, repeated
from studies.runner.own import OwnGuide

NETS: dict[str, type[nn.Module]] = {"tanh": nn.Tanh, "relu": nn.ReLU}
# Each method's guide and the weight of its KL.
METHODS: dict[str, tuple[Any, float]] = {
    "mean-field": ("mean-field", 1.0),
    "auto-normal": ("auto-normal", 1.0),
    "low rank": (autoguide.AutoLowRankMultivariateNormal, 1.0),
    "full rank": (autoguide.AutoMultivariateNormal, 1.0),
    "mixture": ("mixture", 1.0),
    "mixture, KL weight 0.1": ("mixture", 0.1),
}
ROWS, NOISE, HIDDEN, CHAINS, TREE_DEPTH, DRAWS = 60, 0.1, 20, 4, 8, 500
GRID = torch.linspace(-5, 5, 201)
REGIONS = {
    "in the data": (GRID.abs() >= 0.5) & (GRID.abs() <= 1.5),
    "in the gap": GRID.abs() <= 0.2,
    "far outside": GRID.abs() >= 3,
}


def curve() -> Pair:
    """sin(2x) and noise, at inputs on both sides of a gap from -0.5 to 0.5."""
    generator = torch.Generator().manual_seed(0)
    x = (0.5 + torch.rand(ROWS, generator=generator)) * (-1) ** torch.arange(ROWS)
    return x[:, None], (2 * x).sin() + NOISE * torch.randn(ROWS, generator=generator)


def model(net: str, seed: int, guide: Any = "mean-field") -> pb.BNN:
    torch.manual_seed(seed)
    layers = nn.Sequential(nn.Linear(1, HIDDEN), NETS[net](), nn.Linear(HIDDEN, 1))
    return pb.BNN(layers, likelihood=pb.likelihoods.Gaussian(NOISE), guide=guide, seed=seed)


def weights_at(bnn: pb.BNN) -> Callable[[Tensor], dict[str, Tensor]]:
    """From vectors in which the prior is a standard Gaussian, to weights by name."""
    priors = bnn.fixed_priors() or {}
    shapes = bnn.sites
    scales = torch.cat([priors[n].stddev.expand(shape).flatten() for n, shape in shapes.items()])
    sizes = [shape.numel() for shape in shapes.values()]

    def weights(z: Tensor) -> dict[str, Tensor]:
        parts = zip(shapes.items(), (z * scales).split(sizes, -1), strict=True)
        return {name: part.unflatten(-1, shape) for (name, shape), part in parts}

    return weights


def potential(bnn: pb.BNN, data: Pair) -> Callable[[dict[str, Tensor]], Tensor]:
    """-log p(weights, data) up to a constant. It is several times faster than `bnn.model`."""
    weights = weights_at(bnn)
    activation = bnn.net.get_submodule("1")

    def energy(point: dict[str, Tensor]) -> Tensor:
        w = weights(point["z"])
        hidden = activation(functional.linear(data[0], w["0.weight"], w["0.bias"]))
        residuals = functional.linear(hidden, w["2.weight"], w["2.bias"])[:, 0] - data[1]
        return (point["z"].square().sum() + residuals.square().sum() / NOISE**2) / 2

    return energy


def nuts(*, net: str, draws: int, smoke: bool, seed: int) -> Result:
    began = time.process_time()
    bnn = model(net, seed)
    size = sum(shape.numel() for shape in bnn.sites.values())
    chains = []
    divergences = 0
    for chain in range(CHAINS):
        pyro.set_rng_seed(CHAINS * seed + chain)
        kernel = NUTS(
            potential_fn=potential(bnn, curve()),
            max_tree_depth=2 if smoke else TREE_DEPTH,
            target_accept_prob=0.9,
        )
        start = {"z": torch.randn(size)}
        mcmc = MCMC(kernel, draws, draws, initial_params=start, disable_progbar=True)
        mcmc.run()
        chains.append(mcmc.get_samples()["z"])
        divergences += len(mcmc.diagnostics()["divergences"]["chain 0"])
    seconds = time.process_time() - began
    samples = weights_at(bnn)(torch.cat(chains))
    curves = pb.predict(bnn, GRID[:, None], samples=samples).draw_means
    # Of the curve, since chains that order the hidden units differently do not disagree.
    r_hat = split_gelman_rubin(curves.unflatten(0, (CHAINS, draws)))
    return {
        **_spreads(curves),
        **{f"R-hat {region}": float(r_hat[points].max()) for region, points in REGIONS.items()},
        "divergences": divergences,
        "seconds": seconds,
        **exported(bnn, curve(), seed, smoke, samples=samples, draws=None, chains=CHAINS),
    }


def trained(*, net: str, method: str | OwnGuide, smoke: bool, seed: int) -> Result:
    began = time.process_time()
    guide, kl_weight = (method.load(), 1.0) if isinstance(method, OwnGuide) else METHODS[method]
    bnn = model(net, seed, guide)
    epochs = 1 if smoke else None
    pb.fit(bnn, curve(), epochs=epochs, kl_weight=kl_weight, seed=seed, progress=False)
    seconds = time.process_time() - began
    curves = pb.predict(bnn, GRID[:, None], draws=5 if smoke else DRAWS, seed=seed).draw_means
    return {**_spreads(curves), "seconds": seconds, **exported(bnn, curve(), seed, smoke)}


def _spreads(curves: Tensor) -> Result:
    spread, mean = torch.std_mean(curves, 0)
    by_region = {region: float(spread[points].mean()) for region, points in REGIONS.items()}
    return by_region | {"band": [mean, spread]}


def _methods(preset: Preset) -> dict[str, str | OwnGuide]:
    names = preset.pick(smoke=["mixture"], cpu=[*METHODS], paper=[*METHODS])
    own = {f"your {preset.guide.name}": preset.guide} if preset.guide else {}
    return {**{name: name for name in names}, **own}


def _effort(preset: Preset) -> tuple[int, int]:
    """The draws of each chain, and the seeds of each guide."""
    return preset.pick(smoke=(4, 1), cpu=(300, 3), paper=(2000, 10))


def cells(preset: Preset) -> dict[Any, Cell]:
    draws, count = _effort(preset)
    seeds = range(count * preset.seed, count * (preset.seed + 1))
    smoke = preset.name == "smoke"
    planned = {}
    for net in preset.pick(smoke=["tanh"], cpu=[*NETS], paper=[*NETS]):
        planned[net, "NUTS"] = cell(nuts, net=net, draws=draws, smoke=smoke, seed=preset.seed)
        for name, method in _methods(preset).items():
            runs = [cell(trained, net=net, method=method, smoke=smoke, seed=s) for s in seeds]
            planned[net, name] = repeated(runs)
    return planned


def report(preset: Preset, results: Mapping[Any, Result]) -> Iterator[Part]:
    draws, seeds = _effort(preset)
    rows = [
        {"network": net, "method": method}
        | {region: result[region] for region in REGIONS}
        | {"its s.d. over seeds": result.get("spread", {}).get("far outside")}
        | {"seconds": result["seconds"]}
        for (net, method), result in results.items()
    ]
    notes = [
        "The standard deviation of the network's output over the posterior, without the noise. It "
        "is averaged over 0.5 < |x| < 1.5 (the data), |x| < 0.2 (the gap) and 3 < |x| < 5.",
        f"{ROWS} points of sin(2x) with a known noise of {NOISE}, {HIDDEN} hidden units, and the "
        f"default prior. Each guide has `fit`'s defaults, and its figures are means over {seeds} "
        "seeds. A mixture has five components.",
    ]
    yield Table("spreads", "The spread of the predictions", rows, notes)

    columns = [*(f"R-hat {region}" for region in REGIONS), "divergences"]
    rows = [
        {"network": net} | {column: result[column] for column in columns}
        for (net, method), result in results.items()
        if method == "NUTS"
    ]
    note = (
        f"{CHAINS} chains from draws of the prior, each with {draws} steps of warm-up and {draws} "
        f"draws, and trees of depth {TREE_DEPTH} at most. R-hat is the largest in the region, of "
        "the network's output."
    )
    yield Table("nuts", "How far NUTS can be trusted", rows, [note])
    yield Plot("bands", "The mean and two standard deviations, for the first seed", _bands(results))
    yield from posteriors({" ".join(label): result for label, result in results.items()})


def _bands(results: Mapping[Any, Result]) -> Any:
    nets = [*dict.fromkeys(net for net, _ in results)]
    methods = [*dict.fromkeys(method for _, method in results)]
    figure, axes = new_figure(len(methods), len(nets), panel=(4.2, 1.7))
    x, y = curve()
    for (net, method), result in results.items():
        ax = axes[methods.index(method) * len(nets) + nets.index(net)]
        mean, spread = torch.tensor(result["band"])
        ax.fill_between(GRID, mean - 2 * spread, mean + 2 * spread, alpha=0.3)
        ax.plot(GRID, mean)
        ax.scatter(x, y, s=3, color="black")
        ax.set(title=f"{net}: {method}", ylim=(-4, 4))
    return figure
