import pytest
import torch
from torch import nn

import pyro_pacbnn as pb
from pyro_pacbnn.data.examples import as_examples
from pyro_pacbnn.predictors.ensemble import Ensemble
from pyro_pacbnn.predictors.familiarity import Familiarity, fit_familiarity


def accounts(rows, seed):
    """Two Gaussian columns, and one that is skewed as money is."""
    x = torch.randn(rows, 3, generator=torch.Generator().manual_seed(seed))
    x[:, 2] = (1.5 * x[:, 2]).exp()
    return x


def fitted(y, **options):
    return fit_familiarity(as_examples((accounts(len(y), 0), y)), True, **options)


def test_an_ordinary_tail_is_familiar_and_a_wrong_unit_is_not():
    y = torch.zeros(4000, dtype=torch.long)
    x = accounts(50_000, 1)
    tail = x[x[:, 2] > x[:, 2].quantile(0.99)]
    assert (fitted(y, edition=1)(tail) > 1).float().mean() > 0.7
    familiarity = fitted(y)
    assert (familiarity(tail) > 1).float().mean() < 0.5
    assert 0.004 < (familiarity(x) > 1).float().mean() < 0.02
    assert (familiarity(tail * torch.tensor([1, 1, 100])) > 1).all()
    assert familiarity.knee.count_nonzero() == 1


@pytest.mark.parametrize(
    ("y", "likelihood", "outputs", "expected"),
    [
        (torch.arange(1000) % 50 == 0, pb.likelihoods.Categorical(), 3, [0.98, 0.02, 0]),
        (torch.arange(1000) % 4, pb.likelihoods.Categorical(ignore_label=0), 4, [0, *[1 / 3] * 3]),
        (torch.arange(1000) % 3 - 1, pb.likelihoods.Categorical(unknown_label=-1), 2, [0.5, 0.5]),
        (
            torch.arange(1000)[:, None] % torch.tensor([10, 2]) == 0,
            pb.likelihoods.Bernoulli(),
            2,
            [[0.9, 0.1], [0.5, 0.5]],
        ),
    ],
)
def test_a_far_row_gets_the_base_rates(y, likelihood, outputs, expected):
    ensemble = Ensemble([nn.Linear(3, outputs)], likelihood, familiarity=fitted(y.long()))
    found = ensemble(torch.full((1, 3), 50.0)).exp()[0]
    torch.testing.assert_close(found, torch.tensor(expected), atol=0.003, rtol=0)


def test_other_base_rates_are_another_function():
    y = (torch.arange(100) % 2).long()
    ours, theirs = fitted(y), fitted(y)
    assert ours.agrees_with(theirs)
    theirs.counts[0, 0] += 1
    assert not ours.agrees_with(theirs)
    assert not ours.agrees_with(fitted(y, edition=1))


def test_a_constant_column_is_not_bent():
    x = torch.randn(200, 2, generator=torch.Generator().manual_seed(0))
    x = torch.cat([x, torch.linspace(0.1, 0.9, 30).expand(200, 30)], 1)
    familiarity = Familiarity.fitted(x, torch.zeros(200))
    assert not familiarity.knee.any() and familiarity.agrees_with(familiarity)
