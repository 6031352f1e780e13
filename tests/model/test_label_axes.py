"""`class_axis` and `ignore_label`, against torch's cross-entropy and plain loops."""

import pyro
import pytest
import torch
from torch import nn
from torch.nn import functional

import pyro_pacbnn as pb
from pyro_pacbnn.report.page import write_report
from tests.support import fit

Categorical = pb.likelihoods.Categorical


def segmentation():
    images = torch.randn(90, 3, 2, 4)
    masks = (images + 0.5 * torch.randn_like(images)).argmax(1)
    masks[torch.rand(masks.shape) < torch.rand(90, 1, 1)] = 255
    masks[:10] = 255
    return images, masks


def model(data):
    net, likelihood = nn.Conv2d(3, 3, 1), Categorical(class_axis=1, ignore_label=255)
    prior = pb.fit_prior(net, data, likelihood=likelihood, lr=0.1, epochs=30, progress=False)
    return pb.BNN(net, prior)


def share_wrong(labels, masks):
    rows = [(p != y)[y != 255] for p, y in zip(labels, masks, strict=True)]
    shares = [float(row.float().mean()) for row in rows if len(row)]
    return sum(shares) / len(shares), len(shares)


def test_the_likelihood_is_torchs_cross_entropy():
    outputs, y = segmentation()
    likelihood = Categorical(class_axis=1, ignore_label=255)
    expected = functional.cross_entropy(outputs, y, ignore_index=255, reduction="none").sum((1, 2))
    assert torch.allclose(-likelihood.log_prob(outputs, y), expected, atol=1e-5)
    trace = pyro.poutine.trace(likelihood.observe).get_trace(outputs, y)
    assert float(trace.log_prob_sum()) == pytest.approx(-float(expected.sum()), rel=1e-5)


@pytest.mark.parametrize("predictor", ["draw", "ensemble"])
def test_a_bound_counts_each_labelled_image_once(predictor, tmp_path):
    images, masks = data = segmentation()
    bnn, rows = model(data), pb.split_indices(90, 0.5, 0)[1]
    certificate = pb.certify(bnn, data, predictor=predictor)
    risk, n = share_wrong(certificate.network(images[rows]).argmax(1), masks[rows])
    assert (certificate.empirical_risk, certificate.n) == (pytest.approx(risk), n) and n < 45
    assert "Each example weighs the same" in certificate.statement
    constants = (share_wrong(torch.full_like(masks[rows], c), masks[rows])[0] for c in range(3))
    assert risk < certificate.trivial_risk <= min(constants) + 1e-9
    pb.save(bnn, tmp_path)
    assert pb.verify(certificate, pb.load(tmp_path, nn.Conv2d(3, 3, 1)), data)
    write_report(tmp_path / "page.html", title="", bnn=bnn, certificate=certificate, test=data)


@pytest.mark.parametrize(
    "options",
    [
        {"predictor": "vote"},
        {"predictor": "tandem-vote"},
        {"predictor": "average"},
        {"loss": "nll"},
        {"loss": "nll", "predictor": "ensemble"},
    ],
)
def test_more_padding_changes_no_bound(options):
    tokens = torch.randint(1, 9, (60, 3))
    bnn = pb.BNN(nn.Embedding(9, 3), init_scale=1e-6, likelihood=Categorical(ignore_label=-100))
    tags = (tokens + (torch.rand(60, 3) < 0.2)) % 3
    padded = functional.pad(tokens, (0, 4, 0, 20)), functional.pad(tags, (0, 4, 0, 20), value=-100)
    found = [pb.certify(bnn, data, passes=1, **options) for data in ((tokens, tags), padded)]
    for name in ("n", "empirical_risk", "trivial_risk"):
        assert getattr(found[1], name) == pytest.approx(getattr(found[0], name), rel=1e-4)
    tables = [pb.evaluate(bnn, data, threshold=0.5) for data in ((tokens, tags), padded)]
    assert [*tables[1].value] == pytest.approx([*tables[0].value], abs=1e-4, nan_ok=True)
    scores = pb.to_arviz(bnn, padded, draws=2)["log_likelihood"]["y"].values
    assert -scores.mean() == pytest.approx(tables[0].query("metric == 'nll'").value.iloc[0], 1e-3)


def test_evaluate_and_the_history_measure_what_is_certified():
    images, masks = data = segmentation()
    bnn = model(data)
    labels = pb.predict(bnn, images).labels
    error = pb.evaluate(bnn, data).query("predictor == 'average' and metric == 'error'").value
    assert labels.shape == masks.shape
    assert error.item() == pytest.approx(share_wrong(labels, masks)[0])
    assert fit(bnn, data, lr=1e-9, epochs=1).error.iloc[-1] == pytest.approx(error.item(), abs=0.02)


def test_an_unknown_label_is_an_error_where_an_ignored_one_is_nothing():
    net = nn.Embedding.from_pretrained(9 * torch.eye(2))
    bnn = pb.BNN(net, None, Categorical(ignore_label=-100, unknown_label=-1))
    x, y = torch.tensor([0, 1] * 20), torch.tensor([0, 1, -1, -100] * 10)
    certificate = pb.certify(bnn, (x, y), claims=[pb.claims.Recall(0)])
    assert (certificate.n, certificate.empirical_risk) == (30, pytest.approx(1 / 3))
    assert pb.evaluate(bnn, (x, y)).value[0] == pytest.approx(1 / 3)
    with pytest.raises(pb.CertificateError, match="every label"):
        pb.certify(bnn, (x, torch.full_like(y, -100)))


def test_the_refusals_name_the_option():
    images, masks = segmentation()
    with pytest.raises(pb.DataError, match=r"class_axis=1\)"):
        fit(pb.BNN(nn.Conv2d(3, 3, 1)), (images, masks), epochs=1)
    with pytest.raises(pb.DataError, match=r"ignore_label=255\)"):
        fit(
            pb.BNN(nn.Conv2d(3, 3, 1), likelihood=Categorical(class_axis=1)),
            (images, masks),
            epochs=1,
        )
    for options in ({"class_axis": 0}, {"ignore_label": -1, "unknown_label": -1}):
        with pytest.raises(ValueError, match=next(iter(options))):
            Categorical(**options)
