"""Each claim is recounted from `decide`, and its bound worked out by hand with SciPy."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import pyro_pacbnn as pb
from pyro_pacbnn import claims
from pyro_pacbnn.certificates.claims import grids
from pyro_pacbnn.certificates.holdout.modules import split_of_tensors
from tests.support import blobs, edited, exact_upper, line, scored, scorer

OFFSETS, FREE_OFFSETS = len(grids.COARSE_STEPS), len(grids.FINE_OFFSETS)
CONFIDENCES = len(grids.CONFIDENCES)


def certify(data, *asked, **options):
    net = scorer(data[0].shape[1])
    return pb.certify(net, data, held_out=True, claims=asked, **options)


def decided(certificate, data):
    """The certified rule on the bound's examples."""
    split = split_of_tensors(data, None, certificate.seed)
    rows = split.changed(needs_reference=certificate.set_aside > 0).counted_rows
    return certificate.decide(data[0][rows]).assign(y=data[1][rows].numpy(), row=rows.numpy())


def by_hand(failed, level):
    return pytest.approx(exact_upper(failed.sum(), len(failed), level), rel=1e-6)


def allowed(n, rate, level):
    return int((stats.binom.cdf(np.arange(n), n, rate) <= level).sum()) - 1


def test_without_claims_it_is_the_exact_hold_out_bound():
    x, y = scored()
    certificate = certify((x, y))
    assert certificate.bound == by_hand(((x[:, 0] > 0) != y).numpy(), 0.05)
    assert certificate.n == 2000 and "caller's word" in " ".join(certificate.assumptions)


def test_every_printed_bound_takes_its_share_of_delta():
    data = scored()
    site = np.array([*"ab"])[np.arange(2000) % 2]
    asked = claims.Recall(), claims.Precision(1), claims.AnsweredError(threshold=0.9)
    certificate = certify(data, *asked, claims.GroupError(site), choices=3, delta=0.1)
    rows, level = decided(certificate, data), 0.1 / (3 * 8)
    wrong, found = rows.prediction != rows.y, {c.name: c.bound for c in certificate.claims}
    assert len(rows) == certificate.n == 1600 and certificate.bound == by_hand(wrong, level)
    assert len(found) == 7 and (rows.confidence[rows.answered] >= 0.9).all()
    for label in (0, 1):
        assert 1 - found[f"recall:{label}"] == by_hand(wrong[rows.y == label], level)
    assert 1 - found["precision:1"] == by_hand(wrong[rows.prediction == 1], level)
    assert found["answered-error"] == by_hand(wrong[rows.answered], level)
    assert 1 - found["answered-share"] == by_hand(~rows.answered, level)
    for group in "ab":
        assert found[f"error:group={group}"] == by_hand(wrong[site[rows.row] == group], level)


def test_a_recall_target_is_free_and_whatever_reads_its_threshold_pays():
    data = scored()
    certificate = certify(data, claims.Recall(1, at_least=0.9), claims.Precision(1))
    (recall, precision), rows, level = certificate.claims, decided(certificate, data), 0.05 / 3
    wrong, ill = rows.prediction != rows.y, rows.y == 1
    most = allowed(ill.sum(), 0.1, level)
    assert recall.met and recall.count == wrong[ill].sum() and most - 4 <= recall.count <= most
    assert 1 - recall.bound == pytest.approx(exact_upper(most, ill.sum(), level))
    moved = 2 * (FREE_OFFSETS - 1)
    assert certificate.bound == by_hand(wrong, level / moved)
    assert 1 - precision.bound == by_hand(wrong[rows.prediction == 1], level / moved)


def test_thresholds_that_are_read_together_pay_the_product_of_their_grids():
    data = scored(6000)
    asked = claims.Precision(1, at_least=0.85), claims.AnsweredError(at_most=0.03)
    certificate = certify(data, *asked)
    (precision, error, share), rows = certificate.claims, decided(certificate, data)
    wrong, level = rows.prediction != rows.y, 0.05 / 4 / (2 * (OFFSETS - 1))
    assert certificate.rule.offsets[1] < -1 and certificate.rule.confidence
    moved = 2 * (CONFIDENCES - 1)
    assert precision.met and error.met and 0.3 < rows.answered.mean() < 0.95
    assert 1 - precision.bound == by_hand(wrong[rows.prediction == 1], level)
    assert error.bound == by_hand(wrong[rows.answered], level / moved)
    assert 1 - share.bound == by_hand(~rows.answered, level / moved)


