"""Save and load a BNN: safetensors and JSON, with no pickle and no code.

`model.safetensors` holds every tensor and, in its header, the description of the model, so one
rename replaces a model. `model.json` repeats that description for people and other tools.

| tensors | what they are |
|---|---|
| `model/NAME` | the parameters and buffers of the BNN |
| `rows/PART` | the hashes of a fitted prior's split |
| `scales/NAME` | a fitted prior's scales, where each weight has its own |
| `seen/INDEX/PART` | the hashes of a sample that some tensors have learned from |
| `signature` | the outputs on a made-up input |
"""

import json
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, fields
from itertools import chain
from pathlib import Path

import torch
from filelock import FileLock
from torch import Tensor, nn

from pyro_pacbnn._files import write_json
from pyro_pacbnn._guard import in_full_precision
from pyro_pacbnn._processes import process_count
from pyro_pacbnn.data.examples import packed, unpacked
from pyro_pacbnn.data.seen import Seen
from pyro_pacbnn.data.split import SplitRecord
from pyro_pacbnn.errors import StorageError
from pyro_pacbnn.model.arguments import own_likelihood
from pyro_pacbnn.model.bnn import BNN, LikelihoodSpec, PriorSpec
from pyro_pacbnn.model.dry_run import prepare
from pyro_pacbnn.model.forward.calling import made_up_inputs
from pyro_pacbnn.model.forward.modes import evaluating
from pyro_pacbnn.model.guides import GuideFactory
from pyro_pacbnn.model.likelihoods import Likelihood
from pyro_pacbnn.model.priors.patterns import some_names
from pyro_pacbnn.model.provenance import marks
from pyro_pacbnn.model.provenance.fitted_prior import FittedPrior
from pyro_pacbnn.model.provenance.ownership import (
    keep_dropout_on,
    layers_with_dropout_on,
    owned_copy,
)
from pyro_pacbnn.model.provenance.record import Record, changed_marks, fingerprint
from pyro_pacbnn.model.tensors import alike, all_tensors
from pyro_pacbnn.storage import backbones, specs
from pyro_pacbnn.storage.migrations import upgrade_model
from pyro_pacbnn.storage.signature import signature_outputs
from pyro_pacbnn.storage.specs import OWN_CODE, Spec
from pyro_pacbnn.storage.tensor_files import (
    holds,
    read_tensors,
    under_prefix,
    with_prefix,
    write_tensors,
)

FORMAT = 7
TENSORS = "model.safetensors"
DESCRIPTION = "model.json"

# --- Saving ---------------------------------------------------------------------------------------


@in_full_precision()
def save(bnn: BNN, path: str | Path, *, overwrite: bool = False) -> None:
    """Write the model into the folder `path`. It holds hashes of training rows, never the rows.

    Raises:
        StorageError: If a model is there already and `overwrite` is not set.
    """
    folder = Path(path)
    if folder.is_file():
        raise StorageError(f"a model is a folder, and {folder} is a file")
    bnn.note_training()  # The file must know the batches of a loop that is not ours.
    unchanged_backbones = backbones.described(bnn)
    # Many tensors learn from the same sample, so each is stored once and named by its index.
    samples = bnn.provenance.all_seen(bnn.net)
    tensors = _tensors(bnn, unchanged_backbones, samples)
    description = _description(bnn, unchanged_backbones, samples)
    _write(folder, tensors, description, overwrite)


def _tensors(bnn: BNN, left_out: backbones.Described, samples: Iterable[Seen]) -> dict[str, Tensor]:
    kept_elsewhere = backbones.tensors_of(bnn.net, left_out)
    own = {name: tensor for name, tensor in all_tensors(bnn).items() if name not in kept_elsewhere}
    tensors = with_prefix("model", own)
    if bnn.provenance.split:
        tensors |= with_prefix("rows", hash_tensors(bnn.provenance.split))
    if isinstance(bnn.prior, FittedPrior):
        tensors |= with_prefix("scales", bnn.prior.tensor_scales)
    for index, seen in enumerate(samples):
        tensors |= with_prefix(f"seen/{index}", hash_tensors(seen))
    with evaluating(bnn):
        signature = signature_outputs(bnn)
    if signature is not None:
        tensors["signature"] = signature
    return tensors


