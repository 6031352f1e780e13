import numpy as np
import pytest
from PIL import Image

from pyro_pacbnn.data import files
from pyro_pacbnn.errors import DataError
from pyro_pacbnn.tables.read.pixels import load_rgb

X = np.random.default_rng(0).normal(5, 2, (40, 3))
PIXELS = np.random.default_rng(1).integers(0, 256, (40, 6, 8, 3), dtype=np.uint8)
Y = np.arange(40) // 20


def standardised(x, axes):
    return (x - x[::2].mean(axes, keepdims=True)) / x[::2].std(axes, keepdims=True)


def predict(encoder, path):
    return encoder.encode(files.read_unlabelled(path, encoder)).x


@pytest.fixture
def npz(tmp_path):
    def npz(**arrays):
        np.savez(tmp_path / "data.npz", **arrays)
        return tmp_path / "data.npz"

    return npz


@pytest.fixture
def photos(tmp_path):
    def photos(root="photos", names=("cat", "dog"), pixels=PIXELS):
        for index, image in enumerate(pixels):
            path = tmp_path / root / names[Y[index]] / f"{index:02}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(path)
        return tmp_path / root

    return photos


@pytest.mark.parametrize("y", [Y, Y[:, None], Y.astype(float), Y == 1, Y.astype("S1"), 2 * Y - 1])
def test_features_and_labels(y, npz, read):
    result = read(npz(X=X, y=y), target=None)
    np.testing.assert_allclose(result.x, standardised(X, 0), atol=1e-6)
    assert result.y.tolist() == Y.tolist()
    assert files.Encoder.from_dict(result.encoder.to_dict()) == result.encoder


def test_many_numbered_classes_and_a_named_target(npz, read):
    path = npz(x=np.arange(300.0), y=np.arange(300) // 10, price=np.linspace(1.001, 9, 300))
    assert read(path, target=None).encoder.outputs == 30
    assert read(path, target="price").encoder.target_mean == pytest.approx(5, abs=0.02)


def test_gaps_and_test_arrays(npz, read):
    x, y = X.copy(), Y.astype(float)
    x[1, 2], y[39] = np.nan, np.nan
    result = read(npz(x_train=x, y_train=y, x_test=X[:5], y_test=Y[:5]), target=None)
    assert result.x[1, 2] == 0 and len(result.x) == 39
    assert "Dropped 1 row" in result.notes and "Filled 1 missing value" in result.notes
    np.testing.assert_array_equal(result.encoder.encode(result.source.test).x[2:], result.x[2:5])


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": X.astype(object), "y": Y}, "pickled"),
        ({"x": X, "y": Y[:30]}, "40 rows, but 'y' has shape (30,)"),
        ({"x": X, "y": np.eye(2)[Y]}, "argmax"),
        ({"x": X.astype(str), "y": Y}, "not real numbers"),
        ({"x": X[:, :0], "y": Y}, "no empty axis"),
        ({"x": np.where(np.arange(40)[:, None] == 7, np.inf, X), "y": Y}, "index 7 has inf"),
        ({"a": X, "b": Y}, "holds 'a', 'b', not x and y"),
    ],
)
def test_bad_arrays(arrays, cause, npz, refusal):
    assert cause in refusal(npz(**arrays), target=None)


def test_images_read_alike_from_a_folder_and_from_either_array_layout(npz, photos, read):
    expected = standardised(PIXELS.transpose(0, 3, 1, 2) / 255, (0, 2, 3))
    folder = read(photos(), target=None)
    assert folder.encoder.classes == ("cat", "dog") and folder.y.tolist() == Y.tolist()
    assert folder.source.lines[0] == "cat/00.png"
    np.testing.assert_allclose(folder.x, expected, atol=1e-5)
    for x in (PIXELS, PIXELS.transpose(0, 3, 1, 2)):
        np.testing.assert_allclose(read(npz(x=x, y=Y)).x, expected, atol=1e-5)


def test_pixels_on_another_scale_are_never_misread(npz, read):
    result = read(npz(x=PIXELS, y=Y))
    for x in (PIXELS.astype(np.int64), PIXELS / 255):
        np.testing.assert_allclose(predict(result.encoder, npz(x=x)), result.x, atol=1e-5)
    with pytest.raises(DataError, match="floats from 0 to 1"):
        predict(result.encoder, npz(x=PIXELS.astype(float)))
    with pytest.raises(DataError, match=r"shape \(3, 6, 7\), but the model takes \(3, 6, 8\)"):
        predict(result.encoder, npz(x=PIXELS[:, :, :7]))


