"""By default, each guide finds a conjugate regression's posterior under any form of prior."""

from itertools import product
from typing import NamedTuple

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.distributions import constraints
from pyro.infer import autoguide
from pyro.infer.reparam import LocScaleReparam
from torch import nn

import pyro_pacbnn as pb
from tests.support import built, fit, same_state, state_of

pytestmark = pytest.mark.filterwarnings("ignore::pyro_pacbnn.TrainingWarning")


class Problem(NamedTuple):
    prior_scales: tuple[float, ...]
    weight_size: float
    noise: float
    correlation: float = 0.9  # Of the first two inputs.
    prior_correlation: float = 0.0
    input_size: float = 1.0
    rows: int = 100

    @property
    def root(self):
        """The Cholesky factor of the prior's covariance."""
        lags = (torch.arange(3) - torch.arange(3)[:, None]).abs()
        scales = torch.tensor(self.prior_scales)[:, None]
        return scales * torch.linalg.cholesky(self.prior_correlation**lags)

    def data(self):
        generator = torch.Generator().manual_seed(0)
        x = torch.randn(self.rows, 3, generator=generator)
        x[:, 1] = self.correlation * x[:, 0] + (1 - self.correlation**2) ** 0.5 * x[:, 1]
        x *= self.input_size
        mean = x @ torch.tensor([1.0, -1.0, 0.25]) * self.weight_size
        return x, mean + self.noise * torch.randn(self.rows, generator=generator)

    def posterior(self):
        x, y = (part.double() for part in self.data())
        covariance = (
            x.T @ x / self.noise**2 + torch.cholesky_inverse(self.root.double())
        ).inverse()
        return covariance @ x.T @ y / self.noise**2, covariance


PROBLEMS = {
    "unit": Problem((1.0,) * 3, 2, 0.5, correlation=0.95),
    "narrow": Problem((0.01,) * 3, 0.01, 0.005),
    "wide": Problem((100.0,) * 3, 100, 50),
    "small inputs": Problem((100.0,) * 3, 100, 0.5, input_size=0.01),
    "vague": Problem((100.0,) * 3, 1, 0.5),
    "sharp": Problem((1.0,) * 3, 1, 0.05),
    "collinear": Problem((1.0,) * 3, 2, 0.5, correlation=0.99),
    "conflict": Problem((0.1,) * 3, 3, 0.5, correlation=0.5),
    "five rows": Problem((30.0,) * 3, 30, 100, rows=5),
    "three scales": Problem((10.0, 0.3, 0.01), 1, 0.5),
    "correlated prior": Problem((1.0,) * 3, 1, 2, prior_correlation=0.95),
}
ROTATION = torch.linalg.qr(torch.tensor([[1.0, 2, 3], [0, 1, -1], [2, 0, 1]])).Q


def noise(shape, scale=1.0):
    return pyro.sample("z", dist.Normal(0.0, scale).expand(shape))


def direct(root):
    if root.tril(-1).any():
        return FORMS["multivariate"](root)
    return lambda site: dist.Normal(0.0, root.diag())


def reparameterised(root):
    config = {"w": LocScaleReparam(0.0)}
    weights = dist.Normal(0.0, root.diag()).expand([1, 3]).to_event()
    return pyro.poutine.reparam(lambda site: pyro.sample("w", weights), config)


FORMS = {
    "direct": direct,
    "non-centred": lambda root: lambda site: noise(site.shape) @ root.T,
    "reshaped": lambda root: lambda site: (root @ noise([3], 50.0)).reshape(site.shape) / 50,
    "rotated": lambda root: lambda site: noise(site.shape) @ ROTATION @ root.T,
    "multivariate": lambda root: lambda _: dist.MultivariateNormal(torch.zeros(3), scale_tril=root),
    "reparam": reparameterised,
}


def hand_written(family, start, constraint):
    def factory(model):
        trace = pyro.poutine.trace(model).get_trace()
        ((name, site),) = ((n, s) for n, s in trace.iter_stochastic_nodes())

        def guide(*_):
            loc = pyro.param("m", torch.zeros(site["value"].shape))
            spread = pyro.param("s", start.clone(), constraint=constraint)
            pyro.sample(name, family(loc, spread).to_event())

        return guide

    return factory


def with_root(loc, root):
    return dist.MultivariateNormal(loc, scale_tril=root)


