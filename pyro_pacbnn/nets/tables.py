"""The features of a table's columns, and one plain network on them."""

import math
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

# A standardised number is softly limited to this size.
_CLIP = 3.0
_EMBEDDING_WIDTH = 16
# A stored model needs them as they are.
RAMP_HEIGHT = 0.1
GAIN_PACE = 4.0
# Without a limit, gains grow to make room for small weights that cost no KL, and overfit.
_MOST_GAIN = 3.0


class ColumnFeatures(nn.Module):
    """What a table's networks make of its inputs before any weight.

    The ramps let one linear layer learn any piecewise-linear function of a column, which is what
    trees are good at (Gorishniy and others 2022).

    Args:
        inputs: The number of values in a row.
        knots: For the position of a standardised number, its rising knots.
        categories: For the position of an index, how many there are. Index i comes as i / that.
    """

    starts: Tensor
    slopes: Tensor
    ramped: Tensor

    def __init__(
        self,
        inputs: int,
        knots: Mapping[int, Sequence[float]],
        categories: Mapping[int, int],
    ) -> None:
        super().__init__()
        ramped = []
        starts = []
        slopes = []
        for column, its_knots in knots.items():
            for start, stop in pairwise(its_knots):
                ramped.append(column)
                starts.append(start)
                slopes.append(1 / (stop - start))
        self.register_buffer("ramped", torch.tensor(ramped, dtype=torch.long))
        self.register_buffer("starts", torch.tensor(starts))
        self.register_buffer("slopes", torch.tensor(slopes))
        self.indexed = dict(categories)
        self.plain = [column for column in range(inputs) if column not in categories]

    def clipped(self, x: Tensor) -> Tensor:
        """The inputs that are no index, softly clipped."""
        plain = (x[:, self.plain] if self.indexed else x).clamp(-1e6, 1e6)
        return plain * (1 + (plain / _CLIP).square()).rsqrt()

    def ramps(self, x: Tensor) -> Tensor:
        """Each rises by 1 between two knots of a number, and is 0 at the number's mean."""
        ramps = ((x.index_select(1, self.ramped) - self.starts) * self.slopes).clamp(0, 1)
        return ramps - (-self.starts * self.slopes).clamp(0, 1)

    def indices(self, x: Tensor) -> list[Tensor]:
        """The category of each row, for each column that is embedded."""
        return [
            (x[:, column] * count).round().clamp(0, count - 1).long()
            for column, count in self.indexed.items()
        ]


def gains(logits: Tensor, most: float) -> Tensor:
    """A logit of zero gives a gain of one.

    Before a random layer, a gain is a learned scale of its prior, which switches off the features
    that do not help.
    """
    return most * torch.sigmoid(logits - math.log(most - 1))


class TableFeatures(ColumnFeatures):
    """Softly clipped inputs, ramps and embeddings, each with a learned gain."""

    def __init__(
        self,
        inputs: int,
        knots: Mapping[int, Sequence[float]],
        categories: Mapping[int, int],
    ) -> None:
        super().__init__(inputs, knots, categories)
        self.embeddings = nn.ModuleList(
            nn.Embedding(n, _EMBEDDING_WIDTH) for n in categories.values()
        )
        self.outputs = len(self.plain) + len(self.ramped) + _EMBEDDING_WIDTH * len(categories)
        self.gain_logits = nn.Parameter(torch.zeros(self.outputs))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.gain_logits)

    def forward(self, x: Tensor) -> Tensor:
        parts = [self.clipped(x)]
        if len(self.ramped):
            parts.append(RAMP_HEIGHT * self.ramps(x))
        for embedding, index in zip(self.embeddings, self.indices(x), strict=True):
            parts.append(embedding(index))
        return torch.cat(parts, 1) * gains(GAIN_PACE * self.gain_logits, _MOST_GAIN)


def table_network(features: TableFeatures, outputs: int, hidden: Sequence[int]) -> nn.Sequential:
    """`features`, then SiLU layers of the widths `hidden`, then a linear layer named `head`."""
    layers: dict[str, nn.Module] = OrderedDict(features=features)
    widths = [features.outputs, *hidden]
    for depth, (before, after) in enumerate(pairwise(widths), 1):
        layers[f"layer{depth}"] = nn.Linear(before, after)
        layers[f"silu{depth}"] = nn.SiLU()
    return nn.Sequential(OrderedDict(layers, head=nn.Linear(widths[-1], outputs)))
