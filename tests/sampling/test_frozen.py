import copy
import pickle
import random
from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import pyro_pacbnn as pb
from pyro_pacbnn.data.bundles import bundled
from pyro_pacbnn.sampling import frozen
from pyro_pacbnn.sampling.frozen import FrozenFeatures
from tests.support import blobs, fit

X, Y = DATA = blobs(1200)
RUNS = Counter()


class Body(nn.Linear):
    def forward(self, x):
        RUNS.update(x[:, 0].tolist())
        return super().forward(x).tanh()


class Net(nn.Module):
    def __init__(self, rest=lambda self, h, x: self.head(h)):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.drop = Body(4, 8).requires_grad_(False), nn.Dropout(0.3)
        self.head, self.other, self.rest = nn.Linear(8, 3), nn.Linear(3, 3), rest

    def forward(self, x):
        return self.rest(self, self.body(x), x)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def written_into(self, h, x):
    outputs = h.new_zeros(len(h), 3)
    outputs[:, :2] = self.head(h)[:, :2]
    return outputs


def changed_afterwards(self, h, x):
    first = self.head(h * 1) + h[:, :3]
    return first + h.mul_(2)[:, :3]


def hooked(self, h, x):
    outputs = self.head(h)
    if outputs.requires_grad:
        outputs.register_hook(torch.neg)
    return outputs


SCRIPT = torch.jit.CompilationUnit("""
def swish(h):
    return h * torch.sigmoid(h)

def is_positive(h):
    return h > 0
""")

SPLIT = {
    "plain": lambda self, h, x: self.head(h),
    "dropout": lambda self, h, x: self.other(self.head(self.drop(h)).relu_()),
    "dropout before pooling": lambda self, h, x: self.head(self.drop(h.repeat(1, 2))[:, 4:12]),
    "sizes and constants": lambda self, h, x: self.head(h).view(len(x), -1) * torch.arange(1.0, 4),
    "two features": lambda self, h, x: self.head(h).chunk(1, 1)[0] + x[:, :3],
    "a frozen layer after": lambda self, h, x: (
        self.head(h @ self.head.weight.T @ self.head.weight) + self.body.bias[:3]
    ),
    "a feature changed afterwards": changed_afterwards,
}
UNSPLIT = {
    "a branch on the outputs": lambda s, h, x: o if (o := s.head(h)).sum() > 0 else -o,
    "a custom gradient": lambda self, h, x: Reverse.apply(self.head(h)),
    "batch statistics": lambda self, h, x: self.head(h - h.mean(0)),
    "noise": lambda self, h, x: self.head(h + torch.randn_like(h)),
    "written into a fixed tensor": written_into,
    "TorchScript": lambda self, h, x: self.other(SCRIPT.swish(self.head(h))),
    "a mask from TorchScript": lambda s, h, x: s.head(h) * SCRIPT.is_positive(s.head(h)),
    "vmap": lambda self, h, x: self.other(torch.vmap(torch.tanh)(self.head(h))),
    "another name for a result": lambda s, h, x: s.head(h) + torch.autograd.Variable(s.head(h)),
    "a gradient hook": hooked,
    "Python's own noise": lambda self, h, x: self.head(h) * (1 + (random.random() < 0.3)),
}
BY_BATCH = {"a branch on the batch": lambda s, h, x: s.head(h) * (2 if len(x) > 50 else 1)}


@pytest.mark.parametrize("name", SPLIT | UNSPLIT | BY_BATCH)
def test_training_and_prediction_equal_those_without_the_shortcut(name, monkeypatch):
    def results():
        bnn = pb.BNN(
            Net((SPLIT | UNSPLIT | BY_BATCH)[name]),
            {"head.*": pb.priors.Gaussian(1.0)} | {"*": None},
        )
        history = fit(bnn, DATA, validation=DATA, epochs=1)
        is_split = FrozenFeatures.open(bnn, X) is not None
        return is_split, history.drop(columns="seconds").to_numpy(), pb.predict(bnn, X).probs

    is_split, *fast = results()
    monkeypatch.setattr(frozen, "record", lambda *_: None)
    _, history, probs = results()
    assert is_split == (name not in UNSPLIT)
    assert fast[0] == pytest.approx(history, rel=1e-3)
    assert torch.allclose(fast[1], probs, atol=1e-4)


