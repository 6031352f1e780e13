"""From a backbone's name to its files, in a folder or at one commit on the Hugging Face Hub."""

import json
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pyro_pacbnn.nets.backbones.base import BackboneError, library

_CONFIG = "config.json"
_TIMM_HUB_PREFIXES = ("hf-hub:", "hf_hub:")
_TIMM_FOLDER_PREFIX = "local-dir:"


@dataclass(frozen=True)
class Location:
    """Where a model is.

    Attributes:
        name: As the user gave it.
        source: A folder, or a repository of the Hub.
        commit: That of the repository, from which every file then comes.
        for_timm: If it is a model of timm, the arguments of `create_model` that find it.
    """

    name: str
    source: str
    commit: str | None = None
    for_timm: dict[str, Any] | None = None

    @property
    def options(self) -> dict[str, Any]:
        """Those of every call that loads one of its files."""
        return {
            "revision": self.commit,
            "trust_remote_code": False,
            "local_files_only": self.commit is None,
        }


def locate(name: str, revision: str | None) -> Location:
    """A folder wins over a model of the Hub with the same name."""
    path = name.removeprefix(_TIMM_FOLDER_PREFIX)
    if path != name or Path(path).expanduser().exists() or path.startswith(("/", ".", "~")):
        if revision is not None:
            raise BackboneError(f"A revision is for a model on the Hub, and {path} is a path.")
        return _in_a_folder(path)
    repository, _, in_the_name = name.partition("@")
    if in_the_name and revision not in (None, in_the_name):
        raise BackboneError(f"{name} names its revision already. Leave revision out.")
    revision = in_the_name or revision
    is_of_timm = repository.startswith((*_TIMM_HUB_PREFIXES, "timm/"))
    library("timm" if is_of_timm or _is_registered(repository) else "transformers")
    if repository.startswith(_TIMM_HUB_PREFIXES):
        repository = repository.partition(":")[2]
    # The repositories of timm have a tag after a full stop. Without one, its default is meant.
    short = repository if "." in repository else repository.removeprefix("timm/")
    if _is_registered(short):
        return _in_the_registry(name, short, revision)
    config = _downloaded(repository, _CONFIG, revision)
    commit = config.parent.name
    for_timm = {"model_name": f"hf-hub:{repository}@{commit}"}
    return Location(name, repository, commit, for_timm if is_of_timm or _is_timms(config) else None)


def _in_a_folder(name: str) -> Location:
    folder = Path(name).expanduser()
    if not folder.is_dir():
        raise BackboneError(f"There is no folder {name}. Name a model's folder, and not a file.")
    if not (folder / _CONFIG).is_file():
        raise BackboneError(f"The folder {name} holds no model: it lacks {_CONFIG}.")
    for_timm = {"model_name": f"{_TIMM_FOLDER_PREFIX}{folder}"}
    return Location(name, str(folder), None, for_timm if _is_timms(folder / _CONFIG) else None)


def _is_registered(name: str) -> bool:
    return "/" not in name and bool(find_spec("timm")) and library("timm").is_model(name)


def _in_the_registry(name: str, short: str, revision: str | None) -> Location:
    config = library("timm").get_pretrained_cfg(short)
    if config is None or not config.has_weights:
        raise BackboneError(f"timm has no trained weights for {short}. Choose another model.")
    repository = config.hf_hub_id
    commit = revision
    if not repository:
        if revision is not None:
            raise BackboneError(f"The weights of {short} are not on the Hub, and have no revision.")
        return Location(name, short, None, {"model_name": short})
    # A few repositories have their weights under another name, which timm knows.
    with suppress(library("huggingface_hub.errors", "timm").EntryNotFoundError):
        commit = _downloaded(repository, "model.safetensors", revision).parent.name
    pinned = {"hf_hub_id": f"{repository}@{commit}"} if commit else {}
    for_timm = {"model_name": short, "pretrained_cfg_overlay": pinned}
    return Location(name, repository, commit, for_timm)


def _downloaded(repository: str, file: str, revision: str | None) -> Path:
    """The Hub's cache keeps a file in a folder that is named after its commit."""
    hub = library("huggingface_hub", "transformers")
    return Path(hub.hf_hub_download(repository, file, revision=revision))


def _is_timms(config: Path) -> bool:
    return not {"pretrained_cfg", "architecture"}.isdisjoint(json.loads(config.read_bytes()))
