"""Synthetic problems whose true risk is known, and one trial of each.

A trial returns {kind: (bound, what it bounds)}. The populations are finite and the networks are
linear, so a risk is a sum over the population of an integral over one Gaussian output.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import constraints

import pyro_pacbnn as pb

Trial = dict[str, tuple[float, float]]

DELTA = 0.05
SAMPLE_SIZE = 300
# Evenly spaced quantiles of a Gaussian: an error rate computed on them is within 0.002.
QUANTILES = torch.special.ndtri((torch.arange(256, dtype=torch.float64) + 0.5) / 256)
SIGNS = torch.tensor([-1.0, 1.0], dtype=torch.float64)
# Draws from a finite population repeat its points, and `certify` would take those for copies.
certify_draws = partial(pb.certify, independent=True)


def stream(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def linear(weight: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    layer.weight = nn.Parameter(weight.float().clone())
    return layer


def gaussian_outputs(bnn: pb.BNN, x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and standard deviation of a linear network's outputs, under its posterior."""
    (weights,) = bnn.posterior().values()
    mean, variance = (moment.flatten(1).double() for moment in (weights.mean, weights.variance))
    return x.double() @ mean.T, (x.double().square() @ variance.T).sqrt()


def _output_grid(bnn: pb.BNN, x: Tensor) -> Tensor:
    mean, deviation = gaussian_outputs(bnn, x)
    return mean + deviation * QUANTILES


def _sampled_outputs(bnn: pb.BNN, x: Tensor) -> Tensor:
    """For weights that are the product of all latents, as the horseshoe's are."""
    weights = torch.ones(4096, x.shape[1], dtype=torch.float64)
    generator = stream(3)
    for marginal in bnn.posterior().values():
        noise = torch.randn(len(weights), marginal.loc.numel(), generator=generator)
        values = marginal.loc.flatten() + marginal.scale.flatten() * noise
        weights *= values.exp() if isinstance(marginal, dist.LogNormal) else values
    return x.double() @ weights.T


def _trained(
    net: nn.Module, prior: Any, likelihood: Any, data: Any, seed: int, guide: Any = "mean-field"
) -> pb.BNN:
    bnn = pb.BNN(net, prior, likelihood, guide, init_scale=0.2)
    pb.fit(bnn, data, epochs=4, batch_size=75, lr=0.25, device="cpu", seed=seed, progress=False)
    return bnn


# 200 points in the unit ball, and the chance of each of two labels at each.
POINTS = (torch.randn(200, 3, generator=stream(0)) / 2).renorm(2, 0, 0.999)
LABEL_CHANCES = torch.sigmoid(10 * POINTS[:, :1].double() * SIGNS)


def _labelled(seed: int) -> tuple[Tensor, Tensor]:
    generator = stream(seed)
    rows = torch.randint(len(POINTS), (SAMPLE_SIZE,), generator=generator)
    return POINTS[rows], torch.bernoulli(LABEL_CHANCES[rows, 1], generator=generator).long()


def _risk(logits: Tensor, loss: Callable[[Tensor], Tensor]) -> float:
    """`logits` has equally likely values for each point. `loss` reads p(the true label)."""
    probabilities = torch.sigmoid(logits.detach().double()[:, None, :] * SIGNS[:, None])
    return float((LABEL_CHANCES * loss(probabilities).double().mean(-1)).sum(1).mean())


def _error(p: Tensor) -> Tensor:
    return p < 0.5


