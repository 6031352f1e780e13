"""`nox -s arviz` runs these under both lines of ArviZ."""

import json
import subprocess
import sys

import matplotlib
import numpy as np
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import MCMC, NUTS
from pyro.infer.autoguide import AutoLowRankMultivariateNormal
from pyro.nn import PyroModule, PyroSample
from scipy import special
from torch import nn

import pyro_pacbnn as pb
from pyro_pacbnn import _arviz
from pyro_pacbnn._random import seeded
from pyro_pacbnn.report.export import write_posterior

pytestmark = pytest.mark.filterwarnings("ignore:Estimated shape parameter")

az = _arviz._arviz()
LEGACY = az.__version__.startswith("0.")
GROUPS = ["posterior", "prior", "posterior_predictive", "log_likelihood", "observed_data"]
with seeded(0):
    X, Y = torch.randn(12, 4), torch.randint(3, (12,))
    LINEAR = nn.Linear(4, 3)
    MLP = nn.Sequential(nn.Linear(4, 6), nn.Dropout(), nn.Tanh(), nn.Linear(6, 4))


@pytest.fixture(scope="module")
def exported():
    return pb.to_arviz(pb.BNN(LINEAR, init_scale=0.2), (X, Y), draws=100)


def test_groups_have_named_dimensions(exported):
    assert exported["posterior"]["weight"].dims == ("chain", "draw", "weight_dim_0", "weight_dim_1")
    assert exported["prior"]["layer_std"].dims == ("chain", "draw", "layer")
    assert exported["posterior_predictive"]["y"].dims == ("chain", "draw", "example")
    assert exported["log_likelihood"]["y"].shape == (1, 100, 12)
    assert exported["log_likelihood"]["y"].dtype == np.float64
    assert exported["observed_data"]["y"].values.tolist() == Y.tolist()


def test_a_draw_is_the_same_network_in_every_group(exported):
    weight, bias = (exported["posterior"][name].values[0] for name in ("weight", "bias"))
    log_probs = special.log_softmax(X.numpy() @ weight.swapaxes(1, 2) + bias[:, None], axis=-1)
    expected = log_probs[:, np.arange(12), Y]
    assert np.allclose(exported["log_likelihood"]["y"].values[0], expected, atol=1e-5)
    summary = exported["posterior"]["layer_std"].sel(layer="weight").values[0]
    assert np.allclose(summary, weight.std((1, 2)))
    # The predictive draws are fresh labels, and not the observed ones handed back.
    hits = (exported["posterior_predictive"]["y"].values == Y.numpy()).mean()
    assert hits == pytest.approx(np.exp(expected).mean(), abs=0.06)
    assert exported["prior"]["weight"].values.std() == pytest.approx(3 / 4**0.5, rel=0.1)


@pytest.mark.filterwarnings("ignore::matplotlib.MatplotlibDeprecationWarning")
def test_arviz_summarises_scores_and_plots_it(exported):
    assert len(az.summary(exported, var_names=["bias"])) == 3
    assert len(az.summary(exported, kind="stats")) == 12 + 3 + 4
    result = az.loo(exported, pointwise=True)
    in_sample = special.logsumexp(exported["log_likelihood"]["y"].values[0], axis=0, b=0.01).sum()
    assert in_sample - 5 < (result.elpd_loo if LEGACY else result.elpd) < in_sample
    matplotlib.use("agg")
    from matplotlib import pyplot

    (az.plot_posterior if LEGACY else az.plot_dist)(exported, var_names=["bias"])
    assert sum(bool(ax.lines) for ax in pyplot.gcf().axes) == 3
    pyplot.close("all")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_loo_runs_on_a_saturated_softmax():
    bnn = pb.BNN(LINEAR, init_scale=0.01)
    x = X * torch.logspace(1, 5, 12)[:, None]  # Margins from a few nats to beyond float64.
    result = az.loo(pb.to_arviz(bnn, (x, pb.predict(bnn, x).labels), draws=50))
    assert np.isfinite(result.elpd_loo if LEGACY else result.elpd)


def test_the_file_opens_with_arviz_alone(tmp_path):
    names = ["<b>", "$é$", "猫"]
    write_posterior(tmp_path / "posterior.nc", pb.BNN(LINEAR), (X, Y), class_names=names)
    script = f"""
import json, sys, arviz
opened = arviz.from_netcdf("posterior.nc")
assert not {{"pyro_pacbnn", "torch"}} & set(sys.modules)
assert all(opened[group].data_vars for group in {GROUPS})
print(json.dumps(opened["constant_data"]["class_name"].values.tolist()))
"""
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert run.returncode == 0, run.stderr.decode()
    assert json.loads(run.stdout) == names
    assert [path.name for path in tmp_path.iterdir()] == ["posterior.nc"]


def test_importing_the_package_imports_neither_arviz_nor_matplotlib():
    script = "import sys, pyro_pacbnn; assert not {'arviz', 'matplotlib'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_large_exports_are_seeded_subsets_of_the_whole():
    bnn = pb.BNN(LINEAR)
    whole = pb.to_arviz(bnn, (X, Y), draws=3)
    cut, again = (pb.to_arviz(bnn, (X, Y), draws=3, max_weights=8, max_examples=5) for _ in "12")
    assert cut["posterior"]["bias"].shape == (1, 3, 3)
    kept = cut["posterior"]["weight_index"].values
    assert len(kept) == 5
    flat = whole["posterior"]["weight"].values.reshape(1, 3, -1)
    assert np.array_equal(cut["posterior"]["weight"].values, flat[..., kept])
    assert np.array_equal(cut["posterior"]["layer_std"], whole["posterior"]["layer_std"])
    rows = cut["observed_data"]["example"].values
    assert len(rows) == 5
    assert np.allclose(cut["log_likelihood"]["y"], whole["log_likelihood"]["y"].values[..., rows])
    assert all(cut[group].equals(again[group]) for group in GROUPS)


