"""The fast step and the estimators, against Pyro's own gradients."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Trace_ELBO, TraceMeanField_ELBO
from torch import nn

import pyro_pacbnn as pb
from pyro_pacbnn.sampling import estimators
from pyro_pacbnn.training import fast_step, step_choice, steps
from pyro_pacbnn.training.objectives import CertificateObjective, Objective
from tests import support
from tests.support import architecture, blobs, built, fit, mlp

GAUSSIAN, MIXTURE = pb.priors.Gaussian(0.3, "init"), pb.priors.ScaleMixture(0.3, 0.05, 0.5)
PRIORS = [
    GAUSSIAN,
    pb.priors.Gaussian(1.0, fan_in=True),
    MIXTURE,
    pb.priors.ScaleMixture(0.5, 0.2, 0.2),
    {"0.bias": None, "0": MIXTURE, "*": GAUSSIAN},
]


@pytest.fixture
def same_noise(monkeypatch):
    """Makes Pyro's guide and the fast step read the same noise, in the order of the weights."""
    noise, position = built(lambda: torch.randn(1000, dtype=torch.float64)), [0]

    def take(shape, **_):
        start, position[0] = position[0], position[0] + torch.Size(shape).numel()
        return noise[start : position[0]].view(shape)

    monkeypatch.setattr(torch.distributions.normal, "_standard_normal", take)
    monkeypatch.setattr(fast_step, "fill_with_noise", lambda flat: flat.copy_(take(flat.shape)))

    def gradients(bnn, loss_and_grads):
        position[0] = 0
        bnn.zero_grad()
        loss = built(loss_and_grads)
        return loss, [p.grad.clone() for p in bnn.parameters() if p.requires_grad]

    return gradients


def trained(prior):
    x, y = blobs()
    bnn = pb.BNN(mlp().double(), prior, init_scale=0.1)
    fit(bnn, (x, y), epochs=2)
    return bnn, x[:32].double(), y[:32]


@pytest.mark.parametrize("prior", PRIORS)
def test_fast_gradients_equal_stock_pyro(prior, same_noise):
    bnn, x, y = trained(prior)
    step = step_choice.build_step(bnn, Objective(bnn.likelihood, 120, 1.0), "weights", x)
    assert isinstance(step, fast_step.FastStep)
    _, ours = same_noise(bnn, lambda: step(bnn.model, bnn.guide, x, y))
    elbo = TraceMeanField_ELBO()
    _, stock = same_noise(bnn, lambda: elbo.loss_and_grads(bnn.model, bnn.guide, x, y, 120))
    torch.testing.assert_close(ours, [gradient / 120 for gradient in stock])


@pytest.mark.parametrize("prior", [GAUSSIAN, support.layer_scale, pb.priors.Horseshoe()])
def test_bayes_by_backprop_is_trace_elbo(prior, same_noise):
    bnn, x, y = trained(prior)
    step = step_choice.build_step(bnn, Objective(bnn.likelihood, 120, 1.0, True), "weights", x)
    loss, ours = same_noise(bnn, lambda: step(bnn.model, bnn.guide, x, y))
    elbo = Trace_ELBO()
    total, stock = same_noise(bnn, lambda: elbo.loss_and_grads(bnn.model, bnn.guide, x, y, 120))
    assert loss == pytest.approx(total / 120)
    torch.testing.assert_close(ours, [gradient / 120 for gradient in stock])


@pytest.mark.parametrize("estimator", ["weights", "local", "flipout"])
@pytest.mark.parametrize("prior", [GAUSSIAN, MIXTURE])
def test_fast_and_traced_steps_agree_on_the_certificate_objective(prior, estimator, same_noise):
    bnn, x, y = trained(prior)
    results = []
    for kind in (step_choice.build_step, steps.TracedStep):
        objective = CertificateObjective(bnn.likelihood, 120, 1.0, pb.losses.ZeroOne())
        if prior is MIXTURE:  # The two steps estimate its KL differently, which sets the weight.
            objective.kl_factor = lambda kl: 0.01
        step = kind(bnn, objective, estimator, x)
        results.append(same_noise(bnn, lambda step=step: step(bnn.model, bnn.guide, x, y))[1])
    torch.testing.assert_close(*results)


def test_the_fast_mixture_kl_is_unbiased():
    bnn, x, y = trained(MIXTURE)
    step = step_choice.build_step(bnn, Objective(bnn.likelihood, 120, 1.0), "weights", x)

    def estimate():
        step.start_epoch()
        step(bnn.model, bnn.guide, x, y)
        return step.kl

    values = torch.tensor(built(lambda: [estimate() for _ in range(200)]))
    assert abs(values.mean() - pb.kl(bnn).value) < 4 * values.std() / 200**0.5 + 0.05


