import json

import numpy as np
import pytest
import torch
from PIL import Image

import pyro_pacbnn as pb
from pyro_pacbnn.nets.backbones import base, locations
from tests.backbones import (
    SMALL,
    image_model,
    on_the_hub,
    text_model,
    timm_model,
    use_hub_cache,
    write_tokenizer,
)

transformers = pytest.importorskip("transformers")
timm = pytest.importorskip("timm")

TEXTS = ["good film", "the plot was very poor " * 120, "", "fine.png"]
PHOTO = np.random.default_rng(0).integers(0, 256, (30, 44, 3), np.uint8)
PHOTOS = torch.from_numpy(PHOTO).permute(2, 0, 1)[None]
COMMIT = "a" * 40


def save_model(folder, family, kind, **config):
    torch.manual_seed(0)
    model = getattr(transformers, kind)(getattr(transformers, f"{family}Config")(**config))
    model.save_pretrained(folder)
    return model.eval()


def features_of(backbone, texts=TEXTS):
    return backbone(backbone.tokenize(texts))


def sentence_transformer(folder):
    library = pytest.importorskip("sentence_transformers")
    return library.SentenceTransformer(str(folder), device="cpu", local_files_only=True)


@pytest.mark.parametrize(
    ("family", "kind", "config", "most_tokens"),
    [
        ("Bert", "BertModel", SMALL | {"max_position_embeddings": 24}, 24),
        ("Bert", "BertModel", SMALL | {"max_position_embeddings": 600}, 600),
        ("Roberta", "RobertaModel", SMALL | {"max_position_embeddings": 24}, 22),
        ("MPNet", "MPNetModel", SMALL | {"max_position_embeddings": 24}, 22),
        ("T5", "T5EncoderModel", {"d_model": 16, "d_ff": 8, "num_layers": 1, "num_heads": 1}, 512),
        ("Llama", "LlamaForCausalLM", SMALL | {"max_position_embeddings": 24}, 24),
    ],
)
def test_texts_get_the_features_of_sentence_transformers(
    tmp_path, family, kind, config, most_tokens
):
    save_model(tmp_path, family, kind, vocab_size=len(write_tokenizer(tmp_path)), **config)
    backbone = pb.nets.backbone(tmp_path)
    reference = sentence_transformer(tmp_path)
    reference.max_seq_length = most_tokens
    expected = reference.encode(TEXTS, batch_size=1, convert_to_tensor=True)
    assert backbone.most_tokens == most_tokens
    torch.testing.assert_close(features_of(backbone), expected)


def test_declared_pooling_layers_length_and_prompt_are_used(tmp_path):
    modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")
    text_model(tmp_path / "bert")
    reference = sentence_transformer(tmp_path / "bert")
    reference[1] = modules.Pooling(16, "max", include_prompt=False)
    reference.extend([modules.Dense(16, 6), modules.Normalize()])
    reference.max_seq_length = 9
    reference.prompts = {"sort": "the film was "}
    reference.default_prompt_name = "sort"
    reference.truncate_dim = 4
    reference.save(str(tmp_path / "declared"), create_model_card=False)
    backbone = pb.nets.backbone(tmp_path / "declared")
    torch.testing.assert_close(
        features_of(backbone), reference.encode(TEXTS, convert_to_tensor=True)
    )
    assert (backbone.width, backbone.most_tokens, backbone.lengths(["good"])) == (4, 9, [6])
    assert backbone.checksum != pb.nets.backbone(tmp_path / "bert").checksum


def test_declarations_count_without_a_list_of_modules(tmp_path):
    model = text_model(tmp_path)
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 8}')
    backbone = pb.nets.backbone(tmp_path)
    tokens = backbone.tokenize(TEXTS)
    assert tokens["input_ids"].shape == (4, 8)
    torch.testing.assert_close(backbone(tokens), model(**tokens).last_hidden_state[:, 0])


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


