import math

import mpmath
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.stats.inequalities import (
    INEQUALITIES,
    binomial_upper,
    catoni_bound,
    complexity,
    kl_inverse,
    lambda_bound,
    log_partition_gap,
    risk_bound,
)

quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)
risks = st.floats(0, 1)
kls = st.floats(0, 1e9)
sizes = st.integers(1, 10**9)
deltas = st.floats(1e-12, 0.999)


def precise_kl(r, p):
    r, p = mpmath.mpf(r), mpmath.mpf(p)
    return (r * mpmath.log(r / p) if r else 0) + (1 - r) * mpmath.log((1 - r) / (1 - p))


@settings(quick, max_examples=300)
@given(risks, st.floats(-40, 3).map(lambda power: 10**power))
def test_kl_inverse_is_the_upper_end_and_tight(r, c):
    p = kl_inverse(r, c)
    assert r <= p <= 1
    with mpmath.workdps(120):
        assert p == 1 or precise_kl(r, p) >= c
        lower = p * (1 - 1e-12)
        assert lower <= r or precise_kl(r, lower) <= c


@quick
@given(
    st.tuples(risks, risks), st.tuples(kls, kls), st.tuples(sizes, sizes), st.tuples(deltas, deltas)
)
def test_bounds_are_monotone_and_above_the_empirical_risk(r, kl, n, delta):
    best = {"r": min(r), "kl": min(kl), "n": max(n), "delta": max(delta), "choices": 1}
    worse = {"r": max(r), "kl": max(kl), "n": min(n), "delta": min(delta), "choices": 7}
    for inequality in INEQUALITIES:
        bound = risk_bound(inequality, **best)
        assert min(r) <= bound < math.inf
        for name, value in worse.items():
            assert risk_bound(inequality, **{**best, name: value}) >= bound * (1 - 1e-13)


@quick
@given(risks, kls, sizes, deltas)
def test_the_kl_bound_is_the_least_of_its_relaxations(r, kl, n, delta):
    bounds = {name: risk_bound(name, r, kl, n, delta) for name in INEQUALITIES}
    assert bounds["kl"] <= min(bounds["mcallester"], bounds["quadratic"]) * (1 + 1e-13)
    assert bounds["lambda"] == pytest.approx(bounds["quadratic"], rel=1e-12)
    # The best C of all gives the kl inverse, at Catoni's price of 25 cells for 2 sqrt(n).
    assert bounds["catoni"] >= kl_inverse(r, (kl + math.log(25 / delta)) / n) * (1 - 1e-12)


def test_catonis_grid_loses_little_against_the_best_c():
    for r, kl, n in [(0.016, 4950, 60000), (0.3, 0, 10**6), (0.0, 10, 1000), (0.1, 50, 500)]:
        ideal = kl_inverse(r, (kl + math.log(25 / 0.05)) / n)
        assert risk_bound("catoni", r, kl, n, 0.05) - r <= 1.03 * (ideal - r)


@pytest.mark.parametrize("inequality", INEQUALITIES)
def test_edges_are_finite(inequality):
    for r in (0, 1):
        for kl in (0, 1e9):
            assert r <= risk_bound(inequality, r, kl, 1, 0.05) < math.inf
    assert risk_bound(inequality, 0.1, math.inf, 100, 0.05) >= 1


@pytest.mark.parametrize("inequality", INEQUALITIES)
def test_choices_beyond_the_range_of_a_float_cost_their_logarithm(inequality):
    paid = risk_bound(inequality, 0.1, 5.0, 60000, 0.05, 2**5000)
    assert paid == pytest.approx(risk_bound(inequality, 0.1, 5 + 5000 * math.log(2), 60000, 0.05))


def test_the_moment_behind_the_kl_bound_is_at_most_two_root_n_for_small_n_too():
    for n in [*range(1, 30), 1000]:
        k = np.arange(n + 1)
        assert stats.binom.pmf(k, n, k / n).sum() <= 2 * math.sqrt(n) * (1 + 1e-12)


@pytest.mark.parametrize("inequality", INEQUALITIES)
def test_exact_failure_probability_for_one_fixed_classifier(inequality):
    n, delta = 40, 0.3
    bounds = np.array([risk_bound(inequality, k / n, 0, n, delta) for k in range(n + 1)])
    for risk in np.linspace(0.01, 0.99, 50):
        assert stats.binom.pmf(np.flatnonzero(bounds < risk), n, risk).sum() <= delta


def test_theorem_1_with_the_exact_log_partition_holds_and_is_not_idle():
    # Exponential losses: unbounded, and their mean has a gamma law.
    m, lam, delta = 200, 30.0, 0.05
    gap = log_partition_gap(m * (lam / m - math.log1p(lam / m)), 0, lam, delta)
    assert delta / 20 < special.gammainc(m, m * (1 - gap)) <= delta
    assert log_partition_gap(2, 3, 10, 0.05, 4) == pytest.approx((5 + math.log(80)) / 10)


@pytest.mark.parametrize(("errors", "n"), [(0, 1), (0, 100), (3, 50), (120, 24000), (99, 100)])
def test_binomial_upper_inverts_the_tail(errors, n):
    bound = binomial_upper(errors, n, 0.035)
    assert 0.035 * (1 - 1e-5) < stats.binom.cdf(errors, n, bound) <= 0.035
    assert binomial_upper(n, n, 0.035) == 1


@pytest.mark.parametrize("inequality", INEQUALITIES)
def test_a_drawn_log_ratio_may_be_negative_but_not_the_complexity(inequality):
    assert risk_bound(inequality, 0.1, -7, 10000, 0.05) >= 0.1
    assert risk_bound(inequality, 0.1, -7, 10000, 0.05) < risk_bound(
        inequality, 0.1, 0, 10000, 0.05
    )
    with pytest.raises(CertificateError, match="normalised densities"):
        risk_bound(inequality, 0.1, -2535, 10000, 0.05)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kl_inverse(1.2, 0.1), "r must lie in"),
        (lambda: kl_inverse(math.nan, 0.1), "r must lie in"),
        (lambda: kl_inverse(0.1, math.nan), "c must be"),
        (lambda: complexity(math.nan, 10, 0.05), "NaN"),
        (lambda: complexity(1, 0, 0.05), "n must be"),
        (lambda: complexity(1, 10.5, 0.05), "n must be"),
        (lambda: complexity(1, 10, 1), "delta must"),
        (lambda: complexity(1, 10, 0.05, 0), "choices must"),
        (lambda: risk_bound("hoeffding", 0.1, 1, 10, 0.05), "Choose one of"),
        (lambda: lambda_bound(0.1, 0.1, 2), "b must"),
        (lambda: catoni_bound(0.1, 1, 10, 0.05, C=0), "C must"),
        (lambda: log_partition_gap(-1, 1, 10, 0.05), "log_partition must"),
        (lambda: log_partition_gap(1, 1, 0, 0.05), "lam must"),
        (lambda: binomial_upper(11, 10, 0.05), "11 errors"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(CertificateError, match=message):
        call()
