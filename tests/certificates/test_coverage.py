"""A quick version of the coverage study, and the exact checks that coverage is blind to."""

import math
from dataclasses import replace

import pytest
import torch
from pyro.infer.autoguide import AutoLowRankMultivariateNormal
from scipy import optimize, special
from torch import nn

import pyro_pacbnn as pb
from pyro_pacbnn._random import seeded
from pyro_pacbnn.certificates import posteriors
from pyro_pacbnn.certificates.certify import PREDICTORS
from pyro_pacbnn.certificates.pac_bayes import gibbs
from pyro_pacbnn.data import split
from pyro_pacbnn.model.priors import learned
from studies.coverage import CERTIFICATES, CLAIMS, FAULTS, coverage
from studies.coverage_problems import linear, stream


@pytest.mark.parametrize("problem", [*CERTIFICATES, *CLAIMS])
def test_every_kind_of_certificate_covers_the_true_risk(problem):
    for kind, row in coverage(problem=problem, trials=4, seed=1).items():
        assert row["verdict"] == "holds", kind


def test_the_monte_carlo_step_alone_covers_the_gibbs_empirical_risk():
    for kind, row in coverage(problem="Monte Carlo step", trials=20, seed=1).items():
        assert row["verdict"] == "holds", kind


@pytest.mark.parametrize("fault", [*FAULTS][5:])
def test_the_library_avoids_each_mistake_about_claims(fault):
    rows = coverage(problem=fault, trials=8, seed=1)
    assert rows["sound"]["verdict"] == "holds"
    margins = {kind: row["mean bound"] - row["mean truth"] for kind, row in rows.items()}
    assert margins["faulty"] < margins["sound"]


def leak_the_split(monkeypatch):
    monkeypatch.setattr(split, "split_indices", lambda n, *_: (torch.arange(n),) * 2)


def drop_the_kl(monkeypatch):
    monkeypatch.setattr(gibbs, "certifiable_kl", lambda bnn: 0.0)


def count_examples_as_draws(monkeypatch):
    honest = gibbs.Gibbs.measured

    def miscounted(*arguments):
        found = honest(*arguments)
        repeated = tuple((risk, count * found.batch_size) for risk, count in found.batch_risks)
        return replace(found, draws=found.draws * found.batch_size, batch_risks=repeated)

    monkeypatch.setattr(gibbs.Gibbs, "measured", miscounted)


def let_the_prior_learn_for_free(monkeypatch):
    monkeypatch.setattr(learned, "NATS_FOR_A_NUMBER", 0.0)


def let_training_know_the_noise(monkeypatch):
    monkeypatch.setattr(posteriors, "draw_stream", lambda seed, model_digest: seed)


@pytest.mark.parametrize(
    ("problem", "plant", "trials"),
    [
        ("leaked prior", leak_the_split, 4),
        ("dropped KL", drop_the_kl, 4),
        ("learned prior, unpaid", let_the_prior_learn_for_free, 4),
        ("reused noise", let_training_know_the_noise, 4),
        ("examples counted as draws", count_examples_as_draws, 50),
    ],
)
def test_a_fault_planted_in_the_library_is_caught(problem, plant, trials, monkeypatch):
    assert coverage(problem=problem, trials=trials, seed=1)["sound"]["verdict"] == "holds"
    plant(monkeypatch)
    assert coverage(problem=problem, trials=trials, seed=1)["sound"]["verdict"] == "rejected"


def inverse_kl(r, c):
    def excess(p):
        return special.rel_entr(r, p) + special.rel_entr(1 - r, 1 - p) - c

    return optimize.brentq(excess, r, 1 - 1e-15, xtol=1e-15)


