"""Theorem 2 of the paper, as printed and corrected, evaluated on a sample."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import islice
from typing import Any

import numpy as np
import torch
from scipy.special import logsumexp, softmax

from pyro_pacbnn import _arviz
from pyro_pacbnn._guard import in_full_precision
from pyro_pacbnn._random import seeded
from pyro_pacbnn.data.examples import Data, as_examples
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.dry_run import matched, prepare
from pyro_pacbnn.model.forward.modes import evaluating
from pyro_pacbnn.paper.estimates.divergence import divergence_cause
from pyro_pacbnn.paper.estimates.estimate import Estimate, best_on_curve
from pyro_pacbnn.paper.estimates.gradient_terms import bennett_term, tilted_gradient, variance_bound
from pyro_pacbnn.paper.estimates.input_gradients import Measured, measure
from pyro_pacbnn.paper.estimates.sample import Sample, estimate_kl, estimate_sample
from pyro_pacbnn.sampling.draws import weight_draws
from pyro_pacbnn.sampling.reference_forward import ReferenceForward
from pyro_pacbnn.stats import scalars

_NUMBERS_IN_FLIGHT = 2**23
_DRAWS_IN_FLIGHT = 8


@in_full_precision()
def gradient_bound(
    bnn: BNN,
    data: Data,
    *,
    form: str = "paper",
    draws: int = 100,
    delta: float = 0.05,
    train_size: int | None = None,
    lams: Sequence[float] | None = None,
    seed: int = 0,
) -> Estimate:
    """Estimate the paper's bound on the gap between test and training NLL. It is no guarantee.

    With l the NLL at weights w and m the number of training examples, the printed form is

        gap <= (log E_prior exp(T(w)) + KL + log(1/delta)) / lam
        T(w) = (2 lam^2/m) E[ |grad_x l|^2 int_0^1 exp(-a l) / E exp(-a l) da ]

    It is false in general and infinite for deep networks. The corrected form is a theorem if the
    inputs of each class y are N(mu_y, Sigma_y), or for regression if x and y are jointly Gaussian:

        gap <= (E_posterior Psi(w) + KL + log(J/delta)) / lam
        Psi(w) = m [t L + log((v + L^2 exp(-t (L^2 + v)/L)) / (v + L^2))],  t = lam/m
        v = E[ grad_x l' Sigma_y grad_x l + (L_y - L)^2 ]

    where L is the mean loss, L_y that of class y, and J the number of values of lam.

    Args:
        bnn: The trained model. It is not changed.
        data: Examples that stand in for their distribution. For the corrected form hold them out.
        form: `"paper"` or `"corrected"`.
        draws: The number of weight draws. Each costs a forward and a backward pass over `data`.
        delta: The failure probability in the formula.
        train_size: m, where `data` is held out or a subset. A fitted prior's examples never count.
        lams: The values of lambda to try. By default 100, from sqrt(m) to m for the paper's form
            and from 1 to 100 m for the corrected one.
        seed: Seeds the draws.

    Raises:
        CertificateError: If the bound does not apply, as for integer inputs or point estimates.
    """
    if form not in ("paper", "corrected"):
        raise CertificateError(f'form must be "paper" or "corrected", not {form!r}.')
    draws = scalars.count("draws", draws)
    delta = scalars.probability("delta", delta)
    data = as_examples(matched(bnn, data))
    prepare(bnn, data.take(slice(8))[0])
    kl, model_caveats = estimate_kl(bnn, seed)
    with _differentiable(bnn), evaluating(bnn), seeded(seed, "gradient bound"):
        sample = estimate_sample(bnn, data, train_size, seed)
        grid = _lambdas(lams, form, sample.m)
        definition = ReferenceForward(bnn.predicting(), sample.examples, thorough=False)
        definition.require_separate_examples()
        measured = _measurements(bnn, sample, form, draws, seed)
        if form == "paper":
            cause = divergence_cause(bnn.predicting(), bnn.mean_weights(), definition.x)
            parts, caveats = _printed(measured, sample.m, grid, kl - math.log(delta), cause)
        else:
            cost = kl + scalars.confidence_cost(delta, len(grid))
            parts = _corrected(measured, sample, grid, cost)
            caveats = _corrected_caveats(bnn, held_out=train_size is not None)
    if len(grid) > 1 and parts["lam"] in (grid[0], grid[-1]):
        caveats.append("The least gap lies at an end of the range of lambda.")
    if parts["gradient_norm"] == 0:
        caveats.append("The loss has no gradient in the input, which is all that the theorem sees.")
    return Estimate(
        source="Theorem 2",
        form=form,
        kl=kl,
        m=sample.m,
        delta=delta,
        draws=draws,
        caveats=(*caveats, *model_caveats, *sample.caveats),
        **parts,
    )


@contextmanager
def _differentiable(bnn: BNN) -> Iterator[None]:
    """Gradients can be turned on inside. cuDNN has none for a recurrent layer in evaluation."""
    recurrent = any(isinstance(layer, torch.nn.RNNBase) for layer in bnn.net.modules())
    without_cudnn = recurrent and bnn.device.type == "cuda"
    kernels = torch.backends.cudnn.flags(enabled=False) if without_cudnn else nullcontext()
    with torch.inference_mode(False), torch.no_grad(), kernels:
        yield


def _lambdas(lams: Sequence[float] | None, form: str, m: int) -> np.ndarray:
    """The values of lambda to try, in rising order."""
    if lams is None:
        ends = (math.sqrt(m), m) if form == "paper" else (1.0, 100 * m)
        return np.unique(np.geomspace(*ends, 100))
    grid = np.unique(np.asarray(lams, dtype=np.float64))
    if not len(grid) or not np.all((grid > 0) & np.isfinite(grid)):
        raise CertificateError("lams must hold at least one value, each positive and finite.")
    return grid


def _measurements(bnn: BNN, sample: Sample, form: str, draws: int, seed: int) -> Iterator[Measured]:
    """Each draw's losses and gradients: from the prior for the paper's form, else the posterior."""
    source = "prior" if form == "paper" else "posterior"
    networks = weight_draws(bnn, draws, seed, "gradient bound", source=source)
    numbers = sum(shape.numel() for shape in bnn.sites.values()) + 4 * len(sample.examples)
    at_once = min(max(_NUMBERS_IN_FLIGHT // numbers, 1), _DRAWS_IN_FLIGHT)
    for _ in range(0, draws, at_once):
        yield from measure(bnn, sample, list(islice(networks, at_once)), whiten=form != "paper")


def _printed(
    measured: Iterator[Measured], m: int, lams: np.ndarray, cost: float, cause: str | None
) -> tuple[dict[str, Any], list[str]]:
    """The fields of an `Estimate` for the theorem as printed, and its caveats."""
    tilted, norms = np.array(
        [(tilted_gradient(draw.losses, draw.squares), draw.mean_square_norm) for draw in measured]
    ).T
    rates = 2 * tilted / m
    log_partition = np.array([logsumexp(lam**2 * rates) for lam in lams]) - math.log(len(rates))
    parts = best_on_curve(lams, np.maximum(log_partition, 0), cost)
    exponents = parts["lam"] ** 2 * rates
    tail = _arviz.pareto_k(exponents)
    caveats = [
        "Theorem 2 as printed is false in general: its term can lie below the true one. "
        'form="corrected" repairs it, and certify gives a proven bound.',
        "It assumes Gaussian inputs in each class, and puts sample means in place of expectations "
        "over the data and the prior. Lambda is chosen without paying for the choice.",
    ]
    if cause:
        caveats.append(
            f"With {cause}, the expectation over the prior has no finite bound. The number "
            "describes typical prior draws only, however good its diagnostics look."
        )
    if tail > 0.7:
        caveats.append("Pareto k is above 0.7: a few prior draws decide the gradient term.")
    parts |= {
        "diverges": cause is not None,
        "gradient_norm": float(norms.mean()),
        "pareto_k": float(tail) if math.isfinite(tail) else None,
        "ess": float(1 / np.square(softmax(exponents)).sum()),
    }
    return parts, caveats


def _corrected(
    measured: Iterator[Measured], sample: Sample, lams: np.ndarray, cost: float
) -> dict[str, Any]:
    """The fields of an `Estimate` for the corrected theorem."""
    total = np.zeros_like(lams)
    norms = []
    for draw in measured:
        variance = variance_bound(draw.losses, draw.squares, sample.classes)
        total += bennett_term(float(draw.losses.mean()), variance, lams, sample.m)
        norms.append(draw.mean_square_norm)
    parts = best_on_curve(lams, total / len(norms), cost)
    return parts | {"gradient_norm": float(np.mean(norms))}


def _corrected_caveats(bnn: BNN, *, held_out: bool) -> list[str]:
    regression = bnn.output_likelihood.task == "regression"
    law = "jointly Gaussian inputs and targets" if regression else "Gaussian inputs in each class"
    caveats = [
        f"The corrected bound is a theorem for {law}, and its gradient term depends on their "
        "unknown distribution. Here a sample stands in for that. certify gives a proven bound."
    ]
    if not held_out:
        caveats.append(
            "On the training examples the gradient term comes out too low, sometimes by far. "
            "Pass held-out data and train_size."
        )
    reader: Any = bnn.output_likelihood
    if regression and (bnn.observer or reader.scale == "input" or reader.transform.knee):
        caveats.append("The NLL's least value is read off the sample.")
    return caveats
