"""From what the user passes, or a certificate stores, to a loss and what may be said of it."""

from collections.abc import Mapping

from pyro_pacbnn.certificates.losses.base import SHIPPED, Loss
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.model.likelihoods import Likelihood


def as_loss(loss: str | Loss, likelihood: Likelihood) -> Loss:
    """The loss that was named or passed, if it fits the model's task."""
    if isinstance(loss, str) and loss in ("zero-one", "nll"):
        loss = SHIPPED[loss]()
    if not isinstance(loss, Loss):
        raise CertificateError(
            f'loss must be "zero-one", "nll" or an object from `losses`, not {loss!r}. '
            "Wrap a function of your own as losses.Bounded(function, low, high)"
        )
    if loss.task not in (None, likelihood.task):
        regression = "Tolerance(t), CappedSquaredError(cap) or ClippedSquaredError(low, high)"
        fitting = regression if loss.task == "classification" else "ZeroOne() or SmoothedNLL()"
        raise CertificateError(
            f"the loss {loss.name!r} is for {loss.task}, and this model is for {likelihood.task}: "
            f"pass loss=losses.{fitting}"
        )
    return loss


def certified_name(loss: Loss) -> str:
    """A subclass may compute anything, so it never gets the name of a shipped loss."""
    is_borrowed = SHIPPED.get(loss.name, type(loss)) is not type(loss)
    return f"{type(loss).__name__}, a kind of {loss.name}" if is_borrowed else loss.name


def is_a_count(name: str, several_targets: bool) -> bool:
    """Whether each example's loss is 0 or 1. Only a shipped loss is trusted to be."""
    return name in ("tolerance", "relative-tolerance") or (
        name == "zero-one" and not several_targets
    )


def named(name: str, settings: Mapping[str, float]) -> Loss:
    """A shipped loss, or for any other name one that can only describe itself."""
    if name not in SHIPPED:
        loss = Loss()
        loss.name = name
        return loss
    try:
        return SHIPPED[name](**settings)
    except (TypeError, ValueError) as error:
        raise CertificateError(f"the settings do not fit the loss {name!r}") from error
