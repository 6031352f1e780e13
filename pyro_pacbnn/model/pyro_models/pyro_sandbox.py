"""Run the user's Pyro code in private, and read the sites that it made."""

import math
from collections.abc import Mapping

import torch
from pyro.distributions.util import scale_and_mask
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyro_pacbnn._private_names import Handler, TraceSite, is_deterministic
from pyro_pacbnn.errors import DataError
from pyro_pacbnn.model.distributions import tensors_in
from pyro_pacbnn.model.likelihoods.base import as_value_of, by_example
from pyro_pacbnn.model.local_params import ParamShelf


class Sandbox(Handler):
    """Supplies latents, serves parameters, and keeps every site from the handlers outside.

    Any other latent or parameter would escape the guide and the KL.

    Args:
        values: The value of each latent.
        shelf: Answers `pyro.param`. Without one, that statement is refused.
        observed: The name of the targets' site, which gets zeros if there are no targets.
    """

    def __init__(
        self, values: Mapping[str, Tensor], shelf: ParamShelf | None = None, observed: str = ""
    ) -> None:
        self.values = values
        self.shelf = shelf
        self.observed = observed
        self.sites: dict[str, TraceSite] = {}

    def on_sample(self, site: TraceSite) -> None:
        name = site["name"]
        site["stop"] = True
        if site_is_subsample(site):
            plate = site["fn"]
            if site["value"] is None:  # A random one would make the network noisy.
                count = min(plate.size, plate.subsample_size or plate.size)
                site["value"] = torch.arange(count, device=plate.device)
            return
        self.sites[name] = site
        if name == self.observed and not site["is_observed"]:
            site["value"] = next(tensors_in(site["fn"])).new_zeros(site["fn"].shape())
        elif name in self.values:
            site["value"] = self.values[name]
        elif not site["is_observed"]:
            self.other_latent(site)

    def other_latent(self, site: TraceSite) -> None:
        """Handle a latent that has no value. A subclass may give it one."""
        raise ValueError(
            f"the model calls pyro.sample({site['name']!r}) on some batches only. It must sample "
            "the same latents on every call"
        )

    def on_param(self, site: TraceSite) -> None:
        site["stop"] = True
        if "$$$" in site["name"] and len(site["args"]) > 1:  # `pyro.module` on a layer that we own.
            site["value"] = site["args"][1]
            site["done"] = True
        elif self.shelf is None:
            raise ValueError(f"the model calls pyro.param({site['name']!r}) on some batches only")
        else:
            self.shelf.serve(site)


def is_evidence(site: TraceSite) -> bool:
    """Whether the site is an observation or a factor, and so adds to the model's density."""
    return site["is_observed"] and not is_deterministic(site)


def own_scale(site: TraceSite) -> float | Tensor:
    """A site's scale without that of subsampling plates, as `fit` scales the minibatches."""
    return site["scale"] * math.prod(
        plate.size / plate.full_size for plate in site["cond_indep_stack"]
    )


def is_unweighted(site: TraceSite) -> bool:
    """Whether the site has no mask and no scale of its own."""
    scale = own_scale(site)
    return site["mask"] is None and not isinstance(scale, Tensor) and math.isclose(scale, 1)


def log_density(site: TraceSite, count: int) -> Tensor:
    """What an observed site adds to the density for each of `count` examples."""
    try:
        whole = by_example(site["fn"], count)
    except DataError as error:
        raise DataError(f"at the site {site['name']!r}, {error}") from None
    terms = whole.base_dist.log_prob(as_value_of(whole, site["value"]))
    if not is_unweighted(site):
        terms = terms.reshape(*site["fn"].batch_shape, -1).sum(-1)
        terms = scale_and_mask(terms, own_scale(site), site["mask"])
    return terms.reshape(count, -1).sum(1)
