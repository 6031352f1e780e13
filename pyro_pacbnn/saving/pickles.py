"""Open what `torch.save(certificate)` wrote, under this release or an earlier one."""

import pickle
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from pyro_pacbnn.certificates import stored as storing
from pyro_pacbnn.certificates.base import CertificateBase
from pyro_pacbnn.certificates.certificate import Certificate
from pyro_pacbnn.errors import StorageError
from pyro_pacbnn.model.likelihoods import Gaussian
from pyro_pacbnn.predictors.base import Predictor
from pyro_pacbnn.predictors.deployed import DeployedFunction
from pyro_pacbnn.predictors.ensemble import Ensemble
from pyro_pacbnn.predictors.network import NetworkPredictor
from pyro_pacbnn.predictors.rule import Rule
from pyro_pacbnn.saving.files import certificate_from
from pyro_pacbnn.saving.stand_ins import Incomplete
from pyro_pacbnn.storage import migrations

_NO_ENCODER = (
    "this certificate was pickled from an estimator or a run of an earlier release, which left "
    "the encoder out, so its network would misread raw inputs. Open the run's folder with "
    "load_certificate, or fit the estimator again and save its certificate_"
)
_NO_LIKELIHOOD = (
    "this certificate of one draw was pickled by an earlier release, which left the likelihood "
    "out. The certified function is certificate.network"
)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(*migrations.present_name(module, name))


_PICKLE = SimpleNamespace(__name__="pickle", Unpickler=_Unpickler, load=pickle.load)


def load_pickled(path: Path) -> CertificateBase:
    """The certificate, on the CPU. This runs whatever code the file names."""
    try:
        found = torch.load(path, map_location="cpu", pickle_module=_PICKLE, weights_only=False)
    except (ImportError, AttributeError) as error:
        raise StorageError(
            f"{path} needs code that is not here ({error}). Define or import your network's class "
            "as you did when you saved it. Of earlier releases' pickles, only certificates open"
        ) from error
    except Exception as error:  # A pickle can raise anything.
        raise StorageError(
            f"{path} is cut short, damaged, or no file of torch.save: {error}"
        ) from error
    if isinstance(found, Certificate) and found.network is not None:
        migrations.upgrade_pickled_committees(found.network)
    if isinstance(found, CertificateBase):
        return found
    if not isinstance(found, migrations.PickledCertificate):
        raise StorageError(f"{path} holds a {type(found).__name__}, and no certificate")
    return _upgraded(found, path)


def _upgraded(pickled: migrations.PickledCertificate, path: Path) -> CertificateBase:
    certificate = certificate_from(storing.with_checksum(pickled.entries()), path)
    network = pickled.network
    if network is None or not isinstance(certificate, Certificate):
        return certificate
    predictor: Predictor
    if isinstance(network, Ensemble):
        migrations.upgrade_pickled_ensemble(network)
        predictor = NetworkPredictor(network, certificate.model_digest, certificate.columns)
        if pickled.lacks_its_encoder():
            predictor = Incomplete(_NO_ENCODER, predictor)
    else:
        unread = Ensemble([network], Gaussian())  # It only holds the network.
        drawn = NetworkPredictor(unread, certificate.model_digest, drawn=network)
        predictor = Incomplete(
            _NO_ENCODER if pickled.lacks_its_encoder() else _NO_LIKELIHOOD, drawn
        )
    function = DeployedFunction(predictor, certificate.rule or Rule(), certificate.classes)
    return replace(certificate, function=function)
