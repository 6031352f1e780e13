"""The user's priors, data, network and guide, written as the `pacbnn` command writes them."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

from pyro_pacbnn.errors import UsageError
from pyro_pacbnn.model.arguments import GUIDES
from pyro_pacbnn.model.guides.mixture import mixture_size
from pyro_pacbnn.tables.read.options import ReadOptions
from pyro_pacbnn.workflow.named_sets import Opened, open_data
from pyro_pacbnn.workflow.priors import build_prior, parse_prior
from pyro_pacbnn.workflow.settings import Settings
from pyro_pacbnn.workflow.user_code import (
    code_checksum,
    import_object,
    is_user_code,
    without_folder,
)


@dataclass(frozen=True)
class Own:
    """A name or a `file.py:function`. The checksum makes an edited file another setting."""

    option: ClassVar[str]
    spec: str
    checksum: str = ""

    @classmethod
    def read(cls, spec: str) -> Self:
        own = cls(spec)
        if is_user_code(spec):
            import_object(spec, cls.option)
            file, _, name = spec.rpartition(":")
            own = cls(f"{Path(file).expanduser().resolve()}:{name}", code_checksum(spec))
        own.load()
        return own

    @property
    def name(self) -> str:
        return without_folder(self.spec)

    @property
    def label(self) -> str:
        return self.name

    @property
    def arguments(self) -> list[str]:
        return [self.option, self.name]

    def load(self) -> Any:
        if not self.checksum:
            return self._by_name()
        self._require_unchanged(code_checksum(self.spec))
        return import_object(self.spec, self.option)

    def _by_name(self) -> Any:
        return self.spec

    def _require_unchanged(self, checksum: str) -> None:
        if checksum != self.checksum:
            raise RuntimeError(f"{self.name} was edited during the run: start the study again")


class OwnPrior(Own):
    option = "--prior"

    def _by_name(self) -> Any:
        name, scale = parse_prior(self.spec)
        if name == "split":
            raise UsageError("--prior split is trained on the data, and a study's priors are not.")
        return build_prior(Settings(prior=name, prior_scale=scale))


class OwnNet(Own):
    """The command's workflow builds it from `spec`, once the shape of the data is known."""

    option = "--net"


class OwnGuide(Own):
    option = "--guide"

    def _by_name(self) -> str:
        if self.spec not in GUIDES and not mixture_size(self.spec):
            raise UsageError(
                f"Unknown --guide {self.spec!r}. Use {', '.join(GUIDES)}, or file.py:function."
            )
        return self.spec


@dataclass(frozen=True)
class OwnData(Own):
    """A named set, a file or a folder of images, and a file's column to predict."""

    option = "--data"
    target: str | None = None

    @classmethod
    def read(cls, spec: str, target: str | None = None) -> Self:
        own = cls(spec, target=target)
        if own._open().name:
            return own
        path = Path(spec).resolve()
        return replace(own, spec=str(path), checksum=_checksum(path))

    @property
    def name(self) -> str:
        return Path(self.spec).name

    @property
    def label(self) -> str:
        return f"{self.name}-{self.target}" if self.target else self.name

    @property
    def arguments(self) -> list[str]:
        return [*super().arguments, *(["--target", self.target] if self.target else [])]

    def load(self) -> Opened:
        if self.checksum:
            self._require_unchanged(_checksum(Path(self.spec)))
        return self._open()

    def _open(self) -> Opened:
        return open_data(self.spec, ReadOptions(target=self.target))


def _checksum(path: Path) -> str:
    """Of a file, or of the names and contents of all those in a folder."""
    digest = hashlib.sha256()
    for file in filter(Path.is_file, [path, *sorted(path.rglob("*"))]):
        with file.open("rb") as content:
            digest.update(file.relative_to(path).as_posix().encode())
            digest.update(hashlib.file_digest(content, "sha256").digest())
    return digest.hexdigest()
