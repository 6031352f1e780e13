"""A saved certificate decides as it did, and opens with no other code."""

import json
import pickle
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.preprocessing import StandardScaler
from torch import nn

import pyro_pacbnn as pb
from tests import support
from tests.pretend_gpu import pretend_gpu
from tests.support import blobs, fit, fit_prior, line, mlp

pytestmark = pytest.mark.filterwarnings("ignore:On its own training data")

DATA = blobs(300)
FRAME = pd.DataFrame(DATA[0].numpy(), columns=list("abcd"))
LABELS = np.array(["x", "y", "z"])[DATA[1]]
QUICK = {"epochs": 2, "net": "table:4"}


class Activated(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.first = nn.Linear(4, 8)
        self.last = nn.Linear(8, 3)
        self.activation = activation

    def forward(self, x):
        return self.last(self.activation(self.first(x)))


def reopened(certificate, folder, model=None, x=FRAME, **options):
    """Save and load, and compare all that `decide` gives."""
    pb.save(certificate, folder, overwrite=True)
    loaded = pb.load_certificate(folder, model, **options)
    assert loaded.to_dict() == certificate.to_dict()
    expected = certificate.decide(x, details=True)
    pd.testing.assert_frame_equal(loaded.decide(x, details=True), expected, check_exact=True)
    return loaded


@pytest.fixture(scope="module")
def bnn():
    net = mlp()
    return pb.BNN(net, fit_prior(net, (FRAME, DATA[1]), bayesian=True, epochs=5))


@pytest.fixture(scope="module")
def ensemble(bnn):
    claims = [pb.claims.Recall("y", at_least=0.5), pb.claims.Coverage(0.8)]
    return pb.certify(bnn, (FRAME, DATA[1]), members=3, classes=list("xyz"), claims=claims)


@pytest.mark.parametrize("as_bnn", [False, True])
def test_an_ensemble_opens_with_any_values_of_its_network(bnn, ensemble, tmp_path, as_bnn):
    code = pb.BNN(mlp(seed=5)) if as_bnn else mlp(seed=5)
    before = support.state_of(code)
    loaded = reopened(ensemble, tmp_path, code, FRAME[list("dcba")])
    assert pb.verify(loaded, bnn, (FRAME, DATA[1])) == pb.verify(ensemble, bnn, (FRAME, DATA[1]))
    assert support.same_state(before, support.state_of(code))
    reopened(loaded, tmp_path / "again", mlp())


@pytest.mark.parametrize("predictor", ["ensemble", "draw"])
@pytest.mark.parametrize(
    "build",
    [
        lambda: pb.BNN(mlp(2, 4, 1), likelihood=pb.likelihoods.StudentT(4.0)),
        lambda: pb.BNN(mlp(2, 4, 1), likelihood=pb.likelihoods.Gaussian("learned")).double(),
        lambda: pb.BNN(mlp(2, 4, 1), likelihood=support.with_latent_noise),
        lambda: pb.BNN(support.Tutorial()),
    ],
    ids=["student-t", "double", "latent", "pyro"],
)
def test_a_regression_opens_with_an_untrained_bnn(build, predictor, tmp_path):
    x, y = line()
    model = build()
    fit(model, (x, y), epochs=2)
    loss = pb.losses.ClippedSquaredError(-20, 20)
    certificate = pb.certify(model, (x, y), predictor=predictor, loss=loss)
    loaded = reopened(certificate, tmp_path, build(), x)
    pb.verify(loaded, model, (x, y))
    inputs = x.to(model.dtype)
    assert torch.equal(loaded.network(inputs), certificate.network(inputs))
    if model.observer is not None:
        with pytest.raises(pb.StorageError, match="pass the BNN"):
            pb.load_certificate(tmp_path, mlp(2, 4, 1))


@pytest.mark.parametrize("name", support.ARCHITECTURES)
def test_any_architecture_opens(name, tmp_path):
    net, data = support.architecture(name)
    x = data[0]
    certificate = pb.certify(pb.BNN(net), data, members=2)
    reopened(certificate, tmp_path, net, x)
    reopened(pb.certify(net, data, held_out=True), tmp_path, net, x)


def test_frozen_weights_are_stored_once_and_shared_again(tmp_path):
    net = Activated(torch.relu)
    net.first.requires_grad_(False)
    certificate = pb.certify(pb.BNN(net), DATA, members=5)
    members = reopened(certificate, tmp_path, Activated(torch.relu), DATA[0]).network.members
    names = load_file(tmp_path / "certificate.safetensors")
    assert sum(name.endswith("first.weight") for name in names) == 1
    assert sum(name.endswith("last.weight") for name in names) == 5
    assert members[0].first.weight is members[4].first.weight


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (Activated(torch.tanh), "other outputs"),
        (Activated(nn.functional.relu6), "other outputs"),
        (Activated(nn.Tanh()), "Tanh here"),
        (mlp(), "there and absent here"),
        (LogisticRegression(), "must be an nn.Module"),
    ],
)
def test_other_code_is_refused(other, cause, tmp_path):
    net = support.built(lambda: Activated(torch.relu))
    pb.save(pb.certify(net, DATA, held_out=True), tmp_path)
    with pytest.raises(pb.StorageError, match=cause):
        pb.load_certificate(tmp_path, other)


