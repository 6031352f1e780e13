"""The result of `fit_prior`."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeAlias

import pyro.distributions as dist
import torch
from torch import Tensor, nn

from pyro_pacbnn.data.examples import packed, unpacked
from pyro_pacbnn.data.seen import Seen
from pyro_pacbnn.data.split import SplitRecord
from pyro_pacbnn.model.forward.calling import Form
from pyro_pacbnn.model.likelihoods import Likelihood
from pyro_pacbnn.model.priors import Gaussian
from pyro_pacbnn.model.priors.site import Prior, Site
from pyro_pacbnn.model.provenance import marks
from pyro_pacbnn.model.tensors import all_tensors, digest

if TYPE_CHECKING:
    import pandas as pd


class _SealedState(dict[str, Tensor]):
    """Values that know the split they were trained under, wherever they are put."""

    seal: str
    marks: marks.Marks


@dataclass(frozen=True, eq=False)
class _PosteriorOfTensor:
    """Independent Gaussians around the network's values, each with a scale of its own."""

    scale: Tensor

    def __call__(self, site: Site) -> dist.Distribution:
        return dist.Normal(site.pretrained, self.scale.to(site.pretrained))


@dataclass(frozen=True, eq=False)
class FittedPrior:
    """A Gaussian prior around a network that was trained on one part of the data.

    `dataclasses.replace` may change its `scales` and `likelihood`. The values and the rows belong
    together, and `certify` refuses a prior in which either was exchanged or edited. So it does
    for a scale for each weight, which could hold as much about the examples as the values.

    Attributes:
        state: That network's parameters and buffers, batch-norm statistics included.
        scales: The prior's scale for each random parameter: a number, or with `bayesian=True` a
            tensor of its shape. The other parameters stay fixed.
        prior_rows: Hashes of the examples that it was trained on.
        bound_rows: Hashes of the other examples, the only ones that a certificate may count.
        given: The parameters and buffers that came from the user's network untrained.
        likelihood: The likelihood that it was trained with, and a BNN's default.
        history: The training history, a row an epoch. It is not saved.
        tagged_rows: If the split went by subject, a hash of each row with its subject.
        trial_rows: If it went by time, hashes of the rows between the two parts.
        columns: The names of the inputs, if they came as a DataFrame.
        input_form: The inputs' shapes and keywords, if there were several tensors.
        device: Where it was trained. A `BNN` of it and a network on the CPU moves there. It is
            not saved.
    """

    state: dict[str, Tensor] = field(repr=False)
    scales: Mapping[str, float | Tensor] = field(repr=False)
    prior_rows: Tensor = field(repr=False)
    bound_rows: Tensor = field(repr=False)
    given: tuple[str, ...]
    likelihood: Likelihood
    history: "pd.DataFrame | None" = field(default=None, repr=False)
    tagged_rows: Tensor | None = field(default=None, repr=False)
    trial_rows: Tensor | None = field(default=None, repr=False)
    columns: tuple[str, ...] = field(default=(), repr=False)
    input_form: Form | None = field(default=None, repr=False)
    device: torch.device = field(default=torch.device("cpu"), repr=False)

    def __setstate__(self, fields: dict[str, Any]) -> None:
        # A pickle may be opened on a computer that lacks the GPU.
        device = fields["device"]
        if device.type == "cuda" and device.index >= torch.cuda.device_count():
            device = torch.device("cpu")
        vars(self).update(fields, device=device)

    @property
    def split(self) -> SplitRecord:
        tagged = b"" if self.tagged_rows is None else packed(self.tagged_rows)
        trial = b"" if self.trial_rows is None else packed(self.trial_rows)
        return SplitRecord(packed(self.prior_rows), packed(self.bound_rows), tagged, trial)

    @property
    def tensor_scales(self) -> dict[str, Tensor]:
        """The scales that have a value for each weight."""
        return {name: scale for name, scale in self.scales.items() if isinstance(scale, Tensor)}

    @property
    def is_posterior(self) -> bool:
        """Whether it is the posterior of the first part, with a scale for each weight."""
        return bool(self.tensor_scales)

    @property
    def is_intact(self) -> bool:
        """Whether its values and rows are still those that were sealed together."""
        return getattr(self.state, "seal", None) == self._seal()

    def sealed(self, history: marks.Marks) -> "FittedPrior":
        """This prior, with a seal that ties its values to its rows.

        It is only for what `fit_prior` has just made, or a file has kept.

        Args:
            history: The examples that each tensor has learned from.
        """
        state = _SealedState(self.state)
        state.seal = self._seal()
        state.marks = history
        return replace(self, state=state)

    def _seal(self) -> str:
        values = sorted((name, digest(tensor)) for name, tensor in self.state.items())
        values += sorted((name, digest(scale)) for name, scale in self.tensor_scales.items())
        if self.tagged_rows is not None:
            values.append(("", digest(self.tagged_rows)))
        if self.trial_rows is not None:
            values.append(("in time order", digest(self.trial_rows)))
        parts = (values, digest(self.prior_rows), digest(self.bound_rows), tuple(self.given))
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def install(self, net: nn.Module) -> dict[str, Prior]:
        """Put the fitted values into `net`, and return the priors centred on them."""
        state = all_tensors(net)
        for name in sorted(state.keys() | self.state.keys()):
            ours = getattr(self.state.get(name), "shape", None)
            theirs = getattr(state.get(name), "shape", None)
            if ours != theirs:
                raise ValueError(
                    f"this prior was fitted for another network: {name!r} has shape {ours} in the "
                    f"prior and {theirs} here. Pass the network that fit_prior was given"
                )
        with torch.no_grad():
            for name, tensor in state.items():
                tensor.copy_(self.state[name])
        for name, parameter in net.named_parameters():
            parameter.requires_grad_(name in self.scales)
        marks.keep_marks(net)
        marks.add_marks(net, getattr(self.state, "marks", {}))
        marks.note_training(net, self.scales, (Seen(self.split.prior),))
        return {
            name: _PosteriorOfTensor(scale.detach().clone())
            if isinstance(scale, Tensor)
            else Gaussian(scale, loc="pretrained")
            for name, scale in self.scales.items()
        }


def row_fields(record: SplitRecord) -> dict[str, Any]:
    """The fields of a `FittedPrior` whose `split` is this record."""
    return {
        "prior_rows": unpacked(record.prior),
        "bound_rows": unpacked(record.bound),
        "tagged_rows": unpacked(record.tagged) if record.tagged else None,
        "trial_rows": unpacked(record.trial) if record.trial else None,
    }


# All that `BNN` takes as its prior.
PriorSpec: TypeAlias = Prior | Mapping[str, Prior | None] | FittedPrior | None
