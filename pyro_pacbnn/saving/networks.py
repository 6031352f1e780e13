"""A certified network or ensemble as tensors and plain values, and again from the user's code.

| tensors | what they are |
|---|---|
| `ensemble/NAME` | the members, their shared first layers, the familiarity and the noise |
| `drawn/NAME` | the one drawn network, where it is not the ensemble's member itself |
| `signature/PROBE` | each member's outputs on made-up inputs |
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from pyro_pacbnn._guard import in_full_precision
from pyro_pacbnn._random import seeded
from pyro_pacbnn._warn import warn
from pyro_pacbnn.data.bundles import each
from pyro_pacbnn.errors import StorageError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.dry_run import prepare
from pyro_pacbnn.model.forward.calling import Form, Takes, made_up_inputs
from pyro_pacbnn.model.forward.modes import evaluating
from pyro_pacbnn.model.forward.sequences import is_stock
from pyro_pacbnn.model.plain_networks import copies_at
from pyro_pacbnn.model.provenance.ownership import owned_copy
from pyro_pacbnn.model.pyro_models.likelihood_runner import WithFixedLatents
from pyro_pacbnn.model.pyro_models.pyro_module import is_hand_written
from pyro_pacbnn.model.tensors import alike, all_tensors
from pyro_pacbnn.predictors.ensemble import Ensemble, first_tensor
from pyro_pacbnn.predictors.familiarity import Familiarity
from pyro_pacbnn.predictors.network import NetworkPredictor
from pyro_pacbnn.storage import specs
from pyro_pacbnn.storage.specs import Spec
from pyro_pacbnn.storage.tensor_files import under_prefix, with_prefix

_PROBE_ROWS = 8
# Large inputs reach a clipping, and positive ones pass a logarithm. The names are stored.
_PROBES: dict[str, Callable[[Tensor], Tensor]] = {
    "small": torch.clone,
    "large": lambda x: 10 * x,
    "positive": torch.abs,
}


def describe_network(predictor: NetworkPredictor) -> tuple[Spec, dict[str, Tensor]]:
    """Its description and its tensors. One that is tied, or that members share, comes once."""
    ensemble = predictor.ensemble
    first = ensemble.members[0]
    fill = first.observer.fill if isinstance(first, WithFixedLatents) else None
    form, signature = _first_signature(ensemble, fill)
    tensors = with_prefix("ensemble", all_tensors(ensemble)) | with_prefix("signature", signature)
    drawn = None
    if predictor.drawn is first:
        drawn = "member"
    elif predictor.drawn is not None:
        drawn = "apart"
        tensors |= with_prefix("drawn", all_tensors(predictor.drawn))
    has_body = not isinstance(ensemble.body, nn.Identity)
    description = {
        "type": "network",
        "digest": predictor.model_digest,
        "columns": predictor.columns,
        "assumptions": predictor.assumptions,
        "members": len(ensemble.members),
        "first_random_layer": next(first.named_children())[0] if has_body else None,
        "random_names": ensemble.random_names,
        "not_shared": _not_shared(ensemble),
        "frozen": [n for n, p in ensemble.named_parameters() if not p.requires_grad],
        "layers": _layer_types(ensemble, of_any_class=not signature),
        "likelihood": specs.describe_likelihood(ensemble.reader),
        "takes": vars(ensemble.takes),
        "takes_reals": ensemble.takes_reals,
        "input_form": form,
        "fill": fill,
        "needs_bnn": isinstance(first, WithFixedLatents),
        "predicts": _predicts(first),
        "drawn": drawn,
        "drawn_predicts": _predicts(predictor.drawn),
    }
    if ensemble.of_committees:
        description["of_committees"] = True
    return specs.as_json_values(description), tensors


def build_network(
    description: Spec, tensors: Mapping[str, Tensor], model: object, path: Path
) -> NetworkPredictor:
    """The stored predictor on the CPU, with the code of `model`, whose values do not matter."""
    model = _checked_model(model, description, path)
    own = under_prefix("ensemble", tensors)
    ensemble = _empty_ensemble(description, own, _network_of(model, description["predicts"]))
    _assign(ensemble, own, path)
    for name, parameter in ensemble.named_parameters():
        parameter.requires_grad_(name not in description["frozen"])
    _require_same_code(ensemble, description, under_prefix("signature", tensors), path)

    drawn = ensemble.members[0] if description["drawn"] == "member" else None
    if description["drawn"] == "apart":
        drawn = _network_of(model, description["drawn_predicts"])
        _assign(drawn, under_prefix("drawn", tensors), path)
    return NetworkPredictor(
        ensemble,
        description["digest"],
        columns=tuple(description["columns"]),
        assumptions=tuple(description["assumptions"]),
        drawn=drawn,
    )


def _predicts(network: nn.Module | None) -> bool:
    """Whether it gives a Pyro model's prediction in place of the network's outputs."""
    return isinstance(network, WithFixedLatents) and network.predicts


def _checked_model(model: object, description: Spec, path: Path) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise StorageError(
            f"{path} holds a network, so model must be an nn.Module of the same architecture or "
            f"its BNN, not a {type(model).__name__}"
        )
    if not isinstance(model, BNN):
        if description["needs_bnn"] or is_hand_written(model):
            raise StorageError(
                f"the function in {path} runs Pyro code, in its likelihood or its forward: pass "
                "the BNN as model, trained or not"
            )
        return model
    if description["needs_bnn"] and model.observer is None and description["input_form"]:
        model = copy.deepcopy(model)  # Its own latents join it only at a first batch.
        x = made_up_inputs(description["input_form"], fill=description["fill"])
        prepare(model, model.place(x))
    return model


def _network_of(model: nn.Module, predicts: bool) -> nn.Module:
    """A copy on the CPU, which a certified function may own."""
    if isinstance(model, BNN):
        model = (model.predicting() if predicts else model).network()
    return owned_copy(model).cpu().eval()


def _not_shared(ensemble: Ensemble) -> list[str]:
    """The parameters of which each member has its own."""
    first = ensemble.members[0].named_parameters()
    last = set(map(id, ensemble.members[-1].parameters()))
    return [name for name, parameter in first if id(parameter) not in last]


def _empty_ensemble(description: Spec, stored: Mapping[str, Tensor], net: nn.Module) -> Ensemble:
    """One with the stored structure, and any values."""
    net.requires_grad_(False)  # The copies share the frozen parameters.
    for name, parameter in net.named_parameters(remove_duplicate=False):
        if name in description["not_shared"] and parameter.is_floating_point():
            parameter.requires_grad_(True)
    first_random = description["first_random_layer"]
    form = description["input_form"]
    ensemble = Ensemble(
        copies_at(net, (), [{}] * description["members"]),
        specs.build_likelihood(description["likelihood"]),
        random_names=description["random_names"] if first_random is None else [first_random],
        input_form=form and tuple(form),
        familiarity=Familiarity.shaped_like(stored),
        noise=stored["noise"].tolist() if "noise" in stored else None,
        of_committees=description.get("of_committees", False),
    )
    ensemble.takes = Takes(description["takes"]["count"], tuple(description["takes"]["names"]))
    ensemble.takes_reals = description["takes_reals"]
    return ensemble


def _assign(network: nn.Module, stored: Mapping[str, Tensor], path: Path) -> None:
    """Give the network the stored values and their types. Its ties stay as they are."""
    ours = all_tensors(network)
    for name in {**stored, **ours}:
        here = list(ours[name].shape) if name in ours else "absent"
        there = list(stored[name].shape) if name in stored else "absent"
        if here != there:
            raise StorageError(
                f"model is not the network saved in {path}: {name!r} is {there} there and {here} "
                "here"
            )
    for name, tensor in ours.items():
        tensor.data = stored[name]


def _require_same_code(
    ensemble: Ensemble, description: Spec, signature: Mapping[str, Tensor], path: Path
) -> None:
    layers = _layer_types(ensemble, of_any_class=not signature)
    for name in description["layers"] | layers:
        there = description["layers"].get(name, "absent")
        here = layers.get(name, "absent")
        if here != there:
            raise StorageError(
                f"model is not the network saved in {path}: the layer {name!r} is {there} there "
                f"and {here} here"
            )
    if not signature:
        if not is_stock(ensemble):
            warn(
                f"The network in {path} takes no made-up inputs, so only its tensors and the "
                "classes of its layers were compared. Check its code with verify and the data."
            )
        return
    found = _signature(ensemble, description["input_form"], description["fill"])
    for probe, outputs in signature.items():
        # Another device adds up in another order.
        share = max(1e-3, 16 * torch.finfo(outputs.dtype).eps)
        if probe not in found or not alike(found[probe].double(), outputs.double(), share):
            raise StorageError(
                f"model is not the network saved in {path}: with the same weights it computes "
                "other outputs. Check its activations and constants, and the likelihood"
            )


def _layer_types(ensemble: Ensemble, of_any_class: bool) -> dict[str, str]:
    """A class of the user's may be renamed, where the outputs show that it is the same."""
    parts = (ensemble.body, ensemble.members[0])
    return {
        name: getattr(layer, "stored_as", type(layer).__name__)
        for part in parts
        for name, layer in part.named_modules()
        if next(layer.children(), None) is None
        and (of_any_class or type(layer).__module__.startswith("torch.nn."))
        and layer is not ensemble.body
    }


