"""The one way from an image to its bytes, whether it comes as a file, a PIL image or an array."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from pyro_pacbnn.errors import DataError
from pyro_pacbnn.wording import Caution, counted, first_line

# A file, or pixels [1 or 3, height, width] of 8 or 16 bits.
Picture = Path | np.ndarray

FULL_DEPTH = 16
_DEPTHS = (8, 10, 12, 14, FULL_DEPTH)
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_UNREADABLE = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=_FORMATS) as image:
            yield image
    except _UNREADABLE as error:
        unknown = isinstance(error, Image.UnidentifiedImageError)
        cause = "not an image" if unknown else first_line(error)
        raise DataError(f"Cannot read {path} ({cause}). Replace or remove the file.") from error


def orientation(image: Image.Image) -> int:
    """That of EXIF: 1 is upright, and 5 to 8 lie on their side."""
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def of_pil(image: Image.Image) -> np.ndarray:
    """Its pixels, upright and on white."""
    try:
        return _pixels(image)
    except _UNREADABLE as error:
        raise DataError(f"Cannot read a PIL image ({first_line(error)}).") from error


def of_array(image: np.ndarray) -> np.ndarray:
    """The pixels of an array [channels, height, width]. A second or fourth channel is opacity."""
    if image.ndim != 3 or len(image) > 4:
        raise DataError(f"The model needs grey or RGB images, not rows of shape {image.shape}.")
    is_deep = image.dtype.kind == "u" and image.itemsize == 2
    if is_deep and len(image) in (1, 3):
        return np.ascontiguousarray(image, np.uint16)
    top = 1 if image.dtype.kind in "bf" else 255
    if not (image.min() >= 0 and image.max() <= top):
        raise DataError(
            "The model takes pixels as integers from 0 to 255, floats from 0 to 1, or uint16. "
            f"An image has {image.dtype} from {image.min():g} to {image.max():g}."
        )
    scaled = np.rint(image * np.float32(255)) if top == 1 else image
    pixels = np.ascontiguousarray(scaled, np.uint8)
    return pixels if len(pixels) in (1, 3) else _pixels(Image.fromarray(pixels.transpose(1, 2, 0)))


def load_rgb(picture: Picture, bits: int | None = None) -> np.ndarray:
    """One image at its own size, as bytes [3, height, width]. `bits` is as in `_as_bytes`."""
    if isinstance(picture, Path):
        return np.array(eight_bit(picture, bits).convert("RGB")).transpose(2, 0, 1)
    return np.repeat(_as_bytes(picture, bits), 3 // len(picture), axis=0)


def eight_bit(picture: Picture, bits: int | None) -> Image.Image:
    """The same as a PIL image, in its own mode. Pillow's conversion would clip 16-bit pixels."""
    if not isinstance(picture, Path):
        return Image.fromarray(load_rgb(picture, bits).transpose(1, 2, 0))
    with opened(picture) as stored:
        image = _upright(stored)
        return Image.fromarray(_as_bytes(_deep_pixels(image), bits)) if _is_deep(image) else image


def common_depth(pictures: Iterable[Picture]) -> int | None:
    """The fewest usual bits that hold the pixels of all the 16-bit images, if there are any.

    Scanners write 10 or 12 bits into 16-bit files. One depth for all keeps a dark scan dark.
    """
    return max(map(_depth, _brightest(pictures)), default=None)


def notes_on_depth(pictures: Iterable[Picture], bits: int | None) -> list[str]:
    """A caution if any image is brighter than `bits` can hold."""
    if bits is None or bits == FULL_DEPTH:
        return []
    count = sum(_depth(value) > bits for value in _brightest(pictures))
    if not count:
        return []
    return [
        Caution(
            f"The model reads 16-bit images as of {bits} bits, like those that it was trained on. "
            f"Pixels above {2**bits - 1:,} were read as white in {counted(count, 'image')}."
        )
    ]


def _brightest(pictures: Iterable[Picture]) -> Iterator[int]:
    """The largest pixel of each 16-bit image. Other files are not decoded."""
    for picture in pictures:
        if isinstance(picture, Path):
            with opened(picture) as image:
                if not _is_deep(image):
                    continue
                picture = _deep_pixels(image)
        if picture.dtype == np.uint16:
            yield int(picture.max())


def _depth(brightest: int) -> int:
    return next(bits for bits in _DEPTHS if brightest < 2**bits)


def _as_bytes(pixels: np.ndarray, bits: int | None) -> np.ndarray:
    """16-bit pixels are read as of `bits` bits, or else of the fewest that hold this image."""
    if pixels.dtype == np.uint8:
        return pixels
    white = 2 ** (bits or _depth(int(pixels.max()))) - 1
    return np.round(255 * (np.minimum(pixels, white) / white)).astype(np.uint8)


def _pixels(image: Image.Image) -> np.ndarray:
    image = _upright(image)
    if _is_deep(image):
        return _deep_pixels(image)[None]
    values = np.asarray(image if image.mode == "L" else image.convert("RGB"))
    return np.ascontiguousarray(np.atleast_3d(values).transpose(2, 0, 1))


def _upright(image: Image.Image) -> Image.Image:
    """On white, since Pillow's own conversion would show what transparency hides."""
    image = ImageOps.exif_transpose(image)
    if image.has_transparency_data and not _is_deep(image):
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _deep_pixels(image: Image.Image) -> np.ndarray:
    """[height, width]. Integers stay as 16 bits, and floats from 0 to 1 become bytes."""
    values = np.asarray(image, np.float64)
    is_float = image.mode == "F"
    if not ((values >= 0) & (values <= (1 if is_float else 2**FULL_DEPTH - 1))).all():
        raise ValueError("its pixels have no standard range; save such data as .npz")
    return np.round(255 * values).astype(np.uint8) if is_float else values.astype(np.uint16)
