"""An adapter that keeps any Pyro guide, and its parameters, to itself."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer import autoguide
from pyro.nn import PyroModule
from torch import Tensor, nn

from pyro_pacbnn import _private_names as private
from pyro_pacbnn._random import generator_state, seeded
from pyro_pacbnn.model.distributions import moved
from pyro_pacbnn.model.guides import GaussianPart, Guide, GuideFactory, Normals, marginal
from pyro_pacbnn.model.guides.factorised import read_normals
from pyro_pacbnn.model.guides.guide_init import Start
from pyro_pacbnn.model.guides.kronecker import AutoKronecker
from pyro_pacbnn.model.local_params import (
    ParamShelf,
    announce_params,
    initialisers,
    module_local_params,
)
from pyro_pacbnn.model.priors.latents import Latent, latent_sites
from pyro_pacbnn.model.priors.program import PriorProgram, Supply
from pyro_pacbnn.model.tensors import alike

# Autoguides default to this scale, which drowns the signal in a network of any width.
_PYROS_INIT_SCALE = 0.1
# A guide that knows no median gets that of this many draws. The number is odd.
_DRAWS_FOR_A_MEDIAN = 15


class PyroGuide(Guide, private.FollowsMoves):
    """A guide that `factory` builds from the prior program.

    The program needs no data, so the guide is set up at once and never holds a training batch.
    """

    def __init__(
        self,
        factory: GuideFactory,
        program: PriorProgram,
        latents: Mapping[str, Latent],
        start: Start,
    ) -> None:
        super().__init__()
        self.latents = latents
        self.shelf = ParamShelf()
        self._recipe = (factory, program, start)
        with module_local_params():
            self.inner: autoguide.AutoGuide = factory(_StartingModel(program, start))
        if not callable(self.inner):
            raise TypeError("guide must be a function from a Pyro model to a guide")
        unscaled = [p for p in self.modules() if private.init_scale_of(p) == _PYROS_INIT_SCALE]
        scales = (torch.as_tensor(s, dtype=torch.float64) for s in start.scales.values())
        smallest = min(float(scale.min()) for scale in scales)
        for part in unscaled:
            private.set_init_scale(part, smallest)
        with seeded(0, "guide set-up"), torch.no_grad():
            drawn = latent_sites(self.trace())
            if unscaled and type(self.inner) is autoguide.AutoNormal:
                self._set_scales(start.scales)
        _require_whole_latents(drawn, latents)
        for parameter in self.parameters():
            # Some guides start from an expanded scalar, and a fused optimiser writes past its end.
            parameter.data = parameter.data.contiguous()
        self.to(program.anchor.device, program.anchor.dtype)
        self._require_own_parameters(program)
        self._require_fresh_noise(program.anchor.device)
        self._may_factorise = True
        with seeded(0, "guide set-up"), torch.no_grad():
            self._may_factorise = self.normals() is not None

    def _require_own_parameters(self, program: PriorProgram) -> None:
        """Refuse a guide whose draws still need gradients once all its parameters are frozen."""
        trainable = [p for p in self.parameters() if p.requires_grad]
        is_prior_learnable = any(p.requires_grad for p in program.parameters())
        for parameter in trainable:
            parameter.requires_grad_(False)
        with seeded(0, "guide set-up"), torch.enable_grad():
            reads_others = any(
                site["value"].requires_grad for site in latent_sites(self.trace()).values()
            )
        for parameter in trainable:
            parameter.requires_grad_(True)
        if reads_others and not is_prior_learnable:
            raise ValueError(
                "the guide reads a parameter that training would never see: declare it with "
                "pyro.param, or make the guide an nn.Module"
            )

    @torch.no_grad()
    def _require_fresh_noise(self, device: torch.device) -> None:
        """Refuse a guide that brings the generator to one state from two different ones."""
        runs = []
        for seed in range(2):
            with seeded(seed, "guide set-up"), poutine.block(), _GeneratorStates(device) as states:
                self()
                runs.append({*states.at_sites, generator_state(device)})
        if runs[0] & runs[1]:
            raise ValueError(
                "the guide seeds the random generator, so its draws repeat. Remove poutine.seed or "
                "manual_seed from it, and pass seed= to fit, predict and certify"
            )

    def _set_scales(self, scales: Mapping[str, float | Tensor]) -> None:
        to_free = torch.distributions.transform_to(self.inner.scale_constraint).inv
        for name, scale in scales.items():
            free = self.inner.scales.get_parameter(private.unconstrained_name(name))
            free.copy_(to_free(torch.as_tensor(scale, dtype=free.dtype)))

    def after_move(self) -> None:
        """An autoguide reads each prior's bounds from a trace, which does not follow `.to()`."""
        like = next(self.parameters(), None)
        if like is None:
            return
        for part in self.modules():
            trace = getattr(part, "prototype_trace", None)
            for site in getattr(trace, "nodes", {}).values():
                for key in site.keys() & {"fn", "value"}:
                    site[key] = moved(site[key], like.device, like.dtype)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PyroGuide":
        # Copying an autoguide directly wipes the model of the original.
        factory, program, start = self._recipe
        twin = PyroGuide(factory, copy.deepcopy(program, memo), self.latents, start)
        if not set(map(id, twin.parameters())).isdisjoint(map(id, self.parameters())):
            raise ValueError(
                "the guide function must build its modules anew each time it is called"
            )
        twin.load_state_dict(self.state_dict())
        twin.train(self.training)
        if type(self.inner) is not autoguide.AutoNormal and not self._draws_like(twin):
            raise ValueError(
                "a copy of the guide draws other values than the guide. Keep what is random or "
                "changes in it in a pyro.param, a parameter or a persistent buffer"
            )
        return twin

    @torch.no_grad()
    def _draws_like(self, other: "PyroGuide") -> bool:
        draws = []
        for guide in (self, other):
            with seeded(0, "guide set-up"), pyro.validation_enabled(False):
                draws.append(guide.trace().nodes)
        return all(alike(*(draw[name]["value"] for draw in draws)) for name in self.latents)

    def forward(self, *_: object, **__: object) -> Any:
        if isinstance(self.inner, nn.Module) and not isinstance(self.inner, PyroModule):
            announce_params(self.inner, "guide")
        with (
            module_local_params(),
            self.shelf.serving(),
            poutine.block(hide_fn=_is_deterministic),
        ):
            return self.inner(None, None, None)

    def normals(self) -> Normals | None:
        if type(self.inner) is autoguide.AutoNormal:
            return {name: private.loc_and_scale(self.inner, name) for name in self.latents}
        if type(self.inner) is autoguide.AutoDiagonalNormal:
            return self._gaussian_marginals()
        if not self._may_factorise:
            return None
        # Read anew each time, since what a function does may depend on its parameters.
        return read_normals(self, self.latents, self._recipe[1].anchor.device)

    def gaussian(self) -> dict[str, GaussianPart] | None:
        if type(self.inner) is autoguide.AutoLowRankMultivariateNormal:
            joint = self.inner.get_posterior()
            scale = joint.cov_diag.double().sqrt()
            factor = joint.cov_factor.double()
        elif type(self.inner) is autoguide.AutoMultivariateNormal:
            joint = self.inner.get_posterior()
            scale = torch.zeros_like(joint.loc).double()
            factor = joint.scale_tril.double()
        else:
            return super().gaussian()
        positions = torch.arange(len(scale), device=scale.device)
        rows = private.by_latent(self.inner, positions)
        return {
            name: GaussianPart(
                joint.loc.double()[rows[name]], scale[rows[name]], factor[rows[name]]
            )
            for name in self.latents
        }

    def _gaussian_marginals(self) -> Normals:
        joint = self.inner.get_posterior()
        locs = private.by_latent(self.inner, joint.mean)
        scales = private.by_latent(self.inner, joint.stddev)
        return {name: (locs[name], scales[name]) for name in self.latents}

    def marginals(self) -> dict[str, dist.Distribution]:
        normals = self.normals()
        if normals is not None:
            return {name: marginal(self.latents[name], *normal) for name, normal in normals.items()}
        if type(self.inner) is autoguide.AutoDelta:
            return {name: dist.Delta(value) for name, value in self.middle().items()}
        joint_gaussians = (
            autoguide.AutoLowRankMultivariateNormal,
            autoguide.AutoMultivariateNormal,
            AutoKronecker,
        )
        if type(self.inner) not in joint_gaussians:
            raise NotImplementedError(
                f"the marginals of {type(self.inner).__name__} have no closed form: "
                "draw from bnn.guide instead"
            )
        normals = self._gaussian_marginals()
        return {name: marginal(self.latents[name], *normal) for name, normal in normals.items()}

    def middle(self) -> dict[str, Tensor]:
        if self.normals() is not None:
            return super().middle()
        with poutine.block(), module_local_params(), suppress(AttributeError, NotImplementedError):
            medians = self.inner.median(None, None, None)
            return {name: medians[name] for name in self.latents}
        with seeded(0, "guide median"):
            draws = [self.trace().nodes for _ in range(_DRAWS_FOR_A_MEDIAN)]
        middle = _DRAWS_FOR_A_MEDIAN // 2
        # By sorting, as CUDA refuses `median(dim)` in deterministic mode.
        return {
            name: torch.stack([draw[name]["value"] for draw in draws]).sort(0).values[middle]
            for name in self.latents
        }


