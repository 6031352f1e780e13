"""What a loss says about itself: its value, its range, its surrogate and its sentence."""

import copy
from dataclasses import asdict
from typing import Any, ClassVar

import torch
from torch import Tensor

from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.wording import quantity

SHIPPED: dict[str, type["Loss"]] = {}


class Loss:
    """A loss with a known range. To certify one of your own, use `Bounded`.

    Attributes:
        name: What a certificate calls it.
        task: `"classification"` or `"regression"`, if it is for only one of them.
        is_rate: Whether its mean is a share of mistakes, which is shown in per cent.
        reads_predictions: Whether it reads the outputs through the likelihood, and not raw.
    """

    name: str
    task: ClassVar[str | None] = None
    is_rate: ClassVar[bool] = False
    reads_predictions: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        # Only these classes themselves are trusted to be what their names say.
        if cls.__module__.startswith(f"{__package__}.") and cls.task:
            SHIPPED[cls.name] = cls
        # A parent's `unchecked` would not give the values of a subclass's own `__call__`.
        defines_call = next(base for base in cls.__mro__ if "__call__" in vars(base))
        if "unchecked" not in vars(defines_call):
            cls.unchecked = Loss.unchecked  # type: ignore[method-assign]

    def __call__(self, likelihood: Any, outputs: Tensor, targets: Tensor) -> Tensor:
        """The loss of each example."""
        raise NotImplementedError

    def unchecked(self, likelihood: Any, outputs: Tensor, targets: Tensor) -> Tensor:
        """The same values for training's steps, without a check that would wait for the device."""
        return self(likelihood, outputs, targets)

    def limits(self, likelihood: Any, outputs: Tensor) -> tuple[float, float]:
        """The least and the greatest loss."""
        return 0.0, 1.0

    def settings(self) -> dict[str, float]:
        """The constants that a certificate stores."""
        return {key: float(value) for key, value in asdict(self).items()}  # type: ignore[call-overload]

    def surrogate(self, likelihood: Any, outputs: Tensor, targets: Tensor, done: float) -> Tensor:
        """A stand-in with a useful gradient, once the share `done` of training is over."""
        values = self.unchecked(likelihood, outputs, targets)
        if outputs.requires_grad and not values.requires_grad:
            raise ValueError(
                f"the loss {self.name!r} has no gradient: train on a smooth version of it"
            )
        return values

    def promise(self, amount: str, several_targets: bool) -> str:
        """The words in which a certificate states `amount` of this loss."""
        return f"has a mean loss ({self.name}) of {amount}"

    def assumptions(self, likelihood: Any) -> list[str]:
        """What a certificate of this loss takes on trust."""
        return []


def is_shipped(loss: Loss) -> bool:
    """A subclass may compute anything, so it counts as the user's own."""
    return type(loss) in SHIPPED.values()


def require_one_by_one(
    loss: Loss, likelihood: Any, outputs: Tensor, targets: Tensor, limits: tuple[float, float]
) -> None:
    """Refuse a loss whose value for an example reads anything but its output and its target."""
    refitted = copy.deepcopy(likelihood)
    for parameter in refitted.parameters():
        parameter.detach().sub_(3)
    values = loss(likelihood, outputs, targets).double()
    together = within_limits(loss.name, values, len(targets), *limits)
    pairs = torch.arange(len(targets)).expand(2, -1).T  # One row would not survive `squeeze`.
    alone = torch.stack([loss(refitted, outputs[pair], targets[pair])[0] for pair in pairs])
    if not torch.allclose(alone.double().flatten(), together, atol=1e-8 * (limits[1] - limits[0])):
        raise CertificateError(
            f"the loss {loss.name!r} of an example depends on its batch-mates, on chance or on the "
            "likelihood's fitted noise. Compute it from that example's output and target alone"
        )


def within_limits(name: str, values: Tensor, count: int, low: float, high: float) -> Tensor:
    """One loss for each example, in the declared range. Clamping would hide a higher risk."""
    if values.shape not in ((count,), (count, 1)):
        raise CertificateError(
            f"the loss {name!r} must return one value for each of the {count} examples, but "
            f"returned shape {list(values.shape)}"
        )
    inside = (values >= low) & (values <= high)
    if not inside.all():
        raise CertificateError(
            f"the loss {name!r} returned {quantity(float(values[~inside][0]), 6)}, outside its "
            f"declared range [{quantity(low)}, {quantity(high)}]. Clip it, or declare its true "
            "range"
        )
    return values.flatten()


def mean_per_example(values: Tensor) -> Tensor:
    """The mean over all axes but the first."""
    return values.flatten(1).mean(1) if values.ndim > 1 else values
