"""A likelihood is any Pyro model of the outputs."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats
from torch import nn

import pyro_pacbnn as pb
from tests import support
from tests.support import blobs, built, counts, fit, line, mlp

PRIOR = pb.priors.Gaussian(1.0)
X, Y = line()


def linear(likelihood, outputs=1, **options):
    return pb.BNN(built(lambda: nn.Linear(2, outputs)), PRIOR, likelihood, **options)


def gumbel_by_hand(outputs):
    flips = [
        dist.transforms.AffineTransform(0.0, -1.0),
        dist.transforms.AffineTransform(outputs, 1),
    ]
    logs = dist.transforms.ExpTransform().inv
    return dist.TransformedDistribution(dist.Exponential(torch.ones_like(outputs)), [logs, *flips])


# name: (likelihood, the same in SciPy, how far a quantile's level may be off)
LAWS = {
    "Poisson": (pb.likelihoods.Poisson(), lambda o: stats.poisson(np.exp(o)), 0.02),
    "Student-t": (pb.likelihoods.StudentT(3, 0.5), lambda o: stats.t(3, o, 0.5), 0.02),
    "gamma": (lambda o: dist.Gamma(2.0, o.exp()), lambda o: stats.gamma(2, 0, np.exp(-o)), 1e-5),
    "torch's own": (
        lambda o: torch.distributions.Laplace(o, 2),
        lambda o: stats.laplace(o, 2),
        1e-5,
    ),
    "normal": (lambda o: dist.Normal(o, 2.0), lambda o: stats.norm(o, 2), 1e-5),
    "no mean": (gumbel_by_hand, stats.gumbel_r, 1e-5),
}


@pytest.mark.parametrize("name", LAWS)
def test_a_prediction_is_the_mixture_of_the_likelihoods_own_distributions(name):
    likelihood, reference, slack = LAWS[name]
    bnn = linear(likelihood, init_scale=0.3)
    prediction = pb.predict(bnn, X[:30], draws=5, batch_size=8)
    outputs = pb.predict(linear(pb.likelihoods.Gaussian(), init_scale=0.3), X[:30], draws=5)
    law, y = reference(outputs.draw_means.double().numpy()), np.arange(30) % 4 + 1.0
    log_density = law.logpmf if name == "Poisson" else law.logpdf
    assert prediction.log_likelihood(y).numpy() == pytest.approx(log_density(y), abs=1e-4)
    assert prediction.mean.numpy() == pytest.approx(law.mean().mean(0), abs=0.01)
    assert prediction.cdf(y).numpy() == pytest.approx(law.cdf(y).mean(0), abs=2 * slack)
    for level, end in zip((0.1, 0.9), prediction.interval(0.8), strict=True):
        assert (law.cdf(end.numpy()).mean(0) > level - slack).all()
        assert (law.cdf(end.numpy() - 1e-4).mean(0) < level + slack).all()
        assert name != "Poisson" or torch.equal(end, end.round())
    if name != "Poisson":
        flipped = prediction.rescaled(scale=-2, shift=1)
        assert flipped.quantile(0.1) == pytest.approx(1 - 2 * prediction.quantile(0.9), abs=1e-4)
        expected = log_density(y) - math.log(2)
        assert flipped.log_likelihood(1 - 2 * y).numpy() == pytest.approx(expected, abs=1e-4)


def test_poisson_regression_finds_its_coefficients_and_is_certified_on_the_rate(tmp_path):
    bnn, (x, y) = linear(pb.likelihoods.Poisson()), counts(2000)
    fit(bnn, (x, y), epochs=20)
    assert bnn.mean_weights()["weight"][0].tolist() == pytest.approx([0.5, -0.25], abs=0.05)
    miss, drawn = pb.losses.Tolerance(1.0), pb.predict(bnn, x, draws=100).draw_means
    certificate = pb.certify(bnn, (x, y), loss=miss, passes=20)
    assert certificate.empirical_risk == pytest.approx(
        ((drawn - y).abs() > 1).double().mean().item(), abs=0.005
    )
    own = pb.losses.Bounded(lambda outputs, y: ((outputs[:, 0].exp() - y).abs() > 1).double(), 0, 1)
    assert pb.certify(bnn, (x, y), loss=own, passes=20).empirical_risk == certificate.empirical_risk
    network = pb.certify(bnn, (x, y), loss=miss, predictor="draw").network
    torch.testing.assert_close(network(x), drawn.mean(0), rtol=0.3, atol=0)
    pb.save(bnn, tmp_path)
    pb.verify(certificate, pb.load(tmp_path, nn.Linear(2, 1)), (x, y))
    assert pb.evaluate(bnn, (x, y)).value.notna().all()
    assert pb.plots.predicted_against_observed(pb.predict(bnn, x[:20]), y[:20]).has_data()
    for form in ("paper", "corrected"):
        assert pb.gradient_bound(bnn, (x, y), form=form, draws=2).gap > 0
    with pytest.raises(pb.DataError, match=r"0\.5 is not a value that a Poisson"):
        fit(bnn, (x, torch.cat([y[1:], torch.tensor([0.5])])))


def test_student_t_is_not_swayed_by_outliers():
    y = Y + 30 * (torch.arange(200) % 10 == 0)
    robust, swayed = (
        linear(pb.likelihoods.StudentT(3, "learned")),
        linear(pb.likelihoods.Gaussian()),
    )
    for bnn in (robust, swayed):
        fit(bnn, (X, y), epochs=100)
    assert abs(robust.mean_weights()["bias"]) < 0.1 < 1 < swayed.mean_weights()["bias"]
    assert pb.certify(robust, (X, y), loss=pb.losses.Tolerance(1), passes=5).empirical_risk < 0.12


def test_class_weights_are_those_of_cross_entropy_and_raise_the_recall():
    logits, labels, weights = torch.randn(9, 3), torch.arange(9) % 3, torch.tensor([1.0, 0.0, 5.0])
    expected = nn.functional.cross_entropy(logits, labels, weights, reduction="none")
    found = pb.likelihoods.Categorical(class_weights=weights).log_prob(logits, labels)
    torch.testing.assert_close(-found, expected)
    rare, found = (line(1000, 1.0)[1] > 2.3).long(), []
    for weights in (None, [1, 20]):
        bnn = linear(pb.likelihoods.Bernoulli(class_weights=weights))
        fit(bnn, (line(1000)[0], rare), lr=0.1, epochs=20)
        found.append(pb.predict(bnn, line(1000)[0][rare == 1]).labels.double().mean().item())
    assert found[0] < 0.5 < 0.75 < found[1]
    with pytest.raises(pb.DataError, match="2 class weights for 3 classes"):
        fit(pb.BNN(mlp(), likelihood=pb.likelihoods.Categorical(class_weights=[1, 2])), blobs())


def test_a_latent_that_shapes_the_prediction_is_drawn_and_paid_for(tmp_path):
    def shifted(outputs):
        return dist.Normal(outputs + pyro.sample("shift", dist.Normal(0.0, 3.0)), 0.3)

    net, y = built(lambda: nn.Linear(2, 1, bias=False)), Y + 2
    bnn = pb.BNN(net, PRIOR, shifted)
    fit(bnn, (X, y), epochs=60, lr=0.1)
    loss, drawn = pb.losses.Tolerance(0.3), pb.predict(bnn, X, draws=400).draw_means
    certificate = pb.certify(bnn, (X, y), loss=loss, passes=200)
    assert certificate.kl == pb.kl(bnn).value > pb.kl(bnn).by_site["weight"] + 3
    assert certificate.empirical_risk == pytest.approx(
        ((drawn - y).abs() > 0.3).double().mean().item(), abs=0.01
    )
    one = pb.certify(bnn, (X, y), loss=loss, predictor="draw")
    assert one.empirical_risk == pytest.approx(
        ((one.network(X)[:, 0] - y).abs() > 0.3).double().mean().item()
    )
    pb.save(bnn, tmp_path)
    pb.verify(one, pb.load(tmp_path, net, likelihood=shifted), (X, y))
    with pytest.raises(pb.StorageError, match="pass likelihood="):
        pb.load(tmp_path, net)
    with pytest.raises(pb.StorageError, match="and the likelihood"):
        pb.load(tmp_path, net, likelihood=lambda o: dist.Laplace(shifted(o).loc, 0.3))


def test_a_categorical_or_bernoulli_result_means_classification():
    x, y = blobs()
    cases = [(support.with_latent_gain, 3, y), (lambda o: dist.Bernoulli(o.sigmoid()), 1, y == 0)]
    for likelihood, outputs, labels in cases:
        bnn = pb.BNN(mlp(outputs=outputs), PRIOR, likelihood)
        assert fit(bnn, (x, labels), epochs=40, lr=0.05).error.iloc[-1] < 0.2
        error = (
            (pb.predict(bnn, x, draws=200).draw_probs.argmax(-1) != labels).double().mean().item()
        )
        certificate = pb.certify(bnn, (x, labels), passes=100)
        assert certificate.empirical_risk == pytest.approx(error, abs=0.02)


class Shifted(pb.likelihoods.Likelihood):
    """It learns a shift of the mean, and keeps it in one of several places."""

    def __init__(self, place):
        super().__init__()
        self.place, self.kept, self.shift = place, 0.0, nn.Parameter(torch.zeros(()))

    def distribution(self, outputs):
        if self.place == "attribute" and self.training:
            self.kept = float(outputs.detach().mean())
        shift = {
            "parameter": lambda: self.shift,
            "pyro.param": lambda: pyro.param("shift", torch.zeros(())),
            "a number": lambda: float(self.shift.detach()),
            "rare inputs": lambda: (
                self.shift * (outputs.abs() > 1.1) if (outputs.abs() > 1.1).any() else 0.0
            ),
        }.get(self.place, lambda: self.kept)()
        return dist.Normal(outputs + shift, self.shift.exp())


@pytest.mark.parametrize(
    "place", ["parameter", "pyro.param", "a number", "rare inputs", "attribute"]
)
def test_what_is_fitted_outside_the_kl_must_not_reach_the_prediction(place):
    leaking, harmless = linear(Shifted(place)), linear(Shifted("nowhere"))
    for bnn in (leaking, harmless):
        fit(bnn, (X, Y), epochs=1)
    assert pb.certify(harmless, (X, Y), loss=pb.losses.Tolerance(1), passes=1).n == 200
    with pytest.raises(pb.CertificateError, match=r"shift|kept"):
        pb.certify(leaking, (X, Y), loss=pb.losses.Tolerance(1), passes=1)


def test_a_likelihood_that_is_replaced_is_honoured_and_not_certified():
    bnn = linear(pb.likelihoods.Gaussian())
    before = pb.predict(bnn, X).mean
    bnn.likelihood.distribution = lambda outputs: dist.Normal(outputs + 1, 1.0)
    torch.testing.assert_close(pb.predict(bnn, X).mean, before + 1)
    with pytest.raises(pb.CertificateError, match="replaced"):
        pb.certify(bnn, (X, Y), loss=pb.losses.Tolerance(1))


@pytest.mark.parametrize(
    ("likelihood", "cause"),
    [
        (nn.MSELoss(), "function from the outputs"),
        (pb.likelihoods.Poisson, "function from the outputs"),
        (lambda outputs: outputs.exp(), "must return a distribution"),
        (lambda outputs: dist.Normal(outputs.mean(), 1.0), "a row for each"),
    ],
)
def test_what_is_no_likelihood_is_named(likelihood, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        fit(linear(likelihood), (X, Y))


def test_a_likelihood_that_was_fitted_elsewhere_is_known(tmp_path):
    loss, trained, by_state = pb.losses.Tolerance(1), *(linear(Shifted("parameter")) for _ in "12")
    fit(trained, (X, Y), epochs=1)
    pb.save(trained, tmp_path)
    by_state.load_state_dict(trained.state_dict())
    with pytest.raises(pb.CertificateError, match="shift"):
        pb.certify(by_state, (X, Y), loss=loss, passes=1)
    for source in (trained, pb.load(tmp_path, nn.Linear(2, 1), likelihood=Shifted("parameter"))):
        with pytest.raises(pb.CertificateError, match="fitted on these examples"):
            pb.certify(linear(source.likelihood), (X, Y), loss=loss, passes=1)
        assert pb.certify(linear(source.likelihood), line(seed=1), loss=loss, passes=1).n == 200
    trained.likelihood.place = "nowhere"  # It now sets the noise alone.
    assert pb.certify(linear(trained.likelihood), (X, Y), loss=loss, passes=1).n == 200


def test_targets_that_the_likelihood_transforms_are_trained_on_and_never_scored():
    class InHundreds(pb.likelihoods.Gaussian):
        def targets(self, outputs, y):
            return super().targets(outputs, y / 100)

    bnn = linear(InHundreds(0.3))
    assert fit(bnn, (X, 100 * Y), epochs=40, lr=0.1).rmse.iloc[-1] < 0.4
    for use in (pb.evaluate, pb.certify, pb.to_arviz):
        with pytest.raises(pb.DataError, match="Transform the data"):
            use(bnn, (X, 100 * Y))


def test_what_shapes_only_the_outputs_is_paid_for_since_a_loss_may_read_them():
    def volatility(outputs):
        return dist.Normal(torch.zeros(outputs.shape), outputs.exp())

    loss = pb.losses.Bounded(lambda outputs, y: (y.abs() > outputs[:, 0].exp()).double(), 0, 1)
    random, point = linear(volatility), pb.BNN(nn.Linear(2, 1), None, volatility)
    for bnn in (random, point):
        fit(bnn, (X, Y), epochs=1)
    assert pb.certify(random, (X, Y), loss=loss, passes=1).kl == pb.kl(random).value > 5
    with pytest.raises(pb.CertificateError, match="deterministic values"):
        pb.certify(point, (X, Y), loss=loss, passes=1)
