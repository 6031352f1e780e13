"""What each process of `test_processes.py` runs. It stores its results under its rank."""

import os
import sys
import warnings
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import pyro_pacbnn as pb
from pyro_pacbnn.workflow import embedding
from tests.support import blobs, fit, fit_prior, mlp, normalised_mlp

RANK, SIZE = (int(os.environ.get(name, value)) for name, value in (("RANK", 0), ("WORLD_SIZE", 1)))
X, Y = DATA = blobs(2201)  # Odd, so that the usual sampler pads.


def loader(size=64):
    dataset = TensorDataset(X, Y)
    sampler = DistributedSampler(dataset, SIZE, RANK) if SIZE > 1 else None
    return DataLoader(dataset, size // SIZE, sampler=sampler)


def without_noise():
    """Scales so small, and so slow, that only the order of the examples is random."""
    torch.manual_seed(RANK)  # Each builds a network of its own, and all must take the first.
    bnn = pb.BNN(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)), init_scale=1e-8)
    history = fit(bnn, DATA, epochs=2, batch_size=157, optimizer="sgd", lr=0.1, validation=DATA)
    return bnn.variational.loc.detach(), history[["loss", "error", "validation_nll"]].to_numpy()


def counts():
    rows, net = [], mlp()
    net.register_forward_hook(lambda _, x, __: rows.append(len(x[0])))
    bnn = pb.BNN(net, pb.priors.Gaussian(0.3, "pretrained"))
    claims = [pb.claims.Recall(1, at_least=0.5), pb.claims.GroupError(torch.arange(len(Y)) % 3)]
    ensemble = pb.certify(bnn, loader(), claims=claims, members=1)
    batches = [size for size in rows if size in (512, len(Y) % 512)]
    others = [
        pb.certify(bnn, DATA, passes=2, **options)
        for options in ({"predictor": "draw"}, {}, {"mc_method": "shared-betting"})
    ]
    pb.save(bnn, "saved")
    for certificate in others:
        pb.verify(certificate, pb.load("saved", net), DATA)
    return [c.to_dict() for c in (ensemble, *others)], batches


def noise():
    """Every example is the same, so equal draws in two processes would give equal outputs."""
    outputs, net = [], nn.Linear(4, 3)
    net.register_forward_hook(lambda _, x, y: outputs.append(y.detach().clone()))
    bnn, data = pb.BNN(net), (torch.ones(2048, 4), torch.zeros(2048).long())
    found = []
    for call in (
        lambda: fit(bnn, data, epochs=1, batch_size=2048),
        lambda: pb.certify(bnn, data, passes=1),
        lambda: pb.certify(bnn, data, passes=1, mc_method="shared-kl"),
    ):
        outputs.clear()
        call()
        found.append(next(y[0] for y in outputs if len(y) in (98, 1024)))
    return found


def resumed():
    def stop(_, row):
        if row["epoch"] == 2:
            raise KeyboardInterrupt

    whole, broken, again = (pb.BNN(normalised_mlp()) for _ in range(3))
    fit(whole, loader(400), epochs=3)
    try:
        fit(broken, loader(400), epochs=3, checkpoint="fit.safetensors", callback=stop)
    except KeyboardInterrupt:
        fit(again, loader(400), epochs=3, checkpoint="fit.safetensors", resume=True)
    return whole.state_dict(), again.state_dict()


def a_split_prior():
    prior = fit_prior(normalised_mlp(), loader(), bayesian=True, epochs=2)
    return pb.certify(pb.BNN(normalised_mlp(), prior), loader(), members=2).to_dict()


def disagreement():
    with warnings.catch_warnings(record=True) as caught:
        certificate = pb.certify(pb.BNN(mlp()), blobs(100 + RANK), passes=1)
    return certificate.n, [str(warning.message) for warning in caught]


def hidden_differences():
    class Picks(nn.Linear):
        def forward(self, x):
            return super().forward(x[:, self.columns])

    torch.manual_seed(0)
    net = Picks(2, 3)
    net.columns = [RANK, 3]
    shard = DataLoader(TensorDataset(X[:300] + RANK, Y[:300]), 64)
    with warnings.catch_warnings(record=True) as caught:
        pb.certify(pb.BNN(net), blobs(100), passes=1)
        fit(pb.BNN(net), blobs(100), epochs=1)
        fit(pb.BNN(mlp()), shard, epochs=1)
    return [str(warning.message) for warning in caught]


def one_bad_batch():
    class Fragile(nn.Linear):
        def forward(self, x):
            return super().forward(x) / (RANK == 0 or len(x) != 512)

    torch.manual_seed(0)
    try:
        pb.certify(pb.BNN(Fragile(4, 3)), DATA, predictor="draw")
    except pb.CertificateError as error:
        return str(error)


def features():
    class Backbone:
        checksum, width, is_earlier = "0" * 64, 1, False

        def sample_outputs(self):
            return torch.ones(1)

    def computed(_, items):
        done.extend(items)
        yield range(len(items)), torch.tensor([[float(item)] for item in items])

    done, items = [], [*"1234567", "1"]
    embedding._computed = computed
    found = embedding.embed(Backbone(), items, [*map(embedding.item_key, items)], keep=True)
    return found.flatten().tolist(), done


if __name__ == "__main__":
    warnings.simplefilter("ignore", pb.TrainingWarning)
    results = {name: globals()[name]() for name in sys.argv[1:]}
    torch.save(results, Path(f"{RANK}.pt"))
