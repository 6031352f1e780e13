"""How far an input lies from those that a model has learned from."""

import copy
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from pyro_pacbnn._random import seeded
from pyro_pacbnn.data.bundles import as_rows, parts_of
from pyro_pacbnn.data.examples import Examples
from pyro_pacbnn.model.forward.calling import form_of

MOST_ROWS = 4000
_FEWEST_ROWS = 20
_MOST_VALUES = 2**25
_RANK = 32
_SHARE_FAMILIAR = 0.99
_SHRINKAGE = 0.05
# The first edition bends no column, and knows no base rates.
EDITION = 2
_HEAVY_TAILS = 6.0  # A kurtosis. A Gaussian's is 3, and a Laplace distribution's 6.
_MOST_COUNTS = 2**16
LATER_TENSORS = ("middle", "knee", "counts")


class Familiarity(nn.Module):
    """A Mahalanobis distance among the inputs, in units of its 99th percentile.

    The covariance is that of the standardised columns along their main directions, and one
    variance across the rest. A column with heavy tails, as money has, is first bent to a
    logarithmic scale, or its ordinary tail would be all that counts as far. It keeps none of the
    rows.

    Attributes:
        middle: Each column's median.
        knee: How far from that it begins to bend, or 0 if it does not.
        counts: How often each label occurred, at each place of the targets or in all together.
    """

    centre: Tensor
    scale: Tensor
    directions: Tensor
    precisions: Tensor
    middle: Tensor | None
    knee: Tensor | None
    counts: Tensor | None

    def __init__(self, columns: int) -> None:
        super().__init__()
        rank = min(columns, _RANK)
        shapes = {"centre": [columns], "scale": [columns], "directions": [columns, rank]}
        for name, shape in (shapes | {"precisions": [rank + 1]}).items():
            self.register_buffer(name, torch.zeros(shape))
        for name in LATER_TENSORS:
            self.register_buffer(name, None)

    @classmethod
    def shaped_like(cls, stored: Mapping[str, Tensor]) -> "Familiarity | None":
        """One that can take the values among an ensemble's stored tensors, if there are any."""
        if "familiarity.centre" not in stored:
            return None
        self = cls(len(stored["familiarity.centre"]))
        for name in LATER_TENSORS:
            if f"familiarity.{name}" in stored:
                setattr(self, name, torch.zeros_like(stored[f"familiarity.{name}"]))
        return self

    @property
    def edition(self) -> int:
        return 1 if self.knee is None else EDITION

    @classmethod
    def fitted(cls, x: Tensor, labels: Tensor, edition: int = EDITION) -> "Familiarity":
        """Half of the rows, which must come in random order, set the percentile.

        Each label weighs the same in it, or a rare class would count as unfamiliar.
        """
        self = cls(x[0].numel())
        fitting = x[::2].reshape(len(x[::2]), -1).float().cpu()
        if edition > 1:
            self.middle, self.knee = _bends(fitting)
            fitting = self._bent(fitting)
        spread = fitting.std(0)
        # A column that is almost always the same, such as a border pixel, must not rule the rest.
        is_sparse = (fitting == fitting.median(0).values).float().mean(0) > 0.5
        typical = spread[spread > 0].median() if spread.any() else 1.0
        self.centre.copy_(fitting.mean(0))
        self.scale.copy_(spread.where(~is_sparse, spread.clamp_min(typical)))
        standard = (fitting - self.centre) / self.scale
        rank = min(self.directions.shape[1], len(fitting) // 2)
        with seeded(0, "familiarity"):
            _, lengths, directions = torch.svd_lowrank(standard, rank)
        along = lengths.square() / len(fitting)
        left = standard.square().mean(0).sum() - along.sum()
        across = left.clamp_min(0) / max(1, standard.shape[1] - rank)
        self.directions[:, :rank] = directions
        self.precisions[:rank] = 1 / (along + _SHRINKAGE)
        self.precisions[-1] = 1 / (across + _SHRINKAGE)
        distances, order = self(x[1::2].cpu()).sort()
        _, codes, counts = labels[1::2].cpu().unique(return_inverse=True, return_counts=True)
        shares = (1 / counts.double())[codes[order]].cumsum(0) / len(counts)
        # Above the percentile by a margin, so that no common row lies exactly on the border.
        limit = 1.01 * distances[shares >= _SHARE_FAMILIAR][0]
        self.precisions /= limit.clamp_min(1e-3).square()
        return self

    def agrees_with(self, other: "Familiarity") -> bool:
        """As functions, since rounding may flip or turn the directions of one and the same."""
        ours, theirs = (copy.deepcopy(part).cpu().float() for part in (self, other))
        if ours.directions.shape != theirs.directions.shape:
            return False
        for name in LATER_TENSORS:
            if not _are_close(getattr(ours, name), getattr(theirs, name)):
                return False
        directions = torch.cat([ours.directions, theirs.directions], 1).T
        with seeded(0, "familiarity"):
            steps = torch.cat([directions, torch.randn(64, len(directions)) @ directions])
            steps += 0.1 * torch.randn_like(steps) / steps.shape[1] ** 0.5
        x = ours.centre + ours.scale * torch.cat([steps, 10 * steps])
        return torch.allclose(ours(x), theirs(x), rtol=0.02, atol=1e-3)

    def base_rates(self, like: Tensor, ignore_label: int | None) -> Tensor | None:
        """The share of each class, to broadcast against the probabilities `like`."""
        if self.counts is None:
            return None
        classes = like.shape[-1]
        counts = functional.pad(self.counts.to(like), (0, classes - self.counts.shape[1]))
        if ignore_label is not None:
            counts = counts * (torch.arange(classes, device=like.device) != ignore_label)
        counts = counts + 1 / classes  # No class is impossible.
        rates = counts / counts.sum(1, keepdim=True)
        return rates[0] if len(rates) == 1 else rates.view(like.shape[1:])

    def _bent(self, rows: Tensor) -> Tensor:
        if self.middle is None or self.knee is None:
            return rows
        bends = self.knee > 0
        knee = self.knee.where(bends, 1.0)
        return torch.where(bends, knee * torch.asinh((rows - self.middle) / knee), rows)

    def forward(self, x: Tensor) -> Tensor:
        standard = (self._bent(as_rows(x).to(self.centre)) - self.centre) / self.scale
        along = (standard @ self.directions).square()
        across = (standard.square().sum(1) - along.sum(1)).clamp_min(0)
        squares = along @ self.precisions[:-1] + across * self.precisions[-1]
        return squares.nan_to_num(1e30, 1e30).sqrt()


def fit_familiarity(
    reference: Examples, has_classes: bool, edition: int = EDITION
) -> Familiarity | None:
    """None for too few rows. Tokens, and inputs of several lengths, have no distance either."""
    if len(reference) < _FEWEST_ROWS:
        return None
    first = reference.take(slice(1))[0]
    if not all(part.is_floating_point() for part in parts_of(first)):
        return None
    if reference.has_own_collate and any(
        form_of(x) != form_of(first) for x, _ in reference.batches(1)
    ):
        return None
    affordable = _MOST_VALUES // max(1, as_rows(first).numel())
    x, y = reference.take(slice(max(_FEWEST_ROWS, min(MOST_ROWS, affordable))))
    has_one_label = has_classes and y[0].numel() == 1
    labels = y.flatten() if has_one_label else torch.zeros(len(x))
    familiarity = Familiarity.fitted(as_rows(x), labels, edition)
    if has_classes and edition > 1:
        familiarity.counts = _label_counts(y)
    return familiarity


def _bends(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's median, and for one with heavy tails how far other values usually lie off."""
    middle = rows.median(0).values
    squares = (rows - rows.mean(0)).div_(rows.std(0)).square_()
    is_heavy = squares.square_().mean(0) > _HEAVY_TAILS
    away = (rows - middle).abs_()
    usual = away.masked_fill_(away == 0, torch.nan).nanmedian(0).values
    # Rounding can give a constant column an infinite kurtosis, and it has no usual distance.
    return middle, usual.where(is_heavy, 0.0).nan_to_num()


def _label_counts(y: Tensor) -> Tensor:
    """[places, labels up to the largest]. A negative label stands for no class."""
    labels = y.cpu().long().reshape(len(y), -1)
    width = max(int(labels.max()), 0) + 1
    if labels.shape[1] * width > _MOST_COUNTS:
        labels = labels.reshape(-1, 1)
    counts = torch.zeros(labels.shape[1], width, dtype=torch.long)
    return counts.scatter_add_(1, labels.T.clamp_min(0), (labels.T >= 0).long())


def _are_close(ours: Tensor | None, theirs: Tensor | None) -> bool:
    if ours is None or theirs is None:
        return ours is theirs
    return ours.shape == theirs.shape and torch.allclose(ours, theirs, rtol=1e-3, atol=1e-5)
