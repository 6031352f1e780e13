"""A finished run, read back from its folder."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from pyro_pacbnn._warn import warn_of_cautions
from pyro_pacbnn.certificates.certificate import Certificate
from pyro_pacbnn.certificates.holdout.measuring import starting_rule
from pyro_pacbnn.certificates.holdout.proof import HoldOut
from pyro_pacbnn.certificates.losses.choosing import named
from pyro_pacbnn.certificates.pac_bayes.one_draw import OneDraw
from pyro_pacbnn.errors import StorageError, UsageError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.predictors.deployed import DeployedFunction
from pyro_pacbnn.predictors.ensemble import Ensemble
from pyro_pacbnn.predictors.familiarity import Familiarity
from pyro_pacbnn.predictors.network import NetworkPredictor
from pyro_pacbnn.runs import folder
from pyro_pacbnn.runs.folder import RunFolder
from pyro_pacbnn.scikit.networks import BNNClassifier, BNNRegressor
from pyro_pacbnn.scikit.of_runs import as_estimator
from pyro_pacbnn.storage.models import load
from pyro_pacbnn.tables.encode.encoder import Encoder
from pyro_pacbnn.tables.read.options import ReadOptions
from pyro_pacbnn.vocabulary import setting
from pyro_pacbnn.wording import Caution
from pyro_pacbnn.workflow.certified_model import CertifiedModel
from pyro_pacbnn.workflow.modelling import make_network
from pyro_pacbnn.workflow.priors import build_prior
from pyro_pacbnn.workflow.settings import Settings
from pyro_pacbnn.workflow.user_code import code_checksum, is_user_code


@dataclass(frozen=True, eq=False)
class StoredRun(CertifiedModel):
    """A run folder that was checked and opened.

    Attributes:
        plan: The content of run.json.
        notes: What a user of its predictions must know.
    """

    plan: dict[str, Any]
    notes: tuple[str, ...]

    @property
    def read_options(self) -> ReadOptions:
        """How its data was read."""
        return ReadOptions.from_dict(self.plan["data"]["options"])

    @property
    def largest_input(self) -> float:
        """scikit-learn's own copy of the digits runs to 16, and would be misread without a sign."""
        if not is_the_digits(self.plan):
            return math.inf
        return (1.001 - self.settings.input_mean) / self.settings.input_scale


def is_the_digits(plan: dict[str, Any]) -> bool:
    return plan["data"]["name"] == "digits" and plan["data"]["path"] is None


def load_run(
    path: str | Path,
    *,
    net: str | None = None,
    prior: str | None = None,
    backbone: str | Path | None = None,
) -> BNNClassifier | BNNRegressor:
    """Open a folder of `pacbnn run` as a fitted `BNNClassifier` or `BNNRegressor`.

    The estimator has the run's settings as its arguments, so `fit` repeats the run on other rows.

    Args:
        path: The run folder.
        net: The run's network again, as `"file.py:name"`, if it was your own code. A folder never
            runs code by itself.
        prior: Its prior again, in the same case.
        backbone: Where its backbone is now, if that has moved. Other weights are refused.

    Raises:
        StorageError: If a file is missing or altered.
    """
    run = open_run(path, net=net, prior=prior, backbone=backbone)
    warn_of_cautions(run.notes)
    return as_estimator(run, run.read_options, run.notes)


