"""The run folder: who may write to it, and how a changed file is noticed.

A run works in `checkpoints/` until it has a certificate, so the run that it replaces stays whole
until then. That subfolder is removed last: while it is there, the run can be resumed.
"""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from pyro_pacbnn._files import NO_ROOM, NOT_ALLOWED, remove_temporaries, write_json
from pyro_pacbnn.errors import StorageError
from pyro_pacbnn.storage import models
from pyro_pacbnn.vocabulary import setting
from pyro_pacbnn.workflow.settings import FURTHER_LOSSES, Settings

FORMAT = 8

PLAN = "run.json"
ENCODER = "encoder.json"
MODEL = "model"
NETWORK = "network.safetensors"
CERTIFICATE = "certificate.json"
FUNCTION = "certificate.safetensors"
THRESHOLDS = "thresholds.json"
MANIFEST = "manifest.json"
CHECKPOINTS = "checkpoints"
SUMMARY = "summary.json"
HISTORY = "history.csv"
POSTERIOR = "posterior.nc"
REPORT = "report.html"
EXPORT = "model.onnx"
EXPORT_DESCRIPTION = "model.onnx.json"
_LOCK = ".in-use"
REPORTS = (SUMMARY, HISTORY, POSTERIOR, REPORT)


def certificate_file(further_loss: str | None = None) -> str:
    return CERTIFICATE if further_loss is None else f"certificate-{further_loss}.json"


_CERTIFIED = (PLAN, ENCODER, MODEL, NETWORK, CERTIFICATE, *map(certificate_file, FURTHER_LOSSES))
_OF_SCORES = (FUNCTION, THRESHOLDS)


