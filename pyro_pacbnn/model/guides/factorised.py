"""Tell from what a guide does whether its latents are independent Gaussians, and which ones.

The guide runs once without drawing. Each Gaussian site gives a stand-in, which is followed through
every operation. Anything that is not known to keep the elements Gaussian and apart ends that.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.poutine.util import prune_subsample_sites, site_is_subsample
from torch import Tensor

from pyro_pacbnn._private_names import Handler, TraceSite
from pyro_pacbnn.model.distributions import elementwise, is_family, tensors_in
from pyro_pacbnn.model.forward.recording import random_state
from pyro_pacbnn.model.guides import Normals
from pyro_pacbnn.model.priors.dependency_tracking import Follower
from pyro_pacbnn.model.priors.latents import Latent, weighted_site

# Each element of the result is one element of the first argument.
_REARRANGEMENTS = frozenset(
    [
        *("view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "squeeze"),
        *("unsqueeze", "expand", "t", "transpose", "permute", "contiguous", "clone"),
        *("__getitem__", "narrow", "split", "chunk", "unbind"),
    ]
)
# Pyro's usual first values for a parameter, which are drawn and thrown away on every later call.
_FIRST_VALUES: dict[object, Callable[..., Tensor]] = {
    torch.randn: torch.ones,
    torch.rand: torch.ones,
    torch.randn_like: torch.ones_like,
    torch.rand_like: torch.ones_like,
}


@dataclass(frozen=True)
class _Gaussians:
    """A tensor loc + scale e for standard normal e, or its exponential.

    `source` numbers each element's e, so that two elements with one e can be found.
    """

    source: Tensor
    loc: Tensor
    scale: Tensor
    is_exponential: bool = False

    def plus(self, shift: Tensor | float) -> "_Gaussians | None":
        if not self.is_exponential:
            return replace(self, loc=self.loc + shift)
        return None if torch.as_tensor(shift).any() else self

    def times(self, factor: Tensor | float) -> "_Gaussians | None":
        if not self.is_exponential:
            return replace(self, loc=self.loc * factor, scale=self.scale * factor)
        factor = torch.as_tensor(factor).to(self.loc)
        return replace(self, loc=self.loc + factor.log()) if (factor > 0).all() else None

    def expanded(self, shape: torch.Size) -> "_Gaussians":
        source, loc, scale = (part.expand(shape) for part in (self.source, self.loc, self.scale))
        return replace(self, source=source, loc=loc, scale=scale)


def _after(name: str, law: _Gaussians, constant: Any, is_first: bool) -> _Gaussians | None:
    """The law after an operation on it and a constant, or None if that is no longer of its kind."""
    if name == "exp" and not law.is_exponential:
        return replace(law, is_exponential=True)
    if name == "neg":
        return law.times(-1)
    if name == "add":
        return law.plus(constant)
    if name == "mul":
        return law.times(constant)
    if name == "div" and is_first:
        return law.times(1 / constant)
    if name == "sub" and is_first:
        return law.plus(-constant)
    if name == "sub" or (name == "__rsub__" and is_first):
        negated = law.times(-1)
        return None if negated is None else negated.plus(constant)
    return None


class _LawFollower(Follower):
    """Keeps the law of each marked tensor for as long as it is `_Gaussians`."""

    def __init__(self) -> None:
        super().__init__([])
        self.laws: dict[int, _Gaussians] = {}
        self.sources = 0

    def stand_in(self, loc: Tensor, scale: Tensor) -> Tensor:
        """A marked tensor in place of a draw of new, independent Gaussians."""
        source = torch.arange(self.sources, self.sources + loc.numel(), device=loc.device)
        self.sources += loc.numel()
        value = loc.detach().clone(memory_format=torch.contiguous_format)
        self.marked[id(value)] = value
        # Copies, since the guide may go on to change either in place.
        self.laws[id(value)] = _Gaussians(source.view(loc.shape), loc.clone(), scale.clone())
        return value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _FIRST_VALUES and not {"generator", "out"} & set(kwargs or ()):
            # Marked and without a law, so that it harms nothing unless a site reads it.
            unknown = _FIRST_VALUES[func](*args, **(kwargs or {}))
            self.marked[id(unknown)] = unknown
            return unknown
        read = tensors_in([args, list((kwargs or {}).values())])
        marked = [tensor for tensor in read if id(tensor) in self.marked]
        result = super().__torch_function__(func, types, args, kwargs)
        if not marked:
            return result
        name = getattr(func, "__name__", "")
        writes = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
        # Some functions write in place by a setting. Views of the tensor would change unseen.
        is_own_result = any(result is tensor for tensor in marked)
        self.escaped |= writes or (is_own_result and name not in (*_REARRANGEMENTS, "to"))
        law = self.laws.get(id(marked[0]))
        if law is None or len(marked) > 1 or not args:
            return result
        is_first = args[0] is marked[0]
        if name in _REARRANGEMENTS and is_first:
            self._rearrange(law, result, lambda part: func(part, *args[1:], **(kwargs or {})))
        elif isinstance(result, Tensor) and len(args) <= 2 and not kwargs:
            after = _after(name, law, args[-1] if is_first else args[0], is_first)
            if after is not None:
                self.laws[id(result)] = after.expanded(result.shape)
        return result

    def _rearrange(self, law: _Gaussians, result: Any, move: Callable[[Tensor], Any]) -> None:
        parts = (tensors_in(move(part.contiguous())) for part in (law.source, law.loc, law.scale))
        for piece, source, loc, scale in zip(tensors_in(result), *parts, strict=True):
            if piece.dtype == law.loc.dtype:  # `view` can also read the bytes as another type.
                self.laws[id(piece)] = replace(law, source=source, loc=loc, scale=scale)


class _NotFactorisedError(Exception):
    pass


class _StandIns(Handler):
    """Gives each Gaussian site a stand-in, and stops at any site that is of another kind."""

    def __init__(self, follower: _LawFollower) -> None:
        self.follower = follower

    def on_sample(self, site: TraceSite) -> None:
        if site_is_subsample(site):
            return
        if site["value"] is not None or not hasattr(site["fn"], "shape"):
            raise _NotFactorisedError
        site["value"] = self._value(site["fn"], site["fn"].shape())
        site["done"] = True

    def _value(self, distribution: Any, shape: torch.Size) -> Tensor:
        base = elementwise(distribution)
        if type(base) is pyro.distributions.Delta:
            return base.v.expand(shape)
        if self.follower.marks(base):
            raise _NotFactorisedError
        if is_family(base, "Normal"):
            return self.follower.stand_in(base.loc.expand(shape), base.scale.expand(shape))
        is_transformed = is_family(base, "TransformedDistribution") or is_family(base, "LogNormal")
        if not is_transformed or base.shape() != shape:
            raise _NotFactorisedError
        value = self._value(base.base_dist, base.base_dist.shape())
        for transform in base.transforms:
            value = transform(value)
        return value


def read_normals(
    guide: Callable[[], object], latents: Mapping[str, Latent], device: torch.device
) -> Normals | None:
    """The guide's (loc, scale) for each latent, with gradients, or None unless it is factorised.

    A positive latent's are those of its logarithm. Without gradients, as for a bound, it also
    makes the checks that would slow a step of training.
    """
    laws = _laws(guide, latents, device)
    if laws is None:
        return None
    if not torch.is_grad_enabled():
        sources = torch.cat([law.source.flatten() for law in laws.values()]).sort().values
        is_shared = bool((sources.diff() == 0).any())
        if is_shared or not _are_equal(laws, _laws(guide, latents, device)):
            return None
    return {name: (law.loc, law.scale.abs()) for name, law in laws.items()}


def _laws(
    guide: Callable[[], object], latents: Mapping[str, Latent], device: torch.device
) -> dict[str, _Gaussians] | None:
    before = random_state(device)
    try:
        with (
            poutine.block(),
            pyro.validation_enabled(False),
            poutine.trace() as tracer,
            _LawFollower() as follower,
            _StandIns(follower),
        ):
            guide()
    except _NotFactorisedError:
        return None
    # With randomness outside its sites, a guide is a mixture of Gaussians.
    has_drawn = random_state(device) != before
    trace = prune_subsample_sites(tracer.trace)
    if has_drawn or follower.escaped or weighted_site(trace):
        return None
    laws = {}
    for name, latent in latents.items():
        law = follower.laws.get(id(trace.nodes.get(name, {}).get("value")))
        if law is None or law.loc.shape != latent.shape:
            return None
        if not (latent.is_positive if law.is_exponential else latent.is_real):
            return None
        laws[name] = law
    return laws


def _are_equal(first: Mapping[str, _Gaussians], second: Mapping[str, _Gaussians] | None) -> bool:
    """Two runs differ if the guide counts its calls, or draws from a generator of its own."""
    return second is not None and all(
        torch.equal(law.loc, second[name].loc) and torch.equal(law.scale, second[name].scale)
        for name, law in first.items()
    )
