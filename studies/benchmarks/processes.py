"""Time `fit` and `certify`, alone or shared among processes.

OMP_NUM_THREADS=1 torchrun --standalone --nproc-per-node 2 -m studies.benchmarks.processes
"""

import os
import warnings
from functools import partial
from statistics import median

import torch

import pyro_pacbnn as pb
from studies.benchmarks.problems import PROBLEMS, images, seconds

ROUNDS, EXAMPLES, BATCH_SIZE = 3, 8192, 512


def main() -> None:
    warnings.simplefilter("ignore", pb.TrainingWarning)
    torch.manual_seed(0)
    data = images(EXAMPLES)
    for name, problem in PROBLEMS.items():
        bnn = pb.BNN(problem.build())
        history = pb.fit(bnn, data, epochs=1 + ROUNDS, batch_size=BATCH_SIZE, progress=False)
        proof = median(seconds(partial(pb.certify, bnn, data, passes=4)) for _ in range(ROUNDS))
        if not int(os.environ.get("RANK", 0)):
            print(f"{name}: epoch {history.seconds[1:].median():.2f} s, certify {proof:.2f} s")


if __name__ == "__main__":
    main()
