"""Tiny pretrained models in local folders, built from a configuration."""

import shutil

import pytest
import torch

WORDS = ["good", "fine", "great", "bad", "poor", "awful", "film", "plot", "the", "was", "very"]


SMALL = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}


def write_tokenizer(folder, words=WORDS):
    """It states no limit on length."""
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    folder.mkdir(exist_ok=True)
    (folder / "vocab.txt").write_text("\n".join(tokens))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    return tokens


def text_model(folder, seed=0, words=WORDS, kind="BertModel", **config):
    transformers = pytest.importorskip("transformers")
    tokens = write_tokenizer(folder, words)
    torch.manual_seed(seed)
    model = getattr(transformers, kind)(
        transformers.BertConfig(
            vocab_size=len(tokens), max_position_embeddings=24, **SMALL, **config
        )
    )
    model.save_pretrained(folder)
    return model.eval()


def image_model(folder):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.ViTConfig(
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=8,
        image_size=16,
        patch_size=8,
    )
    model = transformers.ViTForImageClassification(config)
    model.save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(folder)
    return model.eval()


def timm_model(folder, architecture="test_resnet"):
    timm = pytest.importorskip("timm")
    torch.manual_seed(0)
    model = timm.create_model(architecture, num_classes=3)
    timm.models.save_for_hf(model, folder, safe_serialization=True)
    return model.eval()


def on_the_hub(cache, repository, commit, folder, branch="main"):
    """Put a model into a cache of the Hub, from which it loads without a network."""
    home = cache / f"models--{repository.replace('/', '--')}"
    shutil.copytree(folder, home / "snapshots" / commit)
    (home / "refs").mkdir(exist_ok=True)
    (home / "refs" / branch).write_text(commit)


def use_hub_cache(cache, monkeypatch):
    pytest.importorskip("huggingface_hub")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))


def reviews(count, seed=0):
    """Sentences of several lengths, each with one word that gives its label."""
    generator = torch.Generator().manual_seed(seed)

    def pick(choices):
        return choices[int(torch.randint(len(choices), (), generator=generator))]

    labels = [pick([0, 1]) for _ in range(count)]
    fillers = ([pick(WORDS[6:]) for _ in range(pick([3, 4, 5, 6]))] for _ in labels)
    return [
        " ".join([*filler, pick(WORDS[:3] if label else WORDS[3:6])])
        for filler, label in zip(fillers, labels, strict=True)
    ], labels