@pytest.mark.parametrize("data", [DATA, TensorDataset(X, Y)])
@pytest.mark.parametrize(
    "options", [{}, {"mc_method": "shared-betting"}, {"predictor": "ensemble", "members": 5}]
)
def test_the_body_runs_once_for_each_example_but_those_that_check_it(data, options):
    RUNS.clear()
    bnn = pb.BNN(Net(SPLIT["dropout"]))
    fit(bnn, data, epochs=3)
    certificate = pb.certify(bnn, data, passes=5, **options)
    # One fixed function is also tried on 10 rows alone and on 64 in other company.
    checked = 256 + (74 if options.get("members") else 0)
    assert sum(count == 1 for count in RUNS.values()) > 1200 - checked - 30
    RUNS.clear()
    pb.predict(bnn, X)
    assert max(RUNS.values()) == 1
    if options.get("members"):
        RUNS.clear()
        outputs = certificate.network(X)
        assert max(RUNS.values()) == 1
        plain = torch.stack([member(X).softmax(1) for member in certificate.network.members])
        assert torch.allclose(outputs.exp(), plain.mean(0), atol=1e-5)
        assert certificate.empirical_risk == pytest.approx((outputs.argmax(1) != Y).float().mean())
        assert len({id(member.body.weight) for member in certificate.network.members}) == 1


def test_a_full_table_costs_time_and_changes_nothing(monkeypatch):
    bnn = pb.BNN(Net())
    expected = pb.certify(copy.deepcopy(bnn), DATA, passes=2)
    monkeypatch.setattr(frozen, "MOST_BYTES", 400 * (150 + 32))
    assert pb.certify(bnn, DATA, passes=2).bound == pytest.approx(expected.bound)
    assert 256 <= len(frozen._TABLES[bnn.net].columns[0]) <= 400


@pytest.mark.parametrize("route", ["tensor", "attribute", "table"])
def test_features_from_another_state_reach_no_certificate(route):
    net = Net(lambda self, h, x: self.head(h * self.factor))
    net.factor = 1.0
    bnn = pb.BNN(net)
    fit(bnn, DATA, epochs=1)
    expected = pb.certify(copy.deepcopy(bnn), DATA, predictor="draw")
    del frozen._TABLES[bnn.net]
    for _ in range(2):  # Changed while the table is filled, and changed back.
        if route == "tensor":
            bnn.net.body.weight.data.neg_()
        elif route == "attribute":
            bnn.net.factor *= -1
        if bnn.net not in frozen._TABLES:
            FrozenFeatures.open(bnn, X).places(X)
    if route == "table":
        frozen._TABLES[bnn.net].columns[0].neg_()
    assert pb.certify(bnn, DATA, predictor="draw").empirical_risk == expected.empirical_risk


def test_a_pickle_holds_nothing_of_the_table():
    net = nn.Sequential(nn.Linear(4, 100).requires_grad_(False), nn.Linear(100, 3))
    bnn = pb.BNN(net)
    fit(bnn, DATA, epochs=1)
    assert len(pickle.dumps(bnn)) < frozen._TABLES[bnn.net].columns[0].nbytes / 4


@pytest.mark.parametrize("name", ["plain", "TorchScript", "vmap", "another name for a result"])
def test_an_ensemble_predicts_as_its_members_do(name):
    bnn = pb.BNN(Net((SPLIT | UNSPLIT)[name]), init_scale=0.3)
    ensemble = pb.certify(bnn, blobs(50), members=3).network
    each = torch.stack([member(X) for member in ensemble.members])
    assert torch.allclose(ensemble.predictions(X), each, atol=1e-5)


def test_only_tokens_lose_their_padding_in_the_table():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.head = nn.Embedding(9, 4).requires_grad_(False), nn.Linear(8, 2)

        def forward(self, input_ids, attention_mask, other_ids):
            text = (self.words(input_ids) * attention_mask[..., None]).sum(1)
            return self.head(torch.cat([text, self.words(other_ids).amax(1)], 1))

    ids = torch.tensor([1, 2, 0, 0, 0]).expand(40, 5)
    other = torch.cat([ids[:, :2], torch.randint(9, (40, 3))], 1)
    x = bundled([ids, (ids > 0).long(), other], ["input_ids", "attention_mask", "other_ids"])
    bnn = pb.BNN(Mixed(), None)
    plain, table = bnn.run({}, x), FrozenFeatures.open(bnn, x)
    assert table.table.ignores_padding
    assert torch.allclose(bnn.run({}, table(x)), plain, atol=1e-5)
