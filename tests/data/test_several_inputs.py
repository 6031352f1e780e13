from types import SimpleNamespace

import pytest
import scipy.sparse
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

import pyro_pacbnn as pb
from pyro_pacbnn.data.examples import as_examples, row_hashes
from tests.support import blobs, fit, mlp

X, Y = blobs()
A, B = X[:, :3], X[:, 3:]


class Two(nn.Module):
    """The network `mlp`, with its input in two parts."""

    def __init__(self):
        super().__init__()
        self.whole = mlp()

    def forward(self, a, b=None):
        return SimpleNamespace(logits=self.whole(torch.cat([a, b], 1)))


ROWS = [{"b": b, "labels": y, "a": a} for a, b, y in zip(A, B, Y, strict=True)]
FORMS = {
    "tuple": ((A, B), Y),
    "flat": (A.numpy(), B.numpy(), Y.numpy()),
    "dict": ({"b": B, "a": A}, Y),
    "dict with labels": {"a": A, "b": B, "labels": Y},
    "dataset": TensorDataset(A, B, Y),
    "loader of dicts": DataLoader(ROWS, 50),
    "nested loader": DataLoader([((a, b), y) for a, b, y in zip(A, B, Y, strict=True)], 2),
}


def trained(net, data):
    prior = pb.fit_prior(net, data, epochs=3, scale=0.02, progress=False)
    return pb.BNN(net, prior)


@pytest.mark.parametrize("form", FORMS)
def test_several_inputs_give_the_results_of_their_concatenation(form, tmp_path):
    data, one = FORMS[form], trained(mlp(), (X, Y))
    two = trained(Two(), data)
    inputs = (A, B) if isinstance(data, tuple) else data
    assert torch.allclose(two.variational.loc, one.variational.loc, atol=1e-6)
    probs = pb.predict(two, inputs).probs
    assert torch.allclose(probs, pb.predict(one, X).probs, atol=1e-5)
    assert pb.evaluate(two, data).value.tolist() == pytest.approx(
        pb.evaluate(one, (X, Y)).value.tolist(), abs=1e-4
    )
    pb.save(two, tmp_path)
    loaded = pb.load(tmp_path, Two())
    assert torch.equal(pb.predict(loaded, inputs).probs, probs)
    for predictor in ("gibbs", "ensemble"):
        certificate = pb.certify(two, data, predictor=predictor, passes=20)
        expected = pb.certify(one, (X, Y), predictor=predictor, passes=20)
        assert certificate.bound == pytest.approx(expected.bound, abs=0.03)
        assert "matches the data" in " ".join(pb.verify(certificate, loaded, data))
    decided = certificate.decide(inputs)
    assert decided.novelty.tolist() == pytest.approx(expected.decide(X).novelty.tolist(), rel=1e-3)
    assert [*decided.prediction] == certificate.network(a=A, b=B).argmax(1).tolist()


def test_the_other_tools_take_several_inputs():
    bnn, data = pb.BNN(Two()), FORMS["dict"]
    seen = []
    fit(bnn, data, validation=data, augment=lambda x: seen.append([*x]) or x, epochs=1)
    assert seen[0] == ["a", "b"]
    assert bnn(A, B).shape == bnn(a=A, b=B).shape == (len(Y), 3)
    assert pb.to_arviz(bnn, data, draws=4)["log_likelihood"]["y"].shape == (1, 4, len(Y))
    assert "ood" in {*pb.evaluate(bnn, data, ood={"a": 9 * A, "b": B}).data}
    assert pb.certify(Two(), data, held_out=True).n == len(Y)
    with pytest.raises(pb.CertificateError, match="has several"):
        pb.gradient_bound(bnn, data)
    with pytest.raises(pb.CertificateError, match="fitted on these examples"):
        pb.certify(bnn.network(), data, held_out=True)


def test_predict_passes_as_many_tensors_as_the_network_takes():
    bnn, ids = pb.BNN(mlp()), torch.arange(len(Y))
    probs = pb.predict(bnn, X).probs
    assert torch.equal(pb.predict(bnn, TensorDataset(X, Y, ids)).probs, probs)
    assert torch.equal(pb.predict(bnn, tuple(X)).probs, probs)  # Its rows, and not 120 inputs.
    with pytest.raises(pb.DataError, match="takes one input, and got two"):
        pb.predict(bnn, (X, Y))
    two = pb.BNN(Two())
    fit(two, (A, B, Y), epochs=1)  # Its second argument is optional, and was given in training.
    assert len(pb.predict(two, TensorDataset(A, B, Y, ids))) == len(Y)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (({"a": A, "c": B}, Y), "takes the inputs a, b, and got a, c"),
        (((A, B[1:]), Y), r"they have \[120, 119\] rows"),
        ({"a": A, "b": B}, 'the key "labels"'),
        (({"a": A, "b": ["text"] * len(Y)}, Y), "inputs 'b' must be"),
        ((scipy.sparse.csr_matrix(X.numpy()), Y), r"dense with \.toarray"),
        (((A.to_sparse(), B), Y), r"dense with \.to_dense"),
    ],
)
def test_inputs_that_do_not_fit(data, message):
    with pytest.raises(pb.DataError, match=message):
        fit(pb.BNN(Two()), data, epochs=1)


