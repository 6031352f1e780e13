"""`fit_prior`: a prior trained on one part of the data, which leaves the rest for the bound."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import pandas as pd
import torch
from torch import Tensor, nn

from pyro_pacbnn._checks import require_count, require_one_of, require_positive
from pyro_pacbnn._guard import for_training
from pyro_pacbnn._random import derive_seed, seeded
from pyro_pacbnn.certificates.losses.classification import label_mean
from pyro_pacbnn.data.bundles import Bundle
from pyro_pacbnn.data.examples import Data, Examples, as_examples
from pyro_pacbnn.data.frames import column_names
from pyro_pacbnn.data.row_keys import check_hashes_tell_rows_apart
from pyro_pacbnn.data.split import Split, TrainingPart
from pyro_pacbnn.data.subjects import subjects_of
from pyro_pacbnn.model.bnn import BNN, DEFAULT_PRIOR, LikelihoodSpec, PriorSpec
from pyro_pacbnn.model.dry_run import matched, prepare
from pyro_pacbnn.model.initialisation import fresh_copy
from pyro_pacbnn.model.likelihoods import Classification
from pyro_pacbnn.model.priors import Gaussian
from pyro_pacbnn.model.priors.patterns import match_patterns, some_names
from pyro_pacbnn.model.provenance import marks, record
from pyro_pacbnn.model.provenance.fitted_prior import FittedPrior, row_fields
from pyro_pacbnn.model.provenance.ownership import owned_copy
from pyro_pacbnn.model.pyro_models.pyro_module import is_hand_written
from pyro_pacbnn.model.tensors import all_tensors
from pyro_pacbnn.sampling.frozen import FrozenFeatures
from pyro_pacbnn.sampling.moments import weight_moments
from pyro_pacbnn.training.feeding import Augmentation
from pyro_pacbnn.training.fitting import fit
from pyro_pacbnn.training.optimisers import OptimiserFactory

# The default scale is as wide as it can be before noise changes this share of predicted labels,
# or adds this share to the squared error.
_LABELS_CHANGED = 0.001
_SQUARED_ERROR_ADDED = 0.01
_SCALE_EXAMPLES = 2048
_MOMENT_DRAWS = 200
_NEAR_THE_PRETRAINED = Gaussian(0.1, "pretrained", fan_in=True)


@for_training()
def fit_prior(
    net: nn.Module,
    data: Data | TrainingPart,
    *,
    fraction: float = 0.5,
    groups: Any = None,
    start: str = "fresh",
    bayesian: bool = False,
    prior: PriorSpec = None,
    kl_weight: float | Literal["auto"] | None = None,
    scale: float | Mapping[str, float | None] | None = None,
    epochs: int | None = None,
    likelihood: LikelihoodSpec = None,
    augment: Augmentation | None = None,
    batch_size: int | None = None,
    optimizer: str | OptimiserFactory | None = None,
    lr: float | None = None,
    weight_decay: float | None = None,
    checkpoint: str | Path | None = None,
    resume: bool = False,
    device: str | torch.device = "auto",
    precision: str = "float32",
    seed: int = 0,
    progress: bool = True,
) -> FittedPrior:
    """Train a copy of `net` on a random part of the data, and centre a Gaussian prior on it.

    By default the copy starts from a fresh initialisation, whatever `net` has learned; only
    parameters with `requires_grad=False` keep their values. The prior remembers both parts of the
    split, so pass the same `data` to `fit` and `certify`, which counts only the other part.

    Args:
        net: A plain module. It is not changed.
        data: All the training data, without augmentation.
        fraction: The share that the prior is trained on.
        groups: The subject of each row, where a subject may have several. The split and any
            validation then go by subject. Pass them to `certify` too.
        start: `"pretrained"` fine-tunes from the network's own values, at a default `lr` of 1e-4.
            A certificate then assumes that they have not seen the bound's examples.
        bayesian: Train a posterior, and give each weight its mean and standard deviation. A `BNN`
            built on the result starts as that posterior, and `fit` updates it on the other part.
        prior: With `bayesian`, the prior of that posterior, as for `BNN`. From a pretrained start
            the default is `Gaussian(0.1, "pretrained", fan_in=True)`.
        kl_weight: With `bayesian`, the weight of its KL. By default it is `"auto"`, as in
            `fit`, and so chosen on validation rows of the first part.
        scale: Without `bayesian`, the prior's standard deviation, or a dict from name patterns to
            one, where `None` fixes a layer at its trained values. By default each tensor gets the
            largest share of its own size that barely changes the predictions on the prior's part.
        epochs: By default 10, or on small data enough for 1,500 steps but at most 100. With
            `bayesian`, as in `fit`.
        likelihood: Categorical by default.
        augment: A function applied to each batch of inputs, such as one from `augment`.
        batch_size: By default 64, or with `bayesian` 128.
        optimizer: By default `"adamw"`, or with `bayesian` `"auto"`. The rest is as in `fit`.
        checkpoint: Stages after the first write files beside it, with their number in the name.
    """
    if isinstance(net, nn.Module) and is_hand_written(net):
        raise ValueError("this PyroModule has priors of its own: pass a plain module to fit_prior")
    _check_kind(bayesian, prior, kl_weight, scale)
    require_one_of("start", start, ("fresh", "pretrained"))
    trial = BNN(net, None, likelihood)  # Checks the arguments before any work.
    train = data
    if not isinstance(train, TrainingPart):
        train = _first_part(trial, train, fraction, groups, seed)
    own = train.examples
    is_fresh = start == "fresh"
    fresh = owned_copy(net)
    fresh = fresh_copy(fresh, derive_seed(seed, "prior")) if is_fresh else fresh.cpu()
    scales: Mapping[str, float | Tensor] | None = _given_scales(fresh, scale)

    kept = [name for name, p in fresh.named_parameters() if not (p.requires_grad and is_fresh)]
    kept_statistics = [f"{name}.running_*" for name in record.norms_with_history(fresh)]
    given = (*kept, *kept_statistics, *record.other_buffers(fresh))
    marks.keep_marks(fresh, given)
    if bayesian and prior is None:
        prior = DEFAULT_PRIOR if is_fresh else _NEAR_THE_PRETRAINED
    bnn = BNN(fresh, prior, likelihood, seed=seed if bayesian else 0)
    if is_fresh and bnn.centred_on("pretrained"):
        raise ValueError(
            "fit_prior starts from a fresh initialisation, so the prior has no pretrained values "
            'to be centred on. Pass start="pretrained", or freeze the layers that keep theirs'
        )
    options: dict[str, Any] = {
        "epochs": epochs,
        "batch_size": (128 if bayesian else 64) if batch_size is None else batch_size,
        "optimizer": optimizer or ("auto" if bayesian else "adamw"),
        "lr": lr,
        "weight_decay": weight_decay or 0.0,
        "augment": augment,
        "checkpoint": checkpoint,
        "resume": resume,
        "device": device,
        "precision": precision,
        "seed": derive_seed(seed, "prior"),
        "progress": progress,
    }
    require_count("batch_size", options["batch_size"])
    state: dict[str, Tensor] = {}
    if bayesian:
        history = _fit_posterior(
            bnn, own, train.subjects.codes if train.subjects else None, kl_weight, options
        )
        state, scales = means_and_scales(bnn, seed)
    else:
        history = _fit_point(bnn, own, weight_decay, is_fresh, options)
        scales = _widest_harmless_scales(bnn, own, seed) if scales is None else scales
    return FittedPrior(
        state={
            n: t.detach().to("cpu", copy=True) for n, t in (all_tensors(bnn.net) | state).items()
        },
        scales=scales,
        **row_fields(train.record),
        given=given,
        likelihood=bnn.likelihood.cpu(),
        history=history,
        columns=column_names(data),
        input_form=bnn.input_form if isinstance(own.take([0])[0], Bundle) else None,
        device=bnn.device,
    ).sealed(marks.marks_on(bnn.net))


def _first_part(trial: BNN, data: Data, fraction: float, groups: Any, seed: int) -> TrainingPart:
    examples = as_examples(matched(trial, data))
    subjects = subjects_of(groups, data, len(examples))
    split = Split.undivided(examples, subjects=subjects, seed=seed).drawn(fraction)
    check_hashes_tell_rows_apart(examples, split.hashes, trial.dtype)
    return split.train


def _check_kind(bayesian: bool, prior: PriorSpec, kl_weight: object, scale: object) -> None:
    if not bayesian and (prior is not None or kl_weight is not None):
        raise ValueError("prior and kl_weight are those of a posterior: pass bayesian=True")
    if bayesian and scale is not None:
        raise ValueError(
            "with bayesian=True the data sets the scales: pass prior in place of scale"
        )
    if isinstance(prior, FittedPrior):
        raise ValueError("prior must not be a fitted one, which may have seen the bound's examples")


def _fit_point(
    bnn: BNN, own: Examples, weight_decay: float | None, is_fresh: bool, options: dict[str, Any]
) -> pd.DataFrame:
    if options["optimizer"] == "adamw":
        decay = 0.05 if weight_decay is None else weight_decay
        options = options | {
            "lr": options["lr"] or (3e-3 if is_fresh else 1e-4),
            "weight_decay": decay,
        }
    if options["epochs"] is None:
        steps = math.ceil(len(own) / options["batch_size"])
        options = options | {"epochs": min(100, max(10, math.ceil(1500 / steps)))}
    return fit(bnn, own, **options)


def _fit_posterior(
    bnn: BNN,
    own: Examples,
    groups: Tensor | None,
    kl_weight: float | Literal["auto"] | None,
    options: dict[str, Any],
) -> pd.DataFrame:
    prepare(bnn, own.take(slice(8))[0])
    if not bnn.sites:
        raise ValueError("bayesian=True needs a prior that makes some weights random")
    if bnn.own_latents:
        raise ValueError(
            f"bayesian=True carries over the posterior of weights only, and would lose that of "
            f'{some_names(bnn.own_latents)}. For a noise, use likelihoods.Gaussian("learned")'
        )
    if kl_weight is None or kl_weight == "auto":
        return fit(bnn, own, kl_weight="auto", groups=groups, **options)
    return fit(bnn, own, kl_weight=kl_weight, **options).assign(stage=1, kl_weight=kl_weight)


def means_and_scales(bnn: BNN, seed: int) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Those of each random weight under the guide."""
    moments = weight_moments(bnn, _MOMENT_DRAWS, seed)
    # A draw must not vanish in the rounding of its mean.
    scales = {n: s.maximum(1e-4 * mean.abs() + 1e-8).cpu() for n, (mean, s) in moments.items()}
    return {name: mean for name, (mean, _) in moments.items()}, scales


