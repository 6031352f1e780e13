"""The BNN on stock Pyro, and the silent faults that Pyro allows."""

import copy
import random

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, autoguide
from torch import nn

import pyro_pacbnn as pb
from tests import support
from tests.support import blobs, built, fit, fit_prior, mlp, same_state, state_of

GUIDES = ["mean-field", "auto-normal", support.low_rank]


@pytest.mark.parametrize("guide", GUIDES)
def test_stock_svi_trains_model_and_guide(guide):
    x, y = blobs()
    bnn = pb.BNN(mlp(), {"0": None, "*": pb.priors.Gaussian(1.0)}, guide=guide)
    before = state_of(bnn)
    svi = SVI(bnn.model, bnn.guide, pyro.optim.Adam({"lr": 0.05}), Trace_ELBO())
    built(lambda: [svi.step(x, y) for _ in range(30)])
    assert (pb.predict(bnn, x).labels == y).float().mean() > 0.9
    trainable = [name for name, p in bnn.named_parameters() if p.requires_grad]
    assert "net.0.weight" in trainable
    assert not any(torch.equal(before[name], bnn.state_dict()[name]) for name in trainable)
    assert not pyro.get_param_store().keys()


@pytest.mark.parametrize("guide", GUIDES)
def test_models_do_not_share_parameters_and_a_copy_stays_frozen(guide):
    data = blobs()
    alone, first, second = (pb.BNN(mlp(seed=s), guide=guide) for s in (0, 0, 1))
    twin, start = copy.deepcopy(first), state_of(first)
    for _ in range(2):
        fit(alone, data, epochs=1)
    for _ in range(2):
        fit(first, data, epochs=1)
        fit(second, data, epochs=1)
        twin.guide()
    assert same_state(alone.state_dict(), first.state_dict())
    assert not same_state(first.state_dict(), start)
    assert same_state(twin.state_dict(), start)


def test_nothing_touches_the_global_generators():
    def generators():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    net, data, before = support.normalised_mlp(), blobs(), generators()
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*data), 32, shuffle=True)
    for bnn in (
        pb.BNN(net, fit_prior(net, loader, epochs=1), guide=support.low_rank),
        pb.BNN(net, pb.priors.Gaussian(0.1, "init")),
        pb.BNN(net, pb.priors.Horseshoe()),
    ):
        fit(bnn, loader, epochs=1, objective="certificate", validation=data)
        pb.predict(bnn, data[0], draws=1)
        pb.predict(bnn, loader, draws=1)
        pb.kl(bnn, draws=1)
        pb.certify(bnn, loader, predictor="draw")
        pb.gradient_bound(bnn, data, draws=2)
    assert generators() == before


def test_size_weighted_batches_average_to_the_full_objective():
    x, y = blobs(50)
    bnn = pb.BNN(mlp())
    model = poutine.replay(bnn.model, poutine.trace(bnn.guide).get_trace())

    def log_joint(rows, size=None):
        return poutine.trace(model).get_trace(x[rows], y[rows], size).log_prob_sum()

    batches = torch.arange(50).split(16)
    weighted = sum(len(rows) / 50 * log_joint(rows, 50) for rows in batches)
    torch.testing.assert_close(weighted, log_joint(torch.arange(50)))


def test_predictive_leaves_dropout_off_and_changes_no_state():
    x, _ = blobs()
    bnn = pb.BNN(support.normalised_mlp(), init_scale=1e-12)
    before = state_of(bnn)
    drawn = Predictive(bnn.model, guide=bnn.guide, num_samples=2, return_sites=["_RETURN"])(x)
    torch.testing.assert_close(*drawn["_RETURN"])
    bnn.train()
    assert pb.predict(bnn, x).mutual_information.max() < 1e-9
    pb.certify(bnn, blobs(), passes=1)
    assert bnn.training
    assert same_state(before, bnn.state_dict())


@pytest.mark.parametrize("prior", [pb.priors.ScaleMixture(0.5, 1, 0.3), support.torch_mixture])
def test_nuts_runs_on_the_model_and_its_draws_predict(prior):
    x, y = blobs(60)
    bnn = pb.BNN(built(lambda: nn.Linear(4, 3)), prior)
    mcmc = MCMC(NUTS(bnn.model, max_tree_depth=3), 10, 20, disable_progbar=True)
    built(lambda: mcmc.run(x, y))
    samples = mcmc.get_samples()
    prediction = pb.predict(bnn, x, samples=samples)
    by_hand = (x @ samples["weight"].mT + samples["bias"][:, None]).softmax(-1).mean(0)
    torch.testing.assert_close(prediction.probs.float(), by_hand)


def test_a_positive_latent_adds_no_kl_when_the_guide_equals_its_prior():
    def gain(site):
        return pyro.sample("gain", dist.LogNormal(-2.0, 0.5).expand(site.shape))

    for guide in ("mean-field", "auto-normal"):
        bnn = pb.BNN(mlp(), gain, guide=guide, init_scale=0.5)
        assert pb.kl(bnn).value == pytest.approx(0, abs=1e-6)
        assert pb.certify(bnn, blobs(), predictor="draw").kl == pytest.approx(0, abs=1e-4)
        assert fit(bnn, blobs(), epochs=1).kl[0] == pytest.approx(0, abs=1e-3)


