"""Whole networks come from Pyro's `Predictive`, a bounded chunk at a time."""

import pytest
import torch
from pyro.infer import Predictive
from scipy import stats
from torch import nn

import pyro_pacbnn as pb
from pyro_pacbnn.sampling import draws
from tests import support
from tests.support import blobs, built, mlp


def test_the_bounds_draw_through_predictive_in_chunks(monkeypatch):
    sizes, forward = [], Predictive.forward
    monkeypatch.setattr(Predictive, "forward", lambda p: sizes.append(p.num_samples) or forward(p))
    monkeypatch.setattr(draws, "_NUMBERS_IN_A_CHUNK", 700)  # Ten of these networks.
    bnn = pb.BNN(mlp())
    certificate = pb.certify(bnn, blobs(), mc_method="shared-kl", passes=12)
    assert certificate.draws == 24 and sizes[-3:] == [10, 10, 4]
    pb.gradient_bound(bnn, blobs(), draws=13)
    assert sizes[-2:] == [10, 3]


@pytest.mark.parametrize("source", ["posterior", "prior"])
@pytest.mark.parametrize("prior", [pb.priors.Gaussian(0.5), support.non_centred])
def test_draws_are_distinct_and_have_the_law_of_stock_predictive(prior, source):
    bnn, x = pb.BNN(nn.Linear(4, 3), prior, init_scale=0.3), blobs(1)[0]
    ours = torch.stack(
        [bnn.run(w, x)[0, 0] for w in draws.weight_draws(bnn, 300, 0, source=source)]
    )
    guide = bnn.guide if source == "posterior" else None
    stock = Predictive(bnn.model, guide=guide, num_samples=300, return_sites=["_RETURN"])
    assert len(ours.unique()) == 300
    assert stats.ks_2samp(ours, built(lambda: stock(x))["_RETURN"][:, 0, 0]).pvalue > 0.001
