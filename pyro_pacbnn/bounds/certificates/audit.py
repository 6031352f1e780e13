"""What must hold before any number may be called a certificate."""

import hashlib

import torch
from torch import Tensor, nn

from pyro_pacbnn._random import seeded
from pyro_pacbnn.bounds.certificates.certificate import count_in_words
from pyro_pacbnn.data.examples import Data, Examples, as_examples, row_hashes
from pyro_pacbnn.data.splits import locate
from pyro_pacbnn.errors import CertificateError, DataError
from pyro_pacbnn.model import provenance
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.distributions import tensors_in
from pyro_pacbnn.model.fitted_prior import FittedPrior, all_tensors
from pyro_pacbnn.model.latents import latent_sites, probe_values
from pyro_pacbnn.model.likelihoods import Bernoulli, Categorical, Gaussian
from pyro_pacbnn.model.patterns import some_names
from pyro_pacbnn.model.probing import require_bnn, require_finite
from pyro_pacbnn.sampling.density import require_normalised_prior
from pyro_pacbnn.sampling.per_example import nearly_equal


def check_model(bnn: BNN) -> None:
    """Refuse a model in which anything but the guide may have learned from the data."""
    require_bnn(bnn)
    if type(bnn.likelihood) not in (Categorical, Bernoulli, Gaussian):
        raise CertificateError(
            f"{type(bnn.likelihood).__name__} is not a shipped likelihood, and what it learns is "
            "outside the KL. Move its computation into the network"
        )
    if bnn.dtype not in (torch.float32, torch.float64):
        raise CertificateError(f"{bnn.dtype} is too coarse for exact draws: call bnn.float()")
    if not all(parameter.isfinite().all() for parameter in bnn.variational.parameters()):
        raise CertificateError("the guide's parameters are not finite: train it again")
    _check_prior_is_fixed(bnn)
    check_unchanged(bnn)
    for name, layer in bnn.net.named_modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.running_mean is None:
            raise CertificateError(
                f"the batch norm {name!r} has no running statistics, so each output depends on its "
                "batch-mates. Use track_running_stats=True, or group or layer norm"
            )
    if used := bnn.provenance.used_norms:
        raise CertificateError(
            f"the batch-norm statistics of {some_names(used)} had seen data before the BNN was "
            'built. Start from a fresh network, use fit_prior, or declare loc="pretrained"'
        )


def _check_prior_is_fixed(bnn: BNN) -> None:
    with seeded(0, "prior check"), torch.enable_grad():
        trace, weights = bnn.program.trace(probe_values(bnn.latents, bnn.program.anchor))
    read = tensors_in([[site["fn"] for site in latent_sites(trace).values()], [*weights.values()]])
    if any(t.requires_grad for t in read) or next(bnn.program.shelf.parameters(), None) is not None:
        raise CertificateError(
            "the prior is learnable: it reads a pyro.param or a tensor that requires gradients, so "
            "training fits it to the data. Make that a constant or a latent, or use fit_prior"
        )
    require_normalised_prior(bnn, trace)
    first, second = (provenance.fingerprint(bnn.program, bnn.latents, seed) for seed in (1, 2))
    if first != second:
        raise CertificateError(
            "the prior has randomness that Pyro does not see, or a density that is not a number. "
            "Draw every random value with pyro.sample"
        )
    if changed := provenance.changed_marks(bnn.provenance.fingerprint, first):
        raise CertificateError(
            f"the prior of {some_names(changed)} has changed since the BNN was built, so it may "
            "depend on the data. A prior must be fixed before training"
        )


def check_unchanged(bnn: BNN) -> None:
    before, now = bnn.provenance.digests, provenance.digests(bnn.net, bnn.program)
    changed = [name for name in before | now if before.get(name) != now.get(name)]
    if not changed:
        return
    if dict(bnn.net.named_buffers()).keys() >= set(changed):
        raise CertificateError(
            f"batch-norm statistics or other buffers were fitted on the data "
            f"({some_names(changed)}), "
            'which makes the KL infinite. Train with objective="certificate", which freezes them, '
            "or let fit_prior fit them on its own part of the data"
        )
    raise CertificateError(
        f"deterministic values were fitted or changed after the BNN was built "
        f"({some_names(changed)}), which makes the KL infinite. Give them a prior, freeze them "
        "with requires_grad_(False), or let fit_prior train them on its own part of the data"
    )


def bound_examples(bnn: BNN, data: Data) -> tuple[Examples, str]:
    """The examples that the bound may count, and a digest of them that ignores their order."""
    try:
        examples = as_examples(data)
        if examples.flaw:
            raise CertificateError(
                f"the DataLoader or Dataset {examples.flaw}, so n would be wrong. Pass each "
                "example exactly once, such as the plain Dataset"
            )
        hashes = stable_hashes(examples)
    except DataError as error:
        raise _UnusableDataError(*error.args) from error
    if isinstance(bnn.prior, FittedPrior):
        rows, missing = locate(bnn.prior.bound_rows, hashes)
        if missing:
            seen = len(locate(bnn.prior.prior_rows, hashes)[0])
            raise CertificateError(
                f"{missing} of the {len(bnn.prior.bound_rows)} examples that fit_prior held back "
                f"for the bound are not in this data, and the prior was trained on {seen} of those "
                "that are. Pass all the data that fit_prior was given, unchanged, in any order"
            )
    else:
        rows = hashes.argsort(stable=True)
    _check_given_values_are_unrelated(bnn, hashes[rows])
    # In the order of their hashes, so that shuffling the data changes nothing.
    digest = hashlib.sha256(hashes[rows].numpy().astype("<i8").tobytes()).hexdigest()[:16]
    return examples.subset(rows), digest


