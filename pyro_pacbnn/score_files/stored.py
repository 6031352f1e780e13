"""Check a folder of `certify_file`, and apply its thresholds to a file of new scores."""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from pyro_pacbnn._records import from_stored
from pyro_pacbnn.certificates.certificate import Certificate
from pyro_pacbnn.certificates.losses.choosing import named
from pyro_pacbnn.certificates.proof import Remeasuring
from pyro_pacbnn.certificates.rechecking import require_close
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.predictors.deployed import DeployedFunction
from pyro_pacbnn.runs import folder
from pyro_pacbnn.runs.folder import RunFolder
from pyro_pacbnn.runs.verification import Verified
from pyro_pacbnn.saving.files import naming_the_file
from pyro_pacbnn.saving.loading import load_certificate
from pyro_pacbnn.score_files.scored_file import ScoredFile
from pyro_pacbnn.score_files.settings import ScoreSettings
from pyro_pacbnn.score_files.thresholds import Thresholds
from pyro_pacbnn.tables.encode.column_types import IDENTIFIER_NAME
from pyro_pacbnn.tables.read.options import ReadOptions
from pyro_pacbnn.tables.read.writing import notes_on_escapes
from pyro_pacbnn.tables.sources import read_table
from pyro_pacbnn.vocabulary import setting
from pyro_pacbnn.wording import counted
from pyro_pacbnn.workflow.scoring_system import ScoresInATable

_DECISIONS = ("prediction", "answered", "set", "low", "high")


def verify_folder(path: str | Path, *, data: str | None = None, use_data: bool = True) -> Verified:
    """Raise `StorageError` or `CertificateError`, naming the file, unless everything holds."""
    source = RunFolder(path)
    checks = [f"{source.check(reports=True)} files match their checksums"]
    certificate: Certificate = load_certificate(source.path)
    plan = source.read(folder.PLAN)
    with naming_the_file(source.path / folder.PLAN):
        settings = from_stored(ScoreSettings, plan["settings"], str(source.path / folder.PLAN))
        scored = scored_again(plan, settings, source.path, data) if use_data else None
    try:
        passed = _recheck(certificate, settings, scored)
    except CertificateError as error:
        raise CertificateError(f"{source.path / folder.CERTIFICATE} fails: {error}") from error
    checks += [f"{folder.CERTIFICATE}: {check}" for check in passed]

    stated = source.read(folder.THRESHOLDS)
    if not all(_agree(stated.get(n), v) for n, v in Thresholds.of(certificate).values.items()):
        raise CertificateError(f"{source.path / folder.THRESHOLDS} is not the certified rule.")
    checks.append(f"{folder.THRESHOLDS} is the certified rule")
    notes = ["Nothing here can check that the system gave these scores, or had not seen the rows."]
    if scored is None:
        moved = f"{plan['data']['name']} is no longer where it was; pass {setting('data', 'FILE')}"
        reason = moved if use_data else setting("data", False)
        notes.append(f"The empirical risk was not recomputed ({reason}).")
    return Verified(tuple(checks), tuple(notes), certificate.sentences, certificate.cautions)


def scored_again(
    plan: dict[str, Any], settings: ScoreSettings, home: Path, given: str | None
) -> ScoredFile | None:
    path = given or (home / plan["data"]["path"]).resolve()
    if given is None and not Path(path).exists():
        return None
    scored = ScoredFile.read(path, ReadOptions.from_dict(plan["data"]["options"]), settings)
    if scored.fingerprint != plan["fingerprint"]:
        raise CertificateError(
            f"{path} is not the data that this certificate was made from. Pass the original with "
            f"{setting('data')}, or check the rest with {setting('data', False)}."
        )
    return scored


def _recheck(
    certificate: Certificate, settings: ScoreSettings, scored: ScoredFile | None
) -> list[str]:
    function, predictor = _function_of(certificate)
    for name in ("delta", "choices", "seed", "distinct", "independent"):
        require_close(name, getattr(certificate, name), getattr(settings, name))
    require_close("interval's unit", predictor.inner.unit, function.rule.tolerance or 1.0)
    if predictor.digest != certificate.model_digest or function.rule != certificate.rule:
        raise CertificateError(f"it is about another function than that in {folder.FUNCTION}")
    require_close("bound", certificate.bound, certificate.proof.bound(certificate), 1e-9)
    again = None
    if scored is not None:
        split = certificate.proof.counted(scored.split)
        require_close("n", certificate.n, len(split.counted_rows))
        require_close("flag for subjects", certificate.by_subject, settings.group is not None)
        if scored.predictor.digest != predictor.digest:
            raise CertificateError(f"it reads the scores otherwise than {folder.PLAN} says")
        loss = named(certificate.loss, certificate.loss_settings)
        again = Remeasuring(split, loss, scored.request.claims)
    passed = certificate.proof.recheck(certificate, [predictor.inner], None, again)
    return ["the bound follows from its parts", *passed]


def _agree(stated: object, found: object) -> bool:
    """Another platform's logarithm may move a threshold in its last digits."""
    if isinstance(stated, float) and isinstance(found, float):
        return math.isclose(stated, found, rel_tol=1e-9, abs_tol=1e-12)
    return stated == found


def _function_of(certificate: Certificate) -> tuple[DeployedFunction, ScoresInATable]:
    function = certificate.function
    assert function is not None and isinstance(function.predictor, ScoresInATable)
    return function, function.predictor


class ScoreDecisions:
    """The certified decisions for a file of new scores. It is used as `FilePredictions` is."""

    def __init__(self, home: str | Path, path: str | Path, options: ReadOptions) -> None:
        certificate = load_certificate(home)
        function, predictor = _function_of(certificate)
        plan = RunFolder(home).read(folder.PLAN)
        system = predictor.system
        options = replace(
            options,
            missing=(*system.missing, *options.missing),
            not_missing=(*system.not_missing, *options.not_missing),
            edition=ReadOptions.from_dict(plan["data"]["options"]).edition,
        )
        table = read_table(path, system.columns, options)
        # A file gets the labels as the targets spelled them.
        decided = replace(function, classes=system.classes)(table)
        frame = decided[[name for name in _DECISIONS if name in decided]].copy()
        if "set" in frame:
            frame["set"] = [json.dumps(held, ensure_ascii=False) for held in frame["set"]]
        identifiers = [cells for cells in table.columns if IDENTIFIER_NAME.fullmatch(cells.name)]
        origin = [("row", table.lines.tolist()), *((c.name, c.strings()) for c in identifiers)]
        for position, (name, values) in enumerate(origin):
            frame.insert(position, f"input_{name}" if name in frame else name, values)
        self.frame = frame
        self.classes = system.classes
        self.notes = [*table.notes, *filter(None, [certificate.note])]
        absent = int(system.absent(table.find(system.columns[0])).sum())
        if absent:
            self.notes.append(f"The fallback stands for the score in {counted(absent, 'row')}.")

    def __iter__(self) -> Iterator[pd.DataFrame]:
        yield self.frame

    def remarks(self, out: str | None) -> Iterator[str]:
        yield from self.notes
        yield from notes_on_escapes(self.classes, out)
        examples = counted(len(self.frame), "example")
        unsure = f'{int((~self.frame["answered"]).sum()):,} flagged "I don\'t know"'
        yield f"Predicted {examples}{f' into {out}' if out else ''}; {unsure}."
        yield "The certificate is about the column prediction, declined examples included."