def classification(seed: int) -> Trial:
    """Every inequality, Monte Carlo method, predictor and classification loss."""
    data, start = _labelled(seed), linear(torch.zeros(1, 3))
    net = nn.Sequential(pb.NormClip(1.0), start)
    bnn = _trained(net, pb.priors.Gaussian(1.5), pb.likelihoods.Bernoulli(), data, seed)
    logits = _output_grid(bnn, POINTS)

    def certify(**options: Any) -> pb.Certificate:
        return certify_draws(bnn, data, delta=DELTA, seed=seed, passes=20, **options)

    def smoothed_nll(p: Tensor) -> Tensor:
        return -(0.9 * p + 0.05).log()

    gibbs = _risk(logits, _error)
    vote = _risk(logits, lambda p: _error(p).double().mean(-1, keepdim=True) >= 0.5)
    average = _risk(logits, lambda p: _error(p.mean(-1, keepdim=True)))
    average_nll = _risk(logits, lambda p: smoothed_nll(p.mean(-1, keepdim=True)))
    nll = pb.losses.SmoothedNLL(0.05)
    brier = pb.losses.Bounded(lambda outputs, y: (outputs[:, 0].sigmoid() - y) ** 2, 0, 1)
    plans: dict[str, tuple[dict[str, Any], float]] = {
        **{f"Gibbs, {i}": ({"inequality": i}, gibbs) for i in pb.inequalities.INEQUALITIES},
        **{f"Gibbs, {m}": ({"mc_method": m}, gibbs) for m in ("shared-betting", "shared-kl")},
        "Gibbs, smoothed NLL": ({"loss": nll}, _risk(logits, smoothed_nll)),
        "Gibbs, own loss": ({"loss": brier}, _risk(logits, lambda p: (1 - p) ** 2)),
        "vote": ({"predictor": "vote"}, vote),
        "tandem vote": ({"predictor": "tandem-vote"}, vote),
        "average": ({"predictor": "average"}, average),
        "average, smoothed NLL": ({"predictor": "average", "loss": nll}, average_nll),
    }
    return {
        **{kind: (certify(**options).bound, risk) for kind, (options, risk) in plans.items()},
        "draw": _drawn(certify(predictor="draw")),
        "draw, best of 4": _drawn(certify(predictor="draw", candidates=4)),
        "logistic, plain NLL": (
            pb.certify_logistic(bnn, data, delta=DELTA, independent=True).bound,
            _risk(logits, lambda p: -p.log()),
        ),
    }


def _drawn(certificate: pb.Certificate) -> tuple[float, float]:
    assert certificate.network is not None
    return certificate.bound, _risk(certificate.network(POINTS), _error)


def priors(seed: int) -> Trial:
    """A KL that is an upper bound, a hierarchical prior, and a prior fitted on half the data."""
    data, net, likelihood = _labelled(seed), linear(torch.zeros(1, 3)), pb.likelihoods.Bernoulli()
    options: dict[str, Any] = {"delta": DELTA, "passes": 20, "seed": seed}
    fitted = pb.fit_prior(
        net,
        data,
        scale=0.2,
        epochs=3,
        lr=0.3,
        likelihood=likelihood,
        device="cpu",
        seed=seed,
        progress=False,
    )
    mixture, horseshoe, split = (
        _trained(net, prior, likelihood, data, seed)
        for prior in (pb.priors.ScaleMixture(0.5, 2.0, 0.2), pb.priors.Horseshoe(1.0), fitted)
    )
    certificate = certify_draws(split, data, **options)
    assert certificate.holdout_bound is not None
    centre = pb.BNN(net, fitted).network()
    return {
        "Gibbs, scale mixture": (
            certify_draws(mixture, data, **options).bound,
            _risk(_output_grid(mixture, POINTS), _error),
        ),
        "Gibbs, horseshoe": (
            certify_draws(horseshoe, data, **options).bound,
            _risk(_sampled_outputs(horseshoe, POINTS), _error),
        ),
        "draw, horseshoe": _drawn(certify_draws(horseshoe, data, predictor="draw", **options)),
        "Gibbs, fitted prior": (certificate.bound, _risk(_output_grid(split, POINTS), _error)),
        "hold-out baseline": (certificate.holdout_bound, _risk(centre(POINTS), _error)),
    }


def learned_priors(seed: int) -> Trial:
    """A prior whose scale is fitted to the bound's examples, under each kind of proof."""
    data = _labelled(seed)
    net = nn.Sequential(pb.NormClip(1.0), linear(torch.zeros(1, 3)))
    bnn = _trained(net, pb.priors.Gaussian("learned"), pb.likelihoods.Bernoulli(), data, seed)
    logits = _output_grid(bnn, POINTS)

    def certify(predictor: str) -> pb.Certificate:
        return certify_draws(bnn, data, predictor=predictor, delta=DELTA, passes=20, seed=seed)

    ensemble = certify("ensemble")
    answers = torch.tensor(ensemble.decide(POINTS)["prediction"].tolist())
    return {
        "Gibbs, learned prior": (certify("gibbs").bound, _risk(logits, _error)),
        "draw, learned prior": _drawn(certify("draw")),
        "ensemble, learned prior": (ensemble.bound, _risk(SIGNS[answers.long(), None], _error)),
        "logistic, learned prior": (
            pb.certify_logistic(bnn, data, delta=DELTA, independent=True).bound,
            _risk(logits, lambda p: -p.log()),
        ),
    }


def _own_guide(model: object) -> Callable[..., None]:
    def guide(*_: object) -> None:
        loc = pyro.param("loc", torch.zeros(1, 3))
        scale = pyro.param("scale", torch.full((1, 3), 0.2), constraint=constraints.positive)
        pyro.sample("weight", dist.Normal(loc, scale).to_event(2))

    return guide


