"""What earlier releases stored, brought up to the present format.

This is the only file that knows how the formats differ. It has a section for each kind of stored
thing. A migration works on plain stored values, before any object is built from them.
"""

import json
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pyro_pacbnn.data.split import Split, split_indices
from pyro_pacbnn.data.subjects import Subjects, row_labels
from pyro_pacbnn.model.forward.calling import Takes
from pyro_pacbnn.nets.committee import Committee
from pyro_pacbnn.stats.scalars import in_range

# --- Models ---------------------------------------------------------------------------------------


def upgrade_model(
    description: dict[str, Any], tensors: dict[str, Tensor], buffer_names: Container[str]
) -> None:
    """Change a stored model's description and tensors, in place, into the present format.

    Args:
        description: The header of `model.safetensors`.
        tensors: The tensors of that file.
        buffer_names: Which of the network's tensors are buffers, which format 1 does not say.
    """
    if description["format"] == 1:
        _mark_each_parameter(description, tensors, buffer_names)
    description.setdefault("observer", None)
    provenance = description["provenance"]
    # A model that does not say so may have been trained, which is the cautious reading.
    provenance.setdefault("is_trained", True)
    provenance.setdefault("noise", None)
    # Before format 5 a prior read its parameters unrounded, and such a model goes on doing so.
    provenance.setdefault("learned", [])
    description.setdefault("kl_weight", None)


def _mark_each_parameter(
    description: dict[str, Any], tensors: dict[str, Tensor], buffer_names: Container[str]
) -> None:
    """Format 1 lists up to 64 row hashes from each training, for the network as a whole.

    Later formats keep the hashes among the tensors, and say which tensor learned from which.
    """
    provenance = description["provenance"]
    own = description["trained_on"]
    samples = own + provenance.pop("seen_rows")
    for index, rows in enumerate(samples):
        tensors[f"seen/{index}/rows"] = torch.tensor(rows)

    prefix = "model/net."
    names = [name.removeprefix(prefix) for name in tensors if name.startswith(prefix)]
    parameters = [name for name in names if name not in buffer_names]
    description["trained_on"] = {name: list(range(len(own))) for name in parameters}
    provenance["seen"] = list(range(len(own), len(samples)))
    provenance["flaw"] = None


# --- Checkpoints ----------------------------------------------------------------------------------


@dataclass(frozen=True)
class TrainingDefaults:
    """The defaults that a run began with, and so keeps when it resumes from its checkpoint.

    Attributes:
        prior_scale: The scale of the default Gaussian prior, if it is not the present default.
        epochs: The default number of epochs, if it is the same for all networks and data.
        most_epochs: The cap on the default number, if it is not the present one.
        paces_posteriors: Whether a posterior that is trained from scratch gets a longer run, a
            warm-up of the KL and a higher rate.
        measures_steps: Whether the guide's step sizes are measured as it trains, or set once by
            its parameters' names.
        has_simple_stages: Whether the stages that choose the KL's weight have no limit on their
            total length, and stop at any clear rise of the validation NLL.
    """

    prior_scale: float | None = None
    epochs: int | None = None
    most_epochs: int | None = None
    paces_posteriors: bool = True
    measures_steps: bool = True
    has_simple_stages: bool = False


def training_defaults(checkpoint_format: int) -> TrainingDefaults:
    """The defaults of the releases that wrote checkpoints of this format."""
    if checkpoint_format == 1:
        return TrainingDefaults(
            prior_scale=0.1, epochs=20, paces_posteriors=False, measures_steps=False
        )
    if checkpoint_format == 2:
        return TrainingDefaults(most_epochs=1000, measures_steps=False, has_simple_stages=True)
    return TrainingDefaults()


# --- Certificates ---------------------------------------------------------------------------------

# Up to format 3, every kind of certificate stored the same entries. These are the ones that each
# format added, with the value that stands for an entry which a certificate does not have.
_OF_FORMAT_1: dict[str, Any] = dict.fromkeys(
    (
        *("bound", "trivial_risk", "assumptions", "delta", "loss", "predictor", "n", "choices"),
        *("inequality", "loss_range", "empirical_risk", "draws", "seed", "loss_settings"),
        *("model_digest", "data_digest", "platform", "batch_size", "empirical_risk_bound"),
        "holdout_bound",
    )
) | {"delta_mc": 0.0, "kl": 0.0, "mc_method": "none", "passes": 1, "batch_risks": []}
_ADDED_IN_FORMAT_2: dict[str, Any] = {"format": 1, "note": "", "several_targets": False}
_ADDED_IN_FORMAT_3: dict[str, Any] = {
    "by_subject": False,
    "held_out": False,
    "set_aside": 0,
    "classes": [],
    "members": 0,
    "is_hold_out": False,
    "grid": 1,
    "claims": [],
    "rule": None,
    "columns": [],
    "asked": [],
}
_ENTRIES = {
    1: _OF_FORMAT_1,
    2: _OF_FORMAT_1 | _ADDED_IN_FORMAT_2,
    3: _OF_FORMAT_1 | _ADDED_IN_FORMAT_2 | _ADDED_IN_FORMAT_3,
}
_ADDED_IN_FORMAT_5 = ("distinct", "independent")


