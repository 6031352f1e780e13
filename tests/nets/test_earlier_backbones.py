"""What the releases up to 0.6.0 stored keeps the features that it was certified with."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional

import pyro_pacbnn as pb
from pyro_pacbnn.data.named import DataSet
from pyro_pacbnn.runs import pipeline
from pyro_pacbnn.tables.read.options import ReadOptions
from pyro_pacbnn.workflow import named_sets
from pyro_pacbnn.workflow.backbones import Embedder, recorded
from pyro_pacbnn.workflow.new_inputs import as_images
from tests.backbones import image_model, text_model, timm_model

IMAGES = torch.rand(40, 3, 20, 28, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(40) % 2


def earlier(folder, side=None):
    return pb.nets.backbone(folder, image_size=side, earlier=True)


def stretched(images, side):
    return functional.interpolate(images, side, mode="bicubic", antialias=True).clamp(0, 1)


def test_images_are_stretched_whole(tmp_path):
    states = image_model(tmp_path / "vit").vit(stretched(IMAGES, 16) * 2 - 1).last_hidden_state
    expected = torch.cat([states[:, 0], states[:, 1:].mean(1)], 1)
    torch.testing.assert_close(earlier(tmp_path / "vit")(IMAGES), expected)

    model = timm_model(tmp_path / "timm")
    mean, std = (torch.tensor(model.pretrained_cfg[n]).view(3, 1, 1) for n in ("mean", "std"))
    found = model.fc(earlier(tmp_path / "timm", 32)(IMAGES))
    torch.testing.assert_close(found, model((stretched(IMAGES, 32) - mean) / std))


def test_a_text_is_averaged_whatever_its_model_declares(tmp_path):
    model = text_model(tmp_path)
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 4}')
    backbone = recorded(Embedder(earlier(tmp_path)).record)
    tokens = backbone.tokenize(["the plot was very poor"])
    assert tokens["input_ids"].shape == (1, 7)
    torch.testing.assert_close(backbone(tokens), model(**tokens).last_hidden_state.mean(1))


def test_a_scan_is_read_as_of_16_bits_and_a_pil_image_as_it_lies(tmp_path):
    image_model(tmp_path)
    scan = np.arange(4096, dtype=np.uint16).reshape(64, 64)
    Image.fromarray(scan).save(tmp_path / "scan.png")
    embedder = Embedder(earlier(tmp_path), keep=False)
    features, _ = embedder.of_images([tmp_path / "scan.png", scan[None] / 65535])
    np.testing.assert_allclose(features[0], features[1], atol=1e-6)

    turned = Image.new("L", (8, 6))
    turned.getexif()[0x0112] = 6
    with pytest.warns(UserWarning, match="without its orientation"):
        assert as_images([turned], as_earlier=True)[0].shape == (1, 6, 8)
    assert as_images([turned])[0].shape == (1, 8, 6)


@pytest.mark.parametrize("is_earlier", [True, False])
def test_a_saved_model_and_certificate_get_their_own_kind_of_backbone(tmp_path, is_earlier):
    def network(body):
        return nn.Sequential(body, nn.Linear(body.width, 2))

    image_model(tmp_path / "vit")
    net = network((earlier if is_earlier else pb.nets.backbone)(tmp_path / "vit"))
    bnn = pb.BNN(net, pb.fit_prior(net, (IMAGES, LABELS), epochs=1, progress=False))
    certificate = pb.certify(bnn, (IMAGES, LABELS), predictor="ensemble", members=2)
    pb.save(bnn, tmp_path / "model")
    pb.save(certificate, tmp_path / "certificate")

    today = network(pb.nets.backbone(tmp_path / "vit"))
    loaded = pb.load(tmp_path / "model", today)
    assert torch.equal(pb.predict(loaded, IMAGES).probs, pb.predict(bnn, IMAGES).probs)
    decisions = pb.load_certificate(tmp_path / "certificate", today).decide(IMAGES)
    assert decisions.equals(certificate.decide(IMAGES))


@pytest.mark.parametrize("data", ["images.npz", "cifar10"])
@pytest.mark.usefixtures("few_draws")
def test_an_unfinished_run_resumes_on_the_features_that_it_began_with(tmp_path, monkeypatch, data):
    def killed(*arguments):
        raise KeyboardInterrupt

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PACBNN_DATA", str(tmp_path))
    image_model(tmp_path / "vit")
    np.savez("images.npz", x=IMAGES, y=LABELS)
    named = DataSet("cifar10", "classification", (IMAGES, LABELS), None, ("a", "b"))
    monkeypatch.setattr(named_sets, "load_dataset", lambda name: named)
    asked = {"options": {"backbone": "vit", "prior_epochs": 2}, "reports": False, "progress": False}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pipeline, "_store", killed)
        pipeline.run(data, "run", read_options=replace(ReadOptions(), edition=2), **asked)
    pipeline.run(data, "run", resume=True, **asked)
    record = json.loads((tmp_path / "run/encoder.json").read_text())["backbone"]
    assert "by_its_library" not in record
    assert record["sample"] == list(earlier("vit").sample)


def test_a_checkpoint_resumes_only_on_the_features_that_it_began_with(tmp_path):
    def fit(body):
        bnn = pb.BNN(
            nn.Sequential(body, nn.Linear(body.width, 2)), {"1.*": pb.priors.Gaussian(1.0)}
        )
        options = {"checkpoint": tmp_path / "fit.safetensors", "resume": True, "progress": False}
        return pb.fit(bnn, (IMAGES, LABELS), epochs=2, **options)

    image_model(tmp_path / "vit")
    history = fit(earlier(tmp_path / "vit"))
    with pytest.raises(pb.StorageError, match="earlier=True"):
        fit(pb.nets.backbone(tmp_path / "vit"))
    assert fit(earlier(tmp_path / "vit")).loss.equals(history.loss)
