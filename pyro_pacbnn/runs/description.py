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
from pyro_pacbnn.workflow.job import Job
from pyro_pacbnn.workflow.settings import Settings
from pyro_pacbnn.workflow.user_code import code_checksum, is_user_code, without_folder


def before_training(inputs: Inputs, settings: Settings) -> list[str]:
    encoder = inputs.encoder
    task = "regression"
    if encoder.classes:
        task = f"classification into {len(encoder.classes)} classes"
    sentences = [
        f"Task: {task}, target {encoder.target!r} ({encoder.task_reason}).",
        f"Examples: {', '.join(_uses_of_the_rows(inputs, settings))}.",
    ]
    if settings.backbone:
        sentences.append(f"Backbone {settings.backbone}, frozen.")
    sentences.append(
        f"Method {settings.method}, network {settings.net}, prior {settings.prior}, "
        f"seed {settings.seed}."
    )
    if settings.claims:
        sentences.append(f"Claims: {', '.join(settings.claims)}.")
    return sentences


def _uses_of_the_rows(inputs: Inputs, settings: Settings) -> list[str]:
    uses = []
    if inputs.first_part:
        purpose = "the prior" if settings.prior == "split" else "preprocessing"
        uses.append(f"{inputs.first_part:,} for {purpose if settings.updates else 'training'}")
    each = "" if settings.group is None else f" (one row of each {settings.group!r})"
    counted = len(inputs.split.counted_rows)
    if (timeline := inputs.split.timeline) is not None:
        uses.append(f"the next {len(timeline.trial_rows):,} to choose a spacing")
        uses.append(f"the latest {counted:,} for the certificate{each}")
    else:
        uses.append(f"{counted:,} for the certificate{each}")
    if inputs.test is not None:
        uses.append(f"{len(inputs.test[1]):,} for testing")
    return uses


def plan(
    data: str,
    is_named: bool,
    recipe: str | None,
    read_options: ReadOptions,
    job: Job,
    out: Path,
) -> dict[str, Any]:
    """The content of run.json."""
    settings = job.settings
    inputs = job.inputs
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
            "path": None if is_named else relative_path(path, out.resolve()),
            "options": read_options.to_dict(),
        },
        "fingerprint": inputs.fingerprint,
        "encoding": hashlib.sha256(json.dumps(encoding).encode()).hexdigest(),
        "recipe": recipe,
        "method": settings.method,
        "settings": recorded.to_dict(),
        "code": {part: code_checksum(spec) for part, spec in specs.items() if is_user_code(spec)},
    }


def stored_encoder(encoder: Encoder, out: Path) -> dict[str, Any]:
    """The content of encoder.json."""
    if (backbone := encoder.backbone) is not None and backbone.is_folder:
        moved = replace(backbone, name=relative_path(Path(backbone.name), out.resolve()))
        encoder = replace(encoder, backbone=moved)
    return encoder.to_dict()


def relative_path(path: Path, start: Path) -> str:
    """Relative, so that data and run folder can move together."""
    try:
        return Path(os.path.relpath(path, start)).as_posix()
    except ValueError:  # On another Windows drive.
        return path.as_posix()
