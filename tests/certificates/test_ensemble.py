import io
import math

import numpy as np
import pyro
import pytest
import torch
from pyro.infer import SVI, Trace_ELBO
from torch import nn

import pyro_pacbnn as pb
from pyro_pacbnn import claims
from tests.support import (
    ARCHITECTURES,
    Tutorial,
    architecture,
    blobs,
    exact_upper,
    fit,
    fit_prior,
    layer_scale,
    line,
    low_rank,
    mlp,
)

DATA = blobs(400)
QUICK = {"bayesian": True, "kl_weight": 1.0, "epochs": 60}


@pytest.fixture(scope="module")
def prior():
    return fit_prior(mlp(), DATA, **QUICK)


def errors(certificate):
    x, y = (part[pb.split_indices(400, 0.5, 0)[1]] for part in DATA)
    return int((certificate.network(x).argmax(1) != y).sum())


def test_an_untouched_guide_gets_the_hold_out_bound_of_the_averaged_members(prior):
    bnn = pb.BNN(mlp(), prior)
    certificate = pb.certify(bnn, DATA, predictor="ensemble")
    network, x = certificate.network, DATA[0]
    assert certificate.is_hold_out and len(network.members) == 20
    assert certificate.bound == pytest.approx(exact_upper(errors(certificate), 200, 0.05))
    familiar = certificate.decide(x).novelty.to_numpy() <= 1
    average = torch.stack([member(x).softmax(1) for member in network.members]).mean(0)
    assert torch.allclose(network(x).exp()[familiar], average[familiar], atol=1e-6)
    assert not any(isinstance(module, pyro.nn.PyroModule) for module in network.modules())
    assert pb.verify(certificate, bnn, DATA)


def test_the_members_follow_the_posterior(prior):
    members = pb.certify(pb.BNN(mlp(), prior), DATA, members=200).network.members
    weights = torch.stack([member[0].weight for member in members])
    scores = (weights - prior.state["0.weight"]) / prior.scales["0.weight"]
    assert abs(scores.mean()) < 0.05 and abs(scores.std() - 1) < 0.05


def by_fit(bnn):
    fit(bnn, DATA, epochs=1)


def by_stock_svi(bnn):
    with pyro.get_param_store().scope():
        SVI(bnn.model, bnn.guide, pyro.optim.Adam({"lr": 0.01}), Trace_ELBO()).step(*DATA)


def by_assignment(bnn):
    next(bnn.variational.parameters()).data.view(-1)[0] += 1e-3


def by_loading(bnn):
    other = pb.BNN(mlp(), bnn.prior)
    by_fit(other)
    bnn.load_state_dict(other.state_dict())


@pytest.mark.parametrize("change", [by_fit, by_stock_svi, by_assignment, by_loading])
def test_a_guide_that_has_changed_pays_for_each_member_and_candidate(prior, change):
    bnn = pb.BNN(mlp(), prior)
    change(bnn)
    certificate = pb.certify(bnn, DATA, members=3, candidates=2, choices=5, claims=claims.Recall(1))
    posterior, log_ratio = bnn.posterior(), 0.0
    for member in certificate.network.members:
        for name, weight in member.named_parameters():
            before = torch.distributions.Normal(prior.state[name], prior.scales[name])
            ratios = posterior[name].log_prob(weight).sum() - before.log_prob(weight).sum()
            log_ratio += float(ratios.detach())
    j = max(0, math.ceil(certificate.kl))
    level = 0.05 / (5 * 2 * 2 * math.exp(j) * (j + 1) * (j + 2))
    assert not certificate.is_hold_out and certificate.kl == pytest.approx(log_ratio, abs=1e-3)
    assert certificate.bound == pytest.approx(exact_upper(errors(certificate), 200, level))
    assert pb.verify(certificate, bnn, DATA)


def test_saving_keeps_whether_the_guide_was_trained(prior, tmp_path):
    bnn = pb.BNN(mlp(), prior)
    for name in ("untouched", "trained"):
        pb.save(bnn, tmp_path / name)
        loaded = pb.load(tmp_path / name, mlp())
        certificate = pb.certify(loaded, DATA, predictor="ensemble")
        assert certificate == pb.certify(bnn, DATA, predictor="ensemble")
        assert certificate.is_hold_out == (name == "untouched")
        by_fit(bnn)


@pytest.mark.parametrize(
    "model", [{"prior": layer_scale, "guide": "auto-normal"}, {"guide": low_rank}, {}]
)
def test_any_prior_and_guide_with_a_density(model):
    bnn = pb.BNN(mlp(), **model)
    fit(bnn, DATA, epochs=15)
    certificate = pb.certify(bnn, DATA, claims=[claims.AnsweredError(at_most=0.5)])
    assert certificate.members == 1 and certificate.kl > 5 and certificate.n == 320
    assert pb.verify(certificate, bnn, DATA)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_architecture(name):
    net, data = architecture(name)
    bnn = pb.BNN(net, pb.priors.Gaussian(0.1, loc="init"), init_scale=0.1)
    certificate = pb.certify(bnn, data, members=2)
    wrong = certificate.decide(data[0]).prediction != data[1].numpy()
    assert certificate.empirical_risk == pytest.approx(wrong.mean())


