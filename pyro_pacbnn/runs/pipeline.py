"""A whole run: read, train, certify, store, and only then the slower reports."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from safetensors.torch import save as as_safetensors

from pyro_pacbnn._files import write_bytes, write_json
from pyro_pacbnn._processes import Team, alone
from pyro_pacbnn.errors import NoisyNetworkError, RelatedRowsError, TimeOrderError
from pyro_pacbnn.runs import description, folder, reporting
from pyro_pacbnn.runs.folder import RunFolder
from pyro_pacbnn.runs.stored import open_run, passed_again
from pyro_pacbnn.storage import migrations
from pyro_pacbnn.storage.models import save
from pyro_pacbnn.storage.tensor_files import plain_copies
from pyro_pacbnn.tables.read.options import ReadOptions
from pyro_pacbnn.tables.read.writing import write_csv
from pyro_pacbnn.training.loop import choose_device
from pyro_pacbnn.wording import Caution
from pyro_pacbnn.workflow.certified_model import CertifiedModel
from pyro_pacbnn.workflow.defaults import choose_settings
from pyro_pacbnn.workflow.inputs import prepare, require_unrelated_inputs
from pyro_pacbnn.workflow.job import Job
from pyro_pacbnn.workflow.methods import unused_passes
from pyro_pacbnn.workflow.named_sets import Opened, open_data, size_of
from pyro_pacbnn.workflow.priors import parse_prior
from pyro_pacbnn.workflow.settings import Settings
from pyro_pacbnn.workflow.training import Trainer
from pyro_pacbnn.workflow.user_code import is_user_code

Tell = Callable[[str], None]
Plan = dict[str, Any]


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
        device: Where to train and certify.
        progress: Show progress bars.
        tell: Receives each sentence for the user as the run goes.
    """
    clock = _Clock(time.perf_counter(), time.process_time())
    target = RunFolder(out)
    read_options = read_options or ReadOptions()
    place = choose_device(device)
    team = Team.joined(lambda: {"command": (data, str(out), recipe, settings, options, resume)})
    if not team.is_first:
        tell = _keep_quiet
        progress = False
    # Every process trains and certifies. Only the first touches the folder.
    with ExitStack() as held:
        team.by_first(lambda: held.enter_context(target.in_use()))
        begun = team.by_first(lambda: _begun_plan(target, overwrite, resume))
        plan_format = folder.FORMAT if begun is None else begun.get("format", 1)
        if begun is not None:  # It goes on under the reading rules that it began with.
            stored_options = ReadOptions.from_dict(begun.get("data", {}).get("options", {}))
            read_options = replace(read_options, edition=stored_options.edition)
        jobs = _Jobs(open_data(data, read_options), place, progress, plan_format)
        if settings is not None:
            job = jobs.with_settings(settings)
        elif begun is not None and migrations.has_other_defaults(plan_format):
            job = jobs.as_it_began(begun, options or {})
        else:
            stored = (begun or {}).get("settings", {})
            job = jobs.with_options(
                recipe, migrations.options_to_resume(stored, {**(options or {})})
            )
        job = jobs.checked(job)
        is_named = bool(jobs.opened.name)
        del jobs
        for sentence in (*job.inputs.notes, *description.before_training(job.inputs, job.settings)):
            tell(sentence)

        plan = description.plan(data, is_named, recipe, read_options, job, target.path)
        plan["format"] = plan_format
        if team.by_first(lambda: _begin(target, plan, overwrite, resume, tell)):
            encoder = job.inputs.encoder
            trainer = Trainer(job.settings, encoder, place, progress, target.checkpoints, tell)
            try:
                model, history = job.run(trainer)
            except Exception as error:
                if team.is_first and isinstance(error, TimeOrderError):
                    target.remove_checkpoints()  # Resuming would end in the same refusal.
                elif team.is_first:
                    target.abandon_if_untrained()
                raise
            if team.is_first:
                with alone():
                    _store(target, plan, model)
                    tell(f"Saved the model and its certificate in {target.path}.")
                    _report(target, plan, job, model, history, reports, clock)
        elif team.is_first and not (target.path / folder.SUMMARY).exists():
            tell(f"Writing its reports again, since {folder.SUMMARY} is missing.")
            with alone():
                _report_again(target, job, reports, clock)
        return target.read(folder.SUMMARY) if team.is_first else None


@dataclass(frozen=True)
class _Clock:
    """When the run started, by the wall and by the processor."""

    wall: float
    cpu: float


