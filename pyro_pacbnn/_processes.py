"""The processes of a `torchrun`, as a team that shares out the work of one call."""

import atexit
import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from pyro_pacbnn._warn import warn

T = TypeVar("T")

_IS_ALONE = ContextVar("is_alone", default=False)


def process_count() -> int:
    """Those that a call would share its work with, itself included."""
    if _IS_ALONE.get() or os.environ.get("PACBNN_ALONE") or not distributed.is_available():
        return 1
    if distributed.is_initialized():
        return distributed.get_world_size()
    return int(os.environ.get("WORLD_SIZE", 1)) if "TORCHELASTIC_RUN_ID" in os.environ else 1


@contextmanager
def alone() -> Iterator[None]:
    token = _IS_ALONE.set(True)
    try:
        yield
    finally:
        _IS_ALONE.reset(token)


@dataclass(frozen=True)
class Team:
    """Every member must call the same methods in the same order. A team of one calls nobody."""

    rank: int = 0
    size: int = 1

    @classmethod
    def joined(cls, identity: Callable[[], dict[str, Any]]) -> "Team":
        """All the processes, if they agree on what they are about to do, and otherwise this one."""
        if process_count() == 1:
            return cls()
        if not distributed.is_initialized():
            _connect()
        team = cls(distributed.get_rank(), distributed.get_world_size())
        first, *others = team.gathered(identity)
        if different := [key for key in first if any(o.get(key) != first[key] for o in others)]:
            warn(
                f"the {team.size} processes differ in their {', '.join(different)}, so each works "
                "alone. To share the work, give each all of the data and the same seed, also in "
                "torch.manual_seed before the network is built. PACBNN_ALONE=1 turns sharing off"
            )
            return cls()
        return team

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def purpose(self) -> tuple[str | int, ...]:
        """Added to a seed's purpose, it gives each member noise of its own."""
        return ("process", self.rank) if self.size > 1 else ()

    @property
    def description(self) -> str:
        """What a certificate adds to its platform, as the draws depend on the team's size."""
        return f", {self.size} processes" if self.size > 1 else ""

    def share(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.size]

    def gathered(self, work: Callable[[], T]) -> list[T]:
        """Each member's result. If one raises, all do, so that none waits or goes on without it."""
        if self.size == 1:
            return [work()]
        own: tuple[Any, Exception | None]
        try:
            with alone():
                own = work(), None
        except Exception as error:
            own = None, error
        outcomes: list[Any] = [None] * self.size
        distributed.all_gather_object(outcomes, (own[0], own[1] and _portable(own[1])))
        outcomes[self.rank] = own
        if error_of_any := own[1] or next((error for _, error in outcomes if error), None):
            raise error_of_any
        return [result for result, _ in outcomes]

    def in_turns(self, work: Callable[[], list[T]]) -> list[T]:
        """The results for all the items that `share` dealt out, in their order."""
        shares = self.gathered(work)
        return [share[i] for i in range(len(shares[0])) for share in shares if i < len(share)]

    def by_first(self, work: Callable[[], T]) -> T:
        """Only the first member does it, and all get its result."""
        results: list[Any] = self.gathered(work if self.is_first else lambda: None)  # type: ignore[arg-type]
        return results[0]

    def summed(self, values: Tensor) -> Tensor:
        """In place, and without waiting for the device."""
        if self.size > 1:
            distributed.all_reduce(values)
        return values

    def copy_from_first(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors if self.size > 1 else ():
            distributed.broadcast(values := tensor.detach().contiguous(), 0)
            tensor.detach().copy_(values)


def _portable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"another process failed with {type(error).__name__}: {error}")


def own_gpu() -> torch.device:
    """This process's GPU. Under `torchrun` it goes by rank, and becomes torch's current one."""
    if "LOCAL_RANK" in os.environ:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def _connect() -> None:
    backend = "gloo"
    if torch.cuda.is_available():
        own_gpu()
        # NCCL refuses processes that share a GPU.
        if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) <= torch.cuda.device_count():
            backend = "cpu:gloo,cuda:nccl"
    distributed.init_process_group(backend)
    atexit.register(_disconnect)


def _disconnect() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