def test_ties_do_not_shrink_the_count_that_a_free_search_pays_for():
    x, y = scored()
    data = x.div(4).round().mul(4), y
    for claim in (claims.Recall(1, at_least=0.9), claims.Coverage(0.95)):
        (proven,) = certify(data, claim).claims
        most = allowed(proven.n, 1 - proven.target, 0.025)
        assert proven.count < most - 5
        assert 1 - proven.bound == pytest.approx(exact_upper(most, proven.n, 0.025))


def test_declining_never_makes_an_example_right():
    data = scored()
    (plain, *_), (declining, *_, share) = (
        certify(data, claims.Recall(1), claims.AnsweredError(threshold=least)).claims
        for least in (0.5, 0.99)
    )
    assert share.measured < 0.5 and plain.count == declining.count > 0
    assert "declined examples included" in declining.statement


def test_a_target_that_needs_more_examples_says_how_many():
    (recall,) = certify(scored(300), claims.Recall(1, at_least=0.99)).claims
    assert not recall.met and recall.needed == 368  # log(0.025) / log(0.99) is 367.04.
    assert recall.bound == pytest.approx(0.025 ** (1 / recall.n))
    assert "not met" in recall.statement and "368" in recall.statement


@pytest.mark.parametrize("second", [claims.Recall(0, 0.95), claims.Precision(1, 0.8)])
def test_targets_that_conflict_say_so_and_the_first_stands(second):
    data = scored()
    certificate = certify(data, claims.Recall(1, at_least=0.95), second)
    first, later = certificate.claims
    assert first.met and not later.met and "conflicts" in later.statement
    assert later.bound < later.measured < later.target <= later.alone
    assert certify(data, second).claims[0].met


def test_targets_on_several_classes_are_met_together():
    data = blobs(4000, features=3)
    certificate = certify(data, claims.Recall(0, 0.96), claims.Precision(2, 0.96))
    rows = decided(certificate, data)
    wrong, level = rows.prediction != rows.y, 0.05 / 3 / certificate.grid
    assert certificate.grid > 1 and all(claim.met for claim in certificate.claims)
    assert 1 - certificate.claims[0].bound == by_hand(wrong[rows.y == 0], level)


def test_sets_hold_the_class_as_often_as_claimed_and_their_size_is_measured():
    data = blobs(3000, features=3)
    certificate = certify(data, claims.Coverage(0.99), classes=["a", "b", "c"])
    (coverage,), rows = certificate.claims, decided(certificate, data)
    missed = sum("abc"[y] not in held for y, held in zip(rows.y, rows.set, strict=True))
    assert coverage.met and missed == coverage.count <= allowed(3000, 0.01, 0.025) <= missed + 1
    assert coverage.mean_size == pytest.approx(rows.set.map(len).mean()) and coverage.mean_size > 1


def test_intervals_cover_and_widen_far_from_the_data():
    x, y = line(1500)
    data = x[:, :1], y
    certificate = certify(data, claims.Coverage(0.9), loss=pb.losses.Tolerance(1.0))
    rows = decided(certificate, data)
    assert (~rows.y.between(rows.low, rows.high)).sum() == certificate.claims[0].count
    assert certificate.claims[0].mean_size == pytest.approx((rows.high - rows.low).mean())
    certificate = certify(data, claims.Coverage(0.9), claims.AnsweredError())
    near, far = certificate.decide(torch.tensor([[0.0], [30.0]])).itertuples()
    assert near.answered and not far.answered and far.high - far.low > 5 * (near.high - near.low)


