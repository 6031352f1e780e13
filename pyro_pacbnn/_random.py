"""Independent random streams from one seed.

A certificate is void if its draws reuse the noise of training, so no stream is seeded with the
user's number itself: each hashes it with its own purpose.
"""

import hashlib
import operator
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from pyro_pacbnn._guard import LOCK


def derive_seed(seed: int, *purpose: str | int) -> int:
    """A 63-bit seed that depends on `seed` and on what it is for."""
    try:
        text = "/".join(map(str, (operator.index(seed), *purpose)))
    except TypeError:
        raise TypeError(f"seed must be an integer, not {seed!r}") from None
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little") >> 1


def generator(seed: int, *purpose: str | int) -> torch.Generator:
    """A private CPU generator for one purpose."""
    return torch.Generator().manual_seed(derive_seed(seed, *purpose))


@contextmanager
def seeded(seed: int, *purpose: str | int) -> Iterator[None]:
    """Seed the global generators, which Pyro and users' code draw from, and restore them after."""
    derived = derive_seed(seed, *purpose)
    gpus = list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []
    with LOCK, torch.random.fork_rng(devices=gpus):
        python_state = random.getstate()
        numpy_state = np.random.get_state()
        reseed(derived)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def reseed(derived: int) -> None:
    """Use it inside `seeded`, which restores the generators."""
    torch.default_generator.manual_seed(derived)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(derived)
    random.seed(derived)
    # The high bits: torch's Mersenne Twister takes the low ones, and would give the same words.
    np.random.seed(derived >> 31)


def generator_state(device: torch.device) -> bytes:
    states = [torch.get_rng_state()]
    if device.type == "cuda":
        states.append(torch.cuda.get_rng_state(device))
    return torch.cat(states).numpy().tobytes()
