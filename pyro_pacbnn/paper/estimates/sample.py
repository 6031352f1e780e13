"""What every estimate starts from: the KL, the examples, and the training size."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pyro_pacbnn._random import generator
from pyro_pacbnn.certificates.pac_bayes import audit
from pyro_pacbnn.data.bundles import Bundle
from pyro_pacbnn.data.examples import Data, Examples, as_examples, row_hashes
from pyro_pacbnn.errors import CertificateError, DataError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.dry_run import matched, require_bnn
from pyro_pacbnn.model.priors.patterns import some_names
from pyro_pacbnn.sampling.kl import kl
from pyro_pacbnn.stats import scalars

_BATCH_NUMBERS = 2**20


@dataclass(frozen=True, eq=False)
class Sample:
    """Examples sorted by class, and shuffled within each. A regression has one class."""

    examples: Examples
    classes: np.ndarray  # Numbered from 0, with no gaps.
    m: int
    batch_size: int
    caveats: tuple[str, ...]

    def class_rows(self) -> tuple[Tensor, ...]:
        """The positions of each class's examples."""
        return torch.arange(len(self.classes)).split(np.bincount(self.classes).tolist())


def estimate_kl(bnn: BNN, seed: int) -> tuple[float, list[str]]:
    """The KL with a learned prior's price, and caveats for what it leaves out."""
    require_bnn(bnn)
    divergence = kl(bnn, seed=seed)
    if divergence.point_estimates:
        raise CertificateError(
            f"The KL is not finite, because {some_names(divergence.point_estimates)} were fitted "
            "as point estimates, so no PAC-Bayes bound applies. Give them a prior, freeze them, "
            "or let fit_prior fit them on its own part of the data."
        )
    if not bnn.latents or not math.isfinite(divergence.value):
        raise CertificateError(
            "The KL is not finite, as for any point estimate, so no PAC-Bayes bound applies. "
            'Use a prior with the "mean-field" guide, or another guide with a density.'
        )
    caveats = ["The KL is a sample mean."] if divergence.kind == "monte-carlo" else []
    if price := bnn.program.price:  # The audit below names any learning that is not paid for.
        caveats.append(f"The prior was learned, and the KL includes {price:,.1f} nats for that.")
    try:
        audit.check_model(bnn)
    except CertificateError as error:
        caveats.append(f"The theorem does not cover this model: {error}.")
    if bnn.provenance.seen:
        caveats.append(
            "Some fixed or pretrained values were trained before. If that was on the same "
            "examples, the KL is infinite."
        )
    if any(parameter.requires_grad for parameter in bnn.likelihood.parameters()):
        caveats.append(
            "The NLL reads a noise scale that was fitted, and the KL does not pay for it."
        )
    if getattr(bnn.likelihood, "class_weights", None):
        caveats.append("The NLL is weighted by class.")
    return max(0.0, divergence.value) + price, caveats


def estimate_sample(bnn: BNN, data: Data, train_size: int | None, seed: int) -> Sample:
    """The examples that an estimate is measured on, without those that a fitted prior saw."""
    examples = as_examples(matched(bnn, data))
    x, _ = examples.take(slice(1))
    if isinstance(x, Bundle):
        raise CertificateError(
            "The paper's bounds assume one Gaussian input, and this network has several. Use "
            "certify, which assumes nothing about the inputs."
        )
    if not x.is_floating_point():
        raise CertificateError(
            "The paper's bounds assume Gaussian inputs and differentiate in them, so they do not "
            f"apply to inputs of type {x.dtype}. Use certify, which assumes nothing about the "
            "inputs. If these are measurements and not tokens, convert them to floats."
        )
    # A convolution's activations far outnumber its inputs, and should still fit the cache.
    has_filters = any(len(shape) > 2 for shape in bnn.sites.values())
    numbers = _BATCH_NUMBERS // 2 if has_filters else _BATCH_NUMBERS
    batch_size = min(max(numbers // max(x.numel(), 1), 64), 4096)
    m = len(examples) if train_size is None else scalars.count("train_size", train_size)
    caveats = []
    if split := bnn.provenance.split:
        m = split.n if train_size is None else min(m, split.n)
        rows, lack = split.held_back(row_hashes(examples))
        examples = examples if lack else examples.subset(rows)
        caveats.append(f"The prior is fitted, so m counts only the {m:,} examples it has not seen.")

    examples = examples.subset(torch.randperm(len(examples), generator=generator(seed, "estimate")))
    if bnn.output_likelihood.task == "regression":
        return Sample(examples, np.zeros(len(examples), int), m, batch_size, tuple(caveats))

    labels = _labels(examples, batch_size)
    unknown_label = getattr(bnn.output_likelihood, "unknown_label", None)
    if unknown_label is not None and (labels == unknown_label).any():
        unknown = (labels == unknown_label).any(1)
        if unknown.all():
            raise DataError("every label is the unknown one, so there is no NLL to measure")
        caveats.append(f"{int(unknown.sum()):,} examples of unknown classes were left out.")
        examples = examples.subset(~unknown)
        labels = labels[~unknown]
    axis = 0 if labels.shape[1] > 1 else None
    classes = np.unique(labels.numpy(), axis=axis, return_inverse=True)[1].reshape(-1)
    order = np.argsort(classes, kind="stable")
    examples = examples.subset(torch.from_numpy(order))
    return Sample(examples, classes[order], m, batch_size, tuple(caveats))


def _labels(examples: Examples, batch_size: int) -> Tensor:
    """All labels, in one buffer: small tensors between batches would stop memory being reused."""
    first = examples.take(slice(1))[1]
    labels = torch.empty(len(examples), first.numel(), dtype=first.dtype)
    for rows, (_, y) in zip(labels.split(batch_size), examples.batches(batch_size), strict=True):
        rows.copy_(y.reshape(len(y), -1))
    return labels
