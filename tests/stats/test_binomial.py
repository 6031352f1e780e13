import json
import math
from pathlib import Path

import pytest
from scipy import stats

import pyro_pacbnn as pb
from pyro_pacbnn.stats import binomial

VECTORS = json.loads((Path(__file__).parents[1] / "claim-vectors.json").read_text())


@pytest.mark.parametrize("case", VECTORS["conditional_upper"])
def test_levels_and_bounds_match_the_reference(case):
    choices = case["choices"] * case["claims"]
    level = binomial.log_level(case["delta"], choices, case["log_ratio"], max(case["k"], 1))
    assert level == pytest.approx(case["log_level"], rel=1e-12)
    assert 0 <= binomial.rate_upper(case["a"], case["k"], level) - case["bound"] < 1e-8


@pytest.mark.parametrize(
    "case", VECTORS["allowed_misses"] + VECTORS["allowed_misses_at_tiny_levels"]
)
def test_allowed_misses_match_the_reference(case):
    level = case.get("log_level") or math.log(case["level"])
    assert binomial.allowed_count(case["k"], case["epsilon"], level) == case["misses"]


@pytest.mark.parametrize(("count", "n"), [(0, 1), (0, 50), (3, 50), (49, 50), (400, 9000)])
def test_at_ordinary_levels_it_is_clopper_and_pearsons_bound(count, n):
    found = binomial.rate_upper(count, n, math.log(0.01))
    assert found == pytest.approx(stats.beta.isf(0.01, count + 1, n - count), rel=1e-7)
    assert found <= pb.inequalities.kl_inverse(count / n, math.log(100) / n) + 1e-9


@pytest.mark.parametrize("rate", [0.001, 0.01, 0.1, 0.37])
def test_the_examples_needed_are_the_fewest_that_do(rate):
    needed = binomial.examples_needed(rate, math.log(0.0125))
    assert binomial.allowed_count(needed, rate, math.log(0.0125)) == 0
    assert binomial.allowed_count(needed - 1, rate, math.log(0.0125)) is None


@pytest.mark.parametrize("log_ratio", [-30.0, math.inf, math.nan])
def test_a_broken_density_is_not_clamped(log_ratio):
    with pytest.raises(pb.CertificateError, match="normalised"):
        binomial.log_level(0.05, 1, log_ratio, 100)
