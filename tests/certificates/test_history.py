"""A model's past decides which rows count, and whether it can be certified at all."""

import copy
import pickle
from dataclasses import fields, replace

import numpy as np
import pyro
import pytest
import torch
from pyro.infer import SVI, Trace_ELBO
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pyro_pacbnn as pb
from pyro_pacbnn.data.examples import as_examples
from pyro_pacbnn.data.named import data_folder
from pyro_pacbnn.data.seen import Seen
from tests.support import blobs, fit, fit_prior, mlp

X, Y = DATA = blobs(400)
OTHER = blobs(400, seed=1)


def refused(cause, bnn, data=DATA):
    with pytest.raises(pb.CertificateError, match=cause):
        pb.certify(bnn, data, passes=1)


@pytest.fixture(scope="module")
def priors():
    return [fit_prior(mlp(), DATA, epochs=1, seed=seed) for seed in (0, 1)]


@pytest.mark.parametrize("name", ["prior", "net", "program", "provenance", "sites", "latents"])
def test_the_parts_that_belong_together_cannot_be_assigned(priors, name):
    bnn, other = (pb.BNN(mlp(), prior) for prior in priors)
    with pytest.raises(AttributeError, match="Build a new BNN"):
        setattr(bnn, name, getattr(other, name))
    with pytest.raises(AttributeError, match="Build a new BNN"):
        delattr(bnn, name)
    assert pb.certify(bnn, DATA, passes=1).n == 200


def test_values_and_rows_of_two_priors_do_not_mix(priors, tmp_path):
    first, second = priors
    edited = copy.deepcopy(first)
    edited.state["0.weight"].copy_(second.state["0.weight"])
    by_hand = type(first)(*(getattr(first, field.name) for field in fields(first)))
    for prior in (
        replace(first, state=second.state),
        replace(by_hand, state=dict(second.state)),
        replace(first, bound_rows=second.bound_rows),
        edited,
    ):
        refused("returned together", pb.BNN(mlp(), prior))
    pb.save(pb.BNN(mlp(), edited), tmp_path)
    loaded = pb.load(tmp_path, mlp())
    for bnn in (loaded, pb.BNN(mlp(), loaded.prior)):
        refused("returned together", bnn)
    wider = replace(first, scales=dict.fromkeys(first.scales, 0.1))
    for prior in (wider, by_hand, pickle.loads(pickle.dumps(first))):
        assert pb.certify(pb.BNN(mlp(), prior), DATA, passes=1).n == 200


def test_editing_a_prior_after_use_changes_nothing(priors, tmp_path):
    bnn = pb.BNN(mlp(), copy.deepcopy(priors[0]))
    before = pb.certify(bnn, DATA, passes=1)
    bnn.prior.bound_rows.copy_(bnn.prior.prior_rows)
    pb.save(bnn, tmp_path)
    for model in (bnn, pb.load(tmp_path, mlp())):
        assert pb.certify(model, DATA, passes=1) == before


def by_fit(data=DATA, **options):
    bnn = pb.baselines.maximum_likelihood(mlp())
    fit(bnn, data, epochs=1, **options)
    return bnn


def by_stock_svi():
    bnn = pb.BNN(mlp())
    svi = SVI(bnn.model, bnn.guide, pyro.optim.Adam({}), Trace_ELBO())
    for x, y in [*DataLoader(TensorDataset(*DATA), 100)] * 2:
        svi.step(x, y, 400)
    return bnn


ROUTES = {
    "fit": by_fit,
    "a loader": lambda: by_fit(DataLoader(TensorDataset(*DATA), 32, shuffle=True)),
    "a few of the rows": lambda: by_fit((X[:30], Y[:30])),
    "other labels": lambda: by_fit((X, (Y + 1) % 3)),
    "early stopping": lambda: by_fit(blobs(seed=2), validation=DATA, patience=1),
    "fit_prior": lambda: pb.BNN(mlp(), fit_prior(mlp(), DATA, epochs=1, seed=5)),
    "stock SVI": by_stock_svi,
}


def on_frozen(trained):
    return nn.Sequential(copy.deepcopy(trained).requires_grad_(False), nn.Linear(3, 3))