@pytest.mark.parametrize("name", ["mlp", "cnn", "tokens"])
def test_the_estimators_agree_in_expectation(name):
    net, (x, y) = architecture(name, n=16)
    bnn, repeats = pb.BNN(net, init_scale=0.4), 400

    def gradients(estimator):
        step = step_choice.build_step(bnn, Objective(bnn.likelihood, 16, 0.0), estimator, x)
        rows = []
        for _ in range(repeats):
            step(bnn.model, bnn.guide, x, y)
            rows.append(torch.cat([p.grad for p in bnn.variational.parameters()]))
        return torch.stack(rows)

    reference = built(lambda: gradients("weights"))
    for seed, estimator in enumerate(["local", "flipout"], 1):
        other = built(lambda estimator=estimator: gradients(estimator), seed)
        error = ((reference.var(0) + other.var(0)) / repeats).sqrt()
        assert ((reference.mean(0) - other.mean(0)).abs() < 4.5 * error).all()
        if (name, estimator) != ("cnn", "local"):
            assert other.var(0).sum() < reference.var(0).sum()


def test_local_reparameterisation_trains_on_all_zero_inputs():
    bnn = pb.BNN(nn.Linear(4, 3, bias=False))
    x, y = blobs()
    assert fit(bnn, (x * 0, y), epochs=2, estimator="local").loss.notna().all()


class Robust(pb.likelihoods.Gaussian):
    def distribution(self, outputs):
        return dist.StudentT(2.0, outputs, 0.5)


class Focal(pb.likelihoods.Categorical):
    def score(self, outputs, targets):
        log_p = super().score(outputs, targets)
        return (1 - log_p.exp()) * log_p


class Observes(pb.likelihoods.Gaussian):
    def observe(self, outputs, y):
        with pyro.poutine.scale(scale=0.5):
            pyro.sample("target", dist.Laplace(outputs[:, 0], 1.0), obs=y)


def with_factor(site):
    weights = pyro.sample("w", dist.Normal(0.0, 1.0).expand(site.shape))
    pyro.factor("sparse", -weights.abs().sum())
    return weights


def log_scale(site):
    return dist.Normal(site.init, pyro.sample("log_scale", dist.Normal(-1.0, 0.5)).exp())


def scale_for_each_weight(site):
    return dist.Normal(site.init, torch.linspace(0.1, 1.0, site.shape.numel()).view(site.shape))


# name: (likelihood, the network's outputs)
LIKELIHOODS = {
    "categorical": (pb.likelihoods.Categorical(), 3),
    "weighted": (pb.likelihoods.Categorical(class_weights=[1, 2, 5], unknown_label=-1), 3),
    "bernoulli": (pb.likelihoods.Bernoulli(class_weights=[1, 3]), 1),
    "gaussian": (pb.likelihoods.Gaussian("learned"), 1),
    "noise from the input": (pb.likelihoods.Gaussian("input"), 2),
    "student": (pb.likelihoods.StudentT(3, "learned"), 1),
    "poisson": (pb.likelihoods.Poisson(), 1),
    "latent noise": (support.with_latent_noise, 1),
    "latent gain": (support.with_latent_gain, 3),
    "own distribution": (Robust(), 1),
    "own score": (Focal(), 3),
    "own observe": (Observes(), 1),
}
# name: (prior, whether a factorised guide takes the fast step under it)
ALL_PRIORS = {
    "gaussian": (GAUSSIAN, True),
    "mixture": (MIXTURE, True),
    "learned": (pb.priors.Gaussian("learned"), True),
    "scale for each weight": (scale_for_each_weight, True),
    "laplace": (pb.priors.Laplace(0.5), False),
    "student": (pb.priors.StudentT(3, 0.5), False),
    "horseshoe": (pb.priors.Horseshoe(), True),
    "layer scale": (support.layer_scale, True),
    "shared scale": (support.shared_scale, True),
    "log scale": (log_scale, True),
    "non-centred": (support.non_centred, True),
    "factor": (with_factor, False),
}
GUIDES = {"mean-field": "mean-field", "auto-normal": "auto-normal", "low-rank": support.low_rank}
CASES = [(prior, "categorical") for prior in ALL_PRIORS] + [("gaussian", k) for k in LIKELIHOODS][
    1:
]


