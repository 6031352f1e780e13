"""From a network that was trained elsewhere, and its data, to a `Predictor` and a `Split`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pyro_pacbnn._random import seeded
from pyro_pacbnn.certificates.assumptions import EXACT_ARITHMETIC
from pyro_pacbnn.data.batches import as_tensor
from pyro_pacbnn.data.bundles import described, each
from pyro_pacbnn.data.examples import Data, Examples, as_examples
from pyro_pacbnn.data.frames import frame_of, in_order
from pyro_pacbnn.data.split import Split
from pyro_pacbnn.data.subjects import subjects_of
from pyro_pacbnn.errors import CertificateError, DataError, UnusableDataError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.forward.calling import Form, called, form_of
from pyro_pacbnn.model.forward.final_activation import last_squash
from pyro_pacbnn.model.likelihoods import Bernoulli, Categorical, Gaussian, Likelihood
from pyro_pacbnn.model.provenance import marks
from pyro_pacbnn.model.provenance.ownership import owned_copy
from pyro_pacbnn.model.pyro_models.pyro_module import is_hand_written
from pyro_pacbnn.model.tensors import all_tensors
from pyro_pacbnn.predictors.ensemble import Ensemble, first_tensor
from pyro_pacbnn.predictors.familiarity import EDITION, fit_familiarity
from pyro_pacbnn.predictors.network import (
    NetworkPredictor,
    label_options,
    rows_to_try_alone,
    tensor_digest,
)
from pyro_pacbnn.predictors.state_digest import state_digest

_ROWS_READ = 256
_ROWS_RUN = 8


def split_of_tensors(data: Data, groups: Any, seed: int, given: object = None) -> Split:
    """All of the data that a network takes, as held rows. `given` is what the user passed."""
    given = data if given is None else given
    try:
        examples = as_examples(data)
        subjects = subjects_of(groups, given, len(examples))
    except DataError as error:
        raise UnusableDataError(*error.args) from error
    details = {"subjects": subjects, "seed": seed, "columns": frame_of(given), "given": given}
    return Split.undivided(examples, **details)


@dataclass(frozen=True)
class PlainNetwork:
    """A copy of the user's module, which their later training does not change.

    Attributes:
        net: The copy, in evaluation mode.
        stated: The likelihood that says how its outputs are read, if the user gave one.
    """

    net: nn.Module
    stated: Likelihood | None = None

    @classmethod
    def of(cls, model: nn.Module) -> "PlainNetwork":
        """A plain module cannot say where its classes are, so a BNN around it may."""
        if isinstance(model, BNN) and not model.latents and label_options(model.likelihood):
            return cls(model.network(), model.likelihood)
        if isinstance(model, BNN) or is_hand_written(model):
            raise CertificateError(
                "held_out=True is for one fixed network, and this one has random weights: pass a "
                "plain module, such as bnn.network()"
            )
        return cls(owned_copy(model).eval())

    def split(self, data: Data, groups: Any, seed: int, columns: tuple[str, ...] = ()) -> Split:
        """All of the data as held rows, with a DataFrame's columns in a type that it takes."""
        matched = data
        frame = frame_of(data)
        if frame is not None and isinstance(data, tuple | list):
            x = in_order(frame, columns)
            try:  # Whole numbers may be the indices of an embedding.
                self._outputs(as_tensor(x.iloc[:2], "inputs"))
            except DataError:
                x = x.astype({n: "float64" for n, c in x.items() if c.dtype.kind in "biu"})
            matched = x, data[1]
        split = split_of_tensors(matched, groups, seed, given=data)
        return split.changed(ignore_label=getattr(self.stated, "ignore_label", None))

    def likelihood(self, examples: Examples, task: str | None) -> Likelihood:
        """How its outputs are read. Without a task, the targets and the outputs tell it."""
        if self.stated is not None:
            return self.stated
        x, y = examples.take(slice(_ROWS_READ))
        outputs = self._outputs(x[:_ROWS_RUN])
        has_one_output = outputs[0].numel() == y[0].numel()
        are_labels = not has_one_output or bool(((y == 0) | (y == 1)).all())
        if task == "regression" or (task is None and not are_labels):
            return Gaussian()
        sums_to_one = (
            not has_one_output and outputs.min() >= 0 and (outputs.sum(-1) - 1).abs().max() < 1e-4
        )
        if squash := "softmax" if sums_to_one else last_squash(outputs):
            raise CertificateError(
                f"the network ends in a {squash}, and its outputs would be read as logits: certify "
                f"it without the {squash}, or inside a function, which gives probabilities"
            )
        return Bernoulli() if has_one_output else Categorical()

    def digest(self, tensors: Mapping[str, Tensor] | None = None) -> str:
        """A hash of its tensors, or of those given. A module without any is known by its code."""
        tensors = all_tensors(self.net) if tensors is None else tensors
        if not tensors:
            return state_digest(self.net)
        return tensor_digest(tensors, self.stated or Categorical())

    def predictor(
        self, likelihood: Likelihood, split: Split, columns: tuple[str, ...], edition: int = EDITION
    ) -> NetworkPredictor:
        """Its familiarity is fitted on the split's reference rows."""
        form: Form = form_of(split.examples.take(slice(1))[0])
        ensemble = Ensemble(
            [self.net],
            likelihood,
            input_form=form,
            familiarity=fit_familiarity(
                split.reference, likelihood.task == "classification", edition
            ),
        )
        given = [*all_tensors(self.net), *(f"{n}.running_*" for n, _ in self.net.named_modules())]
        return NetworkPredictor(
            ensemble,
            self.digest(),
            columns=columns,
            seen=marks.seen_by(self.net, given),
            assumptions=(EXACT_ARITHMETIC,),
            rows_tried_alone=rows_to_try_alone(self.net, split.examples),
        )

    def _outputs(self, x: Tensor) -> Tensor:
        """With autograd's graph, which shows the last function that was applied."""
        anchor = first_tensor(self.net)

        def traced(part: Tensor) -> Tensor:
            if not part.is_floating_point():
                return part.to(anchor.device, copy=True)
            return part.to(anchor, copy=True).requires_grad_().clone()

        try:
            with torch.enable_grad(), seeded(0, "trial"):
                return called(self.net, each(x, traced))
        except (RuntimeError, IndexError, TypeError) as error:
            raise UnusableDataError(
                f"the network cannot take inputs of {described(x)}: {error}"
            ) from error