@pytest.mark.parametrize("route", ROUTES)
def test_a_network_remembers_its_rows_by_any_route(route, tmp_path):
    source = ROUTES[route]()
    pb.save(source, tmp_path / "source")
    for trained in (source.network(), pb.load(tmp_path / "source", mlp()).network()):
        pretrained = pb.BNN(trained, pb.priors.Gaussian(0.1, "pretrained"))
        refused("state_dict", pretrained)
        refused("fitted on these examples", pretrained, (X[:30], Y[:30]))
        assert pb.certify(pretrained, OTHER, passes=1).n == 400
        prior = fit_prior(on_frozen(trained), DATA, fraction=0.7, epochs=1)
        on_a_clean_copy = pb.BNN(on_frozen(mlp()), prior)
        pb.save(on_a_clean_copy, tmp_path / "reused", overwrite=True)
        for bnn in (on_a_clean_copy, pb.load(tmp_path / "reused", on_frozen(mlp()))):
            refused("fitted on these examples", bnn)


def test_loading_the_state_dict_vouches_for_a_network_and_is_an_assumption():
    vouched = mlp()
    vouched.load_state_dict(by_fit().network().state_dict())
    bnn = pb.BNN(vouched, pb.priors.Gaussian(0.1, "pretrained"))
    assert "pretrained or fixed values" in str(pb.certify(bnn, DATA, passes=1))


def test_only_what_was_trained_remembers():
    first = pb.BNN(on_frozen(mlp()))
    fit(first, DATA, epochs=1)
    again = first.network()
    for prior in (pb.priors.Gaussian(0.1), fit_prior(again, DATA, epochs=1)):
        assert pb.certify(pb.BNN(again, prior), DATA, passes=1).n in (200, 400)


@pytest.mark.parametrize("values", [30, 500, 20_000])
@pytest.mark.parametrize(("trained", "counted"), [(2000, 2000), (200, 5000), (5000, 200)])
def test_repeats_of_a_table_are_told_from_a_leak(values, trained, counted):
    generator = np.random.default_rng(0)
    shares = 1 / np.arange(1, values + 1) ** 0.7

    def sample(n):
        return generator.choice(values, (n, 1), p=shares / shares.sum())

    def seen(x):
        return Seen.of(as_examples((x, x[:, 0] % 2)))

    for _ in range(10):
        assert not seen(sample(trained)).shared_with(seen(sample(counted)))
    if values == 20_000:
        own, leaked = sample(trained), min(trained, counted) // 2
        assert seen(own).shared_with(seen(np.r_[own[:leaked], sample(counted - leaked)])) >= leaked


@pytest.mark.real_data
def test_honest_halves_of_spambase_are_accepted():
    path = data_folder() / "spambase.csv"
    if not path.exists():
        pytest.skip("needs spambase.csv")
    table = torch.tensor(np.loadtxt(path, delimiter=",", skiprows=1))
    for seed in range(20):
        halves = (table[rows] for rows in pb.split_indices(len(table), 0.5, seed))
        first, second = (Seen.of(as_examples((half[:, :-1], half[:, -1]))) for half in halves)
        assert not first.shared_with(second)
        assert first.shared_with(first) == 2300


class Centring(nn.Module):
    """It keeps the mean of its training batches, in one of several places."""

    shared = 0.0

    def __init__(self, place):
        super().__init__()
        self.place, self.out = place, nn.Linear(4, 3)
        self.number, self.late, self.lists, self.array = 0.0, None, {"means": [0.0]}, np.zeros(1)

    def forward(self, x):
        mean = float(x.mean())
        if self.place == "first batch" and self.late is None:
            self.late = x.mean(0)
        elif self.training and self.place == "number":
            self.number = mean
        elif self.training and self.place == "list":
            self.lists["means"].append(mean)
        elif self.training and self.place == "array":
            self.array[0] = mean
        elif self.training and self.place == "class":
            Centring.shared = mean
        self.last_inputs = x.detach()
        kept = self.number + self.lists["means"][-1] + self.array[0] + self.shared
        return self.out(x - kept - (0 if self.late is None else self.late))


