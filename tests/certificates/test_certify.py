import dataclasses
import json
import math

import pytest
import torch
from scipy import optimize, special, stats
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import pyro_pacbnn as pb
from pyro_pacbnn.data.split import split_indices
from tests.support import blobs, edited, fit, fit_prior, mlp, with_bound

DATA = blobs(400)


def kl_inverse(r, c):
    def excess(p):
        return special.rel_entr(r, p) + special.rel_entr(1 - r, 1 - p) - c

    return optimize.brentq(excess, r, 1 - 1e-15, xtol=1e-14)


@pytest.fixture(scope="module")
def bnn():
    model = pb.BNN(mlp(), pb.priors.Gaussian(0.5, "init"))
    fit(model, DATA, objective="certificate", epochs=40)
    return model


@pytest.fixture(scope="module")
def split():
    model = pb.BNN(mlp(), fit_prior(mlp(), DATA, fraction=0.25, epochs=60, lr=0.05, seed=3))
    fit(model, DATA, objective="certificate", epochs=2)
    return model


@pytest.mark.parametrize(
    ("predictor", "factor", "kls"),
    [("gibbs", 1, 1), ("vote", 2, 1), ("average", 2, 1), ("tandem-vote", 4, 2)],
)
def test_the_bound_follows_the_formula(split, predictor, factor, kls):
    c = pb.certify(split, DATA, predictor=predictor, delta=0.035, passes=7, choices=20)
    assert (c.n, c.draws, c.delta, c.delta_mc) == (300, 2100, 0.035, pytest.approx(0.01))
    assert c.kl == pb.kl(split).value
    risk = kl_inverse(c.empirical_risk, math.log(100) / 2100)
    complexity = (kls * c.kl + math.log(2 * 20 * math.sqrt(300) / 0.025)) / 300
    assert c.bound == pytest.approx(factor * kl_inverse(risk, complexity), rel=1e-9)


def test_each_predictor_measures_its_own_quantity(bnn):
    x, y = DATA
    probs = pb.predict(bnn, x, draws=1500).draw_probs
    wrong = (probs.argmax(-1) != y).double().mean(0)
    picked = probs[:, torch.arange(400), y]
    for options, expected in [
        ({}, wrong.mean()),
        ({"predictor": "tandem-vote"}, wrong.square().mean()),
        ({"predictor": "tandem-vote", "mc_method": "shared-kl"}, wrong.square().mean()),
        ({"predictor": "average"}, 1 - picked.mean()),
        ({"loss": pb.losses.SmoothedNLL(0.01)}, -(0.97 * picked + 0.01).log().mean()),
    ]:
        measured = pb.certify(bnn, DATA, passes=100, **options).empirical_risk
        assert measured == pytest.approx(float(expected), rel=0.12)


def test_one_drawn_network_is_the_one_that_was_measured(bnn):
    c = pb.certify(bnn, DATA, predictor="draw", candidates=3, choices=2)
    assert type(c.network) is torch.nn.Sequential
    errors = int((c.network(DATA[0]).argmax(1) != DATA[1]).sum())
    priors, ratio = bnn.fixed_priors(), 0.0
    for name, q in bnn.posterior().items():
        w = c.network.get_parameter(name).detach()
        ratio += float((q.log_prob(w) - priors[name].log_prob(w)).sum())
    assert (c.empirical_risk, c.delta_mc, c.draws) == (errors / 400, 0, 3)
    assert c.kl == pytest.approx(ratio, abs=1e-3)
    complexity = (c.kl + math.log(2 * 2 * 3 * 20 / 0.05)) / 400
    assert c.bound == pytest.approx(kl_inverse(errors / 400, complexity), rel=1e-9)


