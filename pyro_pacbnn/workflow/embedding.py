"""A backbone's vector for each text or image, computed once and kept on disk."""

import hashlib
import sqlite3
from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from pyro_pacbnn._guard import in_full_precision
from pyro_pacbnn._processes import Team
from pyro_pacbnn.data.named import data_folder
from pyro_pacbnn.errors import StorageError
from pyro_pacbnn.nets.backbones.base import Backbone, is_same_sample
from pyro_pacbnn.nets.backbones.language import LanguageBackbone
from pyro_pacbnn.nets.backbones.vision import VisionBackbone
from pyro_pacbnn.tables.read.pixels import Picture, load_rgb

Item = str | Picture

# Small batches stay in a processor's cache, and large ones fill a GPU.
_IMAGES_AT_ONCE = 4
_TOKENS_AT_ONCE = 1024
_GPU_FACTOR = 16


def item_key(item: Item) -> bytes:
    """Names the content, and not the place that it has in the data."""
    if isinstance(item, Path):
        content = item.read_bytes()
    elif isinstance(item, str):
        content = item.encode(errors="surrogatepass")
    else:
        content = str(item.shape).encode() + item.tobytes()
    return hashlib.sha256(content).digest()[:16]


@in_full_precision()
def embed(
    backbone: Backbone,
    items: Sequence[Item],
    keys: Sequence[bytes],
    *,
    keep: bool,
    progress: bool = False,
) -> np.ndarray:
    """float32 [N, width]. With `keep`, each batch is stored as it ends, so a kill loses one."""
    item_of = dict(zip(keys, items, strict=True))
    identity = {"backbone": backbone.checksum, "data": hashlib.sha256(b"".join(keys)).digest()}
    team = Team.joined(lambda: identity) if keep else Team()
    own = {key: item_of[key] for key in team.share([*item_of])}
    shares = team.gathered(lambda: _features(backbone, own, keep, progress and team.is_first))
    found = ChainMap(*shares)
    table = bytearray().join(found[key] for key in keys)
    return np.frombuffer(table, "<f4").reshape(len(keys), backbone.width)


def _features(
    backbone: Backbone, item_of: dict[bytes, Item], keep: bool, progress: bool
) -> dict[bytes, bytes]:
    with _cache(backbone, keep) as cache:
        stored = dict(zip(item_of, _cache_keys(backbone, item_of), strict=True))
        rows = ((key, cache.execute(_READ, [stored[key]]).fetchone()) for key in item_of)
        found = {key: row[0] for key, row in rows if row}
        absent = [key for key in item_of if key not in found]
        with tqdm(
            desc="Features",
            total=len(item_of),
            initial=len(found),
            disable=not (progress and absent),
            leave=False,
        ) as bar:
            for places, vectors in _computed(backbone, [item_of[key] for key in absent]):
                new = {absent[p]: _as_bytes(v) for p, v in zip(places, vectors, strict=True)}
                with cache:
                    cache.executemany(_WRITE, ((stored[key], new[key]) for key in new))
                found |= new
                bar.update(len(new))
    return found


def _cache_keys(backbone: Backbone, item_of: dict[bytes, Any]) -> Iterable[bytes]:
    """A text goes by its tokens, so that no tokenizer finds another's features."""
    if not isinstance(backbone, LanguageBackbone):
        return item_of
    cut = backbone.token_checksum()
    return (item_key(f"{cut}{ids}") for ids in backbone.uncut_tokens([*item_of.values()]))


_READ = "SELECT vector FROM features WHERE key = ?"
_WRITE = "INSERT OR REPLACE INTO features VALUES (?, ?)"


def _as_bytes(vector: Tensor) -> bytes:
    return vector.cpu().numpy().astype("<f4").tobytes()


@contextmanager
def _cache(backbone: Backbone, keep: bool) -> Iterator[sqlite3.Connection]:
    path = data_folder() / "features" / _cache_name(backbone)
    try:
        if keep:
            path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path if keep else ":memory:", timeout=60)) as cache:
            with cache:
                cache.execute("CREATE TABLE IF NOT EXISTS features (key PRIMARY KEY, vector)")
                if keep:
                    _drop_if_stale(cache, backbone)
            yield cache
    except (sqlite3.Error, PermissionError) as error:
        raise StorageError(
            f"Cannot use the cache of features {path} ({error}). Delete it, make room, or set "
            "$PACBNN_DATA to another folder."
        ) from error


def _cache_name(backbone: Backbone) -> str:
    parts = [backbone.checksum[:24], getattr(backbone, "side", "text")]
    if not backbone.is_earlier:
        parts += ["library", getattr(backbone, "bits", None) or "any"]
    return f"{'-'.join(map(str, parts))}.sqlite"


def _drop_if_stale(cache: sqlite3.Connection, backbone: Backbone) -> None:
    """The same weights give other features under other settings."""
    row = cache.execute(_READ, [b"sample"]).fetchone()
    sample = backbone.sample_outputs()
    if not (row and is_same_sample(sample, np.frombuffer(row[0], "<f4").tolist())):
        cache.execute("DELETE FROM features")
        cache.execute(_WRITE, [b"sample", _as_bytes(sample)])


@torch.no_grad()
def _computed(backbone: Backbone, items: Sequence[Any]) -> Iterator[tuple[Sequence[int], Tensor]]:
    device = next(backbone.parameters()).device
    factor = 1 if device.type == "cpu" else _GPU_FACTOR
    if isinstance(backbone, VisionBackbone):
        size = factor * _IMAGES_AT_ONCE
        for start in range(0, len(items), size):
            images = [torch.tensor(load_rgb(i, backbone.bits)) for i in items[start : start + size]]
            yield range(start, start + len(images)), backbone.of_each(images)
        return
    assert isinstance(backbone, LanguageBackbone)
    # Texts of one length share a batch, so that little of it is padding.
    lengths = np.clip(backbone.lengths(items), 1, backbone.most_tokens)
    waiting = np.argsort(-lengths, kind="stable")
    while len(waiting):
        size = max(factor * _TOKENS_AT_ONCE // lengths[waiting[0]], 1)
        places, waiting = np.split(waiting, [size])
        yield places.tolist(), backbone.of_texts([items[place] for place in places])