@pytest.mark.parametrize(
    ("method", "draws", "padding"), [("per-example", 5 * 251, 1), ("shared-kl", 5 * 3, 252 / 251)]
)
def test_n_the_draws_and_delta_are_exact(method, draws, padding):
    seen = []

    def recorded(outputs, y):
        seen.append(outputs[:, 0])
        return outputs[:, 0].sigmoid() / 4

    net, likelihood = linear(torch.tensor([[0.5]])).double(), pb.likelihoods.Bernoulli()
    bnn = pb.BNN(net, pb.priors.Gaussian(2.0), likelihood, init_scale=1.0)
    data, loss = (torch.ones(251, 1), torch.ones(251)), pb.losses.Bounded(recorded, 0, 1)
    found = pb.certify(bnn, data, loss=loss, delta=0.07, passes=5, mc_method=method, choices=3)

    # All inputs are equal, so each distinct output is one draw. The checks have other batch sizes.
    measured = {"per-example": (4 * 251, 251), "shared-kl": (84, 83)}[method]
    batches = [batch for batch in seen if len(batch) in measured]
    drawn = torch.cat(batches[: {"per-example": 2, "shared-kl": 15}[method]])
    assert (found.n, found.draws, len(drawn.unique()), len(drawn)) == (251, draws, draws, 5 * 251)
    mean = float(drawn.sigmoid().mean()) / 4
    kl = math.log(2) + (1 + 0.5**2) / 8 - 0.5
    risk = padding * inverse_kl(mean / padding, math.log(1 / 0.02) / draws)
    bound = inverse_kl(risk, (kl + math.log(2 * 3 * math.sqrt(251) / 0.05)) / 251)
    assert (found.empirical_risk, found.kl, found.bound) == pytest.approx(
        (mean, kl, bound), rel=1e-10
    )


def test_a_drawn_network_pays_for_its_candidates_and_counts_only_unseen_examples():
    x = torch.randn(200, 3, generator=stream(0))
    data, net = (x, x[:, 0] > 0), linear(torch.zeros(1, 3)).double()
    options = {"likelihood": pb.likelihoods.Bernoulli(), "epochs": 2, "progress": False}
    prior = pb.fit_prior(net, data, fraction=0.3, scale=0.5, **options)
    bnn = pb.BNN(net, prior, init_scale=0.25)
    found = pb.certify(bnn, data, predictor="draw", delta=0.1, choices=3, candidates=4)

    weights = found.network.weight.detach()
    log_p = torch.distributions.Normal(prior.state["weight"], 0.5).log_prob(weights).sum()
    log_ratio = float(bnn.posterior()["weight"].log_prob(weights).sum() - log_p)
    held_back = pb.split_indices(200, 0.3, 0)[1]
    error = float(((x.double() @ weights[0] > 0) != data[1])[held_back].double().mean())
    bound = inverse_kl(error, (log_ratio + math.log(2 * 3 * 4 * math.sqrt(140) / 0.1)) / 140)
    assert (found.n, found.delta_mc) == (140, 0)
    assert (found.empirical_risk, found.bound) == pytest.approx((error, bound), rel=1e-9)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRU(32, 8, batch_first=True), nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.cell(x)[1][0])


def dense():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.ReLU(), nn.Linear(8, 2))


def convolutional():
    return nn.Sequential(nn.Conv1d(2, 3, 3), nn.ReLU(), nn.Flatten(), nn.Linear(90, 2))


def low_rank(model):
    return AutoLowRankMultivariateNormal(model, rank=2)


@pytest.mark.parametrize(
    ("build", "prior", "guide", "has_kl"),
    [
        (dense, pb.priors.Gaussian(0.1, loc="init"), "mean-field", True),
        (dense, pb.priors.ScaleMixture(0.5, 0.3, 0.01), "auto-normal", True),
        (dense, pb.priors.Horseshoe(), "mean-field", True),
        (dense, pb.priors.Gaussian(0.1), low_rank, False),
        (dense, "fitted", "mean-field", True),
        (convolutional, pb.priors.Laplace(0.1), "mean-field", True),
        (Recurrent, pb.priors.StudentT(3, 0.1), "mean-field", True),
    ],
)
def test_memorised_random_labels_never_certify_below_chance(build, prior, guide, has_kl):
    with seeded(0):
        data, net = (torch.randn(60, 2, 32), torch.randint(2, (60,))), build()
    if prior == "fitted":
        prior = pb.fit_prior(net, data, fraction=0.3, scale=0.1, epochs=5, progress=False)
    bnn = pb.BNN(net, prior, guide=guide, init_scale=0.01)
    pb.fit(bnn, data, epochs=30, lr=0.1, kl_weight=1e-5, progress=False)
    for predictor in PREDICTORS if has_kl else ["draw"]:
        certificate = pb.certify(bnn, data, predictor=predictor, passes=3)
        assert certificate.empirical_risk < 0.1, "the labels must really be fitted"
        assert certificate.bound >= 0.5
        assert certificate.vacuous
