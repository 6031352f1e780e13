import json
import math

import numpy as np
import pytest
import torch
from pyro.infer.autoguide import AutoLowRankMultivariateNormal
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pyro_pacbnn as pb
from pyro_pacbnn._random import seeded
from pyro_pacbnn.paper.estimates.logistic import class_constant

BOUNDED_CONSTANT = (1 + math.sqrt(2)) ** 2 / 8


@pytest.fixture(autouse=True)
def _fixed_draws():
    with seeded(0):
        yield


def classes(n=300, k=3, distance=1.5):
    y = torch.randint(k, (n,))
    return 0.5 * torch.randn(n, 4) + distance * torch.eye(4)[y], y


def clipped(k=3, **options):
    return nn.Sequential(pb.NormClip(2.0), nn.Linear(4, k, **options))


def moments(bnn):
    posterior = bnn.posterior().values()
    return (
        torch.column_stack([getattr(q, a) for q in posterior]).double() for a in ("loc", "scale")
    )


def test_the_three_forms_are_their_formulas():
    x, y = classes()
    bnn, m = pb.BNN(nn.Linear(4, 3), pb.priors.Gaussian(0.2), init_scale=0.1), 7000
    by_class = [
        np.c_[x[y == label].double(), np.ones(int((y == label).sum()))] for label in range(3)
    ]
    c0 = 2 * max(np.linalg.norm(np.cov(rows.T), 2) for rows in by_class)
    c0 += max(np.square(rows.mean(0)).sum() for rows in by_class)
    kl, (mean, scale) = pb.kl(bnn).value, moments(bnn)
    square_norm = float((mean - mean.mean(0)).square().sum() + 2 / 3 * scale.square().sum())
    terms = {
        "paper": lambda lam: 15 * math.log(2) + math.log(20),
        "corrected": lambda lam: -7.5 * np.log(1 - 2 * c0 * (0.2 * lam) ** 2 / m) + math.log(1280),
        "any-prior": lambda lam: c0 * lam**2 * square_norm / m + math.log(1280),
    }
    for form, term in terms.items():
        estimate = pb.logistic_bound(bnn, (x, y), form=form, train_size=m)
        lams = estimate.curve["lam"].to_numpy()
        assert list(estimate.curve["gap"]) == pytest.approx((term(lams) + kl) / lams, rel=1e-3)
        if form == "paper":
            assert estimate.lam == pytest.approx(math.sqrt(m / 16) / 0.2)
        else:
            assert lams[0] < estimate.lam < lams[-1]
        assert str(estimate).startswith("Estimate, not a guarantee: Corollary 1")


def test_the_printed_form_warns_when_the_classes_are_far_from_the_origin():
    bnn = pb.BNN(nn.Linear(4, 3))
    assert "can fail" in str(pb.logistic_bound(bnn, classes(distance=100)))
    assert "can fail" not in str(pb.logistic_bound(bnn, classes(distance=1)))


def true_term(losses, t):
    """log E exp(t (L - loss)), the log-partition term of one example."""
    return float(t * losses.mean() + (-t * losses).logsumexp(0) - math.log(len(losses)))


def test_both_constants_bound_the_true_term_on_random_problems():
    closest = 0
    for trial in range(200):
        k, d = 2 + trial % 3, 1 + trial % 4
        weights = torch.randn(k, d).double() * 10 ** (trial % 5 / 2 - 1)
        square_norm = float((weights - weights.mean(0)).square().sum())
        means, y = torch.randn(k, d).double() * (trial % 7), torch.randint(k, (2000,))
        x = means[y] + torch.randn(2000, d)
        for inputs, c0 in [
            (x, class_constant(1, float(means.norm(dim=1).max()))),
            (x / x.norm(dim=1, keepdim=True), BOUNDED_CONSTANT),
        ]:
            losses = nn.functional.cross_entropy(inputs @ weights.T, y, reduction="none")
            ratios = [true_term(losses, t) / (c0 * t**2 * square_norm) for t in (0.01, 1)]
            closest = max(closest, *ratios)
    assert 0.25 < closest <= 1


@pytest.mark.parametrize("likelihood", [pb.likelihoods.Categorical(), pb.likelihoods.Bernoulli()])
def test_the_certificate_is_its_formula_and_covers_the_sampled_nll(likelihood):
    binary = isinstance(likelihood, pb.likelihoods.Bernoulli)
    x, y = classes(k=2 if binary else 3)
    bnn = pb.BNN(clipped(1 if binary else 3), pb.priors.Gaussian(1.0), likelihood, init_scale=0.3)
    certificate = pb.certify_logistic(bnn, (x, y), delta=0.1, choices=5)

    mean, scale = moments(bnn)
    inputs = torch.column_stack([x.renorm(2, 0, 2.0), torch.ones(300)]).double()
    draws = mean + scale * torch.randn(2000, *mean.shape)
    nll = -likelihood.log_prob((inputs @ draws.mT).flatten(0, 1), y.repeat(2000)).mean()
    assert nll < certificate.empirical_risk_bound < nll + 0.2

    if binary:
        square_norm = float(mean.square().sum() + scale.square().sum()) / 2
    else:
        square_norm = float((mean - mean.mean(0)).square().sum() + 2 / 3 * scale.square().sum())
    slope = BOUNDED_CONSTANT * (2**2 + 1) * square_norm / 300
    cost, lam = pb.kl(bnn).value + math.log(64 * 5 / 0.1), certificate.lam
    assert certificate.gap == pytest.approx(slope * lam + cost / lam, rel=1e-4)
    assert certificate.gap <= 1.01 * 2 * math.sqrt(slope * cost)
    assert certificate.bound == pytest.approx(certificate.empirical_risk_bound + certificate.gap)
    assert (certificate.n, certificate.radius) == (300, 2)
    assert certificate.vacuous
    assert "vacuous" in str(certificate)
    assert json.loads(json.dumps(certificate.to_dict()))["bound"] == certificate.bound


