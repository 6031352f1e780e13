"""The command `python -m studies`."""

import argparse
import inspect
import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from pyro_pacbnn.cli.flags import Flags
from pyro_pacbnn.errors import UsageError
from pyro_pacbnn.vocabulary import Vocabulary, speaking
from pyro_pacbnn.workflow.user_code import import_object
from studies import STUDIES
from studies.runner.cells import Cache, Cell
from studies.runner.comparison import side_by_side
from studies.runner.execution import compute, log
from studies.runner.own import OwnData, OwnGuide, OwnNet, OwnPrior
from studies.runner.page import Part, write_page
from studies.runner.presets import ARMS, PRESETS, Preset

HERE = Path(__file__).parents[1]


class _Options(Vocabulary):
    """Of the settings that the library's messages name, a study takes only some."""

    def name(self, setting: str) -> str:
        return self.given(setting, True)

    def given(self, setting: str, value: object) -> str:
        option = Flags().given(setting, value)
        return option if self.offers(setting) else f"{option} (in `pacbnn run` only)"

    def offers(self, setting: str) -> bool:
        return setting in ("prior", "data", "target", "net", "guide")


@speaking(_Options())
def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m studies", description="Run studies.")
    add = parser.add_argument
    add(
        "names",
        nargs="*",
        metavar="STUDY",
        help=f"FILE.py, or any of {', '.join(STUDIES)}; default: all of those",
    )
    add("--preset", choices=PRESETS, default="cpu", help="default: cpu")
    add("--seed", type=int, default=0)
    add("--arm", choices=ARMS, default=ARMS[0], help="how the paper's networks are trained")
    add(
        "--prior",
        action="append",
        default=[],
        help="FILE.py:FUNCTION, or one such as laplace:0.1, to compare with; may be repeated",
    )
    add("--data", help="a named set, a file or a folder of images, in place of the study's data")
    add("--target", metavar="COLUMN", help="the column of --data to predict")
    add("--net", help="FILE.py:FACTORY, or one such as mlp:100,100")
    add("--guide", help="FILE.py:FUNCTION, mean-field, auto-normal or mixture")
    add("--scheduler", metavar="ADDRESS", help="run cells on this Dask cluster")
    add("--cached-only", action="store_true", help="compute nothing; write what is finished")
    add("--keep-stale", action="store_true", help="reuse cells that other code computed")
    add("--cache", type=Path, default=HERE / ".cache", help="default: studies/.cache")
    add("--out", type=Path, help="default: results/PRESET, in studies/ or beside your FILE.py")
    options = parser.parse_args(arguments)
    own_files = [Path(name) for name in options.names if name.endswith(".py")]
    if own_files and options.scheduler:
        parser.error("a cluster's workers find a study only in studies/: move your file there")

    try:
        chosen = {Path(name).name: _study(name) for name in options.names or STUDIES}
        preset = _preset(options)
        refusals = {name: _refusal(study, preset) for name, study in chosen.items()}
    except ValueError as error:  # Each error of the command is one.
        parser.error(str(error))
    for name, refusal in refusals.items():
        if refusal and options.names:
            parser.error(f"{refusal} to {name}")
    chosen = {name: study for name, study in chosen.items() if not refusals[name]}

    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    log.setLevel(logging.INFO)
    succeeded = run(
        chosen,
        preset,
        cache=Cache(options.cache, options.keep_stale),
        out=options.out or (own_files[0].parent if own_files else HERE) / "results" / preset.folder,
        scheduler=options.scheduler,
        cached_only=options.cached_only,
    )
    return 0 if succeeded else 1


def _study(name: str) -> ModuleType:
    if name in STUDIES:
        return import_module(f"studies.{name.replace('-', '_')}")
    if not name.endswith(".py"):
        raise UsageError(f"unknown study {name!r}: pass a FILE.py, or one of {', '.join(STUDIES)}")
    module = inspect.getmodule(import_object(f"{name}:cells", "the study"))
    if module is None or not hasattr(module, "report"):
        raise UsageError(f"the study: {name} defines no 'report'.")
    return module


