"""`fit(kl_weight="auto")`, and the warm-up of the KL."""

import pandas as pd
import pyro
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import pyro_pacbnn as pb
from pyro_pacbnn.training import tempering
from tests import support
from tests.support import blobs, fit, fit_prior, line, mlp, same_state, state_of

pytestmark = pytest.mark.usefixtures("few_draws")


def auto(bnn, data, **options):
    return fit(bnn, data, **{"epochs": 12, "kl_weight": "auto"} | options)


def trained(bnn=None, **options):
    bnn = bnn or pb.BNN(mlp())
    fit(bnn, blobs(), **options)
    return state_of(bnn)


def test_given_epochs_warm_up_for_half_of_them_unless_the_model_is_trained():
    assert same_state(trained(epochs=6), trained(epochs=6, warmup=3))
    assert not same_state(trained(epochs=6), trained(epochs=6, warmup=0))
    first, second = pb.BNN(mlp()), pb.BNN(mlp())
    trained(first, epochs=2)
    trained(second, epochs=2)
    assert same_state(trained(first, epochs=6), trained(second, epochs=6, warmup=0))


def test_a_run_resumes_with_the_warm_up_that_it_began_with(tmp_path):
    def stop(_, row):
        raise KeyboardInterrupt

    options = {"epochs": 6, "checkpoint": tmp_path / "c", "resume": True}
    with pytest.raises(KeyboardInterrupt):
        trained(warmup=0, callback=stop, **options)
    assert same_state(trained(**options), trained(epochs=6, warmup=0))


def test_the_weight_is_light_where_the_kl_holds_the_fit_back_and_heavy_on_noise():
    tight = pb.BNN(mlp(), pb.priors.Gaussian(0.03))
    auto(tight, blobs(200), epochs=100)
    x, y = blobs(seed=1)
    assert tight.kl_weight <= 0.03
    assert pb.metrics.accuracy(pb.predict(tight, x).probs, y) > 0.8

    noise = pb.BNN(mlp(30, 30, 2))
    auto(noise, (torch.randn(200, 30), torch.randint(2, (200,))), epochs=200)
    assert noise.kl_weight >= 0.3
    assert pb.predict(noise, torch.randn(500, 30)).entropy.mean() > 0.55


@pytest.mark.parametrize("has_validation", [False, True])
@pytest.mark.parametrize("epochs", [1, 2, 3, 12, 61])
def test_it_takes_at_most_the_stated_share_of_steps(epochs, has_validation):
    steps = []
    options = {"epochs": epochs, "batch_size": 10, "augment": lambda x: steps.append(0) or x}
    options |= {"validation": blobs(seed=1)} if has_validation else {}
    auto(pb.BNN(mlp()), blobs(), **options)
    assert 0.8 * epochs * 12 <= len(steps) <= 1.3 * epochs * 12


def test_a_stage_of_less_than_an_epoch_weighs_the_kl_as_a_whole_one_does():
    first = auto(pb.BNN(mlp()), blobs(100), epochs=1, batch_size=40, lr=1e-9).iloc[0]
    assert first.loss == pytest.approx(first.nll + 0.01 * first.kl / 80, rel=1e-5)


def test_the_history_the_callback_and_the_saved_model_name_the_weight(tmp_path):
    bnn, rows = pb.BNN(mlp()), []
    assert bnn.kl_weight is None
    history = auto(bnn, blobs(), callback=lambda _, row: rows.append(row))
    scores = history.dropna().set_index("kl_weight").validation_nll
    assert bnn.kl_weight == history.kl_weight.iloc[-1] == scores.idxmin()
    assert [*history.epoch] == [*range(1, len(history) + 1)]
    pd.testing.assert_frame_equal(pd.DataFrame(rows), history.drop(columns="validation_nll"))
    pb.save(bnn, tmp_path)
    assert pb.load(tmp_path, mlp()).kl_weight == bnn.kl_weight
    fit(bnn, blobs(), epochs=1)
    assert bnn.kl_weight == 1


MODELS = {
    "own guide": lambda: (pb.BNN(mlp(), support.layer_scale, guide=support.low_rank), blobs()),
    "learned prior": lambda: (
        pb.BNN(mlp(), pb.priors.Gaussian("learned"), None, "auto-normal"),
        blobs(),
    ),
    "pyro model": lambda: (pb.BNN(support.Tutorial()), line()),
    "own likelihood": lambda: (pb.BNN(mlp(2, 4, 1), likelihood=support.with_latent_noise), line()),
    "counts": lambda: (pb.BNN(mlp(2, 4, 1), likelihood=pb.likelihoods.Poisson()), support.counts()),
}


@pytest.mark.parametrize("name", MODELS)
def test_any_model_is_scored_by_the_nll_of_its_average(name, monkeypatch):
    monkeypatch.setattr(tempering, "_DRAWS", 60)
    bnn, (x, y) = MODELS[name]()
    expected = []

    def measure(model, row):
        if row["stage"] == 1 and row["epoch"] == 6:
            scores = pb.predict(model, x[:40], draws=60).log_likelihood(y[:40])
            expected.append(-float(scores.exp().mean(0).log().mean()))

    history = auto(bnn, (x[40:], y[40:]), validation=(x[:40], y[:40]), callback=measure)
    assert history.validation_nll.dropna().iloc[0] == pytest.approx(expected[0], abs=0.03)


