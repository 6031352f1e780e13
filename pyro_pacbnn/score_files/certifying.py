"""From a file of scores to a folder with the certificate, its thresholds and the report."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pyro_pacbnn import __version__
from pyro_pacbnn._files import write_json
from pyro_pacbnn.certificates import on_test_data
from pyro_pacbnn.certificates.certificate import Certificate
from pyro_pacbnn.runs import folder
from pyro_pacbnn.runs.description import relative_path
from pyro_pacbnn.runs.folder import RunFolder
from pyro_pacbnn.saving.writing import FunctionParts
from pyro_pacbnn.score_files.scored_file import ScoredFile
from pyro_pacbnn.score_files.settings import ScoreSettings
from pyro_pacbnn.score_files.thresholds import Thresholds
from pyro_pacbnn.storage import models
from pyro_pacbnn.tables.read.options import ReadOptions
from pyro_pacbnn.wording import Caution, listed, shown
from pyro_pacbnn.workflow.scoring_system import ScoringSystem


def certify_file(
    data: str | Path,
    out: str | Path,
    settings: ScoreSettings,
    read_options: ReadOptions,
    *,
    overwrite: bool = False,
    tell: Callable[[str], None] = lambda sentence: None,
) -> tuple[Certificate, Thresholds]:
    """Certify the system that gave the scores in the table `data`, and write the folder `out`.

    What `out` held is replaced only once there is a certificate. `tell` receives each sentence on
    how the file was read.
    """
    target = RunFolder(out)
    path = Path(data).expanduser().resolve()
    with target.in_use():
        target.check_writable(overwrite=overwrite, resume=False)
        scored = ScoredFile.read(data, read_options, settings)
        notes = [note for note in scored.notes if not isinstance(note, Caution)]
        notes.append(_in_words(scored.predictor.model, scored.target.name))
        for sentence in notes:
            tell(sentence)
        certificate = scored.certified()
        thresholds = Thresholds.of(certificate)
        plan = {
            "format": folder.FORMAT,
            "version": __version__,
            "command": "certify",
            "data": {
                "name": path.name,
                "path": relative_path(path, target.path.resolve()),
                "options": read_options.to_dict(),
            },
            "fingerprint": scored.fingerprint,
            "settings": asdict(settings),
        }
        _store(target, plan, certificate, thresholds)
        _report(target.path / folder.REPORT, path.name, scored, certificate, thresholds, notes)
        target.seal()
    return certificate, thresholds


def _in_words(system: ScoringSystem, target: str) -> str:
    columns = listed(system.columns, 20)
    score = "raw score" if system.is_raw else "probability"
    if system.kind == "one score":
        return (
            f"Read {columns} as the {score} of {shown(system.classes[system.positive])}, which the "
            f"system itself predicts from {system.threshold!r} up."
        )
    if system.kind == "score per class":
        return f"Read {columns} as the {score} of {listed(system.classes, 20)}, in that order."
    return f"Read {columns} as predicted {system.kind} for {shown(target)}."


def _store(
    target: RunFolder, plan: dict[str, Any], certificate: Certificate, thresholds: Thresholds
) -> None:
    target.begin(plan)  # It marks the folder as ours while it has no manifest.
    target.clear_result()
    for name in (models.TENSORS, models.DESCRIPTION):
        (target.path / folder.MODEL / name).unlink(missing_ok=True)
    FunctionParts(target.path).files_of(certificate).write(target.path)
    write_json(target.path / folder.THRESHOLDS, thresholds.to_dict())
    write_json(target.path / folder.PLAN, plan)
    target.seal()
    target.remove_checkpoints()


def _report(
    path: Path,
    title: str,
    scored: ScoredFile,
    certificate: Certificate,
    thresholds: Thresholds,
    notes: list[str],
) -> None:
    from pyro_pacbnn.report.page_of_scores import ScoresShown, write_report_of_scores

    system = scored.predictor.model
    split = certificate.proof.counted(scored.split)
    rows = split.counted_rows.numpy()
    scores = None
    if system.kind in ("one score", "numbers"):
        threshold = thresholds.values.get("predict_positive_from")
        values = scored.values[rows, 0]
        scores = ScoresShown(system.columns[0], values, scored.targets[rows], threshold)
    write_report_of_scores(
        path,
        title=title,
        certificate=certificate,
        target_name=scored.target.name,
        thresholds=thresholds.sentences,
        scores=scores,
        counted=on_test_data.scored(scored.predictor, split.counted),
        notes=notes,
    )