def open_run(
    path: str | Path,
    *,
    net: str | None = None,
    prior: str | None = None,
    backbone: str | Path | None = None,
) -> StoredRun:
    """Check the folder and load it. The only code that runs is what `net` and `prior` name."""
    source = RunFolder(path)
    source.check()
    if source.holds_scores:
        raise UsageError(
            f"{source.path} certifies another system's scores, and holds no model. Its rule is in "
            f"{folder.THRESHOLDS}; `pacbnn predict` and load_certificate apply it to new scores."
        )
    plan = source.read(folder.PLAN)
    try:
        settings = Settings.from_dict(plan["settings"])
        checksums = dict(plan["code"])
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise StorageError(f"{source.path / folder.PLAN} is damaged ({error}).") from error
    settings = replace(
        settings,
        net=passed_again("net", settings.net, net),
        prior=passed_again("prior", settings.prior, prior),
    )
    encoder = located(Encoder.from_dict(source.read(folder.ENCODER)), source.path, backbone)
    own_prior = build_prior(settings) if prior else None
    bnn = load(source.path / folder.MODEL, make_network(settings, encoder), prior=own_prior)
    notes: list[str] = [
        Caution(
            f"The file of {setting(part)} has changed since the run. The certificate is about the "
            "old code."
        )
        for part, spec in (("net", net), ("prior", prior))
        if spec and code_checksum(spec) != checksums.get(part)
    ]
    names = (None, *settings.further_losses)
    proven = {name: _certificate(source, name, bnn, encoder) for name in names}
    if unit_note := proven[None].note:
        notes.append(unit_note)
    return StoredRun(settings, encoder, bnn, proven, plan, tuple(notes))


def located(encoder: Encoder, home: Path, given: str | Path | None) -> Encoder:
    """With its backbone where it is now. A folder is recorded relative to `home`."""
    record = encoder.backbone
    if record is None:
        if given is not None:
            raise UsageError(f"This run has no backbone. Leave {setting('backbone')} out.")
        return encoder
    place = home / record.name if given is None else Path(given).expanduser()
    is_folder = record.is_folder if given is None else place.is_dir()
    name = str(place.resolve() if is_folder else given or record.name)
    return replace(encoder, backbone=replace(record, name=name, is_folder=is_folder))


def passed_again(part: str, recorded: str, given: str | None) -> str:
    """The text of a network or a prior. One that names the user's code is never read from disk."""
    if not is_user_code(recorded):
        if given is not None:
            raise UsageError(
                f"This run used the built-in {part} {recorded}. Leave {setting(part)} out."
            )
        return recorded
    if given is None or not is_user_code(given):
        raise UsageError(
            f"This run used a {part} from your own code, recorded as {recorded!r}, and a run "
            f"folder never runs code by itself. Pass it again with {setting(part, 'FILE.py:NAME')}."
        )
    return given


def _certificate(
    source: RunFolder, further_loss: str | None, bnn: BNN, encoder: Encoder
) -> Certificate:
    name = folder.certificate_file(further_loss)
    content = source.read(name)
    try:
        certificate = Certificate.from_dict(content)
    except (KeyError, TypeError, ValueError) as error:
        raise StorageError(f"{source.path / name} is damaged: {error}") from error
    if not isinstance(certificate.proof, HoldOut | OneDraw):
        return certificate
    path = source.path / folder.NETWORK
    try:
        predictor = _predictor(certificate, bnn, load_file(path))
    except (OSError, RuntimeError, SafetensorError) as error:
        raise StorageError(f"{path} is missing or does not fit the model.") from error
    loss = named(certificate.loss, certificate.loss_settings)
    rule = certificate.rule or starting_rule(loss, len(encoder.classes))
    return replace(certificate, function=DeployedFunction(predictor, rule, encoder.classes))


def _predictor(certificate: Certificate, bnn: BNN, stored: dict[str, Tensor]) -> NetworkPredictor:
    weights = bnn.mean_weights()
    if isinstance(certificate.proof, OneDraw):
        predictor = NetworkPredictor.of_a_draw(bnn, weights, certificate.model_digest, ())
    else:
        familiarity = Familiarity.shaped_like(stored)
        ensemble = Ensemble.drawn_from(bnn, [weights] * certificate.members, familiarity)
        predictor = NetworkPredictor(ensemble, certificate.model_digest)
    load_tied(predictor.network, stored)
    return predictor


def load_tied(network: nn.Module, stored: dict[str, Tensor]) -> None:
    """`load_state_dict`, where a tied weight may be stored under only one of its names."""
    own = network.state_dict(keep_vars=True)
    by_tensor = {id(own[name]): values for name, values in stored.items() if name in own}
    tied = {name: by_tensor[id(tensor)] for name, tensor in own.items() if id(tensor) in by_tensor}
    network.load_state_dict(tied | stored)
