import math

import pytest
import torch
from pyro.infer import Predictive
from torch import nn
from torch.nn import functional

import pyro_pacbnn as pb
from pyro_pacbnn.data.examples import as_examples
from pyro_pacbnn.sampling.gibbs import gibbs_outputs
from pyro_pacbnn.sampling.noise import fill_with_noise
from pyro_pacbnn.sampling.per_example import plan_per_example
from pyro_pacbnn.sampling.reference_forward import ReferenceForward
from tests.support import Function, architecture, blobs, built, fit


@torch.no_grad()
def planned(bnn, x):
    return plan_per_example(ReferenceForward(bnn, as_examples((x, x))), at_any_cost=True)


@pytest.mark.parametrize("name", ["mlp", "cnn", "tokens"])
def test_per_example_draws_and_predictive_estimate_the_same_risk(name):
    net, (x, y) = architecture(name, n=20)
    bnn = pb.BNN(net, pb.priors.Gaussian(1.0), init_scale=0.3)
    fit(bnn, (x, y), epochs=30, lr=0.03, kl_weight=0.1)
    predictive = Predictive(bnn.model, guide=bnn.guide, num_samples=250, return_sites=["_RETURN"])
    errors = (built(lambda: predictive(x))["_RETURN"].argmax(-1) != y).float().mean(1)
    certificate = pb.certify(bnn, (x, y), passes=2000)
    assert (certificate.mc_method, certificate.draws) == ("per-example", 40_000)
    assert (
        abs(certificate.empirical_risk - errors.mean()) < 4 * errors.std() / math.sqrt(250) + 0.005
    )


class OneFilter(nn.Module):
    """Every pixel meets the same weight, so its noise does not average out."""

    def __init__(self):
        super().__init__()
        self.filter = nn.Conv1d(1, 1, 1, bias=False)
        nn.init.constant_(self.filter.weight, 0.5)

    def forward(self, x):
        return self.filter(x).mean(2)


@pytest.mark.parametrize("method", ["per-example", "shared-betting", "shared-kl"])
def test_a_shared_filter_has_its_true_risk(method):
    bnn = pb.BNN(OneFilter(), pb.priors.Gaussian(1.0), pb.likelihoods.Bernoulli(), init_scale=1.0)
    data = torch.ones(10, 1, 16), torch.ones(10)
    certificate = pb.certify(bnn, data, passes=1000, mc_method=method)
    true_risk = 0.5 * math.erfc(0.5 / math.sqrt(2))
    assert certificate.empirical_risk == pytest.approx(true_risk, abs=0.05)
    assert certificate.empirical_risk_bound > true_risk


@pytest.mark.parametrize("name", ["mlp", "cnn", "tokens"])
def test_copies_of_one_example_get_independent_draws(name):
    net, (x, _) = architecture(name)
    plan = planned(pb.BNN(net, init_scale=0.2), x)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        outputs = torch.stack([plan.draw(x[[0] * 50], generator)[0][:, 0] for _ in range(200)])
    # A share of the variance that the batch had in common would not shrink by 1/50.
    assert float(outputs.mean(1).var() * 50 / outputs.var()) == pytest.approx(1, abs=0.35)


@torch.no_grad()
def test_the_first_layers_law_is_reused_only_while_its_inputs_stay_the_same():
    net = nn.Sequential(nn.Linear(4, 5), nn.ReLU(inplace=True), nn.Linear(5, 3))
    x = blobs()[0].clone()
    bnn = pb.BNN(net, init_scale=0.2)
    plan = planned(bnn, x)
    laws = []
    for seed, factor in enumerate([1, 1, 3]):
        x.mul_(factor)
        reused = plan.draw(x, torch.Generator().manual_seed(seed))[0]
        fresh = planned(bnn, x).draw(x.clone(), torch.Generator().manual_seed(seed))[0]
        assert torch.equal(reused, fresh)
        laws.append(plan.first_law)
    assert laws[0] is laws[1] is not laws[2]