def test_a_short_last_batch_is_padded_and_weighted():
    x, y = blobs(101)
    frozen = pb.BNN(mlp(), init_scale=1e-20)
    errors = int((mlp()(x).argmax(1) != y).sum())
    c = pb.certify(frozen, (x, y), passes=3, mc_method="shared-kl")
    assert (c.draws, c.batch_size, c.empirical_risk) == (6, 51, pytest.approx(errors / 101))
    expected = kl_inverse(errors / 102, math.log(1 / c.delta_mc) / 6) * 102 / 101
    assert c.empirical_risk_bound == pytest.approx(min(1, expected))


def test_the_hold_out_baseline_is_the_exact_binomial_tail(split, bnn):
    x, y = (part[split_indices(400, 0.25, 3)[1]] for part in DATA)
    centre = mlp()
    centre.load_state_dict(split.prior.state)
    errors = int((centre(x).argmax(1) != y).sum())
    holdout = pb.certify(split, DATA, passes=1).holdout_bound
    assert stats.binom.cdf(errors, 300, holdout) == pytest.approx(0.05)
    assert pb.certify(bnn, DATA, passes=1).holdout_bound is None
    assert pb.certify(split, DATA, passes=1, choices=10**5000).holdout_bound == 1


def test_order_dtype_and_container_change_nothing(split, bnn):
    x, y = DATA
    order = torch.randperm(400, generator=torch.Generator().manual_seed(0))
    for model in (split, bnn):
        expected = pb.certify(model, DATA, passes=2)
        for data in [
            (x[order].double().numpy(), y[order].int().numpy()),
            TensorDataset(x, y),
            DataLoader(TensorDataset(x, y), 7, shuffle=True),
        ]:
            assert pb.certify(model, data, passes=2) == expected
        assert pb.certify(model, DATA, passes=2, seed=1) != expected


def test_n_is_what_a_sampler_really_uses(bnn):
    loader = DataLoader(TensorDataset(*DATA), 32, sampler=SubsetRandomSampler(range(0, 400, 2)))
    assert pb.certify(bnn, loader, passes=1).n == 200


def test_true_repeats_in_a_table_are_kept():
    x, y = DATA[0][:5].repeat(40, 1), DATA[1][:5].repeat(40)
    model = pb.BNN(mlp(), fit_prior(mlp(), (x, y), epochs=1))
    assert pb.certify(model, (x, y), passes=1).n == 100
    assert pb.certify(model, (x.repeat(3, 1), y.repeat(3)), passes=1).n == 100


def test_default_passes_give_200_000_draws(bnn):
    assert pb.certify(bnn, DATA).draws == 200_000


def test_the_other_inequalities_are_no_tighter(bnn):
    names = ("kl", "mcallester", "quadratic", "lambda")
    bounds = [pb.certify(bnn, DATA, passes=5, inequality=name).bound for name in names]
    assert bounds[0] == min(bounds) < max(bounds)


@pytest.mark.parametrize(
    ("loss", "by_hand", "limits"),
    [
        (pb.losses.Tolerance(0.7), lambda f, y: ((f - y).abs() > 0.7).double(), (0, 1)),
        (pb.losses.CappedSquaredError(0.5), lambda f, y: (f - y).square().clamp_max(0.5), (0, 0.5)),
        (pb.losses.ClippedSquaredError(0, 2), lambda f, y: (f.clamp(0, 2) - y).square(), (0, 4)),
        (
            pb.losses.Bounded(lambda f, y: (f[:, 0] - y).abs().tanh() - 3, -3, -2),
            lambda f, y: (f - y).abs().tanh() - 3,
            (-3, -2),
        ),
    ],
)
def test_regression_losses_in_their_own_units(loss, by_hand, limits):
    x, y = DATA[0], DATA[1].float()
    model = pb.BNN(
        mlp(outputs=1), pb.priors.Gaussian(0.3, "init"), pb.likelihoods.Gaussian("learned")
    )
    before = pb.certify(model, (x, y), loss=loss, passes=20)
    fit(model, (x, y), objective="certificate", loss=loss, epochs=20)
    assert pb.certify(model, (x, y), loss=loss, passes=20).bound < before.bound
    assert model.likelihood.log_scale < 0
    c = pb.certify(model, (x, y), loss=loss, predictor="draw")
    assert c.empirical_risk == pytest.approx(by_hand(c.network(x)[:, 0], y).mean().item(), rel=1e-5)
    low, high = c.loss_range
    unit = kl_inverse((c.empirical_risk - low) / (high - low), (c.kl + math.log(800)) / 400)
    assert (c.loss_range, c.bound) == (limits, pytest.approx(low + (high - low) * unit))


