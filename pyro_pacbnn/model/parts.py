"""The parts of a BNN, and the steps that build them and keep them true to one another."""

from collections.abc import Callable, Mapping
from typing import Any, Self, TypeAlias

import torch
from pyro import poutine
from torch import Tensor, nn

from pyro_pacbnn._guard import with_global_lock
from pyro_pacbnn._private_names import shallow_copy
from pyro_pacbnn._random import seeded
from pyro_pacbnn.data.bundles import each
from pyro_pacbnn.data.seen import Seen
from pyro_pacbnn.model import building
from pyro_pacbnn.model.arguments import check_arguments, own_likelihood
from pyro_pacbnn.model.forward.calling import Form, form_of, pack_inputs
from pyro_pacbnn.model.guides import GuideFactory
from pyro_pacbnn.model.likelihoods import Categorical, Likelihood, is_plain
from pyro_pacbnn.model.priors import Gaussian
from pyro_pacbnn.model.provenance import marks, record
from pyro_pacbnn.model.provenance.fitted_prior import FittedPrior, PriorSpec
from pyro_pacbnn.model.provenance.ownership import owned_copy
from pyro_pacbnn.model.provenance.past import Provenance
from pyro_pacbnn.model.pyro_models import discovery, pyro_module
from pyro_pacbnn.model.pyro_models.likelihood_runner import (
    Observer,
)
from pyro_pacbnn.model.set_up import Findings, examine
from pyro_pacbnn.model.tensors import all_tensors

LikelihoodSpec: TypeAlias = Likelihood | Callable[[Tensor], Any] | None
DEFAULT_PRIOR = Gaussian(3.0, fan_in=True)
# These are built from one another, so a new value for one would make the others false.
_SET_ONCE = ("prior", "net", "program", "sites", "latents", "provenance")


