"""True sentences that would mislead without what stands beside them."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LinearRegression, LogisticRegression

import pyro_pacbnn as pb
from pyro_pacbnn import claims
from pyro_pacbnn.wording import quantity
from tests.support import exact_upper, scored, scorer


def certify(data, *asked, **options):
    return pb.certify(scorer(), data, held_out=True, independent=True, claims=asked, **options)


def faint(n=4000, share=0.05, seed=0):
    rng = np.random.default_rng(seed)
    y = (rng.random(n) < share).astype(int)
    return pd.DataFrame({"a": rng.normal(size=n) + 0.7 * y}), y


def test_without_a_claim_on_its_answers_a_model_declines_only_the_unfamiliar():
    x, y = faint()
    model = pb.BNNClassifier([claims.Recall(1, at_least=0.8)], net="linear", epochs=5).fit(x, y)
    decided = model.decide(pd.concat([x, x + 50], ignore_index=True))
    assert (decided.answered == (decided.novelty <= 1)).all()
    assert decided.answered[: len(x)].mean() > 0.95 and not decided.answered[len(x) :].any()


def test_a_recall_says_what_the_answers_find():
    x, y = scored()
    certificate = certify((x, y), claims.Recall(1), claims.AnsweredError(threshold=0.9))
    recall = certificate.claims[0]
    ill = certificate.decide(x[y == 1])
    right, wrong = recall.answers
    assert (right + wrong) / recall.n == pytest.approx(ill.answered.mean(), abs=0.03)
    assert right / (right + wrong) == pytest.approx(ill.prediction[ill.answered].mean(), abs=0.03)
    assert f"its answers find {100 * right / (right + wrong):.3g}% of the rest" in recall.statement
    assert "answers find" not in certify((x, y), claims.Recall(1)).claims[0].statement


def test_the_claims_come_first_and_a_precision_is_set_beside_the_base_rate():
    x, y = faint(share=0.08)
    x["a"] = np.random.default_rng(1).normal(size=len(x))
    model = pb.CertifiedClassifier(LogisticRegression(), ["recall:1=0.9"]).fit(x, y)
    heading, recall, precision, error = str(model.certificate_).splitlines()[:4]
    assert "95% confidence" in heading and "It finds at least 9" in recall
    assert "no better than the base rate" in precision
    assert "wrong at most" in error and "by itself shows no skill" in error
    assert model.certificate_.vacuous and "vacuous" not in str(model.certificate_)


@pytest.mark.parametrize(
    ("asked", "names"),
    [
        (["auc:1"], ["auc:1", "recall:1", "precision:1"]),
        ([claims.Precision()], ["precision:0", "precision:1", "recall:1"]),
        (["recall:1=0.5", "no-automatic"], ["recall:1"]),
        (["no-automatic"], []),
    ],
)
def test_a_rare_class_keeps_its_claims_unless_they_are_turned_off(asked, names):
    network = pb.BNNClassifier(asked, net="linear", epochs=1)
    for model in (pb.CertifiedClassifier(LogisticRegression(), asked), network):
        assert [claim.name for claim in model.fit(*faint(600)).certificate_.claims] == names


def test_subjects_of_unequal_size_get_the_rates_over_their_rows_too():
    ids = np.repeat(np.arange(300), np.where(np.arange(300) < 10, 50, 1))
    x = torch.where(torch.from_numpy(ids) < 10, -1.0, 1.0)[:, None]
    certificate = certify((x, torch.ones(len(ids)).long()), claims.Recall(1), groups=ids)
    assert certificate.empirical_risk == pytest.approx(10 / 300)
    assert certificate.risk_by_row == pytest.approx(500 / 790)
    assert (
        "over all their rows, the model is wrong about 63.3% of the time" in certificate.statement
    )
    assert "over all rows, not subjects, it is 36.7%" in certificate.claims[0].statement
    mixed = str(certificate.at_prevalence({1: 1.0}))
    assert "random row of a new subject" in mixed and "over all rows may be far worse" in mixed
    assert certify(scored(200), groups=np.arange(200) // 2).risk_by_row is None


def test_a_target_that_is_met_as_it_is_costs_the_error_half_its_level():
    certificate = certify(scored(), claims.Recall(1, at_least=0.5))
    errors = round(certificate.empirical_risk * certificate.n)
    assert certificate.bound == pytest.approx(exact_upper(errors, certificate.n, 0.05 / 2 / 2))


def test_quantities_are_written_as_people_write_them():
    assert [quantity(v, 3) for v in (71_149.0, 0.000251, -1.5e6, 0)] == [
        *("71,100", "0.000251", "-1,500,000", "0")
    ]
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 1))
    y = 4e6 * x[:, 0] + 3e6 * rng.normal(size=400)
    model = pb.CertifiedRegressor(LinearRegression(), [claims.Coverage(0.9)], tolerance=2_345_678)
    text = str(model.fit(x, y).certificate_)
    assert "more than 2,345,678" in text and "e+0" not in text


def test_an_estimator_speaks_only_of_what_its_user_has():
    rng = np.random.default_rng(0)
    x = pd.DataFrame(rng.normal(size=(300, 2)), columns=["a", "b"])
    with pytest.warns(UserWarning, match="constant answer"):
        model = pb.BNNRegressor(epochs=1).fit(x, rng.normal(size=300))
    text = str(model.certificate_)
    assert "more epochs" in text and "kl_weight" not in text and "features." not in text
