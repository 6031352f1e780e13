"""The default network for tables: a mixture of small networks of four kinds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from pyro_pacbnn.nets.stacked import StackedLinear
from pyro_pacbnn.nets.tables import ColumnFeatures, gains

_EMBEDDING_WIDTH = 8
# A stored model needs these three as they are.
_NOISE_RAMPS = 4
_PREDICTION_KNOTS = (-3.0, -2.0, -1.25, -0.6, 0.0, 0.6, 1.25, 2.0, 3.0)
_NOISE_RANGE = math.log(30.0)

Knots = Mapping[int, Sequence[float]]


@dataclass(frozen=True)
class Kind:
    """The architecture of some of the members.

    Attributes:
        hidden: The widths of the hidden layers.
        ramps: The most ramps for one number.
        ramp_height: The lower it is, the more evidence a bend in a column needs.
        ranks: Whether a number's ramps are added up to one feature, which is about its rank.
        gain_pace: How fast a feature's gain moves in training. At 0 it stays 1.
        most_gain: The limit of a gain.
    """

    hidden: tuple[int, ...]
    ramps: int
    ramp_height: float
    ranks: bool = False
    gain_pace: float = 0.0
    most_gain: float = 3.0


# The `table-settings` study chose these. A stored model needs them as they are.
KINDS = {
    "additive": Kind((), ramps=16, ramp_height=0.1),
    "sparse": Kind((32, 32), ramps=16, ramp_height=0.3, gain_pace=10.0, most_gain=25.0),
    "fine": Kind((32, 32), ramps=64, ramp_height=0.3, gain_pace=4.0),
    "smooth": Kind((32, 32), ramps=16, ramp_height=3.4, ranks=True, gain_pace=2.0),
}


class Bag(ColumnFeatures):
    """Networks of one kind that share no parameter. It gives [networks, rows, outputs]."""

    sums: Tensor | None

    def __init__(
        self,
        kind: Kind,
        networks: int,
        inputs: int,
        knots: Knots,
        categories: Mapping[int, int],
        outputs: int,
    ) -> None:
        fewer = {column: _thinned(its_knots, kind.ramps) for column, its_knots in knots.items()}
        super().__init__(inputs, fewer, categories)
        self.kind = kind
        self.networks = networks
        self.inputs = inputs
        belongs = (self.ramped[:, None] == self.ramped.unique()).float()
        self.register_buffer("sums", belongs / belongs.sum(0) if kind.ranks else None)
        self.embeddings = nn.ModuleList(
            nn.Embedding(count, networks * _EMBEDDING_WIDTH) for count in categories.values()
        )
        of_ramps = belongs.shape[1 if kind.ranks else 0]
        features = len(self.plain) + of_ramps + _EMBEDDING_WIDTH * len(categories)
        self.gain_logits = nn.Parameter(torch.zeros(networks, 1, features))
        self.layers = nn.ModuleList(
            StackedLinear(networks, before, after)
            for before, after in pairwise([features, *kind.hidden, outputs])
        )

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.gain_logits)

    def forward(self, x: Tensor) -> Tensor:
        kind = self.kind
        features = self.clipped(x)
        if len(self.ramped):
            ramps = self.ramps(x) if self.sums is None else self.ramps(x) @ self.sums
            features = torch.cat([features, kind.ramp_height * ramps], 1)
        hidden = features.expand(self.networks, -1, -1)
        if self.indexed:
            embedded = [
                embedding(index).unflatten(1, (self.networks, -1)).transpose(0, 1)
                for embedding, index in zip(self.embeddings, self.indices(x), strict=True)
            ]
            hidden = torch.cat([hidden, *embedded], 2)
        if kind.gain_pace:
            hidden = hidden * gains(kind.gain_pace * self.gain_logits, kind.most_gain)
        for depth, layer in enumerate(self.layers):
            hidden = layer(functional.silu(hidden) if depth else hidden)
        return hidden


class Noise(ColumnFeatures):
    """The noise of a standardised quantity.

    Its logarithm is a sum of one curve for each column, and of one for the prediction.
    """

    def __init__(self, inputs: int, knots: Knots, categories: Mapping[int, int]) -> None:
        fewer = {column: _thinned(its_knots, _NOISE_RAMPS) for column, its_knots in knots.items()}
        super().__init__(inputs, fewer, categories)
        self.of_predictions = ColumnFeatures(1, {0: _PREDICTION_KNOTS}, {})
        self.widths = [len(self.plain) + len(self.ramped), len(_PREDICTION_KNOTS) - 1]
        self.weight = nn.Parameter(torch.zeros(sum(self.widths)))
        self.log_level = nn.Parameter(torch.zeros(()))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.log_level)

    def features(self, x: Tensor, predictions: Tensor) -> tuple[Tensor, Tensor]:
        """Those of the rows, and those of `predictions`, which are [..., rows, 1]."""
        of_rows = torch.cat([self.clipped(x) / 3, self.ramps(x)], 1)
        ramps = self.of_predictions.ramps(predictions.reshape(-1, 1))
        return of_rows, ramps.unflatten(0, predictions.shape[:-1])

    def forward(self, x: Tensor, predictions: Tensor) -> Tensor:
        pairs = zip(self.features(x, predictions), self.weight.split(self.widths), strict=True)
        by_row, by_prediction = (features @ weight for features, weight in pairs)
        shape = (by_row + by_prediction).clamp(-_NOISE_RANGE, _NOISE_RANGE)
        return (shape + self.log_level).exp()[..., None]


class Committee(nn.Module):
    """It answers as one of its members, which the weight `choice` picks.

    Where `choice` is a standard normal, each member is picked with its share, so that a posterior
    of independent Gaussians is a mixture of the members' posteriors.

    Args:
        bags: The members, by their kind.
        noise: For a quantity, what gives each member's second output.
    """

    shares: Tensor

    def __init__(self, bags: Mapping[str, Bag], noise: Noise | None = None) -> None:
        super().__init__()
        self.bags = nn.ModuleDict(bags)
        self.noise = noise
        self.choice = nn.Parameter(torch.zeros(1))
        members = sum(bag.networks for bag in bags.values())
        self.register_buffer("shares", torch.full((members,), 1 / members))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.choice)

    def of_each_member(self, x: Tensor) -> Tensor:
        """[members, rows, outputs], in the order of `shares`."""
        outputs = torch.cat([bag(x) for bag in self.bags.values()])
        return outputs if self.noise is None else torch.cat([outputs, self.noise(x, outputs)], -1)

    def forward(self, x: Tensor) -> Tensor:
        level = (1 + torch.erf(self.choice / math.sqrt(2))) / 2
        picked = (self.shares.cumsum(0)[:-1] < level).sum(0, keepdim=True)
        return self.of_each_member(x).index_select(0, picked)[0]


def committee_in(network: nn.Module) -> Committee | None:
    """The committee with which this network begins, if it does."""
    first = next(network.children(), None) if type(network) is nn.Sequential else None
    return first if isinstance(first, Committee) else None


def _thinned(knots: Sequence[float], ramps: int) -> Sequence[float]:
    if len(knots) <= ramps + 1:
        return knots
    return [knots[step * (len(knots) - 1) // ramps] for step in range(ramps + 1)]
