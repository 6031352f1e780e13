"""The command `python -m studies`."""

import argparse
import inspect
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from pyro_pacbnn.errors import UsageError
from pyro_pacbnn.workflow.user_code import import_object
from studies import STUDIES
from studies.runner.cells import Cache, Cell
from studies.runner.comparison import side_by_side
from studies.runner.execution import compute, log
from studies.runner.page import write_page
from studies.runner.presets import ARMS, PRESETS, OwnPrior, Preset

HERE = Path(__file__).parents[1]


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
    add("--prior", metavar="FILE.py:FUNCTION", help="run with this prior too, and compare")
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
        prior = OwnPrior.read(options.prior) if options.prior else None
    except UsageError as error:
        parser.error(str(error))
    preset = Preset(options.preset, options.seed, options.arm, prior)
    if prior:
        unmoved = [name for name, study in chosen.items() if not _has_prior(study, preset)]
        if unmoved and options.names:
            parser.error(f"--prior does not apply to {unmoved[0]}, whose priors are its subject")
        chosen = {name: study for name, study in chosen.items() if name not in unmoved}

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


def _plans(study: ModuleType, preset: Preset) -> dict[Preset, Mapping[Any, Cell]]:
    """The study's cells under its usual prior, and then under the user's if there is one."""
    return {each: study.cells(each) for each in (replace(preset, prior=None), preset)}


def _has_prior(study: ModuleType, preset: Preset) -> bool:
    usual, own = ({cell.key for cell in plan.values()} for plan in _plans(study, preset).values())
    return usual != own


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
    cells = [cell for both in plans.values() for plan in both.values() for cell in plan.values()]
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
    parts, *own = (
        [*study.report(each, {label: cache.load(c) for label, c in plan.items() if c in cache})]
        for each, plan in plans.items()
    )
    session = f"studies -- {name}" if name.endswith(".py") else f'"study({name})" --'
    write_page(
        folder,
        opening=f"# Study: {name}\n\n{inspect.getdoc(study) or ''}\n\n"
        f"Written by `nox -s {session} {preset.options}`. "
        f"The `{preset.name}` preset is {PRESETS[preset.name]}.",
        stamp=f"Preset `{preset.name}`, seed {preset.seed}.",
        parts=[*side_by_side(parts, own[0], preset.prior.name)] if preset.prior else parts,
        closing="\n\n".join(closing),
    )
    log.info("%s: %d of %d cells, in %s", name, finished, len(planned), folder / "README.md")


def _with_needs(cells: Sequence[Cell]) -> dict[str, Cell]:
    found = {cell.key: cell for cell in cells}
    for cell in cells:
        found |= _with_needs(list(cell.needs.values()))
    return found
