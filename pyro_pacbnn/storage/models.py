"""Save and load a BNN: safetensors and JSON, with no pickle and no code.

`model.safetensors` holds every tensor and, in its header, the description of the model, so one
rename replaces a model. `model.json` repeats that description for people and other tools.
"""

import json
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from pyro.infer.autoguide import AutoDelta
from torch import Tensor, nn

from pyro_pacbnn._files import write_json
from pyro_pacbnn._guard import in_full_precision
from pyro_pacbnn._processes import process_count
from pyro_pacbnn.data.examples import packed, unpacked
from pyro_pacbnn.data.seen import Seen
from pyro_pacbnn.data.split import SplitRecord
from pyro_pacbnn.errors import StorageError
from pyro_pacbnn.model import likelihoods, priors
from pyro_pacbnn.model.arguments import own_likelihood
from pyro_pacbnn.model.bnn import BNN, LikelihoodSpec, PriorSpec
from pyro_pacbnn.model.dry_run import prepare
from pyro_pacbnn.model.forward.calling import made_up_inputs
from pyro_pacbnn.model.forward.modes import evaluating
from pyro_pacbnn.model.guides import GuideFactory
from pyro_pacbnn.model.guides.kronecker import AutoKronecker
from pyro_pacbnn.model.likelihoods.base import InModel
from pyro_pacbnn.model.priors.patterns import some_names
from pyro_pacbnn.model.provenance import marks
from pyro_pacbnn.model.provenance.fitted_prior import FittedPrior
from pyro_pacbnn.model.provenance.ownership import (
    keep_dropout_on,
    layers_with_dropout_on,
    owned_copy,
)
from pyro_pacbnn.model.provenance.record import changed_marks, fingerprint
from pyro_pacbnn.model.tensors import alike, all_tensors
from pyro_pacbnn.storage.backbones import described, require_the_same, tensors_of
from pyro_pacbnn.storage.migrations import upgrade_model
from pyro_pacbnn.storage.signature import signature_outputs
from pyro_pacbnn.storage.tensor_files import (
    holds,
    plain_number,
    read_tensors,
    under_prefix,
    with_prefix,
    write_tensors,
)

FORMAT = 4
TENSORS, DESCRIPTION = "model.safetensors", "model.json"
_PRIORS = {name: getattr(priors, name) for name in priors.__all__ if name != "Site"}
_LIKELIHOODS = {
    name: getattr(likelihoods, name) for name in likelihoods.__all__ if name != "Likelihood"
} | {"InModel": InModel}
_GUIDES = {"point": AutoDelta, "kronecker": AutoKronecker}
_OWN_CODE = "custom"


@in_full_precision()
def save(bnn: BNN, path: str | Path, *, overwrite: bool = False) -> None:
    """Write the model into the folder `path`. It holds hashes of training rows, never the rows.

    Raises:
        StorageError: If a model is there already and `overwrite` is not set.
    """
    folder = Path(path)
    if folder.is_file():
        raise StorageError(f"a model is a folder, and {folder} is a file")
    named = described(bnn)
    left_out = tensors_of(bnn.net, named)
    tensors = with_prefix("model", {n: t for n, t in all_tensors(bnn).items() if n not in left_out})
    bnn.note_training()
    record = dict(vars(bnn.provenance))
    if split := record.pop("split"):
        tensors |= with_prefix("rows", _hash_tensors(split))
    if isinstance(bnn.prior, FittedPrior):
        tensors |= with_prefix("scales", bnn.prior.tensor_scales)
    trained_on = marks.marks_on(bnn.net)
    samples = [*dict.fromkeys(chain(record["seen"], *trained_on.values()))]
    for index, seen in enumerate(samples):
        tensors |= with_prefix(f"seen/{index}", _hash_tensors(seen))
    with evaluating(bnn):
        if (signature := signature_outputs(bnn)) is not None:
            tensors["signature"] = signature
    description = {
        "format": FORMAT,
        "prior": _describe_prior(bnn.prior),
        "likelihood": _describe_likelihood(bnn.likelihood),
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
        "observer": bnn.observer and {"fill": bnn.observer.fill},
        "trained_on": {name: [*map(samples.index, seen)] for name, seen in trained_on.items()},
        "provenance": record | {"seen": [*map(samples.index, record["seen"])]},
    }
    description |= {"backbones": named} if named else {}
    description |= {"columns": bnn.columns} if bnn.columns else {}
    description = json.loads(json.dumps(description, default=plain_number))
    is_shared = process_count() > 1
    with FileLock(folder / ".saving") if is_shared else nullcontext():
        if is_shared and holds(folder / TENSORS, tensors, description):
            return  # Another process of this run came first.
        if (folder / TENSORS).exists() and not overwrite:
            raise StorageError(f"{folder} holds a model already: pass overwrite=True to replace it")
        # Without its copy the model still opens, so a crash between these lines loses nothing.
        (folder / DESCRIPTION).unlink(missing_ok=True)
        write_tensors(folder / TENSORS, tensors, description)
        write_json(folder / DESCRIPTION, description)


