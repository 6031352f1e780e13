"""The benchmark runs and yields its rows. Its figures are no part of the tests."""

import math

import pytest

import pyro_pacbnn as pb
from studies.benchmarks import any_model, inference, training
from studies.benchmarks.problems import Problem

TINY = Problem(lambda: pb.nets.mlp(784, 10, hidden=(4,)), batch_size=8, steps=2)


def test_inference_has_a_row_for_each_call(monkeypatch):
    monkeypatch.setattr(inference, "PROBLEMS", {"tiny": TINY})
    monkeypatch.setattr(inference, "EXAMPLES", 50)
    rows = list(inference.inference_costs(rounds=1))
    assert [row["call"] for row in rows] == ["predict", "certify", "gradient_bound"]
    assert all(math.isfinite(row["each draw or pass"]) for row in rows)


def test_boosting_has_a_row_for_each_kind_of_input(monkeypatch):
    monkeypatch.setattr(any_model, "EXAMPLES", 300)
    monkeypatch.setattr(any_model, "TRAINING_EXAMPLES", 300)
    rows = list(any_model.boosting_costs(rounds=1))
    assert [row["inputs"] for row in rows] == ["an array", "a DataFrame with text"]
    assert all(row["certify, s"] > 0 for row in rows)


@pytest.mark.parametrize("model", training.MODELS)
def test_a_training_step_is_timed(model):
    assert training.time_fit(TINY, training.images(16), training.MODELS[model]) > 0


def test_the_memory_is_measured_on_rows_that_repeat():
    pytest.importorskip("psutil")
    from studies.benchmarks.memory import measure

    assert measure("certify", 3000, 1)["seconds"] > 0
