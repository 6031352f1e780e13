"""The terms of a certificate about a BNN: its rows, its assumptions, and its stream of draws."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from pyro_pacbnn._random import derive_seed
from pyro_pacbnn.certificates import assumptions
from pyro_pacbnn.certificates.holdout.modules import split_of_tensors
from pyro_pacbnn.certificates.losses.choosing import certified_name
from pyro_pacbnn.certificates.losses.classification import class_count
from pyro_pacbnn.certificates.pac_bayes.risks import Risks
from pyro_pacbnn.certificates.proof import Terms
from pyro_pacbnn.certificates.request import Request
from pyro_pacbnn.data.examples import Data
from pyro_pacbnn.data.split import Split
from pyro_pacbnn.errors import CertificateError, DataError, UnusableDataError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.dry_run import matched, prepare, require_bnn, require_untransformed
from pyro_pacbnn.model.likelihoods import Poisson, StudentT
from pyro_pacbnn.model.priors.patterns import some_names
from pyro_pacbnn.nets.tables import ColumnFeatures
from pyro_pacbnn.predictors.base import platform_of

_KNOWN_GUIDES = ("pyro.infer.autoguide", "pyro_pacbnn.")


def split_for(bnn: BNN, data: Data | Split, groups: Any = None, seed: int = 0) -> Split:
    """The data, divided into the rows that the model's prior has seen and those that count."""
    require_bnn(bnn)
    try:
        split = data
        if not isinstance(split, Split):
            split = split_of_tensors(matched(bnn, data), groups, seed, given=data)
        prepare(bnn, split.examples.take(slice(8))[0])
        require_untransformed(bnn, split.examples)
    except DataError as error:
        raise UnusableDataError(*error.args) from error
    record = bnn.provenance.split
    if record is not None and record.trial and split.timeline is None:
        raise CertificateError(
            "this model was fitted to a series, whose later rows are not independent. Use the "
            "certificate of its estimator or its run, which counts spaced rows, or certify "
            "one fixed network on a later period with held_out=True and time"
        )
    if record is not None and split.record != record:
        split = split.recognised(record)
    split.require_unseen(bnn.provenance.seen)
    return split.changed(ignore_label=getattr(bnn.output_likelihood, "ignore_label", None))


def draw_stream(seed: int, model_digest: str) -> int:
    """The noise depends on the trained model, so no training can have adapted to it."""
    return derive_seed(seed, "certify", model_digest)


def terms_of(risks: Risks, split: Split, request: Request, model_digest: str) -> Terms:
    """Call it once a risk has been measured, which also collects the targets."""
    bnn = risks.bnn
    listed = assumptions.of_the_sample(
        request.choices,
        by_subject=split.subjects is not None,
        has_first_part=bnn.provenance.split is not None,
    )
    listed += assumptions_of(bnn)
    listed += assumptions.of_the_loss(risks.loss, risks.likelihood, risks.limits)
    return Terms(
        loss=certified_name(risks.loss),
        loss_settings=risks.loss.settings(),
        loss_range=risks.limits,
        several_targets=risks.several_targets,
        trivial_risk=risks.best_constant(),
        n=len(risks),
        by_subject=split.subjects is not None,
        delta=request.delta,
        choices=request.choices,
        seed=request.seed,
        model_digest=model_digest,
        data_digest=split.digest,
        platform=platform_of(bnn.device, bnn.dtype) + risks.team.description,
        assumptions=tuple(listed),
        note=assumptions.note_on_labels(risks.likelihood, risks.several_targets),
    )


def terms_again(stored: Terms, risks: Risks, split: Split) -> Terms:
    """What `certify` would state now, by the meaning of the stored certificate's format."""
    request = Request(delta=stored.delta, choices=stored.choices, seed=stored.seed)
    found = terms_of(risks, split, request, stored.model_digest)
    if stored.format > 1:
        return found
    low, high = stored.loss_range
    if stored.loss in ("zero-one", "nll"):  # Format 1 states the risk of guessing.
        classes = class_count(risks.likelihood, risks.outputs)
        guessing = math.log(classes) if stored.loss == "nll" else 1 - 1 / classes
    else:
        guessing = high / 4 if stored.loss == "clipped-squared-error" else low + 0.99 * (high - low)
    return replace(found, trivial_risk=guessing)


def assumptions_of(bnn: BNN) -> list[str]:
    """What the audit cannot check about this model."""
    listed = []
    if given := _of_the_user(bnn.net, bnn.provenance.given):
        listed.append(
            f"The pretrained or fixed values of {some_names(given)} do not depend on the bound's "
            "examples."
        )
    if bnn.is_hand_written or _has_own_prior(bnn):
        listed.append(
            "The constants in the hand-written prior do not depend on the bound's examples, and "
            "its densities are normalised."
        )
    if count := bnn.program.learned_numbers:
        listed.append(
            f"The prior's form was chosen without the bound's examples. Its {count:,} learned "
            f"{'number' if count == 1 else 'numbers'} may depend on them, and the KL includes "
            f"{bnn.program.price:,.1f} nats for that."
        )
    if bnn.observer is not None and type(bnn.likelihood) not in (Poisson, StudentT):
        listed.append("The constants in the likelihood do not depend on the bound's examples.")
    inner = getattr(bnn.variational, "inner", None)
    if inner is not None and not type(inner).__module__.startswith(_KNOWN_GUIDES):
        listed.append("The hand-written guide samples from the densities that it reports.")
    return [*listed, assumptions.EXACT_ARITHMETIC]


def _of_the_user(net: nn.Module, given: Sequence[str]) -> list[str]:
    """Our table networks' constants come from the first part, and mean nothing to a reader."""
    layers = (
        (name, layer) for name, layer in net.named_modules() if isinstance(layer, ColumnFeatures)
    )
    ours = {full for name, layer in layers for full, _ in layer.named_buffers(name)}
    return [name for name in given if name not in ours]


def _has_own_prior(bnn: BNN) -> bool:
    priors = bnn.prior.values() if isinstance(bnn.prior, dict) else [bnn.prior]
    return any(p is not None and not type(p).__module__.startswith("pyro_pacbnn.") for p in priors)
