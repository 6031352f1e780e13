"""Try the library on a GPU: its tests, a short benchmark and one recipe, in ten minutes at most."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

RESULTS = Path(__file__).parent / "results" / "gpu.json"
_LINES_KEPT = 60


def steps(run: str) -> dict[str, tuple[int, list[str]]]:
    """The seconds that each may take, and its module with its arguments."""
    recipe = ["mnist", "--recipe", "data-free-cnn", "--no-reports", "--device", "cuda"]
    return {
        "tests": (
            230,
            ["pytest", "-m", "gpu", "-n", "auto", "--maxprocesses", "8", "-q", "--tb=line"],
        ),
        "step times": (100, ["studies.benchmarks", "training", "--rounds", "3"]),
        "other times": (
            100,
            ["studies.benchmarks", "elbo", "precision", "inference", "--rounds", "1"],
        ),
        "recipe": (120, ["pyro_pacbnn", "run", *recipe, "--out", run]),
        "verify on the CPU": (40, ["pyro_pacbnn", "verify", "--no-data", run]),
    }


def attempt(limit: int, arguments: list[str]) -> dict[str, Any]:
    """Run one step, and keep its verdict, its time and the end of its output."""
    started = time.perf_counter()
    try:
        ended = subprocess.run(
            [sys.executable, "-m", *arguments], capture_output=True, text=True, timeout=limit
        )
        passed = ended.returncode == 0
        output = ended.stdout if passed else ended.stdout + ended.stderr
    except subprocess.TimeoutExpired as stopped:
        passed = False
        output = f"{(stopped.stdout or b'').decode(errors='replace')}\nstopped after {limit} s"
    seconds = round(time.perf_counter() - started)
    return {"passed": passed, "seconds": seconds, "output": output.splitlines()[-_LINES_KEPT:]}


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit(f"There is no GPU: torch {torch.__version__} finds no CUDA device.")
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, step in steps(str(Path(folder, "run"))).items():
            results[name] = attempt(*step)
            print(f"\n## {name}", *results[name]["output"], sep="\n", flush=True)
    machine = {"device": torch.cuda.get_device_name(), "torch": torch.__version__}
    RESULTS.write_text(json.dumps(machine | results, indent=1) + "\n", encoding="utf-8")
    if failed := [name for name, result in results.items() if not result["passed"]]:
        raise SystemExit(f"Failed: {', '.join(failed)}. {RESULTS.name} has the output.")


if __name__ == "__main__":
    main()
