"""What a certificate rests on and the library cannot check."""

from pyro_pacbnn.certificates.evidence import Terms
from pyro_pacbnn.certificates.losses.base import SHIPPED
from pyro_pacbnn.certificates.pac_bayes.risks import Risks
from pyro_pacbnn.certificates.proven import count_in_words
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.likelihoods import Poisson, StudentT
from pyro_pacbnn.model.priors.patterns import some_names

_KNOWN_GUIDES = ("pyro.infer.autoguide", "pyro_pacbnn.")


def of_loss(risks: Risks) -> list[str]:
    listed, (low, high) = risks.loss.assumptions(risks.likelihood), risks.limits
    own = (
        f"The loss stays in [{low:g}, {high:g}] on every possible example, and reads nothing that "
        "was fitted to the bound's examples."
    )
    return listed if type(risks.loss) in SHIPPED.values() else [*listed, own]


def note_on_labels(risks: Risks) -> str:
    """Without it, a rate over examples would be read as one over all their labels together."""
    if (ignored := getattr(risks.likelihood, "ignore_label", None)) is None:
        return ""
    if not risks.several_targets:
        return f"Examples with the label {ignored} are left out."
    return (
        f"The label {ignored} is not counted, and examples with no other are left out. Each "
        "example weighs the same, however many labels it has, so the rate over all labels "
        "together may be higher."
    )


def of_certificate(risks: Risks, terms: Terms, has_own_claims: bool) -> list[str]:
    listed = [*of_model(risks.bnn, terms.choices), *of_loss(risks)]
    if terms.by_subject:
        listed[0] = (
            "The subjects are independent draws from the population that the network will meet, "
            "and no subject goes by two names. Each counts once, by one random row."
        )
    if terms.held_out:
        listed.append(
            "The caller's word: the network has never seen these examples or their subjects, in "
            "training, in early stopping, or in the choice of a model or of its preprocessing."
        )
    if terms.predictor == "ensemble":
        listed.append(
            "The claims, their targets and the number of members were fixed without looking at the "
            "bound's examples. Nothing is proven about data from another source: declining "
            "unfamiliar inputs is a precaution, and no guarantee."
        )
        if risks.bnn.provenance.noise and not terms.held_out:
            listed.append(
                "The noise that the BNN was built with had not seen the bound's examples."
            )
    if has_own_claims:
        listed.append(
            "The hand-written claims read nothing that was fitted to the bound's examples."
        )
    return listed


def of_model(bnn: BNN, choices: int) -> list[str]:
    fitted = bnn.provenance.split
    grid = "without looking at the bound's examples"
    if choices > 1:
        grid = f"from at most {count_in_words(choices)} options "
        grid += "that could be listed without seeing the bound's examples"
    listed = [
        "The examples are independent draws from the distribution that the network will meet. "
        "Time series, repeated subjects and augmented copies are not.",
        "The network's code, the prior, the loss, the seeds and any preprocessing were chosen "
        f"{grid}"
        + (", though they may depend on the prior's part of the data." if fitted else "."),
        "This is not the best of several certificates: each one that is compared adds its own "
        "chance of being wrong.",
    ]
    if given := bnn.provenance.given:
        listed.append(
            f"The pretrained or fixed values of {some_names(given)} do not depend on the bound's "
            "examples."
        )
    if bnn.is_hand_written or _has_own_prior(bnn):
        listed.append(
            "The constants in the hand-written prior do not depend on the bound's examples, and "
            "its densities are normalised."
        )
    if bnn.observer is not None and type(bnn.likelihood) not in (Poisson, StudentT):
        listed.append("The constants in the likelihood do not depend on the bound's examples.")
    inner = getattr(bnn.variational, "inner", None)
    if inner is not None and not type(inner).__module__.startswith(_KNOWN_GUIDES):
        listed.append("The hand-written guide samples from the densities that it reports.")
    listed.append("Pseudo-random numbers count as random, and rounding in the network as exact.")
    return listed


def _has_own_prior(bnn: BNN) -> bool:
    priors = bnn.prior.values() if isinstance(bnn.prior, dict) else [bnn.prior]
    return any(p is not None and not type(p).__module__.startswith("pyro_pacbnn.") for p in priors)
