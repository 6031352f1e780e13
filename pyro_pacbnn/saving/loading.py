"""`load_certificate`: tell what a path holds, and open that."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pyro_pacbnn.certificates.base import CertificateBase
from pyro_pacbnn.certificates.certificate import Certificate
from pyro_pacbnn.certificates.claims.rates import ClaimSpec
from pyro_pacbnn.certificates.losses import Loss
from pyro_pacbnn.errors import StorageError, UsageError
from pyro_pacbnn.predictors.deployed import DeployedFunction
from pyro_pacbnn.predictors.rule import Rule
from pyro_pacbnn.runs.folder import CERTIFICATE, FUNCTION, PLAN, RunFolder
from pyro_pacbnn.runs.stored import load_run
from pyro_pacbnn.saving.files import CertificateFiles, certificate_from, naming_the_file, read_json
from pyro_pacbnn.saving.pickles import load_pickled
from pyro_pacbnn.saving.rebuilding import Passed, Rebuilder, for_reading
from pyro_pacbnn.saving.stand_ins import WithoutCode
from pyro_pacbnn.workflow.user_code import is_user_code

# How a zip archive and a bare pickle begin, which are the two forms of `torch.save`.
_PICKLE_STARTS = (b"PK", b"\x80")


def load_certificate(
    path: str | Path,
    model: Any = None,
    *,
    data: Any = None,
    trusted: bool = False,
    groups: Any = None,
    claims: Sequence[ClaimSpec] | None = None,
    loss: Loss | None = None,
    net: str | None = None,
    prior: str | None = None,
    backbone: str | Path | None = None,
) -> Any:
    """Open a certificate with its function, on the CPU. A folder runs no code, so pass yours again.

    Without the code that its function needs, the certificate opens for reading, and `decide` says
    what to pass.

    Args:
        path: A folder that `save` or the command wrote, a certificate.json, or with `trusted` a
            file of `torch.save`.
        model: For a network, a module of the same architecture or its `BNN`, whose values do not
            matter. It must be the `BNN` where the likelihood or `forward` is Pyro code. For a
            scikit-learn model or a function, that very one, or the `CertifiedClassifier` or
            `CertifiedRegressor` around it. For `BNNClassifier`, `BNNRegressor` and runs, nothing;
            or with `preprocess` the fitted transformer.
        data: The data that a scikit-learn model or a function was certified on. It is then known
            by its outputs, and not by its fitted values and its code.
        trusted: Open a pickle, which can run any code.
        groups: With `data`, as in `verify`.
        claims: With `data`, as in `verify`.
        loss: With `data`, as in `verify`.
        net: As in `load_run`, for a run or an estimator.
        prior: As in `load_run`.
        backbone: As in `load_run`.

    Returns:
        A `Certificate` or a `LogisticCertificate`.

    Raises:
        StorageError: If a file is missing, cut or altered, or `model` is not the certified one.
    """
    of_verify = {"groups": groups, "claims": claims, "loss": loss}
    if data is None and any(value is not None for value in of_verify.values()):
        raise UsageError("groups, claims and loss apply only together with data")
    passed = Passed(
        model=model, data=data, of_verify=of_verify, net=net, prior=prior, backbone=backbone
    )
    certificate = _opened(Path(path).expanduser(), passed, trusted)
    if data is not None and getattr(certificate, "predictor", None) != "fixed":
        raise UsageError(
            "data tells a scikit-learn model or a function by its outputs, and this certificate is "
            "of a network. Leave it out, and pass it to verify"
        )
    return certificate


def _opened(path: Path, passed: Passed, trusted: bool) -> CertificateBase:
    if not path.exists():
        raise StorageError(f"there is no file or folder {path}")
    if path.is_file() and path.name not in (CERTIFICATE, FUNCTION):
        return _of_a_file(path, trusted)
    folder = path if path.is_dir() else path.parent
    run = RunFolder(folder)
    if run.has_result or run.is_interrupted:
        run.check()
        if not run.holds_scores:
            return _of_a_run(run, passed)
    if (folder / FUNCTION).exists():
        return open_saved(folder, passed)
    if path.is_file():
        return _of_a_file(path, trusted)
    way_out = f". {folder / CERTIFICATE} opens alone" if (folder / CERTIFICATE).exists() else ""
    raise StorageError(f"{folder / FUNCTION} is missing, so no certificate is saved here{way_out}")


def open_saved(folder: Path, passed: Passed) -> CertificateBase:
    """What `save` wrote."""
    files = CertificateFiles.read(folder)
    certificate = files.certificate
    if files.function is None or not isinstance(certificate, Certificate):
        return certificate
    with naming_the_file(folder / FUNCTION):
        function = Rebuilder(certificate, files.tensors, folder, passed).function(files.function)
    return replace(certificate, function=function)


def _of_a_file(path: Path, trusted: bool) -> CertificateBase:
    with path.open("rb") as file:
        is_pickle = file.read(2).startswith(_PICKLE_STARTS)
    if not is_pickle:
        if path.suffix.lower() != ".json":
            raise StorageError(f"{path} is no certificate: give the folder that save wrote")
        return certificate_from(read_json(path), path)
    if not trusted:
        raise StorageError(
            f"{path} looks like a pickle, which can run any code as it opens. If you trust where "
            "it came from, pass trusted=True, and then keep the certificate with save"
        )
    return load_pickled(path)


def _of_a_run(run: RunFolder, passed: Passed) -> CertificateBase:
    if passed.model is not None:
        raise UsageError("a run folder takes no model. Pass code of your own as net or prior")
    settings = run.read(PLAN).get("settings", {})
    for part, given in (("net", passed.net), ("prior", passed.prior)):
        recorded = settings.get(part, "")
        if given is None and is_user_code(recorded):
            certificate = Certificate.from_dict(run.read(CERTIFICATE))
            cause = for_reading(f"your code again, as {part}={recorded!r}: a folder runs none")
            predictor = WithoutCode(cause, certificate.model_digest)
            function = DeployedFunction(predictor, certificate.rule or Rule())
            return replace(certificate, function=function)
    estimator = load_run(run.path, net=passed.net, prior=passed.prior, backbone=passed.backbone)
    return estimator.certificate_
