"""Each faster way to measure a risk gives what the plain definition gives, or is refused."""

import copy
import dataclasses
import math
import random

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import pyro_pacbnn as pb
from tests.support import ARCHITECTURES, Function, architecture, blobs, built, mlp


def brute_force(bnn, data, repeats):
    """Draw weights, run a copy of the user's network on one example, and compare its label."""
    normals, net, wrong = bnn.posterior(), bnn.network(), 0
    draws = {
        net.get_parameter(name): normal.sample((repeats, len(data[1])))
        for name, normal in normals.items()
    }
    with torch.no_grad():
        for repeat in range(repeats):
            for row, (x, y) in enumerate(zip(*data, strict=True)):
                for parameter, values in draws.items():
                    parameter.copy_(values[repeat, row])
                wrong += int(net(x[None].clone()).argmax() != y)
    return wrong / (repeats * len(data[1]))


class Keep(nn.Module):
    def __init__(self, box):
        super().__init__()
        self.box = box

    def forward(self, x):
        self.box["skip"] = x * 1
        return x


class Gate(Keep):
    def forward(self, x):
        return self.box["skip"].masked_fill_(x < 0, 0)


class Accumulate(Keep):
    def forward(self, x):
        return self.box["skip"].add_(x)


class Previous(nn.Module):
    last = 0.0

    def forward(self, x):
        before, self.last = self.last, x[-1].detach().clone()
        return x + before


