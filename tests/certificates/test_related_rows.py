"""Related rows are refused at every entry point, and independent ones pass."""

import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import StandardScaler
from torch.utils.data import TensorDataset

import pyro_pacbnn as pb
from pyro_pacbnn.data.examples import as_examples
from pyro_pacbnn.data.related.check import findings
from pyro_pacbnn.data.related.neighbours import Neighbours, sharing
from pyro_pacbnn.data.related.sample import Sample
from pyro_pacbnn.data.subjects import Subjects
from studies import related_problems as problems


def drawn(problem, rows=600, seed=0):
    return problem(np.random.default_rng(seed), rows)


def relation(x, y):
    sample = Sample.of(x, y.__getitem__, np.arange(len(y)), is_regression=y.dtype.kind == "f")
    return next((finding.relation for finding in findings(sample)), None)


def guess(x):
    return np.full(len(x), 0.4)


VISITS = drawn(problems.shuffled(problems.subjects(0.1, has_id=True)))
WITHOUT_IDS = VISITS[0].drop(columns="mrn").to_numpy("f"), VISITS[1]
TWICE = drawn(problems.shuffled(problems.repeated(1.0)))


@pytest.mark.parametrize("name", problems.HONEST)
def test_independent_rows_pass(name):
    assert relation(*drawn(problems.HONEST[name])) is None


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("subjects with an id", "column"),
        ("subjects with an id, and a quantity as the target", "column"),
        ("subjects with an id, and noise of 1.5", "column"),
        ("subjects with an id, and 25% of labels flipped", "column"),
        ("subjects without an id", "twins"),
        ("subjects without an id, with two rows each", "twins"),
        ("subjects without an id, and noise of 0.7", "twins"),
        ("a fifth of the rows twice", "copies"),
        ("a rare class, oversampled", "copies"),
        ("a rare class, interpolated", "interpolated"),
        ("a series with correlation 0.95", "order"),
        ("a series with correlation 0.9975, shuffled, with dates", "time"),
    ],
)
def test_planted_relations_are_named(name, expected):
    assert relation(*drawn(problems.PLANTED[name], 1000)) == expected


def test_the_nearest_relative_and_stranger_are_those_of_brute_force():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(50, 3))
    codes = np.arange(50) // 5
    distances = np.linalg.norm(points[:, None] - points, axis=2) + np.diag(np.full(50, np.inf))
    is_relative = codes[:, None] == codes
    found = Neighbours(points).nearest(np.arange(50), sharing(codes))
    assert (found.of_all == distances.argmin(1)).all()
    assert (found.relative == np.where(is_relative, distances, np.inf).argmin(1)).all()
    assert (found.stranger == np.where(is_relative, np.inf, distances).argmin(1)).all()


def test_a_column_that_only_spells_out_the_class_is_no_subject():
    x, y = drawn(problems.shuffled(problems.clusters(30, 30)))
    assert relation(x.assign(code=[f"c{label}" for label in y]), y) is None


def test_many_ids_that_share_nothing_but_their_label_are_subjects():
    rng = np.random.default_rng(0)
    patient = rng.permutation(np.repeat(np.arange(100), 6))
    x = pd.DataFrame(rng.normal(size=(600, 3))).assign(mrn=[f"P{number}" for number in patient])
    y = rng.integers(2, size=100)[patient]
    assert relation(x, y) == relation(x.assign(mrn=patient), y) == "column"
    assert relation(x, y ^ (rng.random(600) < 0.1)) is None  # A category that predicts well.
    assert relation(x, rng.normal(size=100)[patient]) is None  # A product and its price.
    assert relation(x.assign(mrn=patient), patient > 50) is None  # An age and its threshold.