def test_without_its_model_it_can_be_read_and_copied(ensemble, tmp_path):
    pb.save(ensemble, tmp_path / "first")
    read = pb.load_certificate(tmp_path / "first")
    assert str(read) == str(ensemble)
    with pytest.raises(pb.CertificateError, match="the network, or its BNN, as model"):
        read.decide(FRAME)
    pb.save(read, tmp_path / "copy")
    assert (
        pb.load_certificate(tmp_path / "copy", mlp()).decide(FRAME).equals(ensemble.decide(FRAME))
    )


def test_a_model_and_its_certificate_share_a_folder(bnn, ensemble, tmp_path):
    pb.save(bnn, tmp_path)
    pb.save(ensemble, tmp_path)
    pb.save(bnn, tmp_path, overwrite=True)
    model = pb.load(tmp_path, mlp())
    pb.verify(pb.load_certificate(tmp_path, model), model, (FRAME, DATA[1]))
    with pytest.raises(pb.StorageError, match="overwrite=True"):
        pb.save(ensemble, tmp_path)


def test_certificates_without_a_function(bnn, tmp_path):
    linear = pb.BNN(nn.Sequential(pb.NormClip(4.0), nn.Linear(4, 3)), pb.priors.Gaussian(1.0))
    gibbs = pb.certify(bnn, (FRAME, DATA[1]), predictor="gibbs", passes=1)
    for certificate, model in ((gibbs, bnn), (pb.certify_logistic(linear, DATA), linear)):
        pb.save(certificate, tmp_path, overwrite=True)
        assert pb.load_certificate(tmp_path) == certificate
        pb.verify(pb.load_certificate(tmp_path), model)


@pytest.mark.parametrize(
    "y",
    [
        LABELS,
        LABELS == "x",
        DATA[1].numpy() * 2.0,
        DATA[1].numpy().astype("int8") + 5,
        pd.Series(pd.to_datetime(DATA[1].numpy(), unit="D")).dt.date,
        pd.cut(FRAME["a"], 2),
    ],
    ids=["text", "bool", "float", "int8", "date", "interval"],
)
def test_an_estimator_keeps_its_encoder_and_its_labels(y, tmp_path):
    table = FRAME.assign(colour=np.where(FRAME["b"] > 0, "red", None), a=100 * FRAME["a"])
    model = pb.BNNClassifier(**QUICK).fit(table, y)
    loaded = reopened(model.certificate_, tmp_path, x=table)
    assert loaded.decide(table)["prediction"].tolist() == model.predict(table).tolist()
    pb.verify(loaded, model.bnn_)


@pytest.mark.parametrize("predictor", ["ensemble", "gibbs", "draw"])
@pytest.mark.usefixtures("few_draws", "short_training")
def test_an_estimator_of_any_predictor(predictor, tmp_path):
    model = pb.BNNRegressor(options={"predictor": predictor}, **QUICK).fit(FRAME, FRAME["a"] + 50)
    reopened(model.certificate_, tmp_path)
    reopened(model.certificate_, tmp_path, model)


def test_a_fitted_transformer_is_passed_again(tmp_path):
    model = pb.BNNClassifier(preprocess=StandardScaler(), **QUICK).fit(FRAME, LABELS)
    reopened(model.certificate_, tmp_path, model)
    reopened(model.certificate_, tmp_path, pickle.loads(pickle.dumps(model.preprocess_)))
    with pytest.raises(pb.StorageError, match="not the transformer"):
        pb.load_certificate(tmp_path, StandardScaler().fit(FRAME))
    with pytest.raises(pb.CertificateError, match="preprocess_"):
        pb.load_certificate(tmp_path).decide(FRAME)


