"""Peak memory and time as draws, passes and examples grow. Each case has a process of its own."""

import multiprocessing
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor

import psutil
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

import pyro_pacbnn as pb
from studies.benchmarks.problems import DEVICE, PROBLEMS, Row, images, seconds

# (call, examples, draws or passes)
CASES = [
    ("certify", 60_000, 1),
    ("certify", 60_000, 10),
    ("certify", 600_000, 1),
    ("gradient_bound", 60_000, 2),
    ("gradient_bound", 60_000, 20),
    ("gradient_bound", 600_000, 2),
]


class Endless(Dataset[tuple[Tensor, Tensor]]):
    """Any number of examples in constant memory, as a data set on disk would be."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.x, self.y = (part.cpu() for part in images(1000))

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, row: int) -> tuple[Tensor, Tensor]:
        return self.x[row % 1000], self.y[row % 1000]


def with_peak(work: Callable[[], object]) -> tuple[float, float]:
    """Its seconds, and the peak resident size above that at its start, in MB."""
    process = psutil.Process()
    finished = threading.Event()
    resident = [process.memory_info().rss]

    def watch() -> None:
        while not finished.wait(0.01):
            resident.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    time = seconds(work)
    finished.set()
    return time, (max(resident) - resident[0]) / 1e6


def measure(call: str, examples: int, count: int) -> Row:
    bnn = pb.BNN(PROBLEMS["784-300-10"].build()).to(DEVICE)

    def work(size: int) -> object:
        loader = DataLoader(Endless(size), batch_size=256)
        if call == "certify":
            # These rows repeat, which the check for related rows would refuse.
            return pb.certify(bnn, loader, passes=count, independent=True)
        return pb.gradient_bound(bnn, loader, draws=count)

    work(10)  # Imports and caches are not what is measured.
    time, megabytes = with_peak(lambda: work(examples))
    return {
        "call": call,
        "examples": examples,
        "draws or passes": count,
        "seconds": time,
        "peak above start, MB": megabytes,
    }


def memory_growth(rounds: int) -> Iterator[Row]:
    context = multiprocessing.get_context("spawn")
    for case in CASES:
        with ProcessPoolExecutor(1, context) as pool:
            yield pool.submit(measure, *case).result()
