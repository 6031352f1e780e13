"""`pyro.optim`, particles and the rest of Pyro's tools, under stock SVI and in `fit`."""

import gc
import textwrap
import weakref

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, JitTrace_ELBO, Predictive, Trace_ELBO, autoguide
from torch import nn
from torch.distributions import constraints

import pyro_pacbnn as pb
from tests.support import blobs, built, fit, same_state, state_of

X, Y = DATA = blobs(24)
SHAPES = {"weight": (3, 4), "bias": (3,)}


def linear():
    return built(lambda: nn.Linear(4, 3))


def by_hand(model):
    def guide(*_):
        for name, shape in SHAPES.items():
            loc = pyro.param(f"{name}_loc", torch.zeros(shape))
            scale = pyro.param(
                f"{name}_scale", torch.full(shape, 0.1), constraint=constraints.positive
            )
            pyro.sample(name, dist.Normal(loc, scale).to_event(len(shape)))

    return guide


class PlainGuide(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.locs = nn.ParameterDict({name: torch.zeros(shape) for name, shape in SHAPES.items()})

    def forward(self, *_):
        for name, loc in self.locs.items():
            pyro.sample(name, dist.Normal(loc, 0.1).to_event(loc.ndim))


def tempered(outputs):
    return dist.Categorical(logits=outputs * pyro.param("gain", torch.tensor(1.0)))


def learned_scale(site):
    return dist.Normal(0.0, pyro.param("scale", torch.tensor(1.0), constraint=constraints.positive))


OURS = {"guide.loc", "guide.log_scale"}
MODELS = {
    "ours": ({}, OURS),
    "auto-normal": (
        {"guide": "auto-normal"},
        {f"AutoNormal.{part}.{name}" for part in ("locs", "scales") for name in SHAPES},
    ),
    "full rank": (
        {"guide": autoguide.AutoMultivariateNormal},
        {f"AutoMultivariateNormal.{part}" for part in ("loc", "scale", "scale_tril")},
    ),
    "by hand": ({"guide": by_hand}, {f"{n}_{part}" for n in SHAPES for part in ("loc", "scale")}),
    "plain module": ({"guide": PlainGuide}, {f"guide.locs.{name}" for name in SHAPES}),
    "outside the guide": (
        {"prior": {"weight": learned_scale, "bias": None}, "likelihood": tempered},
        OURS | {"weight__scale", "net.bias", "model.gain"},
    ),
}


def model(kind="ours"):
    bnn = pb.BNN(linear(), **MODELS[kind][0])
    with torch.no_grad():
        bnn(X)
    return bnn


def run_svi(bnn, optim, seed=0, steps=3, elbo=None):
    pyro.set_rng_seed(seed)
    svi = SVI(bnn.model, bnn.guide, optim, elbo or Trace_ELBO())
    for _ in range(steps):
        svi.step(X, Y)


@pytest.mark.parametrize("kind", MODELS)
def test_stock_svi_resumes_from_the_optimisers_own_file(kind, tmp_path):
    unbroken = model(kind)
    optim = pyro.optim.Adam({"lr": 0.05})
    run_svi(unbroken, optim)
    pyro.clear_param_store()
    assert set(optim.get_state()) == MODELS[kind][1]
    optim.save(tmp_path / "optim")

    resumed = model(kind)
    resumed.load_state_dict(unbroken.state_dict())
    loaded = pyro.optim.Adam({"lr": 0.05})
    loaded.load(tmp_path / "optim")
    run_svi(unbroken, optim, seed=1)
    run_svi(resumed, loaded, seed=1)
    assert same_state(state_of(unbroken), state_of(resumed))


@pytest.mark.parametrize("kind", MODELS)
def test_arguments_for_each_parameter_get_the_same_names_in_svi_and_in_fit(kind):
    for train in (run_svi, lambda bnn, optim: fit(bnn, DATA, epochs=1, optimizer=optim)):
        asked = set()
        bnn = model(kind)
        before = state_of(bnn)
        train(bnn, silent(asked))
        assert asked == MODELS[kind][1]
        assert same_state(before, state_of(bnn))


def silent(asked):
    """It notes the names that it is asked about, and moves nothing."""
    return pyro.optim.SGD(lambda name: asked.add(name) or {"lr": 0.0})


def test_the_store_holds_nothing_of_a_model_and_still_names_its_own():
    with pyro.get_param_store().scope():
        own = pyro.param("own", torch.ones(1)).unconstrained()
        first = model()
        second = model()
        untouched = state_of(second)
        run_svi(first, pyro.optim.Adam({}))
        assert same_state(untouched, state_of(second))
        assert [*pyro.get_param_store().keys()] == ["own"]
        assert pyro.get_param_store().param_name(own) == "own"
        parameter = weakref.ref(first.variational.loc)
        del first
        gc.collect()
        assert parameter() is None


def test_fit_steps_a_pyro_optimiser_as_it_steps_torchs():
    ours = model()
    theirs = model()
    options = {"epochs": 3, "batch_size": 8, "schedule": "constant"}
    fit(ours, DATA, optimizer=lambda tensors: torch.optim.Adam(tensors, 0.05), **options)
    history = fit(theirs, DATA, optimizer=pyro.optim.Adam({"lr": 0.05}), **options)
    assert same_state(state_of(ours), state_of(theirs))
    assert history.lr.tolist() == [0.05] * 3


def scheduled(scheduler, **options):
    return scheduler({"optimizer": torch.optim.Adam, "optim_args": {"lr": 0.1}, **options})


# For each, the rate of the last step in each of four epochs of two steps.
OPTIMISERS = {
    "decaying": (
        lambda: pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.5}),
        [0.1 * 0.25**epoch for epoch in (1, 2, 3, 4)],
    ),
    "by name": (
        lambda: pyro.optim.Adam(
            lambda name: {"lr": 0.1 if name == "guide.loc" else 0.01}, {"clip_norm": 1.0}
        ),
        [0.1] * 4,
    ),
    "milestones": (
        lambda: scheduled(pyro.optim.MultiStepLR, milestones=[1, 3], gamma=0.5),
        [0.1, 0.05, 0.05, 0.025],
    ),
    "plateau": (
        lambda: scheduled(
            pyro.optim.ReduceLROnPlateau, patience=0, threshold=1e9, threshold_mode="abs"
        ),
        [0.1, 0.1, 0.01, 0.001],
    ),
    "by batch": (
        lambda: scheduled(pyro.optim.CyclicLR, base_lr=0.1, max_lr=0.9, step_size_up=8),
        [0.2, 0.4, 0.6, 0.8],
    ),
}


