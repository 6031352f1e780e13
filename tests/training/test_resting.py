"""In a large dense network, the guide's spreads move on only one step in four."""

import pytest
import torch
from torch import nn

import pyro_pacbnn as pb
from pyro_pacbnn.training import step_choice
from pyro_pacbnn.training.objectives import Objective
from tests import support
from tests.support import blobs, built, fit, mlp, same_state, state_of
from tests.training.test_exact_posteriors import PROBLEMS

PRIORS = [
    pb.priors.Gaussian(0.5),
    pb.priors.Gaussian("learned"),
    pb.priors.ScaleMixture(0.3, 0.05, 0.5),
    support.layer_scale,
]
GUIDES = ["mean-field", "auto-normal"]


@pytest.fixture(autouse=True)
def every_network_is_large(monkeypatch):
    monkeypatch.setattr("pyro_pacbnn.training.defaults._WORTH_RESTING", 1)


@pytest.mark.parametrize("guide", GUIDES)
@pytest.mark.parametrize("prior", PRIORS)
def test_a_resting_step_gives_the_weights_means_the_gradient_of_a_whole_one(prior, guide):
    x, y = blobs()
    bnn = pb.BNN(mlp().double(), prior, guide=guide, init_scale=0.1)
    step = step_choice.build_step(bnn, Objective(bnn.likelihood, 120, 1.0), "local", x.double())
    gradients = []
    for step.rests in (False, True):
        built(lambda: step(bnn.model, bnn.guide, x.double(), y))
        weights = (name for name in step.parts if "scale" not in name)
        gradients.append([step.parts[name].loc_grad.clone() for name in weights])
    assert gradients[0] and all(gradient.any() for gradient in gradients[0])
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("guide", GUIDES)
def test_the_spreads_move_on_every_fourth_step_by_default_alone(guide):
    def moves(**options):
        bnn, seen = pb.BNN(mlp(), guide=guide), []

        def look(x):
            seen.append(bnn.variational.normals()["0.weight"][1].detach().clone())
            return x

        fit(bnn, blobs(), epochs=1, batch_size=12, warmup=0, augment=look, **options)
        return [step for step in range(9) if not torch.equal(seen[step], seen[step + 1])]

    assert moves() == [0, 4, 8]
    assert moves(lr=0.01) == moves(estimator="weights") == [*range(9)]


def test_a_convolutional_network_never_rests():
    """Its spreads' gradients are mostly noise, and four times the step made them run away."""
    net, (x, _) = support.architecture("cnn")
    bnn = pb.BNN(net)
    assert not step_choice.build_step(bnn, Objective(bnn.likelihood, 40, 1.0), "auto", x).can_rest


@pytest.mark.parametrize("guide", GUIDES)
def test_it_finds_the_exact_posterior(guide):
    problem = PROBLEMS["unit"]._replace(correlation=0.5, rows=400)
    net = built(lambda: nn.Linear(3, 1, bias=False))
    bnn = pb.BNN(net, pb.priors.Gaussian(1.0), pb.likelihoods.Gaussian(problem.noise), guide)
    fit(bnn, problem.data(), epochs=200, batch_size=50)
    mean, covariance = problem.posterior()
    found = bnn.posterior()["weight"]
    assert ((found.mean - mean) / covariance.diag().sqrt()).abs().max() < 0.3
    assert (found.stddev * covariance.inverse().diag().sqrt() - 1).abs().max() < 0.15


@pytest.mark.parametrize("guide", GUIDES)
def test_a_run_resumes_to_the_same_end(guide, tmp_path):
    def stop(_, row):
        raise KeyboardInterrupt

    whole, broken, resumed = (pb.BNN(mlp(), support.layer_scale, guide=guide) for _ in range(3))
    options = {"epochs": 3, "batch_size": 20, "particles": 2}
    fit(whole, blobs(), **options)
    options |= {"checkpoint": tmp_path / "c", "resume": True}
    with pytest.raises(KeyboardInterrupt):
        fit(broken, blobs(), callback=stop, **options)
    fit(resumed, blobs(), **options)
    assert same_state(state_of(resumed), state_of(whole))


@pytest.mark.parametrize("guide", GUIDES)
def test_a_resting_step_does_not_pull_a_sampled_scale_towards_its_own_prior(guide):
    x, y = blobs()
    bnn = pb.BNN(mlp(), support.layer_scale, guide=guide)
    fit(bnn, (x, y), epochs=3)  # Away from the centre of that prior, where it does not pull.
    step = step_choice.build_step(bnn, Objective(bnn.likelihood, 120, 1.0), "local", x)
    scales = [part for name, part in step.parts.items() if "scale" in name]
    for step.rests in (False, True):
        step(bnn.model, bnn.guide, x, y)
        assert {bool(part.loc_grad) for part in scales} == {not step.rests}