def _first_signature(
    ensemble: Ensemble, fill: float | None
) -> tuple[Form | None, dict[str, Tensor]]:
    for form in _possible_forms(ensemble):
        signature = _signature(ensemble, form, fill)
        if signature:
            return form, signature
    return ensemble.input_form, {}


def _possible_forms(ensemble: Ensemble) -> Iterator[Form]:
    """Where the form of the inputs is not known, rows as wide as some layer takes may do."""
    if ensemble.input_form is not None:
        yield ensemble.input_form
        return
    if ensemble.familiarity is not None:
        yield [len(ensemble.familiarity.centre)], "float32"
    widths = (layer.in_features for layer in ensemble.modules() if isinstance(layer, nn.Linear))
    for width in dict.fromkeys(widths):
        yield [width], "float32"


@in_full_precision()
@torch.no_grad()
def _signature(ensemble: Ensemble, form: Form, fill: float | None) -> dict[str, Tensor]:
    """The members' outputs for each probe that they take."""
    anchor = first_tensor(ensemble.members, ensemble.body)
    found = {}
    for name, probe in _PROBES.items():

        def placed(part: Tensor, probe: Callable[[Tensor], Tensor] = probe) -> Tensor:
            return probe(part).to(anchor) if part.is_floating_point() else part.to(anchor.device)

        x = each(made_up_inputs(form, _PROBE_ROWS, fill), placed)
        refusals = (RuntimeError, IndexError, ValueError, TypeError, AssertionError)
        with suppress(*refusals), evaluating(ensemble), seeded(0, "signature"):
            outputs = ensemble.predictions(x).cpu()
            if outputs.is_floating_point() and outputs.isfinite().any():
                found[name] = outputs
    return found