GUIDES = {
    "mean-field": "mean-field",
    "auto-normal": "auto-normal",
    "diagonal": autoguide.AutoDiagonalNormal,
    "own mean-field": hand_written(dist.Normal, torch.full((3,), 0.1), constraints.positive),
    "point": autoguide.AutoDelta,
    "low-rank": autoguide.AutoLowRankMultivariateNormal,
    "full-rank": autoguide.AutoMultivariateNormal,
    "own full-rank": hand_written(with_root, 0.1 * torch.eye(3), constraints.lower_cholesky),
}


def moments(bnn):
    """The mean and covariance of the guide's latent, and the matrix that maps it to the weights."""
    ((name, latent),) = bnn.latents.items()
    images = [bnn.weights_at({name: row.view(latent.shape)})["weight"] for row in torch.eye(3)]
    to_weights = torch.cat(images).T.double()
    sites = bnn.variational.trace().nodes.values()
    law = next(site["fn"] for site in sites if site["type"] == "sample")
    while isinstance(law, torch.distributions.Independent):
        law = law.base_dist
    is_joint = hasattr(law, "covariance_matrix")
    covariance = law.covariance_matrix.view(3, 3) if is_joint else law.variance.flatten().diag()
    return law.mean.flatten().double(), covariance.double(), to_weights


QUICK = [
    ("narrow", "mean-field", "direct"),
    ("three scales", "mean-field", "direct"),
    ("wide", "auto-normal", "direct"),
    ("narrow", "own mean-field", "reshaped"),
    ("unit", "full-rank", "rotated"),
]
# The data pulls 30 prior widths, which for derived weights is noise in a spread's gradient.
KNOWN_MISSES = [("conflict", "own mean-field", "reshaped")]
MATRIX = dict.fromkeys(
    [
        *QUICK,
        *KNOWN_MISSES,
        *product(PROBLEMS, GUIDES, ["direct"]),
        *product(["unit", "narrow", "wide"], ["mean-field", "auto-normal", "full-rank"], FORMS),
        *product(["correlated prior"], GUIDES, ["non-centred", "rotated"]),
    ]
)


@pytest.mark.parametrize(
    ("problem", "guide", "form"),
    [pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow) for case in MATRIX],
)
def test_the_defaults_find_the_exact_posterior(problem, guide, form):
    misses_the_spread = (problem, guide, form) in KNOWN_MISSES
    problem = PROBLEMS[problem]
    net = built(lambda: nn.Linear(3, 1, bias=False))
    likelihood = pb.likelihoods.Gaussian(problem.noise)
    bnn = pb.BNN(net, FORMS[form](problem.root), likelihood, GUIDES[guide])
    fit(bnn, problem.data())

    exact_mean, exact_covariance = problem.posterior()
    deviations = exact_covariance.diag().sqrt()
    with torch.no_grad():
        mean, covariance, to_weights = moments(bnn)
    assert ((to_weights @ mean - exact_mean) / deviations).abs().max() < 0.3
    if misses_the_spread:
        pytest.xfail("the means are right, and a spread is up to 30% too small")
    if "full-rank" in guide:
        miss = to_weights @ covariance @ to_weights.T - exact_covariance
        assert (miss / deviations / deviations[:, None]).abs().max() < 0.15
    elif guide not in ("point", "low-rank"):
        # The best factorised Gaussian has the posterior's conditional variances.
        precision = to_weights.T @ exact_covariance.inverse() @ to_weights
        assert ((covariance.diag() * precision.diag()).sqrt() - 1).abs().max() < 0.15


class Interrupted(Exception):
    pass


@pytest.mark.parametrize("guide", ["mean-field", "auto-normal", "own full-rank"])
@pytest.mark.parametrize("is_same_object", [True, False])
def test_measured_steps_resume_as_they_were(guide, is_same_object, tmp_path):
    problem = PROBLEMS["three scales"]

    def model():
        net = built(lambda: nn.Linear(3, 1, bias=False))
        return pb.BNN(net, direct(problem.root), pb.likelihoods.Gaussian(0.5), GUIDES[guide])

    def interrupt(_, row):
        if row["epoch"] == 2:
            raise Interrupted

    options = {"epochs": 4, "batch_size": 5}
    unbroken = model()
    fit(unbroken, problem.data(), **options)
    options |= {"checkpoint": tmp_path / "fit.safetensors", "resume": True}
    broken = model()
    with pytest.raises(Interrupted):
        fit(broken, problem.data(), callback=interrupt, **options)
    resumed = broken if is_same_object else model()
    fit(resumed, problem.data(), **options)
    assert same_state(state_of(resumed), state_of(unbroken))