class RunFolder:
    """The files of one run, which may not exist yet."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.checkpoints = self.path / CHECKPOINTS

    @property
    def is_interrupted(self) -> bool:
        return _has_key(self.checkpoints / PLAN, "fingerprint")

    @property
    def has_result(self) -> bool:
        return _has_key(self.path / PLAN, "fingerprint") and (self.path / MANIFEST).is_file()

    @property
    def is_damaged(self) -> bool:
        """Whether it holds a run that has lost its plan or its manifest."""
        if self.has_result or self.is_interrupted:
            return False
        has_manifest = all(_has_key(self.path / MANIFEST, key) for key in ("certified", "reports"))
        has_certified_files = (
            _has_key(self.path / CERTIFICATE, "bound")
            and (_has_key(self.path / ENCODER, "inputs") or (self.path / THRESHOLDS).is_file())
            and (self.path / PLAN).is_file()
        )
        return _has_key(self.path / PLAN, "fingerprint") or has_manifest or has_certified_files

    @property
    def holds_scores(self) -> bool:
        """Whether it certifies another system's scores, and so has no model."""
        return _has_key(self.path / PLAN, "scores") and _has_key(self.path / PLAN, "command")

    @property
    def _certified(self) -> tuple[str, ...]:
        """Beside a model, files with the names of those about scores are the user's."""
        return (*_OF_SCORES, *_CERTIFIED) if self.holds_scores else _CERTIFIED

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Hold the folder for one run. The system ends the lock if the process is killed."""
        with self._explained():
            if self.path.exists() and not self.path.is_dir():
                raise StorageError(f"{self.path} is a file. Give {setting('out')} a folder.")
            created = [path for path in (self.path, *self.path.parents) if not path.exists()]
            lock = FileLock(self.path / _LOCK, blocking=False)
            try:
                lock.acquire()
            except Timeout:
                raise StorageError(
                    f"Another run is using {self.path}. Wait for it to end, or choose another "
                    f"{setting('out')}."
                ) from None
            try:
                yield
            finally:
                with suppress(OSError):  # Windows removes the file on release.
                    (self.path / _LOCK).unlink()
                lock.release()
                for path in created:
                    with suppress(OSError):  # Only if nothing was written.
                        path.rmdir()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Word a full disk, and a lack of permission for the folder, with the way out."""
        try:
            yield
        except OSError as error:
            file = Path(str(error.filename or self.path))
            if error.errno in NO_ROOM:
                cure = "repeat the command"
                if self.is_interrupted:
                    cure += f" with {setting('resume')}"
                raise StorageError(
                    f"Cannot write {file}: {error.strerror}. Make room, and {cure}."
                ) from error
            home = self.path.absolute()
            is_ours = file.absolute().is_relative_to(home) or home.is_relative_to(file.absolute())
            if error.errno in NOT_ALLOWED and is_ours:
                raise StorageError(
                    f"Cannot write {self.path if file.name == _LOCK else file}: {error.strerror}. "
                    f"Change its permissions, or choose another {setting('out')}."
                ) from error
            raise

    def check_writable(self, *, overwrite: bool, resume: bool) -> None:
        """Refuse, before any work is done, to write over something without being told to."""
        if self.is_damaged:
            if not overwrite:
                raise StorageError(self._why_no_result())
        elif not self.is_interrupted and not self.has_result:
            if any(p.is_file() and not p.name.startswith(".") for p in self.path.rglob("*")):
                raise StorageError(
                    f"{self.path} holds other files and is no run folder. Choose another "
                    f"{setting('out')}."
                )
        elif self.is_interrupted and not (overwrite or resume):
            raise StorageError(
                f"{self.path} holds an unfinished run. Add {setting('resume')} to continue it or "
                f"{setting('overwrite')} to start again, or choose another {setting('out')}."
            )
        elif not (overwrite or resume):
            raise StorageError(
                f"{self.path} already holds a run. Add {setting('overwrite')}, or choose another "
                f"{setting('out')}."
            )

    def stored_plan(self) -> dict[str, Any]:
        """That of the run that would be resumed."""
        return self.read(f"{CHECKPOINTS}/{PLAN}" if self.is_interrupted else PLAN)

    def check_same_plan(self, plan: dict[str, Any]) -> None:
        """Refuse to resume with other data or settings. The data's location may change."""
        stored = self.stored_plan()
        stored["settings"] = Settings().to_dict() | stored.get("settings", {})
        stored, plan = json.loads(json.dumps([stored, plan]))
        # The encoder's hash covers its notes, which another release may word otherwise.
        parts = ["recipe", "settings", "code", "fingerprint"]
        if stored.get("version") == plan["version"] and stored.get("format") == FORMAT:
            parts.append("encoding")
        for part in parts:
            for name, before, now in _differences(part, stored.get(part), plan[part]):
                detail = f"{name} was {before} and is now {now}"
                if part not in ("recipe", "settings"):
                    detail = "your code differs" if part == "code" else "the data differs"
                raise StorageError(
                    f"Cannot resume {self.path}: {detail}. Repeat the original command with "
                    f"{setting('resume')}, or start again with {setting('overwrite')}."
                )

    def begin(self, plan: dict[str, Any]) -> None:
        self.remove_temporaries()
        self.remove_checkpoints()
        write_json(self.checkpoints / PLAN, plan)

    def remove_checkpoints(self) -> None:
        (self.checkpoints / PLAN).unlink(missing_ok=True)
        if self.checkpoints.exists():
            shutil.rmtree(self.checkpoints)

    def remove_temporaries(self) -> None:
        """Remove the half-written files of a run that was killed. Call it under `in_use`."""
        own = (MANIFEST, *REPORTS, *_CERTIFIED, *_OF_SCORES, f"{CHECKPOINTS}/{PLAN}")
        for name in (*own, f"{MODEL}/{models.TENSORS}", f"{MODEL}/{models.DESCRIPTION}"):
            remove_temporaries(self.path / name)

    def abandon_if_untrained(self) -> None:
        """A run that failed before its first checkpoint should not block the corrected one."""
        if [path.name for path in self.checkpoints.glob("*")] == [PLAN]:
            self.remove_checkpoints()

    def clear_result(self) -> None:
        """Remove what an earlier run wrote, and nothing that the user put beside it."""
        for name in (MANIFEST, EXPORT, EXPORT_DESCRIPTION, *REPORTS, *self._certified):
            if name != MODEL:  # `save` replaces it.
                (self.path / name).unlink(missing_ok=True)

    def seal(self) -> None:
        """Record the checksum of each file written so far."""
        sections = {"certified": self._certified, "reports": REPORTS}
        checksums = {
            section: {name: _checksum(self.path / name) for name in self._present(names)}
            for section, names in sections.items()
        }
        write_json(self.path / MANIFEST, {"format": FORMAT, **checksums})

    def check(self, *, reports: bool = False) -> int:
        """Compare the files with their checksums, and count them. Reports may be missing."""
        if not (self.path / MANIFEST).is_file():
            raise StorageError(self._why_no_result())
        manifest = self.read(MANIFEST)
        if isinstance(found := manifest.get("format"), int) and found > FORMAT:
            raise StorageError(
                f"{self.path / MANIFEST} has format {found}, and this release reads up to "
                f"{FORMAT}. Upgrade pyro-pacbnn."
            )
        sections = manifest.get("certified"), manifest.get("reports")
        if found not in (1, *range(3, FORMAT + 1)) or not (
            isinstance(sections[0], dict) and isinstance(sections[1], dict)
        ):
            raise StorageError(f"{self.path / MANIFEST} is damaged. {_restore()}")
        present = self._present(self._certified)
        for name in (*sections[0], PLAN, FUNCTION if self.holds_scores else ENCODER, CERTIFICATE):
            if name not in present:
                raise StorageError(f"{self.path / name} is missing. {_restore()}")
        present += self._present(REPORTS) if reports else []
        for name in present:
            if _checksum(self.path / name) != (sections[0] | sections[1]).get(name):
                raise StorageError(
                    f"{self.path / name} was altered or cut: it does not match its checksum in "
                    f"{MANIFEST}. {_restore()}"
                )
        return len(present)

    def read(self, name: str) -> dict[str, Any]:
        try:
            content = json.loads((self.path / name).read_text(encoding="utf-8"))
        except FileNotFoundError:
            raise StorageError(f"{self.path / name} is missing. {_restore()}") from None
        except ValueError:
            content = None
        if not isinstance(content, dict):
            raise StorageError(f"{self.path / name} is cut or damaged. {_restore()}")
        return content

    def _present(self, names: tuple[str, ...]) -> list[str]:
        paths = [self.path / name for name in names]
        paths += sorted((self.path / MODEL).glob("[!.]*")) if MODEL in names else []
        return [path.relative_to(self.path).as_posix() for path in paths if path.is_file()]

    def _why_no_result(self) -> str:
        if self.is_interrupted:
            return (
                f"The run in {self.path} is unfinished. Repeat its command with "
                f"{setting('resume')}."
            )
        if self.is_damaged:
            lost = self.path / (PLAN if (self.path / MANIFEST).is_file() else MANIFEST)
            return f"{lost} is {'cut or damaged' if lost.exists() else 'missing'}. {_restore()}"
        return f"{self.path} is not a run folder. Give the folder that `pacbnn run` wrote."


def _restore() -> str:
    return f"Restore it from a copy, or run again with {setting('overwrite')}."


def _has_key(path: Path, key: str) -> bool:
    """Other tools write files of these names too, and theirs must not be overwritten."""
    return path.is_file() and f'"{key}":'.encode() in path.read_bytes()


def _checksum(path: Path) -> str:
    if path.suffix in (".json", ".csv", ".html"):
        # Git may convert the line ends of text files, which changes nothing in them.
        return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _differences(name: str, before: Any, now: Any) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(before, dict) and isinstance(now, dict):
        for key in before | now:
            yield from _differences(f"{name}.{key}", before.get(key), now.get(key))
    elif before != now:
        yield name.removeprefix("settings."), before, now
