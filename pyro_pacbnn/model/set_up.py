"""Complete a BNN at its first batch, with what its `forward` and its likelihood sample."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pyro_pacbnn._random import seeded
from pyro_pacbnn.model.distributions import tensors_in
from pyro_pacbnn.model.forward import calling
from pyro_pacbnn.model.forward.activation_checkpointing import uses_checkpoints
from pyro_pacbnn.model.forward.sequences import is_stock, run_at
from pyro_pacbnn.model.likelihoods import is_plain
from pyro_pacbnn.model.likelihoods.base import InModel
from pyro_pacbnn.model.provenance import marks, record
from pyro_pacbnn.model.provenance.attributes import copy_around
from pyro_pacbnn.model.pyro_models import discovery
from pyro_pacbnn.model.pyro_models.likelihood_runner import Network, Observer
from pyro_pacbnn.model.tensors import all_tensors

_REPLACED = (
    "the likelihood was replaced after the model had seen data, so it may have been fitted outside "
    "the KL. Pass it to BNN, before training"
)


def set_up(bnn: Any, x: Tensor) -> None:
    """Nothing in `bnn` changes unless all of it works."""
    if bnn.own_latents:
        raise ValueError("this model's guide is for the latents of its likelihood: build a new BNN")
    may_sample = bnn.has_pyro_modules or discovery.second_argument(bnn.net, x)
    if not may_sample and is_plain(bnn.likelihood):
        bnn.observer, bnn.examined = None, (bnn.likelihood, bnn.likelihood)
        return
    # A copy, as a layer may set itself up from the first batch that it sees.
    net, likelihood = copy_around(bnn.net, all_tensors(bnn.net)).eval(), bnn.likelihood
    weights, form = bnn.mean_weights(), calling.form_of(x)
    network = partial(run_at, net, bnn.slots, weights, None)
    blank = discovery.no_targets(net, x)
    fill = discovery.usable_fill(lambda x: network(bnn.place(x), **blank), form)
    made_up = [bnn.place(calling.made_up_inputs(form, count, fill)) for count in (2, 3)]
    observer = discovery.find_observer(net, network, likelihood, x, made_up)
    if observer is not None:
        observer.to(bnn.device, bnn.dtype)
        likelihood = InModel() if observer.argument else likelihood
        spare = copy_around(likelihood, all_tensors(likelihood)).eval()
        sites = discovery.own_latents(observer, network, spare, made_up[0])
        for inputs in (made_up[1], x):
            discovery.require_same_priors(
                sites, discovery.own_latents(observer, network, spare, inputs)
            )
        values = {name: site["value"].clone() for name, site in sites.items()}
        observer.fill, run = fill, partial(observer, network, spare, values, made_up[0])
        observer.reader = discovery.reader_for(run().distribution, likelihood)

        def is_read(tensor: Tensor) -> bool:
            return discovery.reaches([tensor], lambda: run().readable)

        # A weight that is derived reads its latents before the model runs.
        drawn = values | (weights if weights.keys() <= bnn.latents.keys() else {})
        observer.unread = frozenset(name for name in drawn if not is_read(drawn[name]))
        inherited = [name for name, tensor in all_tensors(likelihood).items() if is_read(tensor)]
        if observer.argument or observer.needs_values:
            observer.needs_values = bool(
                values.keys() - observer.unread or observer.shelf.constraints
            )
        if values:
            priors = {name: site["fn"] for name, site in sites.items()}
            if _are_constant(observer, network, spare, weights, values, made_up[0]):
                _add_latents(bnn, discovery.ConstantPriors(priors), [*values])
            else:
                rerun = discovery.RerunPriors(net, bnn.slots, spare, observer, made_up[0])
                _add_latents(bnn, rerun, [*values])
        bnn.input_form = form
    is_replaced = bnn.examined is not None and not is_plain(likelihood)
    bnn.likelihood, bnn.observer = likelihood, observer
    bnn.examined = (likelihood, copy_around(likelihood, all_tensors(likelihood)))
    if observer is not None:
        before = bnn.provenance
        vars(bnn)["provenance"] = replace(
            before,
            digests=record.digests(bnn.outside_the_guide()) | before.digests,
            fingerprint=record.fingerprint(bnn.program, bnn.latents) | before.fingerprint,
            seen=(*before.seen, *marks.seen_by(likelihood, inherited)),
            flaw=before.flaw or (_REPLACED if is_replaced else None),
        )


def recomputes(bnn: Any, x: Tensor) -> bool:
    """Whether it uses activation checkpointing in its present mode. A first run settles that."""
    known, mode = vars(bnn).setdefault("_recomputes", {}), bnn.net.training
    if mode not in known and not is_stock(bnn.net):
        tensors = all_tensors(bnn.net) | {name: b.clone() for name, b in bnn.net.named_buffers()}
        net, x = copy_around(bnn.net, tensors), x[torch.arange(2) % len(x)]
        weights, blank = bnn.mean_weights(), discovery.no_targets(net, x)
        with torch.no_grad(), seeded(0, "checkpoints"), discovery.exploring():
            found = uses_checkpoints(partial(run_at, net, bnn.slots, weights, None, x, **blank))
        if found and bnn.has_pyro_modules:
            raise ValueError(
                "activation checkpointing would run Pyro's statements twice: remove it"
            )
        known[mode] = found
    return known.setdefault(mode, False)


def _are_constant(
    observer: Observer,
    network: Network,
    likelihood: Any,
    weights: dict[str, Tensor],
    values: dict[str, Tensor],
    x: Tensor,
) -> bool:
    def priors() -> list[Any]:
        watch = observer.watch(values)
        observer.run(network, likelihood, watch, x, None)
        return [watch.sites[name]["fn"] for name in values]

    with torch.enable_grad():
        is_learnable = any(tensor.requires_grad for tensor in tensors_in(priors()))
    return not is_learnable and not discovery.reaches([*weights.values(), *values.values()], priors)


def _add_latents(bnn: Any, priors: torch.nn.Module, names: list[str]) -> None:
    if taken := [name for name in names if name in bnn.latents or name in bnn.sites]:
        raise ValueError(f"the latent {taken[0]!r} has the name of a weight: rename it")
    bnn.program.own_latents, bnn.own_latents = priors, (*names,)
    try:
        latents, guide, _ = bnn.build_guide()
    except BaseException:
        bnn.program.own_latents, bnn.own_latents = None, ()
        raise
    guide.take_over(bnn.variational)
    vars(bnn)["latents"], bnn.variational = latents, guide.train(bnn.training)
