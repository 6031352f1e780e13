"""The commands and their options."""

import sys
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer

from pyro_pacbnn import __version__
from pyro_pacbnn.cli import options as shared
from pyro_pacbnn.cli.options import option
from pyro_pacbnn.cli.terminal import one_line_errors, say, say_certified, summary_text

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)

Text = str | None
Count = int | None
Number = float | None
Columns = list[str] | None

Group = Annotated[Text, option("The subject's id, if rows share subjects.", "COLUMN")]
Time = Annotated[
    Text, option("Each row's time, or row-order, for a series: count a later period.", "COLUMN")
]
Distinct = Annotated[bool, option("Keep one of each set of equal rows.", None, "--distinct")]
Independent = Annotated[
    bool,
    option("Vouch that the rows are independent, and skip their check.", None, "--independent"),
]

_DATA = (
    "A table (CSV, TSV, Excel, Parquet), an .npz file, a folder with a subfolder of images per "
    "class, or one of digits, diabetes, mnist, mnist-binary, fashion-mnist, cifar10, svhn, "
    "boston, sst2."
)
_PRIOR = (
    "split (the default: trained on part of the data), gaussian, zero-gaussian, scale-mixture, "
    "laplace, student-t or horseshoe, each with an optional :SCALE; learned; or file.py:function."
)
_CLAIM = (
    "Also prove recall:CLASS, precision:CLASS, f1:CLASS, auc:CLASS, answered-error, or "
    "cost:TRUE/PREDICTED=10,... A target follows =, as in recall:ill=0.9 or coverage=0.95. "
    "by:COLUMN:CLAIM proves error, a recall, a precision or a coverage in each group, and "
    "gap:COLUMN:CLAIM its largest gap. In a run, no-automatic drops a rare class's own "
    "claims. Repeatable."
)
_BACKBONE = (
    "A frozen pretrained network that reads the images or the text: a model on the Hugging Face "
    "Hub such as facebook/dinov2-small, one of timm, or a folder. --text has a default."
)
_METHOD = (
    "holdout (the default) trains on one part of the rows and counts errors on the other. "
    "pac-bayes learns from the counted rows too, and pays for that."
)
_TEST_FRACTION = "A share to set aside for testing. Default: none, or 0.2 under pac-bayes."
_PREDICTOR = "ensemble (the default), gibbs for fresh weights each time, or draw for one network."
_SCORES = (
    "The system's column: a score (with --positive), predicted labels or predicted numbers. For a "
    "score of each class, repeat it as CLASS=COLUMN, or with names such as prob_ill."
)
_THRESHOLD = "The least score at which the system predicts that class. Default: 0.5, unless --raw."
_FALLBACK = "The score or label that the system acts on where it has none. Default: refuse gaps."
_TRANSFORM = (
    "Regression: auto learns a skewed target on a logarithmic scale, and predicts its median. none "
    "predicts means. Default: auto, or none with --cap or --range."
)
_SETTINGS = (
    *("net", "prior", "fraction", "test_fraction", "epochs", "prior_epochs", "batch_size", "lr"),
    *("objective", "predictor", "delta", "passes", "choices", "smoothing", "tolerance", "cap"),
    *("target_range", "transform", "seed", "group", "time", "backbone", "precision", "method"),
)
ALARM = 3
_OF_A_NETWORK = ("threshold", "level", "draws", "seed", "net", "prior", "backbone")


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"pacbnn {__version__}")
        raise typer.Exit


