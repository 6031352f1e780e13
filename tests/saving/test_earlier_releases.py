"""What 0.3.0 and 0.4.0 pickled, and the run folders that they wrote, open as certificates."""

import io
import json
import shutil
import sys
from importlib import import_module
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import pyro_pacbnn as pb
from pyro_pacbnn.cli import main
from pyro_pacbnn.storage.migrations import present_name
from tests.support import mlp

STORED = Path(__file__).parents[1] / "cli"
DATA = tuple(load_file(STORED / "format1-more/examples.safetensors")[name] for name in "xy")
LINE = tuple(load_file(STORED / "format2/line.safetensors")[name] for name in "xy")
FRAME = pd.DataFrame(DATA[0].numpy(), columns=list("abcd"))
DECIDING = {
    "ensemble": (FRAME, mlp),
    "student-t": (LINE[0], lambda: pb.BNN(mlp(2, 4, 1), likelihood=pb.likelihoods.StudentT(4.0))),
    "held-out": (DATA[0], lambda: nn.Linear(4, 3, bias=False)),
    "held-out-regression": (LINE[0], lambda: nn.Linear(2, 1, bias=False)),
}
# Beside the certificate itself, all of ours that a pickled one could name.
HELD_BY_A_NETWORK = {
    "_scattering": "Scattering",
    "data.seen": "Seen",
    "model.calling": "Takes",
    "model.hand_written": "_ReadParameter",
    "model.isolation": "ParamShelf InertContext _LocalContext",
    "model.likelihoods.base": "Likelihood FromFunction InModel",
    "model.likelihoods.classification": "Categorical Bernoulli",
    "model.likelihoods.regression": "Gaussian StudentT Poisson",
    "model.observing": "Observer Predictor",
    "model.ownership": "keep_dropout_on",
    "nets": "GaussianNoise _GlobalMax _ChannelsLast",
    "nets.backbones": "ImageBackbone TextBackbone",
    "nets.norm_clip": "NormClip",
    "nets.scattering": "Scattering",
    "nets.tables": "TableFeatures",
    "uncertainty.ensemble": "Ensemble",
    "uncertainty.familiarity": "Familiarity",
    "workflow.networks": "Rescale",
}


@pytest.fixture(params=["format3", "format4"])
def pinned(request):
    return STORED / request.param / "pickled"


def opened(folder, name):
    return pb.load_certificate(folder / f"{name}.pt", trusted=True)


@pytest.mark.parametrize("name", [*DECIDING, "draw", "gibbs", "estimator", "logistic"])
def test_it_says_what_it_said(pinned, name, tmp_path):
    stated = json.loads((pinned / f"{name}.json").read_text())
    certificate = opened(pinned, name)
    assert certificate.to_dict() == stated
    pb.save(certificate, tmp_path)
    assert pb.load_certificate(tmp_path).to_dict() == stated
    assert pb.load_certificate(pinned / f"{name}.json").to_dict() == stated
    assert not [module for module in sys.modules if module.startswith("pyro_pacbnn.bounds")]


@pytest.mark.parametrize("name", DECIDING)
def test_it_decides_as_it_did_also_in_the_new_form(pinned, name, tmp_path):
    x, code = DECIDING[name]
    certificate = opened(pinned, name)
    decisions = certificate.decide(x[:20])
    written = pd.read_csv(io.StringIO(decisions.to_csv(index=False)))
    pd.testing.assert_frame_equal(written, pd.read_csv(pinned / f"{name}.csv"), atol=1e-5)
    pb.save(certificate, tmp_path)
    assert pb.load_certificate(tmp_path, code()).decide(x[:20]).equals(decisions)


def test_it_verifies(pinned):
    bnn = pb.load(pinned / "ensemble-model", mlp())
    for name in ("ensemble", "draw", "gibbs"):
        assert len(pb.verify(opened(pinned, name), bnn, (FRAME, DATA[1]))) >= 4


def test_a_draw_keeps_its_network(pinned, tmp_path):
    pb.save(opened(pinned, "draw"), tmp_path)
    expected = load_file(pinned / "draw.safetensors")["outputs"]
    for certificate in (opened(pinned, "draw"), pb.load_certificate(tmp_path, mlp())):
        torch.testing.assert_close(certificate.network(DATA[0][:20]), expected)


def test_an_estimators_certificate_refuses_to_decide(pinned, tmp_path):
    pb.save(opened(pinned, "estimator"), tmp_path)
    for certificate in (opened(pinned, "estimator"), pb.load_certificate(tmp_path)):
        with pytest.raises(pb.CertificateError, match="left the encoder out"):
            certificate.decide(FRAME[["a"]])


def test_a_pickle_needs_trust_and_a_certificate_in_it(pinned, tmp_path):
    with pytest.raises(pb.StorageError, match=r"can run any code.*trusted=True"):
        pb.load_certificate(pinned / "ensemble.pt")
    (tmp_path / "cut.pt").write_bytes((pinned / "ensemble.pt").read_bytes()[:900])
    torch.save(mlp(), tmp_path / "net.pt")
    for name, cause in (("cut", "is cut short"), ("net", "holds a Sequential")):
        with pytest.raises(pb.StorageError, match=f"{name}.pt {cause}"):
            opened(tmp_path, name)


@pytest.mark.parametrize(("module", "names"), HELD_BY_A_NETWORK.items())
def test_each_old_name_leads_somewhere(module, names):
    for name in names.split():
        home, now = present_name(f"pyro_pacbnn.{module}", name)
        assert callable(getattr(import_module(home), now))


def test_a_run_folder_gives_its_certificate(tmp_path):
    table = FRAME.assign(kind=DATA[1].numpy() + 7)
    table.to_csv(tmp_path / "table.csv", index=False)
    run = tmp_path / "run"
    options = ["--target", "kind", "--epochs", "2", "--net", "table:4", "--no-reports"]
    with pytest.raises(SystemExit, match="0"):
        main(["run", str(tmp_path / "table.csv"), *options, "--out", str(run)])
    expected = pb.load_run(run).decide(FRAME)
    certificate = pb.load_certificate(run)
    assert certificate.decide(FRAME, details=True).equals(expected)
    with pytest.raises(pb.StorageError, match="belongs to a run"):
        pb.save(certificate, run, overwrite=True)
    pb.save(certificate, tmp_path / "kept")
    shutil.rmtree(run)
    assert pb.load_certificate(tmp_path / "kept").decide(FRAME, details=True).equals(expected)