def _hash_tensors(hashes: SplitRecord | Seen) -> dict[str, Tensor]:
    return {name: unpacked(part) for name, part in vars(hashes).items()}


@in_full_precision()
def load(
    path: str | Path,
    net: nn.Module,
    *,
    prior: PriorSpec = None,
    guide: GuideFactory | None = None,
    likelihood: LikelihoodSpec = None,
) -> BNN:
    """Read a model onto the CPU. The files name no code to run, so pass your own again.

    Args:
        path: The folder that `save` wrote.
        net: A network of the same architecture. Its values do not matter, but for those of a
            `nets.backbone`, which are not saved.
        prior: The prior again, if it was your own function or a dict that holds one.
        guide: The guide's function again, if it was not given by name.
        likelihood: The likelihood again, if it was your own function or class.

    Raises:
        StorageError: If a file is missing, cut or altered, or what is passed does not match.
    """
    folder = Path(path)
    tensors, stored = read_tensors(folder / TENSORS)
    _check_description(folder, stored)
    state, record = under_prefix("model", tensors), stored["provenance"]
    settings = dict(stored["likelihood"])
    if (kind := settings.pop("type")) == _OWN_CODE and likelihood is None:
        raise StorageError(f"{folder} was saved with a likelihood of your own: pass likelihood=...")
    likelihood = own_likelihood(likelihood or _LIKELIHOODS[kind](**settings))
    if _describe_likelihood(likelihood) != stored["likelihood"]:
        raise StorageError(f"the likelihood is not the one saved in {folder}, which is {kind}")
    if stored["guide"] == _OWN_CODE and guide is None:
        raise StorageError(f"{folder} was saved with a guide function of your own: pass guide=...")

    net = owned_copy(net).to("cpu", getattr(torch, stored["dtype"]))
    require_the_same(net, stored.get("backbones", {}))
    state |= tensors_of(net, stored.get("backbones", {}))
    upgrade_model(stored, tensors, dict(net.named_buffers()))
    net_state = {n.removeprefix("net."): t for n, t in state.items() if n.startswith("net.")}
    # The prior may read the network's values, so they go in before it is built.
    _assign(folder, all_tensors(net), net_state, allow_extra=True)
    for name, parameter in net.named_parameters():
        parameter.requires_grad_(name not in stored["frozen"])
    _restore_layers(folder, net, stored)
    marks.keep_marks(net)  # The file replaces the tensors of `net`, but not its attributes.
    inherited = marks.seen_by(net)
    trained_on = {name: _seen(tensors, indices) for name, indices in stored["trained_on"].items()}
    if stored["prior"]["type"] == "fitted":
        rows, fitted = (tensors["rows/prior"], tensors["rows/bound"]), stored["prior"]
        _assign(folder, all_tensors(net), net_state)
        scales = fitted["scales"] | under_prefix("scales", tensors)
        prior = FittedPrior(net_state, scales, *rows, (*fitted["given"],), likelihood)
        prior = replace(prior, columns=(*stored.get("columns", ()),))
        if len(tagged := tensors.get("rows/tagged", torch.empty(0))):
            prior = replace(prior, tagged_rows=tagged)
        if not record["flaw"]:
            prior.sealed(trained_on)
    elif _is_own_code(stored["prior"]) and prior is None:
        raise StorageError(f"{folder} was saved with a prior of your own: pass prior=...")
    elif prior is None:
        prior = _build_prior(stored["prior"])
    named = _GUIDES.get(stored["guide"], stored["guide"])
    bnn = BNN(net, prior, likelihood, guide or named, seed=stored["seed"])
    bnn.to(getattr(torch, stored["dtype"]))
    bnn.columns = (*stored.get("columns", ()),)
    if observer := stored["observer"]:
        prepare(bnn, made_up_inputs(stored["input_form"], **observer))
    _assign(folder, all_tensors(bnn), state)
    _check_signature(folder, bnn, stored, tensors.get("signature"))
    marks.add_marks(bnn.net, trained_on)
    if observer:
        seen = (*dict.fromkeys(chain(*trained_on.values())),)
        marks.note_training(bnn.likelihood, all_tensors(bnn.likelihood), seen)

    restored: dict[str, Any] = {key: tuple(record[key]) for key in ("given", "used_norms")}
    restored["noise"] = record["noise"] and tuple(record["noise"])
    restored["seen"] = (*_seen(tensors, record["seen"]), *inherited)
    vars(bnn)["provenance"] = replace(bnn.provenance, **record | restored)
    is_learnable = any(parameter.requires_grad for parameter in bnn.program.parameters())
    now = fingerprint(bnn.program, bnn.latents)
    if not is_learnable and (changed := changed_marks(record["fingerprint"], now)):
        raise StorageError(f"the prior of {some_names(changed)} is not the one saved in {folder}")
    return bnn


