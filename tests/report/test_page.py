import base64
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
import torch
from sklearn.metrics import confusion_matrix
from torch import nn

import pyro_pacbnn as pb
from pyro_pacbnn._random import seeded
from pyro_pacbnn.report._audit import column_importances
from pyro_pacbnn.report._measurements import Measurements
from pyro_pacbnn.report.page import write_report

with seeded(0):
    X = torch.randn(200, 4)
    Y, LINEAR = X[:, :3].argmax(1), nn.Linear(4, 3)
NAME = "<b>$x^$\x07猫"


class Page(HTMLParser):
    """What a reader would see: the text, and the text inside the pictures."""

    def __init__(self, path):
        super().__init__()
        self.text, self.tags, self.links = "", set(), []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for key, value in attributes if key in ("src", "href")]

    def handle_data(self, data):
        self.text += data

    @property
    def pictured_text(self):
        images = (base64.b64decode(link.partition(",")[2]) for link in self.links)
        return "".join("".join(ElementTree.fromstring(image).itertext()) for image in images)


def test_a_classifier_s_page_puts_the_proven_first_and_stands_alone(tmp_path):
    bnn = pb.BNN(LINEAR, pb.priors.Gaussian(1.0), pb.likelihoods.Categorical(unknown_label=-1))
    history = pb.fit(bnn, (X, Y), epochs=10, lr=0.1, progress=False)
    certificate = pb.certify(bnn, (X, Y), passes=5)
    test = X[:40], torch.cat([Y[:39], torch.tensor([-1])])
    write_report(
        tmp_path / "report.html",
        title=NAME,
        bnn=bnn,
        certificate=certificate,
        estimate=pb.gradient_bound(bnn, (X, Y), draws=3),
        history=history,
        test=test,
        class_names=[NAME] * 3,
        image_shape=(2, 2),
        notes=["<script>a note</script>", "caf\udce9.csv"],
    )
    page = Page(tmp_path / "report.html")
    in_order = [certificate.statement, *certificate.assumptions, "not guaranteed", "The bounds"]
    positions = [page.text.index(part) for part in in_order]
    assert positions == sorted(positions)
    error = pb.evaluate(bnn, test).query("predictor == 'gibbs' and metric == 'error'").value.item()
    assert f"comes to {error:.1%}" in page.text
    assert "2.5% of the examples are of a class that the model does not know" in page.text
    assert len(page.links) == 10
    assert all(link.startswith("data:image/svg+xml") for link in page.links)
    assert not page.tags & {"b", "script", "link"}
    assert NAME in page.text
    assert "guess: <b>$x^$ 猫" in page.pictured_text


def test_a_vacuous_certificate_of_a_regression_says_so(tmp_path):
    with seeded(0):
        bnn = pb.BNN(nn.Linear(4, 1), likelihood=pb.likelihoods.Gaussian())
    certificate = pb.certify(bnn, (X, 9 + X[:, 0]), loss=pb.losses.Tolerance(0.1), passes=1)
    path = tmp_path / "report.html"
    write_report(path, title="", bnn=bnn, certificate=certificate, test=(X, Y), target_name=NAME)
    page = Page(path)
    assert "too weak to use" in page.text
    assert "Interval coverage" in page.text
    assert "observed <b>$x^$ 猫" in page.pictured_text


def test_a_point_estimate_s_page_promises_nothing(tmp_path):
    bnn = pb.baselines.maximum_likelihood(LINEAR)
    write_report(tmp_path / "report.html", title="baseline", bnn=bnn)
    assert "nothing on this page is guaranteed" in Page(tmp_path / "report.html").text


def test_two_classes_get_a_threshold_that_can_decline():
    with seeded(0):
        bnn = pb.BNN(nn.Linear(4, 1), likelihood=pb.likelihoods.Bernoulli())
    measured = Measurements.of(bnn, (X, Y == 0), None, None, draws=5, seed=0)
    assert 0 < measured.scores["average", "declined"] < 1
    assert "at least 0.75" in measured.remarks()[0]


@pytest.mark.parametrize(
    ("loss", "predictor"),
    [
        ("zero-one", "draw"),
        ("nll", "gibbs"),
        (pb.losses.Tolerance(1.0), "gibbs"),
        (pb.losses.CappedSquaredError(2.0), "draw"),
    ],
    ids=str,
)
def test_the_figure_beside_a_certificate_is_of_its_own_loss_and_predictor(loss, predictor):
    if isinstance(loss, str):
        bnn, data = pb.BNN(LINEAR), (X, Y)
    else:
        bnn, data = pb.BNN(LINEAR, likelihood=pb.likelihoods.Gaussian()), (X, X[:, :3])
    certificate = pb.certify(bnn, data, loss=loss, predictor=predictor)
    measured = Measurements.of(bnn, data, certificate, 0.5, draws=50, seed=0)
    tolerance = 1e-6 if predictor == "draw" else 0.01
    assert measured.risk == pytest.approx(certificate.empirical_risk, abs=tolerance)


def test_an_auditor_gets_the_claims_the_mistakes_and_the_curves(tmp_path):
    bnn = pb.BNN(LINEAR, pb.priors.Gaussian(1.0))
    pb.fit(bnn, (X, Y), epochs=10, lr=0.1, progress=False)
    names = [NAME, "b", "c"]
    asked = [pb.claims.Recall(NAME), pb.claims.Cost(1 - torch.eye(3))]
    certificate = pb.certify(bnn, (X, Y), claims=asked, classes=names)
    path = tmp_path / "report.html"
    estimate = pb.gradient_bound(bnn, (X, Y), draws=3)
    write_report(path, title="", bnn=bnn, certificate=certificate, estimate=estimate, test=(X, Y))
    page = Page(path)
    recall = certificate.claims[0]
    assert page.text.index(recall.statement) < page.text.index(certificate.statement)
    assert f"Measured: {recall.about(recall.measured)}, on {recall.n}" in page.text
    assert f"ROC curve for “{NAME}”" in page.text and "b" not in page.tags
    html = path.read_text(encoding="utf-8")
    cells = re.findall(
        r"<td[^>]*>(\d+)</td>", html.partition("Confusion")[2].partition("</table")[0]
    )
    predicted = certificate.decide(X).prediction.map(names.index)
    assert list(map(int, cells)) == confusion_matrix(Y, predicted).ravel().tolist()
    assert "gradient bound" not in html.partition('<details id="research">')[0]


def test_the_column_that_a_model_relies_on_matters_most():
    net = nn.Linear(4, 1)
    with torch.no_grad():
        net.weight.copy_(torch.tensor([[1.0, 1.0, 0.5, 0.0]]))
        net.bias.zero_()
        x = torch.randn(4000, 4, generator=torch.Generator().manual_seed(0))
        y = net(x)[:, 0] + x[:, 3]
    predictor = pb.certify(net, (x, y), held_out=True).function.predictor
    columns = {"pair": slice(0, 2), "half": slice(2, 3), "unused": slice(3, 4)}
    # Shuffling adds twice a column's variance, to a squared error of 1.
    found = column_importances(predictor, x, y, columns, seed=0).to_dict()
    assert found == pytest.approx({"pair": 4, "half": 0.5, "unused": 0}, rel=0.1)
