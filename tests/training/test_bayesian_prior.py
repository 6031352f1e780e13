"""`fit_prior(bayesian=True)`: the posterior of the first part is the prior of the second."""

import pickle
from dataclasses import replace

import pytest
import torch
from torch import nn

import pyro_pacbnn as pb
from tests.support import (
    Tied,
    blobs,
    fit,
    fit_prior,
    layer_scale,
    line,
    mlp,
    normalised_mlp,
    same_state,
    with_latent_noise,
)

DATA = blobs(160)


def quick(net=None, data=DATA, **options):
    return fit_prior(net or mlp(), data, bayesian=True, **{"epochs": 6} | options)


def test_both_steps_match_the_conjugate_posterior():
    x = torch.eye(2)[torch.arange(400) % 10 // 9]  # Orthogonal columns, one of them rare.
    y = x @ torch.tensor([1.0, -2.0]) + 0.5 * torch.randn(400)

    def exact(rows):
        precision = 1 / 0.3**2 + x[rows].sum(0) / 0.25
        return x[rows].T @ y[rows] / 0.25 / precision, precision**-0.5

    net, noise = nn.Linear(2, 1, bias=False), pb.likelihoods.Gaussian(0.5)
    options = {"prior": pb.priors.Gaussian(0.3), "kl_weight": 1.0, "likelihood": noise}
    bnn = pb.BNN(net, quick(net, (x, y), epochs=500, **options))
    for rows in (pb.split_indices(400, 0.5, 0)[0], torch.arange(400)):
        (mean, scale), found = exact(rows), bnn.posterior()["weight"]
        assert ((found.mean[0] - mean).abs() < 0.3 * scale).all()
        assert found.stddev[0] == pytest.approx(scale, rel=0.1)
        if len(rows) < 400:
            fit(bnn, (x, y), epochs=500)  # Counting the first part again would be too narrow.


@pytest.mark.parametrize("guide", ["mean-field", "auto-normal"])
@pytest.mark.parametrize(
    ("net", "prior"),
    [
        (mlp, None),
        (normalised_mlp, layer_scale),
        (Tied, pb.priors.Horseshoe()),
        (mlp, {"2.*": pb.priors.Laplace(0.5), "*": None}),
    ],
)
def test_the_guide_starts_at_the_prior_and_all_survives_a_save(net, prior, guide, tmp_path):
    bnn = pb.BNN(net(), quick(net(), prior=prior, kl_weight=0.1), guide=guide)
    assert pb.kl(bnn).value == pytest.approx(0, abs=1e-6)
    fit(bnn, DATA, epochs=2, objective="certificate")
    certificate = pb.certify(bnn, DATA, passes=1)
    assert certificate.n == 80 and certificate.kl > 0
    pb.save(bnn, tmp_path)
    loaded = pb.load(tmp_path, net())
    assert pb.certify(loaded, DATA, passes=1) == certificate
    assert same_state(pickle.loads(pickle.dumps(loaded.prior)).scales, bnn.prior.scales)


def test_nothing_is_learned_from_the_second_part():
    x, y = line(200)
    other = y.index_fill(0, pb.split_indices(200, 0.5, 0)[1], 9.0)
    options = {"likelihood": pb.likelihoods.Gaussian("learned")}
    first, second = (quick(mlp(2, 8, 1), (x, targets), **options) for targets in (y, other))
    assert same_state(first.state, second.state) and same_state(first.scales, second.scales)
    assert first.likelihood.log_scale == second.likelihood.log_scale


def test_the_noise_is_that_of_new_rows_and_not_of_the_fitted_ones():
    def coverage(prior):
        return pb.metrics.coverage(*pb.predict(pb.BNN(net, prior), x[200:]).interval(0.9), y[200:])

    x, net = torch.randn(2200, 30), pb.nets.mlp(30, 1)
    y = x[:, 0] + 0.5 * torch.randn(2200)
    options = {"epochs": 300, "likelihood": pb.likelihoods.Gaussian("learned")}
    prior, light = (quick(net, (x[:200], y[:200]), kl_weight=w, **options) for w in (None, 0.01))
    assert coverage(light) < 0.7 and coverage(prior) > 0.85
    assert prior.likelihood.log_scale.exp() < y.std()
    scored = prior.history.dropna(subset="validation_nll").set_index("kl_weight")
    assert prior.history["kl_weight"].iloc[-1] == scored["validation_nll"].idxmin()


@pytest.mark.parametrize("steps", [2, 5, 7])
def test_a_run_resumes_from_any_stage(steps, tmp_path):
    def stop_after(x):
        if not next(budget):
            raise KeyboardInterrupt
        return x

    budget, options = iter(range(steps, -1, -1)), {"checkpoint": tmp_path / "c.st", "epochs": 8}
    with pytest.raises(KeyboardInterrupt):
        quick(augment=stop_after, **options)
    whole, resumed = quick(epochs=8), quick(resume=True, **options)
    assert same_state(whole.state, resumed.state) and same_state(whole.scales, resumed.scales)
    with pytest.raises(pb.StorageError, match="exists"):
        quick(**options)


def test_scales_from_elsewhere_get_no_certificate():
    prior = quick(kl_weight=1.0)
    point = fit_prior(mlp(), DATA, epochs=1)
    doubled = {name: 2 * scale for name, scale in prior.scales.items()}
    for edited in (replace(prior, scales=doubled), replace(point, scales=prior.scales)):
        with pytest.raises(pb.CertificateError, match="not the ones that fit_prior returned"):
            pb.certify(pb.BNN(mlp(), edited), DATA)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"scale": 0.1}, "in place of scale"),
        ({"bayesian": False, "kl_weight": 0.1}, "pass bayesian=True"),
        ({"prior": pb.priors.Gaussian(0.1, "pretrained")}, "fresh initialisation"),
        ({"prior": {"*": None}}, "some weights random"),
        ({"likelihood": with_latent_noise}, "would lose that of"),
    ],
)
def test_options_that_do_not_go_together_are_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        fit_prior(mlp(2, 8, 1), line(), **{"bayesian": True} | options)