def test_a_folder_runs_no_code(tmp_path):
    code = tmp_path / "own.py"
    code.write_text("from torch import nn\ndef net(shape, k):\n    return nn.Linear(shape[0], k)\n")
    model = pb.BNNClassifier(net=f"{code}:net", epochs=2).fit(FRAME, LABELS)
    reopened(model.certificate_, tmp_path, net=f"{code}:net")
    code.write_text("raise SystemExit")
    with pytest.raises(pb.CertificateError, match=r"net='own\.py:net'"):
        pb.load_certificate(tmp_path).decide(FRAME)


def test_a_foreign_model_is_passed_again(tmp_path):
    table = FRAME.assign(patient=np.arange(300) // 2)
    claims = [pb.claims.Recall("y", at_least=0.6)]
    boosting = HistGradientBoostingClassifier(max_iter=5)
    model = pb.CertifiedClassifier(boosting, claims, group="patient").fit(table, LABELS)
    reopened(model.certificate_, tmp_path, model)
    reopened(model.certificate_, tmp_path, model, data=(table, LABELS))
    loaded = reopened(model.certificate_, tmp_path, pickle.loads(pickle.dumps(model.estimator_)))
    assert pb.verify(loaded, model) == pb.verify(loaded, model.estimator_)
    other = boosting.fit(FRAME, LABELS)
    with pytest.raises(pb.StorageError, match="not the one"):
        pb.load_certificate(tmp_path, other)
    with pytest.raises(pb.CertificateError, match="not the one"):
        pb.verify(loaded, other)
    with pytest.raises(pb.CertificateError, match="estimator or function as model"):
        pb.load_certificate(tmp_path).decide(FRAME)


def test_the_data_tells_the_same_function_in_another_form(tmp_path):
    x, y = (part.double().numpy() for part in line())
    model = LinearRegression().fit(x[:50], y[:50])
    data = x[50:], y[50:]
    certificate = pb.certify(model, data, held_out=True, claims=[pb.claims.Coverage(0.8)])
    reopened(certificate, tmp_path, model.predict, x, data=data)
    with pytest.raises(pb.StorageError, match="pass the data"):
        pb.load_certificate(tmp_path, model.predict)
    with pytest.raises(pb.StorageError, match="other outputs"):
        pb.load_certificate(tmp_path, lambda rows: model.predict(rows) + 0.01, data=data)


def _cut(path):
    path.write_bytes(path.read_bytes()[:-20])


def _flip(path):
    content = bytearray(path.read_bytes())
    content[-3] ^= 1
    path.write_bytes(content)


def _lower_the_bound(path):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"bound": 0.001}))


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("certificate.safetensors", _cut),
        ("certificate.safetensors", _flip),
        ("certificate.safetensors", lambda path: path.unlink()),
        ("certificate.safetensors", lambda path: save_file({"a": torch.ones(1)}, path)),
        ("certificate.json", _cut),
        ("certificate.json", _lower_the_bound),
    ],
)
def test_damage_names_the_file(ensemble, name, damage, tmp_path):
    pb.save(ensemble, tmp_path)
    damage(tmp_path / name)
    with pytest.raises(pb.StorageError, match=name):
        pb.load_certificate(tmp_path, mlp())


def test_a_failed_save_leaves_the_earlier_certificate(ensemble, tmp_path):
    pb.save(ensemble, tmp_path)
    function = replace(ensemble.function, classes=(object(), object(), object()))
    with pytest.raises(pb.StorageError, match="cannot be stored without a pickle"):
        pb.save(replace(ensemble, function=function), tmp_path, overwrite=True)
    assert pb.load_certificate(tmp_path, mlp()).decide(FRAME).equals(ensemble.decide(FRAME))


def test_a_pickle_of_this_release(ensemble, tmp_path):
    estimator = pb.BNNClassifier(**QUICK).fit(FRAME, LABELS)
    for certificate in (ensemble, estimator.certificate_):
        torch.save(certificate, tmp_path / "kept.pt")
        loaded = pb.load_certificate(tmp_path / "kept.pt", trusted=True)
        assert loaded.decide(FRAME).equals(certificate.decide(FRAME))


@pytest.mark.parametrize("kind", ["pretend", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_certificate_from_a_gpu_opens_on_the_cpu(kind, tmp_path):
    with pretend_gpu() if kind == "pretend" else nullcontext("cuda") as device:
        certificate = pb.certify(pb.BNN(mlp()).to(device), DATA, members=2)
        assert certificate.function.predictor.device.type != "cpu"
        expected = certificate.decide(DATA[0])
        pb.save(certificate, tmp_path)
    loaded = pb.load_certificate(tmp_path, mlp())
    assert loaded.function.predictor.device.type == "cpu"
    pd.testing.assert_frame_equal(loaded.decide(DATA[0]), expected, atol=1e-4)