def hash_tensors(hashes: SplitRecord | Seen) -> dict[str, Tensor]:
    return {part.name: unpacked(getattr(hashes, part.name)) for part in fields(hashes)}


def stored_sample(tensors: dict[str, Tensor], index: int) -> Seen:
    parts = under_prefix(f"seen/{index}", tensors)
    return Seen(**{name: packed(part) for name, part in parts.items()})


def _description(bnn: BNN, left_out: backbones.Described, samples: tuple[Seen, ...]) -> Spec:
    def indices(seen: Iterable[Seen]) -> list[int]:
        return [samples.index(sample) for sample in seen]

    record = bnn.provenance.record
    description = {
        "format": FORMAT,
        "prior": specs.describe_prior(bnn.prior),
        "likelihood": specs.describe_likelihood(bnn.likelihood),
        "guide": specs.describe_guide(bnn.guide_spec),
        "seed": bnn.seed,
        "kl_weight": bnn.kl_weight,
        "dtype": str(bnn.dtype).removeprefix("torch."),
        "frozen": [
            name
            for name, parameter in bnn.net.named_parameters()
            if not parameter.requires_grad and name not in bnn.sites
        ],
        "layers": _layer_types(bnn.net),
        "dropout_on": layers_with_dropout_on(bnn.net),
        "input_form": bnn.input_form,
        "observer": None if bnn.observer is None else {"fill": bnn.observer.fill},
        "trained_on": {name: indices(seen) for name, seen in marks.marks_on(bnn.net).items()},
        "provenance": {
            "digests": record.digests,
            "fingerprint": record.fingerprint,
            "given": record.given,
            "used_norms": record.used_norms,
            "seen": indices(record.seen),
            "flaw": record.flaw,
            "is_trained": record.is_trained,
            "noise": record.noise,
            "learned": bnn.program.learned_names,
        },
    }
    if left_out:
        description["backbones"] = left_out
    if bnn.columns:
        description["columns"] = bnn.columns
    return specs.as_json_values(description)


def _layer_types(net: nn.Module) -> dict[str, str]:
    """The class of each of torch's own layers, as a Tanh would load in place of a ReLU."""
    return {
        name: getattr(layer, "stored_as", type(layer).__name__)
        for name, layer in net.named_modules()
        if (type(layer).__module__.startswith("torch.nn.") or hasattr(layer, "stored_as"))
        and next(layer.children(), None) is None
    }


def _write(folder: Path, tensors: dict[str, Tensor], description: Spec, overwrite: bool) -> None:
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


# --- Loading --------------------------------------------------------------------------------------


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
    stored = _StoredModel.read(Path(path))
    likelihood = stored.likelihood(likelihood)
    chosen_guide = stored.guide(guide)
    net = stored.network(net)
    # The file replaces the tensors of `net`, but not its attributes, nor what those have learned.
    marks.keep_marks(net)
    inherited = marks.seen_by(net)
    prior = stored.prior(prior, net, likelihood)

    bnn = BNN(net, prior, likelihood, chosen_guide, seed=stored.description["seed"])
    stored.restore_tensors(bnn)
    stored.require_same_outputs(bnn)
    stored.restore_past(bnn, inherited)
    stored.require_same_prior(bnn)
    return bnn


