"""A message names each setting as the running front end has it, and none that it lacks."""

import ast
import re
from pathlib import Path

import pytest

from pyro_pacbnn import tables
from pyro_pacbnn.data import files
from pyro_pacbnn.errors import DataError
from pyro_pacbnn.vocabulary import Vocabulary, speaking


class WithoutFiles(Vocabulary):
    def offers(self, setting):
        return setting not in ("delimiter", "encoding", "header", "sheet", "target")


def test_no_text_holds_a_flag():
    texts = [
        node.value
        for path in Path(tables.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    assert len(texts) > 500
    assert [text for text in texts if re.search(r"--[a-z]| --$", text)] == []


def test_python_gets_keywords(table, read, refusal):
    with speaking(Vocabulary()):
        assert "Pass decimal='.' or decimal=','" in refusal(table(";", x=["1.234", "5.678"]))
        assert "categorical='x' reads" in refusal(table(x=["1", "2", "3+", "5", "7"]))
        assert "pass header=LINE or `delimiter`" in refusal(table(), target="nothing")
        assert "numeric=COLUMN keeps it" in read(table(id=range(40))).notes


def test_a_front_end_without_files_gets_no_advice_on_them(table, read, refusal, save):
    encoder = read(table()).encoder
    with speaking(WithoutFiles()):
        assert refusal(table(x=None)) == "No column is left to predict from."
        with pytest.raises(DataError, match=r"^The table lacks .* The columns are '1', '2'\.$"):
            files.read_unlabelled(save("1,2\n3,4\n"), encoder)
