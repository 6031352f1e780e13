"""Five planted faults, each beside the sound certificate of the same trial.

Four of them use coin-flip labels that a linear network fits exactly, so every true risk is 1/2.
"""

import math
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

import pyro_pacbnn as pb
from studies.coverage_problems import (
    DELTA,
    Trial,
    certify_draws,
    linear,
    monte_carlo_certificate,
    stream,
)

SIZE, WIDTH = 80, 200
LIKELIHOOD = pb.likelihoods.Bernoulli()


def coin_flips(seed: int) -> tuple[tuple[Tensor, Tensor], Tensor]:
    """The data, and weights that fit it with a margin of 1."""
    generator = stream(seed)
    x = torch.randn(SIZE, WIDTH, generator=generator)
    y = torch.randint(2, (SIZE,), generator=generator)
    return (x, y), (x.T @ torch.linalg.solve(x @ x.T, 2.0 * y - 1))[None]


def leaked_prior(seed: int) -> Trial:
    """The fault centres the prior on a network that has seen the bound's examples."""
    data, fitting = coin_flips(seed)
    net = linear(fitting)
    split = pb.fit_prior(
        net,
        data,
        scale=1e-3,
        epochs=12,
        lr=0.05,
        likelihood=LIKELIHOOD,
        device="cpu",
        seed=seed,
        progress=False,
    )
    priors: dict[str, Any] = {"sound": split, "faulty": pb.priors.Gaussian(1e-3, loc="pretrained")}
    models = {name: pb.BNN(net, prior, LIKELIHOOD) for name, prior in priors.items()}
    return {
        name: (certify_draws(bnn, data, delta=DELTA, passes=10, seed=seed).bound, 0.5)
        for name, bnn in models.items()
    }


def dropped_kl(seed: int) -> Trial:
    data, fitting = coin_flips(seed)
    bnn = pb.BNN(linear(fitting), pb.priors.Gaussian(0.04), LIKELIHOOD, init_scale=0.04)
    sound = certify_draws(bnn, data, delta=DELTA, passes=10, seed=seed)
    share = sound.delta - sound.delta_mc
    faulty = pb.inequalities.risk_bound("kl", sound.empirical_risk_bound, 0, sound.n, share)
    return {"sound": (sound.bound, 0.5), "faulty": (faulty, 0.5)}


def examples_counted_as_draws(seed: int) -> Trial:
    """A fault of the Monte Carlo step, and so measured on that step alone."""
    sound, exact = monte_carlo_certificate(seed, "shared-kl", delta_mc=DELTA)
    slack = -math.log(sound.delta_mc) / (sound.passes * sound.n)
    faulty = pb.inequalities.kl_inverse(sound.empirical_risk, slack)
    return {"sound": (sound.empirical_risk_bound, exact), "faulty": (faulty, exact)}


def reused_noise(seed: int) -> Trial:
    """Training knows a draw's noise, and moves the mean so that this one draw fits for free."""
    data, fitting = coin_flips(seed)

    def certify(mean: Tensor) -> pb.Certificate:
        bnn = pb.BNN(linear(mean), pb.priors.Gaussian(1.0), LIKELIHOOD, init_scale=1.0)
        return certify_draws(bnn, data, predictor="draw", delta=DELTA, seed=seed)

    untrained = certify(torch.zeros_like(fitting)).network
    assert untrained is not None
    noise = untrained.get_parameter("weight").detach()
    weights = fitting * noise.norm() / fitting.norm()
    log_ratio = float(weights.square().sum() - noise.square().sum()) / 2
    error = float((((data[0] @ weights[0]) > 0) != data[1]).float().mean())
    faulty = pb.inequalities.risk_bound("kl", error, log_ratio, SIZE, DELTA)
    return {"sound": (certify(weights - noise).bound, 0.5), "faulty": (faulty, 0.5)}


def _around_learned_means(site: pb.priors.Site) -> Tensor:
    means = pyro.param("means", torch.zeros(site.shape))
    return means + 0.01 * pyro.sample("z", dist.Normal(0.0, 1.0).expand(site.shape))


def unpaid_learned_prior(seed: int) -> Trial:
    """The prior's means memorise the labels, at a KL near zero. The fault drops their price."""
    data, fitting = coin_flips(seed)
    net = linear(torch.zeros_like(fitting))
    bnn = pb.BNN(net, _around_learned_means, LIKELIHOOD, init_scale=1.0)
    pb.fit(bnn, data, epochs=20, lr=0.05, device="cpu", seed=seed, progress=False)
    sound = certify_draws(bnn, data, delta=DELTA, passes=50, seed=seed)
    share = sound.delta - sound.delta_mc
    unpaid = pb.kl(bnn).value
    faulty = pb.inequalities.risk_bound("kl", sound.empirical_risk_bound, unpaid, sound.n, share)
    return {"sound": (sound.bound, 0.5), "faulty": (faulty, 0.5)}
