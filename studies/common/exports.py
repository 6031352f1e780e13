"""The ArviZ files of a study's main models."""

from collections.abc import Iterator, Mapping
from typing import Any

import pyro_pacbnn as pb
from pyro_pacbnn import _arviz
from studies.common.data import Pair
from studies.runner import Posteriors, Result


def exported(bnn: pb.BNN, data: Pair, seed: int, smoke: bool, **options: Any) -> Result:
    """Part of a cell's result. A study has many of these, so each is kept to a megabyte or two."""
    sizes: dict[str, Any] = {"max_weights": 1000, "max_examples": 500}
    sizes["draws"] = 2 if smoke else 100
    bundle = pb.to_arviz(bnn, data, seed=seed, **sizes | options)
    return {"arviz": bytes(_arviz.netcdf(bundle))}


def posteriors(results: Mapping[str, Result | None]) -> Iterator[Posteriors]:
    """The page's section for the files of those of the named models that have finished."""
    if files := {name: result["arviz"] for name, result in results.items() if result}:
        yield Posteriors(files)