@dataclass(frozen=True)
class _StoredModel:
    """The contents of a model's folder. Its methods are the steps of `load`, in their order."""

    folder: Path
    description: Spec
    tensors: dict[str, Tensor]

    @classmethod
    def read(cls, folder: Path) -> "_StoredModel":
        tensors, description = read_tensors(folder / TENSORS)
        if description.get("format") not in range(1, FORMAT + 1) or "provenance" not in description:
            raise StorageError(
                f"{folder / TENSORS} is not a model of format 1 to {FORMAT}. If a later release "
                "wrote it, upgrade pyro-pacbnn"
            )
        readable = folder / DESCRIPTION
        try:
            matches = not readable.exists() or json.loads(readable.read_bytes()) == description
        except ValueError:
            matches = False
        if not matches:
            raise StorageError(f"{readable} is cut short or altered: it does not match {TENSORS}")
        return cls(folder, description, tensors)

    def likelihood(self, passed: LikelihoodSpec) -> Likelihood:
        """The one that the user passed, if it fits the description, or else the one described."""
        spec = self.description["likelihood"]
        if spec["type"] == OWN_CODE and passed is None:
            raise StorageError(
                f"{self.folder} was saved with a likelihood of your own: pass likelihood=..."
            )
        likelihood = own_likelihood(passed or specs.build_likelihood(spec))
        if specs.describe_likelihood(likelihood) != spec:
            raise StorageError(
                f"the likelihood is not the one saved in {self.folder}, which is {spec['type']}"
            )
        return likelihood

    def guide(self, passed: GuideFactory | None) -> str | GuideFactory:
        """The one that the user passed, or else the one described."""
        if self.description["guide"] == OWN_CODE and passed is None:
            raise StorageError(
                f"{self.folder} was saved with a guide function of your own: pass guide=..."
            )
        return passed or specs.build_guide(self.description["guide"])

    def network(self, passed: nn.Module) -> nn.Module:
        """A copy of the user's network with the stored values, which a prior may be centred on."""
        if backbones.needs_earlier_backbones(passed, self.tensors):
            passed = backbones.with_earlier_backbones(passed)
        net = owned_copy(passed).to("cpu", self._dtype)
        left_out = self.description.get("backbones", {})
        backbones.require_the_same(net, left_out)
        self.tensors.update(with_prefix("model", backbones.tensors_of(net, left_out)))
        # No earlier, because a migration needs to know the network's buffers.
        upgrade_model(self.description, self.tensors, dict(net.named_buffers()))

        # The file has more tensors where a `PyroSample` of the network became a parameter.
        self._assign(all_tensors(net), self._net_state, allow_extra=True)
        # Its library may have renamed a backbone's parts, and the checksums vouch for those.
        inside = tuple(f"{path}." for path in left_out)
        for name, parameter in net.named_parameters():
            is_frozen = name in self.description["frozen"] or name.startswith(inside)
            parameter.requires_grad_(not is_frozen)
        layers = _layer_types(net).items() ^ self.description["layers"].items()
        if any(not name.startswith(inside) for name, _ in layers):
            raise StorageError(
                f"net is not the network saved in {self.folder}: their layers differ"
            )
        for name in set(self.description["dropout_on"]).difference(layers_with_dropout_on(net)):
            net.get_submodule(name).register_forward_pre_hook(keep_dropout_on)
        return net

    def prior(self, passed: PriorSpec, net: nn.Module, likelihood: Likelihood) -> PriorSpec:
        """The stored prior if it was fitted; or else the one passed; or else the one described."""
        spec = self.description["prior"]
        if spec["type"] == "fitted":
            self._assign(all_tensors(net), self._net_state)
            return self._fitted_prior(likelihood)
        if passed is not None:
            return passed
        if specs.has_own_code(spec):
            raise StorageError(f"{self.folder} was saved with a prior of your own: pass prior=...")
        return specs.build_prior(spec)

    def _fitted_prior(self, likelihood: Likelihood) -> FittedPrior:
        spec = self.description["prior"]
        tagged_rows = self.tensors.get("rows/tagged", torch.empty(0))
        trial_rows = self.tensors.get("rows/trial", torch.empty(0))
        prior = FittedPrior(
            state=self._net_state,
            scales=spec["scales"] | under_prefix("scales", self.tensors),
            prior_rows=self.tensors["rows/prior"],
            bound_rows=self.tensors["rows/bound"],
            given=tuple(spec["given"]),
            likelihood=likelihood,
            tagged_rows=tagged_rows if len(tagged_rows) else None,
            trial_rows=trial_rows if len(trial_rows) else None,
            columns=self._columns,
        )
        # The flaw may be that the prior was edited, and a file must not wash that off.
        return prior if self.description["provenance"]["flaw"] else prior.sealed(self._marks())

    def restore_tensors(self, bnn: BNN) -> None:
        """Give a newly built model the stored values, its guide's among them."""
        bnn.to(self._dtype)
        bnn.columns = self._columns
        bnn.kl_weight = self.description["kl_weight"]
        bnn.program.learned_names = tuple(self.description["provenance"]["learned"])
        form = self.description["input_form"]
        if self.description["observer"]:  # Its own latents join the guide only at a first batch.
            prepare(bnn, made_up_inputs(form, **self.description["observer"]))
        self._assign(all_tensors(bnn), under_prefix("model", self.tensors))
        bnn.input_form = form and tuple(form)

    def require_same_outputs(self, bnn: BNN) -> None:
        """Refuse a network that has the right tensors and other code."""
        if "signature" not in self.tensors:
            return
        # A copy: a network that sets itself up on its first batch must not keep this one.
        outputs = signature_outputs(bnn.as_built())
        # To 1%, since a GPU's TF32 is coarse.
        if outputs is None or not alike(outputs, self.tensors["signature"], 0.01):
            raise StorageError(
                f"net is not the network saved in {self.folder}: with the same weights it computes "
                "other outputs. Check its activations and constants, and the likelihood"
            )

    def restore_past(self, bnn: BNN, inherited: tuple[Seen, ...]) -> None:
        """Give the model the stored marks and record. Its attributes learned from `inherited`."""
        trained_on = self._marks()
        marks.add_marks(bnn.net, trained_on)
        if self.description["observer"]:
            seen = marks.distinct(chain(*trained_on.values()))
            marks.note_training(bnn.likelihood, all_tensors(bnn.likelihood), seen)
        stored = self.description["provenance"]
        record = Record(
            digests=stored["digests"],
            fingerprint=stored["fingerprint"],
            given=tuple(stored["given"]),
            used_norms=tuple(stored["used_norms"]),
            seen=self._samples(stored["seen"]),
            split=bnn.provenance.split,
            flaw=stored["flaw"],
            is_trained=stored["is_trained"],
            noise=stored["noise"] and tuple(stored["noise"]),
        )
        bnn.provenance.note_restored(record)
        bnn.provenance.note_fitted_on(inherited)

    def require_same_prior(self, bnn: BNN) -> None:
        """Refuse a prior function that is not the one which the model was built with."""
        now = fingerprint(bnn.program, bnn.latents)
        changed = changed_marks(bnn.provenance.fingerprint, now)
        # The fingerprint follows any parameter of the prior that is not among its learned ones.
        learned = bnn.program.learned_parameters()
        others = (p for name, p in bnn.program.named_parameters() if name not in learned)
        if changed and not any(parameter.requires_grad for parameter in others):
            raise StorageError(
                f"the prior of {some_names(changed)} is not the one saved in {self.folder}"
            )

    @property
    def _dtype(self) -> torch.dtype:
        return getattr(torch, self.description["dtype"])

    @property
    def _columns(self) -> tuple[str, ...]:
        return tuple(self.description.get("columns", ()))

    @property
    def _net_state(self) -> dict[str, Tensor]:
        state = under_prefix("model", self.tensors)
        return {n.removeprefix("net."): t for n, t in state.items() if n.startswith("net.")}

    def _marks(self) -> marks.Marks:
        trained_on = self.description["trained_on"]
        return {name: self._samples(indices) for name, indices in trained_on.items()}

    def _samples(self, indices: Iterable[int]) -> tuple[Seen, ...]:
        return tuple(stored_sample(self.tensors, index) for index in indices)

    @torch.no_grad()
    def _assign(
        self, ours: Mapping[str, Tensor], stored: Mapping[str, Tensor], allow_extra: bool = False
    ) -> None:
        """Copy the stored values into our tensors, which must have the same names and shapes."""
        for name in ours if allow_extra else {**ours, **stored}:
            here = list(ours[name].shape) if name in ours else "absent"
            there = list(stored[name].shape) if name in stored else "absent"
            if here != there:
                raise StorageError(
                    f"the network, prior or guide is not the one saved in {self.folder}: {name!r} "
                    f"is {there} there and {here} here"
                )
            ours[name].copy_(stored[name])
