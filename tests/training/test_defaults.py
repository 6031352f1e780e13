"""What `fit` does when it is told nothing, and what it says when that goes badly."""

import warnings

import pytest
import torch
from torch import nn

import pyro_pacbnn as pb
from pyro_pacbnn.cli.flags import Flags
from pyro_pacbnn.training.defaults import default_epochs
from pyro_pacbnn.vocabulary import speaking
from tests.support import Function, blobs, fit, fit_prior, line, mlp

LEARNED = pb.likelihoods.Gaussian("learned")


def said(function, *arguments, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(*arguments, **options)
    return " ".join(str(w.message) for w in caught if w.category is pb.TrainingWarning)


@pytest.mark.parametrize(
    "train", [pb.fit_prior, lambda net, data, **k: pb.fit(pb.BNN(net), data, **k)]
)
def test_advice_points_at_the_line_of_the_caller(train):
    with pytest.warns(pb.TrainingWarning) as caught:
        train(nn.Sequential(mlp(), nn.Softmax(-1)), blobs(), epochs=1, progress=False)
    assert {w.filename for w in caught if w.category is pb.TrainingWarning} == {__file__}


def test_the_default_prior_follows_the_fan_in():
    scales = pb.diagnostics.layers(pb.BNN(mlp(features=9, hidden=100)))["prior_scale"]
    assert [*scales] == pytest.approx([1.0, 1.0, 0.3, 0.3])


def test_all_defaults_learn_digits_without_a_warning():
    digits, bnn = pb.load_dataset("digits"), pb.BNN(pb.nets.mlp(64, 10))
    assert not said(fit, bnn, digits.train)
    assert pb.metrics.accuracy(pb.predict(bnn, digits.test[0]).probs, digits.test[1]) >= 0.95


def test_all_defaults_learn_a_sine_without_a_warning():
    x = 10 * torch.rand(750, 1)
    x, y = ((part - part.mean()) / part.std() for part in (x, x[:, 0].sin()))
    bnn = pb.BNN(pb.nets.mlp(1, 1), likelihood=LEARNED)
    assert not said(fit, bnn, (x, y))
    assert pb.metrics.rmse(pb.predict(bnn, x).mean, y) <= 0.05


@pytest.mark.parametrize("guide", ["mean-field", "auto-normal"])
def test_a_half_cauchy_latent_is_kept_about_as_wide_as_its_prior(guide):
    bnn = pb.BNN(mlp(), pb.priors.Horseshoe(), guide=guide, init_scale=2.0)
    fit(bnn, blobs(), epochs=1)
    scales = {name: scale.max().item() for name, (_, scale) in bnn.variational.normals().items()}
    assert scales["0.weight__lambda"] == pytest.approx(1.5) and scales["0.weight__z"] > 1.6


def test_the_horseshoe_learns_sparse_data():
    x = torch.randn(1000, 30)
    y = x[:, 0].tanh() + 0.5 * x[:, 1] * x[:, 2] + 0.3 * torch.randn(1000)
    bnn = pb.BNN(pb.nets.mlp(30, 1, hidden=(30,)), pb.priors.Horseshoe(), LEARNED)
    fit(bnn, (x[:500], y[:500]), epochs=250)
    assert pb.metrics.rmse(pb.predict(bnn, x[500:]).mean, y[500:]) < 0.6 * y.std()


@pytest.mark.parametrize(
    ("hidden", "steps_in_epoch", "epochs"),
    [(8, 12, 500), (8, 1, 2000), (8, 5000, 20), (10_000, 10, 300), (100_000, 10, 150)],
)
def test_the_default_length_follows_the_data_and_the_network(hidden, steps_in_epoch, epochs):
    assert default_epochs(pb.BNN(mlp(hidden=hidden)), steps_in_epoch) == epochs


def test_a_run_of_default_length_resumes_to_the_same_end(tmp_path, monkeypatch):
    def stop(_, row):
        if row["epoch"] == 70:
            raise KeyboardInterrupt

    monkeypatch.setattr("pyro_pacbnn.training.defaults._MOST_EPOCHS", 120)
    whole, broken, options = pb.BNN(mlp()), pb.BNN(mlp()), {"checkpoint": tmp_path / "c"}
    fit(whole, blobs())
    with pytest.raises(KeyboardInterrupt):
        fit(pb.BNN(mlp()), blobs(), callback=stop, **options)
    assert len(fit(broken, blobs(), resume=True, **options)) == 120
    assert torch.equal(broken.variational.loc, whole.variational.loc)


@pytest.mark.parametrize("epochs", [1, 3])
def test_a_short_run_says_that_the_loss_was_still_falling(epochs):
    digits = pb.load_dataset("digits")
    assert "more epochs" in said(fit, pb.BNN(pb.nets.mlp(64, 10)), digits.train, epochs=epochs)


def test_a_model_that_learned_nothing_says_so():
    tight = pb.priors.Gaussian(0.001)
    assert "constant" in said(fit, pb.BNN(mlp(), tight), blobs(), epochs=50)
    assert "constant" in said(fit, pb.BNN(mlp(2, 8, 1), tight, LEARNED), line(), epochs=50)


def test_the_command_names_a_narrow_prior_and_no_option_that_it_lacks():
    with speaking(Flags()):
        advice = said(fit, pb.BNN(mlp(), pb.priors.Gaussian(0.001)), blobs(), epochs=50)
    assert "widen the prior" in advice
    assert "kl_weight" not in advice


def test_a_fit_that_the_kl_holds_back_names_the_option_that_frees_it():
    def advice(**options):
        return said(fit, pb.BNN(mlp(), pb.priors.Gaussian(0.3)), blobs(40), epochs=150, **options)

    assert 'hold the fit back. For a more accurate model pass kl_weight="auto"' in advice()
    assert not advice(kl_weight=0.01)


def test_a_rare_class_that_is_never_predicted_is_not_nothing():
    x = torch.randn(4000, 4)
    y = (torch.rand(4000) < 0.2 * (x[:, 0] > 0.5)).long()
    assert not said(fit, pb.BNN(mlp(outputs=2)), (x, y), epochs=15)


@pytest.mark.parametrize(
    ("end", "outputs", "word"),
    [
        (nn.Softmax(1), 3, "softmax"),
        (Function(lambda x: x.softmax(-1).view(len(x), -1)), 3, "softmax"),
        (Function(lambda x: x.sigmoid().squeeze(1)), 1, "sigmoid"),
        (nn.LogSoftmax(1), 3, None),
    ],
)
def test_a_network_that_ends_in_probabilities_is_named(end, outputs, word):
    net, data = nn.Sequential(mlp(outputs=outputs), end), blobs(classes=max(2, outputs))
    likelihood = pb.likelihoods.Bernoulli() if outputs == 1 else None
    for message in (
        said(fit, pb.BNN(net, likelihood=likelihood), data, epochs=1),
        said(fit_prior, net, data, likelihood=likelihood, epochs=1),
        said(fit_prior, net, data, likelihood=likelihood, epochs=1, bayesian=True),
    ):
        assert f"ends in a {word}" in message if word else "ends in" not in message


@pytest.mark.parametrize("unit", [1e5, 1e-4])
def test_values_far_from_unit_scale_are_named(unit):
    (x, y), net = line(), pb.nets.mlp(2, 1, hidden=(8,))
    message = said(fit, pb.BNN(net, likelihood=LEARNED), (x, unit * (y + 4)), epochs=30)
    assert "targets are far" in message and "inputs are far" not in message
    message = said(fit, pb.BNN(net, likelihood=LEARNED), (unit * x, y), epochs=30)
    assert "inputs are far" in message and "targets are far" not in message
    assert "targets are far" in said(fit_prior, net, (x, unit * y), likelihood=LEARNED, epochs=9)


def test_a_network_that_scales_for_itself_is_left_alone():
    x, y = line(800)
    scaled = [Function(lambda x: x / 255), mlp(2, 8, 1), Function(lambda y: 1e4 * y + 1e5)]
    bnn = pb.BNN(nn.Sequential(*scaled), likelihood=pb.likelihoods.Gaussian(3e3))
    assert not said(fit, bnn, (255 * x, 1e4 * y + 1e5), epochs=60)
