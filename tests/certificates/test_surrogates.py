import pytest
import torch

import pyro_pacbnn as pb

CATEGORICAL = pb.likelihoods.Categorical(unknown_label=-1)


def soft(logits, y, done=1.0, likelihood=CATEGORICAL):
    return pb.losses.ZeroOne().surrogate(likelihood, logits, y, done)


def batch(rows=2000):
    logits = torch.randn(rows, 4, generator=torch.Generator().manual_seed(0))
    return logits + torch.tensor([2.0, 0, 0, 0]), torch.zeros(rows, dtype=torch.long)


def test_it_ends_close_to_the_zero_one_loss():
    logits, y = batch()
    values, wrong = soft(logits, y), logits.argmax(1) != y
    assert torch.equal(values > 0.5, wrong)
    assert values.mean() == pytest.approx(float(wrong.float().mean()), abs=0.01)


@pytest.mark.parametrize("done", [0.0, 0.05, 1.0])
def test_like_that_loss_it_ignores_the_size_and_level_of_the_logits(done):
    logits, y = batch(50)
    torch.testing.assert_close(
        soft(0.01 * logits + 0.1, y, done), soft(logits, y, done), atol=1e-3, rtol=0
    )


def test_a_confident_mistake_has_a_gradient_at_the_start_only():
    logits, y = batch(50)
    logits[0] = torch.tensor([-3.0, 3, 0, 0])
    logits.requires_grad_()
    first, last = (torch.autograd.grad(soft(logits, y, done)[0], logits)[0] for done in (0, 1))
    assert first[0, 0] < -1
    assert last[0, 0].abs() < 1e-6


def test_an_unknown_label_is_a_mistake_and_equal_logits_are_finite():
    logits = torch.zeros(10, 3, requires_grad=True)
    values = soft(logits, torch.tensor([-1] + [0] * 9))
    values.sum().backward()
    assert values.tolist() == pytest.approx([1] + [0.5] * 9)
    assert logits.grad.isfinite().all()


def test_a_single_binary_example_has_a_gradient():
    logit = torch.tensor([[-0.5]], requires_grad=True)
    soft(logit, torch.tensor([1]), 0.0, pb.likelihoods.Bernoulli()).sum().backward()
    assert logit.grad < -1


def test_default_training_learns_every_class_of_a_small_data_set():
    x, y = pb.load_dataset("digits").train
    bnn = pb.BNN(pb.nets.mlp(64, 10), pb.priors.Gaussian(0.1, loc="init"))
    pb.fit(bnn, (x, y), objective="certificate", epochs=20, progress=False)
    right = pb.predict(bnn, x).labels == y
    assert min(right[y == digit].float().mean() for digit in range(10)) > 0.5
    assert pb.certify(bnn, (x, y), passes=10).bound < 0.75


@pytest.mark.parametrize(
    ("parent", "arguments"),
    [
        (pb.losses.ClippedSquaredError, (-2, 2)),
        (pb.losses.Bounded, (lambda outputs, y: (outputs[:, 0] - y).abs(), 0, 4)),
    ],
)
def test_training_follows_the_values_of_a_subclass(parent, arguments):
    class Halved(parent):
        def __call__(self, *given):
            return super().__call__(*given) / 2

    given = pb.likelihoods.Gaussian(), torch.zeros(2, 1), torch.ones(2)
    assert parent(*arguments).unchecked(*given).tolist() == [1.0, 1.0]
    assert Halved(*arguments).unchecked(*given).tolist() == [0.5, 0.5]
