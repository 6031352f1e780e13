"""A true sentence must not mislead."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import pyro_pacbnn as pb
from tests.support import blobs, fit_prior, mlp


def test_a_low_error_on_rare_positives_is_vacuous():
    data = torch.randn(1000, 4), (torch.arange(1000) < 30).long()
    net = mlp(outputs=2)
    bnn = pb.BNN(net, fit_prior(net, data, epochs=10, lr=0.05))
    certificate = pb.certify(bnn, data, passes=5)
    positives = float(data[1][pb.split_indices(1000, 0.5, 0)[1]].double().mean())
    assert certificate.bound < 0.15 and certificate.vacuous
    assert certificate.trivial_risk == pytest.approx(positives)
    assert f"constant answer is wrong about {100 * positives:.3g}% " in certificate.statement


def trivial(net, data, likelihood, loss):
    bnn = pb.BNN(net, likelihood=likelihood)
    return pb.certify(bnn, data, loss=loss, passes=1).trivial_risk


def test_the_best_constant_class():
    x, y = torch.randn(100, 4), torch.tensor([0] * 20 + [1] * 50 + [2] * 10 + [-1] * 20)
    likelihood = pb.likelihoods.Categorical(unknown_label=-1)
    assert trivial(mlp(), (x, y), likelihood, "zero-one") == pytest.approx(0.5)
    nll = trivial(mlp(), (x[:80], y[:80]), None, "nll")
    assert nll == pytest.approx(stats.entropy([20, 50, 10]), rel=1e-5)
    costs = torch.tensor([0.1, 0.1, 1.0])
    by_cost = pb.losses.Bounded(lambda outputs, y: costs[y] * (outputs.argmax(1) != y), 0, 1)
    assert trivial(mlp(), (x[:80], y[:80]), None, by_cost) == pytest.approx(7 / 80)
    labels = torch.stack([y == 0, y == 2, y != 2], 1)
    several = trivial(mlp(), (x, labels), pb.likelihoods.Bernoulli(), "zero-one")
    assert several == pytest.approx((0.2 + 0.1 + 0.1) / 3)


@pytest.mark.parametrize(
    ("loss", "by_hand"),
    [
        (pb.losses.Tolerance(0.3), lambda errors: abs(errors) > 0.3),
        (pb.losses.CappedSquaredError(0.5), lambda errors: np.minimum(errors**2, 0.5)),
        (pb.losses.ClippedSquaredError(0, 20), lambda errors: errors**2),
    ],
)
@pytest.mark.parametrize(("outputs", "noise"), [(1, 1.0), (2, "input")])
def test_the_best_constant_number(loss, by_hand, outputs, noise):
    y = np.random.default_rng(0).exponential(size=2000)
    best = by_hand(np.linspace(0, 3, 1501)[:, None] - y).mean(1).min()
    data = torch.randn(2000, 4), y
    found = trivial(mlp(outputs=outputs), data, pb.likelihoods.Gaussian(noise), loss)
    assert found == pytest.approx(best, rel=0.02)


def test_with_several_labels_the_sentence_is_about_labels():
    data = torch.randn(50, 6, 4), torch.randint(3, (50, 6))
    for loss in ("zero-one", "nll"):
        assert "labels" in pb.certify(pb.BNN(mlp()), data, loss=loss, passes=1).statement
        assert "label" not in pb.certify(pb.BNN(mlp()), blobs(), loss=loss, passes=1).statement


def test_the_logistic_certificate_compares_with_the_class_frequencies():
    bnn = pb.BNN(nn.Sequential(pb.NormClip(1.0), nn.Linear(4, 2)))
    certificate = pb.certify_logistic(bnn, (torch.randn(100, 4), torch.arange(100) < 10))
    assert certificate.trivial_risk == pytest.approx(-0.1 * math.log(0.1) - 0.9 * math.log(0.9))


def test_the_best_constant_is_searched_among_all_repeated_rows():
    y = torch.tensor([0.0] * 5000 + [1.0] * 5000 + [2.0] * 8000 + [3.0] * 5000)
    bnn = pb.BNN(nn.Linear(1, 1), likelihood=pb.likelihoods.Gaussian())
    for shift in range(4):  # Each puts the rows in another order.
        data = y[:, None] + shift, y
        certificate = pb.certify(bnn, data, loss=pb.losses.Tolerance(0.1), passes=1)
        assert certificate.trivial_risk == pytest.approx(15 / 23)


def test_each_target_gets_its_own_best_constant():
    skewed = torch.tensor([0.0] * 45 + [10.0 * k for k in range(1, 56)])
    bnn = pb.BNN(nn.Linear(1, 2), likelihood=pb.likelihoods.Gaussian())
    data = torch.arange(100.0)[:, None], torch.stack([skewed, -skewed], 1)
    certificate = pb.certify(bnn, data, loss=pb.losses.Tolerance(1), passes=1)
    assert certificate.trivial_risk == pytest.approx(0.55)