def _own_mixture(site: pb.priors.Site) -> dist.Distribution:
    parts = dist.Normal(torch.tensor([-2.0, 0.0, 2.0]), torch.tensor([1.0, 0.2, 1.0]))
    return dist.MixtureSameFamily(dist.Categorical(torch.ones(3)), parts)


def own_code(seed: int) -> Trial:
    """A mean-field guide and a mixture of three Gaussians, as a user would write them."""
    data = _labelled(seed)
    net = linear(torch.zeros(1, 3))
    likelihood = pb.likelihoods.Bernoulli()
    models = {
        "hand-written guide": _trained(
            net, pb.priors.Gaussian(1.5), likelihood, data, seed, _own_guide
        ),
        "hand-written mixture": _trained(net, _own_mixture, likelihood, data, seed),
    }
    return {
        f"Gibbs, {name}": (
            certify_draws(bnn, data, delta=DELTA, passes=20, seed=seed).bound,
            _risk(_output_grid(bnn, POINTS), _error),
        )
        for name, bnn in models.items()
    }


def regression(seed: int) -> Trial:
    """Each point has one target, with skewed noise, within [-1.5, 2.5]."""
    targets = POINTS[:, 0] + 1.5 * torch.rand(len(POINTS), generator=stream(1)) ** 6
    rows = torch.randint(len(POINTS), (SAMPLE_SIZE,), generator=stream(seed))
    data, likelihood = (POINTS[rows], targets[rows]), pb.likelihoods.Gaussian(0.4)
    bnn = _trained(linear(torch.zeros(1, 3)), pb.priors.Gaussian(0.5), likelihood, data, seed)
    outputs, y = _output_grid(bnn, POINTS), targets[:, None]
    losses = {
        "tolerance": (pb.losses.Tolerance(0.4), (outputs - y).abs() > 0.4),
        "relative": (pb.losses.RelativeTolerance(0.9), (outputs - y).abs() > 0.9 * y.abs()),
        "capped": (pb.losses.CappedSquaredError(0.5), (outputs - y).square().clamp_max(0.5)),
        "clipped": (pb.losses.ClippedSquaredError(-1.5, 2.5), (outputs.clamp(-1.5, 2.5) - y) ** 2),
    }
    return {
        f"regression, {name}": (
            certify_draws(bnn, data, loss=loss, delta=DELTA, passes=20, seed=seed).bound,
            float(values.double().mean()),
        )
        for name, (loss, values) in losses.items()
    }


DELTA_MC = 0.2  # large, so that the bound is near its limit and a small bias shows


def monte_carlo_certificate(
    seed: int, method: str, *, delta_mc: float = DELTA_MC, conv: bool = False
) -> tuple[pb.Certificate, float]:
    """A certificate of one fixed model and sample, and the exact Gibbs risk on that sample.

    One weight decides most of the errors together, which is the hardest case for shared draws.
    """
    x = 1 + torch.randn(250, 2, generator=stream(2)) / 2
    net: nn.Module = linear(torch.tensor([[0.3, 0.3]]))
    inputs = x
    if conv:  # Noise drawn for each position, not for each weight, would average out in the pool.
        layer = nn.Conv1d(2, 1, 1, bias=False, device="meta")
        layer.weight = nn.Parameter(torch.full((1, 2, 1), 0.3))
        net = nn.Sequential(layer, nn.AdaptiveAvgPool1d(1), nn.Flatten())
        inputs = x[:, :, None].expand(-1, -1, 8)
    bnn = pb.BNN(net, pb.priors.Gaussian(1.0), pb.likelihoods.Bernoulli(), init_scale=1.0)
    data = inputs, torch.ones(len(x))
    certificate = certify_draws(
        bnn, data, mc_method=method, passes=8, delta=3.5 * delta_mc, seed=seed
    )
    assert math.isclose(certificate.delta_mc, delta_mc)
    mean, deviation = gaussian_outputs(bnn, x)
    return certificate, float(torch.special.ndtr(-mean / deviation).mean())


def monte_carlo(seed: int) -> Trial:
    """The Monte Carlo step alone: only the seed of the draws changes between trials."""
    results = {
        "per-example": monte_carlo_certificate(seed, "per-example"),
        "per-example, convolution": monte_carlo_certificate(seed, "per-example", conv=True),
        "shared-betting": monte_carlo_certificate(seed, "shared-betting"),
        "shared-kl": monte_carlo_certificate(seed, "shared-kl"),
    }
    return {kind: (c.empirical_risk_bound, exact) for kind, (c, exact) in results.items()}
