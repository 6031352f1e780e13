"""Give one file to the monitor of a folder, and draw its evidence."""

import io
from pathlib import Path
from typing import Any

import numpy as np

from pyro_pacbnn._files import write_bytes
from pyro_pacbnn.certificates.monitoring.monitor import Monitor
from pyro_pacbnn.errors import DataError
from pyro_pacbnn.monitor_files.new_rows import NewRows
from pyro_pacbnn.runs import folder
from pyro_pacbnn.runs.folder import RunFolder
from pyro_pacbnn.runs.stored import open_run
from pyro_pacbnn.saving.loading import load_certificate
from pyro_pacbnn.tables.read.options import ReadOptions
from pyro_pacbnn.tables.sources import read_table
from pyro_pacbnn.vocabulary import setting

STATE_FOLDER = "monitor"
PLOT = "evidence.png"


def watch_file(
    home: str | Path,
    file: str | Path | None,
    options: ReadOptions,
    *,
    state: str | Path | None = None,
    false_alarm: float | None = None,
    batch: str | None = None,
    data: str | None = None,
    **own_code: Any,
) -> tuple[Monitor, list[str]]:
    """The folder's monitor once it has taken `file`, and notes for the user.

    Args:
        home: A folder of `pacbnn run` or `pacbnn certify`.
        file: The new rows. Without any, the monitor is only opened.
        options: How to read them.
        state: The monitor's own folder. By default it lies inside `home`, outside its manifest.
        false_alarm: As in `Monitor`.
        batch: A name for these rows.
        data: Where the certified data is now, for the ids of its subjects.
        own_code: `net`, `prior` and `backbone`, as in `load_run`.
    """
    run = RunFolder(home)
    if run.holds_scores:
        certificate = load_certificate(run.path)
    else:
        certificate = open_run(run.path, **own_code).certificate()
    plan = run.read(folder.PLAN)
    certified = ReadOptions.from_dict(plan["data"]["options"])
    rows = NewRows(certificate, certified, plan["settings"].get("group"))
    path = run.path / STATE_FOLDER if state is None else Path(state).expanduser()
    monitor = Monitor(certificate, false_alarm, path=path)
    if file is None:
        return monitor, []
    if rows.group is not None and not monitor.batches:  # From then on its state has them.
        original = Path(data or run.path / plan["data"]["path"]).expanduser()
        known = _subjects_in(original, rows.group, certified)
        monitor = Monitor(certificate, false_alarm, path=path, known_subjects=known)
    source = Path(file).expanduser()
    stamp = f"{source.name}, {source.stat().st_mtime_ns}" if source.exists() else None
    monitor.take(rows.parts(source, options, monitor.watchlist), batch, stamp)
    _draw(monitor, path / PLOT)
    return monitor, [*rows.notes, f"The plot of the evidence is {path / PLOT}."]


def _subjects_in(path: Path, column: str, options: ReadOptions) -> np.ndarray:
    if not path.exists():
        raise DataError(
            f"The claims are about new subjects, and {path.name}, which lists the certified ones, "
            f"is no longer where it was. Pass it once with {setting('data', 'FILE')}."
        )
    cells = read_table(path, [column], options).find(column)
    return np.array(cells.strings(cells.filled), dtype=object)


def _draw(monitor: Monitor, path: Path) -> None:
    from matplotlib.figure import Figure

    from pyro_pacbnn.report import plots

    figure = Figure(figsize=(7, 4), layout="constrained")
    plots.evidence(monitor, ax=figure.subplots())
    drawn = io.BytesIO()
    figure.savefig(drawn, format="png", dpi=150)
    write_bytes(path, drawn.getvalue())
