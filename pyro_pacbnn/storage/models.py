"""Save and load a BNN: safetensors and JSON, with no pickle and no code.

`model.safetensors` holds every tensor and, in its header, the description of the model, so one
rename replaces a model. `model.json` repeats that description for people and other tools.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from pyro.infer.autoguide import AutoDelta
from torch import Tensor, nn

from pyro_pacbnn._files import write_json
from pyro_pacbnn.errors import StorageError
from pyro_pacbnn.model import likelihoods, priors, provenance
from pyro_pacbnn.model.bnn import BNN, PriorSpec
from pyro_pacbnn.model.fitted_prior import FittedPrior, all_tensors
from pyro_pacbnn.model.guides import GuideFactory
from pyro_pacbnn.model.ownership import keep_dropout_on, layers_with_dropout_on, owned_copy
from pyro_pacbnn.model.patterns import some_names
from pyro_pacbnn.model.probing import signature_outputs
from pyro_pacbnn.sampling.draws import evaluating
from pyro_pacbnn.storage.tensor_files import (
    plain_number,
    read_tensors,
    under_prefix,
    with_prefix,
    write_tensors,
)

FORMAT = 1
TENSORS, DESCRIPTION = "model.safetensors", "model.json"
_PRIORS = {name: getattr(priors, name) for name in priors.__all__ if name != "Site"}
_LIKELIHOODS = {name: getattr(likelihoods, name) for name in likelihoods.__all__}
_OWN_CODE = "custom"


def save(bnn: BNN, path: str | Path, *, overwrite: bool = False) -> None:
    """Write the model into the folder `path`. It holds hashes of training rows, never the rows.

    Raises:
        StorageError: If a model is there already and `overwrite` is not set.
    """
    folder = Path(path)
    if folder.is_file():
        raise StorageError(f"a model is a folder, and {folder} is a file")
    if (folder / TENSORS).exists() and not overwrite:
        raise StorageError(f"{folder} holds a model already: pass overwrite=True to replace it")
    likelihood = type(bnn.likelihood)
    if _LIKELIHOODS.get(likelihood.__name__) is not likelihood:
        raise StorageError(f"only the shipped likelihoods can be saved, not {likelihood.__name__}")
    tensors = with_prefix("model", all_tensors(bnn))
    if isinstance(bnn.prior, FittedPrior):
        rows = {"prior": bnn.prior.prior_rows, "bound": bnn.prior.bound_rows}
        tensors |= with_prefix("rows", rows)
    with evaluating(bnn):
        if (signature := signature_outputs(bnn)) is not None:
            tensors["signature"] = signature
    description = {
        "format": FORMAT,
        "prior": _describe_prior(bnn.prior),
        "likelihood": {"type": likelihood.__name__, **bnn.likelihood.settings()},
        "guide": _describe_guide(bnn.guide_spec),
        "seed": bnn.seed,
        "dtype": str(bnn.dtype).removeprefix("torch."),
        "frozen": [
            name
            for name, parameter in bnn.net.named_parameters()
            if not parameter.requires_grad and name not in bnn.sites
        ],
        "layers": _layer_types(bnn.net),
        "dropout_on": layers_with_dropout_on(bnn.net),
        "input_form": bnn.input_form,
        "trained_on": provenance.rows_seen_by(bnn.net),
        "provenance": asdict(bnn.provenance),
    }
    description = json.loads(json.dumps(description, default=plain_number))
    # Without its copy the model still opens, so a crash between these lines loses nothing.
    (folder / DESCRIPTION).unlink(missing_ok=True)
    write_tensors(folder / TENSORS, tensors, description)
    write_json(folder / DESCRIPTION, description)


def load(
    path: str | Path,
    net: nn.Module,
    *,
    prior: PriorSpec = None,
    guide: GuideFactory | None = None,
) -> BNN:
    """Read a model onto the CPU. The files name no code to run, so pass your own again.

    Args:
        path: The folder that `save` wrote.
        net: A network of the same architecture. Its values do not matter.
        prior: The prior again, if it was your own function or a dict that holds one.
        guide: The guide's function again, if it was not given by name.

    Raises:
        StorageError: If a file is missing, cut or altered, or what is passed does not match.
    """
    folder = Path(path)
    tensors, stored = read_tensors(folder / TENSORS)
    _check_description(folder, stored)
    state = under_prefix("model", tensors)
    settings = dict(stored["likelihood"])
    likelihood = _LIKELIHOODS[settings.pop("type")](**settings)
    if stored["guide"] == _OWN_CODE and guide is None:
        raise StorageError(f"{folder} was saved with a guide function of your own: pass guide=...")

    net = owned_copy(net).to("cpu", getattr(torch, stored["dtype"]))
    net_state = {n.removeprefix("net."): t for n, t in state.items() if n.startswith("net.")}
    # The prior may read the network's values, so they go in before it is built.
    _assign(folder, all_tensors(net), net_state, allow_extra=True)
    for name, parameter in net.named_parameters():
        parameter.requires_grad_(name not in stored["frozen"])
    if stored["prior"]["type"] == "fitted":
        rows, fitted = under_prefix("rows", tensors), stored["prior"]
        _assign(folder, all_tensors(net), net_state)
        prior = FittedPrior(
            net_state,
            fitted["scales"],
            rows["prior"],
            rows["bound"],
            (*fitted["given"],),
            likelihood,
        )
    elif _is_own_code(stored["prior"]) and prior is None:
        raise StorageError(f"{folder} was saved with a prior of your own: pass prior=...")
    elif prior is None:
        prior = _build_prior(stored["prior"])
    named = AutoDelta if stored["guide"] == "point" else stored["guide"]
    bnn = BNN(net, prior, likelihood, guide or named, seed=stored["seed"])
    bnn.to(getattr(torch, stored["dtype"]))
    _assign(folder, all_tensors(bnn), state)
    _restore_network_traits(folder, bnn, stored, tensors.get("signature"))

    record = stored["provenance"]
    names = {key: tuple(record[key]) for key in ("given", "used_norms")}
    bnn.provenance = provenance.Provenance(**record | names)
    is_learnable = any(parameter.requires_grad for parameter in bnn.program.parameters())
    marks = provenance.fingerprint(bnn.program, bnn.latents)
    if not is_learnable and (changed := provenance.changed_marks(record["fingerprint"], marks)):
        raise StorageError(f"the prior of {some_names(changed)} is not the one saved in {folder}")
    return bnn


def _restore_network_traits(
    folder: Path, bnn: BNN, stored: dict[str, Any], signature: Tensor | None
) -> None:
    """What the network is beside its tensors, and whether it computes what the saved one did."""
    if _layer_types(bnn.net) != stored["layers"]:
        raise StorageError(f"net is not the network saved in {folder}: their layers differ")
    for name in set(stored["dropout_on"]).difference(layers_with_dropout_on(bnn.net)):
        bnn.net.get_submodule(name).register_forward_pre_hook(keep_dropout_on)
    for sample in stored["trained_on"]:
        provenance.note_training(bnn.net, sample)
    bnn.input_form = stored["input_form"] and tuple(stored["input_form"])
    if signature is not None:
        outputs = signature_outputs(bnn)
        # Loose enough for a GPU's TF32 against a CPU.
        tolerance = 0.01 * float(signature.nan_to_num(0, 0, 0).abs().max()) + 1e-6
        same_shape = outputs is not None and outputs.shape == signature.shape
        if outputs is None or not (same_shape and torch.allclose(outputs, signature, 0, tolerance)):
            raise StorageError(
                f"net is not the network saved in {folder}: with the same weights it computes "
                "other outputs. Check its activations and constants"
            )


def _check_description(folder: Path, stored: dict[str, Any]) -> None:
    if stored.get("format") != FORMAT or "provenance" not in stored:
        raise StorageError(
            f"{folder / TENSORS} is not a model of format {FORMAT}. If a later release wrote it, "
            "upgrade pyro-pacbnn"
        )
    readable = folder / DESCRIPTION
    try:
        matches = not readable.exists() or json.loads(readable.read_bytes()) == stored
    except ValueError:
        matches = False
    if not matches:
        raise StorageError(f"{readable} is cut short or altered: it does not match {TENSORS}")


@torch.no_grad()
def _assign(
    folder: Path,
    ours: Mapping[str, Tensor],
    stored: Mapping[str, Tensor],
    allow_extra: bool = False,
) -> None:
    for name in ours if allow_extra else {**ours, **stored}:
        here, there = (list(s[name].shape) if name in s else "absent" for s in (ours, stored))
        if here != there:
            raise StorageError(
                f"the network, prior or guide is not the one saved in {folder}: {name!r} is "
                f"{there} there and {here} here"
            )
        ours[name].copy_(stored[name])


def _layer_types(net: nn.Module) -> dict[str, str]:
    """torch's own layers, as a Tanh in place of a ReLU would load without a word."""
    return {
        name: type(layer).__name__
        for name, layer in net.named_modules()
        if type(layer).__module__.startswith("torch.nn.")
        and not any(True for _ in layer.children())
    }


def _describe_guide(guide: Any) -> str:
    if isinstance(guide, str):
        return guide
    return "point" if guide is AutoDelta else _OWN_CODE


def _describe_prior(prior: Any) -> dict[str, Any]:
    if prior is None:
        return {"type": "none"}
    if isinstance(prior, FittedPrior):
        return {"type": "fitted", "scales": prior.scales, "given": prior.given}
    if isinstance(prior, Mapping):
        return {"type": "patterns", "patterns": [[k, _describe_prior(p)] for k, p in prior.items()]}
    if _PRIORS.get(type(prior).__name__) is type(prior):
        return {"type": type(prior).__name__, **asdict(prior)}
    return {"type": _OWN_CODE}


def _is_own_code(description: dict[str, Any]) -> bool:
    parts = (part for _, part in description.get("patterns", []))
    return description["type"] == _OWN_CODE or any(map(_is_own_code, parts))


def _build_prior(description: dict[str, Any]) -> Any:
    settings = dict(description)
    kind = settings.pop("type")
    if kind == "patterns":
        return {pattern: _build_prior(part) for pattern, part in settings["patterns"]}
    return None if kind == "none" else _PRIORS[kind](**settings)