class ModelParts(nn.Module):
    """What a `BNN` is made of. `BNN` documents the arguments, and adds all the ways to use it.

    Attributes:
        net: The model's own copy of the user's network.
        program: The prior, as a Pyro model that returns the weights.
        latents: What that program samples.
        variational: The guide over those latents.
        sites: The shape of each random weight.
        slots: For each place in `net` that holds a random weight, the weight's name.
        frozen_norms: The layers whose running statistics no training may change.
        observer: Runs the network and the likelihood if either has Pyro statements of its own.
        own_latents: The latents that those statements sample.
        input_form: The shapes and types of the inputs that it last ran on.
        provenance: What it was at first, and what it has learned since.
    """

    def __init__(
        self,
        net: nn.Module,
        prior: PriorSpec,
        likelihood: LikelihoodSpec,
        guide: str | GuideFactory,
        init_scale: float | None,
        seed: int,
    ) -> None:
        super().__init__()
        check_arguments(net, guide, init_scale)
        self.is_hand_written = pyro_module.is_hand_written(net)
        if self.is_hand_written and prior is not DEFAULT_PRIOR and prior is not None:
            raise ValueError("this PyroModule has PyroSample priors of its own: pass no prior")
        if self.is_hand_written:
            prior = None
        fitted = prior if isinstance(prior, FittedPrior) else None
        self.has_default_prior = prior is DEFAULT_PRIOR
        self.guide_spec = guide
        self.init_scale = init_scale
        self.seed = seed
        self.kl_weight: float | None = None
        self.columns: tuple[str, ...] = fitted.columns if fitted else ()
        self.input_form: Form | None = fitted.input_form if fitted else None
        self.own_latents: tuple[str, ...] = ()
        self.gives_predictions = False
        self._recomputes_in_mode: dict[bool, bool] = {}

        self.net = owned_copy(net)
        self.has_pyro_modules = pyro_module.silence_pyro(self.net)
        if self.is_hand_written:
            self.program = building.declared_program(net, self.net)
        else:
            self.program = building.prior_program(self.net, prior, seed)
        built = building.new_guide(self.program, self.net, guide, init_scale, seed)
        self.latents = built.latents
        self.variational = built.guide
        self.sites = {name: weight.shape for name, weight in built.weights.items()}

        building.settle_weights(self.net, self.program, built.weights)
        self.frozen_norms = building.frozen_norms(self.net, prior)
        building.reset_statistics(self.net, self.centred_on("init"))
        self.slots = building.weight_slots(self.net, self.sites)
        for name in self.sites:
            self.net.get_parameter(name).requires_grad_(False)

        if likelihood is None:
            likelihood = fitted.likelihood if fitted else Categorical()
        self.likelihood = own_likelihood(likelihood).to(self.device, self.dtype)
        self.observer: Observer | None = None
        first_record = record.first_record(
            self.net,
            unpaid=self.outside_the_guide(),
            program=self.program,
            latents=self.latents,
            sites=self.sites,
            pretrained=self.centred_on("pretrained"),
            fitted=fitted,
            likelihood=self.likelihood,
        )
        self.eval()
        self.provenance = Provenance(first_record, prior, self.net)
        if fitted and self.device.type == "cpu" and fitted.device.type != "cpu":
            self.to(fitted.device)

    # --- The parts --------------------------------------------------------------------------------

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _SET_ONCE or not hasattr(self, name):
            super().__setattr__(name, value)
        elif getattr(self, name) is not value:
            raise _cannot_replace(name)

    def __delattr__(self, name: str) -> None:
        if name in _SET_ONCE:
            raise _cannot_replace(name)
        super().__delattr__(name)

    def _replace_part(self, name: str, part: object) -> None:
        """For the few steps that keep the other parts true, and so may do what a user may not."""
        super().__setattr__(name, part)  # type: ignore[arg-type]

    def load_state_dict(self, *arguments: Any, **options: Any) -> Any:
        try:
            return super().load_state_dict(*arguments, **options)
        except RuntimeError as error:
            if not self.is_set_up:
                error.add_note("If the model samples latents of its own, call bnn(x) once first.")
            raise

    @property
    def prior(self) -> PriorSpec:
        return self.provenance.prior

    @property
    def device(self) -> torch.device:
        return self.program.anchor.device

    @property
    def dtype(self) -> torch.dtype:
        return self.program.anchor.dtype

    @property
    def output_likelihood(self) -> Any:
        """The plain likelihood that reads this model's predictions."""
        return self.likelihood if self.observer is None else self.observer.reader

    @property
    def nuisance_latents(self) -> frozenset[str]:
        """The latents that no prediction reads, such as a noise scale."""
        return frozenset() if self.observer is None else self.observer.unread

    def centred_on(self, kind: str) -> list[str]:
        """The weights whose prior is centred on `"init"` or on `"pretrained"` values."""
        centres = {name: self.program.centre(name) for name in self.sites}
        return [name for name, centre in centres.items() if centre and centre.kind == kind]

    def outside_the_guide(self) -> dict[str, Tensor]:
        """Each tensor that the KL does not pay for. A plain likelihood's reach no loss."""
        parts = {"": self.net, "prior:": self.program}
        if not is_plain(self.likelihood):
            parts["likelihood:"] = self.likelihood
        if self.observer is not None:
            parts["model:"] = self.observer
        return {
            prefix + name: tensor
            for prefix, part in parts.items()
            for name, tensor in all_tensors(part).items()
        }

    @with_global_lock
    @torch.no_grad()
    def mean_weights(self) -> dict[str, Tensor]:
        """The weights at the median of each latent: for a Gaussian guide on them, their means."""
        weights = self.weights_at(self.variational.middle())
        return {name: weight.detach().clone() for name, weight in weights.items()}

    def weights_at(self, latents: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The weights, and the model's own latents, that these values of the latents give."""
        if self.sites.keys() <= self.latents.keys():
            return {name: latents[name] for name in (*self.sites, *self.own_latents)}
        _, weights = self.program.trace(latents)
        return weights

    def place(self, tensor: Tensor) -> Tensor:
        """Inputs or targets on the model's device, and floating-point ones in its type."""
        device = self.device
        dtype = self.dtype
        to_gpu = device.type == "cuda"  # Only in that direction is it safe not to wait for a copy.

        def placed(part: Tensor) -> Tensor:
            return part.to(device, dtype if part.is_floating_point() else None, to_gpu)

        return each(tensor, placed)

    # --- The first batch --------------------------------------------------------------------------

    @property
    def is_set_up(self) -> bool:
        """Whether it has been run with its present likelihood."""
        examined = self.provenance.examined
        if examined is None:
            return False
        if self.observer is None:
            return is_plain(self.likelihood)
        return examined.likelihood is self.likelihood

    def set_up(self, x: Tensor) -> None:
        """Learn what `forward` and the likelihood sample, which only a run can show.

        Nothing in the model changes unless all of it works.
        """
        if self.is_set_up:
            return
        with torch.inference_mode(False), torch.no_grad(), poutine.block(), seeded(self.seed):
            x = self.place(pack_inputs(x)).detach()
            if self.own_latents:
                raise ValueError(
                    "this model's guide is for the latents of its likelihood: build a new BNN"
                )
            may_sample = self.has_pyro_modules or discovery.target_argument(self.net, x)
            if is_plain(self.likelihood) and not may_sample:
                self.observer = None
                self.provenance.note_plain_set_up(self.likelihood)
                return
            findings = examine(
                self.net,
                self.likelihood,
                x,
                slots=self.slots,
                weights=self.mean_weights(),
                latents=self.latents,
                place=self.place,
                like=self.program.anchor,
            )
            self._take_in(findings, form_of(x))

    def _take_in(self, findings: Findings, input_form: Form) -> None:
        if findings.own_priors is not None:
            self._add_latents(findings.own_priors, findings.own_latents)
        self.likelihood = findings.likelihood
        self.observer = findings.observer
        self.provenance.note_set_up(self.likelihood)
        if self.observer is not None or self.program.learned_names:
            self.input_form = input_form  # To see later whether a prediction reads a fitted value.
        if self.observer is not None:
            fingerprint = record.fingerprint(self.program, self.latents)
            self.provenance.note_new_parts(self.outside_the_guide(), fingerprint)
            self.provenance.note_fitted_on(marks.seen_by(self.likelihood, findings.read_tensors))

    def _add_latents(self, priors: nn.Module, names: tuple[str, ...]) -> None:
        """Let the prior sample the model's own latents as well, and the guide grow to match."""
        taken = [name for name in names if name in self.latents or name in self.sites]
        if taken:
            raise ValueError(f"the latent {taken[0]!r} has the name of a weight: rename it")
        self.program.own_latents = priors
        try:
            built = building.new_guide(
                self.program, self.net, self.guide_spec, self.init_scale, self.seed, names
            )
        except BaseException:
            self.program.own_latents = None
            raise
        built.guide.take_over(self.variational)
        self.own_latents = names
        self.variational = built.guide.train(self.training)
        self._replace_part("latents", built.latents)

    # --- Its past ---------------------------------------------------------------------------------

    def note_training(self, seen: tuple[Seen, ...] = ()) -> None:
        """Mark whatever can have learned from `seen`, or from the examples given to `model`."""
        samples_inside = self.observer is not None and self.observer.needs_values
        self.provenance.note_training(self.net, self.sites, self.likelihood, seen, samples_inside)

    def as_built(self) -> Self:
        """A view with today's tensors, in a new copy of the network as it was at first."""
        view = shallow_copy(self)
        view._replace_part("provenance", self.provenance.fork())
        view._replace_part("net", self.provenance.net_as_built(self.net))
        view._recomputes_in_mode = {}
        if self.observer is not None and self.is_set_up:
            view.likelihood = view.provenance.rewind_likelihood()
        return view


def _cannot_replace(name: str) -> AttributeError:
    return AttributeError(
        f"the {name} of a BNN cannot be replaced: its guide, and the examples that a "
        "certificate may count, belong to the one that it was built with. Build a new BNN"
    )
