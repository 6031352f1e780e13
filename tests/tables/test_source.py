"""Taking some rows of a source, and giving its table to a user's own code."""

from dataclasses import replace

import numpy as np


def test_take_keeps_every_part_of_a_row_together(table, read):
    source = read(table(x=range(100, 140), y=["a", "b", "c"]), numeric="x").source
    source = replace(
        source,
        identifiers={"id": [f"n{row}" for row in range(40)]},
        beside={"subject": source.inputs.find("x")},
        features={"text": np.arange(80).reshape(40, 2)},
        keys=np.arange(40)[:, None],
    )
    taken = source.take([7, 2])
    assert taken.inputs.find("x").strings() == taken.beside["subject"].strings() == ["107", "102"]
    assert taken.target.strings() == ["b", "c"]
    assert taken.lines == taken.inputs.lines.tolist() == [9, 4]
    assert taken.identifiers == {"id": ["n7", "n2"]}
    assert taken.features["text"].tolist() == [[14, 15], [4, 5]]
    assert taken.keys.tolist() == [[7], [2]]
    assert source.take(np.arange(40) > 37).lines == [40, 41]
    assert len(source.take([])) == 0
    assert replace(source, inputs=np.arange(40.0)).take([7, 2]).inputs.tolist() == [7, 2]
