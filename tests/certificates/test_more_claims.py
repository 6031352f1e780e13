"""F1, the AUC, costs, groups, gaps and other prevalences, against reference values and by hand."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, roc_auc_score

import pyro_pacbnn as pb
from pyro_pacbnn import claims
from pyro_pacbnn.stats.monte_carlo import betting_upper
from tests.support import exact_upper, scored, scorer


def certify(data, *asked, model=None, **options):
    model = scorer(data[0].shape[1]) if model is None else model
    return pb.certify(model, data, held_out=True, independent=True, claims=asked, **options)


def of_counts(*blocks):
    """Rows from (logit, label, how many)."""
    x, y, times = map(torch.tensor, zip(*blocks, strict=True))
    return x.float().repeat_interleave(times)[:, None], y.repeat_interleave(times)


def table(n=4000, seed=0):
    """Class 1 is harder to find in the west."""
    rng = np.random.default_rng(seed)
    y = (rng.random(n) < 0.3).astype(int)
    ward = rng.choice(["east", "west"], n)
    logit = 1.5 * rng.normal(size=n) - 2 + y * np.where(ward == "east", 4, 2.5)
    return pd.DataFrame({"logit": logit, "ward": ward}), y


def by_its_logit(frame):
    return 1 / (1 + np.exp(-frame["logit"].to_numpy()))


def test_f1_matches_its_reference_value():
    data = of_counts((1, 1, 155), (1, 0, 20), (-1, 1, 25), (-1, 0, 300))
    (f1,) = certify(data, claims.F1(1), delta=0.1).claims
    assert (
        f1.bound == pytest.approx(0.8378980962675235, rel=1e-9) and f1.bound <= 0.8378980962675235
    )
    assert f1.measured == pytest.approx(f1_score(data[1].tolist(), (data[0][:, 0] > 0).tolist()))
    assert "F1 score for class 1 is at least 0.837," in f1.statement


def test_an_f1_target_moves_the_threshold_either_way_and_pays_for_it():
    x, y = scored(6000)
    for shift in (-3, 3):
        certificate = certify((x + shift, y), claims.F1(1, at_least=0.66))
        (f1,) = certificate.claims
        predicted = certificate.decide(x + shift).prediction.to_numpy() == 1
        either = predicted | (y.numpy() == 1)
        wrong = int((predicted != y.numpy())[either].sum())
        jaccard = 1 - exact_upper(wrong, either.sum(), 0.025 / (2 * 98))
        assert f1.met and f1.bound == pytest.approx(2 * jaccard / (1 + jaccard))
        assert certificate.rule.offsets[1] * shift < 0


def test_the_auc_matches_its_reference_value_with_ties_as_half():
    data = of_counts((2, 1, 160), (0, 1, 40), (0, 0, 1800))
    (auc,) = certify(data, claims.AUC(1), delta=0.1).claims
    assert (auc.measured, auc.n) == (pytest.approx(0.9), 200)
    assert auc.bound == pytest.approx(0.8402569981078479, rel=1e-9)


def test_the_auc_is_scikit_learns_and_pays_for_no_threshold():
    x, y = scored()
    x = x.round()
    moved, _ = certify((x, y), claims.AUC(1), claims.Recall(1, at_least=0.97)).claims
    plain, _ = certify((x, y), claims.AUC(1), claims.Recall(1)).claims
    assert moved.measured == pytest.approx(roc_auc_score(y, x[:, 0]))
    assert moved.bound == plain.bound


def test_an_auc_without_one_side_says_nothing():
    (auc,) = certify(of_counts((1, 0, 30), (-1, 0, 30)), claims.AUC(1)).claims
    assert auc.bound == 0 and "says nothing" in auc.statement


@pytest.mark.parametrize("matrix", [[[0, 1, 2], [9, -1, 4], [3, 3, 0.5]], 1 - np.eye(3)])
def test_costs_choose_the_rule_and_the_bound_is_about_that_rule(matrix):
    generator = torch.Generator().manual_seed(0)
    x = 2 * torch.randn(3000, 3, generator=generator)
    y = torch.multinomial(x.softmax(1), 1, generator=generator)[:, 0]
    costs = np.array(matrix, dtype=float)
    certificate = certify((x, y), claims.Cost(matrix))
    predicted = certificate.decide(x).prediction.to_numpy()
    assert (predicted == (x.double().softmax(1).numpy() @ costs).argmin(1)).all()
    paid = costs[y, predicted]
    scaled = (paid - costs.min()) / np.ptp(costs)
    (cost,) = certificate.claims
    assert cost.measured == pytest.approx(paid.mean())
    by_hand = costs.min() + np.ptp(costs) * betting_upper(scaled, np.ones(len(y)), 0.025)
    assert cost.bound == pytest.approx(by_hand)
    assert certificate.empirical_risk == pytest.approx((predicted != y.numpy()).mean())


def test_each_way_to_write_costs_gives_one_certificate():
    x, y = table()
    y = np.where(y, "ill", "well")
    by_label = {"well": {"ill": 1}, "ill": {"well": 10}}
    frame = pd.DataFrame([[1, 0], [0, 10]], index=["well", "ill"], columns=["ill", "well"])
    forms = [claims.Cost(by_label), claims.Cost(frame), claims.Cost([[0, 10], [1, 0]])]
    models = [
        pb.CertifiedClassifier(LogisticRegression(), [form]).fit(x[["logit"]], y)
        for form in (*forms, "cost:ill/well=10, well/ill=1")
    ]
    assert len({model.certificate_.claims[0].bound for model in models}) == 1
    risk = models[0].predict_proba(x[["logit"]])[:, 0]
    assert ((models[0].predict(x[["logit"]]) == "ill") == (risk > 1 / 11)).all()


def test_a_class_that_the_model_lacks_costs_the_most():
    x, y = table(400)
    model = LogisticRegression().fit(x[["logit"]], y)
    y[:40] = 2
    certificate = certify((x[["logit"]], y), claims.Cost([[0, 1], [5, 0]]), model=model)
    predicted = certificate.decide(x[["logit"]]).prediction
    paid = np.array([[0, 1], [5, 0], [5, 5]])[y, predicted]
    assert certificate.claims[0].measured == pytest.approx(paid.mean())


@pytest.mark.parametrize(
    ("matrix", "cause"),
    [
        ([[0, 1]], "square"),
        ([[0, math.nan], [1, 0]], "finite"),
        ([[1, 1], [2, 2]], "costs the same"),
        ([[5, 0], [0, 5]], "gain as a negative cost"),
        ({0: {1: 3}}, "predict 0 for a true 1"),
        ({"a": {"b": 1}, "b": {"a": 1}}, "no costs for the class 0"),
        (1 - np.eye(3), "matrix of 3 classes"),
    ],
)
def test_a_doubtful_matrix_is_refused(matrix, cause):
    with pytest.raises(pb.CertificateError, match=cause):
        certify(scored(100), claims.Cost(matrix))


def test_a_target_within_groups_is_met_in_each_by_one_threshold():
    x, y = table()
    asked = claims.Recall(1, at_least=0.8, by="ward"), claims.Precision(1, by="ward")
    certificate = certify((x, y), *asked, model=by_its_logit)
    east, west, *precisions = certificate.claims
    assert [c.name for c in (east, west)] == ["recall:1:ward=east", "recall:1:ward=west"]
    assert east.met and west.met and east.measured > west.measured
    assert east.statement.startswith("Where ward is 'east', it finds at least 80")
    assert west.allowed - 2 <= west.count <= west.allowed
    assert 1 - west.bound == pytest.approx(exact_upper(west.allowed, west.n, 0.01))
    assert {c.grid for c in precisions} == {2 * 568}


def test_targets_that_pull_both_ways_within_groups_pay_for_a_grid():
    asked = claims.Recall(1, at_least=0.5, by="ward"), claims.Recall(0, at_least=0.5)
    certificate = certify(table(), *asked, model=by_its_logit)
    assert all(claim.grid > 1 and not claim.allowed for claim in certificate.claims)


def test_two_groupings_cannot_share_a_name():
    x, y = scored()
    asked = claims.Recall(1, by=x[:, 0] > 0), claims.Precision(1, by=x[:, 0] > 1)
    with pytest.raises(pb.CertificateError, match="two groupings are called 'group'"):
        certify((x, y), *asked)


def test_sets_cover_each_group():
    x, y = table()
    certificate = certify((x, y), claims.Coverage(0.93, by="ward"), model=by_its_logit)
    fresh, labels = table(20_000, seed=1)
    sets = certificate.decide(fresh)["set"]
    covered = pd.Series([label in held for label, held in zip(labels, sets, strict=True)])
    assert all(claim.met for claim in certificate.claims)
    assert (covered.groupby(fresh["ward"]).mean() > 0.93).all()


def test_a_gap_matches_its_reference_value():
    from pyro_pacbnn.certificates.fixed_models import certify_predictor
    from pyro_pacbnn.certificates.holdout.foreign_models import (
        foreign_predictor,
        ready_to_count,
        split_of_user_rows,
    )
    from pyro_pacbnn.certificates.request import Request

    wrong = np.r_[0, 0, np.arange(200) < 30, np.arange(400) < 20].astype(int)
    x = pd.DataFrame({"logit": -1.0, "ward": ["a", "b", *"a" * 200, *"b" * 400]})
    split = split_of_user_rows((x, wrong), None, 0)
    split = split.changed(first_rows=torch.arange(2), held_rows=torch.arange(2, 602))
    request = Request(claims=(claims.Gap(claims.GroupError("ward")),), delta=5 * 0.0125)
    predictor = foreign_predictor(by_its_logit, split, request)
    request, split = ready_to_count(predictor, split, request)
    (gap,) = certify_predictor(predictor, split, request).claims
    assert gap.bound == pytest.approx(0.1869642621894293, rel=1e-9)
    assert gap.measured == pytest.approx(0.1)
    assert gap.statement == (
        "Between any two groups of ward, its error differs by at most 18.7 points. Measured, it is "
        "10 points worse for 'a' than for 'b'."
    )


def test_both_ends_of_a_gap_pay_for_a_searched_threshold():
    recall = claims.Recall(1, at_least=0.9, by="ward")
    for asked in ([claims.Gap(recall)], [recall, claims.Gap(recall)]):
        certificate = certify(table(), *asked, model=by_its_logit)
        east, west, gap = certificate.claims
        level = 0.05 / 7 / (2 * 568)
        lower = 1 - exact_upper(east.n - east.count, east.n, level)
        assert gap.bound == pytest.approx(exact_upper(west.count, west.n, level) - lower)
    certificate = certify(table(), claims.Gap(claims.Coverage(0.95, by="ward")), model=by_its_logit)
    assert certificate.rule.limit in claims.grids.LIMITS
    assert {end.grid for end in certificate.proof.claims if end.gap} == {len(claims.grids.LIMITS)}


def test_another_prevalence_matches_its_reference_values():
    data = of_counts((-1, 1, 8), (1, 1, 92), (1, 0, 30), (-1, 0, 870))
    certificate = certify(data, claims.Recall(), delta=0.075, classes=["well", "ill"])
    found = certificate.at_prevalence({"ill": 0.01, "well": 0.99})
    assert found.error == pytest.approx(0.048288340683728524, rel=1e-9)
    assert found.precision["ill"] == pytest.approx(0.1535442528582656, rel=1e-9)
    assert "wrong at most 4.83%" in str(found) and "right at least 15.3%" in str(found)


def test_another_prevalence_uses_the_bounds_that_were_paid_for():
    certificate = certify(scored(), claims.Recall(1, at_least=0.5), claims.Recall(0))
    ill, well = certificate.claims
    assert ill.allowed > ill.count
    error = certificate.at_prevalence({0: 0.5, 1: 0.5}).error
    assert error == pytest.approx(1 - (ill.bound + well.bound) / 2)
    with pytest.raises(pb.CertificateError, match=r"sum to 0\.6"):
        certificate.at_prevalence({0: 0.5, 1: 0.1})
    with pytest.raises(pb.CertificateError, match="recall of 0"):
        certify(scored(), claims.Recall(1)).at_prevalence({0: 0.5, 1: 0.5})


@pytest.mark.parametrize("time", [None, "row-order"])
def test_the_new_claims_are_stored_and_verified(tmp_path, time):
    x, y = table()
    gap = claims.Gap(claims.Recall(1, by="ward"))
    asked = [claims.F1(1), claims.AUC(1), claims.Cost([[0, 1], [4, 0]]), gap]
    certificate = certify((x, y), *asked, model=by_its_logit, time=time)
    pb.save(certificate, tmp_path)
    opened = pb.load_certificate(tmp_path, by_its_logit)
    assert opened == certificate and str(opened) == str(certificate)
    pd.testing.assert_frame_equal(opened.decide(x), certificate.decide(x))
    pb.verify(opened, by_its_logit, (x, y), claims=asked, time=time)
    asked[2] = claims.Cost([[0, 1], [5, 0]])
    with pytest.raises(pb.CertificateError, match="not those asked for"):
        pb.verify(opened, by_its_logit, (x, y), claims=asked, time=time)


def test_rows_needed_matches_its_reference_value():
    needed = pb.rows_needed(claims.Recall("ill", at_least=0.9), 0.95, delta=0.1, share=0.1)
    assert (needed.examples, needed.counted) == (203, 2030)
    assert pb.rows_needed(claims.Recall(1, at_least=0.9), 0.95).counted is None


@pytest.mark.parametrize(
    ("claim", "expected", "failures", "level"),
    [
        (claims.Coverage(0.8), 0.9, (0.2, 0.1), 0.05 / 2),
        (claims.Coverage(0.99), 1.0, (0.01, 0.0), 0.05 / 2),
        (claims.Precision(1, at_least=0.7), 0.85, (0.3, 0.15), 0.05 / 2 / 98),
        (claims.F1(1, at_least=2 / 3), 0.8, (0.5, 1 / 3), 0.05 / 2 / 196),
        (claims.AnsweredError(at_most=0.1), 0.03, (0.1, 0.03), 0.05 / 3 / 62),
    ],
)
def test_rows_needed_is_where_the_power_last_falls_short(claim, expected, failures, level):
    sizes = np.arange(1, 2000)
    allowed = stats.binom.ppf(level, sizes, failures[0]) - 1
    short = sizes[stats.binom.cdf(allowed, sizes, failures[1]) < 0.8]
    assert pb.rows_needed(claim, expected).examples == short.max() + 1


def test_the_total_leaves_the_rows_that_are_needed_to_count():
    needed = pb.rows_needed(claims.Coverage(0.9), 0.95)
    x = np.random.default_rng(0).normal(size=(needed.total, 1))
    model = pb.CertifiedClassifier(LogisticRegression()).fit(x, x[:, 0] > 0)
    assert needed.counted <= model.certificate_.n <= needed.counted + 10


@pytest.mark.parametrize(
    ("claim", "expected", "cause"),
    [
        (claims.Recall(1), 0.9, "with a target"),
        (claims.AUC(1), 0.9, "with a target"),
        (claims.Recall(1, at_least=0.9), 0.9, "better than the target"),
        (claims.Recall(1, at_least=0.9), 95, "from 0 to 1"),
    ],
)
def test_rows_needed_names_what_it_lacks(claim, expected, cause):
    with pytest.raises(ValueError, match=cause):
        pb.rows_needed(claim, expected)
