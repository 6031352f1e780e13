"""`guide="mixture"`: several mean-field posteriors behind one guide."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, Trace_ELBO
from scipy import stats
from torch import nn

import pyro_pacbnn as pb
from tests import support
from tests.support import blobs, built, fit, line, mlp, same_state, state_of


def two_modes():
    """One weight, which is N(-1, 0.3^2) or N(2, 0.5^2), under the prior N(0, 1)."""
    net = nn.Linear(1, 1, bias=False)
    bnn = pb.BNN(net, pb.priors.Gaussian(1.0), pb.likelihoods.Bernoulli(), "mixture:2")
    for part, loc, scale in zip(bnn.variational.parts, (-1, 2), (0.3, 0.5), strict=True):
        part.loc.data.fill_(loc)
        part.log_scale.data.fill_(math.log(scale))
    return bnn


def test_the_kl_is_above_the_true_one_by_at_most_log_k():
    w = torch.linspace(-8, 8, 20_001).double().numpy()
    q = (stats.norm.pdf(w, -1, 0.3) + stats.norm.pdf(w, 2, 0.5)) / 2
    true = stats.entropy(q, stats.norm.pdf(w))
    found = pb.kl(two_modes())
    assert found.kind == "upper-bound"
    assert true < found.value < true + math.log(2)


def test_draws_marginals_and_the_gibbs_risk_follow_the_mixture():
    bnn = two_modes()
    negative = (stats.norm.cdf(0, -1, 0.3) + stats.norm.cdf(0, 2, 0.5)) / 2
    marginal = bnn.posterior()["weight"]
    assert float(marginal.cdf(torch.zeros(1, 1))) == pytest.approx(negative)
    assert float(marginal.mean) == pytest.approx(0.5)
    x = torch.linspace(1, 2, 10)[:, None]
    found = pb.certify(bnn, (x, torch.ones(10)), passes=600, independent=True)
    assert found.draws == 600
    assert found.empirical_risk == pytest.approx(negative, abs=0.06)
    assert found.empirical_risk_bound > negative


def test_the_first_component_is_the_plain_posterior_and_the_others_train_as_it_does():
    plain = pb.BNN(mlp())
    mixed = pb.BNN(mlp(), guide="mixture:3")
    alone = fit(plain, blobs(), epochs=30)
    history = fit(mixed, blobs(), epochs=30)
    first, second, third = mixed.variational.parts
    assert torch.equal(first.loc, plain.variational.loc)
    assert min(torch.dist(first.loc, second.loc), torch.dist(second.loc, third.loc)) > 1
    assert history.component.tolist() == [1] * 30 + [2] * 30 + [3] * 30
    ends = history.groupby("component").loss.last()
    assert ends.tolist() == pytest.approx([alone.loss.iloc[-1]] * 3, rel=0.25)
    starts = history.groupby("component").first()
    assert (starts.loss - starts.nll < 0.2 * starts.kl / 120).all()  # Each has the warm-up.


def test_it_is_less_sure_far_from_the_data_than_one_posterior():
    x = torch.linspace(-1, 1, 60)[:, None]
    spreads = []
    for guide in ("mean-field", "mixture"):
        bnn = pb.BNN(mlp(1, 10, 1), likelihood=pb.likelihoods.Gaussian(0.1), guide=guide)
        fit(bnn, (x, (3 * x[:, 0]).sin()), epochs=400)
        far = pb.predict(bnn, torch.tensor([[-5.0], [5.0]]), draws=100)
        spreads.append(far.draw_means.std(0).mean())
    assert spreads[1] > 2 * spreads[0]


def with_latent_noise(outputs):
    return dist.Normal(outputs, pyro.sample("noise", dist.HalfNormal(1.0)))


@pytest.mark.parametrize("likelihood", [pb.likelihoods.Gaussian("learned"), None])
def test_a_noise_is_learned_and_the_model_is_saved_and_exported(likelihood, tmp_path):
    net = built(lambda: nn.Linear(2, 1))
    own = {} if likelihood else {"likelihood": with_latent_noise}
    bnn = pb.BNN(net, likelihood=likelihood or own["likelihood"], guide="mixture:2")
    data = line()
    fit(bnn, data, epochs=120)
    prediction = pb.predict(bnn, data[0], draws=30)
    assert float(prediction.std.mean()) == pytest.approx(0.3, rel=0.2)
    pb.save(bnn, tmp_path)
    loaded = pb.load(tmp_path, net, **own)
    assert torch.equal(pb.predict(loaded, data[0], draws=30).draw_means, prediction.draw_means)
    assert pb.to_arviz(loaded, data, draws=30)["posterior"]["weight"].shape[:2] == (1, 30)


@pytest.mark.parametrize("kl_weight", [1.0, "auto"])
def test_a_run_that_stops_in_a_later_component_resumes_and_its_callback_sees_the_whole(
    kl_weight, tmp_path
):
    def stop(bnn, row):
        assert len(bnn.variational.components()) == 3
        if row["component"] == 2 and row["epoch"] == 2:
            raise KeyboardInterrupt

    unbroken, broken, resumed = (pb.BNN(mlp(), guide="mixture:3") for _ in range(3))
    options = {"epochs": 4, "kl_weight": kl_weight}
    fit(unbroken, blobs(), **options)
    with pytest.raises(KeyboardInterrupt):
        fit(broken, blobs(), checkpoint=tmp_path / "c", callback=stop, **options)
    assert len(broken.variational.components()) == 3
    fit(resumed, blobs(), checkpoint=tmp_path / "c", resume=True, **options)
    assert same_state(state_of(resumed), state_of(unbroken))


def test_the_interrupted_model_itself_resumes_and_ends_with_the_mean_variance(tmp_path):
    def stop(_, row):
        if row["epoch"] == 2:
            raise KeyboardInterrupt

    def note_noise(bnn, row):
        variances[row["component"]] = (2 * bnn.likelihood.log_scale).exp().item()

    variances = {}
    unbroken, broken = (
        pb.BNN(mlp(2, 4, 1), likelihood=pb.likelihoods.Gaussian("learned"), guide="mixture:2")
        for _ in range(2)
    )
    fit(unbroken, line(), epochs=8, callback=note_noise)
    variance = (2 * unbroken.likelihood.log_scale).exp().item()
    assert variance == pytest.approx(sum(variances.values()) / 2, rel=1e-6)
    with pytest.raises(KeyboardInterrupt):
        fit(broken, line(), epochs=8, checkpoint=tmp_path / "c", callback=stop)
    fit(broken, line(), epochs=8, checkpoint=tmp_path / "c", resume=True)
    assert same_state(state_of(broken), state_of(unbroken))


def test_a_positive_latent_has_the_mean_of_its_components():
    bnn = pb.BNN(mlp(), support.layer_scale, guide="mixture:2")
    name = next(name for name, latent in bnn.latents.items() if latent.is_positive)
    means = [part.marginals()[name].mean.detach() for part in bnn.variational.parts]
    assert torch.allclose(bnn.posterior()[name].mean, sum(means) / 2)


def test_its_training_rows_do_not_pass_for_held_out_ones():
    bnn = pb.BNN(mlp(), guide="mixture:2")
    fit(bnn, blobs(), epochs=2)
    assert not pb.certify(bnn, blobs(), predictor="ensemble").is_hold_out
    with pytest.raises(pb.CertificateError, match="train"):
        pb.certify(bnn.network(), blobs(), held_out=True)


def test_stock_svi_trains_every_component():
    bnn = pb.BNN(mlp(), guide="mixture:2")
    before = [part.loc.clone() for part in bnn.variational.parts]
    svi = SVI(bnn.model, bnn.guide, pyro.optim.Adam({"lr": 0.01}), Trace_ELBO())
    built(lambda: [svi.step(*blobs()) for _ in range(10)])
    assert not any(map(torch.equal, before, (part.loc for part in bnn.variational.parts)))


@pytest.mark.parametrize(
    ("net", "prior", "options", "cause"),
    [
        (mlp(), {"0": None, "*": pb.priors.Gaussian(1.0)}, {}, "its own net.0.weight"),
        (mlp(), pb.priors.Gaussian("learned"), {}, "its own .*scale"),
        (support.normalised_mlp(), pb.priors.Gaussian(1.0), {}, "its own net.1,"),
        (mlp(), pb.priors.Gaussian(1.0), {"optimizer": pyro.optim.Adam({})}, "pyro.optim"),
    ],
)
def test_what_the_components_cannot_share_is_refused(net, prior, options, cause):
    with pytest.raises(ValueError, match=cause):
        fit(pb.BNN(net, prior, guide="mixture"), blobs(), epochs=1, **options)


@pytest.mark.parametrize("guide", ["mixture:1", "mixture:", "mixture:two"])
def test_a_size_that_is_none_is_refused(guide):
    with pytest.raises(ValueError, match="two or more components"):
        pb.BNN(mlp(), guide=guide)
