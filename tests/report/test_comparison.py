"""`compare`, against closed forms and against the calls that it stands for."""

import pickle

import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from pyro.infer.autoguide import AutoDelta, AutoMultivariateNormal
from torch import nn
from torch.distributions import MultivariateNormal, Normal, kl_divergence

import pyro_pacbnn as pb
from tests import support
from tests.support import blobs, built, fit, fit_prior, line, mlp, same_state, state_of

pytestmark = pytest.mark.usefixtures("few_draws")

DATA, TEST = blobs(), blobs(60, seed=1)
QUICK = {"epochs": 30, "draws": 30, "progress": False, "device": "cpu"}


def broken(site):
    raise KeyError("scale")


PRIORS = {
    "narrow": pb.priors.Gaussian(0.01),
    "broken": broken,
    "learned": pb.priors.Gaussian("learned"),
    "centred": support.layer_scale,
}


@pytest.fixture(scope="module")
def table():
    return pb.compare(mlp(), DATA, priors=PRIORS, test=TEST, delta=0.04, seed=3, **QUICK)


def test_a_row_is_what_the_single_calls_give(table):
    bnn = pb.BNN(mlp(), PRIORS["learned"], seed=3)
    fit(bnn, DATA, epochs=30, seed=3)
    assert same_state(state_of(bnn), state_of(table.models["learned"]))
    row = table.loc["learned"]
    assert (row.kl, row.prior_price) == (pb.kl(bnn).value, pb.kl(bnn).prior_price)
    prediction = pb.predict(bnn, TEST[0], draws=30, seed=3)
    assert row.test_error == pytest.approx(1 - pb.metrics.accuracy(prediction.probs, TEST[1]))
    loo = pb.diagnostics.loo(bnn, DATA, draws=30, seed=3)
    assert (row.loo, row.loo_verdict) == (loo.elpd, loo.verdict)
    for column, form in {"estimate": "paper", "corrected_estimate": "corrected"}.items():
        estimate = pb.gradient_bound(bnn, TEST, form=form, draws=20, train_size=120, seed=3)
        assert row[column] == pytest.approx(estimate.gap, rel=1e-4)


def test_each_row_pays_for_the_choice_even_if_it_fails(table):
    assert [*table.predictor.dropna()] == ["gibbs", "gibbs", "draw"]
    for name, certificate in table.certificates.items():
        assert certificate.delta == 0.01 and certificate.bound == table.certificate[name]
        assert pb.verify(certificate, table.models[name], DATA)
    assert table.certificates["learned"].proof.delta_mc < 0.01


def test_a_picked_certificate_states_the_confidence_of_the_whole_table(table):
    picked = table.certificates[table.certificate.idxmin()]
    stored = pb.Certificate.from_dict(picked.to_dict())
    assert stored.statement.startswith("With 96% confidence") and stored == picked
    assert "each of 4 models" in str(stored) and "not the best" not in str(stored)


def test_what_has_fitted_rows_for_free_gets_no_figures_on_them():
    plain = pb.baselines.maximum_likelihood(mlp())
    fit(plain, DATA, epochs=2)
    models = {
        "points": pb.BNN(mlp(), {"0": None, "*": pb.priors.Gaussian(0.3)}),
        "centred": pb.BNN(plain.network(), pb.priors.Gaussian(0.03, loc="pretrained")),
        "peeked": pb.BNN(mlp()),
    }
    for name, bnn in models.items():
        fit(bnn, TEST if name == "peeked" else DATA, epochs=2)
    table = pb.compare(None, DATA, models=models, test=TEST, **QUICK)
    for column in ("elbo", "evidence_bound", "loo"):
        assert table[column].isna().tolist() == [True, True, False]
    assert table.test_error.isna().tolist() == [False, False, True]
    assert "trained on some of the test examples" in table.note["peeked"]


def test_a_prior_that_fails_says_why_and_advice_goes_in_the_note(table):
    assert [*table.index] == [*PRIORS] and "broken" not in table.models
    assert table.loc["broken"].drop("note").isna().all()
    assert "No model" in table.note["broken"] and "scale" in table.note["broken"]
    assert "constant answer" in table.note["narrow"]


def test_the_models_stay_with_a_sorted_table_and_its_plot_has_every_row(table):
    assert table.sort_values("elbo").models is table.models
    assert pickle.loads(pickle.dumps(table.elbo)).equals(table.elbo)
    ax = pb.plots.comparison(table.rename({"narrow": "$a$"}), ax=Figure().subplots())
    assert [label.get_text() for label in ax.get_yticklabels()] == [r"\$a\$", *[*PRIORS][1:]]
    assert ax.lines[0].get_xdata()[2] == table.elbo["learned"]
    assert [text.get_text() for text in ax.texts] == ["none"]
    with pytest.raises(ValueError, match="column must be one of"):
        pb.plots.comparison(table, "note")


