"""A prior may learn from the bound's examples: it reads float16 values, and pays for each."""

import json
import math
from dataclasses import replace

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.nn import PyroModule, PyroParam, PyroSample
from torch import nn
from torch.distributions import constraints, kl_divergence

import pyro_pacbnn as pb
from pyro_pacbnn._random import seeded
from pyro_pacbnn.errors import CertificateError, StorageError
from pyro_pacbnn.storage.tensor_files import read_tensors, write_tensors
from tests.support import blobs, fit

DATA = blobs()
NATS = 16 * math.log(2)
LEARNED = pb.priors.Gaussian("learned")


def layer():
    with seeded(0):
        return nn.Linear(4, 3, bias=False)


def positive(name, shape=()):
    return pyro.param(name, torch.full(shape, 0.7), constraint=constraints.positive)


def for_each_input(site):
    return dist.Normal(0.0, positive("scale", (4,)))


def non_centred(site):
    return positive("scale") * pyro.sample("z", dist.Normal(0.0, 1.0).expand(site.shape))


class Module(PyroModule):
    """Its prior's scale is `scale_of(self)`."""

    def __init__(self, scale_of, reads_it=False):
        super().__init__()
        self.scale = PyroParam(torch.tensor(0.7), constraints.positive)
        self.plain = nn.Parameter(torch.tensor(0.7))
        self.weight = PyroSample(lambda m: dist.Normal(0.0, scale_of(m)).expand([3, 4]).to_event(2))
        self.reads_it = reads_it

    def forward(self, x):
        return x @ self.weight.T * (self.scale if self.reads_it else 1.0)


class PriorAsModule(PyroModule):
    def __init__(self):
        super().__init__()
        self.scale = PyroParam(torch.tensor(0.7), constraints.positive)

    def forward(self, site):
        return dist.Normal(0.0, self.scale)


# The network, the prior, and how many numbers it learns.
MODELS = {
    "shipped": (layer, LEARNED, 1),
    "for each input": (layer, for_each_input, 4),
    "non-centred": (layer, non_centred, 1),
    "a module as the prior": (layer, PriorAsModule(), 1),
    "pyro.param": (lambda: Module(lambda _: positive("own")), None, 1),
    "PyroParam": (lambda: Module(lambda module: module.scale), None, 1),
    "nn.Parameter": (lambda: Module(lambda module: module.plain), None, 1),
}


def trained(name, **options):
    net, prior, _ = MODELS[name]
    bnn = pb.BNN(net(), prior, **options)
    fit(bnn, DATA, epochs=4, lr=0.03)
    return bnn


def float16_scale(bnn, name):
    (parameter,) = bnn.program.learned_parameters().values()
    assert not torch.equal(parameter.half().float(), parameter)
    value = parameter.detach().half().float()
    return value if name == "nn.Parameter" else value.exp()


@pytest.mark.parametrize("name", MODELS)
def test_the_rounded_prior_is_used_paid_for_and_stored(name, tmp_path):
    net, prior, count = MODELS[name]
    bnn = trained(name)
    scale = float16_scale(bnn, name)
    assert (scale != 0.7).all()
    assert torch.equal(*bnn.learned_prior().values(), scale)
    (q,) = bnn.posterior().values()
    if name == "non-centred":
        assert torch.equal(bnn.network().weight, scale * q.loc)
        scale = torch.ones(())
    q = dist.Normal(q.loc.double(), q.scale.double())
    kl = float(kl_divergence(q, dist.Normal(0.0, scale.double())).sum())
    assert (pb.kl(bnn).value, pb.kl(bnn).prior_price) == pytest.approx((kl, count * NATS), 1e-12)

    found = pb.certify(bnn, DATA, passes=2)
    parts = found.empirical_risk_bound, kl, found.n, found.delta - found.delta_mc
    expected = pb.inequalities.risk_bound("kl", *parts, choices=2 ** (16 * count))
    assert found.bound == pytest.approx(expected, rel=1e-9)
    assert f"{count * NATS:.1f} nats" in str(found)

    pb.save(bnn, tmp_path)
    again = pb.load(tmp_path, net(), prior=None if prior is LEARNED else prior)
    assert pb.kl(again) == pb.kl(bnn)
    assert "paid numbers" in pb.verify(found, again, DATA)[0]


