"""Prices, counts and durations, and tolerances in per cent."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn.linear_model import GammaRegressor

import pyro_pacbnn as pb
from pyro_pacbnn.errors import UsageError
from pyro_pacbnn.nets.committee import Committee
from pyro_pacbnn.stats.spread import spread_without_outliers
from pyro_pacbnn.training.committee_noise import _log_linear_fit
from pyro_pacbnn.workflow.skewed_targets import _best_knee

FITTED = 1500
pytestmark = pytest.mark.filterwarnings("ignore:.*Train for more epochs")


def table(rows=FITTED + 8000):
    random = np.random.default_rng(0)
    return pd.DataFrame(random.normal(size=(rows, 2)), columns=["size", "other"]), random


def fitted(x, y, **arguments):
    arguments = {"net": "committee:3,16", "epochs": 15, "independent": True} | arguments
    return pb.BNNRegressor([pb.claims.Coverage(0.9)], **arguments).fit(x[:FITTED], y[:FITTED])


def coverage_by_quarter(model, x, y, column):
    found = model.decide(x[FITTED:])
    is_held = y[FITTED:].between(found.low, found.high)
    return is_held.groupby(pd.qcut(x[column][FITTED:], 4, labels=False)).mean().to_numpy()


@pytest.fixture(scope="module")
def prices():
    x, random = table()
    y = 200 * np.exp(1.5 * x["size"] + 0.25 * random.normal(size=len(x)))
    return fitted(x, y, tolerance="30%"), x, y


def test_a_price_gets_positive_intervals_that_grow_with_it(prices):
    model, x, y = prices
    assert coverage_by_quarter(model, x, y, "size") == pytest.approx(0.9, abs=0.05)
    assert (model.decide(x).low >= 0).all()
    medians = 200 * np.exp(1.5 * x["size"])
    assert (model.predict(x) / medians - 1).abs().median() < 0.05
    assert "options={'transform': 'none'}" in model.notes_[-1]
    assert "rmse" not in model.history_ and model.history_.transformed_rmse.iloc[-1] < 0.5


def test_the_standard_deviation_and_the_posterior_are_in_the_users_unit(prices):
    model, x, y = prices
    predictions, std = model.predict(x, return_std=True)
    assert np.median(std / predictions) == pytest.approx(0.26, abs=0.05)
    encoded = torch.tensor(((x - x[:FITTED].mean()) / x[:FITTED].std()).to_numpy()[-2000:]).float()
    low, high = pb.predict(model.bnn_, encoded, draws=20).interval(0.9)
    assert y[-2000:].between(low.numpy(), high.numpy()).mean() == pytest.approx(0.9, abs=0.05)


def test_a_tolerance_in_per_cent_is_of_the_true_value(prices):
    model, x, y = prices
    certificate = model.certificate_
    assert "misses by more than 30% of the true value" in certificate.statement
    missed = ((model.predict(x) - y).abs() > 0.3 * y)[FITTED:].mean()
    assert certificate.empirical_risk == pytest.approx(missed, abs=0.05)
    assert missed < certificate.bound
    count = round(certificate.empirical_risk * certificate.n)
    assert certificate.bound == pytest.approx(
        stats.beta.ppf(0.975, count + 1, certificate.n - count)
    )


def test_a_saved_certificate_keeps_the_transform(prices, tmp_path):
    model, x, _ = prices
    pb.save(model.certificate_, tmp_path / "saved")
    again = pb.load_certificate(tmp_path / "saved").decide(x[:50])
    pd.testing.assert_frame_equal(again, model.certificate_.decide(x[:50]))


def test_the_noise_follows_a_column_that_the_prediction_does_not():
    x, random = table()
    y = 3 * x["size"] + np.exp(0.7 * x["other"]) * random.normal(size=len(x))
    model = fitted(x, y)
    assert "logarithmic" not in "".join(model.notes_)
    assert coverage_by_quarter(model, x, y, "other") == pytest.approx(0.9, abs=0.06)


@pytest.mark.parametrize("options", [{}, {"method": "pac-bayes", "prior_epochs": 30, "passes": 4}])
def test_another_network_learns_a_heavy_tail_too(options):
    x, random = table(3000)
    y = np.exp(2.5 * x["size"] + 0.1 * random.normal(size=len(x)))
    model = pb.BNNRegressor(net="mlp:16", epochs=30, options=options).fit(x[:FITTED], y[:FITTED])
    predictions = model.predict(x[FITTED:])
    assert (predictions >= 0).all()
    assert (predictions - y[FITTED:]).abs().median() < (y.median() - y).abs().median() / 3
    assert model.certificate_.bound < model.certificate_.trivial_risk


def test_the_counted_rows_shape_neither_the_transform_nor_the_tolerance():
    x, random = table(200)
    y = np.exp(x["size"] + 0.3 * random.normal(size=200))
    first = pb.data.split.split_indices(200, 0.5, 0)[0].numpy()
    others = y.where(y.index.isin(first), -1e4 * y)
    one, other = (fitted(x, target, net="committee:2,4", epochs=2) for target in (y, others))
    assert one.notes_ and np.array_equal(one.predict(x), other.predict(x))
    assert one.certificate_.loss_settings == other.certificate_.loss_settings
    # No interval reaches below 0, so none of those rows is covered.
    assert other.certificate_.claims[0].bound == 0
    assert "negative for 100 of the 100 counted" in str(other.certificate_)


@pytest.mark.parametrize(
    ("target", "is_transformed"),
    [
        (lambda size, random: random.lognormal(size, 0.3), True),
        (lambda size, random: random.poisson(np.exp(1 + size)), True),
        (lambda size, random: -random.lognormal(size, 0.3), True),
        (lambda size, random: random.normal(size, 1), False),
        (lambda size, random: random.normal(100 + 10 * size, 5), False),
        (lambda size, random: random.normal(20 + np.exp(size), 2), False),
    ],
)
def test_only_a_skewed_noise_gets_a_transform(target, is_transformed):
    x, random = table(500)
    y = torch.tensor(target(x["size"].to_numpy(), random)).double()
    knee = _best_knee(torch.tensor(x.to_numpy()), y, seed=0)
    assert (knee is not None) == is_transformed


@pytest.mark.parametrize("options", [{"transform": "none"}, {"cap": 4.0}])
def test_means_are_predicted_on_request_and_for_a_squared_error(options):
    x, random = table(FITTED)
    y = pd.Series(random.lognormal(0, 1, FITTED))
    model = pb.BNNRegressor(net="linear", epochs=30, options=options).fit(x, y)
    assert model.predict(x).mean() == pytest.approx(np.exp(0.5), rel=0.1)


def test_outliers_do_not_set_the_default_tolerance():
    clean = np.random.default_rng(0).normal(50, 10, 1000)
    assert spread_without_outliers(clean) == clean.std()
    assert spread_without_outliers(np.append(clean, [5e4, -1e9])) == clean.std()
    mostly_zeros = np.append(np.zeros(4000), clean)
    assert spread_without_outliers(mostly_zeros) == mostly_zeros.std()
    two_clusters = np.append(clean, 1000 + clean[:600])
    assert spread_without_outliers(two_clusters) == pytest.approx(two_clusters.std(), rel=0.1)

    y = np.append(clean, np.full(10, 5e4))
    x = np.random.default_rng(1).normal(size=(len(y), 2))
    for model in (pb.CertifiedRegressor(GammaRegressor()), pb.BNNRegressor(net="linear", epochs=1)):
        model.set_params(independent=True).fit(x, y)
        assert model.certificate_.loss_settings["tolerance"] == pytest.approx(5, abs=0.4)


def test_another_models_intervals_grow_under_a_tolerance_in_per_cent():
    x, random = table()
    y = 200 * np.exp(x["size"] + 0.2 * random.normal(size=len(x)))
    model = pb.CertifiedRegressor(GammaRegressor(alpha=0), pb.claims.Coverage(0.9), tolerance="25%")
    model.fit(x[:FITTED], y[:FITTED])
    assert coverage_by_quarter(model, x, y, "size") == pytest.approx(0.9, abs=0.05)
    assert model.certificate_.loss_settings == {"share": 0.25}


@pytest.mark.parametrize(
    "tolerance", ["0%", "100%", "-5%", "ten%", "nan%", "%", "5 dollars", 0, -1]
)
def test_a_tolerance_that_is_none_is_refused(tolerance):
    x, _ = table(40)
    with pytest.raises(UsageError, match="or a share of the true value below 100%"):
        pb.BNNRegressor(tolerance=tolerance).fit(x, x.sum(axis=1))


def test_a_relative_miss_has_a_finite_gradient_at_a_target_of_zero():
    outputs = torch.tensor([0.0, 1e20, 1e-30, 11.0], requires_grad=True)
    targets = torch.tensor([0.0, 0.0, 0.0, 10.0])
    loss = pb.losses.RelativeTolerance(0.2)
    assert loss(pb.likelihoods.Gaussian(), outputs, targets).tolist() == [0, 1, 1, 0]
    soft = loss.surrogate(pb.likelihoods.Gaussian(), outputs, targets, 0.0)
    gradient = torch.autograd.grad(soft.sum(), outputs)[0]
    assert gradient.isfinite().all() and gradient[3] > 0


def test_a_prediction_of_zero_has_no_width_under_a_tolerance_in_per_cent():
    random = np.random.default_rng(0)
    x = random.integers(0, 5, (1000, 1))
    y = 1e-9 * random.poisson(x[:, 0] + 1.5)
    options = {"loss": pb.losses.RelativeTolerance(0.1), "held_out": True, "independent": True}
    certificate = pb.certify(
        lambda x: 1e-9 * x[:, 0], (x, y), claims=pb.claims.Coverage(0.9), **options
    )
    found = certificate.decide(x)
    assert (found.high[x[:, 0] == 0] == 0).all()
    assert certificate.claims[0].bound < ((found.low <= y) & (y <= found.high)).mean() < 0.9
    assert "The prediction is 0 and the target is not" in str(certificate)
    assert "The target is 0 and the prediction is not" in str(certificate)


def test_a_series_that_has_been_positive_may_still_fall_below_zero():
    x, random = table(1500)
    x["size"] -= 6 * np.arange(1500) / 1500 * (np.arange(1500) > 1200)
    y = 5 + x["size"] + 0.1 * random.normal(size=1500)
    model = pb.BNNRegressor(net="linear", epochs=30, time="row-order", fraction=0.4)
    assert y[:600].min() > 0 > model.fit(x[:1200], y[:1200]).predict(x[1200:]).min()


def test_the_noise_takes_weights_that_are_mostly_zero():
    x, random = table(600)
    weights = np.arange(600) % 60 == 0
    model = pb.BNNRegressor(net="committee:2,4", epochs=2)
    model.fit(x, random.lognormal(x["size"]), sample_weight=weights.astype(float))
    assert np.isfinite(model.predict(x, return_std=True)).all()


def test_a_pickled_committee_from_before_the_noise_still_decides(tmp_path):
    x, _ = table(100)
    model = pb.BNNClassifier(net="committee:2,4", epochs=2).fit(x, x["size"] > 0)
    expected = model.certificate_.decide(x)
    for layer in model.certificate_.network.modules():
        if isinstance(layer, Committee):
            del layer.noise
    torch.save(model.certificate_, tmp_path / "old.pt")
    opened = pb.load_certificate(tmp_path / "old.pt", trusted=True)
    pd.testing.assert_frame_equal(opened.decide(x), expected)


def test_a_monitor_counts_a_drawn_networks_misses_by_the_certified_tolerance():
    x, random = table(900)
    y = pd.Series(random.lognormal(5 + x["size"], 0.2))
    options = {"predictor": "draw", "prior_epochs": 30}
    model = pb.BNNRegressor(net="linear", epochs=2, tolerance="40%", options=options)
    monitor = pb.Monitor(model.fit(x[:600], y[:600]).certificate_)
    halved = y[600:] / 2
    missed = ((model.predict(x[600:]) - halved).abs() > 0.4 * halved).mean()
    monitor.update(x[600:], halved)
    assert f"measured {missed:.1%} on 300" in str(monitor)


def test_the_noise_finds_its_one_feature_among_many():
    random = torch.Generator().manual_seed(0)
    features = torch.rand(1000, 400, generator=random).double()
    errors = torch.randn(1000, generator=random).abs() * (2 * features[:, 7]).exp()
    found = _log_linear_fit(features, errors, torch.ones(1000))
    assert found[7] == pytest.approx(2, abs=0.5) and found.norm() < 1.05 * found[7]