@pytest.mark.parametrize("place", ["number", "list", "array", "first batch"])
def test_what_training_keeps_in_a_plain_attribute_is_found(place):
    ours, stock = pb.BNN(Centring(place)), pb.BNN(Centring(place))
    fit(ours, DATA, epochs=1)
    SVI(stock.train().model, stock.guide, pyro.optim.Adam({}), Trace_ELBO()).step(X, Y)
    for bnn in (ours, stock):
        refused("plain attributes", bnn)
    del ours.net.last_inputs
    refused("fitted on these examples", pb.BNN(ours.network()))


def test_what_training_keeps_outside_the_network_is_found(monkeypatch, tmp_path):
    monkeypatch.setattr(Centring, "shared", 0.0)
    bnn = pb.BNN(Centring("class"))
    fit(bnn, DATA, epochs=1)
    pb.save(bnn, tmp_path)
    for model in (bnn, pb.load(tmp_path, Centring("class"))):
        refused("class attribute", model)


def test_changes_by_hand_are_found_and_a_cache_is_no_change():
    tuned, hooked, swapped, harmless = (
        pb.BNN(nn.Sequential(Centring(""), nn.Tanh())) for _ in "1234"
    )
    tuned.net[0].number = 1.0
    hooked.net.register_forward_hook(
        lambda _, inputs, outputs: outputs + (inputs[0] == X[7])[:, :3]
    )
    swapped.net[1] = nn.ReLU()
    for bnn in (tuned, hooked, swapped):
        refused("plain attributes", bnn)
    fit(harmless, DATA, epochs=1)
    assert pb.certify(harmless, DATA, passes=1).n == 400


def as_pretrained(net):
    return pb.BNN(net, pb.priors.Gaussian(0.1, "pretrained"))


def test_a_dataset_that_augments_is_known_by_its_targets():
    class Jittered(TensorDataset):
        def __getitem__(self, row):
            return X[row] + 0.1 * torch.randn(4), Y[row]

    network = by_fit(Jittered(*DATA)).network()
    refused("changes its inputs at random", as_pretrained(network), OTHER)
    with pytest.raises(pb.CertificateError, match="fitted on these examples"):
        pb.certify(network, DATA, held_out=True)
    assert pb.certify(network, OTHER, held_out=True).n == 400


def test_a_loop_on_the_forward_pass_counts_and_a_prediction_does_not():
    trained, used = pb.BNN(mlp()), pb.BNN(mlp())
    nn.functional.cross_entropy(trained(X), Y).backward()
    used(X)
    refused("fitted on these examples", as_pretrained(trained.network()))
    assert pb.certify(as_pretrained(used.network()), DATA, passes=1).n == 400


def test_the_same_small_sample_is_no_chance():
    mostly_one_row = X[[0] * 100 + [*range(1, 6)]], Y[[0] * 100 + [*range(1, 6)]]
    for data in (mostly_one_row, (X[:5], Y[:5])):
        refused("fitted on these examples", as_pretrained(by_fit(data).network()), data)


@pytest.mark.parametrize("is_added", [True, False])
def test_weight_norm_does_not_wash_a_network(is_added):
    weight_norm, layer = nn.utils.parametrizations.weight_norm, nn.Linear(4, 3, bias=False)
    bnn = pb.baselines.maximum_likelihood(layer if is_added else weight_norm(layer))
    fit(bnn, DATA, epochs=1)
    layer = bnn.network()
    weight_norm(layer) if is_added else nn.utils.parametrize.remove_parametrizations(
        layer, "weight"
    )
    refused("fitted on these examples", as_pretrained(layer))


@pytest.mark.parametrize("padding", [0, 7])
def test_padding_does_not_hide_a_row(padding):
    def pad(batch):
        tokens, labels = zip(*batch, strict=True)
        return nn.utils.rnn.pad_sequence(tokens, True, padding), torch.stack(labels)

    rows = [(torch.arange(10 + row, 12 + 2 * row), Y[row]) for row in range(60)]
    loader = DataLoader(rows, 16, collate_fn=pad)
    first = pb.BNN(nn.Sequential(nn.EmbeddingBag(200, 3, padding_idx=padding)))
    fit(first, loader, epochs=1)
    refused(
        "fitted on these", as_pretrained(first.network()), DataLoader(rows[:20], 16, collate_fn=pad)
    )
