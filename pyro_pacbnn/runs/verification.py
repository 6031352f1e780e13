"""Check a run folder: its files, each certificate against the model, and against the data."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyro_pacbnn.certificates.certificate import Certificate
from pyro_pacbnn.certificates.verify import CAUTION, verify
from pyro_pacbnn.errors import CertificateError, DataError
from pyro_pacbnn.runs import folder
from pyro_pacbnn.runs.folder import RunFolder
from pyro_pacbnn.runs.stored import StoredRun, open_run
from pyro_pacbnn.storage import migrations
from pyro_pacbnn.vocabulary import setting
from pyro_pacbnn.workflow.inputs import Inputs, prepare
from pyro_pacbnn.workflow.named_sets import open_data, size_of


@dataclass(frozen=True)
class Verified:
    """The checks that passed, what could not be checked, the promises, and their cautions."""

    checks: tuple[str, ...]
    notes: tuple[str, ...]
    statements: tuple[str, ...]
    cautions: tuple[str, ...]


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
    notes = list(run.notes)
    inputs = inputs_again(run, source.path, data) if use_data else setting("data", False)
    given: dict[str, Any] = {}
    if isinstance(inputs, str):
        notes.append(f"The empirical risk was not recomputed ({inputs}).")
    else:
        split = migrations.split_as_certified(inputs.split, run.proven[None].format)
        given = {"data": split, "claims": inputs.claims(run.settings.claims)}
        checks.append("the data is that of the run")
    for name, certificate in run.proven.items():
        file = folder.certificate_file(name)
        try:
            _check_settings(certificate, run)
            passed = verify(certificate, run.bnn, **given)
        except CertificateError as error:
            raise CertificateError(f"{source.path / file} fails: {error}") from error
        checks += [f"{file}: {check}" for check in passed if not check.startswith(CAUTION)]
    main, *further = run.proven.values()
    statements = (*main.sentences, *(f"Verified. {c.statement}" for c in further))
    return Verified(tuple(checks), tuple(notes), statements, main.cautions)


def _check_settings(certificate: Certificate, run: StoredRun) -> None:
    for name in ("inequality", "delta", "choices", "seed"):
        claimed = getattr(certificate, name)
        planned = getattr(run.settings, name)
        if claimed != planned and (claimed, planned) != ("binomial", "kl"):
            raise CertificateError(f"its {name} is {claimed}, and {folder.PLAN} has {planned}.")
    if certificate.by_subject != (run.settings.group is not None):
        raise CertificateError(f"it does not count the subjects that {folder.PLAN} has.")
    settings = run.settings
    declared = (settings.distinct, settings.independent, settings.time is None)
    if (certificate.distinct, certificate.independent, certificate.time is None) != declared:
        raise CertificateError(f"it does not say of its rows what {folder.PLAN} says.")
    if certificate.members and certificate.classes != run.encoder.classes:
        raise CertificateError(f"its classes are not those of {folder.ENCODER}.")


def inputs_again(run: StoredRun, home: Path, given: str | None) -> Inputs | str:
    """What the run saw, or why that cannot be rebuilt."""
    recorded = run.plan["data"]
    is_named = recorded["path"] is None
    data = given or (recorded["name"] if is_named else str((home / recorded["path"]).resolve()))
    if not (given or is_named or Path(data).exists()):
        return f"{recorded['name']} is no longer where it was; pass {setting('data', 'FILE')}"
    try:
        opened = open_data(data, run.read_options)
    except DataError as error:
        if given or not is_named:
            raise
        return str(error)
    order = migrations.fingerprint_order(
        run.plan["format"], run.settings.to_dict(), size_of(opened)
    )
    inputs = prepare(opened, run.settings, run.encoder, fingerprint_order=order)
    if inputs.fingerprint != run.plan["fingerprint"]:
        raise CertificateError(
            f"{data} is not the data that this run was certified on. Pass the original with "
            f"{setting('data')}, or check the rest with {setting('data', False)}."
        )
    return inputs
