from dataclasses import replace

import pytest
from torch import nn
from torch.nn import functional
from torchvision.transforms.functional import to_tensor

import pyro_pacbnn as pb
from pyro_pacbnn.nets.backbones.locations import Location
from pyro_pacbnn.nets.backbones.vision import VisionBackbone
from pyro_pacbnn.runs import pipeline
from pyro_pacbnn.runs.verification import verify_run
from pyro_pacbnn.workflow import backbones, inputs, named_sets, recipes
from pyro_pacbnn.workflow.defaults import choose_settings
from pyro_pacbnn.workflow.recipes import RECIPES

DISTINCT = [
    pytest.param(settings, id=f"{data}/{name}")
    for data in ("mnist", "mnist-binary", "cifar10")
    for name, settings in RECIPES[data].items()
]


@pytest.mark.parametrize("settings", DISTINCT)
def test_a_shortened_recipe_learns_and_certifies_small_images(settings, tmp_path, monkeypatch):
    digits = pb.load_dataset("digits")

    def as_images(x, y):
        return functional.pad(
            x[:500].view(-1, 1, 8, 8), [4 if settings.net == "norm-cnn" else 1] * 4
        ), y[:500]

    if settings.backbone:
        monkeypatch.setenv("PACBNN_DATA", str(tmp_path))
        grey = nn.Sequential(nn.Conv2d(3, 1, 1), nn.AdaptiveAvgPool2d(10), nn.Flatten())
        pixels = VisionBackbone(Location("tiny", "tiny"), grey, to_tensor, 10)
        monkeypatch.setattr(backbones, "load_backbone", lambda *_, **__: pixels)
        settings = replace(settings, backbone="tiny", subset=(480, 100))
    small = replace(
        digits, train=as_images(*digits.train), test=as_images(*digits.test), features=()
    )
    monkeypatch.setattr(named_sets, "load_dataset", lambda name: small)
    short = replace(
        settings,
        prior_training=replace(settings.prior_training, epochs=5, batch_size=32),
        training=replace(settings.training, epochs=4, batch_size=25),
        passes=2,
    )
    summary = pipeline.run(
        "digits", tmp_path / "run", settings=short, reports=False, progress=False
    )
    certificate = summary["certificate"]
    assert (certificate["choices"], certificate["delta"]) == (settings.choices, 0.035)
    method = "shared-betting" if settings.net == "norm-cnn" else "per-example"
    assert certificate.get("mc_method") == (method if settings.updates else None)
    assert verify_run(tmp_path / "run").checks[1] == "the data is that of the run"
    assert summary["test"]["gibbs"]["error"] < min(certificate["bound"], 0.8)


@pytest.mark.parametrize(
    ("changes", "is_new_split"),
    [
        ({"seed": 0, "fraction": 0.6, "epochs": 3}, False),
        ({"seed": 1}, True),
        ({"seed": 1, "split_seed": 0}, False),
        ({"seed": 1, "split_seed": 0, "fraction": 0.5}, True),
        ({"fraction": 0.5}, True),
        ({"prior": "gaussian"}, True),
    ],
)
def test_another_split_pays_for_all_the_tuning(changes, is_new_split):
    expected = recipes.RESPLIT_CHOICES if is_new_split else recipes.SPLIT_CHOICES
    assert recipes.choices_after(RECIPES["mnist"]["split-prior"], changes) == expected


def test_another_seed_keeps_the_split_that_the_recipe_was_tuned_within():
    def counted(**options):
        named = replace(pb.load_dataset("digits"), name="mnist")
        settings = choose_settings(named, "split-prior", options)
        prepared = inputs.prepare(named, settings)
        assert settings.choices == recipes.SPLIT_CHOICES
        rows = pb.split_indices(len(prepared.train[1]), 0.6, 0)[1]
        assert rows.equal(prepared.split.held_rows)
        return prepared.train[0][rows]

    assert counted(seed=5).equal(counted())