class Counter(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x


def skip(kind):
    box = {}
    return [Keep(box), nn.Linear(4, 4), kind(box)]


def tied():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    return [first, nn.Tanh(), second]


def scaled(unit):
    return [Function(lambda x: x * unit), nn.Linear(4, 4, bias=False), Function(lambda x: x / unit)]


SOUND_PARTS = {
    "dense": lambda: [nn.Linear(4, 4), nn.Tanh()],
    "in-place": lambda: [nn.ReLU(inplace=True), Function(lambda x: x.sub_(0.5))],
    "tiny": lambda: scaled(1e-25),
    "huge": lambda: scaled(1e22),
    "gated skip": lambda: skip(Gate),
    "summed skip": lambda: skip(Accumulate),
    "tied": tied,
    "twice": lambda: [layer := nn.Linear(4, 4), nn.Tanh(), layer],
    "counter": lambda: [Counter()],
    "filter": lambda: [nn.Unflatten(1, (1, 4)), nn.Conv1d(1, 1, 1), nn.Flatten()],
    "tokens": lambda: [nn.Unflatten(1, (2, 2)), nn.Linear(2, 2), nn.Flatten()],
}
UNSOUND_PARTS = {
    "centred": lambda: [Function(lambda x: x - x.mean(0))],
    "by the largest": lambda: [Function(lambda x: x / x.abs().max().clamp_min(1e-6))],
    "a few rows": lambda: [Function(lambda x: x - x.mean(0) * (x[:, :1] > x[:, 1:2] + 0.5))],
    "previous": lambda: [Previous()],
}
LAST = torch.arange(3) == 2
ENDINGS = {
    "plain": lambda x: x,
    "offset": lambda x: x + 1e4,
    "offset by row": lambda x: x + 1e3 * x[:, :1],
    "mask": lambda x: x.masked_fill(LAST, -1e9),
    "mask by row": lambda x: x.masked_fill(LAST & (x[:, :1] > 0), -1e9),
    "small": lambda x: x * 1e-12,
    "one large": lambda x: x - 1e7 * LAST * x.square(),
}


@pytest.mark.parametrize("seed", range(48))
def test_a_network_of_awkward_parts_is_refused_or_measured_as_by_brute_force(seed):
    pick = random.Random(seed)
    names = pick.sample(sorted(SOUND_PARTS), 2) + pick.sample(sorted(UNSOUND_PARTS), seed % 3 == 0)
    pick.shuffle(names)
    layers = built(lambda: [m for n in names for m in (SOUND_PARTS | UNSOUND_PARTS)[n]()], seed)
    net = nn.Sequential(*layers, nn.Linear(4, 3), Function(ENDINGS[pick.choice(sorted(ENDINGS))]))
    bnn = pb.BNN(net, pb.priors.Gaussian(1.0), init_scale=pick.choice([0.03, 0.3]))
    x = blobs(40, seed=seed)[0]
    with torch.no_grad():  # Labels that the centre gets right leave the most room to be wrong.
        data = x, torch.cat([copy.deepcopy(net)(row[None].clone()).argmax(1) for row in x])
    try:
        gibbs = pb.certify(bnn, data, passes=300)
        drawn = pb.certify(bnn, data, predictor="draw")
    except pb.CertificateError as error:
        assert "batch-mates" in str(error) and set(names) & set(UNSOUND_PARTS), names
        return
    truth = brute_force(bnn, data, repeats=25)
    error = math.sqrt(max(truth * (1 - truth), 0.01) * (1 / 1000 + 1 / gibbs.draws))
    assert gibbs.empirical_risk == pytest.approx(truth, abs=4 * error), names
    alone = torch.cat([drawn.network(row[None].clone()).argmax(1) for row in x])
    assert drawn.empirical_risk == pytest.approx(float((alone != data[1]).double().mean())), names


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("part", UNSOUND_PARTS)
def test_no_ending_hides_a_dependence_on_other_examples(part, ending):
    net = nn.Sequential(*UNSOUND_PARTS[part](), mlp(), Function(ENDINGS[ending]))
    with pytest.raises(pb.CertificateError, match="batch-mates"):
        pb.certify(pb.BNN(net), blobs(), passes=1)


@pytest.mark.parametrize(
    ("unit", "dtype"), [(1e-23, "float32"), (1e21, "float32"), (1e-200, "float64")]
)
@pytest.mark.parametrize("share", [1.0, 0.05])
def test_inputs_whose_squares_leave_the_range_have_their_true_risk(unit, dtype, share):
    layer = nn.Linear(1, 1, bias=False).to(getattr(torch, dtype))
    nn.init.constant_(layer.weight, 0.5)
    bnn = pb.BNN(layer, pb.priors.Gaussian(1.0), pb.likelihoods.Bernoulli(), init_scale=1.0)
    x = torch.ones(200, 1, dtype=bnn.dtype)
    x[: round(200 * share)] = unit
    certificate = pb.certify(bnn, (x, torch.ones(200)), passes=1000)
    assert certificate.mc_method == "per-example"
    assert certificate.empirical_risk == pytest.approx(0.5 * math.erfc(0.5 / 2**0.5), abs=0.004)


def test_fixed_layers_run_again_where_a_later_one_edits_what_they_kept():
    class Whole(nn.Sequential):
        pass

    risks = []
    for container in (nn.Sequential, Whole):
        net = built(lambda container=container: container(*skip(Gate), nn.Linear(4, 3)))
        risks.append(pb.certify(pb.BNN(net, init_scale=0.3), blobs(1100), passes=9).empirical_risk)
    assert risks[0] == risks[1]


def test_a_fault_that_only_the_measured_batches_show_is_refused():
    net = nn.Sequential(Function(lambda x: x - x.mean(0) * (len(x) > 300)), mlp())
    for options in ({"passes": 1}, {"predictor": "draw"}):
        with pytest.raises(pb.CertificateError, match="batch-mates"):
            pb.certify(pb.BNN(net), blobs(400), **options)


class MeanPool(nn.Module):
    def __init__(self, masks):
        super().__init__()
        self.embed, self.out, self.masks = nn.Embedding(9, 4), nn.Linear(4, 2), masks

    def forward(self, tokens):
        weights = ((tokens > 0) | (not self.masks))[..., None]
        return self.out((self.embed(tokens) * weights).sum(1) / weights.sum(1))


def test_padding_is_certified_only_if_it_is_masked():
    def pad(batch):
        tokens, labels = zip(*batch, strict=True)
        return nn.utils.rnn.pad_sequence(tokens, batch_first=True), torch.tensor(labels)

    rows = [(torch.randint(1, 9, (1 + row % 7,)), row % 2) for row in range(100)]
    loader = DataLoader(rows, 16, collate_fn=pad)
    with pytest.raises(pb.CertificateError, match="padding"):
        pb.certify(pb.BNN(MeanPool(masks=False)), loader, passes=1)
    drawn = pb.certify(pb.BNN(MeanPool(masks=True)), loader, predictor="draw")
    wrong = sum(int(drawn.network(tokens[None]).argmax() != label) for tokens, label in rows)
    assert drawn.empirical_risk == wrong / 100


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize(("offset", "unit"), [(0, 1e-4), (0, 1e4), (1e4, 1), (1, 0)])
def test_ordinary_networks_keep_their_method_on_unscaled_inputs(name, offset, unit):
    net, (x, y) = architecture(name)
    x = x * unit + offset if x.is_floating_point() else x
    assert pb.certify(pb.BNN(net), (x, y), passes=2).mc_method == ARCHITECTURES[name][2]


def test_rounding_in_long_sums_of_large_inputs_is_no_dependence():
    data = 1e4 + torch.randn(300, 784), torch.randint(3, (300,))
    for net in (nn.Linear(784, 3), nn.Sequential(mlp(784, 50), Function(torch.clone))):
        assert pb.certify(pb.BNN(net), data, passes=2).mc_method == "per-example"


def test_networks_that_squeeze_or_renormalise_their_weights_are_certified():
    squeezing = nn.Sequential(mlp(), Function(lambda x: x.squeeze().log_softmax(1)))
    assert pb.certify(pb.BNN(squeezing), blobs(), passes=1).n == 120
    bag = nn.Sequential(nn.Embedding(9, 4, max_norm=1.0), nn.Flatten(), nn.Linear(8, 3))
    data = torch.randint(9, (50, 2)), torch.randint(3, (50,))
    bnn = pb.BNN(bag)
    pb.verify(pb.certify(bnn, data, predictor="draw"), bnn, data)


@dataclasses.dataclass(frozen=True)
class Cost(pb.losses.ZeroOne):
    factor: float

    def __call__(self, likelihood, outputs, targets):
        return self.factor * super().__call__(likelihood, outputs, targets)


def test_a_subclass_of_a_shipped_loss_inherits_no_trust():
    bnn, data = pb.BNN(mlp()), blobs()
    with pytest.raises(pb.CertificateError, match="returned 10, outside"):
        pb.certify(bnn, data, loss=Cost(10), passes=1)
    with pytest.raises(pb.CertificateError, match="no bound"):
        pb.certify(bnn, data, loss=Cost(0.1), predictor="vote")
    tenth, whole = (pb.certify(bnn, data, loss=loss, passes=1) for loss in (Cost(0.1), "zero-one"))
    assert tenth.empirical_risk == pytest.approx(whole.empirical_risk / 10)
    assert "is wrong" not in tenth.statement and "Cost" in tenth.statement
    assert "The loss stays in [0, 1]" in tenth.assumptions[-1]
    pb.verify(tenth, bnn, data, loss=Cost(0.1))


def test_a_loss_may_not_read_the_fitted_noise():
    class InSigmas(pb.losses.Tolerance):
        def __call__(self, likelihood, outputs, targets):
            errors = (likelihood.mean(outputs) - targets).abs()
            return (errors > self.tolerance * likelihood.noise(outputs)).double()

    bnn = pb.BNN(mlp(outputs=1), likelihood=pb.likelihoods.Gaussian("learned"))
    with pytest.raises(pb.CertificateError, match="fitted noise"):
        pb.certify(bnn, blobs(), loss=InSigmas(2.0), passes=1)


def test_noise_does_not_hide_a_dependence_on_the_size_of_the_batch():
    def net(divisor):
        return nn.Sequential(mlp(), Function(lambda x: nn.functional.dropout(x / divisor(x), 0.1)))

    assert pb.certify(pb.BNN(net(lambda x: x.shape[1])), blobs(), passes=1).n == 120
    with pytest.raises(pb.CertificateError, match="batch-mates"):
        pb.certify(pb.BNN(net(len)), blobs(), passes=1)


def test_the_collation_of_a_stream_is_judged_too():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return zip(*blobs(), strict=True)

    def loader(change):
        def collate(batch):
            x, y = torch.utils.data.default_collate(batch)
            return change(x), y

        return DataLoader(Stream(), 32, collate_fn=collate)

    bnn = pb.BNN(mlp())
    pb.fit(bnn, loader(torch.neg), epochs=1, progress=False, device="cpu")
    x, y = blobs()
    assert pb.certify(bnn, loader(torch.neg), passes=1) == pb.certify(bnn, (-x, y), passes=1)
    with pytest.raises(pb.CertificateError, match="batch-mates"):
        pb.certify(bnn, loader(lambda x: x - x.mean(0)), passes=1)


def test_a_squeeze_before_a_single_output_is_no_dependence():
    net = nn.Sequential(Function(torch.squeeze), nn.Linear(4, 1))
    x, y = blobs(classes=2)
    assert pb.certify(pb.BNN(net, likelihood=pb.likelihoods.Bernoulli()), (x, y), passes=1).n == 120
