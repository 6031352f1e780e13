"""Small problems, networks and priors that many tests share."""

from dataclasses import fields, replace
from functools import partial

import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoLowRankMultivariateNormal
from pyro.nn import PyroModule, PyroSample
from scipy import stats
from torch import nn

import pyro_pacbnn as pb

fit = partial(pb.fit, progress=False, device="cpu")
fit_prior = partial(pb.fit_prior, progress=False, device="cpu")


def blobs(n=120, features=4, classes=3, seed=0):
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(classes, (n,), generator=generator)
    return torch.randn(n, features, generator=generator) + 3 * torch.eye(features)[y], y


def built(factory, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return factory()


def mlp(features=4, hidden=8, outputs=3, seed=0):
    def build():
        return nn.Sequential(nn.Linear(features, hidden), nn.Tanh(), nn.Linear(hidden, outputs))

    return built(build, seed)


def normalised_mlp(**norm):
    def build():
        return nn.Sequential(
            nn.Linear(4, 8), nn.BatchNorm1d(8, **norm), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 3)
        )

    return built(build)


def edited(certificate, **changes):
    """The certificate with other values, wherever they are kept: in it, or in its proof."""
    own = {field.name for field in fields(certificate)}
    proof = replace(certificate.proof, **{n: v for n, v in changes.items() if n not in own})
    return replace(certificate, proof=proof, **{n: v for n, v in changes.items() if n in own})


def with_bound(parts):
    """A certificate whose bounds follow from its other fields, as a forger would make it."""
    proof = parts.proof
    if hasattr(proof, "with_monte_carlo_bound"):
        proof = proof.with_monte_carlo_bound(parts)
    return replace(parts, proof=proof, bound=proof.bound(parts))


