"""Follow values through a computation, to know what depends on them."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from pyro_pacbnn._guard import Watching
from pyro_pacbnn.model.distributions import tensors_in


class Follower(Watching):
    """Marks whatever is computed from marked tensors, and notes if a value leaves them."""

    _METADATA = frozenset(
        ["size", "dim", "numel", "__len__", "is_floating_point", "__get__", "__hash__"]
    )

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        super().__init__()
        self.marked = {id(tensor): tensor for tensor in tensors}
        self.escaped = False

    def marks(self, thing: Any) -> bool:
        return any(id(tensor) in self.marked for tensor in tensors_in(thing))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if self.marks([args, list(kwargs.values())]):
            name, results = getattr(func, "__name__", ""), list(tensors_in(result))
            if name == "broadcast_tensors":  # As every distribution does to its parameters.
                results = [new for old, new in zip(args, results, strict=True) if self.marks(old)]
            in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
            writes_elsewhere = (in_place and not self.marks(args[0])) or "out" in kwargs
            self.escaped |= writes_elsewhere or not (results or name in self._METADATA)
            self.marked |= {id(tensor): tensor for tensor in results}
        return result
