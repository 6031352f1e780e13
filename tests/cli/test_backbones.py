import io
import json
import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import pyro_pacbnn as pb
from pyro_pacbnn.nets.backbones.language import SentenceBackbone
from pyro_pacbnn.workflow import backbones
from tests.backbones import (
    WORDS,
    image_model,
    on_the_hub,
    reviews,
    text_model,
    timm_model,
    use_hub_cache,
)

RUN = "run reviews.csv --target liked --text review --backbone bert --prior-epochs 40 --no-reports"


@pytest.fixture
def frame(pacbnn, tmp_path, monkeypatch):
    monkeypatch.setenv("PACBNN_DATA", str(tmp_path / "cache"))
    backbones._recorded.cache_clear()
    text_model(tmp_path / "bert")
    texts, labels = reviews(300)
    frame = pd.DataFrame({"review": texts, "liked": np.array(["no", "yes"])[labels]})
    frame.to_csv("reviews.csv", index=False)
    return frame


@pytest.fixture
def texts_read(monkeypatch):
    """The size of each batch, but for those by which a backbone is recognised."""
    sizes, tokenize = [], SentenceBackbone.tokenize

    def counting(self, texts):
        sizes.extend([len(texts)] * ("Fixed" not in texts[0]))
        return tokenize(self, texts)

    monkeypatch.setattr(SentenceBackbone, "tokenize", counting)
    return sizes


def test_text_goes_from_a_file_to_claims_and_predictions(pacbnn, frame, tmp_path, texts_read):
    output = pacbnn(f"{RUN} --claim recall:yes".replace("--no-reports", "")).stdout
    assert sum(texts_read) == frame.review.nunique()
    certificate = json.loads((tmp_path / "runs/reviews/certificate.json").read_text())
    assert certificate["bound"] < 0.25 and "recall" in output
    assert any("backbone bert was not trained on" in a for a in certificate["assumptions"])
    assert not any(str(tmp_path) in f.read_text() for f in tmp_path.glob("runs/*/*.json"))
    assert "matches the data" in pacbnn("verify runs/reviews").stdout
    assert sum(texts_read) == frame.review.nunique()

    new = pd.DataFrame(dict(zip(["review", "truth"], reviews(60, seed=1), strict=True)))
    new.to_csv("new.csv", index=False)
    table = pd.read_csv(io.StringIO(pacbnn("predict runs/reviews new.csv").stdout))
    assert ((table.prediction == "yes") == new.truth).mean() > 0.85
    assert [*pb.load_run("runs/reviews").predict(new)] == [*table.prediction]
    assert "not exported" in pacbnn.error("export runs/reviews")


def test_a_run_verifies_where_the_features_round_otherwise(pacbnn, frame, tmp_path, monkeypatch):
    pacbnn(RUN)
    shutil.rmtree(tmp_path / "cache")
    exact = SentenceBackbone.forward
    monkeypatch.setattr(SentenceBackbone, "forward", lambda *a, **k: exact(*a, **k) * (1 + 3e-7))
    assert "matches the data" in pacbnn("verify runs/reviews").stdout
    frame.assign(review=frame.review + " film").to_csv("reviews.csv", index=False)
    assert "not the data" in pacbnn.error("verify runs/reviews")


def test_a_killed_run_keeps_the_features_that_it_had(pacbnn, frame, monkeypatch, texts_read):
    counting = SentenceBackbone.tokenize

    def dying(self, texts):
        if texts_read:
            raise KeyboardInterrupt
        return counting(self, texts)

    monkeypatch.setattr(SentenceBackbone, "tokenize", dying)
    pacbnn(RUN, status=130)
    assert 0 < sum(texts_read) < frame.review.nunique()
    monkeypatch.setattr(SentenceBackbone, "tokenize", counting)
    pacbnn(f"{RUN} --resume")
    assert sum(texts_read) == frame.review.nunique()


@pytest.mark.usefixtures("few_draws")
def test_a_run_finds_a_moved_backbone_and_refuses_another(pacbnn, frame, tmp_path, texts_read):
    pacbnn(RUN)
    (tmp_path / "bert").rename(tmp_path / "moved")
    assert "Name it with --backbone" in pacbnn.error("predict runs/reviews reviews.csv")
    pacbnn("verify runs/reviews --backbone moved")
    text_model(tmp_path / "bert", seed=1)
    assert "weights of" in pacbnn("predict runs/reviews reviews.csv", status=1).stderr
    text_model(tmp_path / "bert", words=["a", *WORDS[1:-1], "with"])
    assert "other features" in pacbnn("verify runs/reviews", status=1).stderr
    texts_read.clear()
    pacbnn(f"{RUN} --overwrite")
    assert sum(texts_read) == frame.review.nunique()  # None came from the other tokenizer's cache.


