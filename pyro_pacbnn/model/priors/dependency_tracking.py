"""Follow values through a computation, to know what depends on them."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from pyro_pacbnn._guard import Watching
from pyro_pacbnn.model.distributions import tensors_in
from pyro_pacbnn.model.tensors import METADATA_FUNCTIONS


class Follower(Watching):
    """Marks whatever is computed from marked tensors, and notes if a value leaves them.

    Attributes:
        escaped: Whether a marked value went where it cannot be followed: into a Python number,
            or into a tensor that was not marked.
    """

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        super().__init__()
        self.marked = {id(tensor): tensor for tensor in tensors}
        self.escaped = False

    def marks(self, thing: object) -> bool:
        """Whether this tensor, distribution or list holds a marked tensor."""
        return any(id(tensor) in self.marked for tensor in tensors_in(thing))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not self.marks([args, list(kwargs.values())]):
            return result
        name = getattr(func, "__name__", "")
        results = list(tensors_in(result))
        if name == "broadcast_tensors":  # As every distribution does to its parameters.
            results = [new for old, new in zip(args, results, strict=True) if self.marks(old)]
        is_in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
        writes_elsewhere = (is_in_place and not self.marks(args[0])) or "out" in kwargs
        reaches_python = not results and name not in METADATA_FUNCTIONS
        self.escaped |= writes_elsewhere or reaches_python
        self.marked |= {id(tensor): tensor for tensor in results}
        return result


class PriorFollower(Follower):
    """A follower that knows `x * 0` and `x ** 0` for constants.

    Pyro's `LocScaleReparam` writes the parameters of a non-centred latent in that way.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_product = getattr(func, "__name__", "") in ("mul", "__mul__", "pow", "__pow__")
        if is_product and len(args) == 2 and isinstance(args[1], int | float) and args[1] == 0:
            return func(*args, **(kwargs or {}))
        return super().__torch_function__(func, types, args, kwargs)
