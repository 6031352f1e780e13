"""A finished run, read back from its folder."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

import pyro_pacbnn as pb
from pyro_pacbnn.certificates.predictors import PREDICTORS
from pyro_pacbnn.data.files import Encoder
from pyro_pacbnn.errors import StorageError
from pyro_pacbnn.predictors.ensemble import Ensemble
from pyro_pacbnn.predictors.familiarity import Familiarity
from pyro_pacbnn.runs import folder
from pyro_pacbnn.runs.folder import RunFolder
from pyro_pacbnn.workflow.deciding import CertifiedModel
from pyro_pacbnn.workflow.modelling import make_network
from pyro_pacbnn.workflow.networks import apply_features
from pyro_pacbnn.workflow.priors import build_prior
from pyro_pacbnn.workflow.settings import Settings, UsageError
from pyro_pacbnn.workflow.user_code import code_checksum, is_user_code


@dataclass(frozen=True, eq=False)
class StoredRun(CertifiedModel):
    plan: dict[str, Any]
    notes: tuple[str, ...]

    def check_inputs(self, x: torch.Tensor) -> None:
        """scikit-learn's own copy of the digits runs to 16, and would be misread without a sign."""
        data, settings = self.plan["data"], self.settings
        is_digits = data["name"] == "digits" and data["path"] is None
        if is_digits and x.max() * settings.input_scale + settings.input_mean > 1.001:
            raise pb.DataError("This model takes pixels from 0 to 1. Divide scikit-learn's by 16.")


def load_run(
    path: str | Path,
    *,
    net: str | None = None,
    prior: str | None = None,
    backbone: str | Path | None = None,
) -> Any:
    """Open a folder of `pacbnn run` as a fitted `BNNClassifier` or `BNNRegressor`.

    Args:
        path: The run folder.
        net: The run's `--net` again, if it was your own code, which a folder never runs by itself.
        prior: Its `--prior` again, in the same case.
        backbone: Where its backbone is now, if that has moved. Other weights are refused.

    Raises:
        StorageError: If a file is missing or altered.
    """
    from pyro_pacbnn.scikit import as_estimator

    run = open_run(path, net=net, prior=prior, backbone=backbone)
    return as_estimator(run, run.notes)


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
    plan = source.read(folder.PLAN)
    try:
        settings = Settings.from_dict(plan["settings"])
        checksums = dict(plan["code"])
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise StorageError(f"{source.path / folder.PLAN} is damaged ({error}).") from error
    settings = replace(
        settings,
        net=_passed_again("net", settings.net, net),
        prior=_passed_again("prior", settings.prior, prior),
    )
    encoder = _located(Encoder.from_dict(source.read(folder.ENCODER)), source.path, backbone)
    example = apply_features(settings.features, torch.zeros(2, *encoder.input_shape))
    bnn = pb.load(
        source.path / folder.MODEL,
        make_network(settings, encoder, example),
        prior=build_prior(settings) if prior else None,
    )
    notes = tuple(
        f"The file of --{part} has changed since the run. The certificate is about the old code."
        for part, spec in (("net", net), ("prior", prior))
        if spec and code_checksum(spec) != checksums.get(part)
    )
    certificates = {
        name: _certificate(source, name, bnn) for name in (None, *settings.further_losses)
    }
    if unit_note := certificates[None].note:
        notes += (unit_note,)
    return StoredRun(settings, encoder, bnn, certificates, plan, notes)


def _located(encoder: Encoder, home: Path, given: str | Path | None) -> Encoder:
    """A backbone's folder is recorded relative to the run's."""
    if (record := encoder.backbone) is None:
        if given is not None:
            raise UsageError("This run has no backbone. Leave --backbone out.")
        return encoder
    place = home / record.name if given is None else Path(given).expanduser()
    is_folder = record.is_folder if given is None else place.is_dir()
    name = str(place.resolve() if is_folder else given or record.name)
    return replace(encoder, backbone=replace(record, name=name, is_folder=is_folder))


def _passed_again(part: str, recorded: str, given: str | None) -> str:
    if not is_user_code(recorded):
        if given is not None:
            raise UsageError(f"This run used the built-in {part} {recorded}. Leave --{part} out.")
        return recorded
    if given is None or not is_user_code(given):
        raise UsageError(
            f"This run used a {part} from your own code, recorded as {recorded!r}, and a run "
            f"folder never runs code by itself. Pass it again with --{part} FILE.py:NAME."
        )
    return given


def _certificate(source: RunFolder, further_loss: str | None, bnn: pb.BNN) -> pb.Certificate:
    name = folder.certificate_file(further_loss)
    content = source.read(name)
    try:
        certificate = pb.Certificate.from_dict(content)
    except (KeyError, TypeError, ValueError) as error:
        raise StorageError(f"{source.path / name} is damaged: {error}") from error
    if not PREDICTORS[certificate.predictor].is_one_network:
        return certificate
    return replace(
        certificate, network=_network(source.path / folder.NETWORK, bnn, certificate.members)
    )


def _network(path: Path, bnn: pb.BNN, members: int) -> nn.Module:
    try:
        network = bnn.network()
        if members:
            centre = load_file(path).get("familiarity.centre")
            familiarity = None if centre is None else Familiarity(len(centre))
            network = Ensemble(bnn, [bnn.mean_weights()] * members, familiarity)
        # Earlier releases stored a tied weight under one of its names.
        stored, own = load_file(path), network.state_dict(keep_vars=True)
        tied = {id(own[name]): values for name, values in stored.items() if name in own}
        network.load_state_dict({n: tied[id(t)] for n, t in own.items() if id(t) in tied} | stored)
    except (OSError, RuntimeError, SafetensorError) as error:
        raise StorageError(f"{path} is missing or does not fit the model.") from error
    return network