def test_every_proof_pays_and_verify_refuses_one_that_does_not():
    bnn = pb.BNN(nn.Sequential(pb.NormClip(3.0), layer()), LEARNED)
    fit(bnn, DATA, epochs=4, lr=0.03)
    kl = pb.kl(bnn).value
    (q,) = bnn.posterior().values()
    p = dist.Normal(0.0, float16_scale(bnn, "shipped"))

    def log_ratio(network):
        weights = [w.detach() for w in network.parameters() if w.shape == (3, 4)]
        return sum(float((q.log_prob(w) - p.log_prob(w)).sum()) for w in weights)

    for predictor in ("gibbs", "vote", "tandem-vote", "average", "draw", "ensemble"):
        options = {"members": 2} if predictor == "ensemble" else {"passes": 2}
        found = pb.certify(bnn, DATA, predictor=predictor, **options)
        unpaid = kl if found.network is None else log_ratio(found.network)
        assert found.kl == pytest.approx(unpaid + NATS, abs=1e-3)
        pb.verify(found, bnn)
        proof = replace(found.proof, kl=unpaid)
        with pytest.raises(CertificateError, match=r"KL|log q"):
            pb.verify(replace(found, proof=proof, bound=proof.bound(found)), bnn)
    assert pb.certify_logistic(bnn, DATA).kl == pytest.approx(kl + NATS)
    assert pb.gradient_bound(bnn, DATA, draws=1).kl == pytest.approx(kl + NATS)


def test_a_guide_that_equals_a_learned_prior_is_no_hold_out():
    bnn = pb.BNN(layer(), pb.priors.Gaussian("learned", loc="init"))
    found = pb.certify(bnn, DATA, predictor="ensemble")
    assert not found.is_hold_out
    assert found.kl == pytest.approx(NATS, abs=1e-3)


@pytest.mark.parametrize(("fan_in", "first"), [(False, 0.3), (True, 0.3 / 2)])
def test_a_learned_scale_starts_where_it_is_told_and_is_stored_so(fan_in, first, tmp_path):
    net = torch.nn.Linear(4, 2, bias=False)
    bnn = pb.BNN(net, pb.priors.Gaussian("learned", fan_in=fan_in, start=0.3))
    assert [*bnn.learned_prior().values()] == [pytest.approx(first, rel=1e-3)]
    pb.save(bnn, tmp_path)
    assert pb.load(tmp_path, net).prior == bnn.prior
    with pytest.raises(ValueError, match="start applies only"):
        pb.priors.Gaussian(0.1, start=0.3)


def test_weights_that_are_all_learned_by_the_prior_pay_for_each():
    bnn = pb.BNN(layer(), lambda site: pyro.param("weights", torch.zeros(site.shape)))
    fit(bnn, DATA, epochs=4, lr=0.03)
    for predictor in ("gibbs", "draw", "ensemble"):
        found = pb.certify(bnn, DATA, predictor=predictor, passes=1)
        assert found.kl == pytest.approx(12 * NATS)
    weights = bnn.network().weight
    assert torch.equal(weights, weights.half().float())


@pytest.mark.parametrize("guide", ["mean-field", "auto-normal"])
def test_the_learned_scale_is_the_best_one_for_its_posterior(guide):
    bnn = pb.BNN(layer(), LEARNED, guide=guide)
    fit(bnn, DATA, epochs=300)
    (q,) = bnn.posterior().values()
    best = (q.mean.square() + q.variance).mean().sqrt()
    assert float(bnn.learned_prior()["weight__scale"]) == pytest.approx(float(best), rel=0.03)


def test_stock_svi_trains_it_too():
    bnn = pb.BNN(layer(), for_each_input)
    svi = SVI(bnn.model, bnn.guide, pyro.optim.Adam({"lr": 0.03}), Trace_ELBO())
    with seeded(0):
        for _ in range(5):
            svi.step(*DATA)
    assert (bnn.learned_prior()["weight__scale"] < 0.65).any()
    assert pb.certify(bnn, DATA, passes=1).kl == pytest.approx(pb.kl(bnn).value + 4 * NATS)
    assert not pyro.get_param_store().keys()


def test_training_toward_the_certificate_counts_the_price():
    bnn = pb.BNN(layer(), for_each_input)
    step = fit(bnn, DATA, epochs=1, objective="certificate").iloc[0]
    bound = pb.inequalities.risk_bound("kl", step.error, step.kl + 4 * NATS, 120, 0.025)
    assert step.bound_estimate == pytest.approx(bound)


def refused(cause, bnn):
    with pytest.raises(CertificateError, match=cause):
        pb.certify(bnn, DATA, passes=1)


def test_what_a_learned_prior_does_not_learn_stays_under_the_audit(tmp_path):
    centres = {}

    def prior(site):
        share = pyro.param("share", torch.zeros(()))
        return dist.Normal(share * centres.get(site.name, 0.0), positive("scale"))

    bnn = pb.BNN(layer(), prior)
    fit(bnn, DATA, epochs=2)
    pb.save(bnn, tmp_path)
    centres.update(bnn.mean_weights())
    refused("has changed since", bnn)
    with pytest.raises(StorageError, match="not the one saved"):
        pb.load(tmp_path, layer(), prior=prior)


