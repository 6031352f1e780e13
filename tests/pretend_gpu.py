"""A device that computes on the CPU but, like a GPU, refuses to mix with CPU tensors."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map

from pyro_pacbnn._random import derive_seed
from pyro_pacbnn.training.cuda_graphs import Captured

DEVICE = torch.device("meta")
aten = torch.ops.aten
TAKES_CPU_TENSORS = {aten.copy_.default, aten.index.Tensor, aten.index_put_.default}


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        remote = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), None, values.dtype,
            device=DEVICE,
        )  # fmt: skip
        remote.local = values
        return remote

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})

    def __setattr__(self, name, value):
        super().__setattr__(name, value)
        if name == "data":
            self.local = value.local

    def tolist(self):
        return self.cpu().tolist()

    def __deepcopy__(self, memo):
        twin = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        if getattr(self, "_is_param", False):
            twin._is_param = True
        return twin


def dispatch(func, args, kwargs):
    tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
    has_remote = any(isinstance(t, Remote) for t in tensors)
    has_local = any(not isinstance(t, Remote) and t.ndim for t in tensors)
    if has_remote and has_local and func not in TAKES_CPU_TENSORS:
        raise AssertionError(f"{func} got tensors on two devices")
    lands_remote = kwargs["device"] == DEVICE if kwargs.get("device") else has_remote
    if func is aten.copy_.default:
        lands_remote = isinstance(args[0], Remote)

    def unwrap(value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        return value.local if isinstance(value, Remote) else value

    result = func(*tree_map(unwrap, args), **tree_map(unwrap, kwargs))
    if not lands_remote:
        return result
    wrapped = tree_map(lambda t: Remote(t) if isinstance(t, torch.Tensor) else t, result)
    if func.is_view:
        return wrapped
    return return_and_correct_aliasing(func, args, kwargs, wrapped)


class Dispatching(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})


def without_lists(index):
    """torch would turn a list into a tensor on the meta device, which keeps no values."""
    if isinstance(index, tuple):
        return tuple(map(without_lists, index))
    return torch.tensor(index) if isinstance(index, list) and index else index


class FromPython(TorchFunctionMode):
    """Tensors made from Python numbers go around the dispatcher."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func is torch.Tensor.new_tensor:
            func, kwargs, args = (
                torch.tensor,
                {"dtype": args[0].dtype, "device": args[0].device} | kwargs,
                args[1:],
            )
        if func is torch.Tensor.__getitem__ and isinstance(args[0], Remote):
            args = args[0], without_lists(args[1])
        from_numbers = func in (torch.tensor, torch.as_tensor) and not torch.is_tensor(args[0])
        if from_numbers and torch.device(kwargs.get("device") or "cpu") == DEVICE:
            return func(*args, **kwargs | {"device": "cpu"}).to(DEVICE)
        return func(*args, **kwargs)


@contextmanager
def pretend_gpu():
    def generator(device, seed, *purpose):
        return torch.Generator().manual_seed(derive_seed(seed, *purpose))

    with (
        mock.patch("pyro_pacbnn.sampling.draws.device_generator", generator),
        mock.patch("pyro_pacbnn.sampling.per_example.device_generator", generator),
        mock.patch("pyro_pacbnn.certificates.pac_bayes.risks.device_generator", generator),
        FromPython(),
        Dispatching(),
    ):
        yield DEVICE


class Taping(TorchDispatchMode):
    """Like a CUDA graph, it keeps each operation with its memory and its plain numbers."""

    def __init__(self):
        super().__init__()
        self.tape = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.tape.append((func, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, kept in self.tape:
            for old, new in zip(tree_leaves(kept), tree_leaves(func(*args, **kwargs)), strict=True):
                if old is not None:
                    old.data.copy_(new)


def pretend_capture(work, device):
    """`cuda_graphs.capture` for the CPU."""
    with torch.random.fork_rng([]), Taping() as taping:
        result = work()
    waits = any(func is aten._local_scalar_dense.default for func, *_ in taping.tape)
    return None if waits else Captured(taping.replay, result)