def test_unknown_labels_are_left_out():
    bnn = pb.BNN(LINEAR, likelihood=pb.likelihoods.Categorical(unknown_label=-1))
    exported = pb.to_arviz(bnn, (X[:3], torch.tensor([0, -1, 2])), draws=2)
    assert exported["observed_data"]["example"].values.tolist() == [0, 2]


def test_draws_of_nuts_are_predicted_and_exported_by_chain():
    with seeded(0):
        bnn = pb.BNN(nn.Linear(4, 1, bias=False), pb.priors.Gaussian(1), pb.likelihoods.Gaussian(1))
        mcmc = MCMC(NUTS(bnn.model, max_tree_depth=3), 20, warmup_steps=10, disable_progbar=True)
        mcmc.run(X, X[:, 0])
    samples = mcmc.get_samples()
    means = pb.predict(bnn, X, samples=samples).draw_means
    assert torch.allclose(means, samples["weight"][:, 0] @ X.T, atol=1e-5)
    exported = pb.to_arviz(bnn, (X, X[:, 0]), samples=samples, chains=2)
    assert np.array_equal(exported["posterior"]["weight"].values[1], samples["weight"][10:])
    assert exported["log_likelihood"]["y"].shape == (2, 10, 12)
    with pytest.raises(ValueError, match="chains"):
        pb.to_arviz(bnn, chains=2)


class HandWritten(PyroModule):
    def __init__(self):
        super().__init__()
        self.scale = PyroSample(dist.LogNormal(0.0, 1.0))
        self.layer = PyroSample(lambda own: dist.Normal(0.0, own.scale).expand([4, 3]).to_event(2))

    def forward(self, x):
        return x @ self.layer


def shared_scale(site):
    return dist.Normal(0.0, site.shared("scale", dist.LogNormal(-2.0, 0.5)))


def low_rank(model):
    return AutoLowRankMultivariateNormal(model, rank=2)


MODELS = {
    "mixture": lambda: (pb.BNN(MLP, pb.priors.ScaleMixture(0.5, 1, 0.1), guide="auto-normal"), Y),
    "horseshoe": lambda: (pb.BNN(MLP, pb.priors.Horseshoe(1.0)), Y),
    "shared scale": lambda: (pb.BNN(MLP, shared_scale), Y),
    "low rank": lambda: (pb.BNN(MLP, pb.priors.StudentT(2, 1.0), guide=low_rank), Y),
    "last layer": lambda: (pb.BNN(MLP, {"3.*": pb.priors.Laplace(1.0), "*": None}).double(), Y),
    "hand-written": lambda: (pb.BNN(HandWritten()), Y),
    "several labels": lambda: (pb.BNN(MLP, likelihood=pb.likelihoods.Bernoulli()), X > 0),
    "noise head": lambda: (pb.BNN(MLP, likelihood=pb.likelihoods.Gaussian("input")), X[:, :2]),
    "maximum likelihood": lambda: (pb.baselines.maximum_likelihood(MLP), Y),
    "MAP": lambda: (pb.baselines.maximum_a_posteriori(MLP, pb.priors.Gaussian(1.0)), Y),
    "MC dropout": lambda: (pb.baselines.mc_dropout(MLP), Y),
}


@pytest.mark.parametrize("name", MODELS)
def test_every_kind_of_model_is_evaluated_diagnosed_and_exported(name, tmp_path):
    bnn, y = MODELS[name]()
    generator = torch.get_rng_state()
    assert np.isfinite(pb.evaluate(bnn, (X, y), ood=3 * X, draws=3).value).all()
    table = pb.diagnostics.layers(bnn, draws=3)
    assert np.isfinite(table.loc[table.weights > 0, ["mean", "scale"]]).all(axis=None)
    if table.kl.notna().any():
        assert table.kl.sum() == pytest.approx(pb.kl(bnn, draws=3).value)
    assert np.isfinite(pb.diagnostics.loo(bnn, (X[:3], y[:3]), draws=30).elpd)

    exported = pb.to_arviz(bnn, (X, y), draws=3)
    assert set(exported["posterior"]["layer"].values) == set(table.layer[table.weights > 0])
    assert {name.rstrip("_") for name in exported["posterior"].data_vars} >= set(bnn.latents)
    assert ("prior" in exported) == bool(bnn.sites)
    assert exported["posterior_predictive"]["y"].shape == (1, 3, *y.shape)
    assert np.isfinite(exported["log_likelihood"]["y"]).all()
    exported.to_netcdf(str(tmp_path / "posterior.nc"), engine="h5netcdf")
    assert torch.equal(torch.get_rng_state(), generator)


def test_the_prior_predictive_of_an_untrained_model_has_the_priors_law():
    bnn = pb.BNN(torch.nn.Linear(1, 1), pb.priors.Gaussian(2.0), pb.likelihoods.Gaussian(0.01))
    x = torch.tensor([[0.0], [3.0]])
    exported = pb.to_arviz(bnn, (x, x[:, 0]), draws=1000)
    y, prior = exported.prior_predictive["y"].values[0], exported.prior
    assert y.std(0) == pytest.approx([2, 2 * 10**0.5], rel=0.1)
    by_hand = prior["weight"].values[0, :, 0] * x.T.numpy() + prior["bias"].values[0]
    assert y == pytest.approx(by_hand, abs=0.06)
