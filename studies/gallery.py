"""Run the examples of docs/gallery.md, and put their plots into docs/images."""

import re
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path

import matplotlib
import torch

from pyro_pacbnn.data.named import data_folder

DOCS = Path(__file__).parent.parent / "docs"


def main() -> None:
    matplotlib.use("agg")
    page = (DOCS / "gallery.md").read_text(encoding="utf-8")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        shutil.copy(data_folder() / "sst2-train.csv", "reviews.csv")
        for block in re.findall(r"^```python\n(.*?)^```", page, re.S | re.M):
            torch.manual_seed(0)
            exec(block, {"__name__": "__main__"})
        for plot in Path().glob("*.png"):
            shutil.copy(plot, DOCS / "images")


if __name__ == "__main__":
    main()