class Wrapped(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.layer, self.function = nn.Linear(4, 3), forward

    def forward(self, x):
        return self.function(self.layer, x)


@pytest.mark.parametrize(
    "forward",
    [
        lambda layer, x: x @ layer.weight.T + layer.bias,
        lambda layer, x: layer(x) + layer.weight.data.sum(1),
        lambda layer, x: layer(x) + torch.stack([layer.bias]).sum(0),
        lambda layer, x: layer(x) * float(layer.bias[0]),
        lambda layer, x: layer(x.repeat(2, 1))[: len(x)],
        lambda layer, x: x[:, :3] + layer(torch.ones(3, 4)).mean(0),
        lambda layer, x: x[:, :3] + layer(torch.ones_like(x)).mean(0),
        lambda layer, x: layer(x) + torch.randn(3),
        lambda layer, x: functional.linear(x, 2 * layer.weight, layer.bias),
    ],
)
def test_any_other_use_of_a_weight_counts_batches_not_examples(forward):
    bnn = pb.BNN(Wrapped(forward))
    certificate = pb.certify(bnn, blobs(250), passes=2)
    assert (certificate.mc_method, certificate.draws) == ("shared-betting", 6)
    with pytest.raises(pb.CertificateError, match="cannot have a draw for each example"):
        pb.certify(bnn, blobs(), mc_method="per-example")


def test_a_use_that_only_large_batches_show_is_caught():
    bnn = pb.BNN(Wrapped(lambda layer, x: layer(x) if len(x) < 99 else (layer(x) + layer(x)) / 2))
    with pytest.raises(pb.CertificateError, match="differently on some batches"):
        pb.certify(bnn, blobs(), passes=1)


class Counted(nn.Tanh):
    rows = 0

    def forward(self, x):
        Counted.rows += len(x)
        return super().forward(x)


class Unsplit(nn.Sequential):
    """A subclass may change `forward`, so it always runs whole."""


def last_layer_bnn(container, *body):
    net = built(lambda: container(*body, nn.Linear(4, 3)))
    return pb.BNN(net, {f"{len(body)}.*": pb.priors.Gaussian(1.0), "*": None}, init_scale=0.5)


@pytest.mark.parametrize("n", [300, 1500])
def test_fixed_first_layers_run_once_for_all_passes_and_change_no_draw(n):
    results = []
    for container in (nn.Sequential, Unsplit):
        bnn = last_layer_bnn(container, Counted())
        Counted.rows = 0
        results.append((pb.certify(bnn, blobs(n), passes=50), Counted.rows))
    (split, few), (whole, many) = results
    assert (split.mc_method, split.draws) == ("per-example", 50 * n)
    assert split.empirical_risk == whole.empirical_risk
    assert few < 10 * n and many > 50 * n


def test_a_network_that_cannot_run_in_two_parts_runs_whole():
    paired = nn.Sequential(Function(lambda x: (x, x)), Wrapped(lambda layer, pair: layer(pair[1])))
    assert pb.certify(pb.BNN(paired), blobs(), passes=2).mc_method == "per-example"
    hooked = last_layer_bnn(nn.Sequential, nn.Tanh())
    hooked.net.register_forward_hook(lambda _, inputs, outputs: outputs + (inputs[0] > 9).any())
    assert planned(hooked, blobs()[0]).fixed_depth == 0


def test_fixed_layers_that_reach_a_random_weight_or_draw_noise_are_still_caught():
    reaching = last_layer_bnn(nn.Sequential, Function(None))
    head = reaching.net[1]
    reaching.net[0].function = lambda x: x + head.bias[0] if len(x) > 299 else x
    noisy = last_layer_bnn(
        nn.Sequential, Function(lambda x: x + torch.randn(4) if len(x) > 299 else x)
    )
    for bnn in (reaching, noisy):
        with pytest.raises(pb.CertificateError, match="on some batches"):
            pb.certify(bnn, blobs(400), passes=1)


@pytest.mark.parametrize("prior", [pb.priors.Gaussian(1.0), pb.priors.Horseshoe(1.0)])
def test_gibbs_predictions_share_no_network_within_a_call_or_between_calls(prior):
    bnn = pb.BNN(built(lambda: nn.Linear(4, 3)), prior, init_scale=0.5)
    x = 1 + 1e-6 * torch.arange(60.0)[:, None].expand(60, 4)
    together = gibbs_outputs(bnn, x, seed=0)[:, 0]
    one_by_one = torch.cat([gibbs_outputs(bnn, row, seed=0)[:, 0] for row in x.split(1)])
    for outputs in (together, one_by_one):
        assert len(outputs.round(decimals=3).unique()) > 50
    assert torch.equal(together, gibbs_outputs(bnn, x, seed=0)[:, 0])


def test_training_noise_is_standard_normal_and_follows_the_seed():
    first, again = (built(lambda: fill_with_noise(torch.empty(400_001))) for _ in range(2))
    assert torch.equal(first, again)
    moments = [first.mean(), first.var(), first.pow(4).mean() / 3, (first[1:] * first[:-1]).mean()]
    assert torch.tensor(moments).tolist() == pytest.approx([0, 1, 1, 0], abs=0.02)
    assert not torch.equal(first, built(lambda: fill_with_noise(torch.empty(400_001)), seed=1))
