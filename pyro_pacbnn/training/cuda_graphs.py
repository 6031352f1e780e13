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
    return not any("synchronizing CUDA operation" in str(each.message) for each in caught or ())


@contextmanager
def _warning_of_waits() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("warn")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def _recorded(work: Callable[[], T]) -> Captured[T] | None:
    try:
        return _in_a_graph(work)
    except RuntimeError:
        # A broken capture leaves the generator unusable until another capture has ended well.
        _in_a_graph(lambda: torch.zeros(1, device="cuda"))
        return None


def _in_a_graph(work: Callable[[], T]) -> Captured[T]:
    graph = torch.cuda.CUDAGraph()
    # Other threads, such as a loader's that pins memory, may go on using the device.
    graph.capture_begin(capture_error_mode="thread_local")
    try:
        result = work()
    finally:
        graph.capture_end()
    return Captured(graph.replay, result)
