"""Give one file to the monitor of a folder, and draw its evidence."""

import io
from pathlib import Path
from typing import Any

from pyro_pacbnn._files import write_bytes
from pyro_pacbnn._records import from_stored
from pyro_pacbnn.certificates.monitoring.monitor import Monitor
from pyro_pacbnn.errors import CertificateError, DataError
from pyro_pacbnn.monitor_files.new_rows import NewRows
from pyro_pacbnn.runs import folder
from pyro_pacbnn.runs.folder import RunFolder
from pyro_pacbnn.runs.stored import StoredRun, open_run
from pyro_pacbnn.runs.verification import inputs_again
from pyro_pacbnn.saving.loading import load_certificate
from pyro_pacbnn.score_files.settings import ScoreSettings
from pyro_pacbnn.score_files.stored import scored_again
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
    stored = None if run.holds_scores else open_run(run.path, **own_code)
    certificate = load_certificate(run.path) if stored is None else stored.certificate()
    plan = run.read(folder.PLAN)
    certified = ReadOptions.from_dict(plan["data"]["options"])
    rows = NewRows(certificate, certified, plan["settings"].get("group"))
    path = run.path / STATE_FOLDER if state is None else Path(state).expanduser()
    monitor = Monitor(certificate, false_alarm, path=path)
    if file is None:
        return monitor, []
    if rows.group is not None and not monitor.batches:  # From then on its state has them.
        original = _certified_data(run, stored, data)
        cells = read_table(original, [rows.group], certified).find(rows.group)
        known = cells.strings(cells.filled)
        monitor = Monitor(certificate, false_alarm, path=path, known_subjects=known)
    source = Path(file).expanduser()
    stamp = f"{source.name}, {source.stat().st_mtime_ns}" if source.exists() else None
    monitor.take(rows.parts(source, options, monitor.watchlist), batch, stamp)
    _draw(monitor, path / PLOT)
    return monitor, [*rows.notes, f"The plot of the evidence is {path / PLOT}."]


def _certified_data(run: RunFolder, stored: StoredRun | None, given: str | None) -> Path:
    """It must be unchanged: the subjects of rows that were added since would never count."""
    plan = run.read(folder.PLAN)
    path = Path(given or run.path / plan["data"]["path"]).expanduser()
    need = f"The claims are about new subjects, so the certified ones must be known. {path.name}"
    way_out = f"Pass the certified data once, with {setting('data', 'FILE')}."
    if not path.exists():
        raise DataError(f"{need} is no longer where it was. {way_out}")
    try:
        if stored is None:
            settings = from_stored(ScoreSettings, plan["settings"], folder.PLAN)
            scored_again(plan, settings, run.path, str(path))
        else:
            inputs_again(stored, run.path, str(path))
    except CertificateError as error:
        raise DataError(f"{need} is not the data that was certified. {way_out}") from error
    return path


def _draw(monitor: Monitor, path: Path) -> None:
    from matplotlib.figure import Figure

    from pyro_pacbnn.report import plots

    figure = Figure(figsize=(7, 4), layout="constrained")
    plots.evidence(monitor, ax=figure.subplots())
    drawn = io.BytesIO()
    figure.savefig(drawn, format="png", dpi=150)
    write_bytes(path, drawn.getvalue())