def test_words_round_against_the_claim_and_admit_a_vacuous_bound(bnn):
    c = pb.certify(bnn, DATA, passes=1, delta=0.035)
    assert "With 96.5% confidence" in c.statement
    assert "at most 12.4% of the time." in dataclasses.replace(c, bound=0.12301).statement
    assert not c.vacuous
    assert "vacuous" in str(dataclasses.replace(c, bound=0.67))
    assert "<b>" not in dataclasses.replace(c, loss="<b>")._repr_html_()
    with pytest.raises(dataclasses.FrozenInstanceError):
        c.bound = 0


@pytest.mark.parametrize(
    "options", [{}, {"mc_method": "shared-betting"}, {"predictor": "draw"}, {"loss": "nll"}]
)
def test_verify_passes_a_stored_certificate_and_catches_each_edit(split, options):
    stored = json.loads(json.dumps(pb.certify(split, DATA, passes=3, **options).to_dict()))
    assert len(pb.verify(pb.Certificate.from_dict(stored), split, DATA)) == 4
    edits = {
        "bound": stored["bound"] * 0.999,
        "empirical_risk": stored["empirical_risk"] * 0.9,
        "kl": stored["kl"] - 0.01,
        "n": 400,
        "draws": stored["draws"] * 2,
        "delta": 0.01,
        "choices": 7,
        "inequality": "quadratic",
        "predictor": "vote",
        "mc_method": "shared-kl",
        "loss_range": [0, 0.5],
        "seed": "none",
    }
    for key, value in edits.items():
        with pytest.raises(pb.CertificateError, match="edited"):
            pb.Certificate.from_dict(stored | {key: value})
        if key not in stored:  # One draw has no Monte Carlo step.
            continue
        # A forger can mend the checksum.
        forged = edited(pb.Certificate.from_dict(stored), **{key: value}).to_dict()
        with pytest.raises(pb.CertificateError):
            pb.verify(pb.Certificate.from_dict(forged), split)


def test_verify_needs_the_data_to_catch_a_consistent_forgery(bnn, split):
    true = pb.certify(bnn, DATA, passes=200)
    for platform in (true.platform, "elsewhere"):
        forged = with_bound(edited(true, empirical_risk=0.0, platform=platform))
        pb.verify(forged, bnn)
        with pytest.raises(pb.CertificateError, match="empirical risk"):
            pb.verify(forged, bnn, DATA)
    elsewhere = edited(true, platform="elsewhere", seed=1)
    assert "Monte Carlo error" in pb.verify(elsewhere, bnn, DATA)[-1]
    with pytest.raises(pb.CertificateError, match="assumptions"):
        pb.verify(edited(true, assumptions=()), bnn, DATA)
    with pytest.raises(pb.CertificateError, match="data is not"):
        pb.verify(true, bnn, blobs(400, seed=1))
    with pytest.raises(pb.CertificateError, match="model is not"):
        pb.verify(true, split)


def test_verify_knows_the_drawn_network_among_equal_candidates():
    untrained = pb.BNN(mlp(), pb.priors.Gaussian(0.5, "init"))
    c = pb.certify(untrained, DATA, predictor="draw", candidates=4)
    pb.verify(c, untrained, DATA)
    predictor = dataclasses.replace(c.function.predictor, drawn=mlp())
    function = dataclasses.replace(c.function, predictor=predictor)
    with pytest.raises(pb.CertificateError, match="not the certified draw"):
        pb.verify(dataclasses.replace(c, function=function), untrained)
