"""Record a function's kernels as a CUDA graph, or find out that they cannot be recorded."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Generic, NamedTuple, TypeVar

import torch

T = TypeVar("T")

# A graph keeps working memory of its own. A step that needs this share of what is free is too
# large to be held up by its launches.
_MOST_MEMORY_SHARE = 0.1
# From torch's warnings of a wait for the device, and for a node of autograd on another stream.
_SIGNS_OF_WAITING = ("synchronizing CUDA operation", "AccumulateGrad node's stream")
# torch's allocator may go on referring to a graph whose capture broke.
_BROKEN_GRAPHS: list[torch.cuda.CUDAGraph] = []


class Captured(NamedTuple, Generic[T]):
    """Each call of `replay` runs the kernels again, and overwrites the tensors in `result`."""

    replay: Callable[[], None]
    result: T


def capture(work: Callable[[], T], device: torch.device) -> Captured[T] | None:
    """The graph of `work`, or None if it waits for the device or is too large.

    `work` runs once in earnest first, and the caller must undo what that changes. Only the
    random generator is put back here.
    """
    stream = _side_stream(device)
    main = torch.cuda.current_stream(device)
    stream.wait_stream(main)
    try:
        with torch.cuda.device(device), torch.cuda.stream(stream), torch.random.fork_rng([device]):
            return _recorded(work) if _passes_trial(work) else None
    finally:
        main.wait_stream(stream)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """The default stream cannot be captured, and cuBLAS keeps memory for each new one."""
    return torch.cuda.Stream(device)


def _passes_trial(work: Callable[[], object]) -> bool:
    """This run also lets cuBLAS and cuDNN set themselves up, which they cannot do in a capture."""
    before = torch.cuda.memory_reserved()
    is_smooth = _runs_without_waiting(work)
    needed = torch.cuda.memory_reserved() - before
    if is_smooth and needed < _MOST_MEMORY_SHARE * torch.cuda.mem_get_info()[0]:
        return True
    torch.cuda.empty_cache()  # The default stream cannot use what this one has cached.
    return False


def _runs_without_waiting(work: Callable[[], object]) -> bool:
    with warnings.catch_warnings(record=True, action="always") as caught, _warning_of_waits():
        try:
            work()
        except torch.OutOfMemoryError:
            return False
    return not any(sign in str(each.message) for each in caught or () for sign in _SIGNS_OF_WAITING)


@contextmanager
def _warning_of_waits() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("warn")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def _recorded(work: Callable[[], T]) -> Captured[T] | None:
    graph = torch.cuda.CUDAGraph()
    try:
        return Captured(graph.replay, _run_into(graph, work))
    except RuntimeError:
        _BROKEN_GRAPHS.append(graph)
        # A broken capture leaves the generator unusable until another capture has ended well.
        _run_into(torch.cuda.CUDAGraph(), lambda: torch.zeros(1, device="cuda"))
        return None


def _run_into(graph: torch.cuda.CUDAGraph, work: Callable[[], T]) -> T:
    # Other threads, such as a loader's that pins memory, may go on using the device.
    graph.capture_begin(capture_error_mode="thread_local")
    try:
        return work()
    finally:
        graph.capture_end()
