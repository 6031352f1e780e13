"""Check a run folder: its files, each certificate against the model, and against the data."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyro_pacbnn as pb
from pyro_pacbnn.data.files import ReadOptions
from pyro_pacbnn.runs import folder
from pyro_pacbnn.runs.folder import RunFolder
from pyro_pacbnn.runs.stored import StoredRun, open_run
from pyro_pacbnn.workflow.certifying import make_claims
from pyro_pacbnn.workflow.inputs import Inputs, open_data, prepare


@dataclass(frozen=True)
class Verified:
    """The checks that passed, what could not be checked, and what the certificates promise."""

    checks: tuple[str, ...]
    notes: tuple[str, ...]
    statements: tuple[str, ...]


def verify_run(
    path: str | Path,
    *,
    data: str | None = None,
    use_data: bool = True,
    net: str | None = None,
    prior: str | None = None,
    backbone: str | None = None,
) -> Verified:
    """Raise `StorageError` or `CertificateError`, naming the file, unless everything holds.

    The checksums only catch accidents, as whoever edits a file can edit them too. What follows
    them recomputes the numbers.
    """
    source = RunFolder(path)
    checks = [f"{source.check(reports=True)} files match their checksums"]
    run = open_run(path, net=net, prior=prior, backbone=backbone)
    inputs, why_not = _inputs(run, source.path, data) if use_data else (None, "--no-data")
    given: dict[str, Any] = {}
    if inputs is not None:
        claims = make_claims(run.settings, inputs)
        given = {"data": inputs.examples, "claims": claims, "groups": inputs.subjects}
        checks.append("the data is that of the run")
    for name, certificate in run.certificates.items():
        file = folder.certificate_file(name)
        try:
            _check_settings(certificate, run)
            checks += [f"{file}: {check}" for check in pb.verify(certificate, run.bnn, **given)]
        except pb.CertificateError as error:
            raise pb.CertificateError(f"{source.path / file} fails: {error}") from error
    unchecked = [f"The empirical risk was not recomputed ({why_not})."] if inputs is None else []
    main, *further = run.certificates.values()
    statements = (main.statement, *map(str, main.claims), *(c.statement for c in further))
    return Verified(tuple(checks), (*run.notes, *unchecked), statements)


def _check_settings(certificate: pb.Certificate, run: StoredRun) -> None:
    for name in ("inequality", "delta", "choices", "seed"):
        claimed, planned = getattr(certificate, name), getattr(run.settings, name)
        if claimed != planned and (claimed, planned) != ("binomial", "kl"):
            raise pb.CertificateError(f"its {name} is {claimed}, and {folder.PLAN} has {planned}.")
    if certificate.members and (*certificate.classes,) != (*run.encoder.classes,):
        raise pb.CertificateError(f"its classes are not those of {folder.ENCODER}.")


def _inputs(run: StoredRun, home: Path, given: str | None) -> tuple[Inputs | None, str]:
    recorded = run.plan["data"]
    is_named = recorded["path"] is None
    data = given or (recorded["name"] if is_named else str((home / recorded["path"]).resolve()))
    if not (given or is_named or Path(data).exists()):
        return None, f"{recorded['name']} is no longer where it was; pass --data FILE"
    try:
        opened = open_data(data, ReadOptions.from_dict(recorded["options"]))
    except pb.DataError as error:
        if given or not is_named:
            raise
        return None, str(error)
    inputs = prepare(opened, run.settings, run.encoder)
    if inputs.fingerprint != run.plan["fingerprint"]:
        raise pb.CertificateError(
            f"{data} is not the data that this run was certified on. Pass the original with "
            "--data, or check the rest with --no-data."
        )
    return inputs, ""