def test_size_and_colour_come_from_the_priors_images(photos, read):
    root = photos(pixels=PIXELS[..., 0])
    before = read(root, target=None).encoder
    for path in sorted(root.glob("*/*.png"))[1::2]:
        Image.new("RGB", (100, 90), "red").save(path)
    after = read(root, target=None)
    assert after.encoder == before and before.input_shape == (1, 6, 8)
    assert "Resized 20 images" in after.notes
    assert read(root, target=None, image_size=4).x.shape == (40, 1, 4, 4)


def test_folder_names_are_literal_and_stray_files_are_counted(photos, read, refusal):
    root = photos(names=("NA", "train"))
    (root / "NA" / "notes.txt").write_text("hello")
    (root / "NA" / "._00.png").write_text("left by macOS")
    Image.new("L", (2, 2)).save(root / "logo.png")
    result = read(root, target=None)
    assert result.encoder.classes == ("NA", "train") and len(result.x) == 40
    assert "Skipped 1 file" in result.notes and "Skipped 1 image" in result.notes
    (root / "NA" / "01.png").write_bytes((root / "NA" / "01.png").read_bytes()[:80])
    assert "01.png" in refusal(root, target=None)
    assert "no subfolders with images" in refusal(root / "NA", target=None)


def test_train_and_test_folders_are_not_classes(photos, read):
    photos("set/test", pixels=PIXELS[:3])
    result = read(photos("set/train").parent, target=None)
    assert result.encoder.classes == ("cat", "dog")
    np.testing.assert_array_equal(result.encoder.encode(result.source.test).x, result.x[:3])


def test_rotation_depth_and_transparency(tmp_path):
    encoder, grey = files.Encoder.plain((1, 6, 8), classes="ab"), PIXELS[0, :, :, 0]
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.fromarray(np.rot90(grey)).save(tmp_path / "a.png", exif=turned)
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "b.png")
    Image.new("RGBA", (8, 6), (0, 0, 0, 0)).save(tmp_path / "c.png")
    expected = np.stack([grey / 255, grey / 255, np.ones((6, 8))])[:, None]
    np.testing.assert_allclose(predict(encoder, tmp_path), expected, atol=1e-6)
    np.testing.assert_allclose(predict(encoder, tmp_path / "a.png"), expected[:1], atol=1e-6)


def test_plain_encoder_and_inputs_of_the_wrong_kind(npz, save, photos):
    flat = files.Encoder.plain((48,), classes=range(2), scale=16)
    grey = PIXELS[..., 0]
    np.testing.assert_allclose(predict(flat, npz(x=grey)), grey.reshape(40, 48) / 16)
    with pytest.raises(DataError, match="not a table"):
        predict(flat, save("a,b\n1,2\n"))
    with pytest.raises(DataError, match=r"takes an \.npz"):
        predict(flat, photos())
    with pytest.raises(DataError, match="takes a table"):
        predict(files.Encoder.plain((1,), columns=["a"]), npz(x=X))


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_a_scan_keeps_every_grey_level(tmp_path, bits):
    ramp = np.arange(2**bits, dtype=np.uint16).reshape(16, -1)
    Image.fromarray(ramp).save(tmp_path / "scan.png")
    found = load_rgb(tmp_path / "scan.png")
    assert len(np.unique(found)) == 256
    assert np.abs(found - 255 / (2**bits - 1) * ramp).max() <= 0.5


def test_only_the_first_part_sets_the_depth_of_scans(tmp_path):
    for index in range(20):
        (tmp_path / str(index // 10)).mkdir(exist_ok=True)
        scan = np.full((4, 4), 4000 if index == 19 else 50 * index, np.uint16)
        Image.fromarray(scan).save(tmp_path / f"{index // 10}/{index:02}.png")
    source = files.read_labelled(tmp_path)
    assert files.fit_encoder(source, np.arange(20)).inputs.bits == 12
    encoder = files.fit_encoder(source, np.arange(19))
    assert encoder.inputs.bits == 10
    assert any("white in 1 image" in note for note in encoder.encode(source).notes)
    assert files.Encoder.from_dict(encoder.to_dict()) == encoder

    source = files.read_labelled(tmp_path, files.ReadOptions(edition=2))
    earlier = files.fit_encoder(source, [0, 19])
    assert earlier.inputs.mean[0] == pytest.approx(round(255 * 4000 / 65535) / 255 / 2)