def test_rows_are_held_back_by_subject_until_the_last_stage():
    x, y = blobs(100)
    x[:, 0] = torch.arange(100) // 10
    batches = []
    auto(pb.BNN(mlp()), (x, y), groups=x[:, 0], augment=lambda x: batches.append(x[:, 0]) or x)
    assert (len(batches[0]), len(batches[0].unique()), len(batches[-1])) == (80, 8, 100)


def test_a_frame_keeps_its_columns_and_a_loader_its_batches():
    (x, y), sizes = blobs(100), []
    bnn = pb.BNN(mlp())
    auto(bnn, (pd.DataFrame(x.numpy(), columns=[*"abcd"]), y))
    assert bnn.columns == tuple("abcd")
    loader = DataLoader(TensorDataset(x, y), 20, shuffle=True)
    auto(pb.BNN(mlp()), loader, epochs=6, augment=lambda x: sizes.append(len(x)) or x)
    assert set(sizes) == {20}


def test_the_rows_that_chose_the_weight_are_not_held_out():
    bnn, validation = pb.BNN(mlp()), blobs(seed=1)
    auto(bnn, blobs(), validation=validation)
    with pytest.raises(pb.CertificateError, match="fitted on these examples"):
        pb.certify(bnn.network(), validation, held_out=True)
    assert pb.certify(bnn, blobs(), passes=2).n == 120


def test_too_few_rows_get_the_whole_kl():
    bnn = pb.BNN(mlp())
    assert set(auto(bnn, blobs(30)).kl_weight) == {1.0} == {bnn.kl_weight}


def test_a_later_stages_checkpoint_is_noticed_before_any_training(tmp_path):
    (tmp_path / "c-2.st").write_text("mine")
    with pytest.raises(pb.StorageError, match=r"c-2\.st exists"):
        auto(pb.BNN(mlp()), blobs(), checkpoint=tmp_path / "c.st")
    assert not (tmp_path / "c.st").exists()


SCHEDULER = {"optimizer": torch.optim.Adam, "optim_args": {}, "gamma": 0.5}


@pytest.mark.parametrize(
    ("prior", "options", "message"),
    [
        (None, {}, "no random weights"),
        ("split", {}, "pass other rows as validation"),
        ("default", {"objective": "certificate"}, "as its bound does"),
        ("default", {"validation": blobs(), "patience": 2}, "leave out patience"),
        ("default", {"optimizer": pyro.optim.ExponentialLR(SCHEDULER)}, "without a scheduler"),
        ("default", {"kl_weight": "best"}, 'a number or "auto"'),
        ("default", {"kl_weight": 1, "groups": range(120)}, "groups applies only"),
    ],
)
def test_where_there_is_nothing_to_choose_it_says_why(prior, options, message):
    if prior == "split":
        prior = fit_prior(mlp(), blobs(), epochs=1)
    bnn = pb.BNN(mlp()) if prior == "default" else pb.BNN(mlp(), prior)
    with pytest.raises(ValueError, match=message):
        auto(bnn, blobs(), **options)


def test_a_sampler_that_repeats_rows_holds_each_on_one_side():
    sampler = WeightedRandomSampler(torch.ones(120), 120)
    loader = DataLoader(TensorDataset(*blobs()), 40, sampler=sampler)
    examples = tempering.as_examples(loader)
    held, kept = (examples.rows[p] for p in tempering._held_and_kept(examples, loader, None, 0))
    assert len(held) and not torch.isin(held, kept).any()
    assert auto(pb.BNN(mlp()), loader, epochs=2)["stage"].max() > 1


@pytest.mark.parametrize(
    ("has_filters", "kl_weight", "steps", "rate"),
    [
        (True, "auto", 400, 0.05),
        (True, "auto", 2500, 0.03),
        (True, "auto", 10_000, 0.02),
        (True, 1.0, 10_000, 0.05),
        (False, "auto", 10_000, 0.05),
    ],
)
def test_a_long_tempered_run_of_convolutions_takes_shorter_steps(
    has_filters, kl_weight, steps, rate
):
    def stop(_, row):
        rates.append(row["lr"])
        raise KeyboardInterrupt

    rates = []
    first = torch.nn.Conv1d(1, 2, 3) if has_filters else torch.nn.Linear(3, 2)
    bnn = pb.BNN(torch.nn.Sequential(first, torch.nn.Flatten()))
    x = torch.randn(100, 1, 3, generator=torch.Generator().manual_seed(0))
    options = {"batch_size": 100, "schedule": "constant", "callback": stop}
    with pytest.raises(KeyboardInterrupt):
        fit(bnn, (x, torch.arange(100) % 2), epochs=steps, kl_weight=kl_weight, **options)
    assert rates == [pytest.approx(rate)]
