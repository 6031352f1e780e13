"""What the command prints."""

import os
import shutil
import sys
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import typer

from pyro_pacbnn.cli.flags import Flags
from pyro_pacbnn.errors import TrainingError
from pyro_pacbnn.vocabulary import speaking
from pyro_pacbnn.wording import quantity

# The label of each, and whether it is a rate.
_METRICS = {
    "error": ("error", True),
    "nll": ("NLL", False),
    "rmse": ("RMSE", False),
    "coverage": ("inside the 90% interval", True),
}
_ASSUMED = (
    "This assumes that the examples are independent, and that the run was not picked as the best "
    "of several. {} lists every assumption."
)
_PREDICTORS = {"gibbs": "one draw of the weights (Gibbs)", "average": "average of the draws"}


def say(sentence: str, *, err: bool = False) -> None:
    typer.echo(_wrapped(_printable(sentence)), err=err)


@contextmanager
def one_line_errors(interrupted: str = "Interrupted.") -> Iterator[None]:
    try:
        with speaking(Flags()):
            yield
    except KeyboardInterrupt:
        typer.echo(interrupted, err=True)
        raise typer.Exit(130) from None
    except Exception as error:
        if os.environ.get("PACBNN_TRACEBACK") or isinstance(error, BrokenPipeError):
            raise
        message = str(error)
        if isinstance(error, OSError) and error.filename and error.strerror:
            message = f"Cannot use {error.filename}: {error.strerror}."
        if not isinstance(error, ValueError | TrainingError | OSError):
            message = f"{type(error).__name__}: {message} (PACBNN_TRACEBACK=1 shows where)"
        typer.echo(f"Error: {_printable(message)}", err=True)
        raise typer.Exit(1) from None


def summary_text(summary: dict[str, Any], out: Path) -> str:
    """The result of a run: what is proven, then what is measured, then what is estimated."""
    from pyro_pacbnn import Certificate

    certificate = Certificate.from_dict(summary["certificate"])
    report = out / "report.html"
    first, *others = certificate.sentences
    lines = ["", f"Certificate. {first}", *others]
    lines += [f"Caution: {caution}" for caution in certificate.cautions]
    lines.append(_ASSUMED.format(report.name if report.exists() else "certificate.json"))
    for further in map(Certificate.from_dict, summary["further_certificates"].values()):
        lines += ["", f"A separate certificate, with a delta of its own. {further.statement}"]
    if summary["kl"]["kind"] == "monte-carlo":
        lines += ["", f"The KL is about {summary['kl']['value']:,.1f} nats (sampled)."]
    if summary["test"]:
        lines += ["", *_test_lines(summary["test"], summary["certificate"])]
    if summary["estimate"]:
        lines += ["", _estimate_line(summary["estimate"])]
    where = f"The report is {report}." if report.exists() else f"The run is in {out}."
    lines += ["", f"Took {summary['seconds']['wall']:.0f} s. {where}"]
    return "\n".join(map(_wrapped, lines))


def say_certified(certificate: str, thresholds: Sequence[str], out: Path) -> None:
    """The result for another system: what is proven, and the rule that it is proven of."""
    rule = ["It is about this rule:", *(f"  - {sentence}" for sentence in thresholds)]
    where = f"The rule is in {out / 'thresholds.json'}, and the report is {out / 'report.html'}."
    for line in ("", *certificate.splitlines(), "", *rule, "", where):
        say(line)


def _test_lines(test: dict[str, Any], certificate: dict[str, Any]) -> list[str]:
    rows = {
        label: ", ".join(
            f"{name} {_written(value, is_rate)}"
            for metric, (name, is_rate) in _METRICS.items()
            if (value := test[predictor].get(metric)) is not None
        )
        for predictor, label in _PREDICTORS.items()
    }
    if certificate["predictor"] != "gibbs" or certificate["loss"] != "zero-one":
        is_rate = certificate["loss"] in ("zero-one", "tolerance", "relative-tolerance")
        certified = {"what the certificate bounds": _written(test["risk"], is_rate)}
        if "answered" in test:
            certified["share answered"] = f"{test['answered']:.1%}"
        rows = certified | rows
    rule = certificate.get("rule") or {}
    # The draws' own figures are not of the moved thresholds.
    if certificate.get("grid", 1) > 1 or rule.get("costs"):
        rows = {label: text for label, text in rows.items() if label not in _PREDICTORS.values()}
    examples = f"{test['examples']:,} test examples"
    if test.get("rows") == "counted":
        examples = f"the {test['examples']:,} rows that the certificate counts"
    heading = f"Measured on {examples}, with {test['draws']} draws:"
    return [heading, *(f"  {label:<33}{figures}" for label, figures in rows.items())]


def _written(value: float, is_rate: bool) -> str:
    return f"{value:.2%}" if is_rate else quantity(value, 4)


def _estimate_line(estimate: dict[str, Any]) -> str:
    diverges = ", for typical draws from the prior" if estimate["diverges"] else ""
    return (
        "The paper's estimate, which guarantees nothing: the NLL on new data exceeds that on the "
        f"training data by up to {estimate['gap']:.3g} nats{diverges}."
    )


def _printable(text: str) -> str:
    """Names from the user's data may hold line breaks or terminal control codes."""
    return "".join(character if character.isprintable() else " " for character in text)


def _wrapped(line: str) -> str:
    if not sys.stdout.isatty():
        return line
    return textwrap.fill(
        line,
        min(shutil.get_terminal_size().columns, 100),
        subsequent_indent="    " if line.startswith("  ") else "",
        break_long_words=False,
        break_on_hyphens=False,
    )