def test_a_tensor_that_learns_outside_pyro_is_refused():
    centre = nn.Parameter(torch.zeros(3, 4))
    bnn = pb.BNN(layer(), lambda site: dist.Normal(centre, positive("scale")))
    refused("learnable", bnn)
    assert pb.kl(bnn).prior_price == math.inf
    centre.requires_grad_(False)
    assert pb.kl(bnn).prior_price == NATS
    centre.add_(0.5)
    refused("has changed since", bnn)
    assert pb.kl(bnn).prior_price == math.inf


def one_step(bnn):
    with seeded(0):
        SVI(bnn.model, bnn.guide, pyro.optim.Adam({"lr": 0.03}), Trace_ELBO()).step(*DATA)
    return bnn


def test_stock_svi_trains_a_plain_parameter_of_a_prior():
    bnn = one_step(pb.BNN(Module(lambda module: module.plain)))
    assert bnn.learned_prior()["plain"] == pytest.approx(0.67, abs=1e-3)


def test_a_learned_value_that_the_network_reads_shows_after_stock_svi():
    bnn = one_step(pb.BNN(Module(lambda module: module.scale, reads_it=True)))
    assert pb.kl(bnn).value == math.inf


def test_a_parameter_that_a_distribution_keeps_as_it_is_is_rounded_and_paid_for():
    class LowRank(PyroModule):
        def __init__(self):
            super().__init__()
            self.factor = nn.Parameter(torch.full((4, 1), 0.7))

        def forward(self, site):
            return dist.LowRankMultivariateNormal(torch.zeros(4), self.factor, torch.ones(4))

    bnn = pb.BNN(layer(), LowRank())
    (q,) = bnn.posterior().values()
    factor = torch.full((4, 1), 0.7).half().double()
    p = dist.MultivariateNormal(torch.zeros(4).double(), torch.eye(4) + factor @ factor.T)
    q = dist.MultivariateNormal(q.loc.double(), scale_tril=q.scale.double().diag_embed())
    expected = float(kl_divergence(q, p).sum()) + 4 * NATS
    assert pb.certify(bnn, DATA, passes=1).kl == pytest.approx(expected, rel=1e-9)


def test_a_learned_value_that_the_network_reads_is_a_point_estimate():
    bnn = pb.BNN(Module(lambda module: module.scale, reads_it=True))
    fit(bnn, DATA, epochs=1)
    refused("scale_unconstrained", bnn)
    assert pb.kl(bnn).value == math.inf


def test_freezing_a_learned_value_does_not_undo_its_price(tmp_path):
    bnn = trained("PyroParam").requires_grad_(False)
    pb.save(bnn, tmp_path)
    for model in (bnn, pb.load(tmp_path, MODELS["PyroParam"][0]())):
        assert pb.certify(model, DATA, passes=1).kl == pytest.approx(pb.kl(bnn).value + NATS)


def test_values_outside_float16_or_the_priors_domain_are_refused():
    def with_df(first, least):
        return lambda site: dist.StudentT(pyro.param("df", torch.tensor(first)) - least)

    refused("float16", pb.BNN(layer(), with_df(1e5, 0.0)))
    refused("constraint", pb.BNN(layer(), with_df(5.0, 2.0)))
    with pytest.raises(ValueError, match='"learned"'):
        pb.priors.Gaussian("learnt")


def test_a_learned_shape_that_has_left_its_domain_is_refused():
    bnn = pb.BNN(layer(), lambda site: dist.Gamma(pyro.param("shape", torch.ones(())), 1.0))
    with torch.no_grad():
        next(bnn.program.parameters()).fill_(-0.5)
    assert math.isnan(pb.kl(bnn).value)
    refused("constraint", bnn)


def test_a_model_of_format_4_keeps_its_unrounded_prior_and_gets_no_certificate(tmp_path):
    bnn = trained("non-centred")
    pb.save(bnn, tmp_path)
    tensors, description = read_tensors(tmp_path / "model.safetensors")
    del description["provenance"]["learned"]
    description["format"] = 4
    write_tensors(tmp_path / "model.safetensors", tensors, description)
    (tmp_path / "model.json").write_text(json.dumps(description))

    old = pb.load(tmp_path, layer(), prior=non_centred)
    (log_scale,) = bnn.program.parameters()
    assert torch.equal(old.network().weight, log_scale.exp() * bnn.posterior()["weight__z"].loc)
    refused("learnable", old)


def test_a_flow_is_read_rounded_in_the_priors_density():
    class Flow(PyroModule):
        def __init__(self):
            super().__init__()
            self.spline = dist.transforms.Spline(4, count_bins=2)

        def forward(self, site):
            base = dist.Normal(torch.zeros(4), 1.0).to_event(1)
            return dist.TransformedDistribution(base, [self.spline])

    with seeded(0):
        bnn = pb.BNN(layer(), Flow())
    before = pb.kl(bnn, draws=1).value
    for parameter in bnn.program.parameters():
        parameter.data = parameter.data.half().float()
    assert pb.kl(bnn, draws=1).value == before