def _check_given_values_are_unrelated(bnn: BNN, hashes: Tensor) -> None:
    for sample in bnn.provenance.seen_rows:
        # Not any overlap at all: two independent samples of a table may share a few rows.
        if torch.isin(torch.tensor(sample), hashes).float().mean() > 0.1:
            raise CertificateError(
                f"the pretrained or fixed values of {some_names(bnn.provenance.given)} come from a "
                "network that was fitted on these examples. Certify on other data, or use "
                "fit_prior on a network with nothing frozen"
            )


def check_hashes_tell_rows_apart(examples: Examples, hashes: Tensor, dtype: torch.dtype) -> None:
    """Hashes see float32. Rows that differ only beyond it could swap sides of a split."""
    order = hashes.argsort()
    repeats = (hashes[order].diff() == 0).nonzero().flatten()
    for positions in repeats.split(512) if len(repeats) else ():
        first, second = (examples.take(order[positions + shift])[0] for shift in (0, 1))
        as_seen = dtype if first.is_floating_point() else first.dtype
        if not torch.equal(first.to(as_seen), second.to(as_seen)):
            raise CertificateError(
                "some examples differ only beyond float32's seven digits, as long ids and "
                "timestamps do, so the split cannot be recognised. Renumber or shift them"
            )


class _UnusableDataError(CertificateError, DataError):
    """Bad data is both: callers catch either."""


def stable_hashes(examples: Examples) -> Tensor:
    """The examples' hashes, if a second reading in other batches gives the same."""
    with seeded(0, "reading"):
        hashes = row_hashes(examples)
        if not examples.in_memory and not torch.equal(hashes, row_hashes(examples, 383)):
            raise CertificateError(
                "the Dataset reads differently the second time, as it does with random "
                "augmentation. Pass it without, and augment through fit_prior(augment=...)"
            )
    return hashes


def is_noisy(bnn: BNN, x: Tensor) -> bool:
    """Whether the network draws random numbers of its own, even at fixed weights."""
    weights, runs = bnn.mean_weights(), []
    for seed in (0, 1):
        with seeded(seed, "noise check"):
            before = generator_state(bnn.device)
            runs.append(bnn.run(weights, x))
            if generator_state(bnn.device) != before:
                return True
    return not nearly_equal(*runs)


def generator_state(device: torch.device) -> bytes:
    states = [torch.get_rng_state()]
    if device.type == "cuda":
        states.append(torch.cuda.get_rng_state(device))
    return torch.cat(states).numpy().tobytes()


def check_examples_are_separate(bnn: BNN, x: Tensor, noisy: bool) -> None:
    """Refuse a network whose output for one example depends on the rest of the batch."""
    weights = bnn.mean_weights()

    def run(inputs: Tensor) -> Tensor:
        with seeded(0, "batch check"):
            return bnn.run(weights, inputs)

    together = run(x)
    require_finite(together)
    for row in {0, len(x) // 2, len(x) - 1}:
        # Noise lines up only between batches of one shape.
        copies, position = (len(x), row) if noisy else (2, 0)
        apart = together.clone()
        apart[row] = run(x[row].expand(copies, *x.shape[1:]))[position]
        if not nearly_equal(apart, together):
            raise CertificateError(
                "the network's output for an example depends on its batch-mates, so it is not one "
                "predictor. Normalise and attend within each example, not across the batch"
            )


def model_digest(bnn: BNN) -> str:
    """Names everything that shapes the predictions and the KL."""
    tensors = all_tensors(bnn)
    listing = ";".join(f"{name}={provenance.digest(tensors[name])}" for name in sorted(tensors))
    return hashlib.sha256(listing.encode()).hexdigest()[:16]


def assumptions(bnn: BNN, choices: int) -> list[str]:
    """What every certificate rests on and the library cannot check."""
    fitted = isinstance(bnn.prior, FittedPrior)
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
    if bnn.is_hand_written or has_own_prior(bnn):
        listed.append(
            "The constants in the hand-written prior do not depend on the bound's examples, and "
            "its densities are normalised."
        )
    inner = getattr(bnn.variational, "inner", None)
    if inner is not None and not type(inner).__module__.startswith("pyro.infer.autoguide"):
        listed.append("The hand-written guide samples from the densities that it reports.")
    listed.append("Pseudo-random numbers count as random, and rounding in the network as exact.")
    return listed


def has_own_prior(bnn: BNN) -> bool:
    priors = bnn.prior.values() if isinstance(bnn.prior, dict) else [bnn.prior]
    return any(p is not None and not type(p).__module__.startswith("pyro_pacbnn.") for p in priors)
