"""A whole run: read, train, certify, store, and only then the slower reports."""

import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from safetensors.torch import save_model
from torch import nn

import pyro_pacbnn as pb
from pyro_pacbnn._files import atomic_path, write_json
from pyro_pacbnn.bounds.certificates.risks import NoisyNetworkError
from pyro_pacbnn.data.files import ReadOptions, write_csv
from pyro_pacbnn.data.named import DataSet
from pyro_pacbnn.model.initialisation import running_norms
from pyro_pacbnn.runs import description, folder, reporting
from pyro_pacbnn.runs.folder import RunFolder
from pyro_pacbnn.training.loop import choose_device
from pyro_pacbnn.workflow import modelling
from pyro_pacbnn.workflow.certifying import (
    Certificates,
    Losses,
    certify_run,
    has_sampled_kl,
    rehearse,
)
from pyro_pacbnn.workflow.claims import for_a_rare_class
from pyro_pacbnn.workflow.defaults import choose_settings
from pyro_pacbnn.workflow.inputs import Inputs, Opened, open_data, prepare, split
from pyro_pacbnn.workflow.priors import build_prior
from pyro_pacbnn.workflow.settings import Settings, UsageError
from pyro_pacbnn.workflow.user_code import is_user_code


def run(
    data: str,
    out: str | Path,
    *,
    recipe: str | None = None,
    settings: Settings | None = None,
    options: Mapping[str, Any] | None = None,
    read_options: ReadOptions | None = None,
    overwrite: bool = False,
    resume: bool = False,
    reports: bool = True,
    device: str = "auto",
    progress: bool = True,
    tell: Callable[[str], None] = lambda sentence: None,
) -> dict[str, Any]:
    """Train on `data`, write the run folder `out`, and return the content of its summary.json.

    Args:
        data: The name of a data set, or the path of a file.
        out: The run folder.
        recipe: Named settings in place of the defaults.
        settings: Complete settings, in place of `recipe` and `options`.
        options: Changes to the defaults or the recipe; see `choose_settings`.
        read_options: How to read a file.
        overwrite: Replace a run in `out`, once the new one has its certificate.
        resume: Continue an unfinished run in `out`, or return the summary of a finished one.
        reports: Also compute the paper's estimate, and write posterior.nc and report.html.
        device: Where to train.
        progress: Show progress bars.
        tell: Receives each sentence for the user as the run goes.
    """
    started = time.perf_counter(), time.process_time()
    target, read_options = RunFolder(out), read_options or ReadOptions()
    target.check_writable(overwrite=overwrite, resume=resume)
    choose_device(device)
    opened = open_data(data, read_options)
    is_continued = resume and (target.is_interrupted or (target.has_result and not overwrite))
    choose = partial(choose_settings, opened, recipe, options or {})
    # A run that began before the ensemble was the default ends as it began.
    begun = target.stored_plan().get("settings", {}) if is_continued else {"predictor": "ensemble"}
    chosen = settings or choose(begun.get("predictor") == "ensemble")
    try:
        settings, inputs, losses, net, bnn = _set_up(opened, chosen)
    except NoisyNetworkError:
        if settings or {"predictor", "claims"} & {*(options or ())}:
            raise
        settings, inputs, losses, net, bnn = _set_up(opened, choose(False))
    is_named = isinstance(opened, DataSet)
    del opened, choose
    for sentence in (*inputs.notes, *description.before_training(inputs, settings)):
        tell(sentence)

    plan = description.plan(data, is_named, recipe, read_options, settings, inputs, target.path)
    if resume and target.is_interrupted:
        target.check_same_plan(plan)
        tell("Resuming from the last checkpoint.")
    elif target.has_result and not overwrite:
        target.check_same_plan(plan)
        target.check(reports=True)
        tell("This run had already finished.")
        return target.read(folder.SUMMARY)
    else:
        target.begin(plan)

    try:
        common, history = {"device": device, "progress": progress}, None
        if bnn is None:
            with _advice_to(tell, "--prior-epochs"):
                prior = modelling.train_prior(net, inputs, settings, target.checkpoints, **common)
            bnn = pb.BNN(net, prior, init_scale=settings.init_scale, seed=settings.seed)
        if settings.updates:
            # After a split prior the update is short on purpose.
            with _advice_to(tell, None if settings.prior == "split" else "--epochs"):
                history = modelling.train_posterior(
                    bnn, inputs, settings, losses[None], target.checkpoints, **common
                )
    except Exception:
        target.abandon_if_untrained()
        raise
    certificates = certify_run(bnn, inputs, settings, losses)
    _store(target, plan, inputs, bnn, certificates)
    tell(f"Saved the model and its certificate in {target.path}.")
    seconds = {"to_certificate": time.perf_counter() - started[0]}

    summary = reporting.summarise(plan, inputs, bnn, certificates, losses[None], settings.seed)
    write_csv(target.path / folder.HISTORY, prior.history if history is None else history)
    if reports:
        summary |= reporting.write_reports(
            target.path, plan, inputs, bnn, certificates[None], history, settings
        )
    seconds |= {"wall": time.perf_counter() - started[0], "cpu": time.process_time() - started[1]}
    write_json(target.path / folder.SUMMARY, summary | {"seconds": seconds})
    target.seal()
    target.remove_checkpoints()
    return target.read(folder.SUMMARY)


