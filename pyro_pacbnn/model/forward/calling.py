"""How inputs reach a network's `forward`, and what counts as its outputs."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from pyro_pacbnn._private_names import uncompiled
from pyro_pacbnn.data.batches import TARGET_KEYS, as_inputs, is_several
from pyro_pacbnn.data.bundles import Bundle, bundled, names_of, parts_of
from pyro_pacbnn.data.examples import Examples
from pyro_pacbnn.errors import DataError

# The shape of one input and the name of its type; or one of each for several, and their keywords.
Form = tuple[Any, ...]


def form_of(x: Tensor) -> Form:
    """All that is needed to make up more inputs like these, as plain values."""
    if isinstance(x, Bundle):
        return [form_of(part) for part in x.parts], x.names
    dtype = "float32" if x.is_floating_point() else str(x.dtype).removeprefix("torch.")
    return list(x.shape[1:]), dtype


def made_up_inputs(form: Form, count: int = 2, fill: float | None = None) -> Tensor:
    """`count` inputs of this form, with fixed values between -1 and 1, or else all `fill`."""
    if not isinstance(form[1], str):
        parts, names = form
        return bundled((made_up_inputs(part, count, fill) for part in parts), names)
    row_shape, dtype = form
    shape = torch.Size([count, *row_shape])
    values = torch.arange(shape.numel(), dtype=torch.float64).cos()
    if fill is not None:
        values.fill_(fill)
    return values.reshape(shape).to(getattr(torch, dtype))


def forward_signature(net: nn.Module) -> inspect.Signature:
    """The signature of the network's own `forward`, even if it is compiled."""
    return inspect.signature(uncompiled(net).forward)


def arguments(net: nn.Module, x: Tensor) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The positional and keyword arguments with which the network takes these inputs.

    A tuple goes by position and a dict by keyword, or whole to a `forward` of one argument.
    """
    if not isinstance(x, Bundle):
        return (x,), {}
    given = x.as_given()
    positional = () if isinstance(given, dict) else given
    named = given if isinstance(given, dict) else {}
    signature = forward_signature(net)
    try:
        signature.bind_partial(*positional, **named)
    except TypeError:
        count = len(signature.parameters)
        if named and count == 1:
            return (named,), {}
        takes = "one input" if count == 1 else f"the inputs {', '.join(signature.parameters)}"
        got = ", ".join(named) or ("two" if len(positional) == 2 else str(len(positional)))
        raise DataError(
            f"the network takes {takes}, and got {got}. In data the last tensor is the target, "
            "and predict takes the inputs alone"
        ) from None
    return positional, named


def called(net: nn.Module, x: Tensor) -> Tensor:
    """The network's outputs for these inputs."""
    positional, named = arguments(net, x)
    return with_rows(net(*positional, **named), x)


def with_rows(outputs: Any, x: Tensor) -> Tensor:
    """What a network returned, as one tensor with a row for each input, or else an error."""
    outputs = getattr(outputs, "logits", outputs)
    if isinstance(outputs, Tensor) and x.shape[:1] == (1,) and outputs.shape[:1] != (1,):
        outputs = outputs.unsqueeze(0)  # A final `squeeze()` took the batch axis too.
    if not isinstance(outputs, Tensor) or outputs.shape[:1] != x.shape[:1]:
        found = f"shape {list(outputs.shape)}" if isinstance(outputs, Tensor) else type(outputs)
        raise DataError(
            f"the network must return one tensor with a row for each of its {len(x)} inputs, or "
            f"an object with such .logits, but returned {found}"
        )
    is_cast = outputs.dtype == torch.bfloat16 and torch.is_autocast_enabled(outputs.device.type)
    return outputs.float() if is_cast else outputs  # The likelihood needs the digits.


def pack_inputs(x: Any, /, *more: Any, **named: Any) -> Tensor:
    """One batch from the arguments of a call, which may be all that the user's network takes."""
    if isinstance(x, Tensor) and not (more or named):
        return x
    if named:
        if more:
            raise TypeError("pass all the inputs by position, or all by keyword")
        if x is not None:
            named["x"] = x
        return bundled(named.values(), named)
    if isinstance(x, Mapping):
        return bundled(x.values(), x)
    if more or (isinstance(x, tuple) and is_several(x, -1)):
        return bundled((x, *more) if more else x)
    return torch.as_tensor(x) if isinstance(x, list | tuple) or hasattr(x, "__array__") else x


@dataclass(frozen=True)
class Takes:
    """Which entries of a batch are inputs, where targets and ids may follow them.

    Attributes:
        count: How many leading tensors.
        names: The keywords that are inputs although they look like a target's.
    """

    count: int = 1
    names: tuple[str, ...] = ()

    @classmethod
    def of(cls, net: nn.Module, form: Form | None) -> "Takes":
        """The inputs that the network last ran on, or else those that its `forward` requires."""
        if form is not None and not isinstance(form[1], str):
            return cls(len(form[0]), tuple(form[1] or ()))
        required = [
            name
            for name, argument in forward_signature(net).parameters.items()
            if argument.default is argument.empty
            and argument.kind in (argument.POSITIONAL_ONLY, argument.POSITIONAL_OR_KEYWORD)
        ]
        return cls(1 if form else max(1, len(required)), tuple(required))

    def batches(self, x: Any, size: int) -> Iterator[Tensor]:
        """Inputs in order, from arrays, a Dataset or a DataLoader. Labels are ignored."""
        if isinstance(x, Dataset):
            x = DataLoader(x, batch_size=size, generator=torch.Generator())
        if isinstance(x, Examples):
            yield from (inputs for inputs, _ in x.batches(size))
        elif isinstance(x, DataLoader):
            yield from map(self._of_a_loader, x)
        else:
            inputs = self._inputs(x)
            if not len(inputs):
                raise DataError("the inputs hold no examples")
            yield from inputs.split(size)

    def _of_a_loader(self, batch: Any) -> Tensor:
        if isinstance(batch, tuple | list):
            is_nested = isinstance(batch[0], tuple | list | Mapping)
            batch = batch[0] if is_nested or self.count == 1 else batch[: self.count]
        return self._inputs(batch)

    def _inputs(self, x: Any) -> Tensor:
        if isinstance(x, Mapping):
            x = {
                key: part for key, part in x.items() if key in self.names or key not in TARGET_KEYS
            }
        # For a network of one input, a sequence of equal shapes lists that input's rows.
        are_several = is_several(x, -1) and (self.count > 1 or len({p.shape for p in x}) > 1)
        return as_inputs(x, are_several)


def unfilled(net: nn.Module, x: Tensor | None) -> list[inspect.Parameter]:
    """The arguments of `forward` that the inputs leave open."""
    listed = list(forward_signature(net).parameters.values())
    names = names_of(x)
    if names is None or len(listed) == 1:
        return listed[len(parts_of(x)) :]
    return [argument for argument in listed if argument.name not in names]
