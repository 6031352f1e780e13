import math

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn import metrics as sklearn_metrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pyro_pacbnn as pb
from pyro_pacbnn._random import seeded
from pyro_pacbnn.uncertainty import predicting

with seeded(0):
    X, Y, NET = torch.randn(60, 4), torch.randint(3, (60,)), nn.Linear(4, 3)


def values(*arguments, **options):
    table = pb.evaluate(*arguments, **options)
    assert list(table.columns) == ["data", "predictor", "metric", "value"]
    assert not table.duplicated(["data", "predictor", "metric"]).any()
    return {tuple(row[:3]): row[3] for row in table.itertuples(index=False)}


def test_gibbs_averages_the_losses_and_the_average_the_probabilities():
    bnn = pb.BNN(NET, init_scale=0.5)
    found, prediction = values(bnn, (X, Y), threshold=0.45), pb.predict(bnn, X)
    draws = prediction.draw_probs.numpy()
    y = Y.numpy()
    for predictor, tables in [("gibbs", draws), ("average", [draws.mean(0)])]:
        nll = np.mean([sklearn_metrics.log_loss(y, probs) for probs in tables])
        error = np.mean([sklearn_metrics.zero_one_loss(y, probs.argmax(1)) for probs in tables])
        assert found["test", predictor, "nll"] == pytest.approx(nll, rel=1e-5)
        assert found["test", predictor, "error"] == pytest.approx(error)
    votes = stats.mode(draws.argmax(2), axis=0).mode
    assert found["test", "vote", "accuracy"] == sklearn_metrics.accuracy_score(y, votes)
    declined = np.median(draws, axis=0).max(1) < 0.45
    right = draws.mean(0).argmax(1) == y
    assert 0 < found["test", "average", "declined"] == declined.mean() < 1
    assert found["test", "average", "accuracy_declined"] == right[declined].mean()


def test_gaps_and_out_of_distribution_scores():
    bnn = pb.BNN(NET, init_scale=0.5)
    found = values(
        bnn, (X[:20], Y[:20]), train=(X[20:], Y[20:]), ood={"far": 5 * X, "same": X[:20]}
    )
    gap = found["test", "gibbs", "nll"] - found["train", "gibbs", "nll"]
    assert found["gap", "gibbs", "nll"] == gap != 0
    doubt = torch.cat([pb.predict(bnn, x).mutual_information for x in (X[:20], 5 * X)])
    expected = sklearn_metrics.roc_auc_score([0] * 20 + [1] * 60, doubt)
    assert found["far", "average", "auroc_mutual_information"] == pytest.approx(expected)
    assert expected > 0.9
    assert found["same", "average", "auroc_entropy"] == 0.5
    with pytest.raises(ValueError, match="rename"):
        pb.evaluate(bnn, (X, Y), ood={"test": X})


def test_a_shuffling_loader_keeps_its_labels():
    bnn = pb.BNN(NET, init_scale=0.5)
    loader = DataLoader(TensorDataset(X, Y), batch_size=7, shuffle=True)
    assert values(bnn, loader) == pytest.approx(values(bnn, (X, Y)), rel=1e-5)


def test_an_unknown_label_is_an_error_and_outside_the_nll():
    bnn = pb.BNN(NET, likelihood=pb.likelihoods.Categorical(unknown_label=-1))
    y = torch.cat([Y[:45], torch.full((15,), -1)])
    found, known = values(bnn, (X, y)), values(bnn, (X[:45], Y[:45]))
    assert found["test", "average", "unknown_label"] == 0.25
    for key in [("test", "gibbs"), ("test", "average")]:
        assert found[*key, "accuracy"] == pytest.approx(0.75 * known[*key, "accuracy"])
        assert found[*key, "nll"] == pytest.approx(known[*key, "nll"])
    with pytest.raises(pb.DataError, match="-1"):
        pb.evaluate(pb.BNN(NET), (X, y))


def test_regression_with_several_outputs():
    bnn = pb.BNN(NET, likelihood=pb.likelihoods.Gaussian(0.7), init_scale=0.3)
    y = X[:, :3].double()
    found = values(bnn, (X, y), ood=10 * X, level=0.5)
    means = pb.predict(bnn, X).draw_means.double()
    mixture = stats.norm(means, 0.7)
    expected = {
        ("gibbs", "rmse"): math.sqrt((means - y).square().mean()),
        ("average", "rmse"): math.sqrt((means.mean(0) - y).square().mean()),
        ("gibbs", "nll"): -mixture.logpdf(y).sum(-1).mean(),
        ("average", "nll"): -np.log(mixture.pdf(y).prod(-1).mean(0)).mean(),
        ("average", "coverage"): (abs(mixture.cdf(y).mean(0) - 0.5) <= 0.25).mean(),
    }
    assert {key: found["test", *key] for key in expected} == pytest.approx(expected, rel=1e-5)
    assert found["ood", "average", "auroc_epistemic_variance"] > 0.95


@pytest.mark.parametrize("kind", ["classes", "ignored", "numbers"])
def test_predictions_are_scored_in_parts_with_the_same_result(monkeypatch, kind):
    likelihood, y, options = {
        "classes": (None, Y, {"threshold": 0.45}),
        # Whole parts have no label.
        "ignored": (pb.likelihoods.Categorical(ignore_label=-100), Y.where(X[:, 0] > 1, -100), {}),
        "numbers": (pb.likelihoods.Gaussian(), X[:, :3], {}),
    }[kind]
    bnn = pb.BNN(NET, likelihood=likelihood, init_scale=0.5)
    options |= {"train": (X[:25], y[:25]), "ood": 3 * X, "batch_size": 4}
    whole = values(bnn, (X, y), **options)
    sizes = []
    run_draws = predicting.run_draws

    def measured(*arguments, **keywords):
        sizes.append(len(prediction := run_draws(*arguments, **keywords)))
        return prediction

    monkeypatch.setattr(predicting, "run_draws", measured)
    monkeypatch.setattr(predicting, "_NUMBERS_IN_A_PART", 20 * 8 * 3)
    in_parts = values(bnn, (X, y), **options)
    assert max(sizes) == 8 and sum(sizes) == 60 + 25 + 60
    assert [*in_parts] == [*whole]
    assert in_parts == pytest.approx(whole, rel=1e-5, abs=1e-7)
