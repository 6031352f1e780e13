"""Files as earlier releases wrote them. Never regenerate them: write a migration instead."""

import io
import json
import math
import shutil
from pathlib import Path

import pandas as pd
import pyro
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import pyro_pacbnn as pb
from tests.support import Tutorial, blobs, fit, mlp, normalised_mlp


def released_predictions(path):
    """Under today's names: the certified prediction is `prediction`, and an average is `mean`."""
    then = pd.read_csv(path).drop(columns="dont_know")
    if "std" in then and "answered" not in then:
        then["mean"] = then.prediction
    return then.assign(prediction=then.pop("certified_prediction"))


@pytest.fixture
def format1(pacbnn, tmp_path):
    shutil.copytree(Path(__file__).parent / "format1", tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize(
    ("run", "promise"),
    [("classification", "wrong at most 16.1%"), ("regression", "more than 600 at most 26.4%")],
)
def test_a_released_run_verifies_against_its_data(pacbnn, format1, run, promise):
    output = pacbnn(f"verify {run}").stdout
    assert "the data is that of the run" in output
    assert promise in output


@pytest.mark.parametrize(
    ("run", "monte_carlo_errors"),
    [
        ("classification", {"p(melon)": 0.005, "entropy": 0.005}),
        ("regression", {"mean": 20.0, "std": 20.0, "prediction": 0.01}),
    ],
)
def test_a_released_run_predicts_as_it_did(pacbnn, format1, run, monte_carlo_errors):
    now = pd.read_csv(io.StringIO(pacbnn(f"predict {run} new.csv --draws 2000").stdout))
    then = released_predictions(f"{run}-predictions.csv")
    assert set(then) <= set(now)
    for column, error in monte_carlo_errors.items():
        assert now[column].to_numpy() == pytest.approx(then[column].to_numpy(), abs=error)


MORE = Path(__file__).parent / "format1-more"
DATA = tuple(load_file(MORE / "examples.safetensors")[name] for name in "xy")


@pytest.mark.parametrize("name", ["shared-betting", "tandem-vote", "draw"])
def test_a_released_certificate_opens_whole_and_verifies_with_its_own_trivial_risk(name):
    stored = json.loads((MORE / f"{name}.json").read_text())
    certificate = pb.Certificate.from_dict(stored)
    assert certificate.to_dict() == stored
    assert certificate.format == 1 and "constant" not in str(certificate)
    assert certificate.trivial_risk in (1 - 1 / 3, math.log(3))
    assert len(pb.verify(certificate, pb.load(MORE / "split-model", normalised_mlp()), DATA)) >= 4


def test_a_released_logistic_certificate_verifies():
    stored = json.loads((MORE / "logistic.json").read_text())
    bnn = pb.load(MORE / "logistic-model", nn.Sequential(pb.NormClip(4.0), nn.Linear(4, 3)))
    for certificate in (pb.LogisticCertificate.from_dict(stored), pb.LogisticCertificate(**stored)):
        assert certificate.to_dict() == stored
        assert "matches the data" in pb.verify(certificate, bnn, DATA)[-1]


def test_a_released_model_still_knows_the_rows_that_it_saw(tmp_path):
    bnn = pb.load(MORE / "pretrained-model", mlp())
    pb.save(bnn, tmp_path)
    split = pb.load(MORE / "split-model", normalised_mlp()).network()
    reused = pb.BNN(split, pb.priors.Gaussian(0.1, "pretrained"))
    for model in (bnn, pb.load(tmp_path, mlp()), reused):
        with pytest.raises(pb.CertificateError, match="fitted on these examples"):
            pb.certify(model, DATA)
        assert pb.certify(model, blobs(seed=1), passes=1).n == 120


def test_a_released_checkpoint_ends_where_the_unbroken_run_did(tmp_path):
    bnn = pb.BNN(mlp())
    path = shutil.copy(MORE / "unfinished.safetensors", tmp_path)
    assert len(fit(bnn, DATA, checkpoint=path, resume=True)) == 20
    expected = load_file(MORE / "finished-means.safetensors")
    torch.testing.assert_close(bnn.mean_weights(), expected, atol=1e-4, rtol=0)


def test_a_released_checkpoint_keeps_its_prior_through_another_stop_and_a_save(tmp_path):
    def stop(_, row):
        raise KeyboardInterrupt

    path, bnn = shutil.copy(MORE / "unfinished.safetensors", tmp_path), pb.BNN(mlp())
    with pytest.raises(pb.StorageError, match="another seed"):
        fit(bnn, DATA, checkpoint=path, resume=True, seed=1)
    assert pb.kl(bnn).value == pb.kl(pb.BNN(mlp())).value
    with pytest.raises(KeyboardInterrupt):
        fit(bnn, DATA, checkpoint=path, resume=True, callback=stop)
    history = fit(bnn := pb.BNN(mlp()), DATA, checkpoint=path, resume=True)
    explicit = pb.BNN(mlp(), pb.priors.Gaussian(0.1))
    assert fit(explicit, DATA, checkpoint=path, resume=True).equals(history)
    pb.save(bnn, tmp_path / "model")
    for model in (bnn, pb.load(tmp_path / "model", mlp())):
        assert model.prior == pb.priors.Gaussian(0.1)
        assert pb.certify(model, DATA, passes=1).kl == pb.kl(explicit).value


def test_a_released_unfinished_run_resumes(pacbnn, format1):
    shutil.copytree(MORE / "unfinished-run", "run")
    options = "--net mlp:8 --prior-epochs 30 --epochs 3 --passes 20 --no-reports"
    output = pacbnn(f"run fruit.csv --target fruit {options} --out run --resume").stdout
    assert "Resuming" in output and "wrong at most 16.1%" in output
    pacbnn("verify run")


FORMAT_2 = Path(__file__).parent / "format2"
LINE = tuple(load_file(FORMAT_2 / "line.safetensors")[name] for name in "xy")


def test_a_run_of_format_2_verifies_and_keeps_its_note(pacbnn, tmp_path):
    shutil.copytree(FORMAT_2, tmp_path, dirs_exist_ok=True)
    output = " ".join(pacbnn("verify run").stdout.split())
    assert "the data is that of the run" in output and "written in per cent" in output
    predictions = pd.read_csv(io.StringIO(pacbnn("predict run yields.csv").stdout))
    assert predictions.prediction.mean() == pytest.approx(0.4, abs=0.02)


@pytest.mark.parametrize(
    ("name", "net", "data", "kind"),
    [
        ("pyro-model", Tutorial(), LINE, pb.Certificate),
        ("student-t", nn.Linear(2, 1), LINE, pb.Certificate),
        (
            "logistic",
            nn.Sequential(pb.NormClip(4.0), nn.Linear(4, 3)),
            DATA,
            pb.LogisticCertificate,
        ),
    ],
)
def test_a_model_of_format_2_verifies_and_knows_its_rows(name, net, data, kind):
    stored = json.loads((FORMAT_2 / name / "certificate.json").read_text())
    certificate, bnn = kind.from_dict(stored), pb.load(FORMAT_2 / name, net)
    assert certificate.format == 2 and certificate.to_dict() == stored
    assert len(pb.verify(certificate, bnn, data)) == 4
    if name == "logistic":  # Other labels, so that only the hashes of the inputs can match.
        with pytest.raises(pb.CertificateError, match="fitted on these examples"):
            reused = pb.BNN(bnn.network(), pb.priors.Gaussian(0.1, "pretrained"))
            pb.certify(reused, (data[0], (data[1] + 1) % 3))


FORMAT_3 = Path(__file__).parent / "format3"


def test_a_run_of_format_3_verifies_predicts_and_resumes(pacbnn, tmp_path):
    shutil.copytree(FORMAT_3, tmp_path, dirs_exist_ok=True)
    assert "the claims and their thresholds match the data" in pacbnn("verify run").stdout
    pacbnn("predict run visits.csv --out now.csv")
    then = released_predictions("predictions.csv")
    pd.testing.assert_frame_equal(pd.read_csv("now.csv")[: len(then)][[*then]], then, atol=1e-4)

    stored = json.loads(Path("run/run.json").read_text())["settings"]["claims"]
    asked = " ".join(f"--claim {text}" for text in stored)
    options = f"--group patient --net mlp:4 --prior-epochs 120 --no-reports {asked}"
    resumed = pacbnn(f"run visits.csv --target state {options} --out unfinished-run --resume")
    assert "Resuming" in resumed.stdout
    pacbnn("verify unfinished-run")


def test_a_table_network_of_format_3_verifies_and_predicts(pacbnn, tmp_path):
    shutil.copytree(FORMAT_3, tmp_path, dirs_exist_ok=True)
    assert "the data is that of the run" in pacbnn("verify table-run").stdout
    then, homes = pd.read_csv("home-predictions.csv"), pd.read_csv("homes.csv")
    now = pb.load_run("table-run").predict(homes[: len(then)].drop(columns="price"))
    assert now == pytest.approx(then.prediction, abs=0.01)
    # An unseen category is a warning only where it is common.
    with pytest.warns(UserWarning, match="'d39'"):
        pb.load_run("table-run").predict(homes[homes.district == "d39"].drop(columns="price"))


def test_an_updated_ensemble_of_format_3_verifies():
    stored = json.loads((FORMAT_3 / "updated/certificate.json").read_text())
    certificate, bnn = pb.Certificate.from_dict(stored), pb.load(FORMAT_3 / "updated", mlp(2, 4, 1))
    assert certificate.to_dict() == stored and not certificate.is_hold_out
    assert "thresholds match" in pb.verify(certificate, bnn, LINE)[-1]


FORMAT_4 = Path(__file__).parent / "format4"


def certificate_in(folder):
    stored = json.loads((folder / "certificate.json").read_text())
    certificate = pb.Certificate.from_dict(stored)
    assert certificate.to_dict() == stored
    return certificate


def test_text_of_format_4_verifies_and_predicts(pacbnn, tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setenv("PACBNN_DATA", str(tmp_path / "cache"))
    shutil.copytree(FORMAT_4, tmp_path, dirs_exist_ok=True)
    assert "thresholds match the data" in pacbnn("verify text-run").stdout
    pacbnn("predict text-run reviews.csv --out now.csv")
    then = released_predictions("predictions.csv")
    pd.testing.assert_frame_equal(pd.read_csv("now.csv")[: len(then)][[*then]], then, atol=1e-3)

    body, reviews = pb.nets.backbone("bert"), pd.read_csv("reviews.csv")
    bnn = pb.load("text-model", nn.Sequential(body, nn.Linear(body.width, 2)))
    data = body.tokenize([*reviews.review]), (reviews.liked == "yes").to_numpy(int)
    assert "the data" in pb.verify(certificate_in(tmp_path / "text-model"), bnn, data)[-1]


def test_a_segmentation_and_a_laplace_posterior_of_format_4_open_whole():
    stored = load_file(FORMAT_4 / "examples.safetensors")
    bnn = pb.load(FORMAT_4 / "segmentation", nn.Conv2d(1, 2, 1))
    assert (bnn.likelihood.class_axis, bnn.likelihood.ignore_label) == (1, -100)
    data = stored["images"], stored["masks"]
    assert "the data" in pb.verify(certificate_in(FORMAT_4 / "segmentation"), bnn, data)[-1]

    posterior = pb.load(FORMAT_4 / "laplace", mlp())
    torch.testing.assert_close(posterior.posterior()["2.weight"].stddev, stored["laplace_scales"])
    with pytest.raises(pb.CertificateError, match="fitted on these examples"):
        pb.certify(posterior, DATA)


FORMAT_5 = Path(__file__).parent / "format5"


@pytest.fixture
def format5(pacbnn, tmp_path):
    shutil.copytree(FORMAT_5, tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize(
    ("folder", "rows", "decisions"),
    [("run", "new.csv", "run.csv"), ("scores", "new-scores.csv", "decided-scores.csv")],
)
def test_a_folder_of_format_5_verifies_and_decides(pacbnn, format5, folder, rows, decisions):
    assert "thresholds match the data" in pacbnn(f"verify {folder}").stdout
    pacbnn(f"predict {folder} {rows} --out now.csv")
    then = pd.read_csv(decisions)
    pd.testing.assert_frame_equal(pd.read_csv("now.csv"), then, atol=1e-4)
    certificate = pb.load_certificate(folder)
    assert certificate.to_dict() == certificate_in(Path(folder)).to_dict()
    decided = certificate.decide(pd.read_csv(rows, keep_default_na=False))
    assert decided.prediction.tolist() == then.prediction.tolist()


def test_a_gibbs_run_of_format_5_verifies_and_predicts(pacbnn, format5):
    output = pacbnn("verify gibbs-run").stdout
    assert "wrong at most 30.8%" in output and "certificate-nll.json" in output
    pacbnn("predict gibbs-run new.csv --out now.csv")
    now, then = (pd.read_csv(name)["p(late)"] for name in ("now.csv", "gibbs-run.csv"))
    assert now.to_numpy() == pytest.approx(then.to_numpy(), abs=0.005)


def test_an_unfinished_run_of_format_5_ends_where_the_unbroken_one_did(pacbnn, format5):
    claims = "--claim recall:late=0.7 --claim coverage=0.8 --claim group-error:urgent"
    options = f"--group patient --net mlp:4 --epochs 150 --no-reports {claims}"
    command = f"run visits.parquet --target outcome {options} --out unfinished-run --resume"
    assert "Resuming" in pacbnn(command).stdout
    resumed, unbroken = (certificate_in(Path(name)) for name in ("unfinished-run", "run"))
    assert resumed.empirical_risk == pytest.approx(unbroken.empirical_risk, abs=0.015)


def softmax_of_three(x):
    return torch.as_tensor(x)[:, :3].double().softmax(1).numpy()


@pytest.mark.parametrize("name", ["ensemble", "estimator", "function"])
def test_a_saved_certificate_of_format_5_opens_whole_and_decides(name):
    x, y = (part.numpy() for part in DATA)
    visits = pd.read_parquet(FORMAT_5 / "visits.parquet")
    passed, rows = {
        "ensemble": ({"model": mlp()}, x),
        "estimator": ({}, visits),
        # Another version of Python hashes a function otherwise, so it is known by its outputs.
        "function": ({"model": softmax_of_three, "data": (x, y)}, x),
    }[name]
    certificate = pb.load_certificate(FORMAT_5 / name, **passed)
    assert certificate.to_dict() == certificate_in(FORMAT_5 / name).to_dict()
    now = pd.read_csv(io.StringIO(certificate.decide(rows[:12], details=True).to_csv(index=False)))
    pd.testing.assert_frame_equal(now, pd.read_csv(FORMAT_5 / f"{name}.csv"), atol=1e-4)


def test_the_model_beside_a_certificate_of_format_5_verifies():
    bnn = pb.load(FORMAT_5 / "ensemble", mlp())
    assert "thresholds match" in pb.verify(certificate_in(FORMAT_5 / "ensemble"), bnn, DATA)[-1]


FORMAT_6 = Path(__file__).parent / "format6"


@pytest.fixture
def format6(pacbnn, tmp_path):
    shutil.copytree(FORMAT_6, tmp_path, dirs_exist_ok=True)


def test_a_run_in_time_order_of_format_6_verifies_and_declines_a_new_gap(pacbnn, format6):
    assert "the risk of each period matches" in " ".join(pacbnn("verify run").stdout.split())
    certificate = certificate_in(Path("run"))
    assert (certificate.time, certificate.distinct, len(certificate.periods)) == ("at", True, 5)
    pacbnn("predict run new.csv --out now.csv")
    now = pd.read_csv("now.csv")
    pd.testing.assert_frame_equal(now, pd.read_csv("run.csv"), atol=1e-4)
    assert not now.answered[3] and set(now.prediction) == {"+", "-"}


def test_an_unfinished_run_of_format_6_ends_where_the_unbroken_one_did(pacbnn, format6):
    rows = "--target state --time at --distinct --merge-labels --claim recall:+"
    options = "--net mlp:4 --epochs 40 --lr 0.05 --no-reports --out unfinished-run --resume"
    assert "Resuming" in pacbnn(f"run log.csv {rows} {options}").stdout
    resumed, unbroken = (pd.read_csv(f"{name}/history.csv") for name in ("unfinished-run", "run"))
    assert resumed.loss.to_numpy() == pytest.approx(unbroken.loss.to_numpy(), abs=1e-3)


def test_other_models_certificates_of_format_6_open_whole(pacbnn, format6):
    pacbnn("verify scores")
    assert certificate_in(Path("scores")).independent
    certificate = pb.load_certificate("estimator")
    assert certificate.to_dict() == certificate_in(Path("estimator")).to_dict()
    assert certificate.time == "at" and "rows are independent" in certificate.statement


@pytest.mark.parametrize(
    ("name", "numbers"),
    [("learned", 4), ("learned-from-a-start", 4), ("horseshoe", 0), ("mixture", 0)],
)
def test_a_gibbs_certificate_of_format_6_verifies(name, numbers):
    bnn, certificate = pb.load(FORMAT_6 / name, mlp()), certificate_in(FORMAT_6 / name)
    assert bnn.kl_weight == 0.3
    assert certificate.kl == pytest.approx(pb.kl(bnn).value + numbers * 16 * math.log(2))
    assert "the data" in pb.verify(certificate, bnn, DATA)[-1]


@pytest.mark.parametrize("name", ["measured", "pyro-optim"])
def test_a_checkpoint_of_format_6_ends_where_the_unbroken_run_did(name, tmp_path):
    optimizer = "auto" if name == "measured" else pyro.optim.ClippedAdam({"lr": 0.02})
    bnn = pb.BNN(mlp(), guide="auto-normal")
    path = shutil.copy(FORMAT_6 / f"{name}.safetensors", tmp_path)
    fit(bnn, DATA, epochs=6, batch_size=16, optimizer=optimizer, checkpoint=path, resume=True)
    expected = load_file(FORMAT_6 / "finished-means.safetensors")[name]
    torch.testing.assert_close(bnn.posterior()["0.weight"].mean, expected, atol=1e-4, rtol=0)


def test_a_compared_certificate_keeps_the_confidence_of_its_table():
    stored = json.loads((Path(__file__).parent / "format6/compared.json").read_text("utf-8"))
    certificate = pb.Certificate.from_dict(stored)
    assert (certificate.delta, certificate.to_dict()) == (0.025, stored)
    assert certificate.statement.startswith("With 95% confidence")