def test_intervals_do_not_read_a_noise_that_saw_the_bounds_examples():
    data, net = line(300), mlp(2, 8, 1)
    prior = fit_prior(net, data, likelihood=pb.likelihoods.Gaussian("learned"), **QUICK)
    bnn = pb.BNN(net, prior)
    before = pb.certify(bnn, data, claims=[claims.Coverage(0.9)])
    fit(bnn, data, epochs=1)
    bnn.likelihood.log_scale.data += 5
    after = pb.certify(bnn, data, claims=[claims.Coverage(0.9)])
    assert before.claims[0].met and before.claims[0].mean_size < 2
    assert after.network.noise == before.network.noise


def test_the_model_of_pyros_tutorials():
    data, bnn = line(), pb.BNN(Tutorial())
    fit(bnn, data, epochs=3)
    certificate = pb.certify(bnn, data, claims=[claims.Coverage(0.5)])
    assert certificate.loss == "tolerance" and pb.verify(certificate, bnn, data)
    assert {"low", "high"} <= {*certificate.decide(data[0])}


@pytest.mark.parametrize("shift", [lambda x: 10 * x, lambda x: x + 20, lambda x: x * 1e12])
def test_far_inputs_are_declined_and_never_confident(prior, shift):
    certificate = pb.certify(pb.BNN(mlp(), prior), DATA, predictor="ensemble")
    x = blobs(500, seed=1)[0]
    near, far = certificate.decide(x), certificate.decide(shift(x))
    assert near.answered.mean() > 0.9 and not far.answered.any()
    assert far.prediction.isin(range(3)).all() and far.confidence.max() < 0.5


def test_the_whole_certificate_can_be_pickled(prior):
    certificate = pb.certify(pb.BNN(mlp(), prior), DATA, claims=[claims.Recall(1, 0.8)])
    torch.save(certificate, file := io.BytesIO())
    restored = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert restored.decide(DATA[0]).equals(certificate.decide(DATA[0]))


def test_held_out_is_refused_for_data_that_this_library_trained_on():
    bnn = pb.BNN(mlp(), None)
    fit(bnn, DATA, epochs=1)
    with pytest.raises(pb.CertificateError, match="fitted on these examples"):
        pb.certify(bnn.network(), DATA, held_out=True)
    assert pb.certify(bnn.network(), blobs(seed=1), held_out=True).n == 120
    with pytest.raises(pb.CertificateError, match="plain module"):
        pb.certify(bnn, blobs(seed=1), held_out=True)
    with pytest.raises((TypeError, ValueError), match="held_out"):
        pb.certify(nn.Linear(4, 3), DATA)


class TestSubjects:
    """Each of 80 patients has a random label and rows that are almost alike."""

    ids = np.repeat(np.arange(80), 1 + np.arange(80) % 9)
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(80, 30, generator=generator)[ids]
    data = x + torch.randn(x.shape, generator=generator) / 50, torch.tensor(ids * 7 % 11 % 2)
    net = mlp(30, 30, 2)

    def model(self, groups):
        return pb.BNN(self.net, fit_prior(self.net, self.data, groups=groups, epochs=60))

    def test_they_are_split_and_counted_whole(self):
        first, second = pb.split_indices(len(self.ids), 0.5, 0, self.ids)
        assert len({*self.ids[first]}) == 40 and not {*self.ids[first]} & {*self.ids[second]}
        by_row = pb.certify(self.model(None), self.data, predictor="draw", independent=True)
        bnn = self.model(self.ids)
        for predictor in ("ensemble", "gibbs"):
            certificate = pb.certify(bnn, self.data, predictor=predictor, groups=self.ids)
            assert certificate.n == 40 and by_row.bound < 0.4 < certificate.bound
            assert "new subject" in certificate.statement
            assert pb.verify(certificate, bnn, self.data, groups=self.ids.astype(str))

    @pytest.mark.parametrize(
        ("fitted", "certified", "cause"),
        [(None, ids, "straddle"), (ids, None, "pass groups"), (ids, ids // 2, "straddle")],
    )
    def test_the_prior_must_have_been_split_by_the_same_ones(self, fitted, certified, cause):
        with pytest.raises(pb.CertificateError, match=cause):
            pb.certify(self.model(fitted), self.data, groups=certified)

    def test_each_subjects_row_is_drawn_on_its_own(self):
        """Every subject has one wrong row of two, so the count is a fair binomial."""
        x = torch.arange(1.0, 801)[:, None]
        data, net = (x, torch.arange(800) % 2), nn.Linear(1, 1, bias=False)
        risks = [
            pb.certify(net, data, held_out=True, groups=np.arange(800) // 2, seed=s).empirical_risk
            for s in range(20)
        ]
        assert np.mean(risks) == pytest.approx(0.5, abs=0.02) and 0.012 < np.std(risks) < 0.04

    def test_a_row_without_one_is_named(self):
        with pytest.raises(pb.DataError, match="row 3 has no subject"):
            self.model([*self.ids[:3], None, *self.ids[4:]])