def test_another_limit_on_length_gets_neither_these_features_nor_this_run(pacbnn, frame, tmp_path):
    frame["review"] = "the film was " * 5 + frame.review.str.split().str[-1]
    frame.to_csv("reviews.csv", index=False)
    pacbnn(RUN)
    settings = '{"tokenizer_class": "BertTokenizer", "model_max_length": 16}'
    (tmp_path / "bert/tokenizer_config.json").write_text(settings)
    backbones._recorded.cache_clear()
    assert "Its tokenizer" in pacbnn("predict runs/reviews reviews.csv", status=1).stderr
    with pytest.warns(UserWarning):
        model = pb.BNNClassifier(text=frame.columns[:1], backbone="bert", epochs=30)
        model.fit(frame.review, frame.liked)
    assert model.certificate_.empirical_risk > 0.3  # The telling word is cut off.
    assert model.score(frame.review, frame.liked) < 0.7


def test_long_and_missing_texts_are_read_and_the_long_ones_named(pacbnn, frame):
    frame.loc[[4, 9], "review"] = ["good film " * 40, None]
    frame.to_csv("reviews.csv", index=False)
    assert "1 text of more than 24 tokens (first: line 6)" in pacbnn(RUN).stdout


def test_other_columns_are_used_beside_the_text(frame, tmp_path):
    stars = np.random.default_rng(0).normal(size=len(frame))
    y = 3 * (frame.liked == "yes") + 2 * stars
    x = frame[["review"]].assign(stars=stars)
    model = pb.BNNRegressor(text="review", backbone=tmp_path / "bert", epochs=80).fit(x, y)
    assert model.score(x[["stars", "review"]], y) > 0.85  # Either alone explains at most 64%.
    stored = pickle.dumps(model)
    assert b"transformers" not in stored
    assert (pickle.loads(stored).predict(x) == model.predict(x)).all()


def photos(count):
    rng, labels = np.random.default_rng(0), np.arange(count) % 2
    pixels = rng.integers(0, 120, (count, 20, 20, 3), np.uint8)
    pixels[np.arange(count), :, :, labels] += 100
    return pixels, np.array(["red", "green"])[labels]


@pytest.mark.parametrize("build", [image_model, timm_model])
@pytest.mark.usefixtures("few_draws")
def test_a_folder_of_images_of_any_size(pacbnn, frame, tmp_path, build):
    build(tmp_path / "eyes")
    for index, (pixels, label) in enumerate(zip(*photos(100), strict=True)):
        (tmp_path / "photos" / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[index % 5 :]).save(f"photos/{label}/{index}.png")
    pacbnn("run photos --backbone eyes --image-size 16 --prior-epochs 30 --no-reports")
    assert "matches the data" in pacbnn("verify runs/photos").stdout
    table = pd.read_csv(io.StringIO(pacbnn("predict runs/photos photos").stdout))
    assert (table.prediction == table.file.str.partition("/")[0]).mean() > 0.95
    assert "takes images" in pacbnn.error("predict runs/photos reviews.csv")


def test_the_estimator_reads_an_array_of_images_and_their_files_alike(frame, tmp_path):
    image_model(tmp_path / "eyes")
    pixels, labels = photos(100)
    model = pb.BNNClassifier(backbone=tmp_path / "eyes", epochs=30).fit(pixels, labels)
    Image.fromarray(pixels[0]).save("first.png")
    assert model.score(pixels / 255, labels) > 0.95
    assert model.predict_proba(["first.png"]) == pytest.approx(model.predict_proba(pixels[:1]))
    with pytest.raises(pb.DataError, match="name its column with text="):
        model.fit([*frame.review], frame.liked)
    with pytest.raises(pb.DataError, match="floats from 0 to 1"):
        model.fit(pixels.astype(float), labels)


