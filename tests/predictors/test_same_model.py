"""`verify` knows a foreign model again, in any process, and notices another one."""

import json
import pickle
import re
import subprocess
import sys
import types
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.neighbors import KNeighborsClassifier

import pyro_pacbnn as pb
from tests.predictors.problems import certify, chance, points
from tests.predictors.test_any_model import ESTIMATORS
from tests.support import mlp

MODELS = ESTIMATORS | {"search tree": (KNeighborsClassifier(algorithm="kd_tree"), points, 1)}
DATA = points(300)
VERIFY = """
import json, pickle, sys
import pyro_pacbnn as pb
for stored, model, data in pickle.load(sys.stdin.buffer):
    certificate = pb.Certificate.from_dict(json.loads(stored))
    print(pb.verify(certificate, model)[0], "/", pb.verify(certificate, model, data)[0])
"""


def test_the_same_model_verifies_after_a_pickle_in_a_new_process():
    cases = [(clone(e).fit(*sample(200, seed=5)), sample(300)) for e, sample, _ in MODELS.values()]
    cases += [(chance, DATA), (cases[0][0].predict_proba, DATA), (Cutoff(0.3), DATA)]
    sent = [(json.dumps(certify(model, data).to_dict()), model, data) for model, data in cases]
    done = subprocess.run(
        [sys.executable, "-c", VERIFY],
        input=pickle.dumps(sent),
        capture_output=True,
        cwd=Path(__file__).parents[2],
        check=False,
    )
    expected = "the model is the certified one / the model gives the certified outputs"
    assert done.stdout.decode().splitlines() == [expected] * len(cases), done.stderr.decode()


def assert_told_apart(model, other, data=DATA):
    certificate = certify(model, data)
    assert pb.verify(certificate, model)[0] == "the model is the certified one"
    for given in (None, data):
        with pytest.raises(pb.CertificateError, match="model is not"):
            pb.verify(certificate, other, given)


@pytest.mark.parametrize("name", MODELS)
def test_an_estimator_that_was_fitted_on_other_rows_is_another(name):
    estimator, sample, _ = MODELS[name]
    model, other = (clone(estimator).fit(*sample(200, seed=seed)) for seed in (5, 6))
    assert_told_apart(model, other, sample(300))


class Cutoff:
    def __init__(self, at):
        self.at = at

    def __call__(self, x):
        return x[:, 0] > self.at


def by_closure(at):
    return lambda x: x[:, 0] > at


def by_global(at):
    return eval("lambda x: x[:, 0] > at", {"at": at})


def by_code(at):
    return eval(f"lambda x: x[:, 0] > {at}")


def by_method(at):
    return type("Model", (), {"predict": eval(f"lambda self, x: x[:, 0] > {at}")})()


def by_module(at):
    settings = types.ModuleType("settings")
    settings.at = at
    return lambda x: x[:, 0] > settings.at


def by_cache(at):
    cutoff = lru_cache(lambda: at)
    return lambda x: x[:, 0] > cutoff()


def by_index(at):
    table = pd.Series([0, 1], ["at", "other"] if at else ["other", "at"])
    return lambda x: x[:, 0] > table["at"]


def by_pattern(at):
    pattern = re.compile(f"^{at}")
    return lambda x: x[:, 0] > bool(pattern.match("1"))


def by_network(at):
    net = mlp(4, 8, 2, seed=at)
    return lambda x: torch.softmax(net(torch.tensor(x).float()), 1)


def by_partial(at):
    return partial(lambda x, at: x[:, 0] > at, at=at)


@pytest.mark.parametrize(
    "make",
    [
        Cutoff,
        by_closure,
        by_global,
        by_code,
        by_method,
        by_module,
        by_cache,
        by_index,
        by_partial,
        by_pattern,
        by_network,
    ],
)
def test_a_function_with_another_constant_is_another(make):
    assert_told_apart(make(0), make(1))
    assert pb.verify(certify(make(0), DATA), make(0))


def test_a_variable_that_only_shares_an_attributes_name_is_no_part_of_a_function():
    first, second = (eval("lambda x: x.T[0] > 0", {"T": value}) for value in (1, 2))
    assert pb.verify(certify(first, DATA), second)[0] == "the model is the certified one"


def test_the_same_function_in_other_words_is_known_by_its_outputs():
    certificate = certify(by_closure(0), DATA)
    with pytest.raises(pb.CertificateError, match="pass the data"):
        pb.verify(certificate, Cutoff(0))
    assert pb.verify(certificate, Cutoff(0), DATA)[0] == "the model gives the certified outputs"


def test_other_probabilities_with_the_same_predictions_are_noticed():
    assert_told_apart(chance, lambda x: chance(1.1 * x))


def test_a_model_that_cannot_be_read_is_not_said_to_be_the_same():
    class Session(Cutoff):
        def __reduce_ex__(self, protocol):
            raise TypeError("it lives in another runtime")

    certificate = certify(Session(0), DATA)
    with pytest.raises(pb.CertificateError, match="'Session' cannot be read"):
        pb.verify(certificate, Session(1))
    assert pb.verify(certificate, Session(0), DATA)
    with pytest.raises(pb.CertificateError, match="model is not"):
        pb.verify(certificate, Session(1), DATA)


def test_other_data_is_noticed_and_another_order_is_not():
    x, y = DATA
    certificate = certify(chance, DATA)
    assert pb.verify(certificate, chance, (x[::-1], y[::-1]))
    with pytest.raises(pb.CertificateError, match="data is not"):
        pb.verify(certificate, chance, (x, np.roll(y, 1)))
