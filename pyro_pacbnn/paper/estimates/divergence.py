"""Whether log E_prior exp(T(w)), the paper's log-partition term, has a finite value.

No sample of prior draws can tell, so this reads the structure. With D random layers in series,
scaling the weights by r steepens the decision boundary by r^D, and T grows like r^D log r. A
Gaussian log-density falls like r^2. So D = 1 is finite under a Gaussian prior, D >= 2 is not, and
a Laplace or heavier tail loses at D = 1. A squared error doubles the power, and loses at D = 1.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.distributions import Distribution, MultivariateNormal, Normal, constraints

from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.distributions import NormalScaleMixture

_ADDITIVE = ("AddBackward", "SubBackward", "CatBackward", "StackBackward")


def divergence_cause(bnn: BNN, weights: Mapping[str, Tensor], x: Tensor) -> str | None:
    """What in the model makes the term infinite, or None if it is finite."""
    # Weights that are a function of other latents may have any tails.
    priors = bnn.fixed_priors() if bnn.sites.keys() <= bnn.latents.keys() else None
    if priors is not None and all(map(_is_bounded, priors.values())):
        return None
    depth = random_depth(bnn, weights, x)
    if depth >= 2:
        return f"{depth} random layers in series"
    if bnn.output_likelihood.task == "regression":
        return "a squared error with unbounded weights"
    if priors is None or not all(_is_bounded(p) or _is_gaussian(p) for p in priors.values()):
        return "a prior whose tails may be heavier than a Gaussian's"
    return None


def random_depth(bnn: BNN, weights: Mapping[str, Tensor], x: Tensor) -> int:
    """The most times that a path from input to output is multiplied by random weights."""
    x = x.detach().requires_grad_()
    leaves = {name: weight.detach().requires_grad_() for name, weight in weights.items()}
    with torch.enable_grad():
        outputs = bnn.run(leaves, x.clone())
    root = outputs.grad_fn  # In torch 2.6 a custom Function's node dies with its outputs.
    if root is None:
        return 0
    origins = {id(leaf): _Origin(None, leaf.ndim) for leaf in leaves.values()}
    origins[id(x)] = _Origin(0, None)
    known: dict[Node, _Origin] = {}
    stack = [root]  # No recursion, as an unrolled sequence is a very deep graph.
    while stack:
        node = stack[-1]
        inputs = [child for child, _ in node.next_functions if child is not None]
        waiting = [child for child in inputs if child not in known]
        if waiting:
            stack.extend(waiting)
            continue
        stack.pop()
        if hasattr(node, "variable"):  # A leaf of the graph.
            known[node] = origins.get(id(node.variable), _Origin(None, None))
        else:
            known[node] = _combine(node.name(), (known[child] for child in inputs))
    return known[root].depth or 0


class _Origin(NamedTuple):
    """What a value in the graph depends on."""

    depth: int | None  # Set if it depends on the input.
    weight_ndim: int | None  # Set if it depends on random weights, and not on the input.


def _combine(operation: str, operands: Iterable[_Origin]) -> _Origin:
    """The origin of an operation's result, from those of its operands."""
    operands = list(operands)
    depths = [operand.depth for operand in operands if operand.depth is not None]
    ndims = [operand.weight_ndim for operand in operands if operand.weight_ndim is not None]
    if not depths:
        return _Origin(None, max(ndims, default=None))
    if operation.startswith(_ADDITIVE):
        factors = 0
    elif any(word in operation for word in ("Mul", "Div", "Norm", "Prelu", "Mv")):
        factors = min(1, len(ndims))  # Here a vector is a gain, not a bias.
    else:
        factors = sum(ndim >= 2 for ndim in ndims)  # A fused recurrent layer holds several.
    return _Origin(max(depths) + factors, None)


def _is_bounded(prior: Distribution) -> bool:
    return isinstance(prior.support, constraints.interval)


def _is_gaussian(prior: Distribution) -> bool:
    component = getattr(prior, "component_distribution", prior)
    return isinstance(component, Normal | MultivariateNormal | NormalScaleMixture)
