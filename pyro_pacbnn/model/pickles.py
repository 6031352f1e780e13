"""Bring up to date a BNN that `pickle` or `torch.save` stored under release 0.1.0."""

from typing import Any

import torch

from pyro_pacbnn.data.examples import packed
from pyro_pacbnn.data.seen import Seen, Visits
from pyro_pacbnn.model.provenance.attributes import copy_around
from pyro_pacbnn.model.provenance.record import Provenance
from pyro_pacbnn.model.tensors import all_tensors


def upgraded(state: dict[str, Any]) -> dict[str, Any]:
    if "first_net" in state:
        return state
    record, net = dict(vars(state["provenance"])), state["_modules"]["net"]
    seen = tuple(Seen(packed(torch.tensor(rows))) for rows in record.pop("seen_rows"))
    split = getattr(state["prior"], "split", None)
    state["_modules"]["program"].own_latents = None
    state["slots"], state["has_pyro_modules"] = state.pop("_slots"), state.pop("_has_pyro_modules")
    return state | {
        "provenance": Provenance(**record, seen=seen, split=split, flaw=None),
        "first_net": copy_around(net, all_tensors(net)),
        "observer": None,
        "init_scale": None,
        "_visits": Visits(),
    }
