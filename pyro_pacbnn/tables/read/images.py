"""Folders of images, with a subfolder for each class."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image

from pyro_pacbnn.errors import DataError
from pyro_pacbnn.tables.read.cells import parse_columns
from pyro_pacbnn.tables.read.options import ReadOptions
from pyro_pacbnn.tables.read.pixels import Picture, eight_bit, opened, orientation
from pyro_pacbnn.tables.read.source import Source
from pyro_pacbnn.wording import counted, listed

SUFFIXES = frozenset(
    [".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm"]
)
DEFAULT_SIDE = 64
_HELD_OUT = ("test", "testing", "val", "valid", "validation")


def read_labelled_images(folder: Path, options: ReadOptions) -> Source:
    """The images with their subfolders' names as labels, and a test folder's if there is one."""
    parts = {part.name.lower(): part for part in folder.iterdir() if _visible(part.name)}
    parts = {name: part for name, part in parts.items() if part.is_dir()}
    train = parts.pop("train", None) or parts.pop("training", None)
    if train is None or not set(parts) <= set(_HELD_OUT):  # "train" can be a class, beside "bus"
        return _classes(folder, folder, options)
    source = _classes(folder, train, options)
    labelled = [parts[name] for name in _HELD_OUT if name in parts and _has_classes(parts[name])]
    test = _classes(folder, labelled[0], options) if labelled else None
    unused = sorted(part.name for part in parts.values() if part not in labelled[:1])
    notes = [f"Did not use the images under {listed(unused)}."] if unused else []
    return replace(source, test=test, notes=(*source.notes, *notes))


def read_unlabelled_images(path: Path, options: ReadOptions) -> Source:
    """One image, or all the images under a folder, to predict on."""
    paths, notes = _list(path) if path.is_dir() else ([path], [])
    if not paths:
        raise DataError(f"{path} holds no images ({', '.join(sorted(SUFFIXES))}).")
    lines = [_relative(image, path if path.is_dir() else path.parent) for image in paths]
    return Source(
        inputs=tuple(paths), target=None, options=options, lines=lines, notes=tuple(notes)
    )


def _visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def _has_classes(folder: Path) -> bool:
    return any(part.is_dir() and _visible(part.name) for part in folder.iterdir())


def _relative(path: Path, root: Path) -> str:
    # A file's name need not be valid Unicode, and must still be printed.
    return os.fsencode(path.relative_to(root).as_posix()).decode("utf-8", "backslashreplace")


def _list(folder: Path) -> tuple[list[Path], list[str]]:
    """The images under the folder, in a fixed order, and a note on any other files."""

    def refuse(error: OSError) -> None:
        raise error

    files = []
    seen = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        real = Path(parent).resolve()
        if real in seen:  # A link leads back into the tree.
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(filter(_visible, folders))
        files += [Path(parent, name) for name in sorted(filter(_visible, names))]
    others = [_relative(path, folder) for path in files if path.suffix.lower() not in SUFFIXES]
    notes = [f"Skipped {counted(len(others), 'file')} of other types: {listed(others, 3)}."]
    return [path for path in files if path.suffix.lower() in SUFFIXES], notes if others else []


def _classes(root: Path, folder: Path, options: ReadOptions) -> Source:
    found, notes = _list(folder)
    paths = [path for path in found if path.parent != folder]
    if not paths:
        raise DataError(
            f"{folder} has no subfolders with images. Put each class in its own, as in "
            "photos/cat/1.png, or name a table's file instead of its folder."
        )
    if len(found) > len(paths):
        notes.append(f"Skipped {counted(len(found) - len(paths), 'image')} outside the subfolders.")
    lines = [_relative(path, root) for path in paths]
    labels = [_relative(path, folder).split("/")[0] for path in paths]
    # A folder's name is a label as it stands, be it "NA", or "a" beside "A".
    literal = ReadOptions(not_missing=tuple(set(labels)), decimal=".")
    (target,) = parse_columns(["class"], [pa.array(labels)], np.array(lines), "file", literal)
    options = replace(options, exact_labels=True, merge_labels=False)
    return Source(
        inputs=tuple(paths), target=target, options=options, lines=lines, notes=tuple(notes)
    )


def common_shape(paths: Sequence[Path], side: int | None) -> tuple[int, int, int]:
    """The channels, height and width to load the images at. They are grey if all of them are.

    Without `side`, it is their median size, shrunk to `DEFAULT_SIDE`.
    """
    sizes = []
    channels = 1
    for path in paths:
        with opened(path) as image:
            turned = orientation(image) in (5, 6, 7, 8)
            sizes.append(image.size[::-1] if turned else image.size)
            if image.mode == "P" or Image.getmodebase(image.mode) != "L":
                channels = 3
    if side is not None:
        return channels, side, side
    size = np.median(sizes, axis=0)
    width, height = np.maximum(1, np.round(size * min(1, DEFAULT_SIDE / size.max())))
    return channels, int(height), int(width)


def load_images(
    pictures: Sequence[Picture], shape: Sequence[int], bits: int | None
) -> tuple[np.ndarray, int]:
    """The images as bytes [N, *shape], and how many had to be resized.

    16-bit images are read as of `bits` bits, or else each as of its own depth.
    """
    channels, height, width = shape
    pixels = np.empty((len(pictures), *shape), np.uint8)
    resized = 0
    for index, picture in enumerate(pictures):
        image = eight_bit(picture, bits)
        resized += image.size != (width, height)
        image = image.convert("L" if channels == 1 else "RGB")
        image = image.resize((width, height), Image.Resampling.BILINEAR)
        pixels[index] = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
    return pixels, resized
