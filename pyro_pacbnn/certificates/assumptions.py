"""What a certificate rests on and the library cannot check."""

from pyro_pacbnn.certificates.losses.base import Loss, is_shipped
from pyro_pacbnn.certificates.wording import count_in_words
from pyro_pacbnn.model.likelihoods import Likelihood
from pyro_pacbnn.wording import quantity

NOT_SEEN = (
    "The caller's word: the model has never seen these examples or their subjects, in training, "
    "in early stopping, or in the choice of a model or of its preprocessing."
)
EXACT_ARITHMETIC = "Pseudo-random numbers count as random, and rounding in the network as exact."
FIXED_CLAIMS = (
    "The claims and their targets were fixed without looking at the bound's examples. Nothing is "
    "proven about data from another source: declining unfamiliar inputs is a precaution, and no "
    "guarantee."
)
OWN_CLAIMS = "The hand-written claims read nothing that was fitted to the bound's examples."
VOUCHED = (
    "The caller's word: the rows are independent. They were not checked for repeated subjects, "
    "copies or time order."
)
DISTINCT = (
    "Equal rows were copies, and one of each was kept. If they were separate observations, the "
    "bound is about other data than the model will meet, in which a common row is as rare as any."
)
_NOT_THE_BEST = (
    "This is not the best of several certificates: each one that is compared adds its own chance "
    "of being wrong."
)


def of_the_sample(
    choices: int, *, by_subject: bool, has_first_part: bool, is_in_time_order: bool = False
) -> list[str]:
    """Those that every certificate makes."""
    independence = (
        "The examples are independent draws from the distribution that the model will meet. "
        "Time series, repeated subjects and augmented copies are not."
    )
    if by_subject:
        independence = (
            "The subjects are independent draws from the population that the model will meet, "
            "and no subject goes by two names. Each counts once, by one random row."
        )
    if is_in_time_order:
        units = "Subjects, each by one random row," if by_subject else "Rows"
        independence = (
            f"{units} are independent if they are the stated spacing apart, and the future is like "
            "the counted period. The checks of memory and drift are precautions, and no proof."
        )
    chosen = "The model's code and settings, the loss, the seeds and any preprocessing were chosen "
    if choices > 1:
        chosen += f"from at most {count_in_words(choices)} options "
        chosen += "that could be listed without seeing the bound's examples"
    else:
        chosen += "without looking at the bound's examples"
    if has_first_part:
        chosen += ", though they may depend on the first part of the data"
    return [independence, f"{chosen}.", _NOT_THE_BEST]


def among_compared(assumed: tuple[str, ...], count: int) -> tuple[str, ...]:
    """Those of one of `count` certificates that share a delta."""
    paid = (
        f"That goes for each of {count} models that were compared. The confidence has paid for "
        "picking one of them afterwards, and this certificate was compared with no other."
    )
    return tuple(paid if sentence == _NOT_THE_BEST else sentence for sentence in assumed)


def of_the_loss(loss: Loss, likelihood: Likelihood, limits: tuple[float, float]) -> list[str]:
    listed = loss.assumptions(likelihood)
    if is_shipped(loss):
        return listed
    own = (
        f"The loss stays in [{quantity(limits[0])}, {quantity(limits[1])}] on every possible "
        "example, and reads nothing that was fitted to the bound's examples."
    )
    return [*listed, own]


def note_on_labels(likelihood: Likelihood, several_targets: bool) -> str:
    """Without it, a rate over examples would be read as one over all their labels together."""
    ignored = getattr(likelihood, "ignore_label", None)
    if ignored is None:
        return ""
    if not several_targets:
        return f"Examples with the label {ignored} are left out."
    return (
        f"The label {ignored} is not counted, and examples with no other are left out. Each "
        "example weighs the same, however many labels it has, so the rate over all labels "
        "together may be higher."
    )