@pytest.mark.usefixtures("few_draws")
def test_an_image_is_the_same_as_a_file_a_pil_image_and_an_array(frame, tmp_path):
    image_model(tmp_path / "eyes")
    pixels, labels = photos(60)
    uneven = [Image.fromarray(image[index % 5 :]) for index, image in enumerate(pixels)]
    model = pb.BNNClassifier(backbone=tmp_path / "eyes", epochs=5, distinct=True)
    model.fit([*uneven, uneven[0]], [*labels, labels[0]])
    assert any("dropped 1 of 61" in note for note in model.notes_)

    upright = pixels[0, :12]
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save("turned.png", exif=turned)
    with_palette = Image.fromarray(upright).quantize(16)
    with_palette.save("palette.png")
    clear = np.dstack([upright, np.tile(np.uint8([0, 255]), (12, 10))])
    Image.fromarray(clear).save("clear.png")
    deep = upright[..., 0].astype(np.uint16) * 16
    Image.fromarray(deep).save("deep.png")
    for file, *arrays in [
        ("turned.png", upright, upright / 255, upright.transpose(2, 0, 1)),
        ("palette.png", np.asarray(with_palette.convert("RGB"))),
        ("clear.png", clear, np.where(clear[..., 3:] > 0, upright, 255)),
        ("deep.png", deep),
    ]:
        expected = model.predict_proba([file])
        with Image.open(file) as image:
            for x in ([image], *([array] for array in arrays), arrays[0][None]):
                assert model.predict_proba(x) == pytest.approx(expected, abs=1e-6), file


@pytest.mark.parametrize("net", ["--backbone eyes", "--net linear"])
@pytest.mark.usefixtures("few_draws")
def test_scans_keep_their_detail_and_their_brightness(pacbnn, frame, tmp_path, net):
    """Read as of 16 bits, 140 and 360 are one grey. Read each by itself, 127 and 511 are."""
    image_model(tmp_path / "eyes")
    noise = np.random.default_rng(0).integers(0, 2, (80, 8, 8))
    for index, pattern in enumerate(noise):
        label = ["dark", "light"][index % 2]
        level = [140, 360, 127, 511][index % 4]
        (tmp_path / "scans" / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray((level + pattern).astype(np.uint16)).save(f"scans/{label}/{index}.png")
    pacbnn(f"run scans {net} --prior-epochs 60 --independent --no-reports")
    assert '"bits": 10' in (tmp_path / "runs/scans/encoder.json").read_text()
    table = pd.read_csv(io.StringIO(pacbnn("predict runs/scans scans").stdout))
    assert (table.prediction == table.file.str.partition("/")[0]).all()
    model = pb.load_run("runs/scans")
    scan = (360 + noise[1]).astype(np.uint16)
    turned = Image.fromarray(np.rot90(scan))
    turned.getexif()[0x0112] = 6
    for x in ([turned], [scan], scan[None]):
        assert model.predict_proba(x) == pytest.approx(model.predict_proba(["scans/light/1.png"]))
    Image.fromarray(np.full((8, 8), 4000, np.uint16)).save("bright.png")
    assert "above 1,023" in " ".join(pacbnn("predict runs/scans bright.png").stderr.split())


@pytest.mark.usefixtures("few_draws")
def test_a_run_keeps_its_revision_when_the_hub_moves_on(pacbnn, frame, tmp_path, monkeypatch):
    use_hub_cache(tmp_path / "hub", monkeypatch)
    on_the_hub(tmp_path / "hub", "someone/bert", "a" * 40, tmp_path / "bert")
    pacbnn(RUN.replace("--backbone bert", "--backbone someone/bert"))
    before = pacbnn("predict runs/reviews reviews.csv").stdout
    text_model(tmp_path / "newer", seed=1)
    on_the_hub(tmp_path / "hub", "someone/bert", "b" * 40, tmp_path / "newer")
    backbones._recorded.cache_clear()
    assert pacbnn("predict runs/reviews reviews.csv").stdout == before
    assert pacbnn("predict runs/reviews reviews.csv --backbone bert").stdout == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("reviews.csv --target liked --backbone bert", "a column of text that --text names"),
        ("reviews.csv --target liked --text reveiw --backbone absent", "Did you mean 'review'"),
        ("reviews.csv --target liked --text review --backbone eyes", "is for images"),
        ("reviews.csv --target liked --text liked --backbone bert", "names the target"),
        ("digits --backbone bert", "is for text"),
        ("digits --backbone eyes", "needs grey or RGB images"),
        ("sst2", "Put sst2-train.csv"),
    ],
)
def test_a_backbone_that_does_not_fit_the_data(pacbnn, frame, tmp_path, options, message):
    image_model(tmp_path / "eyes")
    assert message in pacbnn.error(f"run {options}")