def test_a_sparse_embedding_trains_as_a_dense_one():
    data, found = (torch.randint(20, (len(Y), 5)), Y), []
    for sparse in (False, True):
        net = nn.Sequential(nn.EmbeddingBag(20, 4, sparse=sparse), nn.Linear(4, 3))
        found.append(trained(net, data).variational.loc)
    assert torch.equal(*found)


class Pooling(nn.Module):
    def __init__(self, uses_mask):
        super().__init__()
        self.words, self.head, self.uses_mask = nn.Embedding(9, 4), nn.Linear(4, 3), uses_mask

    def forward(self, tokens, mask=None):
        mask = (tokens > 0 if mask is None else mask).float()[..., None]
        vectors = self.words(tokens)
        return self.head(
            (vectors * mask).sum(1) / mask.sum(1) if self.uses_mask else vectors.mean(1)
        )


def sentences(with_mask, side="right", change=lambda tokens: tokens):
    generator = torch.Generator().manual_seed(0)
    rows = [(torch.randint(1, 9, (2 + i // 40,), generator=generator), i % 3) for i in range(600)]

    def collate(batch):
        tokens = change(pad_sequence([t for t, _ in batch], True, padding_side=side))
        labels = torch.tensor([y for _, y in batch])
        return (tokens, tokens > 0, labels) if with_mask else (tokens, labels)

    return DataLoader(rows, 32, shuffle=True, collate_fn=collate), rows


@pytest.mark.parametrize(("with_mask", "side"), [(True, "right"), (True, "left"), (False, "right")])
def test_masked_padding_is_certified_at_the_risk_of_the_examples_alone(with_mask, side):
    loader, rows = sentences(with_mask, side)
    bnn = trained(Pooling(True), loader)
    fit(bnn, loader, objective="certificate", epochs=1)
    certificate = pb.certify(bnn, loader, predictor="draw")
    held = [rows[i] for i in pb.split_indices(600, 0.5, 0)[1]]
    wrong = [int(certificate.network(tokens[None]).argmax()) != y for tokens, y in held]
    assert certificate.empirical_risk == pytest.approx(sum(wrong) / 300)


@pytest.mark.parametrize("with_mask", [True, False])
def test_padding_that_changes_the_answer_is_refused(with_mask):
    with pytest.raises(pb.CertificateError, match="batch-mates"):
        pb.certify(pb.BNN(Pooling(False)), sentences(with_mask)[0], passes=1)
    mixing = sentences(with_mask, change=lambda tokens: tokens.roll(1, 0))[0]
    with pytest.raises(pb.CertificateError, match="may only pad"):
        pb.certify(pb.BNN(Pooling(True)), mixing, passes=1)


def test_targets_of_several_lengths_are_refused_with_the_way_out():
    rows = [torch.ones(1 + i % 3).long() for i in range(30)]
    loader = DataLoader(rows, 8, collate_fn=lambda batch: (pad_sequence(batch, True),) * 2)
    with pytest.raises(pb.DataError, match="to one length"):
        pb.certify(pb.BNN(nn.Embedding(2, 2)), loader)


@pytest.mark.parametrize("pad", [0, 1])
def test_examples_that_were_trained_on_are_known_under_other_padding(pad):
    class Mean(nn.Embedding):
        def forward(self, input_ids, attention_mask):
            return (super().forward(input_ids) * attention_mask[..., None]).sum(1)

    ids, y = torch.randint(2, 50, (60, 5)), torch.arange(60) % 2

    def padded(by):
        mask = nn.functional.pad(torch.ones_like(ids), (0, by))
        return {"input_ids": nn.functional.pad(ids, (0, by), value=pad), "attention_mask": mask}, y

    fit(bnn := pb.BNN(Mean(50, 2), None), padded(3), epochs=1)
    with pytest.raises(pb.CertificateError, match="fitted on these examples"):
        pb.certify(bnn.network(), padded(1), held_out=True)


def test_the_hashes_of_a_padded_loader_ignore_its_order():
    rows = [(torch.randint(1, 9, (3 + (i in (0, 519)),)), i % 2) for i in range(520)]

    def hashes(rows):
        def collate(batch):
            return pad_sequence([x for x, _ in batch], True), torch.tensor([y for _, y in batch])

        return row_hashes(as_examples(DataLoader(rows, 32, collate_fn=collate))).sort().values

    assert torch.equal(hashes(rows), hashes(rows[-1:] + rows[:-1]))


def test_a_network_from_elsewhere_is_certified_with_the_options_of_its_likelihood():
    net, x, y = nn.Conv2d(1, 3, 1), torch.randn(40, 1, 2, 2), torch.randint(3, (40, 2, 2))
    y[:, 0, 0] = -100

    def model(ignored):
        return pb.BNN(net, None, pb.likelihoods.Categorical(class_axis=1, ignore_label=ignored))

    certificate = pb.certify(model(-100), (x, y), held_out=True)
    wrong = (net(x).argmax(1) != y)[y >= 0]
    assert certificate.empirical_risk == pytest.approx(float(wrong.float().mean()))
    assert pb.verify(certificate, model(-100), (x, y))
    with pytest.raises(pb.CertificateError):
        pb.verify(certificate, model(255))
    fit(trained := model(-100), (x, y), epochs=1)
    with pytest.raises(pb.CertificateError, match="fitted on these examples"):
        pb.certify(trained, (x, y), held_out=True)