@dataclass(frozen=True)
class _Jobs:
    """The ways to set up a job on one data set."""

    opened: Opened
    device: torch.device
    progress: bool
    plan_format: int

    def with_settings(self, settings: Settings) -> Job:
        size = size_of(self.opened)
        order = migrations.fingerprint_order(self.plan_format, settings.to_dict(), size)
        inputs = prepare(
            self.opened,
            settings,
            device=self.device,
            progress=self.progress,
            fingerprint_order=order,
        )
        adds_claims = not settings.claims or migrations.adds_claims_to_named_ones(self.plan_format)
        return Job.set_up(inputs, settings, adds_claims=adds_claims)

    def checked(self, job: Job) -> Job:
        """Refuse related rows. A run from before the check goes on, with a caution."""
        try:
            require_unrelated_inputs(self.opened, job.settings, job.inputs)
        except RelatedRowsError as error:
            if migrations.was_checked_for_relatives(self.plan_format):
                raise
            notes = (*job.inputs.notes, Caution(f"{error} That takes a new run."))
            return replace(job, inputs=replace(job.inputs, notes=notes))
        return job

    def with_options(self, recipe: str | None, options: Mapping[str, Any]) -> Job:
        try:
            job = self.with_settings(choose_settings(self.opened, recipe, options))
        except NoisyNetworkError:
            if recipe or {"method", "predictor", "claims"} & options.keys():
                raise
            # No fixed function can be drawn from it, but fresh weights can be certified.
            return self.with_options(None, {**options, "method": "pac-bayes"})
        if "passes" in options and job.certifies_one_draw:
            raise unused_passes()
        return job

    def as_it_began(self, begun: Plan, options: Mapping[str, Any]) -> Job:
        """An earlier release gave the same options other defaults, or another meaning."""
        options = dict(options)
        if "prior" in options:
            options["prior"], scale = parse_prior(options["prior"])
            options |= {} if scale is None else {"prior_scale": scale}
        stored = Settings.from_dict(begun.get("settings", {})).to_dict()
        settings = Settings.from_dict(migrations.settings_to_resume(stored, options))
        # The folder has only the name of the user's code, which must be passed again to run.
        net = passed_again("net", settings.net, _own_code(options.get("net")))
        prior = passed_again("prior", settings.prior, _own_code(options.get("prior")))
        return self.with_settings(replace(settings, net=net, prior=prior))


def _own_code(spec: str | None) -> str | None:
    return spec if spec and is_user_code(spec) else None


def _keep_quiet(sentence: str) -> None:
    pass


def _begun_plan(target: RunFolder, overwrite: bool, resume: bool) -> Plan | None:
    """That of the run that is continued, if one is."""
    target.check_writable(overwrite=overwrite, resume=resume)
    is_continued = resume and (target.is_interrupted or (target.has_result and not overwrite))
    return target.stored_plan() if is_continued else None


def _begin(target: RunFolder, plan: Plan, overwrite: bool, resume: bool, tell: Tell) -> bool:
    """Whether anything is left to do."""
    if resume and target.is_interrupted:
        target.check_same_plan(plan)
        target.remove_temporaries()
        tell("Resuming from the last checkpoint.")
    elif target.has_result and not overwrite:
        target.check(reports=True)
        target.check_same_plan(plan)
        target.remove_temporaries()
        target.remove_checkpoints()  # A kill may have come in the middle of that.
        tell("This run had already finished.")
        return False
    else:
        target.begin(plan)
    return True


def _store(target: RunFolder, plan: Plan, model: CertifiedModel) -> None:
    target.clear_result()
    save(model.bnn, target.path / folder.MODEL, overwrite=True)
    write_json(target.path / folder.ENCODER, description.stored_encoder(model.encoder, target.path))
    for name, certificate in model.proven.items():
        write_json(target.path / folder.certificate_file(name), certificate.to_dict())
    network = model.proven[None].network
    if network is not None:
        tensors = plain_copies(network.state_dict())
        write_bytes(target.path / folder.NETWORK, as_safetensors(tensors))
    write_json(target.path / folder.PLAN, plan)
    target.seal()


def _report_again(target: RunFolder, job: Job, reports: bool, clock: _Clock) -> None:
    """From the stored model, whose files stay as they are."""
    settings = job.settings
    model = open_run(target.path, net=_own_code(settings.net), prior=_own_code(settings.prior))
    split = migrations.split_as_certified(job.inputs.split, model.proven[None].format)
    job = replace(job, inputs=replace(job.inputs, split=split))
    _report(target, model.plan, job, model, None, reports, clock)


def _report(
    target: RunFolder,
    plan: Plan,
    job: Job,
    model: CertifiedModel,
    history: pd.DataFrame | None,
    reports: bool,
    clock: _Clock,
) -> None:
    seconds = {"to_certificate": time.perf_counter() - clock.wall}
    counted = model.proven[None].proof.counted(job.inputs.split)
    job = replace(job, inputs=replace(job.inputs, split=counted))
    summary = reporting.summarise(plan, job, model)
    if history is not None:
        write_csv(target.path / folder.HISTORY, history)
    if reports:
        update = history if job.settings.updates else None
        summary |= reporting.write_reports(target.path, plan, job.inputs, model, update)
    seconds["wall"] = time.perf_counter() - clock.wall
    seconds["cpu"] = time.process_time() - clock.cpu
    write_json(target.path / folder.SUMMARY, summary | {"seconds": seconds})
    target.seal()
    target.remove_checkpoints()
