"""A monitor's file: one rename adds a batch, so a kill leaves it with that batch or without."""

import base64
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock

from pyro_pacbnn._files import write_json
from pyro_pacbnn._records import from_stored
from pyro_pacbnn.certificates import stored as storing
from pyro_pacbnn.certificates.monitoring.batches import Batch
from pyro_pacbnn.errors import StorageError

FORMAT = 1
STATE = "monitor.json"


@dataclass(frozen=True)
class State:
    """All that a monitor remembers.

    Attributes:
        certificate: The checksum of the certificate that it watches.
        false_alarm: As in `Monitor`.
        watched: The names of the bounds, in the order of each batch's counts.
        batches: Those that it has taken.
        subjects: The hashes of the subjects that must not count again, in Base64.
    """

    certificate: str
    false_alarm: float
    watched: tuple[str, ...]
    batches: tuple[Batch, ...] = ()
    subjects: str = ""

    @property
    def seen(self) -> np.ndarray:
        return np.frombuffer(base64.b64decode(self.subjects), "<u8")


def as_text(hashes: np.ndarray) -> str:
    return base64.b64encode(hashes.astype("<u8").tobytes()).decode()


def read_state(folder: Path) -> State | None:
    path = folder / STATE
    if not path.exists():
        return None
    try:
        content = json.loads(path.read_bytes())
        if content["format"] > FORMAT:
            raise StorageError(f"{path} has format {content['format']}: upgrade pyro-pacbnn.")
        checksum = content.pop("checksum")
        storing.require_unedited(content, checksum)
    except StorageError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise StorageError(
            f"{path} is damaged ({error}). Restore it from a copy, or remove it and send the "
            "batches again."
        ) from error
    return from_stored(State, content, str(path))


def write_state(folder: Path, state: State) -> None:
    content = storing.plain({"format": FORMAT, **vars(state)})
    write_json(folder / STATE, storing.with_checksum(content))


@contextmanager
def holding(folder: Path) -> Iterator[None]:
    """Other processes wait. The system ends the lock if this one is killed."""
    if folder.is_file():
        raise StorageError(f"A monitor keeps its state in a folder, and {folder} is a file.")
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".in-use"):
        yield