def test_auto_normal_trains_well_from_its_defaults():
    digits = pb.load_dataset("digits")
    bnn = pb.BNN(pb.nets.mlp(64, 10), pb.priors.Gaussian(0.5), guide="auto-normal")
    fit(bnn, digits.train, epochs=20)
    assert (pb.predict(bnn, digits.test[0]).labels != digits.test[1]).float().mean() < 0.1


def own_guide(model):
    def guide(x, y=None, size=None):
        for name, shape in (("weight", (3, 4)), ("bias", (3,))):
            loc = pyro.param(name + ".loc", torch.zeros(shape))
            scale = pyro.param(name + ".scale", torch.full(shape, 0.1), dist.constraints.positive)
            pyro.sample(name, dist.Normal(loc, scale).to_event())

    return guide


def guide_list(model):
    guide = autoguide.AutoGuideList(model)
    guide.append(autoguide.AutoNormal(poutine.block(model, expose=["weight"])))
    guide.append(autoguide.AutoMultivariateNormal(poutine.block(model, expose=["bias"])))
    return guide


@pytest.mark.parametrize(
    "guide",
    [
        own_guide,
        guide_list,
        autoguide.AutoDiagonalNormal,
        autoguide.AutoMultivariateNormal,
        autoguide.AutoNormalMessenger,
    ],
)
def test_other_guides_train_certify_and_load(guide, tmp_path):
    net, data = built(lambda: nn.Linear(4, 3)), blobs()
    bnn = pb.BNN(net, pb.priors.Gaussian(1.0), guide=guide)
    fit(bnn, data, epochs=15, lr=0.1)
    certificate = pb.certify(bnn, data, predictor="draw")
    assert certificate.bound < 0.6
    pb.save(bnn, tmp_path)
    pb.verify(certificate, pb.load(tmp_path, net, guide=guide), data)
    assert not pyro.get_param_store().keys()


def test_a_chosen_autoguide_start_is_respected():
    def guide(model):
        ones = autoguide.init_to_value(values={"weight": torch.ones(3, 4), "bias": torch.ones(3)})
        return autoguide.AutoNormal(model, init_loc_fn=ones, init_scale=0.3)

    posterior = pb.BNN(nn.Linear(4, 3), guide=guide).posterior()["weight"]
    assert (posterior.mean == 1).all()
    torch.testing.assert_close(posterior.stddev, torch.full((3, 4), 0.3))


def test_joint_gaussian_guides_give_marginals():
    bnn = pb.BNN(mlp(), guide=support.low_rank)
    draws = built(lambda: torch.stack([bnn.guide()["2.bias"] for _ in range(150)])).detach()
    torch.testing.assert_close(draws.std(0), bnn.posterior()["2.bias"].stddev, rtol=0.25, atol=0)


@pytest.mark.parametrize(
    "build",
    [
        lambda: pb.BNN(mlp(), pb.priors.Gaussian(0.3, "init")),
        lambda: pb.BNN(mlp(), support.layer_scale, guide="auto-normal"),
        lambda: pb.BNN(support.HandWritten()),
    ],
)
def test_everything_follows_double(build):
    bnn, data = build().double(), blobs()
    fit(bnn, data, epochs=1)
    assert next(iter(bnn.posterior().values())).mean.dtype == torch.float64
    assert pb.predict(bnn, data[0]).probs.isfinite().all()
    assert pb.certify(bnn, data, predictor="draw").network(data[0].double()).dtype == torch.float64


def test_a_layer_that_works_in_place_leaves_the_data_alone():
    x, y = blobs()
    bnn = pb.BNN(nn.Sequential(nn.LeakyReLU(0.5, inplace=True), nn.Linear(4, 3)))
    fit(bnn, (x, y), epochs=1)
    pb.predict(bnn, x)
    pb.certify(bnn, (x, y), passes=2)
    assert torch.equal(x, blobs()[0])


def test_a_final_squeeze_survives_a_batch_of_one():
    class Squeezed(nn.Linear):
        def forward(self, x):
            return super().forward(x).squeeze()

    bnn = pb.BNN(Squeezed(4, 1), likelihood=pb.likelihoods.Bernoulli())
    assert pb.certify(bnn, blobs(513, classes=2), predictor="draw").n == 513


def test_a_guide_parameter_that_would_never_train_is_refused():
    loc = nn.Parameter(torch.zeros(3, 4))

    def guide(*_):
        pyro.sample("weight", dist.Normal(loc, 0.1).to_event())

    with pytest.raises(ValueError, match=r"pyro\.param"):
        pb.BNN(nn.Linear(4, 3, bias=False), guide=lambda model: guide)


def test_numpy_numbers_and_mixed_frames_are_accepted(tmp_path):
    x, y = blobs()
    frame = pd.DataFrame(x[:, :3].numpy()).assign(flag=(x[:, 3] > 0).numpy())
    bnn = pb.BNN(mlp(), pb.priors.Gaussian(np.float32(0.5)), seed=np.int64(1))
    fit(bnn, (frame, pd.Series(y)), epochs=np.int64(1), checkpoint=tmp_path / "state")
    pb.save(bnn, tmp_path)
    assert pb.kl(pb.load(tmp_path, mlp())) == pb.kl(bnn)