def _given_scales(
    net: nn.Module, scale: float | Mapping[str, float | None] | None
) -> dict[str, float] | None:
    if scale is None:
        return None
    matched = match_patterns(net, scale if isinstance(scale, Mapping) else {"*": scale})
    scales = {name: value for name, value in matched.items() if value is not None}
    for value in scales.values():
        require_positive("scale", value)
    return {name: float(value) for name, value in scales.items()}


@torch.no_grad()
def _widest_harmless_scales(point: BNN, examples: Examples, seed: int) -> dict[str, float]:
    """Each tensor's scale: the largest share of its size at which noise does little harm."""
    trained = {name: p for name, p in point.net.named_parameters() if p.requires_grad}
    sizes = {name: max(float(p.square().mean().sqrt()), 1e-3) for name, p in trained.items()}
    chosen = examples.subset(slice(_SCALE_EXAMPLES))
    batches = [(point.place(x), y) for x, y in chosen.batches(math.ceil(len(chosen) / 16))]

    frozen = FrozenFeatures.open(point, batches[0][0])
    inputs = [frozen(x) if frozen else x for x, _ in batches]

    def outputs_at(share: float) -> Tensor:
        def noisy() -> dict[str, Tensor]:
            return {
                f"net.{n}": p + share * sizes[n] * torch.randn_like(p) for n, p in trained.items()
            }

        with seeded(seed, "prior scale"):
            return torch.cat(
                [torch.func.functional_call(point.predicting(), noisy(), (x,)) for x in inputs]
            )

    likelihood = point.output_likelihood
    clean = outputs_at(0.0)
    targets = likelihood.targets(clean, torch.cat([y for _, y in batches]))

    def is_harmless(share: float) -> bool:
        outputs = outputs_at(share)
        if isinstance(likelihood, Classification):
            before, after = (likelihood.logits(o).argmax(-1) for o in (clean, outputs))
            return (
                float(label_mean(likelihood, (before != after).float(), targets).mean())
                <= _LABELS_CHANGED
            )
        others = (likelihood.mean(outputs), targets)
        added, residual = (likelihood.residuals(clean, other).square().mean() for other in others)
        return bool(added <= _SQUARED_ERROR_ADDED * residual)

    share = next((2.0**-k for k in range(4, 9) if is_harmless(2.0**-k)), 2.0**-9)
    return {name: float(f"{share * size:.3g}") for name, size in sizes.items()}
