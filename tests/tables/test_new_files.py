"""A file for prediction is read as the training file was, or refused."""

import numpy as np
import pytest

from pyro_pacbnn.data import files
from pyro_pacbnn.errors import DataError


def encode(path, trained, **options):
    encoder = files.Encoder.from_dict(trained.encoder.to_dict())
    return encoder.encode(files.read_unlabelled(path, encoder, files.ReadOptions(**options))).x


@pytest.mark.parametrize("separator", "./")
def test_an_unclear_date_takes_the_order_of_the_training_file(read, table, save, separator):
    dates = [date.replace("/", separator) for date in ("03/04/2024", "01/31/2024", "07/20/2024")]
    trained = read(table(x=dates))
    assert encode(save(f"x\n{dates[0]}\n"), trained) == pytest.approx(trained.x[:1])
    # The option, and cells that show another order, come first.
    assert encode(save("x\n04/03/2024\n"), trained, date_order="dmy") == pytest.approx(
        trained.x[:1]
    )
    assert encode(save("x\n04/03/2024\n31/01/2024\n"), trained) == pytest.approx(trained.x[:2])


def test_a_mark_that_training_read_otherwise_is_not_guessed(read, table, save):
    path = table(x=["5.432", "1.200", "7.050"])
    trained = read(path, decimal=",")
    with pytest.raises(DataError, match="--decimal"):
        encode(path, trained)
    assert np.array_equal(encode(path, trained, decimal=","), trained.x)
    assert encode(save("x\n5432.0\n"), trained) == pytest.approx(trained.x[:1])
