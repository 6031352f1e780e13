"""Certificates that releases wrote as JSON come back unchanged, and verify with their models."""

import json
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import pyro_pacbnn as pb
from pyro_pacbnn import claims
from tests.support import mlp, scorer

STORED = Path(__file__).parents[1] / "cli"
RELEASES = ("format3", "format4")
DATA = tuple(load_file(STORED / "format1-more/examples.safetensors")[name] for name in "xy")
LINE = tuple(load_file(STORED / "format2/line.safetensors")[name] for name in "xy")
FRAME = pd.DataFrame(DATA[0].numpy(), columns=list("abcd"))
COST = pb.losses.Bounded(lambda outputs, y: 2.0 * (outputs.argmax(1) != y), 0, 2, name="cost")
MATCHES = "the empirical risk matches the data"


def opened(release, name):
    stored = json.loads((STORED / release / "pickled" / f"{name}.json").read_text())
    kind = pb.LogisticCertificate if name == "logistic" else pb.Certificate
    return stored, kind.from_dict(stored)


def linear(weight):
    net = scorer()
    net.weight.data = weight
    return net


@pytest.mark.parametrize("release", RELEASES)
def test_each_is_written_again_as_it_was_stored(release):
    names = [path.stem for path in (STORED / release / "pickled").glob("*.json")]
    assert len(names) == 8
    for name in names:
        stored, certificate = opened(release, name)
        assert json.loads(json.dumps(certificate.to_dict())) == stored, name


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("name", ["ensemble", "draw", "gibbs"])
def test_those_of_a_posterior_verify(release, name):
    bnn = pb.load(STORED / release / "pickled/ensemble-model", mlp())
    passed = pb.verify(opened(release, name)[1], bnn, (FRAME, DATA[1]))
    assert any("empirical risk" in check for check in passed)


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize(
    ("name", "weight", "data", "loss"),
    [
        ("held-out", torch.eye(3, 4), DATA, COST),
        ("held-out-regression", torch.tensor([[1.0, -0.5]]), LINE, None),
    ],
)
def test_those_of_a_held_out_network_verify_with_it_and_no_other(release, name, weight, data, loss):
    certificate = opened(release, name)[1]
    assert pb.verify(certificate, linear(weight))
    assert MATCHES in pb.verify(certificate, linear(weight), data, loss=loss)
    with pytest.raises(pb.CertificateError, match="model is not"):
        pb.verify(certificate, linear(2 * weight))


@pytest.mark.parametrize("release", RELEASES)
def test_the_same_request_gives_the_same_claims_and_decisions_now(release):
    asked = [claims.Recall(1, at_least=0.85), claims.AnsweredError()]
    now = pb.certify(linear(torch.eye(3, 4)), DATA, held_out=True, loss=COST, claims=asked)
    for ours, theirs in zip(now.claims, opened(release, "held-out")[1].claims, strict=True):
        assert (ours.name, ours.count, ours.n) == (theirs.name, theirs.count, theirs.n)
    then = pd.read_csv(STORED / release / "pickled/held-out.csv")
    pd.testing.assert_frame_equal(now.decide(DATA[0][:20]), then, rtol=1e-4)