def state_of(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def same_state(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def low_rank(model):
    return AutoLowRankMultivariateNormal(model, rank=2)


def layer_scale(site):
    return dist.Normal(0.0, pyro.sample("scale", dist.LogNormal(-1.0, 0.5)))


def shared_scale(site):
    return dist.Normal(0.0, site.shared("scale", dist.Gamma(2.0, 4.0)))


def non_centred(site):
    scale = pyro.sample("scale", dist.LogNormal(-1.0, 0.5))
    return scale * pyro.sample("z", dist.Normal(0.0, 1.0).expand(site.shape))


def torch_mixture(site):
    components = dist.Normal(torch.zeros(2), torch.tensor([1.0, 0.01]))
    return dist.MixtureSameFamily(dist.Categorical(torch.ones(2)), components)


class HandWritten(PyroModule):
    """As Pyro's tutorials write one."""

    def __init__(self, hierarchical=False):
        super().__init__()
        self.hidden = PyroModule[nn.Linear](4, 8)
        self.out = PyroModule[nn.Linear](8, 3)
        for layer in (self.hidden, self.out):
            outputs, inputs = layer.weight.shape
            layer.weight = PyroSample(dist.Normal(0.0, 1.0).expand([outputs, inputs]).to_event(2))
            layer.bias = PyroSample(dist.Normal(0.0, 1.0).expand([outputs]).to_event(1))
        if hierarchical:
            self.scale = PyroSample(dist.LogNormal(0.0, 0.3))
            self.out.weight = PyroSample(
                lambda _: dist.Normal(0.0, self.scale).expand([3, 8]).to_event(2)
            )

    def forward(self, x):
        return self.out(self.hidden(x).tanh())


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.out = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3)
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.out(self.second(self.first(x).tanh()).tanh())


def used_twice():
    layer = nn.Linear(4, 4)
    return nn.Sequential(layer, nn.Tanh(), layer, nn.Tanh(), nn.Linear(4, 3))


class Recurrent(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell, self.out = cell(4, 6, batch_first=True), nn.Linear(6, 3)

    def forward(self, x):
        return self.out(self.cell(x)[0][:, -1])


class Pooled(nn.Module):
    """A body over tokens, their mean, and a head."""

    def __init__(self, body, width):
        super().__init__()
        self.body, self.out = body, nn.Linear(width, 3)

    def forward(self, x):
        return self.out(self.body(x).mean(1))


def odd_cnn():
    return nn.Sequential(
        nn.Conv2d(2, 4, (3, 2), groups=2, dilation=(2, 1), padding=1),
        nn.Tanh(),
        nn.Conv2d(4, 3, 2, stride=2, bias=False),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    )


def transformer():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    return Pooled(nn.TransformerEncoder(layer, 1, enable_nested_tensor=False), 4)


# name: (network, shape of an input, how a certificate draws its weights)
ARCHITECTURES = {
    "mlp": (mlp, (4,), "per-example"),
    "cnn": (odd_cnn, (2, 7, 5), "per-example"),
    "tokens": (lambda: Pooled(nn.Linear(4, 6), 6), (5, 4), "per-example"),
    "batch-norm": (normalised_mlp, (4,), "shared-betting"),
    "lstm": (partial(Recurrent, nn.LSTM), (5, 4), "shared-betting"),
    "gru": (partial(Recurrent, nn.GRU), (5, 4), "shared-betting"),
    "transformer": (transformer, (5, 4), "shared-betting"),
    "embedding": (lambda: Pooled(nn.Embedding(50, 6), 6), (5,), "shared-betting"),
    "tied": (Tied, (4,), "shared-betting"),
    "used-twice": (used_twice, (4,), "shared-betting"),
}


def architecture(name, n=40):
    """The network, and random inputs with random labels."""
    factory, shape, _ = ARCHITECTURES[name]
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(n, *shape, generator=generator)
    if name == "embedding":
        x = torch.randint(50, (n, *shape), generator=generator)
    return built(factory), (x, torch.randint(3, (n,), generator=generator))


def bayesian_linear(inputs, outputs, scale=1.0):
    layer = PyroModule[nn.Linear](inputs, outputs)
    layer.weight = PyroSample(dist.Normal(0.0, scale).expand([outputs, inputs]).to_event(2))
    layer.bias = PyroSample(dist.Normal(0.0, scale).expand([outputs]).to_event(1))
    return layer


class Tutorial(PyroModule):
    """The regression of Pyro's tutorials. `noise` gives its scale."""

    def __init__(self, noise=lambda _: pyro.sample("sigma", dist.Gamma(0.5, 1.0))):
        super().__init__()
        self.hidden, self.out, self.noise = bayesian_linear(2, 5), bayesian_linear(5, 1), noise

    def mean(self, x):
        return self.out(self.hidden(x).tanh()).squeeze(-1)

    def forward(self, x, y=None):
        mean, sigma = self.mean(x), self.noise(self)
        with pyro.plate("rows", len(x)):
            pyro.sample("price", dist.Normal(mean, sigma), obs=y)
        return mean


def line(n=200, noise=0.3, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(n, 2, generator=generator)
    return x, x[:, 0] - 0.5 * x[:, 1] + noise * torch.randn(n, generator=generator)


def counts(n=200, seed=0):
    x, mean = line(n, 0.0, seed)
    return x, torch.poisson(mean.div(2).exp(), torch.Generator().manual_seed(seed))


def with_latent_noise(outputs):
    return dist.StudentT(4.0, outputs, pyro.sample("noise", dist.HalfNormal(1.0)))


def with_latent_gain(outputs):
    return dist.Categorical(logits=outputs * pyro.sample("gain", dist.LogNormal(0.0, 0.3)))


def exact_upper(count, n, level):
    """Clopper and Pearson's bound, from SciPy."""
    return 1.0 if count >= n else stats.beta.isf(level, count + 1, n - count)


def scorer(columns=1):
    """A network whose outputs are its inputs."""
    net = nn.Linear(columns, columns, bias=False)
    nn.init.eye_(net.weight)
    return net


def scored(n=2000, share=0.2, seed=0):
    """The logit of two classes as the one input, and the class."""
    generator = torch.Generator().manual_seed(seed)
    y = (torch.rand(n, generator=generator) < share).long()
    return (torch.randn(n, generator=generator) * 2 + 4 * y - 3)[:, None], y


class FrozenPair(nn.Module):
    """Two inputs, a frozen body and a head."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Linear(4, 6).requires_grad_(False), nn.Linear(6, 3)

    def forward(self, a, b):
        return self.head(self.body(torch.cat([a, b], 1)).tanh())


def weights_are_no_repeats(estimator):
    """The checks of scikit-learn that our estimators must fail."""
    reason = "a repeated row is split and counted, and a weight shapes training alone"
    return {
        f"check_sample_weight_equivalence_on_{kind}_data": reason for kind in ("dense", "sparse")
    }
