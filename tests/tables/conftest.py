import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from pyro_pacbnn.cli.flags import Flags
from pyro_pacbnn.data import files
from pyro_pacbnn.errors import DataError
from pyro_pacbnn.vocabulary import speaking


@pytest.fixture(autouse=True)
def command_wording():
    """Messages name the command's flags, unless a test chooses another front end."""
    with speaking(Flags()):
        yield


@pytest.fixture
def save(tmp_path):
    """Write text or bytes to a new file, exactly as given."""
    numbers = itertools.count()

    def save(content, suffix=".csv"):
        path = tmp_path / f"file{next(numbers)}{suffix}"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture
def read():
    """Read, fit on every other row (or on `rows`) and encode, as a run does."""

    def read(path, rows=None, **options):
        source = files.read_labelled(path, files.ReadOptions(**{"target": "y"} | options))
        encoder = files.fit_encoder(source, np.arange(0, len(source), 2) if rows is None else rows)
        encoded = encoder.encode(source)
        notes = " ".join((*source.notes, *encoder.notes, *encoded.notes))
        return SimpleNamespace(
            source=source, encoder=encoder, x=encoded.x, y=encoded.y, notes=notes
        )

    return read


@pytest.fixture
def refusal(read):
    """The one-line message with which a file is refused."""

    def refusal(path, **options):
        with pytest.raises(DataError) as caught:
            read(path, **options)
        assert "\n" not in str(caught.value)
        return str(caught.value)

    return refusal


@pytest.fixture
def table(save):
    """A CSV file of 40 rows. Each column is a list that repeats; None removes a default one."""

    def table(delimiter=",", **columns):
        columns = {"x": [0.5, 1.5, 4.0, 2.5, 7.0], "y": ["a", "a", "b", "b"]} | columns
        columns = {name: values for name, values in columns.items() if values is not None}
        rows = [[f'"{v[i % len(v)]}"' for v in columns.values()] for i in range(40)]
        return save("".join(delimiter.join(row) + "\n" for row in [list(columns), *rows]))

    return table
