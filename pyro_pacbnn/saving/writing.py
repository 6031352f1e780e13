"""`save`, for a model or for a certificate with its function."""

import shutil
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from filelock import FileLock
from torch import Tensor

from pyro_pacbnn._processes import process_count
from pyro_pacbnn.certificates.base import CertificateBase
from pyro_pacbnn.certificates.certificate import Certificate
from pyro_pacbnn.errors import StorageError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.predictors.base import Predictor
from pyro_pacbnn.predictors.deployed import DeployedFunction
from pyro_pacbnn.predictors.foreign import ForeignPredictor
from pyro_pacbnn.predictors.network import NetworkPredictor
from pyro_pacbnn.predictors.posterior import PosteriorPredictor
from pyro_pacbnn.runs.description import stored_encoder
from pyro_pacbnn.runs.folder import CERTIFICATE, FUNCTION, MODEL, RunFolder
from pyro_pacbnn.saving.files import CertificateFiles
from pyro_pacbnn.saving.labels import describe_labels
from pyro_pacbnn.saving.networks import describe_network
from pyro_pacbnn.saving.stand_ins import Incomplete, WithoutCode
from pyro_pacbnn.scikit.preprocessing import PreprocessedPredictor
from pyro_pacbnn.storage import models
from pyro_pacbnn.storage.specs import Spec
from pyro_pacbnn.storage.tensor_files import holds
from pyro_pacbnn.workflow.encoded import EncodedPredictor
from pyro_pacbnn.workflow.scoring_system import ScoresInATable
from pyro_pacbnn.workflow.user_code import without_folder

# A function that draws from a posterior keeps it in a subfolder, named by this and its hash.
POSTERIOR = "certificate-posterior-"


def save(bnn: BNN | CertificateBase, path: str | Path, *, overwrite: bool = False) -> None:
    """Write a model, or a certificate with its function, into the folder `path`.

    The files are JSON and safetensors, and hold no code. A model and its certificate may share a
    folder. A model's files hold hashes of training rows, never the rows. A certificate's hold its
    network's tensors, and any encoder with the names of its categories. A scikit-learn estimator
    or a function is not stored: pass it to `load_certificate` again.

    Args:
        bnn: A `BNN`, which `load` opens, or a certificate, which `load_certificate` opens.
        path: The folder.
        overwrite: Replace a model by a model, or a certificate by a certificate.

    Raises:
        StorageError: If one is there already and `overwrite` is not set.
    """
    if isinstance(bnn, BNN):
        models.save(bnn, path, overwrite=overwrite)
    elif isinstance(bnn, CertificateBase):
        _save_certificate(bnn, Path(path).expanduser(), overwrite)
    else:
        way_out = ": pass its certificate_" if hasattr(bnn, "certificate_") else ""
        raise TypeError(f"save takes a BNN or a certificate, not a {type(bnn).__name__}{way_out}")


def _save_certificate(certificate: CertificateBase, folder: Path, overwrite: bool) -> None:
    _require_no_run(folder)
    parts = FunctionParts(folder)
    files = parts.files_of(certificate)
    is_shared = process_count() > 1
    with FileLock(folder / ".saving") if is_shared else nullcontext():
        if is_shared and holds(folder / FUNCTION, files.tensors, files.header):
            return  # Another process of this run came first.
        present = [name for name in (FUNCTION, CERTIFICATE) if (folder / name).exists()]
        if present and not overwrite:
            raise StorageError(f"{folder / present[0]} exists: pass overwrite=True to replace it")
        for name, posterior in parts.posteriors.items():
            models.save(posterior, folder / name, overwrite=True)
        files.write(folder)
        for earlier in folder.glob(f"{POSTERIOR}*/{models.TENSORS}"):
            if earlier.parent.name not in parts.posteriors:
                shutil.rmtree(earlier.parent)


def _require_no_run(folder: Path) -> None:
    if folder.is_file():
        raise StorageError(f"a certificate is saved as a folder, and {folder} is a file")
    run = RunFolder(folder.parent if folder.name == MODEL else folder)
    if run.has_result or run.is_interrupted:
        raise StorageError(
            f"{folder} belongs to a run, which has a certificate of its own: choose another folder"
        )


@dataclass
class FunctionParts:
    """Describes a function from the outside in, and collects what is stored beside that.

    Attributes:
        folder: Where it will be, from which a backbone's folder is found.
        tensors: Those of its network.
        posteriors: The model that it draws from, if it has one, by its subfolder.
    """

    folder: Path
    tensors: dict[str, Tensor] = field(default_factory=dict)
    posteriors: dict[str, BNN] = field(default_factory=dict)

    def files_of(self, certificate: CertificateBase) -> CertificateFiles:
        function = certificate.function if isinstance(certificate, Certificate) else None
        description = None if function is None else self._function(function)
        return CertificateFiles(certificate, description, self.tensors)

    def _function(self, function: DeployedFunction) -> Spec:
        return {
            "predictor": self._predictor(function.predictor),
            "rule": asdict(function.rule),
            "classes": describe_labels(function.classes),
        }

    def _predictor(self, predictor: Predictor) -> Spec:
        match predictor:
            case NetworkPredictor():
                description, self.tensors = describe_network(predictor)
                return description
            case ForeignPredictor():
                return {"type": "foreign", "classes": describe_labels(predictor.classes)}
            case ScoresInATable(inner=scores):
                return {"type": "scores", "system": asdict(scores.model), "unit": scores.unit}
            case EncodedPredictor():
                return self._encoded(predictor)
            case PosteriorPredictor():
                return self._posterior(predictor)
            case PreprocessedPredictor(step=step):
                inner = self._predictor(predictor.inner)
                own = {
                    "digest": step.digest,
                    "columns": step.columns,
                    "gaps": step.columns_with_gaps,
                }
                return {"type": "preprocessed", **own, "inner": inner}
            case Incomplete():
                inner = self._predictor(predictor.inner)
                return {"type": "incomplete", "cause": predictor.cause, "inner": inner}
            case WithoutCode(description=dict() as description):
                self.tensors = predictor.tensors
                return description
            case WithoutCode():
                raise StorageError(f"it cannot be saved, as {predictor.cause}")
        raise StorageError(f"a function with a {type(predictor).__name__} in it cannot be saved")

    def _encoded(self, predictor: EncodedPredictor) -> Spec:
        settings = predictor.settings
        # Claims may be objects, and a path says too much of the user's computer.
        settings = replace(
            settings,
            claims=(),
            backbone=None,
            net=without_folder(settings.net),
            prior=without_folder(settings.prior),
        )
        return {
            "type": "encoded",
            "encoder": stored_encoder(predictor.encoder, self.folder),
            "settings": settings.to_dict(),
            "reader": asdict(predictor.reader),
            "largest_input": predictor.largest_input,
            "inner": self._predictor(predictor.inner),
        }

    def _posterior(self, predictor: PosteriorPredictor) -> Spec:
        self.posteriors[POSTERIOR + predictor.model_digest] = predictor.bnn
        return {
            "type": "posterior",
            "draws": predictor.draws,
            "seed": predictor.seed,
            "drawn": predictor.drawn and self._predictor(predictor.drawn),
        }