@pytest.mark.parametrize("side", [None, 32])
def test_a_vit_gets_its_processors_pixels_at_any_size(tmp_path, side):
    model = image_model(tmp_path).vit
    size = {"height": side or 16, "width": side or 16}
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path, size=size)
    pixels = processor(Image.fromarray(PHOTO), return_tensors="pt")
    states = model(**pixels, interpolate_pos_encoding=bool(side)).last_hidden_state
    expected = torch.cat([states[:, 0], states[:, 1:].mean(1)], 1)
    torch.testing.assert_close(pb.nets.backbone(tmp_path, image_size=side)(PHOTOS), expected)


@pytest.mark.parametrize(("side", "edge"), [(None, 20), (32, 40)])
def test_a_processors_crop_keeps_its_share_at_another_size(tmp_path, side, edge):
    model = save_model(tmp_path, "Dinov2", "Dinov2Model", image_size=16, patch_size=8, **SMALL)
    transformers.BitImageProcessor(size={"shortest_edge": 20}, crop_size=16).save_pretrained(
        tmp_path
    )
    sizes = {"size": {"shortest_edge": edge}, "crop_size": side or 16}
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path, **sizes)
    pixels = processor(Image.fromarray(PHOTO), return_tensors="pt")
    found = pb.nets.backbone(tmp_path, image_size=side)(PHOTOS)
    torch.testing.assert_close(found[:, :16], model(**pixels).pooler_output)


def timm_features(model, **changes):
    config = timm.data.resolve_model_data_config(model) | changes
    pixels = timm.data.create_transform(**config)(Image.fromarray(PHOTO))[None]
    return model.forward_head(model.forward_features(pixels), pre_logits=True)


def test_a_timm_model_is_found_by_each_form_of_its_name(tmp_path, monkeypatch):
    model = timm_model(tmp_path / "own")
    expected = timm_features(model)
    use_hub_cache(tmp_path, monkeypatch)
    repository = "timm/test_resnet.r160_in1k"
    on_the_hub(tmp_path, "someone/theirs", COMMIT, tmp_path / "own")
    whole = timm.create_model("test_resnet")  # The registry expects its own 1,000 classes.
    whole.load_state_dict(model.state_dict() | whole.fc.state_dict(prefix="fc."))
    timm.models.save_for_hf(whole, tmp_path / "whole", safe_serialization=True)
    on_the_hub(tmp_path, repository, COMMIT, tmp_path / "whole")
    on_a_disk = [tmp_path / "own", f"local-dir:{tmp_path / 'own'}"]
    prefixed = [f"hf-hub:{repository}", f"hf_hub:{repository}@{COMMIT}", "hf-hub:someone/theirs"]
    plain = [repository, "timm/test_resnet", "test_resnet", "test_resnet.r160_in1k"]
    for name in (*on_a_disk, *prefixed, *plain, "someone/theirs"):
        backbone = pb.nets.backbone(name)
        torch.testing.assert_close(backbone(PHOTOS), expected)
        assert backbone.revision == (None if name in on_a_disk else COMMIT)


def test_a_timm_vit_takes_another_size(tmp_path):
    timm_model(tmp_path, "test_vit")
    model = timm.create_model(f"local-dir:{tmp_path}", pretrained=True, img_size=32).eval()
    expected = timm_features(model, input_size=(3, 32, 32))
    torch.testing.assert_close(pb.nets.backbone(tmp_path, image_size=32)(PHOTOS), expected)


def test_bytes_floats_and_grey_are_one_image_and_other_ranges_are_refused(tmp_path):
    image_model(tmp_path)
    backbone = pb.nets.backbone(tmp_path)
    grey = PHOTOS[:, :1]
    assert torch.equal(backbone(grey), backbone(grey.expand(-1, 3, -1, -1) / 255))
    for wrong in (PHOTOS.float(), PHOTOS / 255 - 0.5, PHOTOS.long() * 16, PHOTOS * torch.nan):
        with pytest.raises(ValueError, match="floats from 0 to 1"):
            backbone(wrong)
    images = (PHOTOS / 255).requires_grad_()
    features = backbone(images)
    torch.testing.assert_close(features, backbone(PHOTOS), atol=0.02, rtol=0)
    assert torch.autograd.grad(features[0, 0], images)[0].abs().sum() > 0