@app.callback()
def pacbnn(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Prove a bound on the error of a Bayesian neural network, or of a system that you have."""


@app.command()
def run(
    context: typer.Context,
    data: Annotated[str, typer.Argument(help=_DATA, metavar="DATA", show_default=False)],
    target: Annotated[Text, option("The column to predict.", "COLUMN")] = None,
    out: Annotated[Text, option("The run folder. Default: runs/NAME.", "DIR")] = None,
    overwrite: Annotated[bool, option("Replace the run in DIR.", None, "--overwrite")] = False,
    resume: Annotated[bool, option("Continue an unfinished run.", None, "--resume")] = False,
    claim: Annotated[Columns, option(_CLAIM, "SPEC")] = None,
    group: Group = None,
    time: Time = None,
    distinct: Distinct = False,
    independent: Independent = False,
    method: Annotated[Text, option(_METHOD, "NAME")] = None,
    recipe: Annotated[Text, option("Named settings for a named data set.", "NAME")] = None,
    net: Annotated[
        Text,
        option(
            "committee (the default for a table), table, linear, mlp:100,100, cnn, bn-cnn:32, "
            "norm-cnn or file.py:factory.",
            "SPEC",
        ),
    ] = None,
    backbone: Annotated[Text, option(_BACKBONE, "NAME")] = None,
    text: Annotated[Columns, option("Read as sentences. Repeatable.", "COLUMN")] = None,
    prior: Annotated[Text, option(_PRIOR, "SPEC")] = None,
    fraction: Annotated[Number, option("The first part's share of the rows.", "SHARE")] = None,
    test_fraction: Annotated[Number, option(_TEST_FRACTION, "SHARE")] = None,
    epochs: Annotated[
        Count, option("Epochs of training; under pac-bayes, of the update.", "N")
    ] = None,
    prior_epochs: Annotated[Count, option("Epochs on the first part of the rows.", "N")] = None,
    batch_size: Annotated[Count, option("That training's batch size.", "N")] = None,
    lr: Annotated[Number, option("That training's learning rate.", "RATE")] = None,
    objective: Annotated[Text, option("certificate (the default) or elbo.", "NAME")] = None,
    predictor: Annotated[Text, option(_PREDICTOR, "NAME")] = None,
    delta: Annotated[Number, option("The chance that the bound fails. Default: 0.05.", "P")] = None,
    passes: Annotated[Count, option("Monte Carlo passes over the data.", "N")] = None,
    choices: Annotated[
        Count, option("Pay for picking these options, or the seed, from a grid of N.", "N")
    ] = None,
    nll: Annotated[bool, option("Also certify the smoothed NLL.", None, "--nll")] = False,
    smoothing: Annotated[Number, option("Its least probability. Default: 1e-4.", "EPS")] = None,
    tolerance: shared.Tolerance = None,
    cap: shared.Cap = None,
    target_range: shared.TargetRange = None,
    transform: Annotated[Text, option(_TRANSFORM, "auto|none")] = None,
    seed: Annotated[Count, option("Default: 0.", "N")] = None,
    device: Annotated[str, option("auto (the default), cpu or cuda.", "DEVICE")] = "auto",
    precision: Annotated[
        Text, option("Of training: float32 (the default) or bfloat16.", "TYPE")
    ] = None,
    reports: Annotated[
        bool, option("Add the paper's estimate, posterior.nc and report.html (the default).")
    ] = True,
    task: Annotated[Text, option("classification or regression. Inferred.", "NAME")] = None,
    drop: Annotated[Columns, option("Leave a column out. Repeatable.", "COLUMN")] = None,
    categorical: Annotated[Columns, option("Read as categories. Repeatable.", "COLUMN")] = None,
    numeric: Annotated[Columns, option("Read as numbers. Repeatable.", "COLUMN")] = None,
    exact_labels: shared.ExactLabels = False,
    merge_labels: shared.MergeLabels = False,
    image_size: Annotated[Count, option("Resize images to N by N pixels.", "N")] = None,
    delimiter: shared.Delimiter = None,
    decimal: shared.Decimal = None,
    encoding: shared.Encoding = None,
    header: shared.Header = None,
    sheet: shared.Sheet = None,
    missing: shared.Missing = None,
    not_missing: shared.NotMissing = None,
    date_order: shared.DateOrder = None,
) -> None:
    """Train on DATA, certify, and write a run folder."""
    changes = {name: context.params[name] for name in _SETTINGS if context.params[name] is not None}
    changes |= {name: True for name in ("distinct", "independent") if context.params[name]}
    if nll:
        changes["further_losses"] = ("nll",)
    if claim:
        changes["claims"] = tuple(claim)
    if out is None:
        name = Path(data).expanduser().resolve().stem
        out = str(Path("runs", f"{name}-{recipe}" if recipe else name))
    with one_line_errors(interrupted="Interrupted. Repeat the command with --resume to continue."):
        from pyro_pacbnn.runs import pipeline

        summary = pipeline.run(
            data,
            out,
            recipe=recipe,
            options=changes,
            read_options=_read_options(context.params),
            overwrite=overwrite,
            resume=resume,
            reports=reports,
            device=device,
            progress=sys.stderr.isatty(),
            tell=say,
        )
        if summary is not None:
            typer.echo(summary_text(summary, Path(out)))


@app.command()
def certify(
    context: typer.Context,
    file: Annotated[
        str, typer.Argument(help="A table (CSV, TSV, Excel, Parquet).", metavar="FILE")
    ],
    scores: Annotated[list[str], option(_SCORES, "COLUMN")],
    target: Annotated[Text, option("The column with the true values.", "COLUMN")] = None,
    positive: Annotated[Text, option("The class that a high score stands for.", "CLASS")] = None,
    threshold: Annotated[Number, option(_THRESHOLD, "T")] = None,
    raw: Annotated[bool, option("The scores are no probabilities.", None, "--raw")] = False,
    fallback: Annotated[Text, option(_FALLBACK, "VALUE")] = None,
    claim: Annotated[Columns, option(_CLAIM, "SPEC")] = None,
    group: Group = None,
    time: Time = None,
    distinct: Distinct = False,
    independent: Independent = False,
    tolerance: shared.Tolerance = None,
    cap: shared.Cap = None,
    target_range: shared.TargetRange = None,
    delta: Annotated[float, option("The chance that the bound fails. Default: 0.05.", "P")] = 0.05,
    choices: Annotated[
        int, option("Pay for picking the system, or these options, from N on these rows.", "N")
    ] = 1,
    seed: Annotated[int, option("Default: 0.", "N")] = 0,
    out: Annotated[Text, option("The folder to write. Default: runs/NAME-scores.", "DIR")] = None,
    overwrite: Annotated[bool, option("Replace the run in DIR.", None, "--overwrite")] = False,
    task: Annotated[Text, option("classification or regression. Inferred.", "NAME")] = None,
    exact_labels: shared.ExactLabels = False,
    merge_labels: shared.MergeLabels = False,
    delimiter: shared.Delimiter = None,
    decimal: shared.Decimal = None,
    encoding: shared.Encoding = None,
    header: shared.Header = None,
    sheet: shared.Sheet = None,
    missing: shared.Missing = None,
    not_missing: shared.NotMissing = None,
    date_order: shared.DateOrder = None,
) -> None:
    """Certify another system from its scores in FILE.

    The certificate records your word that the system has never seen these rows: not in training,
    and not in the choice of its model or its threshold.
    """
    out = out or str(Path("runs", f"{Path(file).stem}-scores"))
    with one_line_errors():
        from pyro_pacbnn.score_files.certifying import certify_file
        from pyro_pacbnn.score_files.settings import ScoreSettings

        settings = ScoreSettings(
            scores=tuple(scores),
            positive=positive,
            threshold=threshold,
            raw=raw,
            fallback=fallback,
            claims=tuple(claim or ()),
            group=group,
            time=time,
            distinct=distinct,
            independent=independent,
            tolerance=tolerance,
            cap=cap,
            target_range=target_range,
            delta=delta,
            choices=choices,
            seed=seed,
        )
        certificate, thresholds = certify_file(
            file, out, settings, _read_options(context.params), overwrite=overwrite, tell=say
        )
        say_certified(str(certificate), thresholds.sentences, Path(out))


@app.command()
def predict(
    context: typer.Context,
    folder: shared.Folder,
    file: Annotated[str, typer.Argument(help="The new examples, or new scores.", metavar="FILE")],
    out: Annotated[Text, option("A .csv or .parquet file. Default: the terminal.", "FILE")] = None,
    overwrite: Annotated[bool, option("Replace that file.", None, "--overwrite")] = False,
    threshold: Annotated[
        Number,
        option(
            "Add the column dont_know, which also flags a top probability below T, or a standard "
            "deviation above it. It does not change the certified column answered.",
            "T",
        ),
    ] = None,
    level: Annotated[Number, option("Of a regression's interval. Default: 0.9.", "P")] = None,
    draws: Annotated[
        int, option("Networks to draw, if the run has no ensemble. Default: 20.", "N")
    ] = 20,
    seed: Annotated[int, option("Default: 0.", "N")] = 0,
    net: shared.OwnNet = None,
    prior: shared.OwnPrior = None,
    backbone: shared.MovedBackbone = None,
    delimiter: shared.Delimiter = None,
    decimal: shared.Decimal = None,
    encoding: shared.Encoding = None,
    header: shared.Header = None,
    sheet: shared.Sheet = None,
    missing: shared.Missing = None,
    not_missing: shared.NotMissing = None,
    date_order: shared.DateOrder = None,
) -> None:
    """Predict the examples in FILE, with their uncertainty, as CSV or Parquet."""
    with one_line_errors():
        destination = None if out is None else Path(out).expanduser()
        if destination is not None:
            _check_destination(destination, Path(file).expanduser(), overwrite)
        from pyro_pacbnn.runs.prediction import FilePredictions
        from pyro_pacbnn.runs.stored import open_run
        from pyro_pacbnn.score_files.stored import ScoreDecisions
        from pyro_pacbnn.tables.read.writing import csv_parts, write_parts

        predictions: FilePredictions | ScoreDecisions
        if _holds_scores(folder, context):
            predictions = ScoreDecisions(folder, file, _read_options(context.params))
        else:
            predictions = FilePredictions(
                open_run(folder, net=net, prior=prior, backbone=backbone),
                file,
                _read_options(context.params),
                draws=draws,
                threshold=threshold,
                level=level,
                seed=seed,
            )
        if destination is None:
            for text in csv_parts(predictions):
                typer.echo(text, nl=False)
        else:
            write_parts(destination, predictions)
        for sentence in predictions.remarks(out):
            say(sentence, err=True)


@app.command()
def monitor(
    context: typer.Context,
    folder: shared.Folder,
    file: Annotated[
        Text, typer.Argument(help="New rows. Without any, show the state.", metavar="FILE")
    ] = None,
    false_alarm: Annotated[
        Number, option("The chance of ever raising a false alarm. Default: 0.05.", "P")
    ] = None,
    state: Annotated[Text, option("Where the state is kept. Default: DIR/monitor.", "DIR")] = None,
    batch: Annotated[Text, option("A name for these rows, if they are very few.", "NAME")] = None,
    data: Annotated[Text, option("The run's data, if it has subjects and moved.", "FILE")] = None,
    net: shared.OwnNet = None,
    prior: shared.OwnPrior = None,
    backbone: shared.MovedBackbone = None,
    delimiter: shared.Delimiter = None,
    decimal: shared.Decimal = None,
    encoding: shared.Encoding = None,
    header: shared.Header = None,
    sheet: shared.Sheet = None,
    missing: shared.Missing = None,
    not_missing: shared.NotMissing = None,
    date_order: shared.DateOrder = None,
) -> None:
    """Test the claims in DIR on newly labelled rows. The exit status is 3 after an alarm.

    The rows must be labelled at random: complaints alone are no sample. A file that is sent twice
    counts once. Without labels, the shares of unfamiliar and declined rows are measured.
    """
    with one_line_errors():
        from pyro_pacbnn.monitor_files.watching import watch_file

        _holds_scores(folder, context)
        watcher, notes = watch_file(
            folder,
            file,
            _read_options(context.params),
            state=state,
            false_alarm=false_alarm,
            batch=batch,
            data=data,
            net=net,
            prior=prior,
            backbone=backbone,
        )
        for line in (*str(watcher).splitlines(), *notes):
            say(line)
    if watcher.alarms:
        raise typer.Exit(ALARM)


@app.command()
def export(folder: shared.Folder, net: shared.OwnNet = None, prior: shared.OwnPrior = None) -> None:
    """Write the certified function as ONNX, beside a description of its inputs."""
    with one_line_errors():
        from pyro_pacbnn.runs.export import export_run

        model, description = export_run(folder, net=net, prior=prior)
        say(f"Wrote {model}. {description.name} describes its inputs and outputs.")


@app.command()
def verify(
    context: typer.Context,
    folder: shared.Folder,
    data: Annotated[Text, option("The run's data, if it has moved.", "FILE")] = None,
    no_data: Annotated[bool, option("Skip the empirical risk.", None, "--no-data")] = False,
    net: shared.OwnNet = None,
    prior: shared.OwnPrior = None,
    backbone: shared.MovedBackbone = None,
) -> None:
    """Recompute a run's certificate from its model and its data."""
    with one_line_errors():
        if data and no_data:
            raise ValueError("Give --data or --no-data, not both.")
        from pyro_pacbnn.runs.verification import verify_run
        from pyro_pacbnn.score_files.stored import verify_folder

        if _holds_scores(folder, context):
            verified = verify_folder(folder, data=data, use_data=not no_data)
        else:
            verified = verify_run(
                folder, data=data, use_data=not no_data, net=net, prior=prior, backbone=backbone
            )
        for sentence in (*(f"ok: {check}" for check in verified.checks), *verified.notes):
            say(sentence)
        first, *others = verified.statements
        for statement in (f"Verified. {first}", *others):
            say(statement)
        for caution in verified.cautions:
            say(f"Caution: {caution}")


def _holds_scores(folder: str, context: typer.Context) -> bool:
    """Whether `certify` wrote the folder, which then refuses the options for a network."""
    from pyro_pacbnn.runs.folder import RunFolder

    if not RunFolder(folder).holds_scores:
        return False
    for parameter in context.command.params:
        is_given = context.params[str(parameter.name)] != parameter.default
        if parameter.name in _OF_A_NETWORK and is_given:
            raise ValueError(
                f"--{parameter.name} does not apply: {folder} certifies another system's scores."
            )
    return True


def _read_options(parameters: dict[str, Any]) -> Any:
    from pyro_pacbnn.data.files import ReadOptions

    names = {field.name for field in fields(ReadOptions)}
    return ReadOptions(**{name: value for name, value in parameters.items() if name in names})


def _check_destination(destination: Path, source: Path, overwrite: bool) -> None:
    if destination.suffix.lower() not in (".csv", ".parquet") or destination.is_dir():
        raise ValueError(
            f"--out takes a file name that ends in .csv or .parquet, not {destination}."
        )
    if not destination.exists():
        return
    if source.exists() and destination.samefile(source):
        raise ValueError(f"{destination} is the input. Choose another --out.")
    if not overwrite:
        raise ValueError(f"{destination} exists. Add --overwrite, or choose another --out.")
