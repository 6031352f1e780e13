"""Run the user's Pyro code in private, and read the sites that it made."""

import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import torch
from pyro.distributions.util import scale_and_mask
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyro_pacbnn.errors import DataError
from pyro_pacbnn.model.distributions import tensors_in
from pyro_pacbnn.model.likelihoods.base import as_value_of, by_example
from pyro_pacbnn.model.local_params import ParamShelf

TraceSite: TypeAlias = dict[str, Any]


class Sandbox(Messenger):
    """Supplies latents, serves parameters, and keeps every site from the handlers outside.

    Any other latent or parameter would escape the guide and the KL.
    """

    def __init__(
        self, values: Mapping[str, Tensor], shelf: ParamShelf | None = None, observed: str = ""
    ) -> None:
        self.values, self.shelf, self.observed = values, shelf, observed
        self.sites: dict[str, TraceSite] = {}

    def _pyro_sample(self, msg: TraceSite) -> None:
        name, msg["stop"] = msg["name"], True
        if site_is_subsample(msg):
            plate = msg["fn"]
            if msg["value"] is None:  # A random one would make the network noisy.
                count = min(plate.size, plate.subsample_size or plate.size)
                msg["value"] = torch.arange(count, device=plate.device)
            return
        self.sites[name] = msg
        if name == self.observed and not msg["is_observed"]:
            msg["value"] = next(tensors_in(msg["fn"])).new_zeros(msg["fn"].shape())
        elif name in self.values:
            msg["value"] = self.values[name]
        elif not msg["is_observed"]:
            self.other_latent(msg)

    def other_latent(self, msg: TraceSite) -> None:
        raise ValueError(
            f"the model calls pyro.sample({msg['name']!r}) on some batches only. It must sample "
            "the same latents on every call"
        )

    def _pyro_param(self, msg: TraceSite) -> None:
        msg["stop"] = True
        if "$$$" in msg["name"] and len(msg["args"]) > 1:  # `pyro.module` on a layer that we own.
            msg["value"], msg["done"] = msg["args"][1], True
        elif self.shelf is None:
            raise ValueError(f"the model calls pyro.param({msg['name']!r}) on some batches only")
        else:
            self.shelf.serve(msg)


def is_evidence(site: TraceSite) -> bool:
    return site["is_observed"] and not site["infer"].get("_deterministic")


def own_scale(site: TraceSite) -> Any:
    """Without that of subsampling plates: `BNN.model` and `fit` scale the minibatches."""
    return site["scale"] * math.prod(f.size / f.full_size for f in site["cond_indep_stack"])


def is_unweighted(site: TraceSite) -> bool:
    scale = own_scale(site)
    return site["mask"] is None and not torch.is_tensor(scale) and math.isclose(scale, 1)


def log_density(site: TraceSite, count: int) -> Tensor:
    try:
        whole = by_example(site["fn"], count)
    except DataError as error:
        raise DataError(f"at the site {site['name']!r}, {error}") from None
    terms = whole.base_dist.log_prob(as_value_of(whole, site["value"]))
    if not is_unweighted(site):
        terms = terms.reshape(*site["fn"].batch_shape, -1).sum(-1)
        terms = scale_and_mask(terms, own_scale(site), site["mask"])
    return terms.reshape(count, -1).sum(1)
