"""Each way to a wrong certificate that the library can see is refused, with its cause."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Trace_ELBO, autoguide
from torch import nn
from torch.utils import data as loading

import pyro_pacbnn as pb
from tests import support
from tests.support import Function, blobs, fit, fit_prior, mlp

X, Y = DATA = blobs()
DATASET = loading.TensorDataset(X, Y)


def refused(cause, bnn, data=DATA, **options):
    with pytest.raises(pb.CertificateError, match=cause):
        pb.certify(bnn, data, **{"passes": 1} | options)


def test_a_fitted_prior_needs_the_examples_that_it_held_back():
    bnn = pb.BNN(mlp(), fit_prior(mlp(), DATA, epochs=1))
    cut = X[:100], Y[:100]
    for data in (
        cut,
        loading.DataLoader(loading.TensorDataset(*cut), 9),
        (X * 2, Y),
        blobs(seed=1),
    ):
        refused("held back", bnn, data)


def test_a_trained_network_leaks_nothing_into_a_fitted_prior():
    trained = pb.baselines.maximum_likelihood(support.normalised_mlp())
    fit(trained, DATA, epochs=3)
    first, second = (
        fit_prior(n, DATA, epochs=1) for n in (trained.network(), support.normalised_mlp())
    )
    assert support.same_state(first.state, second.state)


def test_a_fitted_prior_does_not_read_the_bounds_examples():
    from pyro_pacbnn.data.split import split_indices

    x, y, held_back = X.clone(), Y.clone(), split_indices(120, 0.5, 0)[1]
    x[held_back], y[held_back] = 100.0, 0
    first, second = (fit_prior(support.normalised_mlp(), d, epochs=2) for d in (DATA, (x, y)))
    assert support.same_state(first.state, second.state)
    assert first.scales == second.scales


def test_deterministic_weights_fitted_by_fit_or_by_stock_svi():
    ours, stock = (pb.BNN(mlp(), {"0": None, "*": pb.priors.Gaussian(1)}) for _ in range(2))
    with pytest.warns(UserWarning, match="without a prior"):
        fit(ours, DATA, epochs=1, objective="certificate")
    SVI(stock.model, stock.guide, pyro.optim.Adam({}), Trace_ELBO()).step(X, Y)
    for bnn in (ours, stock):
        for predictor in ("gibbs", "draw"):
            refused(r"deterministic values.*0\.weight", bnn, predictor=predictor)


def test_a_refusal_survives_saving(tmp_path):
    bnn = pb.baselines.maximum_likelihood(mlp())
    fit(bnn, DATA, epochs=1)
    pb.save(bnn, tmp_path)
    refused("deterministic values", pb.load(tmp_path, mlp()))


def test_batch_norm_statistics():
    bnn = pb.BNN(support.normalised_mlp())
    fit(bnn, DATA, epochs=1)
    refused("batch-norm statistics or other buffers were fitted", bnn)
    refused("had seen data before", pb.BNN(bnn.network()))
    refused("batch-mates", pb.BNN(support.normalised_mlp(track_running_stats=False)))
    fresh = pb.BNN(bnn.network(), pb.priors.Gaussian(0.1, "init"))
    assert not fresh.net[1].running_mean.any()
    frozen = pb.BNN(bnn.network(), fit_prior(bnn.network(), DATA, epochs=1))
    fit(frozen, DATA, epochs=1)
    assert torch.equal(frozen.net[1].running_mean, frozen.prior.state["1.running_mean"])
    assert pb.certify(frozen, DATA, passes=1).n == 60


def ending_in(function):
    return pb.BNN(nn.Sequential(mlp(), Function(function)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.mean(0),
        lambda x: x.roll(1, 0),
        lambda x: x - x.mean(0) + torch.randn_like(x),
    ],
)
def test_outputs_that_depend_on_batch_mates(function):
    refused("batch-mates", ending_in(function))


def test_a_layer_that_learns_in_evaluation_mode():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(()))

        def forward(self, x):
            self.seen += len(x)
            return x

    refused("buffers were fitted", pb.BNN(nn.Sequential(mlp(), Counting())))


def test_a_noisy_network_is_not_one_drawn_network():
    bnn = pb.BNN(nn.Sequential(mlp(), pb.nets.GaussianNoise(0.1)))
    refused("noise of its own", bnn, predictor="draw")


@pytest.mark.parametrize("options", [{}, {"mc_method": "shared-kl"}, {"predictor": "draw"}])
def test_a_non_finite_output(options):
    x = X.clone()
    x[77] = 3e38
    refused(
        "not finite",
        pb.BNN(nn.Sequential(Function(torch.square), nn.Linear(4, 3))),
        (x, Y),
        **options,
    )


def test_a_prior_that_moves_after_training():
    centres = {}
    bnn = pb.BNN(mlp(), lambda site: dist.Normal(centres.get(site.name, 0.0), 0.1))
    centres.update(bnn.mean_weights())
    refused("has changed since", bnn)


def with_factor(site):
    pyro.factor("bonus", torch.tensor(50.0))
    return dist.Normal(0.0, 1.0)


def under(handler):
    def prior(site):
        with handler:
            return pyro.sample("w", dist.Normal(0.0, 1.0).expand(site.shape))

    return prior


@pytest.mark.parametrize("predictor", ["gibbs", "draw"])
@pytest.mark.parametrize(
    ("prior", "cause"),
    [
        (with_factor, "factor"),
        (under(poutine.scale(scale=0.01)), "scale"),
        (under(poutine.mask(mask=False)), "mask"),
        (lambda site: dist.Normal(0.0, 1.0).mask(False), "no normalised density"),
        (lambda site: dist.Normal(torch.randn(site.shape), 1.0), "randomness"),
    ],
)
def test_a_prior_that_is_not_a_fixed_distribution(prior, cause, predictor):
    refused(cause, pb.BNN(mlp(), prior), predictor=predictor)


def test_a_sampled_kl_points_to_one_drawn_network():
    for bnn in (pb.BNN(mlp(), support.layer_scale), pb.BNN(mlp(), guide=autoguide.AutoIAFNormal)):
        refused('predictor="draw"', bnn)


def subspace_guide(model):
    def guide(*_):
        z = pyro.sample("z", dist.Normal(0.0, 1.0), infer={"is_auxiliary": True})
        pyro.sample("weight", dist.Delta(z.expand(3, 4), event_dim=2))

    return guide


@pytest.mark.parametrize(
    "guide", [autoguide.AutoDelta, autoguide.AutoLaplaceApproximation, subspace_guide]
)
def test_a_guide_without_a_density(guide):
    refused("no known density", pb.BNN(nn.Linear(4, 3, bias=False), guide=guide), predictor="draw")


class Augmented(loading.Dataset):
    def __len__(self):
        return 120

    def __getitem__(self, row):
        return X[row] + 0.01 * torch.randn(4), Y[row]


class Stream(loading.IterableDataset):
    def __init__(self, noise):
        self.noise = noise

    def __iter__(self):
        return zip(X + self.noise * torch.randn(120, 4), Y, strict=True)


def sampled(sampler):
    return loading.DataLoader(DATASET, 32, sampler=sampler)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (loading.DataLoader(DATASET, 32, drop_last=True), "drop_last"),
        (sampled(loading.RandomSampler(DATASET, replacement=True)), "repeats"),
        (sampled(loading.RandomSampler(DATASET, num_samples=240)), "repeats"),
        (sampled(loading.RandomSampler(DATASET, num_samples=60)), "other examples"),
        (sampled(loading.WeightedRandomSampler([1.0] * 120, 120)), "repeats"),
        (loading.ConcatDataset([DATASET, loading.Subset(DATASET, [3])]), "twice"),
        (
            loading.DataLoader(DATASET, 32, collate_fn=lambda b: loading.default_collate(b * 2)),
            "collate",
        ),
        (Augmented(), "reads differently"),
        (Stream(0.1), "other examples"),
    ],
)
def test_data_that_drops_repeats_or_resamples(data, cause):
    refused(cause, pb.BNN(mlp()), data)
    with pytest.raises(ValueError, match=cause):
        fit_prior(mlp(), data)


def test_a_steady_stream_is_accepted():
    assert pb.certify(pb.BNN(mlp()), Stream(0.0), passes=1).n == 120


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"loss": "mse"}, "loss must be"),
        ({"loss": lambda outputs, y: y}, "Bounded"),
        ({"loss": pb.losses.Tolerance(1)}, "is for regression"),
        ({"loss": pb.losses.SmoothedNLL(0.5)}, "below 1/3"),
        ({"loss": pb.losses.Bounded(lambda outputs, y: y, 0, 1)}, "returned 2, outside"),
        ({"loss": pb.losses.Bounded(lambda outputs, y: y * torch.nan, 0, 1)}, "outside"),
        (
            {"loss": pb.losses.Bounded(lambda outputs, y: outputs.mean(), -9, 9)},
            "one value for each",
        ),
        (
            {"loss": pb.losses.Bounded(lambda outputs, y: y - y.double().mean(), -9, 9)},
            "batch-mates",
        ),
        ({"loss": "nll", "predictor": "vote"}, "no bound"),
        ({"delta": 0}, "delta"),
        ({"delta": 95}, "delta"),
        ({"passes": 0}, "passes"),
        ({"choices": 0.5}, "choices"),
        ({"candidates": 2}, "only"),
        ({"predictor": "mean"}, "predictor"),
        ({"inequality": "pinsker"}, "inequality"),
    ],
)
def test_bad_options(options, cause):
    refused(cause, pb.BNN(mlp()), **options)


def test_regression_needs_a_bounded_loss_and_a_true_range():
    bnn = pb.BNN(mlp(outputs=1), likelihood=pb.likelihoods.Gaussian())
    refused("Tolerance", bnn)
    refused("Tolerance", bnn, loss="nll")
    refused("outside the declared range", bnn, loss=pb.losses.ClippedSquaredError(0, 1))


def test_pretrained_values_are_an_assumption():
    for loc, is_listed in (("pretrained", True), ("init", False)):
        assumed = pb.certify(
            pb.BNN(mlp(), pb.priors.Gaussian(0.1, loc)), DATA, passes=1
        ).assumptions
        assert any("0.weight" in assumption for assumption in assumed) == is_listed


def test_the_logistic_certificate_refuses_copied_rows():
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(300, 4, generator=generator).repeat(2, 1)
    y = torch.randint(2, (300,), generator=generator).repeat(2)
    bnn = pb.BNN(nn.Sequential(pb.NormClip(1.0), nn.Linear(4, 2)))
    with pytest.raises(pb.RelatedRowsError):
        pb.certify_logistic(bnn, (x, y))
    pb.verify(pb.certify_logistic(bnn, (x, y), independent=True), bnn, (x, y))
