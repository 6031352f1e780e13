"""A true certificate verifies under other rounding, and a changed one does not."""

import json
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

import pyro_pacbnn as pb
from tests.support import blobs, edited, fit, fit_prior, mlp, with_bound


class TF32(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is functional.linear:
            coarse = [(a.view(torch.int32) + 0x1000) & ~0x1FFF for a in args[:2]]
            args = (*(a.view(torch.float32) for a in coarse), *args[2:])
        return func(*args, **(kwargs or {}))


@pytest.fixture(scope="module")
def noisy_problem():
    x, y = blobs(20_000)
    data = x + 2 * torch.randn(x.shape, generator=torch.Generator().manual_seed(1)), y
    return pb.BNN(mlp(), fit_prior(mlp(), data, epochs=2, batch_size=512, lr=0.03)), data


@pytest.mark.parametrize("loss", ["zero-one", "nll"])
def test_flipped_predictions_are_accepted_and_named_and_a_changed_risk_is_not(noisy_problem, loss):
    bnn, data = noisy_problem
    said = []
    for seed in range(4):
        with TF32():
            true = pb.certify(bnn, data, predictor="draw", loss=loss, seed=seed)
        said += pb.verify(true, bnn, data)
    assert any("but for rounding" in check for check in said)
    for forged, figure in (
        (with_bound(edited(true, empirical_risk=true.empirical_risk - 0.004)), "empirical risk"),
        (edited(true, holdout_bound=true.holdout_bound - 0.004), "hold-out bound"),
        (replace(true, trivial_risk=0.9), "trivial risk"),
    ):
        with pytest.raises(pb.CertificateError, match=figure):
            pb.verify(replace(forged, platform="a GPU"), bnn, data)


def test_a_gibbs_risk_of_this_platform_may_differ_by_rounding_alone(noisy_problem):
    bnn, data = noisy_problem
    with TF32():
        true = pb.certify(bnn, data, passes=5, mc_method="shared-betting")
    assert "Monte Carlo" not in " ".join(pb.verify(true, bnn, data))
    true = pb.certify(bnn, data, passes=5)
    forged = with_bound(edited(true, empirical_risk=true.empirical_risk - 0.002))
    with pytest.raises(pb.CertificateError, match="empirical risk"):
        pb.verify(forged, bnn, data)


def test_a_certificate_names_its_format_and_a_later_one_asks_for_an_upgrade():
    stored = pb.certify(pb.BNN(mlp()), blobs(), passes=1).to_dict()
    assert stored["format"] == 7
    with pytest.raises(pb.CertificateError, match="upgrade"):
        pb.Certificate.from_dict(stored | {"format": 99})
    with pytest.raises(pb.CertificateError, match="edited"):
        pb.Certificate.from_dict(stored | {"format": 1})


def test_a_logistic_certificate_verifies_and_each_edit_is_caught():
    data, bnn = blobs(), pb.BNN(nn.Sequential(pb.NormClip(2.0), nn.Linear(4, 3)))
    fit(bnn, data, epochs=2)
    true = pb.certify_logistic(bnn, data)
    assert pb.LogisticCertificate.from_dict(json.loads(json.dumps(true.to_dict()))) == true
    assert len(pb.verify(true, bnn, data)) == len(pb.verify(true, bnn)) + 1
    for name in ("bound", "gap", "kl", "lam", "radius", "delta", "empirical_risk_bound"):
        with pytest.raises(pb.CertificateError, match="recomputing"):
            pb.verify(replace(true, **{name: 0.99 * getattr(true, name)}), bnn)
    lower = replace(true, empirical_risk_bound=0.5, bound=0.5 + true.gap)
    for certificate, examples, cause in ((lower, data, "risk"), (true, blobs(seed=1), "data is")):
        with pytest.raises(pb.CertificateError, match=cause):
            pb.verify(certificate, bnn, examples)
