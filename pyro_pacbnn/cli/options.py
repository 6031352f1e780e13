"""The options that more than one command takes."""

from typing import Annotated, Any

import typer


def option(text: str, metavar: str | None = None, *names: str) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, show_default=False)


def _distance_or_share(text: str) -> float | str:
    return text if text.endswith("%") else float(text)


Folder = Annotated[str, typer.Argument(help="A run folder.", metavar="DIR", show_default=False)]
OwnNet = Annotated[str | None, option("The run's network, if it was your code.", "FILE.py:NAME")]
OwnPrior = Annotated[str | None, option("The run's prior, if it was your code.", "FILE.py:NAME")]
MovedBackbone = Annotated[str | None, option("The run's backbone, if it has moved.", "FOLDER")]

Tolerance = Annotated[
    Any,
    typer.Option(
        help="Regression: bound how often |error| > T, a distance or a share such as 10%.",
        metavar="T",
        parser=_distance_or_share,
        show_default=False,
    ),
]
Cap = Annotated[float | None, option("Regression: bound the mean of min(error^2, C).", "C")]
TargetRange = Annotated[
    tuple[float, float] | None,
    option("Regression: bound the MSE of a target known to lie here.", "LOW HIGH", "--range"),
]

ExactLabels = Annotated[
    bool, option("Keep Yes and yes, or 1 and 1.0, apart.", None, "--exact-labels")
]
MergeLabels = Annotated[
    bool, option("Read AA and Aa, or 3.1 and 3.10, as one.", None, "--merge-labels")
]
Delimiter = Annotated[str | None, option("Between fields; also tab or space. Detected.", "CHAR")]
Decimal = Annotated[str | None, option("The decimal mark. Detected.", ".|,")]
Encoding = Annotated[str | None, option("The text encoding, such as cp1251. Detected.", "NAME")]
Header = Annotated[int | None, option("The line with the column names; 0 for none.", "LINE")]
Sheet = Annotated[str | None, option("The sheet of an Excel workbook.", "NAME")]
Missing = Annotated[list[str] | None, option("One more spelling of missing. Repeatable.", "TEXT")]
NotMissing = Annotated[list[str] | None, option("A real value, such as NA. Repeatable.", "TEXT")]
DateOrder = Annotated[str | None, option("How to read a date like 01/02/2024.", "dmy|mdy")]
