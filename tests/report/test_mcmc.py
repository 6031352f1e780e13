"""A run of Pyro's MCMC, in predictions and in either line of ArviZ."""

import warnings

import arviz as az
import matplotlib
import numpy as np
import pytest
import torch
from matplotlib import pyplot
from pyro.infer import MCMC, NUTS, RandomWalkKernel
from scipy import stats
from torch import nn

import pyro_pacbnn as pb
from pyro_pacbnn._random import seeded
from pyro_pacbnn.report.sample_stats import kinetic_energies
from tests.support import blobs, built, line, mlp

X, Y = DATA = line(20)
CHAINS = 2
DRAWS = 20


def run(kernel):
    with seeded(0), warnings.catch_warnings(), pytest.MonkeyPatch.context() as patch:
        warnings.simplefilter("ignore")
        patch.setattr("torch.multiprocessing.cpu_count", lambda: 1)  # One chain after the other.
        mcmc = MCMC(kernel, DRAWS, 0, num_chains=CHAINS, disable_progbar=True)
        mcmc.run(X, Y)
    return mcmc


@pytest.fixture(scope="module")
def bnn():
    net = built(lambda: nn.Linear(2, 1))
    return pb.BNN(net, pb.priors.Gaussian(1.0), pb.likelihoods.Gaussian(0.3))


@pytest.fixture(scope="module")
def mcmc(bnn):
    """Its steps are too long for the posterior, so that some diverge."""
    return run(NUTS(bnn.model, step_size=0.13, adapt_step_size=False, max_tree_depth=3))


@pytest.fixture(scope="module")
def idata(bnn, mcmc):
    return pb.to_arviz(bnn, DATA, samples=mcmc)


def test_a_run_stands_for_its_samples(bnn, mcmc):
    samples = mcmc.get_samples()
    means = (X @ samples["weight"].mT + samples["bias"][:, None]).mean(0)
    torch.testing.assert_close(pb.predict(bnn, X, samples=mcmc).mean.view(-1), means.view(-1))
    assert pb.evaluate(bnn, DATA, samples=mcmc).equals(pb.evaluate(bnn, DATA, samples=samples))
    layers = pb.diagnostics.layers
    assert layers(bnn, samples=mcmc).equals(layers(bnn, samples=samples))
    assert pb.diagnostics.loo(bnn, DATA, samples=mcmc).guide is None


def test_the_export_keeps_the_chains_and_their_divergences(idata, mcmc):
    by_chain = mcmc.get_samples(group_by_chain=True)
    assert np.array_equal(idata["posterior"]["weight"], by_chain["weight"])
    diverging = idata["sample_stats"]["diverging"].values
    listed = [*mcmc.diagnostics()["divergences"].values()]
    assert [row.nonzero()[0].tolist() for row in diverging] == listed
    assert 0 < diverging.sum() < diverging.size


def test_lp_is_the_log_joint_density(idata):
    posterior = idata["posterior"]
    weights = posterior["weight"].values[:, :, 0]
    bias = posterior["bias"].values
    fit = stats.norm.logpdf(Y.numpy().ravel(), weights @ X.numpy().T + bias, 0.3).sum(-1)
    prior = stats.norm.logpdf(np.concatenate([weights, bias], -1)).sum(-1)
    np.testing.assert_allclose(idata["sample_stats"]["lp"], fit + prior, rtol=1e-4, atol=1e-3)


def test_arvizs_diagnostics_run(idata, tmp_path):
    matplotlib.use("Agg")
    assert np.isfinite(az.rhat(idata, var_names=["weight"])["weight"]).all()
    az.plot_energy(idata)
    pyplot.close("all")
    (tmp_path / "run.nc").write_bytes(pb._arviz.netcdf(idata))
    stored = az.from_netcdf(tmp_path / "run.nc")["sample_stats"]
    assert np.array_equal(stored["diverging"], idata["sample_stats"]["diverging"])


def hamiltonian_chain(potential, gradient, dimension, step, length, noise):
    """The potential and the true energy at 4,000 draws of plain HMC."""
    position = noise.normal(size=dimension)
    rows = []
    for _ in range(4000):
        momentum = noise.normal(size=dimension)
        start = potential(position) + momentum @ momentum / 2
        moved = position
        for _ in range(noise.integers(1, length)):
            momentum = momentum - step / 2 * gradient(moved)
            moved = moved + step * momentum
            momentum = momentum - step / 2 * gradient(moved)
        end = potential(moved) + momentum @ momentum / 2
        is_accepted = np.log(noise.random()) < start - end
        position = moved if is_accepted else position
        rows.append((potential(position), end if is_accepted else start))
    return np.array(rows).T


@pytest.mark.parametrize(
    ("potential", "gradient", "bfmi_about"),
    [
        (lambda z: z @ z / 2, lambda z: z, 1.0),
        (lambda z: 8 * np.log1p(z @ z / 6), lambda z: 16 * z / (6 + z @ z), 0.4),
    ],
    ids=["Gaussian", "Student"],
)
def test_the_simulated_energy_has_the_true_ones_spread_and_bfmi(potential, gradient, bfmi_about):
    noise = np.random.default_rng(0)
    potentials, energy = hamiltonian_chain(potential, gradient, 10, 0.3, 12, noise)
    simulated = potentials + kinetic_energies(potentials, 10, noise)

    def bfmi(series):
        return np.square(np.diff(series)).mean() / series.var()

    assert bfmi(energy) == pytest.approx(bfmi_about, rel=0.3)
    assert bfmi(simulated) == pytest.approx(bfmi(energy), rel=0.15)
    assert simulated.mean() == pytest.approx(energy.mean(), rel=0.05)
    assert simulated.std() == pytest.approx(energy.std(), rel=0.1)


def test_a_kernel_without_momenta_has_no_energy(bnn):
    exported = pb.to_arviz(bnn, samples=run(RandomWalkKernel(bnn.model)))
    assert [*exported["sample_stats"].data_vars] == ["lp"]


def test_misuse_is_named(bnn, mcmc):
    with pytest.raises(ValueError, match=r"call mcmc\.run"):
        pb.predict(bnn, X, samples=MCMC(NUTS(bnn.model), 5))
    with pytest.raises(TypeError, match="as samples="):
        pb.to_arviz(mcmc, DATA)
    with pytest.raises(ValueError, match="exported whole"):
        pb.to_arviz(bnn, samples=mcmc, draws=10)


def test_two_models_hold_the_same_rows_whatever_their_sizes_and_seeds():
    data = blobs(2100)
    wide = pb.BNN(nn.Sequential(mlp(), Unused()), {"0.*": pb.priors.Gaussian(0.1), "*": None})
    models = {"small": pb.BNN(mlp()), "wide": wide}
    found = {
        name: pb.to_arviz(model, data, draws=30, seed=len(name)) for name, model in models.items()
    }
    small, large = (exported["log_likelihood"]["example"].values for exported in found.values())
    assert len(small) == 2000
    assert np.array_equal(small, large)
    few = {n: pb.to_arviz(m, data, draws=30, max_examples=40) for n, m in models.items()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert set(az.compare(few).index) == set(models)


class Unused(nn.Identity):
    """A million weights that cost no time."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(10**6))
