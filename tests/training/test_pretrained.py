"""Fine-tuning, and networks from transformers and timm."""

import shutil

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import pyro_pacbnn as pb
from pyro_pacbnn.sampling import frozen
from pyro_pacbnn.storage.tensor_files import read_tensors
from tests.backbones import reviews, text_model, timm_model
from tests.support import blobs, fit, mlp, normalised_mlp


@pytest.mark.parametrize("bayesian", [False, True])
def test_fine_tuning_starts_from_the_networks_values_and_says_so(bayesian):
    net, data = normalised_mlp(), blobs()
    net.train()(blobs(seed=1)[0])
    prior = pb.fit_prior(net, data, start="pretrained", bayesian=bayesian, epochs=2, progress=False)
    for name, parameter in net.named_parameters():
        assert 0 < (prior.state[name] - parameter).abs().max() < 0.02
    assert {*dict(net.named_parameters())} <= {*prior.given}
    certificate = pb.certify(pb.BNN(net, prior), data, passes=1)
    assert certificate.n == 60
    assert any("pretrained or fixed values" in text for text in certificate.assumptions)


def test_a_start_that_has_seen_the_bounds_examples_is_refused():
    data, bnn = blobs(), pb.BNN(mlp())
    fit(bnn, data, epochs=1)
    prior = pb.fit_prior(bnn.network(), data, start="pretrained", epochs=1, progress=False)
    with pytest.raises(pb.CertificateError, match="fitted on these examples"):
        pb.certify(pb.BNN(mlp(), prior), data)
    with pytest.raises(ValueError, match="start must be"):
        pb.fit_prior(mlp(), data, start="warm")


@pytest.mark.parametrize("is_frozen", [True, False])
def test_a_transformers_classifier_goes_from_its_own_loader_to_claims(tmp_path, is_frozen):
    net = text_model(tmp_path, kind="BertForSequenceClassification", initializer_range=0.3)
    transformers = pytest.importorskip("transformers")
    net.base_model.requires_grad_(not is_frozen)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    rows = [dict(tokenizer(text), label=y) for text, y in zip(*reviews(80), strict=True)]
    loader = DataLoader(rows, 8, collate_fn=transformers.DataCollatorWithPadding(tokenizer))
    prior = pb.fit_prior(net, loader, start="pretrained", epochs=2, progress=False)
    bnn = pb.BNN(net, prior)
    certificate = pb.certify(bnn, loader, claims=[pb.claims.Recall(1)], members=3)
    held = pb.split_indices(80, 0.5, 0)[1]
    alone = (loader.collate_fn([rows[i]]) for i in held)
    wrong = [int(b.pop("labels")) != int(certificate.network(**b).argmax()) for b in alone]
    assert certificate.empirical_risk == pytest.approx(sum(wrong) / 40)
    assert (
        certificate.decide(loader).prediction[held.numpy()] != [rows[i]["label"] for i in held]
    ).sum() == sum(wrong)
    if is_frozen:  # However it was padded, a sentence has one entry.
        assert len(frozen._TABLES[bnn.net].places) == len({str(rows[i]) for i in held})


def test_a_timm_model_with_batch_norm_goes_from_data_to_claims(tmp_path):
    net = timm_model(tmp_path).requires_grad_(False)
    net.reset_classifier(2)
    data = torch.rand(40, 3, 16, 16), torch.arange(40) % 2
    bnn = pb.BNN(net, pb.fit_prior(net, data, bayesian=True, epochs=2, progress=False))
    certificate = pb.certify(bnn, data, claims=[pb.claims.Recall(0)], members=3)
    assert {*bnn.sites} == {"fc.weight", "fc.bias"} and len(frozen._TABLES[bnn.net].places) == 20
    assert pb.verify(certificate, bnn, data)


def test_a_backbone_is_saved_as_a_name_and_a_hash(tmp_path):
    def network(folder):
        body = pb.nets.backbone(tmp_path / folder)
        return nn.Sequential(body, nn.Linear(body.width, 2))

    text_model(tmp_path / "bert"), text_model(tmp_path / "other", seed=1)
    net, (texts, labels) = network("bert"), reviews(40)
    data = net[0].tokenize(texts), labels
    bnn = pb.BNN(net, pb.fit_prior(net, data, epochs=1, progress=False))
    certificate = pb.certify(bnn, data, members=2)
    pb.save(bnn, tmp_path / "saved")
    stored = read_tensors(tmp_path / "saved/model.safetensors")
    assert not any("word_embeddings" in name for name in stored[0])
    assert stored[1]["backbones"]["0"]["name"] == "bert"
    assert pb.verify(certificate, pb.load(tmp_path / "saved", network("bert")), data)
    with pytest.raises(pb.StorageError, match="has other weights"):
        pb.load(tmp_path / "saved", network("other"))

    shutil.copytree(tmp_path / "bert", tmp_path / "shorter")
    (tmp_path / "shorter/sentence_bert_config.json").write_text('{"max_seq_length": 20}')
    with pytest.raises(pb.StorageError, match="gives other features"):
        pb.load(tmp_path / "saved", network("shorter"))

    next(net.parameters()).data += 0.1  # No name leads to these weights, so they are kept.
    pb.save(changed := pb.BNN(net), tmp_path / "changed")
    loaded = pb.load(tmp_path / "changed", network("other"))
    assert torch.equal(pb.predict(loaded, data[0]).probs, pb.predict(changed, data[0]).probs)
