"""Every output of every reference vector, which mpmath computed at 50 digits."""

import json
import math
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import integrate, stats
from torch import nn

import pyro_pacbnn as pb
from pyro_pacbnn.certificates.pac_bayes.gibbs import Gibbs
from pyro_pacbnn.model.distributions import NormalScaleMixture
from pyro_pacbnn.paper.estimates import gradient_terms, logistic
from pyro_pacbnn.sampling.elementwise_kl import gaussian_kl, scale_mixture_kl
from pyro_pacbnn.stats import inequalities, monte_carlo
from tests.support import edited, with_bound

VECTORS = json.loads((Path(__file__).parents[1] / "vectors.json").read_text())["vectors"]


def number(value):
    if isinstance(value, list):
        return np.array([number(item) for item in value])
    return float(value) if isinstance(value, str) else value


def double(*values):
    return [torch.tensor(value, dtype=torch.float64) for value in values]


def assembled(risk, N, KL, n, delta, delta_mc, J=1, **own):
    """The path that `certify` takes from its measurements to its bound."""
    parts = {"loss": "zero-one", "loss_range": (0, 1), "predictor": "gibbs", "inequality": "kl"}
    parts |= {"empirical_risk": risk, "draws": N, "kl": KL, "n": n, "choices": J}
    parts |= {"delta": delta + delta_mc, "delta_mc": delta_mc, "mc_method": "per-example"}
    blank = replace(unfilled(pb.Certificate), proof=unfilled(Gibbs))
    return with_bound(edited(blank, **parts | own))


def unfilled(record):
    return record(**dict.fromkeys(field.name for field in fields(record)))


def kl_inverse_upper(r, c):
    return {"value": inequalities.kl_inverse(r, c)}


def pac_bayes_family(r, KL, n, delta, lam):
    c = inequalities.complexity(KL, n, delta)
    names = {"kl": "kl", "mcallester": "mcallester", "quadratic": "quadratic"}
    names["thiemann_at_lam_star"] = "lambda"
    return {
        "c": c,
        "thiemann_at_lam": inequalities.lambda_bound(r, c, lam),
        "lam_star": inequalities.best_lambda(r, c),
        **{key: inequalities.risk_bound(name, r, KL, n, delta) for key, name in names.items()},
    }


def catoni(r, KL, n, delta, C):
    return {"value": inequalities.catoni_bound(r, KL, n, delta, C=C)}


def certificate_mc(r_hat, **parts):
    certificate = assembled(r_hat, **parts)
    return {"r": certificate.empirical_risk_bound, "bound": certificate.bound}


def mc_blocks(values, counts, delta_mc):
    mean = np.average(values, weights=counts)
    return {
        "mean": mean,
        "kl": monte_carlo.kl_upper(mean, counts.sum(), delta_mc),
        "betting": monte_carlo.betting_upper(values, counts, delta_mc),
    }


def smoothed_nll(nll_hat, k, eps, **parts):
    a, b = pb.losses.SmoothedNLL(eps).limits(pb.likelihoods.Categorical(), torch.zeros(1, k))
    bound = assembled(nll_hat, **parts, loss="nll", loss_range=(a, b)).bound
    return {"a": a, "b": b, "bound": bound}


def tandem_vote(t_hat, **parts):
    return {"value": assembled(t_hat, **parts, predictor="tandem-vote").bound}


def clipped_mse(mse_hat, lo, hi, **parts):
    loss = pb.losses.ClippedSquaredError(lo, hi)
    limits = loss.limits(pb.likelihoods.Gaussian(), torch.zeros(1))
    return {"value": assembled(mse_hat, **parts, loss=loss.name, loss_range=limits).bound}


def gaussian_kl_(mu, s, mu0, s0):
    return {"value": float(gaussian_kl(*double(mu, s, mu0, s0)))}


def mixture_kl(mu, s, weights, sigmas):
    prior = NormalScaleMixture(*double(weights[0], *sigmas))
    # The exact value checks the prior's density, by the trapezoid rule on a fine grid.
    grid = np.linspace(mu - 12 * s, mu + 12 * s, 20_001)
    cross = stats.norm.pdf(grid, mu, s) * prior.log_prob(torch.from_numpy(grid)).numpy()
    return {
        "exact": -stats.norm.entropy(mu, s) - integrate.trapezoid(cross, grid),
        **{
            f"upper_{cells}_cells": float(scale_mixture_kl(*double(mu, s), prior.log_prob, cells))
            for cells in (16, 256)
        },
    }


def theorem_quadratic(probs, v, s, b, lam, m):
    # Evenly spaced quantiles stand in for each class's Gaussian.
    sizes = np.rint(200_000 * probs).astype(int)
    classes = np.repeat(np.arange(len(sizes)), sizes)
    x = s[classes] * np.concatenate([stats.norm.ppf((np.arange(n) + 0.5) / n) for n in sizes])
    losses, gradients = v[classes] * x**2 + b[classes], 2 * v[classes] * x
    variance = gradient_terms.variance_bound(losses, (s[classes] * gradients) ** 2, classes)
    t, risk = lam / m, losses.mean()
    return {
        "L": risk,
        "psi_exact": m * (t * risk + math.log(np.exp(-t * losses).mean())),
        "Psi_B": gradient_terms.bennett_term(risk, variance, np.array([lam]), m)[0],
        "paper_eq19": 2 * lam**2 / m * gradient_terms.tilted_gradient(losses, gradients**2),
    }


def corollary_logistic(k, d, s, R, sigma_p, lam, m, KL, delta):
    c0 = logistic.class_constant(s, R)
    term = logistic.gaussian_prior_term(c0, k * d, sigma_p, np.array(lam), m)
    gap = inequalities.log_partition_gap(term, KL, lam, delta)
    return {"c0": c0, "log_partition": term, "gap": gap}


FORMULAS = globals() | {"gaussian_kl": gaussian_kl_}
TOLERANCES = {"theorem_quadratic": 1e-4, "mixture_kl": 1e-10}


@pytest.mark.parametrize("vector", VECTORS, ids=[vector["name"] for vector in VECTORS])
def test_reference_values(vector):
    name = vector["name"]
    inputs, expected = ({k: number(v) for k, v in vector[s].items()} for s in ("inputs", "outputs"))
    found = FORMULAS[name](**inputs)
    assert found == pytest.approx(expected, rel=TOLERANCES.get(name, 1e-11), abs=1e-25)
    if name in ("kl_inverse_upper", "catoni"):
        assert found["value"] >= expected["value"]


@pytest.mark.parametrize("vector", [v for v in VECTORS if v["name"] == "mixture_kl"])
def test_the_public_kl_of_a_scale_mixture_is_the_reference_upper_bound(vector):
    inputs = {key: number(value) for key, value in vector["inputs"].items()}
    net = nn.Linear(1, 1, bias=False).double()
    prior = pb.priors.ScaleMixture(float(inputs["weights"][0]), *inputs["sigmas"].tolist())
    bnn = pb.BNN(net, prior, pb.likelihoods.Gaussian())
    bnn.variational.loc.data.fill_(inputs["mu"])
    bnn.variational.log_scale.data.fill_(math.log(inputs["s"]))
    assert pb.kl(bnn).value == pytest.approx(float(vector["outputs"]["upper_256_cells"]), rel=1e-6)
