"""Ordinary ways of passing things, which must be read as they were meant or be refused."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset

import pyro_pacbnn as pb
from pyro_pacbnn import claims
from tests.support import Function, blobs, fit_prior, line, scored, scorer

X, Y = DATA = blobs(300, features=3)
FRAME = pd.DataFrame(X.numpy(), columns=[*"abc"]).assign(y=Y.numpy(), id=np.arange(300) // 3)
SHUFFLED = FRAME.sample(frac=1, random_state=0)
ROWS = torch.randperm(300, generator=torch.Generator().manual_seed(0))[:200]


def certify(data=DATA, net=None, **options):
    return pb.certify(scorer(3) if net is None else net, data, held_out=True, **options)


@pytest.mark.parametrize(
    ("data", "ids", "cause"),
    [
        ((SHUFFLED[[*"abc"]], SHUFFLED.y), FRAME.id, "another index"),
        (DataLoader(TensorDataset(X, Y), sampler=SubsetRandomSampler(ROWS)), ROWS // 3, "Subset"),
    ],
)
def test_entries_that_may_belong_to_other_rows_are_refused(data, ids, cause):
    for call in (
        lambda: fit_prior(nn.Linear(3, 3), data, groups=ids),
        lambda: certify(data, groups=ids),
        lambda: certify(data, claims=[claims.GroupError(ids % 2)]),
    ):
        with pytest.raises(ValueError, match=cause):
            call()


def test_entries_follow_the_dataset_however_its_loader_shuffles():
    subset, ids = Subset(TensorDataset(X, Y), ROWS), ROWS // 3
    expected = certify((X[ROWS], Y[ROWS]), groups=ids)
    for data in (subset, DataLoader(subset, batch_size=7, shuffle=True)):
        assert certify(data, groups=ids) == expected


def test_ones_own_loss_keeps_its_meaning_or_is_refused():
    def missed(read):
        return pb.losses.Bounded(lambda o, y: ((read(o)[:, 1] > 0.5) & (y != 1)).double(), 0, 1)

    with pytest.raises(pb.CertificateError, match="softmax"):
        certify(loss=missed(lambda outputs: outputs))
    loss = missed(lambda outputs: outputs.softmax(1))
    expected = ((X.softmax(1)[:, 1] > 0.5) & (Y != 1)).double().mean()
    assert certify(loss=loss).empirical_risk == pytest.approx(float(expected))
    with pytest.raises(pb.CertificateError, match="reads probabilities"):
        certify(loss=loss, claims=[claims.Recall(1, 0.95)])


def test_ones_own_loss_is_about_the_rule_with_its_thresholds_moved():
    cost = pb.losses.Bounded(lambda outputs, y: 2.0 * (outputs.argmax(1) != y), 0, 2)
    moved = certify(loss=cost, claims=[claims.Recall(1, 0.97)])
    wrong = moved.decide(X).prediction != Y.numpy()
    assert moved.empirical_risk == pytest.approx(2 * wrong.mean())
    assert moved.empirical_risk != certify(loss=cost).empirical_risk
    assert moved.grid > 1
    assert "with the thresholds that it decides by" in moved.statement


def test_ones_own_claim_cannot_read_wrong_where_it_has_no_meaning():
    class TooLow(claims.Claim):
        def failed(self, rows):
            return rows.wrong & (rows.prediction < rows.y)

    x, y = line()
    with pytest.raises(pb.CertificateError, match="Tolerance"):
        certify((x[:, :1], y), scorer(), loss=pb.losses.CappedSquaredError(9), claims=[TooLow()])


@pytest.mark.parametrize("classes", [[1, 0, 2], {"a": 2, "b": 1, "c": 0}, {*"abc"}, "abc"])
def test_names_that_could_swap_the_labels_are_refused(classes):
    with pytest.raises(pb.CertificateError, match="in that order"):
        certify(classes=classes)


def test_numpys_names_become_plain_ones():
    certificate = certify(classes=[*np.array([3, 5, 7])], claims=[claims.Recall(5)])
    assert "class 5," in str(certificate) and json.dumps(certificate.to_dict())


@pytest.mark.parametrize(
    ("net", "data"),
    [
        (nn.Sequential(scorer(), nn.Sigmoid()).requires_grad_(False), scored(50)),
        (nn.Sequential(scorer(3), nn.Softmax(1)), DATA),
        (nn.Sequential(scorer(3), Function(lambda o: o.log_softmax(1).exp())), DATA),
    ],
)
def test_probabilities_are_not_read_as_logits(net, data):
    with pytest.raises(pb.CertificateError, match="ends in a"):
        certify(data, net)


def test_the_task_does_not_hang_on_the_dtype_of_the_targets():
    x, y = scored(200)
    assert certify((x, y.float()), scorer()).bound == certify((x, y), scorer()).bound
    assert certify((X, Y.float())).bound == certify().bound
    assert certify((x, x[:, 0].round().long()), scorer()).loss == "tolerance"


def test_decide_matches_columns_by_name():
    certificate = certify((FRAME[[*"abc"]], FRAME.y), claims=[claims.AnsweredError()])
    expected = certificate.decide(X).iloc[SHUFFLED.index]
    pd.testing.assert_frame_equal(certificate.decide(SHUFFLED[["id", *"cba"]]), expected)
    assert len(certificate.decide(FRAME.astype(int))) == 300
    with pytest.raises(pb.DataError, match="lack the columns"):
        certificate.decide(FRAME[[*"ab"]])


def test_a_moved_threshold_moves_the_doubt_and_the_sets_with_it():
    asked = [claims.Recall(1, 0.97), claims.Coverage(0.8), claims.AnsweredError()]
    table = certify(scored(), scorer(), claims=asked).decide(torch.linspace(-9, 6, 200)[:, None])
    border = table.prediction.idxmax()
    assert not table.answered[border] and table.answered[border + 16 : 170].all()
    assert all(row.prediction in row.set for row in table.itertuples())


def test_a_rare_class_is_not_unfamiliar_for_being_rare():
    x, y = scored(10_000, share=0.02)
    x = x + 6 * y[:, None]
    certificate = certify((x, y), scorer(), claims=[claims.AnsweredError()])
    assert certificate.decide(x[y == 1]).answered.mean() > 0.85


def test_an_overconfident_network_stays_on_the_grids():
    x, y = scored(4000)
    plain, loud = (
        certify((gain * x, y), scorer(), claims=[claims.Recall(1, 0.95)]) for gain in (1, 20)
    )
    assert loud.bound == pytest.approx(plain.bound, abs=0.02)
