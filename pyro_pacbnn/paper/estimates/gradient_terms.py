"""The log-partition term of one weight draw, from its per-example losses and gradients."""

import numpy as np

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(32)
_BLOCK = 4096  # The examples that are tilted at once, which keeps the work in cache.


def tilted_gradient(losses: np.ndarray, squares: np.ndarray) -> float:
    """E[ squares * int_0^1 exp(-a loss) / M(a) da ], with M(a) = E exp(-a loss).

    The paper's exponent T(w) is 2 lam^2 / m times this, so one value serves every lam.
    """
    excess = losses - losses.min()  # The ratio ignores a shift, and nothing can overflow.
    # The integrand turns near a = 1/spread, so the nodes are spaced evenly in log(1 + a spread).
    spread = max(float(excess.max()), 1.0)
    length = np.log1p(spread)
    nodes = np.expm1(length * (_NODES + 1) / 2) / spread
    weights = _WEIGHTS * length / 2 * (nodes + 1 / spread)
    mass = np.zeros_like(nodes)
    moment = np.zeros_like(nodes)
    for start in range(0, len(excess), _BLOCK):
        block = slice(start, start + _BLOCK)
        tilt = np.exp(np.maximum(-nodes[:, None] * excess[block], -600))  # No slow denormals.
        mass += tilt.sum(1)
        moment += tilt @ squares[block]
    return float(weights @ (moment / mass))


def variance_bound(losses: np.ndarray, squares: np.ndarray, classes: np.ndarray) -> float:
    """v = sum_y pi_y [g_y + (L_y - L)^2], where `squares` holds each grad' Sigma_y grad.

    `classes` numbers the classes that occur from 0, with no gaps.
    """
    sizes = np.bincount(classes)
    offsets = np.bincount(classes, weights=losses - losses.mean()) / sizes
    return float(squares.mean() + sizes @ offsets**2 / len(losses))


def bennett_term(risk: float, variance: float, lams: np.ndarray, m: int) -> np.ndarray:
    """Psi = m [t L + log((v + L^2 exp(-t (L^2 + v)/L)) / (v + L^2))] at t = lam/m.

    It bounds the log-partition term of any loss >= 0 with mean L and variance at most v.
    """
    if risk <= 0 or variance <= 0:
        return np.zeros_like(lams)
    t = lams / m
    log_odds = np.log(variance) - 2 * np.log(risk)
    # The worst such loss takes two values. These are the logarithms of their probabilities.
    at_zero = -np.logaddexp(0, -log_odds)
    at_far_point = -np.logaddexp(0, log_odds)
    term = m * np.logaddexp(at_zero + t * risk, at_far_point - t * variance / risk)
    return np.maximum(term, 0)
