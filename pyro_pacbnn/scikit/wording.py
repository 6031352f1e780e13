"""The workflow's messages name the command's flags. An estimator's user has arguments."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from pyro_pacbnn._warn import warn
from pyro_pacbnn.errors import DataError
from pyro_pacbnn.scikit.arguments import Arguments
from pyro_pacbnn.vocabulary import speaking
from pyro_pacbnn.wording import Caution
from pyro_pacbnn.workflow.settings import UsageError

_PHRASES = {
    "pass --task regression": "use BNNRegressor",
    "pass --task classification": "use BNNClassifier",
    "--task classification": "BNNClassifier",
    "Check --target": "Check y",
    " If the file has more columns, pass --delimiter.": "",
    "; if these are not the names, pass --header LINE or --delimiter": "",
    "; a run with --exact-labels keeps them apart": "",
    "The file ": "The table ",
    "--prior-epochs": "--epochs",
    "--claim": "--claims",
    "--group": "--groups",
}
_WITH_VALUE = re.compile(
    r"(?<=pass )--(?P<name>[a-z-]+) (?P<value>'[^']*'|[^\s,]*[^\s,.:]|[.,])|"
    r"--(?P<listed>drop|numeric|categorical|text) (?P<column>\S+|'[^']*')"
    r"(?= (?:reads|leaves it|keeps))"
)


def with_arguments(message: str) -> str:
    for phrase, own in _PHRASES.items():
        message = message.replace(phrase, own)
    message = _WITH_VALUE.sub(_assignment, message)
    return re.sub(r"(?<![\w'-])--([a-z-]+)", lambda m: f"`{m[1].replace('-', '_')}`", message)


def _assignment(found: re.Match[str]) -> str:
    name, value = found["name"] or found["listed"], (found["value"] or found["column"]).strip("'")
    return f"{name.replace('-', '_')}={value!r}"


def warn_of(notes: Iterable[str]) -> None:
    for note in notes:
        if isinstance(note, Caution):
            warn(with_arguments(note.removeprefix("Warning: ")))


@contextmanager
def errors_with_arguments() -> Iterator[None]:
    try:
        with speaking(Arguments()):
            yield
    except (DataError, UsageError) as error:
        error.args = (with_arguments(str(error)),)
        raise
