"""A whole run: read, train, certify, store, and only then the slower reports."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from safetensors.torch import save

import pyro_pacbnn as pb
from pyro_pacbnn._files import write_bytes, write_json
from pyro_pacbnn._processes import Team, alone
from pyro_pacbnn.certificates.pac_bayes.risks import NoisyNetworkError
from pyro_pacbnn.data.files import ReadOptions, write_csv
from pyro_pacbnn.runs import description, folder, reporting
from pyro_pacbnn.runs.folder import RunFolder
from pyro_pacbnn.storage.tensor_files import plain_copies
from pyro_pacbnn.training.loop import choose_device
from pyro_pacbnn.workflow.deciding import CertifiedModel
from pyro_pacbnn.workflow.defaults import choose_settings
from pyro_pacbnn.workflow.inputs import Opened, open_data
from pyro_pacbnn.workflow.job import Job
from pyro_pacbnn.workflow.settings import Settings

Tell = Callable[[str], None]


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
    tell: Tell = lambda sentence: None,
) -> Any:
    """Train on `data`, write the run folder `out`, and return the content of its summary.json.

    Of several processes, all but the first return None.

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
    how: dict[str, Any] = {"device": choose_device(device), "progress": progress}
    team = Team.joined(lambda: {"command": (data, str(out), recipe, settings, options, resume)})
    if not team.is_first:
        tell, how["progress"] = lambda sentence: None, False
    # Every process trains and certifies. Only the first touches the folder.
    with ExitStack() as held:
        team.by_first(lambda: held.enter_context(target.in_use()))
        begun = team.by_first(lambda: _begun_settings(target, overwrite, resume))
        opened = open_data(data, read_options)
        if settings is None:
            job = _default_job(opened, recipe, options or {}, begun, **how)
        else:
            job = Job.set_up(opened, settings, **how)
        settings, inputs, is_named = job.settings, job.inputs, bool(opened.name)
        del opened
        for sentence in (*inputs.notes, *description.before_training(inputs, settings)):
            tell(sentence)

        plan = description.plan(data, is_named, recipe, read_options, settings, inputs, target.path)
        if team.by_first(lambda: _begin(target, plan, overwrite, resume, tell)):
            try:
                model, history = job.run(target.checkpoints, tell, **how)
            except Exception:
                if team.is_first:
                    target.abandon_if_untrained()
                raise
            if team.is_first:
                _finish(target, plan, job, model, history, reports, started, tell)
        return target.read(folder.SUMMARY) if team.is_first else None


def _begun_settings(target: RunFolder, overwrite: bool, resume: bool) -> dict[str, Any] | None:
    """Those of the run that is continued, if one is."""
    target.check_writable(overwrite=overwrite, resume=resume)
    is_continued = resume and (target.is_interrupted or (target.has_result and not overwrite))
    return target.stored_plan().get("settings", {}) if is_continued else None


def _begin(
    target: RunFolder, plan: dict[str, Any], overwrite: bool, resume: bool, tell: Tell
) -> bool:
    """Whether anything is left to do."""
    if resume and target.is_interrupted:
        target.check_same_plan(plan)
        tell("Resuming from the last checkpoint.")
    elif target.has_result and not overwrite:
        target.check_same_plan(plan)
        target.check(reports=True)
        tell("This run had already finished.")
        return False
    else:
        target.begin(plan)
    return True


def _finish(
    target: RunFolder,
    plan: dict[str, Any],
    job: Job,
    model: CertifiedModel,
    history: pd.DataFrame,
    reports: bool,
    started: tuple[float, float],
    tell: Tell,
) -> None:
    settings, inputs, bnn, certificates = job.settings, job.inputs, model.bnn, model.certificates
    with alone():
        _store(target, plan, model)
    tell(f"Saved the model and its certificate in {target.path}.")
    seconds = {"to_certificate": time.perf_counter() - started[0]}

    summary = reporting.summarise(plan, inputs, bnn, certificates, job.losses[None], settings.seed)
    write_csv(target.path / folder.HISTORY, history)
    if reports:
        update = history if settings.updates else None
        summary |= reporting.write_reports(
            target.path, plan, inputs, bnn, certificates[None], update, settings
        )
    seconds["wall"] = time.perf_counter() - started[0]
    seconds["cpu"] = time.process_time() - started[1]
    write_json(target.path / folder.SUMMARY, summary | {"seconds": seconds})
    target.seal()
    target.remove_checkpoints()


def _default_job(
    opened: Opened,
    recipe: str | None,
    options: Mapping[str, Any],
    begun: dict[str, Any] | None,
    **how: Any,
) -> Job:
    """`begun` has the settings of a run that is continued."""
    if begun is not None:
        options = {**options, "split_seed": begun.get("split_seed")}
    choose = partial(choose_settings, opened, recipe, options)
    try:
        # A run that began before the ensemble was the default ends as it began.
        settings = choose(begun is None or begun.get("predictor") == "ensemble")
        return Job.set_up(opened, settings, **how)
    except NoisyNetworkError:
        if {"predictor", "claims"} & {*options}:
            raise
        return Job.set_up(opened, choose(False), **how)


def _store(target: RunFolder, plan: dict[str, Any], model: CertifiedModel) -> None:
    target.clear_result()
    pb.save(model.bnn, target.path / folder.MODEL, overwrite=True)
    write_json(target.path / folder.ENCODER, description.stored_encoder(model.encoder, target.path))
    for name, certificate in model.certificates.items():
        write_json(target.path / folder.certificate_file(name), certificate.to_dict())
    if (network := model.certificates[None].network) is not None:
        write_bytes(target.path / folder.NETWORK, save(plain_copies(network.state_dict())))
    write_json(target.path / folder.PLAN, plan)
    target.seal()