def test_a_row_is_decided_alone_as_it_is_in_a_batch():
    x, y = blobs(600, features=3)
    data = x.round(), y
    certificate = certify(data, claims.Recall(1, 0.95), claims.Coverage(0.95))
    together = certificate.decide(data[0][:40])
    alone = pd.concat([certificate.decide(row[None]) for row in data[0][:40]], ignore_index=True)
    pd.testing.assert_frame_equal(together, alone)


def test_groups_are_listed_without_the_bounds_examples():
    data = scored(500)
    site = np.full(500, "common", dtype=object)
    counted = decided(certify(data, claims.GroupError(site)), data).row
    site[counted[:30]], site[np.setdiff1d(range(500), counted)[0]] = "only counted", "only aside"
    found = {claim.name: claim for claim in certify(data, claims.GroupError(site)).claims}
    assert [*found] == ["error:group=common", "error:group=only aside"]
    empty = found["error:group=only aside"]
    assert (empty.n, empty.bound) == (0, 1) and "says nothing" in empty.statement
    assert "No claim covers 'only counted'" in empty.statement


def test_a_group_may_name_a_column():
    x, y = blobs(400, features=3)
    frame = pd.DataFrame(x.numpy(), columns=[*"abc"]).assign(c=np.float32(np.arange(400) % 2))
    certificate = certify((frame, y), claims.GroupError("c"))
    assert [claim.name for claim in certificate.claims] == ["error:c=0", "error:c=1"]


class SureAndWrong(claims.Claim):
    sentence = "At most {} of its sure predictions are wrong"

    def among(self, rows):
        return rows.outputs.exp().amax(1) > 0.9


class AboveTheMedian(claims.Claim):
    def among(self, rows):
        return rows.outputs[:, 1] > rows.outputs[:, 1].median()


def test_ones_own_claim_is_counted_like_the_rest():
    data = scored()
    certificate = certify(data, SureAndWrong())
    rows = decided(certificate, data).query("confidence > 0.9")
    assert certificate.claims[0].bound == by_hand(rows.prediction != rows.y, 0.025)
    assert "of its sure predictions" in str(certificate)
    with pytest.raises(pb.CertificateError, match="pass the claims again"):
        pb.verify(certificate, scorer(), data)
    assert pb.verify(certificate, scorer(), data, claims=[SureAndWrong()])


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: [claims.Recall(5)], "classes are 0, 1"),
        (lambda: [claims.Recall(1, at_least=1)], "at_least"),
        (lambda: [claims.Coverage(90)], "level"),
        (lambda: [claims.AnsweredError(0.1, 0.5)], "not both"),
        (lambda: [claims.GroupError("site")], "no column 'site'"),
        (lambda: [claims.GroupError([1, 2])], "each of the 200 rows"),
        (lambda: [claims.Recall(), claims.Recall(1, 0.9)], "twice"),
        (lambda: ["recall"], "objects from"),
        (lambda: [claims.Recall], "objects from"),
        (lambda: [AboveTheMedian()], "other rows"),
    ],
)
def test_a_claim_that_cannot_be_made_is_refused_with_its_cause(make, cause):
    with pytest.raises(ValueError, match=cause):
        certify(scored(200), *make())


def test_claims_survive_json_and_verify_catches_an_edit():
    data = scored()
    asked = claims.Recall("ill", 0.9), claims.AnsweredError(0.1), claims.Coverage(0.95)
    certificate = certify(data, *asked, classes=["well", "ill"])
    stored = pb.Certificate.from_dict(json.loads(json.dumps(certificate.to_dict())))
    assert stored == certificate and str(stored) == str(certificate)
    assert pb.verify(stored, scorer())
    assert "thresholds match" in pb.verify(stored, scorer(), data)[-1]

    first, *others = certificate.claims
    edits = [
        {"claims": (replace(first, bound=0.99), *others)},
        {"claims": (replace(first, count=0), *others)},
        {"claims": (first,)},
        {"rule": replace(certificate.rule, offsets=(0.0, 0.0))},
        {"rule": replace(certificate.rule, limit=0.1)},
        {"grid": 1},
    ]
    for edit in edits:
        for true in (certificate, stored):
            with pytest.raises(pb.CertificateError):
                pb.verify(edited(true, **edit), scorer(), data)