def test_the_bounds_on_the_evidence_are_those_of_a_conjugate_regression():
    x = torch.randn(60, 2) @ torch.tensor([[1.0, 0.8], [0.0, 0.6]])
    y = x @ torch.tensor([1.0, -1.0]) + 0.5 * torch.randn(60)
    table = pb.compare(
        built(lambda: nn.Linear(2, 1, bias=False)),
        (x, y),
        priors={"unit": pb.priors.Gaussian(1.0)},
        guides={"factorised": "mean-field", "full": AutoMultivariateNormal, "point": AutoDelta},
        likelihood=pb.likelihoods.Gaussian(0.5),
        **QUICK | {"epochs": 300, "draws": 120},
    )
    evidence = MultivariateNormal(0 * y, x @ x.T + 0.25 * torch.eye(60)).log_prob(y).item()
    full, factorised, point = (table.loc[f"unit, {g}"] for g in ("full", "factorised", "point"))
    assert (full.elbo, full.evidence_bound) == pytest.approx((evidence, evidence), abs=0.1)
    assert "can be trusted" in full.loo_verdict

    q = table.models["unit, factorised"].posterior()["weight"]
    squares = (y - x @ q.mean[0]).square() + x.square() @ q.variance[0]
    fit_term = (Normal(0.0, 0.5).log_prob(0 * y) - squares / (2 * 0.25)).sum()
    exact = fit_term - kl_divergence(Normal(q.mean, q.stddev), Normal(0.0, 1.0)).sum()
    assert factorised.elbo == pytest.approx(exact.item(), abs=3 * factorised.elbo_se)
    assert factorised.elbo + 0.1 < factorised.evidence_bound < evidence + 0.3
    assert point[["elbo", "certificate"]].isna().all() and point.kl == float("inf")
    assert "a regression needs a loss" in full.note and "test_nll" not in table


def test_trained_models_are_measured_as_they_are():
    learned = pb.likelihoods.Gaussian("learned")
    own = pb.BNN(support.Tutorial())
    fit(own, line(), epochs=20)
    split = pb.BNN(mlp(2, 4, 1), fit_prior(mlp(2, 4, 1), line(), likelihood=learned, epochs=5))
    before, test = state_of(own), line(50, seed=1)
    table = pb.compare(None, line(), models={"own": own, "split": split}, test=test, **QUICK)
    assert same_state(before, state_of(own)) and table.models["own"] is own
    assert table.elbo.isna().tolist() == [False, True] and "flatter" in table.note["split"]
    assert table.test_rmse.notna().all()
    # The counted rows must not set the tolerance.
    tolerance = float(f"{test[1].std(correction=0) / 2:.2g}")
    assert [[*c.loss_settings.values()] for c in table.certificates.values()] == [[tolerance]] * 2


def test_every_prior_gets_the_same_default_length(monkeypatch):
    monkeypatch.setattr("pyro_pacbnn.training.defaults._MOST_STEPS", 24)
    monkeypatch.setattr("pyro_pacbnn.training.defaults._FEWEST_STEPS", 1)
    epochs = []
    priors = {"fresh": pb.priors.Gaussian(1.0), "near": pb.priors.Gaussian(0.1, "pretrained")}
    options = QUICK | {"epochs": None, "callback": lambda _, row: epochs.append(row["epoch"])}
    pb.compare(mlp(), DATA, priors=priors, **options)
    assert epochs == 2 * [*range(1, 25)]


ONE = {"a": pb.priors.Gaussian(1.0)}


def test_the_test_rows_are_matched_by_the_names_of_their_columns():
    def named(pair):
        return pd.DataFrame(pair[0].numpy()).add_prefix("x"), pair[1]

    def rearranged(pair):
        return named(pair)[0].iloc[:, ::-1].assign(patient="P1"), pair[1]

    def compared(test):
        return pb.compare(mlp(), named(DATA), priors=ONE, test=test, **QUICK)

    assert compared(rearranged(TEST)).test_nll.item() == compared(named(TEST)).test_nll.item()
    with pytest.raises(pb.DataError, match="in the training data too"):
        compared(rearranged(DATA))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, ValueError, "nothing to compare"),
        ({"priors": [*ONE.values()]}, TypeError, "dict by name"),
        ({"priors": ONE, "models": {"a": pb.BNN(mlp())}}, ValueError, "two rows"),
        ({"priors": ONE, "checkpoint": "c"}, ValueError, "one checkpoint"),
        ({"priors": ONE, "test": DATA}, pb.DataError, "in the training data too"),
        ({"priors": ONE, "epoch": 3}, TypeError, "epoch"),
        ({"priors": ONE, "data": blobs(features=5)}, pb.DataError, "inputs"),
        ({"priors": ONE, "test": blobs(features=5)}, pb.DataError, "inputs"),
    ],
)
def test_a_mistake_in_the_call_is_an_error_and_not_a_row(options, error, message):
    with pytest.raises(error, match=message):
        pb.compare(mlp(), **{"data": DATA} | QUICK | options)
