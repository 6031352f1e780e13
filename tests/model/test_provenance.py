"""A BNN's past: who shares it, what may change it, and what survives a copy."""

import copy
import pickle
from dataclasses import fields

import pytest
import torch
from torch import nn

import pyro_pacbnn as pb
from pyro_pacbnn.data.examples import as_examples
from pyro_pacbnn.data.seen import Seen
from pyro_pacbnn.model.provenance import marks
from pyro_pacbnn.model.provenance.record import Record
from tests.support import blobs, fit, mlp, with_latent_gain

X, Y = DATA = blobs(40)
ROWS = Seen.of(as_examples(DATA))


def pickled(bnn):
    return pickle.loads(pickle.dumps(bnn))


def has_learned_the_rows(net):
    return any(seen.shared_with(ROWS) for seen in marks.marks_on(net).get("0.weight", ()))


@pytest.mark.parametrize(
    "name", ["record", "prior", "first_net", *(f.name for f in fields(Record))]
)
def test_no_part_of_it_can_be_assigned(name):
    provenance = pb.BNN(mlp()).provenance
    with pytest.raises(AttributeError, match="no setter"):
        setattr(provenance, name, getattr(provenance, name))


def test_editing_what_it_hands_out_changes_nothing():
    provenance = pb.BNN(mlp()).provenance
    provenance.digests.clear()
    provenance.fingerprint.clear()
    assert "0.weight" in provenance.digests
    assert "0.weight" in provenance.fingerprint


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_has_the_past_so_far_and_a_future_of_its_own(duplicate):
    bnn = pb.BNN(mlp())
    twin = duplicate(bnn)
    fit(twin, DATA, epochs=1)
    twin.provenance.note_flaw("a reason")
    assert (bnn.provenance.is_trained, bnn.provenance.flaw) == (False, None)
    assert not has_learned_the_rows(bnn.network())

    later = duplicate(twin)
    assert later.provenance.record == twin.provenance.record
    assert has_learned_the_rows(later.network())
    assert later.provenance.first_net[0].weight is later.net[0].weight


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_knows_the_batches_of_a_loop_that_is_under_way(duplicate):
    bnn = pb.BNN(mlp())
    bnn.model(X, Y)
    assert has_learned_the_rows(duplicate(bnn).network())


@pytest.mark.parametrize("view", [pb.BNN.predicting, pb.BNN.as_built, copy.copy])
def test_a_view_does_not_use_up_the_batches_that_the_model_saw(view):
    bnn = pb.BNN(mlp(), likelihood=with_latent_gain)
    bnn.model(X, Y)
    view(bnn).note_training()
    assert has_learned_the_rows(bnn.network())
    assert bnn.provenance.is_trained


def test_the_view_as_built_has_old_attributes_and_leaves_the_model_alone():
    bnn = pb.BNN(nn.Sequential(nn.Linear(4, 3), nn.LeakyReLU(0.1)), likelihood=with_latent_gain)
    bnn(X)
    net = bnn.net
    likelihood = bnn.likelihood
    net[1].negative_slope = 0.5
    likelihood.note = "new"
    view = bnn.as_built()
    assert view.net[1].negative_slope == 0.1
    assert view.net[0].weight is net[0].weight
    assert not hasattr(view.likelihood, "note")
    assert view.is_set_up and bnn.is_set_up
    assert bnn.net is net and bnn.likelihood is likelihood
    changed = bnn.provenance.changed_attributes(net, likelihood)
    assert changed == ["1.negative_slope", "likelihood.note"]


def test_setting_up_a_view_does_not_set_up_the_model():
    bnn = pb.BNN(mlp())
    bnn.as_built().run(bnn.mean_weights(), X)
    assert not bnn.is_set_up


def test_a_prior_that_is_a_module_is_no_layer_of_the_model():
    class Wide(nn.Module):
        def forward(self, site):
            return torch.distributions.Normal(0.0, 2.0)

    prior = Wide()
    bnn = pb.BNN(mlp(), prior)
    assert bnn.prior is prior
    assert [name for name, _ in bnn.named_children()] == [
        "net",
        "program",
        "variational",
        "likelihood",
    ]