def certificate_entries(stored: dict[str, Any]) -> dict[str, Any]:
    """The entries of a stored certificate that its checksum covers."""
    names = _ENTRIES.get(stored.get("format", 1), stored.keys() - {"checksum"})
    return {name: stored[name] for name in names}


def upgrade_certificate(stored: dict[str, Any]) -> dict[str, Any]:
    """The entries that the present format has. `format` stays, as it fixes their meaning."""
    if stored.get("format", 1) not in _ENTRIES:
        return stored
    values: dict[str, Any] = _ENTRIES[3] | stored | {"first_part": None}
    if values["predictor"] != "ensemble":
        return values | {"proof": "one-draw" if values["predictor"] == "draw" else "gibbs"}
    if values["loss"] == "clipped-squared-error":
        limits = values["loss_settings"]
        values["rule"] = values["rule"] | {"clip": [limits["low"], limits["high"]]}
    return values | {"proof": "hold-out" if values["is_hold_out"] else "updated-ensemble"}


def certificate_as_released(values: dict[str, Any]) -> dict[str, Any]:
    """The inverse of `upgrade_certificate`, so that an earlier certificate is written unchanged."""
    if values["format"] == 4:
        return {name: value for name, value in values.items() if name not in _ADDED_IN_FORMAT_5}
    if values["format"] not in _ENTRIES:
        return values
    derived = {"batch_size": values["n"], "empirical_risk_bound": _rounded_risk(values)}
    filled = _ENTRIES[3] | derived | values
    if filled["rule"] is not None:
        filled["rule"] = {name: part for name, part in filled["rule"].items() if name != "clip"}
    return {name: filled[name] for name in _ENTRIES[values["format"]]}


def _rounded_risk(values: dict[str, Any]) -> float:
    """Without a Monte Carlo step, the empirical risk was scaled to [0, 1] and rounded up again."""
    low, high = values["loss_range"]
    scaled = min(1.0, max(0.0, (values["empirical_risk"] - low) / (high - low)))
    return in_range(scaled, low, high)


