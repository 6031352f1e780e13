import json

import pytest
import torch

import pyro_pacbnn as pb
from pyro_pacbnn.nets import backbones
from tests.backbones import image_model, text_model, timm_model


@pytest.mark.parametrize("kind", ["BertModel", "BertForMaskedLM", "BertForSequenceClassification"])
def test_a_text_is_the_mean_of_its_own_tokens_whatever_its_batch_mates(tmp_path, kind):
    original = text_model(tmp_path, kind=kind).base_model
    backbone = pb.nets.backbone(tmp_path).train()
    texts = ["good film", "the plot was very very poor", ""]
    features = backbone(**backbone.tokenize(texts))
    for text, found in zip(texts, features, strict=True):
        alone = original(**backbone.tokenizer(text, return_tensors="pt")).last_hidden_state
        assert torch.allclose(found, alone[0].mean(0), atol=1e-5)
    assert features.shape == (3, backbone.width) and not features.requires_grad
    assert backbone.checksum == pb.nets.backbone(tmp_path).checksum


def test_images_get_the_models_own_scaling(tmp_path):
    images = torch.rand(2, 3, 16, 16)
    states = image_model(tmp_path).vit(images * 2 - 1).last_hidden_state
    expected = torch.cat([states[:, 0], states[:, 1:].mean(1)], 1)
    assert torch.allclose(pb.nets.backbone(tmp_path)(images), expected, atol=1e-5)


def test_a_timm_model_gives_what_its_classifier_reads(tmp_path):
    model, images = timm_model(tmp_path), torch.rand(2, 3, 32, 32)
    mean, std = (torch.tensor(model.pretrained_cfg[n]).view(3, 1, 1) for n in ("mean", "std"))
    backbone = pb.nets.backbone(tmp_path, image_size=32)
    assert torch.allclose(model.fc(backbone(images)), model((images - mean) / std), atol=1e-5)
    grey = (images[:, :1, :20] * 255).byte()
    assert torch.allclose(backbone(grey), backbone(grey.expand(-1, 3, -1, -1) / 255), atol=1e-5)


def test_a_models_own_code_is_never_run(tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    with pytest.raises(ValueError, match="code of its own, which is never run"):
        pb.nets.backbone(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_weights_that_the_files_lack_are_not_made_up(tmp_path):
    text_model(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 2}))
    with pytest.raises(ValueError, match="lack weights"):
        pb.nets.backbone(tmp_path)


@pytest.mark.parametrize("extra", ["timm", "transformers"])
def test_a_missing_extra_is_named(monkeypatch, extra):
    monkeypatch.setattr(backbones, "find_spec", lambda package: None)
    with pytest.raises(ValueError, match=rf"pip install .pyro-pacbnn\[{extra}\]"):
        pb.nets.backbone(f"{extra}/model")


@pytest.mark.parametrize("name", ["timm/nothing", "nobody/nothing"])
def test_without_a_network_the_message_says_so(monkeypatch, name):
    pytest.importorskip("timm"), pytest.importorskip("transformers")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(ValueError, match="not on this computer"):
        pb.nets.backbone(name)


def test_an_unknown_name_is_told_from_a_missing_network(monkeypatch):
    transformers = pytest.importorskip("transformers")

    def refuse(*arguments, **options):
        raise OSError("a long story") from type("RepositoryNotFoundError", (Exception,), {})()

    monkeypatch.setattr(transformers.AutoModel, "from_pretrained", refuse)
    with pytest.raises(ValueError, match="Hub has no such model"):
        pb.nets.backbone("nobody/nothing")


def test_a_folder_without_a_model_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"config\.json"):
        pb.nets.backbone(tmp_path)
    with pytest.raises(ValueError, match="There is no folder"):
        pb.nets.backbone(tmp_path / "absent")
