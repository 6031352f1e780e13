"""`fit_prior`: a prior trained on one part of the data, which leaves the rest for the bound."""

import math
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from pyro_pacbnn._checks import require_positive
from pyro_pacbnn._random import derive_seed, seeded
from pyro_pacbnn.bounds.certificates.rows import check_hashes_tell_rows_apart, stable_hashes
from pyro_pacbnn.data.examples import Data, Examples, as_examples
from pyro_pacbnn.data.splits import split_indices
from pyro_pacbnn.model import marks, provenance
from pyro_pacbnn.model.bnn import BNN, LikelihoodSpec
from pyro_pacbnn.model.fitted_prior import FittedPrior
from pyro_pacbnn.model.hand_written import is_hand_written
from pyro_pacbnn.model.initialisation import fresh_copy
from pyro_pacbnn.model.likelihoods import Classification
from pyro_pacbnn.model.ownership import owned_copy
from pyro_pacbnn.model.patterns import match_patterns
from pyro_pacbnn.model.tensors import all_tensors
from pyro_pacbnn.training.feeding import Augmentation
from pyro_pacbnn.training.loop import fit
from pyro_pacbnn.training.optimisers import OptimiserFactory

# The default scale is as wide as it can be before noise changes this share of predicted labels,
# or adds this share to the squared error.
_LABELS_CHANGED = 0.001
_SQUARED_ERROR_ADDED = 0.01
_SCALE_EXAMPLES = 2048


def fit_prior(
    net: nn.Module,
    data: Data,
    *,
    fraction: float = 0.5,
    scale: float | Mapping[str, float | None] | None = None,
    epochs: int | None = None,
    likelihood: LikelihoodSpec = None,
    augment: Augmentation | None = None,
    batch_size: int = 64,
    optimizer: str | OptimiserFactory = "adamw",
    lr: float | None = None,
    weight_decay: float | None = None,
    checkpoint: str | Path | None = None,
    resume: bool = False,
    device: str | torch.device = "auto",
    seed: int = 0,
    progress: bool = True,
) -> FittedPrior:
    """Train a copy of `net` on a random part of the data, and centre a Gaussian prior on it.

    The copy starts from a fresh initialisation, whatever `net` has learned; only parameters with
    `requires_grad=False` keep their values. The prior remembers both parts of the split, so pass
    the same `data` to `fit` and `certify`, which counts only the other part.

    Args:
        net: A plain module. It is not changed.
        data: All the training data, without augmentation.
        fraction: The share that the prior is trained on.
        scale: The prior's standard deviation, or a dict from name patterns to one, where `None`
            fixes a layer at its trained values. By default each tensor gets a share of its own
            size: the largest that barely changes the predictions on the prior's part.
        epochs: By default 10, or on small data enough for 1,500 steps but at most 100.
        likelihood: Categorical by default.
        augment: A function applied to each batch of inputs, such as one from `augment`.
        batch_size: As in `fit`, like the rest of the arguments.
    """
    if isinstance(net, nn.Module) and is_hand_written(net):
        raise ValueError("this PyroModule has priors of its own: pass a plain module to fit_prior")
    examples = as_examples(data)
    prior_rows, bound_rows = split_indices(len(examples), fraction, seed)
    BNN(net, None, likelihood)  # Checks the arguments before any work.
    fresh = fresh_copy(owned_copy(net), derive_seed(seed, "prior"))
    scales = _given_scales(fresh, scale)
    hashes, own = stable_hashes(examples), examples.subset(prior_rows)

    frozen = [name for name, p in fresh.named_parameters() if not p.requires_grad]
    kept_statistics = [f"{name}.running_*" for name in provenance.norms_with_history(fresh)]
    given = (*frozen, *kept_statistics, *provenance.other_buffers(fresh))
    marks.keep_marks(fresh, given)
    point = BNN(fresh, None, likelihood)
    check_hashes_tell_rows_apart(examples, hashes, point.dtype)
    if optimizer == "adamw":
        lr, weight_decay = lr or 3e-3, 0.05 if weight_decay is None else weight_decay
    steps = math.ceil(len(own) / max(1, batch_size))
    history = fit(
        point,
        own,
        epochs=min(100, max(10, math.ceil(1500 / steps))) if epochs is None else epochs,
        batch_size=batch_size,
        optimizer=optimizer,
        lr=lr,
        weight_decay=weight_decay or 0.0,
        augment=augment,
        checkpoint=checkpoint,
        resume=resume,
        device=device,
        seed=derive_seed(seed, "prior"),
        progress=progress,
    )
    return FittedPrior(
        state={name: t.detach().to("cpu", copy=True) for name, t in all_tensors(point.net).items()},
        scales=_widest_harmless_scales(point, own, seed) if scales is None else scales,
        prior_rows=hashes[prior_rows],
        bound_rows=hashes[bound_rows],
        given=given,
        likelihood=point.likelihood.cpu(),
        history=history,
    ).sealed(marks.marks_on(point.net))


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
    trained = {name: p for name, p in point.net.named_parameters() if p.requires_grad}
    sizes = {name: max(float(p.square().mean().sqrt()), 1e-3) for name, p in trained.items()}
    chosen = examples.subset(slice(_SCALE_EXAMPLES))
    batches = [(point.place(x), y) for x, y in chosen.batches(math.ceil(len(chosen) / 16))]

    def outputs_at(share: float) -> Tensor:
        def noisy() -> dict[str, Tensor]:
            return {
                f"net.{n}": p + share * sizes[n] * torch.randn_like(p) for n, p in trained.items()
            }

        with seeded(seed, "prior scale"):
            return torch.cat(
                [torch.func.functional_call(point.predicting(), noisy(), x) for x, _ in batches]
            )

    likelihood, clean = point.reader, outputs_at(0.0)
    targets = likelihood.targets(clean, torch.cat([y for _, y in batches]))

    def is_harmless(share: float) -> bool:
        outputs = outputs_at(share)
        if isinstance(likelihood, Classification):
            before, after = (likelihood.logits(o).argmax(-1) for o in (clean, outputs))
            return float((before != after).float().mean()) <= _LABELS_CHANGED
        before, after = (likelihood.mean(o) for o in (clean, outputs))
        added, residual = ((before - other).square().mean() for other in (after, targets))
        return bool(added <= _SQUARED_ERROR_ADDED * residual)

    share = next((2.0**-k for k in range(4, 9) if is_harmless(2.0**-k)), 2.0**-9)
    return {name: float(f"{share * size:.3g}") for name, size in sizes.items()}
