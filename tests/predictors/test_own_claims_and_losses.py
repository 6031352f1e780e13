"""A user's own code means what it says, in their labels and columns, or is refused."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import FixedThresholdClassifier

import pyro_pacbnn as pb
from pyro_pacbnn import claims
from tests.predictors.problems import certify, chance, patients, points, quantities
from tests.support import exact_upper

TABLE, Y = patients(500)
TABLE = TABLE.assign(doctor=np.where(np.arange(500) % 3, Y, "well"))
WRONG = np.where(TABLE.marker > 0, "well", "ill") != Y
IS_OLD = TABLE.age > 55


def claim(failed, among=None):
    own = claims.Claim()
    own.failed = failed
    if among:
        own.among = among
    return own


def of_patients(*asked, **options):
    def well(table):
        return chance(table[["marker"]])

    return certify(well, (TABLE, Y), *asked, classes=["ill", "well"], **options)


def assert_counts(certificate, failed):
    (proven,) = certificate.claims
    assert 0 < failed.sum() < len(failed)
    assert (proven.count, proven.n) == (failed.sum(), len(failed))
    assert proven.bound == pytest.approx(exact_upper(failed.sum(), len(failed), 0.025))


@pytest.mark.parametrize(
    "among",
    [
        lambda rows: (rows.y == "ill") & (rows.columns.age > 55),
        lambda rows: (rows.columns.age > 55) & (rows.y == "ill"),
        lambda rows: (rows.columns.age.to_numpy() > 55) & (rows.y != "well"),
        lambda rows: (rows.y == "ill") & (rows.columns.age.to_numpy() > 55),
        lambda rows: np.isin(rows.y, ["ill"]) & (rows.columns.age > 55),
        lambda rows: np.logical_and(rows.y == "ill", rows.columns.age.to_numpy() > 55),
        lambda rows: ~((rows.y == "well") | ~(rows.columns.age > 55)),
    ],
)
def test_tensors_arrays_and_series_mix(among):
    certificate = of_patients(claim(lambda rows: rows.prediction != rows.y, among))
    assert_counts(certificate, WRONG[(Y == "ill") & IS_OLD])


@pytest.mark.parametrize(
    "failed",
    [
        lambda rows: rows.wrong & (rows.y == rows.columns.doctor),
        lambda rows: (rows.columns.doctor == rows.y) & rows.wrong,
    ],
)
def test_labels_are_compared_with_a_column_of_texts(failed):
    assert_counts(of_patients(claim(failed)), WRONG & (TABLE.doctor == Y))


def test_a_probability_is_asked_for_by_its_label():
    certificate = of_patients(claim(lambda rows: rows.probability("ill") > 0.9))
    assert_counts(certificate, chance(TABLE[["marker"]]) < 0.1)


@pytest.mark.parametrize(
    "failed",
    [
        lambda rows: rows.prediction == rows.columns.old_grade,
        lambda rows: rows.columns.old_grade == rows.prediction,
        lambda rows: ~(rows.prediction != rows.columns.old_grade.to_numpy()),
        lambda rows: np.abs(rows.prediction) == rows.columns.old_grade.astype("Int64"),
        lambda rows: (rows.columns.old_grade - rows.prediction).abs() < 1,
    ],
)
def test_labels_that_are_numbers_are_the_users_own_and_meet_a_column(failed):
    x, y = points(500, (4, 9))
    table = TABLE[["marker"]].assign(marker=x[:, 0], old_grade=np.roll(y, 1))
    model = LogisticRegression().fit(table[["marker"]][:100], y[:100])
    certificate = certify(model, (table[100:], y[100:]), claim(failed))
    assert_counts(certificate, (model.predict(table[["marker"]]) == table.old_grade)[100:])


@pytest.mark.parametrize(
    "failed",
    [
        lambda rows: rows.prediction == "Ill",
        lambda rows: rows.prediction == 1,
        lambda rows: np.isin(rows.y, [0, 1]),
        lambda rows: rows.y == rows.outputs.argmin(1),
        lambda rows: rows.outputs.argmin(1) == rows.y,
        lambda rows: rows.wrong & (rows.outputs.argmax(1) == "ill"),
    ],
)
def test_a_comparison_that_could_never_hold_is_refused(failed):
    with pytest.raises(pb.CertificateError, match="compares"):
        of_patients(claim(failed))


def test_numbers_are_not_compared_with_a_text():
    with pytest.raises(pb.CertificateError, match="compares numbers with the text '1'"):
        certify(chance, points(200), claim(lambda rows: rows.wrong & (rows.y == "1")))


def test_a_claim_that_reads_the_others_in_few_rows_is_refused():
    def highest(rows):
        return rows.outputs[:, 1] > rows.outputs[:, 1].quantile(0.999)

    with pytest.raises(pb.CertificateError, match="other rows"):
        certify(chance, points(5000), claim(lambda rows: rows.wrong, highest))


def test_a_loss_gets_what_the_model_gives():
    x, y = points(500)
    model = LogisticRegression().fit(*points(200, seed=5))
    cases = [
        (model, lambda p, y: (p[:, 1] - y) ** 2, (model.predict_proba(x)[:, 1] - y) ** 2),
        (chance, lambda p, y: (p - y) ** 2, (chance(x) - y) ** 2),
        (lambda x: x[:, 0] > 1, lambda c, y: 0.5 * (c != y), 0.5 * ((x[:, 0] > 1) != y)),
    ]
    for function, loss, expected in cases:
        own = pb.losses.Bounded(loss, 0, 1)
        certificate = certify(function, (x, y), loss=own)
        assert certificate.empirical_risk == pytest.approx(expected.mean())
        assert pb.verify(certificate, function, (x, y), loss=own)


def test_a_loss_on_numbers():
    x, y = quantities(500)
    model = Ridge().fit(*quantities(200, seed=5))
    loss = pb.losses.Bounded(lambda value, y: (value - y).abs().clamp_max(2), 0, 2)
    expected = np.minimum(np.abs(model.predict(x) - y), 2).mean()
    assert certify(model, (x, y), loss=loss).empirical_risk == pytest.approx(expected)


def test_a_cost_follows_a_threshold_whoever_moved_it():
    def cost(outputs, y):
        return torch.tensor([[0.0, 1.0], [5.0, 0.0]])[y, outputs.argmax(1)]

    x, y = points(800)
    loss = pb.losses.Bounded(cost, 0, 5)
    brier = pb.losses.Bounded(lambda p, y: (p[:, 1] - y) ** 2, 0, 1)
    plain = LogisticRegression().fit(*points(200, seed=5))
    wary = FixedThresholdClassifier(plain, threshold=0.1).fit(*points(200, seed=5))
    for model, asked in ((wary, []), (plain, [claims.Recall(1, at_least=0.97)])):
        certificate = certify(model, (x, y), *asked, loss=loss)
        prediction = certificate.decide(x).prediction
        assert (prediction != plain.predict(x)).sum() > 50
        expected = (prediction != y) * np.where(y, 5, 1)
        assert certificate.empirical_risk == pytest.approx(expected.mean())
        assert pb.verify(certificate, model, (x, y), loss=loss)
        with pytest.raises(pb.CertificateError, match="reads probabilities"):
            certify(model, (x, y), *asked, loss=brier)


@pytest.mark.parametrize(
    ("labels", "loss", "cause"),
    [
        (("no", "yes"), lambda c, y: (y == "yes") & (c == 0), "index"),
        (("no", "yes"), lambda c, y: (c == "yes") & (y == 0), "index"),
        ((1, 2), lambda c, y: (y == 2) & (c == 1), "index"),
    ],
)
def test_a_loss_that_could_take_indices_for_labels_is_refused(labels, loss, cause):
    def function(x):
        return np.array(labels)[(x[:, 0] > 0).astype(int)]

    with pytest.raises(pb.CertificateError, match=cause):
        certify(function, points(200, labels), classes=labels, loss=pb.losses.Bounded(loss, 0, 1))