def logistic_certificate_as_released(values: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has no number of its own, no note and no hashes."""
    later = ("format", "note", "model_digest", "data_digest") if values["format"] == 1 else ()
    return {name: value for name, value in values.items() if name not in later}


def subjects_as_certified(groups: Any, certificate_format: int) -> Any:
    """Up to format 4, `certify` took each spelling of an id for a subject of its own."""
    if certificate_format > 4 or groups is None or np.ndim(groups) != 1:
        return groups
    return Subjects.as_spelled(row_labels(groups, len(groups), "groups"))


def familiarity_edition(certificate_format: int, network: nn.Module | None) -> int:
    """That by which a certificate's function was fitted. Its network shows it, if it has one."""
    stored = getattr(network, "familiarity", None)
    if stored is not None:
        return int(stored.edition)
    return 1 if certificate_format <= 5 else 2


def tensors_of_a_held_out_network(
    tensors: dict[str, Tensor], certificate_format: int
) -> dict[str, Tensor]:
    """Those that a certificate's hash covers. Format 3 hashed a BNN around the network."""
    if certificate_format > 3:
        return tensors
    empty_guide = dict.fromkeys(("variational.loc", "variational.log_scale"), torch.empty(0))
    own = {f"net.{name}": tensor for name, tensor in tensors.items()}
    return own | empty_guide | {"program.anchor": torch.zeros(())}


# --- Pickled certificates -------------------------------------------------------------------------

_PACKAGE = "pyro_pacbnn."
# The modules of up to 0.4.0 that have moved, as far as a certificate's network can name them.
_MOVED_MODULES = {
    "_scattering": "nets.scattering",
    "model.calling": "model.forward.calling",
    "model.hand_written": "model.pyro_models.pyro_module",
    "model.isolation": "model.local_params",
    "model.observing": "model.pyro_models.likelihood_runner",
    "model.ownership": "model.provenance.ownership",
    "model.sequences": "model.forward.sequences",
    "nets.backbones": "nets.backbones.earlier",
    "uncertainty.ensemble": "predictors.ensemble",
    "uncertainty.familiarity": "predictors.familiarity",
}
_RENAMED = {("model.observing", "Predictor"): "WithFixedLatents"}
# The classes that are read as plain values, with the one below that takes each one's place.
_READ_AS_VALUES = {
    ("bounds.certificate", "Certificate"): "PickledCertificate",
    ("bounds.certificates.certificate", "Certificate"): "PickledCertificate",
    ("bounds.logistic_certificate", "LogisticCertificate"): "PickledCertificate",
    ("bounds.certificates.logistic", "LogisticCertificate"): "PickledCertificate",
    ("bounds.certificates.claims.results", "ProvenClaim"): "PickledRecord",
    ("uncertainty.decisions", "Rule"): "PickledRecord",
}
# How the assumptions begin that only an estimator, or a run on a table, added.
_OF_AN_ENCODER = ("How the file is written", "Nothing else was fitted or chosen on these rows")


def present_name(module: str, name: str) -> tuple[str, str]:
    """The module and the name that a class or a function of a pickle has now."""
    if not module.startswith(_PACKAGE):
        return module, name
    old = module.removeprefix(_PACKAGE)
    if (old, name) in _READ_AS_VALUES:
        return __name__, _READ_AS_VALUES[old, name]
    return _PACKAGE + _MOVED_MODULES.get(old, old), _RENAMED.get((old, name), name)


class PickledRecord:
    """Takes the attributes of a pickled record of an earlier release."""


class PickledCertificate(PickledRecord):
    """A certificate of up to 0.4.0, whose attributes are its entries and its network."""

    network: nn.Module | None = None
    assumptions: tuple[str, ...] = ()
    classes: tuple[Any, ...] = ()

    def entries(self) -> dict[str, Any]:
        """What its `to_dict` gave, but for the checksum."""
        values = {name: value for name, value in vars(self).items() if name != "network"}
        values = json.loads(json.dumps(values, default=vars))
        return values if "radius" in values else certificate_entries(values)

    def lacks_its_encoder(self) -> bool:
        """Whether it came from an estimator or a run, and so has a network for encoded inputs."""
        if any(sentence.startswith(_OF_AN_ENCODER) for sentence in self.assumptions):
            return True
        # A run on arrays, on images or on a named set shows only in how its network was built.
        layers = () if self.network is None else self.network.modules()
        if any(type(layer).__module__ == f"{_PACKAGE}workflow.networks" for layer in layers):
            return True
        likelihood = getattr(self.network, "reader", None)
        return bool(self.classes) and getattr(likelihood, "unknown_label", None) == -1


def upgrade_pickled_ensemble(ensemble: nn.Module) -> None:
    """Add, in place, the attributes that came after 0.3.0 or 0.4.0."""
    for name, default in {"takes": Takes(), "random_names": (), "input_form": None}.items():
        if not hasattr(ensemble, name):
            setattr(ensemble, name, default)
    if (familiarity := getattr(ensemble, "familiarity", None)) is not None:
        for name in ("middle", "knee", "counts"):
            if not hasattr(familiarity, name):
                familiarity.register_buffer(name, None)


def upgrade_pickled_committees(network: nn.Module) -> None:
    """In place. One of 0.7.0 has no noise of its own."""
    for layer in network.modules():
        if isinstance(layer, Committee) and not hasattr(layer, "noise"):
            layer.noise = None


# --- Run folders ----------------------------------------------------------------------------------


def has_other_defaults(plan_format: int) -> bool:
    """Whether its release gave the same options other defaults, or another meaning."""
    return plan_format <= 4


def adds_claims_to_named_ones(plan_format: int) -> bool:
    """Whether a rare class got claims of its own although the user had named some."""
    return plan_format >= 7


def was_checked_for_relatives(plan_format: int) -> bool:
    return plan_format >= 6


def options_to_resume(stored: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """A run goes on with the defaults that it began with.

    Up to format 6 a table's network was `table`, and up to format 7 no target was transformed.
    """
    if stored and stored.get("transform") is None:
        options = {"transform": None} | options
    return {"net": "table"} | options if stored.get("net") == "table" else options


def settings_to_resume(stored: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """The settings of a run of format 4 or earlier, under the options that now resume it.

    The run goes on with what it stored, whatever the defaults have become. Each option is put
    where that release put it, so that one which contradicts the run shows as a difference.
    """
    settings = stored | {name: value for name, value in options.items() if name in stored}
    of_the_update = {n: options[n] for n in ("epochs", "batch_size", "lr") if n in options}
    settings["training"] = stored["training"] | of_the_update
    if "prior_epochs" in options:
        settings["prior_training"] = stored["prior_training"] | {"epochs": options["prior_epochs"]}
    if "method" in options:
        settings["updates"] = options["method"] == "pac-bayes"
    if stored["choices"] % options.get("choices", 1) == 0:  # The option multiplied a default.
        settings["choices"] = stored["choices"]
    return settings


def fingerprint_order(plan_format: int, settings: dict[str, Any], size: int) -> Tensor | None:
    """Format 4 kept a recipe's split under another seed by reordering the rows, and hashed that."""
    if plan_format > 4 or settings["split_seed"] is None:
        return None
    size = min(size, settings["subset"][0]) if settings["subset"] else size
    wanted = torch.cat(split_indices(size, settings["fraction"], settings["split_seed"]))
    return wanted[torch.cat(split_indices(size, settings["fraction"], settings["seed"])).argsort()]


def split_as_certified(split: Split, certificate_format: int) -> Split:
    """Up to format 3 the two parts were found again by their hashes, which may swap equal rows."""
    if certificate_format > 3:
        return split
    every_row = torch.arange(len(split.examples))
    return split.changed(first_rows=every_row[:0], held_rows=every_row)
