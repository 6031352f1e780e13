"""Run the recipes through the `pacbnn` command, verify them, and write the table of records.

A finished run folder is the cache of its row, and an unfinished one is resumed.
"""

import argparse
import hashlib
import json
import math
import os
import platform
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pyro_pacbnn.workflow.recipes import RECIPES
from pyro_pacbnn.workflow.settings import Settings

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "studies" / "results" / "records.json"
PAGE = ROOT / "docs" / "records.md"
START, END = "<!-- table: nox -s records -->", "<!-- end of table -->"

# A third part is another --seed.
ROWS = [f"{data}/{recipe}" for data, recipes in RECIPES.items() for recipe in recipes]
ROWS.insert(ROWS.index("mnist/split-prior") + 1, "mnist/split-prior/1")
PUBLISHED = {
    "mnist/data-free-mlp": "0.3155 (P)",
    "mnist/data-free-cnn": "0.116 (L), 0.2165 (P)",
    "mnist/split-prior": "0.012 (V)",
    "mnist/split-prior/1": "0.012 (V)",
    "fashion-mnist/split-prior": "0.107 (V)",
    "cifar10/split-prior": "0.166 (L), 0.0902 (B)",
    "cifar10/pretrained-data-free": "0.086 (A), 0.351 (L)",
    "mnist/data-free": "0.116 (L), on pixels",
    "mnist-binary/data-free": "0.161 (D), on pixels",
    "fashion-mnist/data-free": "0.328 (L), on pixels",
}
COLUMNS = (
    *("data", "recipe", "certificate", "published", "test error", "hold-out bound"),
    *("KL", "n", "choices", "seed", "CPU"),
)


def settings_of(row: str) -> Settings:
    data, recipe, *_ = row.split("/")
    return RECIPES[data][recipe]


def measure(row: str, cache: Path) -> dict[str, Any]:
    """Run one recipe, or find it finished, and verify its folder."""
    data, recipe, *seed = row.split("/")
    settings = settings_of(row).to_dict()
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]
    folder = cache / f"{row.replace('/', '-')}-{digest}"
    was_interrupted = folder.exists() and not (folder / "summary.json").exists()
    options = ["--no-reports", "--resume", *(f"--seed={number}" for number in seed)]
    pacbnn("run", data, "--recipe", recipe, *options, "--out", str(folder))
    pacbnn("verify", str(folder))
    summary = json.loads((folder / "summary.json").read_text(encoding="utf-8"))
    kept = ("certificate", "further_certificates", "test", "seconds")
    return {name: summary[name] for name in kept} | {
        "resumed": was_interrupted,
        "settings": settings,
        "machine": f"{platform.machine()}, {os.cpu_count()} cores",
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS"),
    }


def pacbnn(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "pyro_pacbnn", *arguments], check=True)


def _heading(row: str) -> str:
    settings = settings_of(row)
    if settings.backbone:
        return "On a pretrained backbone"
    return (
        "On designed features" if settings.features == "scattering" else "Learned from the pixels"
    )


def table(results: Mapping[str, Any]) -> str:
    """A Markdown table for each kind of row, and a sentence for each certificate on the NLL."""
    blocks = []
    for heading in dict.fromkeys(map(_heading, ROWS)):
        rows = [_cells(row, results.get(row)) for row in ROWS if _heading(row) == heading]
        lines = [COLUMNS, ["---"] * len(COLUMNS), *rows]
        blocks += [f"### {heading}", "\n".join(f"| {' | '.join(cells)} |" for cells in lines)]
    for row in (row for row in ROWS if row.count("/") == 1):
        if nll := results.get(row, {}).get("further_certificates", {}).get("nll"):
            blocks.append(
                f"The `{row.replace('/', '` `')}` run also certifies a smoothed NLL of at most "
                f"**{_upward(nll['bound'])}** nats, a separate statement at delta {nll['delta']}."
            )
    return "\n\n".join(blocks)


def _cells(row: str, result: Mapping[str, Any] | None) -> list[str]:
    (data, recipe, *_), published = row.split("/"), PUBLISHED.get(row, "-")
    if result is None:
        return [data, f"`{recipe}`", "not run", published, *["-"] * (len(COLUMNS) - 4)]
    certificate = result["certificate"]
    holdout = certificate.get("holdout_bound")
    kl = certificate.get("kl", 0.0)
    return [
        data,
        f"`{recipe}`",
        f"**{_upward(certificate['bound'])}**",
        published,
        f"{result['test']['risk']:.4f}",
        "-" if holdout is None else _upward(holdout),
        f"{kl:,.{0 if kl >= 100 else 2}f}",
        f"{certificate['n']:,}",
        f"2^{math.log2(certificate['choices']):g}",
        str(certificate["seed"]),
        # The clock of a resumed run misses its earlier part.
        "resumed" if result["resumed"] else f"{result['seconds']['cpu'] / 60:.1f} min",
    ]


def _upward(bound: float) -> str:
    return f"{math.ceil(bound * 1e4) / 1e4:.4f}"


def write_table(page: Path, results: Mapping[str, Any]) -> None:
    before, _, rest = page.read_text(encoding="utf-8").partition(START)
    _, end, after = rest.partition(END)
    if not end:
        raise SystemExit(f"{page} needs the lines {START} and {END} around its table.")
    page.write_text(f"{before}{START}\n\n{table(results)}\n\n{END}{after}", encoding="utf-8")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="nox -s records --", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="DATA/RECIPE", help="by default, all of them")
    parser.add_argument("--cache", type=Path, default=ROOT / "runs" / "records")
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--page", type=Path, default=PAGE)
    parser.add_argument("--table-only", action="store_true", help="run nothing")
    options = parser.parse_args(arguments)
    if unknown := [row for row in options.rows if row not in ROWS]:
        parser.error(f"there is no recipe {unknown[0]}; choose from {', '.join(ROWS)}")

    stored = options.results
    results = json.loads(stored.read_text(encoding="utf-8")) if stored.exists() else {}
    write_table(options.page, results)
    for row in [] if options.table_only else options.rows or ROWS:
        measured = measure(row, options.cache)
        known = results.get(row, {})
        if known.get("seconds") != measured["seconds"]:  # A cached run keeps its first record.
            results[row] = measured
        stored.parent.mkdir(parents=True, exist_ok=True)
        stored.write_text(json.dumps(results, indent=1, sort_keys=True) + "\n", encoding="utf-8")
        write_table(options.page, results)


if __name__ == "__main__":
    main()