@pytest.mark.parametrize("guide", GUIDES)
@pytest.mark.parametrize(("prior", "likelihood"), CASES)
def test_each_step_is_stock_svi_on_the_model_and_guide(prior, likelihood, guide, monkeypatch):
    """Noise of +-1 has exactly the first two moments of a Gaussian.

    So over a draw and its mirror image, a KL in closed form equals the sampled one of `Trace_ELBO`.
    """
    (prior, is_fast), (likelihood, outputs) = ALL_PRIORS[prior], LIKELIHOODS[likelihood]
    x, y = blobs(32, classes=3 if outputs == 3 else 2)
    y = y.where(y != 2, getattr(likelihood, "unknown_label", None) or 2)
    bnn = pb.BNN(mlp(outputs=outputs).double(), prior, likelihood, GUIDES[guide], init_scale=0.1)
    fit(bnn, (x, y), epochs=2)
    x, signs = x.double(), built(lambda: torch.randint(2, (1000,)) * 2.0 - 1).double()
    # Each small latent takes both signs in turn, as the weights' prior is not linear in it.
    is_small = torch.cat(
        [torch.full((z.shape.numel(),), n not in bnn.sites) for n, z in bnn.latents.items()]
    )
    flips = [torch.where(is_small, a, b) for a in (1, -1) for b in (1, -1)]
    noises = [signs[: len(flip)] * flip for flip in flips]

    def mean_of(loss_and_grads):
        results = []
        for noise in noises:
            stream = iter(noise.repeat(2))

            def take(shape, stream=stream, **_):
                values = [next(stream) for _ in range(torch.Size(shape).numel())]
                return torch.stack(values).view(shape)

            for module in (
                torch.distributions.normal,
                torch.distributions.lowrank_multivariate_normal,
            ):
                monkeypatch.setattr(module, "_standard_normal", take)
            monkeypatch.setattr(
                fast_step, "fill_with_noise", lambda flat: flat.copy_(take(flat.shape))
            )
            bnn.zero_grad()
            loss = torch.tensor([loss_and_grads()], dtype=torch.float64)
            results.append(
                torch.cat([loss, *(p.grad.flatten() for p in bnn.parameters() if p.requires_grad)])
            )
        return torch.stack(results).mean(0)

    step = step_choice.build_step(bnn, Objective(bnn.output_likelihood, 120, 1.0), "weights", x)
    assert isinstance(step, fast_step.FastStep) == (is_fast and guide != "low-rank")
    targets = y if bnn.observer else bnn.likelihood.targets(bnn(x).detach(), y)
    ours = mean_of(lambda: step.start_epoch() or step(bnn.model, bnn.guide, x, targets))
    stock = mean_of(lambda: Trace_ELBO().loss_and_grads(bnn.model, bnn.guide, x, y, 120))
    torch.testing.assert_close(ours, stock / 120, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("guide", ["mean-field", "auto-normal"])
@pytest.mark.parametrize("estimator", ["local", "flipout"])
def test_a_random_scale_and_noise_for_each_example_go_together(guide, estimator, monkeypatch):
    bnn, (x, y) = pb.BNN(mlp(), support.layer_scale, guide=guide, init_scale=0.1), blobs(32)
    monkeypatch.setattr(torch.distributions.normal, "_standard_normal", torch.ones)
    monkeypatch.setattr(fast_step, "fill_with_noise", lambda flat: flat.fill_(1))
    results = []
    for kind in (step_choice.build_step, steps.TracedStep):
        step = kind(bnn, Objective(bnn.likelihood, 120, 1.0), estimator, x)
        bnn.zero_grad()
        loss = float(built(lambda step=step: step(bnn.model, bnn.guide, x, y)))
        results.append(
            [torch.tensor(loss), *(p.grad.clone() for p in bnn.variational.parameters())]
        )
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_an_overridden_model_is_followed_or_refused():
    class Pulled(pb.BNN):
        def model(self, x, y=None, size=None):
            outputs = super().model(x, y, size)
            pyro.factor("pull", -1e4 * (outputs.mean() - 2).square())
            return outputs

    class Relabelled(pb.BNN):
        def model(self, x, y=None, size=None):
            outputs = self.run(self.program(), x)
            with pyro.plate("data", len(x)):
                pyro.sample("obs", dist.Categorical(logits=-outputs), obs=y)

    data, bnn = blobs(), Pulled(mlp())
    fit(bnn, data, epochs=60, lr=0.05)
    assert bnn.network()(data[0]).mean().item() == pytest.approx(2, abs=0.2)
    assert pb.certify(bnn, data, passes=1).n == 120
    with pytest.raises(ValueError, match="their own ELBO"):
        fit(bnn, data, kl_weight=0.5, epochs=20)
    for use in (fit, pb.certify, pb.evaluate, pb.to_arviz, pb.gradient_bound):
        with pytest.raises(TypeError, match="overridden"):
            use(Relabelled(mlp()), data)


@pytest.mark.parametrize("with_bias", [True, False])
def test_the_local_layer_has_the_gradients_of_its_formula(with_bias):
    def layer(x, weight, variance, *biases):
        arguments = (x, weight, variance, *(biases or (None, None)), (None, None))
        return built(lambda: estimators._LocalDense.apply(*arguments))

    shapes = [(5, 4), (3, 4), (3, 4)] + [(3,), (3,)] * with_bias
    tensors = built(
        lambda: [(torch.rand(shape) + 0.1).double().requires_grad_() for shape in shapes]
    )
    assert torch.autograd.gradcheck(layer, tensors)
