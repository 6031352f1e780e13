"""Rows that steer a run from outside its batches are on the network's record."""

import pandas as pd
import pyro
import pytest
import torch
from torch.utils.data import TensorDataset

import pyro_pacbnn as pb
from tests.support import blobs, fit, mlp


def test_validation_rows_that_set_a_schedulers_rates_are_not_unseen():
    arguments = {"optimizer": torch.optim.Adam, "optim_args": {"lr": 0.1}, "patience": 0}
    bnn = pb.BNN(mlp())
    plateau = pyro.optim.ReduceLROnPlateau(arguments)
    fit(bnn, blobs(), epochs=2, validation=blobs(seed=1), optimizer=plateau)
    pb.certify(bnn.network(), blobs(seed=2), held_out=True)
    with pytest.raises(pb.CertificateError, match="fitted on"):
        pb.certify(bnn.network(), blobs(seed=1), held_out=True)


@pytest.mark.parametrize("changed", ["data", "validation"])
def test_a_run_does_not_resume_from_one_that_learned_from_other_rows(changed, tmp_path):
    options = {"epochs": 1, "patience": 1, "checkpoint": tmp_path / "c", "resume": True}
    options |= {"data": TensorDataset(*blobs()), "validation": blobs(seed=1)}
    for _ in range(2):
        fit(pb.BNN(mlp()), **options)
    with pytest.raises(pb.StorageError, match="another set of examples"):
        fit(pb.BNN(mlp()), **options | {changed: TensorDataset(*blobs(seed=2))})


def test_validation_columns_are_matched_by_name_before_a_weight_is_chosen_on_them():
    def framed(x, y):
        return pd.DataFrame(x.numpy()).add_prefix("x"), y

    x, y = framed(*blobs(seed=1))
    scores = []
    for columns in (x.columns, x.columns[::-1]):
        bnn = pb.BNN(mlp())
        history = fit(bnn, framed(*blobs()), epochs=1, kl_weight="auto", validation=(x[columns], y))
        scores.append(history["validation_nll"].dropna().tolist())
    assert scores[0] == scores[1]
    with pytest.raises(pb.CertificateError, match="fitted on"):
        pb.certify(bnn.network(), blobs(seed=1), held_out=True)