def test_a_revision_is_found_and_accepted(tmp_path, monkeypatch):
    use_hub_cache(tmp_path, monkeypatch)
    for seed, branch in enumerate(["main", "v1"]):
        text_model(tmp_path / branch, seed)
        on_the_hub(tmp_path, "someone/bert", str(seed) * 40, tmp_path / branch, branch)
    assert pb.nets.backbone("someone/bert").revision == "0" * 40
    for found in (
        pb.nets.backbone("someone/bert@v1"),
        pb.nets.backbone("someone/bert", revision="1" * 40),
    ):
        assert found.revision == "1" * 40
        assert found.checksum == pb.nets.backbone(tmp_path / "v1").checksum
    with pytest.raises(ValueError, match="is a path"):
        pb.nets.backbone(tmp_path / "v1", revision="v1")
    with pytest.raises(ValueError, match="names its revision already"):
        pb.nets.backbone("someone/bert@v1", revision="main")


@pytest.mark.parametrize("family", ["Bert", "Roberta", "Llama"])
def test_a_model_without_its_tokenizer_is_refused(tmp_path, family):
    save_model(tmp_path, family, f"{family}Model", vocab_size=9, **SMALL)
    with pytest.raises(ValueError, match=r"tokenizer's files.*are missing"):
        pb.nets.backbone(tmp_path)


def test_another_models_tokenizer_and_a_missing_processor_are_refused(tmp_path):
    save_model(tmp_path / "text", "Bert", "BertModel", vocab_size=9, **SMALL)
    write_tokenizer(tmp_path / "text")
    with pytest.raises(ValueError, match="has 16 tokens, and its model 9"):
        pb.nets.backbone(tmp_path / "text")
    image_model(tmp_path / "images")
    (tmp_path / "images/preprocessor_config.json").unlink()
    with pytest.raises(ValueError, match=r"lack preprocessor_config\.json"):
        pb.nets.backbone(tmp_path / "images")


def test_random_features_are_refused(tmp_path):
    image_model(tmp_path)
    save_model(tmp_path, "ViTMAE", "ViTMAEModel", image_size=16, patch_size=4, **SMALL)
    with pytest.raises(ValueError, match="are random"):
        pb.nets.backbone(tmp_path)


def test_features_that_read_the_padding_are_refused(tmp_path):
    save_model(tmp_path, "FNet", "FNetModel", vocab_size=len(write_tokenizer(tmp_path)), **SMALL)
    with pytest.raises(ValueError, match="depend on the other examples"):
        pb.nets.backbone(tmp_path)


@pytest.mark.parametrize(("scale", "flaw"), [(0.0, "the same for"), (torch.nan, "not finite")])
def test_features_that_say_nothing_are_refused(tmp_path, scale, flaw):
    model = image_model(tmp_path)
    model.vit.layernorm.weight.data.fill_(scale)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=flaw):
        pb.nets.backbone(tmp_path)


def test_a_module_of_the_models_own_is_never_run(tmp_path):
    text_model(tmp_path)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "modules.json").write_text('[{"name": "0", "path": "", "type": "own.Module"}]')
    with pytest.raises(ValueError, match="code of its own, which is never run"):
        pb.nets.backbone(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_models_own_code_is_never_run(tmp_path):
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
    for module in (base, locations):
        monkeypatch.setattr(module, "find_spec", lambda package: None)
    with pytest.raises(ValueError, match=rf"pip install .pyro-pacbnn\[{extra}\]"):
        pb.nets.backbone(f"{extra}/model")


@pytest.mark.parametrize("name", ["timm/nothing", "nobody/nothing"])
def test_without_a_network_the_message_says_so(monkeypatch, name):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(ValueError, match="not on this computer"):
        pb.nets.backbone(name)


def test_an_unknown_name_is_told_from_a_missing_network(monkeypatch):
    def refuse(*arguments, **options):
        raise OSError("a long story") from type("RepositoryNotFoundError", (Exception,), {})()

    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)
    with pytest.raises(ValueError, match="Hub has no such model"):
        pb.nets.backbone("nobody/nothing")


def test_a_folder_without_a_model_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"config\.json"):
        pb.nets.backbone(tmp_path)
    with pytest.raises(ValueError, match="There is no folder"):
        pb.nets.backbone(tmp_path / "absent")
