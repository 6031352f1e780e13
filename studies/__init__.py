"""The experiments of the paper and the slides. Run them with `python -m studies`."""

import re
from pathlib import Path

# A study is a file here that defines `cells`, with "-" for "_" in its name. The files are read
# and not imported, so that `nox -l` needs no torch.
STUDIES = tuple(
    file.stem.replace("_", "-")
    for file in sorted(Path(__file__).parent.glob("*.py"))
    if re.search(rb"^def cells\(", file.read_bytes(), re.MULTILINE)
)
