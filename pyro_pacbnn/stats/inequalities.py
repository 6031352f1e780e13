"""The PAC-Bayes inequalities, as functions of plain numbers.

Symbols: `r` is the empirical risk of a loss in [0, 1], or an upper bound on it; `kl` is
KL(posterior || prior) in nats; `n` is the number of i.i.d. examples, none of which the prior has
seen; `choices` is the size of the grid, fixed beforehand, from which the prior was picked. `delta`
is this step's own failure probability: a Monte Carlo estimate of `r` spends another.

Results are rounded upward. These functions cannot check their assumptions; `certify` does.
"""

import math

from scipy import special

from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.stats import scalars

__all__ = [
    "INEQUALITIES",
    "binomial_upper",
    "catoni_bound",
    "complexity",
    "kl_inverse",
    "lambda_bound",
    "log_partition_gap",
    "risk_bound",
]

INEQUALITIES = ("kl", "mcallester", "quadratic", "lambda", "catoni")

# Steps of sqrt(2) from 1/256 to 16. Changing it changes every stored Catoni certificate.
CATONI_GRID = tuple(2.0 ** (step / 2) for step in range(-16, 9))


def kl_inverse(r: float, c: float) -> float:
    """The largest p with kl(r || p) <= c.

    Here kl(r || p) = r log(r/p) + (1 - r) log((1 - r)/(1 - p)).
    """
    r = scalars.unit_interval("r", r)
    c = scalars.non_negative("c", c)
    if c == 0:
        return r
    return scalars.upper_root(lambda p: _bernoulli_kl(r, p) > c, r)


def complexity(kl: float, n: int, delta: float, choices: int = 1) -> float:
    """c = (kl + log(2 choices sqrt(n) / delta)) / n, which bounds kl(r || risk).

    For one drawn network `kl` is log q - log p at the draw, and may be negative.

    Raises:
        CertificateError: if the numerator is negative. An honest draw does that with probability
            at most delta / (2 sqrt(n)).
    """
    n = scalars.count("n", n)
    cost = scalars.confidence_cost(delta, choices) + math.log(2) + math.log(n) / 2
    if math.isnan(kl):
        raise CertificateError("The KL term is NaN. Check the posterior's parameters.")
    if kl + cost < 0:
        raise CertificateError(
            f"The KL term is {kl:.6g}, which makes the complexity negative. A KL is never "
            "negative, and the log-ratio of an honest draw is almost never this low: check that "
            "prior and guide are normalised densities over the same latents."
        )
    return scalars.round_up((float(kl) + cost) / n)


def risk_bound(
    inequality: str, r: float, kl: float, n: int, delta: float, choices: int = 1
) -> float:
    """An upper bound on the risk that holds with probability 1 - delta. It may exceed 1.

    With c = `complexity(kl, n, delta, choices)`:

    | inequality | bound |
    |---|---|
    | `"kl"` | `kl_inverse(r, c)`; never larger than the next three |
    | `"mcallester"` | r + sqrt(c/2) |
    | `"quadratic"` | (sqrt(r + c/2) + sqrt(c/2))^2 |
    | `"lambda"` | `lambda_bound` at its best b, where it equals the quadratic bound |
    | `"catoni"` | the least `catoni_bound` over 25 fixed values of C, each at delta/25 |
    """
    r = scalars.unit_interval("r", r)
    c = complexity(kl, n, delta, choices)
    if inequality == "kl":
        return kl_inverse(r, c)
    if inequality == "mcallester":
        return scalars.round_up(r + math.sqrt(c / 2))
    if inequality == "quadratic":
        return scalars.round_up((math.sqrt(r + c / 2) + math.sqrt(c / 2)) ** 2)
    if inequality == "lambda":
        return lambda_bound(r, c, best_lambda(r, c))
    if inequality == "catoni":
        cells = int(choices) * len(CATONI_GRID)
        return min(catoni_bound(r, kl, n, delta, cells, C=C) for C in CATONI_GRID)
    raise CertificateError(
        f"Unknown inequality {inequality!r}. Choose one of: {', '.join(INEQUALITIES)}."
    )


def lambda_bound(r: float, c: float, b: float) -> float:
    """(r + c/b) / (1 - b/2). It holds for every b in (0, 2) at once, so b may be tuned."""
    r = scalars.unit_interval("r", r)
    c = scalars.non_negative("c", c)
    if not 0 < b < 2:
        raise CertificateError(f"b must lie strictly between 0 and 2, not {b!r}.")
    return scalars.round_up((r + c / b) / (1 - b / 2))


def best_lambda(r: float, c: float) -> float:
    """The b that minimises `lambda_bound`, for c > 0."""
    return 2 / (1 + math.sqrt(c + 2 * r) / math.sqrt(c)) if c < math.inf else 1.0


def catoni_bound(r: float, kl: float, n: int, delta: float, choices: int = 1, *, C: float) -> float:
    """(1 - exp(-C r - (kl + log(choices/delta))/n)) / (1 - exp(-C)), and at least r.

    C > 0 must be fixed before the data is seen, or be counted in `choices`.
    """
    r = scalars.unit_interval("r", r)
    C = scalars.positive("C", C)
    complexity(kl, n, delta, choices)  # It refuses the same arguments as the other inequalities.
    cost = max(0.0, kl + scalars.confidence_cost(delta, choices)) / n
    return scalars.round_up(math.expm1(-C * r - cost) / math.expm1(-C))


def log_partition_gap(
    log_partition: float, kl: float, lam: float, delta: float, choices: int = 1
) -> float:
    """Theorem 1 of the paper: risk - empirical risk <= (term + kl + log(choices/delta)) / lam.

    The term, `log_partition`, is log E exp(lam (risk(w) - empirical risk(w))) over the prior and
    the sample, or an upper bound on it. The loss may be unbounded. `lam` must be fixed before the
    data is seen, or be counted in `choices`. For a loss in [0, 1], lam^2 / (8 n) is a valid term.
    """
    total = scalars.non_negative("log_partition", log_partition) + scalars.non_negative("kl", kl)
    total += scalars.confidence_cost(delta, choices)
    return scalars.round_up(total / scalars.positive("lam", lam))


def binomial_upper(errors: int, n: int, delta: float) -> float:
    """The exact hold-out bound: the largest p with P(Binomial(n, p) <= errors) >= delta.

    It is for one fixed classifier that has seen none of the n examples.
    """
    errors = scalars.count("errors", errors, least=0)
    n = scalars.count("n", n)
    delta = scalars.probability("delta", delta)
    if errors > n:
        raise CertificateError(f"There cannot be {errors} errors among {n} examples.")
    if errors == n:
        return 1.0
    # The margin covers the error of SciPy's incomplete beta function.
    return min(1.0, float(special.betainccinv(errors + 1, n - errors, delta)) * (1 + 1e-10))


def _bernoulli_kl(r: float, p: float) -> float:
    """kl(r || p) for r < p < 1. The two terms nearly cancel near r, hence log1p."""
    step = p - r
    if r == 0:
        return -math.log1p(-p)
    ones = math.log1p(step / r) if step < r else math.log(p) - math.log(r)
    zeros = math.log1p(-step / (1 - r)) if step < 1 - p else math.log((1 - p) / (1 - r))
    return -r * ones - (1 - r) * zeros