def _require_whole_latents(
    drawn: Mapping[str, private.TraceSite], latents: Mapping[str, Latent]
) -> None:
    if missing := [name for name in latents if name not in drawn]:
        raise ValueError(f"the guide does not sample the prior's latents {missing}")
    for name, site in drawn.items():
        if "sample_shape" in site["kwargs"]:
            raise ValueError(
                f"the guide draws {name!r} with sample_shape, and Pyro cannot score such a site. "
                "Give the distribution that shape, with .expand(shape).to_event()"
            )
        if name in latents and site["value"].shape != latents[name].shape:
            raise ValueError(
                f"the guide draws {name!r} in the shape {[*site['value'].shape]}, and the prior "
                f"in {[*latents[name].shape]}. Draw all of it, with no subsampled plate"
            )


class _GeneratorStates(private.Handler):
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.at_sites: list[bytes] = []

    def on_sample(self, site: private.TraceSite) -> None:
        self.at_sites.append(generator_state(self.device))


def _is_deterministic(site: private.TraceSite) -> bool:
    return site["type"] == "sample" and private.is_deterministic(site)


class _StartingModel:
    """The prior program, with our starting values in place of Pyro's default ones."""

    _DEFAULTS = (autoguide.init_to_feasible, autoguide.init_to_median)

    def __init__(self, program: PriorProgram, start: Start) -> None:
        self.program = program
        self.start = start

    def __call__(self, *_: object, **__: object) -> dict[str, Tensor]:
        if not initialisers() or any(chosen not in self._DEFAULTS for chosen in initialisers()):
            return self.program()
        like = self.program.anchor
        with Supply({name: value.to(like, copy=True) for name, value in self.start.values.items()}):
            return self.program()
