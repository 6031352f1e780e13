"""The code in the manual runs, and the reference lists the whole public surface."""

import re
from pathlib import Path

import matplotlib
import pandas as pd
import pytest
import torch

import pyro_pacbnn as pb
from pyro_pacbnn.workflow.backbones import DEFAULT_FOR_TEXT
from tests.backbones import reviews, text_model

ROOT = Path(__file__).parent.parent
PAGES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M))
}


def stand_ins_for_pretrained_models(folder, monkeypatch):
    """A tiny model under each name that the page would download, and the reader's data."""
    timm = pytest.importorskip("timm")
    (folder / "distilbert").mkdir()
    text_model(folder / "distilbert/distilbert-base-uncased")
    tiny = timm.create_model("test_resnet", num_classes=10)
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: tiny)
    texts, labels = reviews(40)
    images, classes = torch.rand(30, 3, 8, 8), torch.arange(30) % 10
    return {"texts": texts, "labels": labels, "images": images, "classes": classes}


@pytest.mark.parametrize("auto", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("page", PAGES)
def test_the_code_of_a_page_runs(page, auto, tmp_path, monkeypatch, request):
    if not any("assert " in block for block in PAGES[page]):  # It says nothing about its results.
        request.getfixturevalue("few_draws")
        request.getfixturevalue("short_training")
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    if page == "pretrained.md":
        namespace |= stand_ins_for_pretrained_models(tmp_path, monkeypatch)
    if page == "gallery.md":
        monkeypatch.setenv("PACBNN_DATA", str(tmp_path))
        (tmp_path / DEFAULT_FOR_TEXT).parent.mkdir()
        text_model(tmp_path / DEFAULT_FOR_TEXT)
        pd.DataFrame(dict(zip(["sentence", "target"], reviews(60), strict=True))).to_csv(
            "reviews.csv"
        )
    for number, block in enumerate(PAGES[page], 1):
        exec(compile(block, f"{page}, block {number}", "exec"), namespace)
    if page == "gallery.md":
        shown = re.findall(r"images/(.*png)", (ROOT / "docs" / page).read_text("utf-8"))
        assert all((tmp_path / n).exists() and (ROOT / "docs/images" / n).exists() for n in shown)


@pytest.mark.parametrize("name", pb.__all__)
def test_each_public_name_is_in_the_reference(name):
    assert getattr(pb, name).__doc__
    assert re.search(rf"^::: .*\.{name}$", (ROOT / "docs/api.md").read_text("utf-8"), re.M)
