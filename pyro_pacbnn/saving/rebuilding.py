"""A stored function, joined again with the code that the caller passes."""

import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from pyro_pacbnn._records import from_stored
from pyro_pacbnn.certificates.certificate import Certificate
from pyro_pacbnn.certificates.holdout.foreign_models import as_certified
from pyro_pacbnn.certificates.holdout.proof import HoldOut
from pyro_pacbnn.certificates.pac_bayes.audit import model_digest
from pyro_pacbnn.certificates.verify import verify
from pyro_pacbnn.errors import CertificateError, StorageError, UsageError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.predictors.base import Predictor
from pyro_pacbnn.predictors.deployed import DeployedFunction
from pyro_pacbnn.predictors.posterior import PosteriorPredictor
from pyro_pacbnn.predictors.rule import Rule
from pyro_pacbnn.runs.folder import FUNCTION
from pyro_pacbnn.runs.stored import located, passed_again
from pyro_pacbnn.saving.labels import build_labels
from pyro_pacbnn.saving.networks import build_network
from pyro_pacbnn.saving.stand_ins import Incomplete, WithoutCode
from pyro_pacbnn.saving.writing import POSTERIOR
from pyro_pacbnn.scikit.base import CertifiedEstimator
from pyro_pacbnn.scikit.preprocessing import FittedStep, PreprocessedPredictor
from pyro_pacbnn.storage.backbones import needs_earlier_backbones, with_earlier_backbones
from pyro_pacbnn.storage.models import load
from pyro_pacbnn.storage.specs import Spec
from pyro_pacbnn.tables.encode.encoder import Encoder
from pyro_pacbnn.workflow.encoded import EncodedPredictor
from pyro_pacbnn.workflow.modelling import make_network
from pyro_pacbnn.workflow.new_inputs import InputReader
from pyro_pacbnn.workflow.priors import build_prior
from pyro_pacbnn.workflow.scoring_system import ScorePredictor, ScoresInATable, ScoringSystem
from pyro_pacbnn.workflow.settings import Settings
from pyro_pacbnn.workflow.user_code import is_user_code


@dataclass(frozen=True, kw_only=True)
class Passed:
    """The arguments of `load_certificate` with these names.

    Attributes:
        of_verify: `groups`, `claims` and `loss`.
    """

    model: Any
    data: Any
    of_verify: dict[str, Any]
    net: str | None
    prior: str | None
    backbone: str | Path | None


class _NotPassedError(Exception):
    """The function needs something that the caller has not passed, which the message names."""


def for_reading(what: str) -> str:
    """What `decide` says where the certificate was opened without `what`."""
    return f"this certificate was opened for reading only. Pass load_certificate {what}"