def test_a_trained_model_gets_a_bound_below_guessing_that_holds_on_new_data():
    data, (x, y) = classes(40_000), classes(5000)  # it takes this many: the bound is loose
    bnn = pb.BNN(clipped(), pb.priors.Gaussian(1.0))
    pb.fit(bnn, data, epochs=2, batch_size=2000, lr=0.1, progress=False)
    certificate = pb.certify_logistic(bnn, data)
    with torch.no_grad():
        test_nll = np.mean([nn.functional.cross_entropy(bnn(x), y) for _ in range(10)])
    assert test_nll < certificate.bound < math.log(3)
    assert pb.certify_logistic(bnn, (data[0].flip(0), data[1].flip(0))) == certificate


def test_a_fitted_priors_examples_do_not_count_and_cannot_be_passed_alone():
    x, y = classes()
    prior = pb.fit_prior(clipped(), (x, y), fraction=0.6, scale=0.1, epochs=1, progress=False)
    bnn = pb.BNN(clipped(), prior)
    assert pb.certify_logistic(bnn, (x, y)).n == 120
    with pytest.raises(pb.CertificateError, match="held back"):
        pb.certify_logistic(bnn, (x[:150], y[:150]))


def test_norm_clip_shrinks_only_what_is_too_long():
    x = torch.tensor([[0.0, 0.0], [0.6, 0.8], [30.0, 40.0]]).view(3, 1, 2)
    expected = torch.tensor([[0.0, 0.0], [0.6, 0.8], [1.2, 1.6]]).view(3, 1, 2)
    torch.testing.assert_close(pb.NormClip(2)(x), expected)
    with pytest.raises(ValueError, match="radius"):
        pb.NormClip(0)


def test_an_input_that_a_global_hook_pushes_above_the_radius_is_refused():
    def double_the_clip(layer, inputs, outputs):
        return 2 * outputs if isinstance(layer, pb.NormClip) else None

    with (
        nn.modules.module.register_module_forward_hook(double_the_clip),
        pytest.raises(pb.CertificateError, match="above its radius"),
    ):
        pb.certify_logistic(pb.BNN(clipped()), classes())


def test_misuse_is_refused():
    x, y = classes()
    hooked, doubled = clipped(), clipped()
    hooked[1].register_forward_hook(lambda _, inputs, outputs: 2 * outputs)
    doubled[0].register_forward_hook(lambda _, inputs, outputs: 2 * outputs)
    on_rare_inputs = clipped()
    on_rare_inputs.register_forward_hook(lambda _, inputs, outputs: outputs + (inputs[0] > 9).any())
    widened, fitted_bias = (
        pb.BNN(clipped()),
        pb.BNN(clipped(), {"*bias": None, "*": pb.priors.Gaussian(1)}),
    )
    widened.net[0].radius += 1
    fitted_bias.net[1].bias.data += 1
    for bnn, message in [
        (pb.BNN(nn.Linear(4, 3)), "NormClip"),
        (pb.BNN(nn.Sequential(nn.Linear(4, 4), *clipped())), "no other random weights"),
        (pb.BNN(nn.Sequential(pb.nets.GaussianNoise(0.1), *clipped())), "noise of its own"),
        (pb.BNN(clipped(), guide=AutoLowRankMultivariateNormal), "independent Gaussian"),
        (pb.BNN(clipped(1), likelihood=pb.likelihoods.Gaussian()), "categorical likelihood"),
        (pb.BNN(clipped(), likelihood=pb.likelihoods.Categorical(unknown_label=-1)), "infinite"),
        (pb.BNN(hooked), "hooks"),
        (pb.BNN(doubled), "hooks"),
        (pb.BNN(on_rare_inputs), "hooks"),
        (widened, r"\(0.radius\)"),
        (fitted_bias, "changed after"),
    ]:
        with pytest.raises(pb.CertificateError, match=message):
            pb.certify_logistic(bnn, (x, y))
    with pytest.raises(pb.CertificateError, match="drops its last batch"):
        pb.certify_logistic(pb.BNN(clipped()), DataLoader(TensorDataset(x, y), 7, drop_last=True))
    with pytest.raises(pb.CertificateError, match="any-prior"):
        pb.logistic_bound(pb.BNN(clipped(), pb.priors.Laplace(0.1)), (x, y))