def _preset(options: argparse.Namespace) -> Preset:
    if options.target and not options.data:
        raise UsageError("--target names a column of --data")
    priors = tuple(dict.fromkeys(map(OwnPrior.read, options.prior)))
    if len({prior.name for prior in priors}) < len(priors):
        raise UsageError("two priors have the same file name and function: rename one")
    return Preset(
        options.preset,
        options.seed,
        options.arm,
        priors,
        data=options.data and OwnData.read(options.data, options.target),
        net=options.net and OwnNet.read(options.net),
        guide=options.guide and OwnGuide.read(options.guide),
    )


def _plans(study: ModuleType, preset: Preset) -> dict[Preset, Mapping[Any, Cell]]:
    """The study's cells under its usual prior, and under each of the user's that changes them."""
    usual = study.cells(preset)
    variants = (replace(preset, prior=prior) for prior in preset.priors)
    plans = {each: study.cells(each) for each in variants}
    return {preset: usual} | {
        each: plan for each, plan in plans.items() if _keys([plan]) != _keys([usual])
    }


def _keys(plans: Iterable[Mapping[Any, Cell]]) -> set[str]:
    return {cell.key for plan in plans for cell in plan.values()}


def _refusal(study: ModuleType, preset: Preset) -> str | None:
    """An option that changes no cell would go unheeded, so it is refused."""
    try:
        planned = _keys(_plans(study, preset).values())
    except UsageError as error:
        return str(error)
    for option, other in preset.without_each_option().items():
        # A study may have a quick preset only for the user's data, say.
        with suppress(UsageError):
            if _keys(_plans(study, other).values()) == planned:
                return f"{option} does not apply"
    return None


def run(
    studies: Mapping[str, ModuleType],
    preset: Preset,
    *,
    cache: Cache,
    out: Path,
    scheduler: str | None = None,
    cached_only: bool = False,
) -> bool:
    """Compute the studies' cells and write a page for each. False if anything failed."""
    plans = {name: _plans(study, preset) for name, study in studies.items()}
    cells = [cell for each in plans.values() for plan in each.values() for cell in plan.values()]
    errors = {} if cached_only else compute(cells, cache, scheduler)
    succeeded = not errors
    for name, study in studies.items():
        try:
            _write(name, study, plans[name], preset, cache, errors, out / name.removesuffix(".py"))
        except Exception:
            log.exception("%s: the page could not be written; its cells stay cached", name)
            succeeded = False
    return succeeded


def _write(
    name: str,
    study: ModuleType,
    plans: Mapping[Preset, Mapping[Any, Cell]],
    preset: Preset,
    cache: Cache,
    errors: Mapping[str, str],
    folder: Path,
) -> None:
    planned = {cell.key: (label, cell) for plan in plans.values() for label, cell in plan.items()}
    finished = sum(cell in cache for _, cell in planned.values())
    if not finished:
        log.warning("%s: no cell has finished, so %s is left as it is", name, folder)
        return
    used = _with_needs([cell for _, cell in planned.values()]).values()
    closing = [
        f"{finished} of {len(planned)} cells finished. They took "
        f"{sum(map(cache.seconds, used)):,.0f} s of processor time, with any that other studies "
        "share."
    ]
    if stale := sum(map(cache.is_stale, used)):
        closing.append(f"{stale} of the {len(used)} cells behind them come from earlier code.")
    closing += [
        f"Failed: {label}: {' '.join(errors[key].split())}"
        for key, (label, _) in planned.items()
        if key in errors
    ]

    def parts_of(each: Preset) -> list[Part]:
        results = {label: cache.load(c) for label, c in plans[each].items() if c in cache}
        return [*study.report(each, results)]

    parts = parts_of(preset)
    if own := {each.prior.name: parts_of(each) for each in plans if each.prior}:
        parts = [*side_by_side(parts, own)]
    session = f"studies -- {name}" if name.endswith(".py") else f'"study({name})" --'
    write_page(
        folder,
        opening=f"# Study: {name}\n\n{inspect.getdoc(study) or ''}\n\n"
        f"Written by `nox -s {session} {preset.options}`. "
        f"The `{preset.name}` preset is {PRESETS[preset.name]}.",
        stamp=f"Preset `{preset.name}`, seed {preset.seed}.",
        parts=parts,
        closing="\n\n".join(closing),
    )
    log.info("%s: %d of %d cells, in %s", name, finished, len(planned), folder / "README.md")


def _with_needs(cells: Sequence[Cell]) -> dict[str, Cell]:
    found = {cell.key: cell for cell in cells}
    for cell in cells:
        found |= _with_needs(list(cell.needs.values()))
    return found