def _set_up(
    opened: Opened, settings: Settings
) -> tuple[Settings, Inputs, Losses, nn.Module, pb.BNN | None]:
    """All that can fail before training. There is a BNN already if its prior needs no data."""
    inputs = prepare(opened, settings)
    if settings.predictor == "ensemble" and not settings.claims and settings.prior == "split":
        labels = inputs.train[1][split(len(inputs.train[1]), settings, inputs.subjects)[0]]
        settings = replace(
            settings, claims=for_a_rare_class(inputs.encoder.classes, labels.numpy())
        )
    losses = modelling.make_losses(settings, inputs)
    net = modelling.make_network(settings, inputs.encoder, inputs.train[0])
    bnn = None if settings.prior == "split" else _data_free_bnn(net, inputs, settings)
    if is_user_code(settings.net) or is_user_code(settings.prior) or settings.claims:
        rehearse(bnn or pb.BNN(net, *_stand_in(inputs)), inputs, settings, losses)
    return settings, inputs, losses, net, bnn


def _data_free_bnn(net: Any, inputs: Inputs, settings: Settings) -> pb.BNN:
    prior, likelihood = build_prior(settings), modelling.make_likelihood(inputs.encoder)
    try:
        bnn = pb.BNN(net, prior, likelihood, init_scale=settings.init_scale, seed=settings.seed)
    except Exception as error:  # The user's own function runs here for the first time.
        raise UsageError(f"--prior {settings.prior}: {type(error).__name__}: {error}") from error
    if settings.predictor == "gibbs" and has_sampled_kl(bnn):
        raise UsageError("The KL to this prior can only be sampled. Use --predictor draw.")
    if settings.objective == "elbo" and running_norms(bnn.net).keys() - set(bnn.frozen_norms):
        raise UsageError(
            "--objective elbo would fit the batch-norm statistics to the bound's examples. Use "
            "--prior split or --objective certificate."
        )
    return bnn


def _stand_in(inputs: Inputs) -> tuple[Any, Any]:
    """A prior and likelihood that ask of a network what the split prior will."""
    return pb.priors.Gaussian(0.01, loc="init"), modelling.make_likelihood(inputs.encoder)


@contextmanager
def _advice_to(tell: Callable[[str], None], flag: str | None) -> Iterator[None]:
    """Training's warnings become sentences of the run, with the flag that sets its length."""
    usual = warnings.showwarning

    def show(message: Any, category: type, *place: Any) -> None:
        if category is not pb.TrainingWarning:
            usual(message, category, *place)
        elif flag:
            tell(f"Warning: {message}.".replace("more epochs", f"more epochs ({flag})"))

    with warnings.catch_warnings(action="default", category=pb.TrainingWarning):
        warnings.showwarning = show  # type: ignore[assignment]
        yield


def _store(
    target: RunFolder, plan: dict[str, Any], inputs: Inputs, bnn: pb.BNN, certificates: Certificates
) -> None:
    target.clear_result()
    pb.save(bnn, target.path / folder.MODEL, overwrite=True)
    write_json(target.path / folder.ENCODER, inputs.encoder.to_dict())
    for name, certificate in certificates.items():
        write_json(target.path / folder.certificate_file(name), certificate.to_dict())
    if (network := certificates[None].network) is not None:
        with atomic_path(target.path / folder.NETWORK) as temporary:
            save_model(network, str(temporary))
    write_json(target.path / folder.PLAN, plan)
    target.seal()
