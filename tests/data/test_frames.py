import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import pyro_pacbnn as pb

FRAME = pd.DataFrame(np.random.default_rng(0).integers(0, 4, (80, 3)), columns=[*"abc"])
Y = (FRAME["a"] > 1).astype(int)
QUICK = {"epochs": 2, "progress": False}


def probs(bnn, x):
    return pb.predict(bnn, x, draws=2).probs


@pytest.fixture(params=["fit", "fit_prior"])
def bnn(request):
    net = pb.nets.mlp(3, 2, hidden=(4,))
    if request.param == "fit_prior":
        return pb.BNN(net, pb.fit_prior(net, (FRAME, Y), **QUICK))
    pb.fit(bnn := pb.BNN(net), (FRAME, Y), **QUICK)
    return bnn


def test_whole_numbers_and_other_orders_give_the_same_predictions(bnn, tmp_path):
    pb.save(bnn, tmp_path)
    expected = probs(bnn, FRAME.to_numpy(np.float32))
    for model in (bnn, pb.load(tmp_path, pb.nets.mlp(3, 2, hidden=(4,)))):
        for x in (FRAME, FRAME[[*"cba"]], FRAME.assign(note="x"), FRAME.convert_dtypes()):
            assert torch.equal(probs(model, x), expected)


def test_everything_that_takes_data_matches_by_name(bnn):
    data, turned = (FRAME, Y), (FRAME[[*"cba"]], Y)
    assert pb.evaluate(bnn, data).equals(pb.evaluate(bnn, turned))
    first, second = (pb.certify(bnn, given, predictor="ensemble") for given in (data, turned))
    assert first.bound == second.bound and second.columns == ("a", "b", "c")
    assert second.decide(FRAME).equals(first.decide(turned[0]))
    assert (
        pb.gradient_bound(bnn, data, draws=30).gap == pb.gradient_bound(bnn, turned, draws=30).gap
    )


def test_other_names_are_refused(bnn):
    for x in (FRAME[[*"ab"]], FRAME.set_axis([*"bax"], axis=1)):
        with pytest.raises(pb.DataError, match="lack the columns 'c'"):
            probs(bnn, x)
    for names in ("abx", "CBA", "xxx"):
        with pytest.raises(pb.DataError, match=r"lack the columns .*rename them"):
            probs(bnn, FRAME.set_axis([*names], axis=1))
    assert torch.equal(probs(bnn, FRAME.set_axis(range(3), axis=1)), probs(bnn, FRAME))


def test_an_embedding_still_gets_whole_numbers():
    bnn = pb.BNN(nn.Sequential(nn.Embedding(4, 2), nn.Flatten(), nn.Linear(6, 2)))
    pb.fit(bnn, (FRAME, Y), **QUICK)
    assert torch.equal(probs(bnn, FRAME), probs(bnn, torch.tensor(FRAME.to_numpy())))


@pytest.mark.parametrize(
    ("column", "cause"),
    [(FRAME["b"].astype("Int64").mask(FRAME.index == 7), "first in row 7"), ("red", "'red'")],
)
def test_a_bad_column_is_named(column, cause):
    with pytest.raises(pb.DataError, match=f"column 'b' .*{cause}"):
        pb.fit(pb.BNN(pb.nets.mlp(3, 2)), (FRAME.assign(b=column), Y), **QUICK)
