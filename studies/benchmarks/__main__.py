"""`python -m studies.benchmarks [PART ...]` prints a Markdown table for each part."""

import argparse

import torch

from studies.benchmarks.any_model import boosting_costs
from studies.benchmarks.estimators import estimator_race
from studies.benchmarks.inference import ensemble_costs, full_certificate, inference_costs
from studies.benchmarks.memory import memory_growth
from studies.benchmarks.monitor import monitor_costs
from studies.benchmarks.problems import DEVICE
from studies.benchmarks.race import time_to_an_elbo
from studies.benchmarks.training import final_elbos, precision_times, step_times

PARTS = {
    "training": step_times,
    "race": time_to_an_elbo,
    "inference": inference_costs,
    "certificate": full_certificate,
    "ensemble": ensemble_costs,
    "boosting": boosting_costs,
    "monitor": monitor_costs,
    "memory": memory_growth,
    "estimators": estimator_race,
}
# A CPU has no graphs, and would take long over the wide network.
if DEVICE.type == "cuda":
    PARTS |= {"precision": precision_times, "elbo": final_elbos}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--rounds", type=int, default=5, help="timings to take the median of")
    arguments = parser.parse_args()
    if unknown := [part for part in arguments.parts if part not in PARTS]:
        parser.error(f"no part is called {unknown[0]!r}: choose from {', '.join(PARTS)}")
    threads = f"{torch.get_num_threads()} CPU threads"
    hardware = torch.cuda.get_device_name() if DEVICE.type == "cuda" else threads
    print(f"torch {torch.__version__}, {hardware}")
    for part in arguments.parts or PARTS:
        print(f"\n## {part}\n")
        for number, row in enumerate(PARTS[part](arguments.rounds)):
            if number == 0:
                print("| " + " | ".join(row) + " |\n|" + "---|" * len(row))
            cells = (
                f"{value:.3g}" if isinstance(value, float) else str(value) for value in row.values()
            )
            print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
