import numpy as np
import pandas as pd
import pytest
import torch

import pyro_pacbnn as pb
from pyro_pacbnn.nets.tables import RAMP_HEIGHT, TableFeatures
from pyro_pacbnn.tables.encode.columns import knots

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_weighted_ramps_are_numpys_interpolation():
    at, heights = [-2.0, -0.5, 0.25, 3.0], np.array([1.0, -2.0, 0.5, 4.0])
    x = torch.linspace(-4, 4, 33)[:, None]
    ramps = TableFeatures(1, {0: at}, {})(x).detach()[:, 1:].numpy() / RAMP_HEIGHT
    expected = np.interp(x[:, 0], at, heights) - np.interp(0, at, heights)
    np.testing.assert_allclose(ramps @ np.diff(heights), expected, atol=1e-5)


def test_features_stay_bounded_and_each_index_finds_its_own_embedding():
    features = TableFeatures(2, {0: [-1, 0, 1]}, {1: 5000})
    x = torch.stack([torch.linspace(-3e29, 3e29, 5000), torch.arange(5000) / 5000], 1)
    found = features(x)
    assert found[:, :3].abs().max() <= 3.0001
    torch.testing.assert_close(found[:, 3:], features.embeddings[0].weight)


def test_knots_divide_a_thin_tail_and_skip_a_flag():
    mostly_zero = np.r_[np.zeros(10_000), np.arange(1.0, 101.0)]
    assert knots(mostly_zero, 8) == (0, 25, 50, 75, 100)
    assert knots(np.array([0.0, 1.0, np.nan] * 9), 8) == ()


def shops(rows, seed):
    rng = np.random.default_rng(seed)
    shop, price = rng.integers(0, 80, rows), rng.uniform(0, 10, rows).round(3)
    frame = pd.DataFrame({"shop": [f"shop {chr(97 + s % 9)}{chr(97 + s // 9)}" for s in shop]})
    return frame.assign(price=price), (shop % 3 == 0) ^ (price > 7)


def test_it_embeds_many_categories_and_learns_them():
    model = pb.BNNClassifier(net="table:32", epochs=60).fit(*shops(3000, 0))
    assert len(model.bnn_.net.features.embeddings) == 1
    new, y = shops(1000, 1)
    assert (model.predict(new) != y).mean() < model.certificate_.bound < 0.1
    assert len(model.predict(new.assign(shop="opened today"))) == 1000


def test_the_counted_rows_shape_nothing_in_the_model():
    x, y = shops(400, 0)
    counted = pb.split_indices(400, 0.5, 0)[1].numpy()
    other, other_y = x.copy(), y.copy()
    other.loc[counted, "price"] *= 3
    other.loc[counted[::2], "shop"] = "another shop"
    other_y[counted] = ~y[counted]
    one, two = (
        pb.BNNClassifier(net="table:8", epochs=4, fraction=0.5).fit(*data).bnn_.state_dict()
        for data in ((x, y), (other, other_y))
    )
    assert len(one["net.features.starts"]) > 2
    torch.testing.assert_close(one, two, rtol=0, atol=0)


def test_a_few_huge_values_do_not_erase_a_column():
    x = pd.DataFrame({"a": np.random.default_rng(0).normal(50, 10, 600)})
    y, spoiled = x["a"] > 50, x.assign(a=x["a"].mask(x.index % 50 == 0, 999_999_999))
    assert pb.BNNClassifier(net="table:8", epochs=40).fit(spoiled, y).score(x, y) > 0.95
