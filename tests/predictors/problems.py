"""Data in the forms that users have, and every claim of a certificate counted again by hand."""

import numpy as np
import pandas as pd
import pytest
from scipy import special

import pyro_pacbnn as pb
from pyro_pacbnn import claims
from pyro_pacbnn.certificates.holdout.foreign_models import split_of_user_rows
from pyro_pacbnn.certificates.holdout.modules import split_of_tensors
from tests.support import exact_upper


def certify(model, data, *asked, **options):
    return pb.certify(model, data, held_out=True, claims=asked, **options)


def points(n, labels=(0, 1), seed=0):
    """Each class lies further along the first of four axes."""
    rng = np.random.default_rng(seed)
    index = rng.integers(len(labels), size=n)
    x = rng.normal(size=(n, 4))
    x[:, 0] += 2.5 * index - 1.25
    return x, np.array(labels)[index]


def chance(x):
    """The true chance of the second of two classes in `points`."""
    return special.expit(2.5 * np.asarray(x)[:, 0])


def quantities(n, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, 4))
    return x, 3 * x[:, 0] + rng.normal(size=n)


def patients(n, seed=0):
    """A table with text and gaps, under an index that is out of order."""
    x, y = points(n, ("ill", "well"), seed)
    rng = np.random.default_rng(seed + 1)
    table = pd.DataFrame({"marker": x[:, 0], "age": 50 + 10 * x[:, 1]})
    table["site"] = rng.choice(["north", "south", None], n)
    table.loc[rng.random(n) < 0.1, "age"] = np.nan
    table.index = rng.permutation(n) + 1000
    return table, pd.Series(y, table.index)


def reviews(n, seed=0):
    rng = np.random.default_rng(seed)
    y = rng.random(n) < 0.5
    words = ["good", "fine", "film", "dull", "bad"]
    shares = {True: [0.3, 0.2, 0.3, 0.1, 0.1], False: [0.1, 0.1, 0.3, 0.2, 0.3]}
    return [" ".join(rng.choice(words, 8, p=shares[label])) for label in y.tolist()], y


def counted_rows(certificate, data, groups=None):
    split_of = split_of_user_rows if certificate.predictor == "fixed" else split_of_tensors
    split = split_of(data, groups, certificate.seed)
    return split.changed(needs_reference=certificate.set_aside > 0).counted_rows.numpy()


def every_claim(data, label=None):
    """With targets, and for a regression without the claims about a class."""
    halves = claims.GroupError(np.arange(len(data[1])) % 2, name="half")
    asked = [claims.AnsweredError(at_most=0.2), claims.Coverage(0.9), halves]
    if label is None:
        return asked
    return [claims.Recall(label, at_least=0.8), claims.Precision(label), *asked]


def assert_counted_as_decided(certificate, data, label=None, groups=None):
    """Every count is that of `decide`, and every bound is SciPy's for that count."""
    rows = counted_rows(certificate, data, groups)
    table = certificate.decide(data[0]).iloc[rows]
    y = np.asarray(data[1])[rows]
    prediction = table.prediction.to_numpy()
    answered = table.answered.to_numpy()
    if certificate.loss == "tolerance":
        wrong = np.abs(prediction - y) > certificate.loss_settings["tolerance"]
    else:
        wrong = prediction != y
    failures = {
        "answered-error": wrong[answered],
        "answered-share": ~answered,
        "error:half=0": wrong[rows % 2 == 0],
        "error:half=1": wrong[rows % 2 == 1],
    }
    if label is not None:
        failures[f"recall:{label}"] = wrong[y == label]
        failures[f"precision:{label}"] = wrong[prediction == label]
    if "set" in table:
        failures["coverage"] = np.array([t not in s for t, s in zip(y, table.set, strict=True)])
    elif "low" in table:
        failures["coverage"] = ((y < table.low) | (y > table.high)).to_numpy()

    level = 0.05 / (1 + len(certificate.claims))
    assert certificate.n == len(rows)
    expected = exact_upper(wrong.sum(), len(rows), level / certificate.grid)
    assert certificate.bound == pytest.approx(expected, rel=1e-6)
    for claim in certificate.claims:
        failed = failures[claim.name]
        assert (claim.count, claim.n) == (failed.sum(), len(failed)), claim.name
        upper = exact_upper(max(claim.count, claim.allowed), claim.n, level / claim.grid)
        assert claim.bound == pytest.approx(1 - upper if claim.is_lower else upper, abs=1e-7)
