"""Rows in time order: the past trains, spaced later rows count, and a drift is refused."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from scipy.signal import lfilter
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.preprocessing import StandardScaler

import pyro_pacbnn as pb
from pyro_pacbnn.data.subjects import Subjects
from pyro_pacbnn.data.timeline import Timeline, Times
from pyro_pacbnn.stats import series


def process(correlation, rows, seed=0):
    noise = np.random.default_rng(seed).normal(size=rows + 3000)
    return lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], noise)[3000:]


def log(correlation, rows=3000, seed=0):
    """`sign` fails where a hidden process outweighs the reading."""
    reading = process(correlation, rows, seed)
    y = (reading + 0.5 * process(correlation, rows, seed + 1000) > 0).astype(int)
    return pd.DataFrame({"x": reading, "at": pd.date_range("2020", periods=rows, freq="h")}), y


def sign(x):
    return 1 / (1 + np.exp(-3 * np.asarray(x["x"])))


def test_the_spacing_is_that_of_the_closed_form():
    # With rho_k = 0.8^k, 2 (1 + 2 sum rho) is 18.
    values = process(0.8, 200_000)
    assert series.spacing(values - values.mean()) in (18, 19, 20)
    independent = process(0.0, 2000)
    assert series.spacing(independent - independent.mean()) == 1


def test_one_chance_pair_of_rare_failures_is_no_memory():
    failures = np.zeros(1000)
    failures[[10, 11, 300, 500, 800]] = 1
    assert series.spacing(failures - failures.mean()) == 1


def test_the_block_bound_is_students():
    rates = [0.1, 0.14, 0.09, 0.2, 0.12]
    expected = stats.ttest_1samp(rates, 0, alternative="less").confidence_interval(0.95).high
    assert series.block_bound(rates, 0.05) == pytest.approx(expected)


def test_the_bound_is_the_larger_of_the_spaced_count_and_the_blocks():
    x, y = log(0.8)
    certificate = pb.certify(sign, (x, y), held_out=True, time="at")
    wrong = ((x.x > 0) != y).to_numpy()[600:]
    spacing = certificate.spacing
    count = round(certificate.empirical_risk * certificate.n)
    spaced = [wrong[offset::spacing] for offset in range(spacing)]
    assert spacing > 1 and (len(wrong) // spacing <= certificate.n <= len(spaced[0]))
    assert (certificate.n, count) in [(len(rows), rows.sum()) for rows in spaced]
    blocks = wrong.reshape(5, -1).mean(1)
    assert [period.risk for period in certificate.periods] == pytest.approx(blocks)
    by_count = stats.beta.ppf(0.95, count + 1, certificate.n - count)
    by_blocks = blocks.mean() + stats.t.ppf(0.95, 4) * stats.sem(blocks)
    assert certificate.bound == pytest.approx(max(by_count, by_blocks))
    assert f"rows {spacing} or more apart in the order of 'at'" in certificate.statement
    assert "from 2020-01-26 to 2020-05-04 23:00:00" in certificate.statement


def test_it_is_stored_and_verified_whatever_the_order_of_the_file():
    x, y = log(0.8)
    claims = [pb.claims.Recall(1, at_least=0.9), pb.claims.Coverage(0.95)]
    certificate = pb.certify(sign, (x, y), held_out=True, time=x["at"], claims=claims)
    assert all(claim.met for claim in certificate.claims)
    stored = pb.Certificate.from_dict(json.loads(json.dumps(certificate.to_dict())))
    assert stored == certificate
    assert pb.verify(stored, sign, (x[::-1], y[::-1]), time="at")
    with pytest.raises(pb.CertificateError, match="pass time"):
        pb.verify(stored, sign, (x, y))


def test_a_short_record_is_refused_with_the_error_of_each_period():
    x, y = log(0.995, 1500)
    with pytest.raises(pb.TimeOrderError, match=r"memory|remembers") as refusal:
        pb.certify(sign, (x, y), held_out=True, time="at")
    blocks = ((x.x > 0) != y).to_numpy()[300:].reshape(5, -1).mean(1)
    assert refusal.value.periods.risk.tolist() == pytest.approx(blocks)
    assert f"{blocks[0]:.1%} from 2020-01-13 12:00:00" in str(refusal.value)


def test_a_drift_is_refused():
    x, y = log(0.0)
    flips = np.random.default_rng(1).random(3000) < np.linspace(-0.2, 0.25, 3000)
    with pytest.raises(pb.TimeOrderError, match="drifts"):
        pb.certify(sign, (x, y ^ flips), held_out=True, time="row-order")


def test_a_drift_in_one_claim_alone_is_refused():
    x, _ = log(0.0, 6000)
    y = (x.x > 2).to_numpy(int)
    hidden = x.assign(x=x.x.where((y == 0) | (np.arange(6000) < 3600), 0.0))
    noise = np.random.default_rng(2).random(6000) < 0.35
    hidden["x"] = np.where(noise & (y == 0), 3.0, hidden.x) - 2
    with pytest.raises(pb.TimeOrderError, match="the claim recall:1"):
        pb.certify(sign, (hidden, y), held_out=True, time="at", claims=[pb.claims.Recall(1)])


class Recording(LogisticRegression):
    def fit(self, X, y):
        self.rows_ = X.index.to_numpy()
        return super().fit(X, y)


def test_an_estimator_trains_on_the_past_without_the_time():
    x, y = log(0.5)
    order = np.random.default_rng(0).permutation(3000)
    data = x.iloc[order], y[order]
    model = pb.CertifiedClassifier(Recording(), time="at", fraction=0.5).fit(*data)
    assert sorted(model.estimator_.rows_) == [*range(1200)]
    assert model.estimator_.feature_names_in_.tolist() == ["x"]
    assert sum(period.rows for period in model.certificate_.periods) == 1500
    assert len(model.predict(x)) == 3000 and pb.verify(model.certificate_, model, data)


@pytest.mark.parametrize(
    "estimator",
    [
        pb.CertifiedRegressor(LinearRegression(), [pb.claims.Coverage(0.9)], time="at"),
        pb.BNNRegressor(net="linear", epochs=2, time="at"),
        pb.BNNRegressor(net="linear", epochs=2, time="at", preprocess=StandardScaler()),
    ],
)
def test_a_regression_in_time_order(estimator):
    x, _ = log(0.0, 1000)
    model = estimator.fit(x, x.x + 0.3 * process(0.0, 1000, 5))
    assert model.certificate_.time == "at" and len(model.predict(x)) == 1000
    assert pb.verify(model.certificate_, model)


def test_with_subjects_only_later_newcomers_count():
    subject = np.repeat(np.arange(200), 4)
    days = subject + 15 * np.tile(np.arange(4), 200)
    subjects = Subjects.of(subject, 800)
    timeline = Timeline.of(Times.of(days, None, 800), torch.arange(800), 0.5, subjects, 0)
    training = timeline.training_rows.numpy()
    later = timeline.later_rows.numpy()
    assert sorted(subject[later]) == [*range(100, 200)] and subject[training].max() < 80
    assert days[training].max() < days[later].min() and (np.diff(days[later]) >= 0).all()


def test_a_panel_with_no_newcomers_is_refused():
    x, y = log(0.0, 1000)
    x = x.assign(at=np.arange(1000) // 200, patient=np.arange(1000) % 200)
    with pytest.raises(pb.DataError, match="all there from the start"):
        pb.CertifiedClassifier(LogisticRegression(), time="at", group="patient").fit(x, y)


def test_what_cannot_honour_the_time_refuses_it():
    x, y = log(0.0, 300)
    with pytest.raises(pb.CertificateError, match="held_out=True"):
        pb.certify(pb.BNN(torch.nn.Linear(1, 2)), (x[["x"]], y), time=x["at"])
    with pytest.raises(ValueError, match="'method': 'holdout'"):
        pb.BNNClassifier(time="at", options={"method": "pac-bayes"}).fit(x, y)
    with pytest.raises(pb.DataError, match="every row needs a time"):
        pb.BNNClassifier(time="at").fit(x.assign(at=x["at"].shift()), y)


@pytest.mark.parametrize("years", [3, 5])
def test_a_coarse_time_does_not_hide_subjects(years):
    rng = np.random.default_rng(0)
    patient = np.repeat(np.arange(100), 10)
    x = pd.DataFrame(rng.normal(size=(100, 10))[patient] + 0.1 * rng.normal(size=(1000, 10)))
    x = x.add_prefix("x").assign(mrn=patient, year=2018 + patient * years // 100)
    y = rng.integers(2, size=100)[patient]
    model = pb.CertifiedClassifier(LogisticRegression(), time="year")
    with pytest.raises(pb.RelatedRowsError, match="add group='mrn'"):
        model.fit(x, y)
    assert model.set_params(group="mrn").fit(x, y).certificate_.bound > 0.5


MONTHS = pd.Series(pd.date_range("2019", periods=48, freq="MS"))


@pytest.mark.parametrize("as_read", [str, float])
@pytest.mark.parametrize("notation", ["{0:%m.%Y}", "{0:%d%m%Y}", "{0:%m%d%Y}", "{0:%Y}.{0.month}"])
def test_dates_that_would_sort_wrongly_as_numbers_are_refused(notation, as_read):
    with pytest.raises(pb.DataError, match="as numbers they are out of order"):
        Times.of(MONTHS.map(notation.format).map(as_read), None, 48)


@pytest.mark.parametrize(
    "times",
    [
        *(MONTHS.dt.strftime(notation) for notation in ("%Y%m%d", "%Y%m", "%Y.%m", "%y.%m")),
        2019 + np.arange(48) / 10,
        1900 + np.arange(48),
        1.7e9 + 3600 * np.arange(48),
    ],
)
def test_numbers_that_follow_the_time_are_kept(times):
    assert (np.diff(Times.of(times, None, 48).values) > 0).all()


def test_advice_on_times_names_what_the_caller_has():
    with pytest.raises(pb.DataError, match=r"pd.to_datetime\(times, dayfirst=True\)"):
        Times.of(MONTHS.dt.strftime("%d/%m/%Y"), None, 48)
    x = np.column_stack([process(0.9975, 1000, seed) for seed in range(6)])
    y = x[:, 0] > np.median(x[:, 0])
    x[:, 0] = 1.7e9 + 3600 * np.arange(1000)
    with pytest.raises(pb.RelatedRowsError, match="a DataFrame in which column 0 is named"):
        pb.CertifiedClassifier(LogisticRegression()).fit(x, y)


@pytest.mark.parametrize("notation", ["%d/%m/%y", "%d.%m.%y", "%d-%b-%y 10:30"])
def test_years_of_two_digits_are_in_order_or_refused(notation):
    def times(first, last, notation):
        days = pd.Series(pd.to_datetime([f"{year}-03-15" for year in range(first, last + 1)]))
        return Times.of(days.dt.strftime(notation), None, len(days)).values

    for years in [(1998, 2005), (1970, 2024), (1950, 1965)]:
        assert (np.diff(times(*years, notation)) > 0).all()
    for years in [(1960, 1975), (1950, 2024), (1925, 2024)]:
        with pytest.raises(pb.DataError, match="years with four digits"):
            times(*years, notation)
        assert (np.diff(times(*years, notation.replace("%y", "%Y"))) > 0).all()


def test_a_time_with_a_zone_is_stated_without_its_zeros():
    times = Times.of(MONTHS.dt.tz_localize("Europe/Berlin"), None, 48)
    assert times.text(0) == "2019-01-01 00:00:00+0100"


@pytest.mark.parametrize("as_written", [pd.Series, lambda at: at.dt.strftime("%d.%m.%Y")])
def test_a_file_with_the_newest_row_first_is_not_in_row_order(as_written):
    x, y = log(0.0, 500)
    x = x.assign(at=as_written(x["at"]))
    assert pb.certify(sign, (x, y), held_out=True, time="row-order").periods
    with pytest.raises(pb.CertificateError, match="column 'at' run backwards"):
        pb.certify(sign, (x[::-1], y[::-1]), held_out=True, time="row-order")
    with pytest.raises(pb.CertificateError, match="Give time='at' instead"):
        pb.BNNClassifier(time="row-order", drop="at").fit(x[::-1], y[::-1])
