"""Nothing that a run fits may depend on the rows that its certificate counts."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from pyro_pacbnn.data.examples import as_examples, row_hashes
from pyro_pacbnn.data.files import ReadOptions
from pyro_pacbnn.data.split import locate
from pyro_pacbnn.workflow import modelling
from pyro_pacbnn.workflow.inputs import prepare, take
from pyro_pacbnn.workflow.named_sets import open_data
from pyro_pacbnn.workflow.settings import Settings, Training
from pyro_pacbnn.workflow.training import Trainer

ROWS = 100


def prepared(path, frame, settings):
    frame.to_csv(path, index=False)
    return prepare(open_data(str(path), ReadOptions(target="y")), settings)


def rows_of(y):
    """The target of row i is i + 0.5."""
    return set((y - 0.5).round().long().tolist())


@pytest.fixture
def frame():
    x = np.random.default_rng(0).normal(size=ROWS).round(3)
    return pd.DataFrame({"x": x, "kind": ["a", "b"] * (ROWS // 2), "y": np.arange(ROWS) + 0.5})


@pytest.mark.parametrize("prior", ["split", "gaussian"])
def test_preprocessing_and_tolerance_ignore_the_bound_and_test_rows(tmp_path, frame, prior):
    settings = Settings(prior=prior, fraction=0.25, seed=3)
    first = prepared(tmp_path / "t.csv", frame, settings)
    bound, test = rows_of(first.train[1][first.split.held_rows]), rows_of(first.test[1])
    assert (len(bound), len(test), len(bound | test), first.first_part) == (60, 20, 80, 20)
    assert 20 < np.mean(list(test)) < 80  # Not a block of the sorted file.

    frame.loc[list(bound | test), ["x", "kind", "y"]] = [7.25, "new", 999.5]
    second = prepared(tmp_path / "t.csv", frame, settings)
    assert second.encoder.to_dict() == first.encoder.to_dict()
    losses = [modelling.make_losses(settings, i.encoder, [i.train[1]]) for i in (first, second)]
    assert losses[0] == losses[1]
    assert second.fingerprint != first.fingerprint


def test_a_data_free_prior_never_gets_the_rows_that_set_the_preprocessing(tmp_path, frame):
    inputs = prepared(tmp_path / "t.csv", frame, Settings(prior="gaussian", fraction=0.25))
    held = set(range(ROWS)) - rows_of(inputs.train[1]) - rows_of(inputs.test[1])
    assert len(held) == 20
    assert inputs.encoder.target_mean == pytest.approx(np.mean(list(held)) + 0.5)


def test_the_split_prior_holds_back_the_same_rows_and_never_learns_from_them(tmp_path, frame):
    settings = Settings(
        net="linear", prior_training=Training(epochs=2), prior_weight_decays=(0.0, 50.0), seed=5
    )
    inputs = prepared(tmp_path / "t.csv", frame, settings)
    net = modelling.make_network(settings, inputs.encoder)
    trainer = Trainer(settings, inputs.encoder, torch.device("cpu"))
    prior = trainer.on_the_first_part(net, inputs.split.train)[0].prior
    counted = row_hashes(as_examples(take(inputs.train, inputs.split.held_rows)))
    assert len(prior.bound_rows) == 40 and locate(prior.bound_rows, counted)[1] == 0

    y = inputs.train[1].index_fill(0, inputs.split.held_rows, -1000.0)
    spoiled = replace(inputs.split, examples=as_examples((inputs.train[0], y)))
    other = trainer.on_the_first_part(net, spoiled.train)[0].prior
    assert all(torch.equal(value, other.state[name]) for name, value in prior.state.items())


def test_a_named_table_is_scaled_by_the_priors_rows_and_named_images_by_constants():
    diabetes = prepare(open_data("diabetes", ReadOptions()), Settings())
    is_prior = torch.ones(354, dtype=torch.bool).index_fill(0, diabetes.split.held_rows, False)
    assert diabetes.train[0][is_prior].mean(0).abs().max() < 1e-5
    assert diabetes.train[0].mean(0).abs().max() > 1e-2
    digits = prepare(open_data("digits", ReadOptions()), Settings(prior="gaussian"))
    assert (digits.first_part, len(digits.split.held_rows)) == (0, 1438)