@pytest.mark.parametrize("kind", OPTIMISERS)
@pytest.mark.parametrize("is_reused", [False, True])
def test_fit_follows_its_schedule_and_resumes_with_it(kind, is_reused, tmp_path):
    make, rates = OPTIMISERS[kind]
    options = {"epochs": 4, "batch_size": 12, "particles": 2}
    optim = make()
    unbroken = model()
    assert fit(unbroken, DATA, optimizer=optim, **options).lr.tolist() == pytest.approx(rates)

    def interrupt(_, row):
        if row["epoch"] == 2:
            raise KeyboardInterrupt

    options |= {"checkpoint": tmp_path / "run", "resume": True}
    broken = model()
    optim = optim if is_reused else make()
    with pytest.raises(KeyboardInterrupt):
        fit(broken, DATA, optimizer=optim, callback=interrupt, **options)
    resumed = broken if is_reused else model()
    fit(resumed, DATA, optimizer=optim if is_reused else make(), **options)
    assert same_state(state_of(unbroken), state_of(resumed))
    with pytest.raises(pb.StorageError, match="another optimizer"):
        fit(model(), DATA, optimizer=pyro.optim.Adam({"lr": 0.3}), **options)


def test_a_prior_is_fitted_with_one_too():
    for bayesian in (False, True):
        optim = pyro.optim.Adam({"lr": 0.03})
        prior = pb.fit_prior(
            linear(), DATA, bayesian=bayesian, epochs=2, optimizer=optim, progress=False
        )
        assert prior.history.lr.tolist() == [0.03] * 2


def test_what_an_optimiser_of_pyros_would_ignore_is_refused():
    for options in ({"lr": 0.1}, {"weight_decay": 0.1}, {"schedule": "cosine"}):
        with pytest.raises(ValueError, match="set lr, weight_decay and schedule in it"):
            fit(model(), DATA, optimizer=pyro.optim.Adam({}), **options)
    for unbuilt in (pyro.optim.Adam, pyro.optim.ClippedAdam):
        with pytest.raises(TypeError, match="build the optimizer first"):
            fit(model(), DATA, optimizer=unbuilt)
    with pytest.raises(ValueError, match="particles"):
        fit(model(), DATA, particles=0)


class Recording(torch.optim.SGD):
    """It keeps each step's gradient, and moves nothing."""

    def __init__(self, tensors, kept):
        super().__init__(tensors, 0.0)
        self.kept = kept

    def step(self):
        self.kept.append(torch.cat([p.grad.flatten() for p in self.param_groups[0]["params"]]))


@pytest.mark.parametrize("kind", ["ours", "full rank", "outside the guide"])
def test_particles_keep_the_gradients_mean_and_divide_its_variance(kind):
    def gradients(particles):
        kept = []
        options = {"epochs": 1, "warmup": 0, "batch_size": 1, "particles": particles}
        one_row = X[[0] * 60], Y[[0] * 60]
        fit(model(kind), one_row, optimizer=lambda tensors: Recording(tensors, kept), **options)
        return torch.stack(kept)

    one = gradients(1)
    four = gradients(4)
    assert one.var(0).sum() / four.var(0).sum() == pytest.approx(4, rel=0.5)
    assert (one.mean(0) - four.mean(0)).norm() < 4 * (one.var(0).sum() / 60).sqrt()


def test_what_cannot_work_is_refused_with_its_cause():
    bnn = model()
    run_svi(bnn, pyro.optim.Adam({}), elbo=Trace_ELBO(num_particles=2), steps=1)
    with pytest.raises(ValueError, match=r"JIT.*global store"):
        run_svi(bnn, pyro.optim.Adam({}), elbo=JitTrace_ELBO())
    with pytest.raises(ValueError, match="vectorize_particles=False"):
        run_svi(bnn, pyro.optim.Adam({}), elbo=Trace_ELBO(2, vectorize_particles=True))
    with pytest.raises(ValueError, match="parallel=False"):
        Predictive(bnn.model, guide=bnn.guide, num_samples=2, parallel=True)(X)


def test_the_refusal_of_a_function_shows_lines_that_work():
    def regression(x, y=None):
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(slope * x[:, 0], 0.1), obs=y)

    with pytest.raises(TypeError, match="not a function") as refusal:
        pb.BNN(regression)
    lines = [line for line in str(refusal.value).splitlines() if line.startswith(" ")]
    names = {"pyro": pyro, "BNN": pb.BNN, "regression": regression}
    exec(textwrap.dedent("\n".join(lines)), names)
    fit(names["bnn"], (X, 0.5 * X[:, 0]), epochs=1)
    assert set(names["bnn"].posterior()) == {"slope"}