@dataclass(frozen=True)
class Rebuilder:
    """Builds a function from its description. It is the inverse of `writing.FunctionParts`."""

    certificate: Certificate
    tensors: dict[str, Tensor]
    folder: Path
    passed: Passed

    def function(self, description: Spec) -> DeployedFunction:
        """Where the caller's code is missing, calling the function says what to pass."""
        stored = description["predictor"]
        predictor: Predictor
        try:
            predictor = self._predictor(stored, self.passed.model)
        except _NotPassedError as missing:
            cause = stored.get("cause") or for_reading(str(missing))
            # A posterior or a backbone may lie outside the file, and a copy would lose them.
            kept = None if stored["type"] in ("encoded", "preprocessed") else stored
            predictor = WithoutCode(cause, self.certificate.model_digest, kept, self.tensors)
        rule = from_stored(Rule, description["rule"], str(self._file))
        return DeployedFunction(predictor, rule, build_labels(description["classes"]))

    @property
    def _file(self) -> Path:
        return self.folder / FUNCTION

    def _predictor(self, description: Spec, model: Any) -> Predictor:
        builders = {
            "network": self._network,
            "foreign": self._foreign,
            "scores": self._scores,
            "encoded": self._encoded,
            "preprocessed": self._preprocessed,
            "incomplete": self._incomplete,
        }
        return builders[description["type"]](description, model)

    def _network(self, description: Spec, model: Any) -> Predictor:
        if model is None:
            code = "the BNN" if description["needs_bnn"] else "the network, or its BNN,"
            raise _NotPassedError(f"{code} as model: the folder has its tensors, and no code")
        if isinstance(model, nn.Module) and needs_earlier_backbones(model, self.tensors):
            model = with_earlier_backbones(model)
        return build_network(description, self.tensors, model, self._file)

    def _incomplete(self, description: Spec, model: Any) -> Predictor:
        return Incomplete(description["cause"], self._predictor(description["inner"], model))

    def _foreign(self, description: Spec, model: Any) -> Predictor:
        if model is None:
            raise _NotPassedError("your fitted estimator or function as model: it is not stored")
        try:
            verify(self.certificate, model, self.passed.data, **self.passed.of_verify)
        except CertificateError as error:
            raise StorageError(f"{self._file}: {error}") from error
        if isinstance(model, CertifiedEstimator):
            model = model.estimator_
        assert isinstance(self.certificate.proof, HoldOut)
        predictor = as_certified(model, self.certificate, self.certificate.proof)
        predictor.classes = build_labels(description["classes"])
        return predictor

    def _scores(self, description: Spec, model: Any) -> Predictor:
        if model is not None or self.passed.data is not None:
            raise UsageError(
                f"{self._file} is about a system's scores, and takes neither model nor data: pass "
                "new scores to decide"
            )
        system = from_stored(ScoringSystem, description["system"], str(self._file))
        return ScoresInATable(ScorePredictor(system, description["unit"]))

    def _preprocessed(self, description: Spec, model: Any) -> Predictor:
        transformer = getattr(model, "preprocess_", model)
        if transformer is None:
            raise _NotPassedError(
                "the fitted transformer, the estimator's preprocess_, as model: it is not stored"
            )
        gaps = description.get("gaps")  # Releases up to 0.5.0 stored none, and allowed any.
        columns = tuple(description["columns"])
        step = FittedStep(
            copy.deepcopy(transformer), columns, None if gaps is None else tuple(gaps)
        )
        if step.digest != description["digest"]:
            raise StorageError(
                f"model is not the transformer that {self._file} was made with: its fitted values "
                "or its code differ. Pass the estimator's preprocess_"
            )
        return PreprocessedPredictor(step, self._predictor(description["inner"], None))

    def _encoded(self, description: Spec, model: Any) -> Predictor:
        settings = Settings.from_dict(description["settings"])
        encoder = Encoder.from_dict(description["encoder"])
        encoder = located(encoder, self.folder, self.passed.backbone)
        model = getattr(model, "bnn_", model)
        if model is None:
            net = self._own_code("net", settings.net, self.passed.net)
            model = make_network(replace(settings, net=net), encoder)
        inner = description["inner"]
        predictor: Predictor
        if inner["type"] == "posterior":
            predictor = self._posterior(inner, model, settings)
        else:
            predictor = self._predictor(inner, model)
        reader = from_stored(InputReader, description["reader"], str(self._file))
        return EncodedPredictor(encoder, predictor, settings, reader, description["largest_input"])

    def _posterior(self, description: Spec, model: nn.Module, settings: Settings) -> Predictor:
        digest = self.certificate.model_digest
        path = self.folder / (POSTERIOR + digest)
        if isinstance(model, BNN) and model_digest(model) == digest:
            bnn = copy.deepcopy(model).cpu()
        else:
            spec = self._own_code("prior", settings.prior, self.passed.prior)
            prior = build_prior(replace(settings, prior=spec)) if is_user_code(spec) else None
            bnn = load(path, model.network() if isinstance(model, BNN) else model, prior=prior)
        if model_digest(bnn) != digest:
            raise StorageError(f"{path} is not the model that {self._file} was made for")
        drawn = description["drawn"] and self._network(description["drawn"], bnn)
        return PosteriorPredictor(bnn, digest, drawn, description["draws"], description["seed"])

    @staticmethod
    def _own_code(part: str, recorded: str, given: str | None) -> str:
        if given is None and is_user_code(recorded):
            raise _NotPassedError(f"your code again, as {part}={recorded!r}: a folder runs none")
        return passed_again(part, recorded, given)
