import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.stats.monte_carlo import betting_upper, kl_upper


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(st.lists(st.floats(0, 1), min_size=1, max_size=8), st.integers(1, 10**6))
def test_bounds_lie_above_the_mean_and_tighten_with_draws_and_delta(values, repeats):
    counts = np.full(len(values), repeats)
    mean = min(1.0, np.mean(values))
    for upper in (
        lambda factor, delta: betting_upper(values, factor * counts, delta),
        lambda factor, delta: kl_upper(mean, factor * counts.sum(), delta),
    ):
        bound = upper(1, 0.01)
        assert mean <= upper(4, 0.01) <= bound <= upper(1, 0.001) <= 1


@pytest.mark.parametrize("means", [[0.5] * 12, [0.05, 0.95] * 6, [0.3, 0.6, 0.9] * 4])
def test_exact_failure_probability_when_the_draws_differ_in_law(means):
    draws, delta_mc = len(means), 0.2
    law = np.ones(1)
    for mean in means:
        law = np.convolve(law, [1 - mean, mean])
    for upper in (
        lambda k: kl_upper(k / draws, draws, delta_mc),
        lambda k: betting_upper([0, 1], [draws - k, k], delta_mc),
    ):
        assert sum(law[k] for k in range(draws + 1) if upper(k) < np.mean(means)) <= delta_mc


def test_counts_stand_for_repeats_in_any_order():
    grouped = betting_upper([0.1, 0.4, 0.9], [2, 1, 0], 0.3)
    for values in set(itertools.permutations([0.1, 0.1, 0.4])):
        assert betting_upper(values, [1, 1, 1], 0.3) == pytest.approx(grouped, rel=1e-12)


def test_edges():
    assert kl_upper(1, 10, 0.01) == betting_upper([1], [10], 0.01) == 1
    assert kl_upper(0, 10, 0.01) == pytest.approx(1 - 0.01 ** (1 / 10))
    assert kl_upper(0, 10, 0.01) < betting_upper([0], [10], 0.01) < 0.5


@pytest.mark.parametrize(
    ("values", "counts"),
    [([], []), ([0.1], [1, 2]), ([1.1], [1]), ([math.nan], [1]), ([0.1], [0.5]), ([0.1], [-1])],
)
def test_bad_values_are_refused(values, counts):
    with pytest.raises(CertificateError):
        betting_upper(values, counts, 0.01)