def _seen(tensors: Mapping[str, Tensor], indices: Iterable[int]) -> tuple[Seen, ...]:
    stored = (under_prefix(f"seen/{index}", tensors) for index in indices)
    return tuple(Seen(**{name: packed(part) for name, part in seen.items()}) for seen in stored)


def _restore_layers(folder: Path, net: nn.Module, stored: dict[str, Any]) -> None:
    if _layer_types(net) != stored["layers"]:
        raise StorageError(f"net is not the network saved in {folder}: their layers differ")
    for name in set(stored["dropout_on"]).difference(layers_with_dropout_on(net)):
        net.get_submodule(name).register_forward_pre_hook(keep_dropout_on)


def _check_signature(folder: Path, bnn: BNN, stored: dict[str, Any], signature: Any) -> None:
    bnn.input_form = stored["input_form"] and tuple(stored["input_form"])
    if signature is not None:
        # A copy: a network that sets itself up on its first batch must not keep this one.
        outputs = signature_outputs(bnn.as_built())
        if outputs is None or not alike(outputs, signature, 0.01):  # A GPU's TF32 is coarse.
            raise StorageError(
                f"net is not the network saved in {folder}: with the same weights it computes "
                "other outputs. Check its activations and constants, and the likelihood"
            )


def _check_description(folder: Path, stored: dict[str, Any]) -> None:
    if stored.get("format") not in range(1, FORMAT + 1) or "provenance" not in stored:
        raise StorageError(
            f"{folder / TENSORS} is not a model of format 1 to {FORMAT}. If a later release wrote "
            "it, upgrade pyro-pacbnn"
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
        name: getattr(layer, "stored_as", type(layer).__name__)
        for name, layer in net.named_modules()
        if (type(layer).__module__.startswith("torch.nn.") or hasattr(layer, "stored_as"))
        and not any(True for _ in layer.children())
    }


def _describe_likelihood(likelihood: likelihoods.Likelihood) -> dict[str, Any]:
    kind = type(likelihood).__name__
    if _LIKELIHOODS.get(kind) is not type(likelihood) or likelihoods.is_patched(likelihood):
        return {"type": _OWN_CODE}
    return json.loads(json.dumps({"type": kind, **likelihood.settings()}, default=plain_number))


def _describe_guide(guide: Any) -> str:
    if isinstance(guide, str):
        return guide
    return next((name for name, known in _GUIDES.items() if guide is known), _OWN_CODE)


def _describe_prior(prior: Any) -> dict[str, Any]:
    if prior is None:
        return {"type": "none"}
    if isinstance(prior, FittedPrior):
        scales = {**prior.scales} | dict.fromkeys(prior.tensor_scales, "for each weight")
        return {"type": "fitted", "scales": scales, "given": prior.given}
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