def test_texts_and_sparse_rows_are_read_too():
    rng = np.random.default_rng(0)
    words = rng.integers(500, size=(100, 12))
    labels = rng.integers(2, size=100)
    texts = np.array([" ".join(f"w{word}" for word in row) for row in words], dtype=object)
    counts = sparse.csr_matrix(np.eye(500)[words].sum(1))
    thrice = rng.permutation(300) % 100
    for x in (texts, counts, pd.DataFrame({"review": texts})):
        assert relation(x, labels) is None
        copied = x.iloc[thrice] if isinstance(x, pd.DataFrame) else x[thrice]
        assert relation(copied, labels[thrice]) in ("copies", "column")


def test_a_large_table_is_judged_in_bounded_memory():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100_000, 6))
    twice = rng.permutation(200_000) % 100_000
    x, y = x[twice], rng.integers(2, size=100_000)[twice]
    tracemalloc.start()
    found = relation(x, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found == "copies" and peak < 50e6


def test_augmented_images_in_a_dataset_are_near_copies():
    stream = torch.Generator().manual_seed(0)
    images = torch.rand(60, 3, 16, 16, generator=stream).repeat(5, 1, 1, 1)
    images += 0.05 * torch.randn(images.shape, generator=stream)
    examples = as_examples(
        TensorDataset(images, torch.randint(4, (60,), generator=stream).repeat(5))
    )
    sample = Sample.of_examples(examples, np.arange(300), is_regression=False)
    assert next(findings(sample)).relation == "twins"


@pytest.mark.parametrize("predictor", ["gibbs", "draw", "ensemble"])
def test_every_certificate_of_a_bnn_is_refused(predictor):
    bnn = pb.BNN(torch.nn.Linear(20, 2))
    with pytest.raises(
        pb.RelatedRowsError, match=r"near copies.* 0\.0%.*groups=ids.*independent=True"
    ):
        pb.certify(bnn, WITHOUT_IDS, predictor=predictor)


@pytest.mark.parametrize("model", [guess, torch.nn.Linear(21, 2)])
def test_a_held_out_model_is_refused_and_the_column_is_named(model):
    with pytest.raises(pb.RelatedRowsError, match=r"column 'mrn'.*groups=X\['mrn'\]"):
        pb.certify(model, VISITS, held_out=True)
    assert pb.certify(model, VISITS, held_out=True, groups=VISITS[0].mrn).n == 60


def test_subjects_under_two_ids_each_are_still_refused():
    x, y = drawn(problems.subjects(0.1, has_id=True), 1000)
    halves = np.arange(1000) // 5
    with pytest.raises(pb.RelatedRowsError):
        pb.certify(guess, (x, y), held_out=True, groups=halves)


def test_the_callers_word_is_stored_and_printed():
    certificate = pb.certify(guess, VISITS, held_out=True, independent=True)
    stored = pb.Certificate.from_dict(json.loads(json.dumps(certificate.to_dict())))
    assert stored.independent and stored.n == 600
    assert "the caller's word that the rows are independent" in stored.statement
    assert any("not checked" in sentence for sentence in stored.assumptions)
    assert pb.verify(stored, guess, VISITS)


def test_distinct_rows_give_the_bound_of_the_originals():
    x, y = TWICE
    numbered = x.assign(row=np.arange(len(y))), y
    with pytest.raises(pb.RelatedRowsError, match=r"exact copies.*distinct=True"):
        pb.certify(guess, numbered, held_out=True)
    certificate = pb.certify(guess, numbered, held_out=True, distinct=True)
    originals = ~x.duplicated()
    assert certificate.bound == pb.certify(guess, (x[originals], y[originals]), held_out=True).bound
    assert certificate.n == 300 and "among distinct rows" in certificate.statement
    assert pb.verify(certificate, guess, numbered)


def test_distinct_is_no_repair_once_a_prior_has_seen_copies():
    data = TWICE[0].to_numpy("f"), TWICE[1]
    net = torch.nn.Linear(10, 2)
    bnn = pb.BNN(net)
    certificate = pb.certify(bnn, data, distinct=True, passes=1)
    assert certificate.n == 300 and pb.verify(certificate, bnn, data)
    fitted = pb.BNN(net, pb.fit_prior(net, data, epochs=1, scale=0.1, progress=False))
    with pytest.raises(pb.CertificateError, match="before fit_prior"):
        pb.certify(fitted, data, distinct=True)


class NeverFitted(LogisticRegression):
    def fit(self, X, y):
        raise AssertionError("the refusal must come before any training")


@pytest.mark.parametrize(
    "estimator",
    [
        pb.CertifiedClassifier(NeverFitted()),
        pb.BNNClassifier(epochs=10**6),
        pb.BNNClassifier(epochs=10**6, drop="mrn"),
        pb.BNNClassifier(epochs=10**6, preprocess=StandardScaler()),
        pb.BNNRegressor(epochs=10**6),
    ],
)
def test_the_estimators_refuse_before_training(estimator):
    with pytest.raises(pb.RelatedRowsError, match="add group='mrn'"):
        estimator.fit(*VISITS)


@pytest.mark.parametrize(
    "estimator",
    [
        pb.CertifiedClassifier(LogisticRegression()),
        pb.BNNClassifier(net="linear", epochs=1),
        pb.BNNClassifier(net="linear", epochs=1, preprocess=StandardScaler()),
    ],
)
def test_the_estimators_drop_copies_before_they_split(estimator):
    model = clone(estimator).set_params(distinct=True, fraction=0.5).fit(*TWICE)
    assert model.certificate_.n == 150 and model.certificate_.distinct
    if hasattr(model, "estimator_"):
        assert pb.verify(model.certificate_, model, TWICE)


def test_a_search_keeps_the_group_of_the_constructor_and_refuses_without_it():
    x, y = VISITS
    grid = {"estimator__n_neighbors": [1, 3]}
    model = pb.CertifiedClassifier(KNeighborsClassifier(), choices=2)
    search = GridSearchCV(model, grid, cv=GroupKFold(2), error_score="raise")
    with pytest.raises(pb.RelatedRowsError, match="a search does not pass its groups"):
        search.fit(*WITHOUT_IDS, groups=x.mrn)
    search.set_params(estimator__group="mrn").fit(x, y, groups=x.mrn)
    certificate = search.best_estimator_.certificate_
    assert certificate.by_subject and certificate.bound > 0.5


def test_values_in_place_of_a_columns_name_are_refused():
    with pytest.raises(pb.DataError, match="group takes the name of a column"):
        pb.CertifiedClassifier(LogisticRegression(), group=VISITS[0].mrn).fit(*VISITS)


def test_spellings_of_an_id_name_one_subject():
    long = "1" * 20
    ids = [7, "0007", 7.0, " 7", "P1", "p1 ", long, f"00{long}", long[:-1] + "2", "P01"]
    codes = pd.factorize(Subjects.of(ids, len(ids)).codes.numpy())[0]
    assert codes.tolist() == [0, 0, 0, 0, 1, 1, 2, 2, 3, 4]


def test_every_entry_point_counts_the_same_subjects():
    x, y = WITHOUT_IDS
    codes = pd.factorize(VISITS[0].mrn)[0].tolist()
    ids = [f"{code:04d}" if row % 2 else code for row, code in enumerate(codes)]
    net = torch.nn.Linear(20, 2)
    prior = pb.fit_prior(net, (x, y), groups=ids, epochs=1, scale=0.1, progress=False)
    assert pb.certify(pb.BNN(net, prior), (x, y), groups=ids, passes=1).n == 30
    assert pb.certify(guess, (x, y), groups=ids, held_out=True).n == 60
    for model in (pb.CertifiedClassifier(LogisticRegression()), pb.BNNClassifier(epochs=1)):
        assert model.set_params(fraction=0.5).fit(x, y, groups=ids).certificate_.n == 30


def test_a_row_number_in_an_array_does_not_tell_copies_apart():
    x, y = TWICE
    data = np.column_stack([np.arange(len(y)), x]), y
    model = pb.CertifiedClassifier(KNeighborsClassifier(), distinct=True, fraction=0.5).fit(*data)
    assert model.certificate_.n == 150 and pb.verify(model.certificate_, model, data)
