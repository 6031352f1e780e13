"""What a run is about to do: for the user in sentences, and for run.json."""

import hashlib
import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from pyro_pacbnn import __version__
from pyro_pacbnn.data.files import Encoder, ReadOptions
from pyro_pacbnn.runs.folder import FORMAT
from pyro_pacbnn.workflow.inputs import Inputs
from pyro_pacbnn.workflow.settings import Settings
from pyro_pacbnn.workflow.user_code import code_checksum, is_user_code, without_folder


def before_training(inputs: Inputs, settings: Settings) -> list[str]:
    encoder = inputs.encoder
    task = (
        f"classification into {len(encoder.classes)} classes" if encoder.classes else "regression"
    )
    uses = [f"{len(inputs.bound_rows):,} for the certificate"]
    if inputs.subjects is not None:
        subjects = len({*inputs.subjects[inputs.bound_rows.numpy()]})
        uses = [f"{subjects:,} for the certificate (one row of each {settings.group!r})"]
    if inputs.prior_size:
        purpose = "the prior" if settings.prior == "split" else "preprocessing"
        purpose = purpose if settings.updates else "training"
        uses.insert(0, f"{inputs.prior_size:,} for {purpose}")
    if inputs.test is not None:
        uses.append(f"{len(inputs.test[1]):,} for testing")
    return [
        f"Task: {task}, target {encoder.target!r} ({encoder.task_reason}).",
        f"Examples: {', '.join(uses)}.",
        *[f"Backbone {settings.backbone}, frozen."] * bool(settings.backbone),
        f"Network {settings.net}, prior {settings.prior}, seed {settings.seed}.",
        *[f"Claims: {', '.join(settings.claims)}."] * bool(settings.claims),
    ]


def plan(
    data: str,
    is_named: bool,
    recipe: str | None,
    read_options: ReadOptions,
    settings: Settings,
    inputs: Inputs,
    out: Path,
) -> dict[str, Any]:
    """The content of run.json."""
    path = Path(data).expanduser().resolve()
    specs = {"net": settings.net, "prior": settings.prior}
    encoding = inputs.encoder.to_dict()
    for column in encoding["inputs"].get("columns", ()):
        column.pop("percent", None)  # It changes no input of training.
    recorded = replace(
        settings, net=without_folder(settings.net), prior=without_folder(settings.prior)
    )
    if (backbone := inputs.encoder.backbone) is not None:
        encoding = {"weights": backbone.checksum, "side": backbone.image_size}
        name = Path(backbone.name).name if backbone.is_folder else backbone.name
        recorded = replace(recorded, backbone=name)
    return {
        "format": FORMAT,
        "version": __version__,
        "data": {
            "name": data if is_named else path.name,
            "path": None if is_named else _relative(path, out.resolve()),
            "options": read_options.to_dict(),
        },
        "fingerprint": inputs.fingerprint,
        "encoding": hashlib.sha256(json.dumps(encoding).encode()).hexdigest(),
        "recipe": recipe,
        "settings": recorded.to_dict(),
        "code": {part: code_checksum(spec) for part, spec in specs.items() if is_user_code(spec)},
    }


def stored_encoder(encoder: Encoder, out: Path) -> dict[str, Any]:
    """The content of encoder.json."""
    if (backbone := encoder.backbone) is not None and backbone.is_folder:
        moved = replace(backbone, name=_relative(Path(backbone.name), out.resolve()))
        encoder = replace(encoder, backbone=moved)
    return encoder.to_dict()


def _relative(path: Path, start: Path) -> str:
    """Relative, so that data and run folder can move together."""
    try:
        return Path(os.path.relpath(path, start)).as_posix()
    except ValueError:  # On another Windows drive.
        return path.as_posix()
