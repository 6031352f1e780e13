import json
from importlib.util import find_spec
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import pyro_pacbnn as pb

CODE = """
from pathlib import Path
import pyro, pyro.distributions as dist, torch
from torch import nn

Path("was-run").touch()

def make(input_shape, outputs):
    return nn.Linear(input_shape[0], outputs)

def layer_scale(site):
    return dist.Normal(0.0, pyro.sample("scale", dist.LogNormal(-1.0, 0.5)))

CENTRE = torch.zeros((), requires_grad=True)

def learnable(site):
    return dist.Normal(CENTRE, 1.0)

def activated(input_shape, outputs):
    class Net(nn.Linear):
        def forward(self, x):
            return super().forward(torch.tanh(x))

    return Net(input_shape[0], outputs)

def too_wide(input_shape, outputs):
    return nn.Linear(input_shape[0], outputs + 1)

def wrong_inputs():
    return nn.Linear(99, 2)

def normed(input_shape, outputs):
    return nn.Sequential(make(input_shape, outputs), nn.BatchNorm1d(outputs))

def mixes_rows(input_shape, outputs):
    return nn.Sequential(make(input_shape, outputs), nn.Softmax(dim=0))
"""


@pytest.fixture
def mine(pacbnn):
    Path("mine.py").write_text(CODE)
    return Path("mine.py").resolve()


def test_a_folder_never_runs_code_and_a_sampled_kl_certifies_a_stored_draw(pacbnn, mine):
    own = f"--net '{mine}:make' --prior '{mine}:layer_scale'"
    pacbnn(f"run fruit.csv --target fruit {own} --epochs 3 --no-reports --out own")
    assert json.loads(Path("own/certificate.json").read_text())["predictor"] == "draw"
    assert mine.parent.name not in Path("own/run.json").read_text()

    Path("was-run").unlink()
    assert "--net FILE.py:NAME" in pacbnn.error("predict own fruit.csv")
    assert "--net FILE.py:NAME" in pacbnn.error("verify own")
    assert "--prior FILE.py:NAME" in pacbnn.error("verify own --net mine.py:make")
    assert not Path("was-run").exists()

    assert "empirical risk matches" in pacbnn(f"verify own {own}").stdout
    assert "has changed" not in pacbnn(f"predict own fruit.csv {own} --out guesses.csv").stderr
    mine.write_text(CODE + "# edited")
    assert "has changed" in pacbnn(f"predict own fruit.csv {own}").stderr


@pytest.mark.parametrize("method", ["holdout", "pac-bayes"])
def test_code_that_computes_something_else_is_refused(pacbnn, mine, method):
    net = "mine.py:activated"
    options = f"--net {net} --method {method} --epochs 3 --no-reports --out own"
    pacbnn(f"run fruit.csv --target fruit {options}")
    mine.write_text(CODE + "# edited")
    with pytest.warns(UserWarning, match="has changed since the run"):
        pb.load_certificate("own", net=net)
    mine.write_text(CODE.replace("tanh(x)", "sigmoid(-x)"))
    exports = ["export own"] if find_spec("onnxscript") else []
    for command in ("predict own fruit.csv", *exports, "verify own --no-data"):
        assert "computes other outputs" in pacbnn.error(f"{command} --net {net}")


def test_the_certified_prediction_of_a_draw_is_that_of_the_stored_network(pacbnn):
    x = torch.randn(60, 3, generator=torch.Generator().manual_seed(0))
    pd.DataFrame(x.numpy(), columns=[*"abc"]).assign(y=x.numpy()[:, 0] * 10 + 50).to_csv(
        "t.csv", index=False
    )
    pacbnn(
        "run t.csv --target y --net linear --prior gaussian --predictor draw "
        "--epochs 2 --no-reports"
    )
    pacbnn("predict runs/t t.csv --out guesses.csv")
    encoder = json.loads(Path("runs/t/encoder.json").read_text())
    mean, scale = (
        torch.tensor([column[key] for column in encoder["inputs"]["columns"]])
        for key in ("mean", "scale")
    )
    bias, weight = sorted(load_file("runs/t/network.safetensors").values(), key=torch.numel)
    by_hand = ((x - mean) / scale @ weight[0] + bias) * encoder["output"]["scale"]
    assert pd.read_csv("guesses.csv")["prediction"].tolist() == pytest.approx(
        (by_hand + encoder["output"]["mean"]).tolist(), rel=1e-5
    )


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--net mine.py", "mine.py:NAME"),
        ("--net mine.py:absent", "defines no 'absent'"),
        ("--net mine.py:too_wide", "must give 2 outputs"),
        ("--net mine.py:wrong_inputs", "fails on inputs of shape"),
        ("--net mine.py:mixes_rows", "batch-mates"),
        ("--net mine.py:normed --prior gaussian --objective elbo", "batch-norm"),
        ("--prior mine.py:layer_scale --predictor gibbs", "--predictor draw"),
        ("--prior mine.py:layer_scale --passes 3", "--passes applies to --predictor gibbs"),
        ("--prior mine.py:make", "--prior mine.py:make"),
        ("--prior mine.py:learnable", "learnable"),
    ],
)
def test_code_that_cannot_be_certified_is_refused_before_training(pacbnn, mine, option, cause):
    assert cause in pacbnn.error(f"run fruit.csv --target fruit {option}")
    assert not Path("runs").exists()
