"""`pacbnn monitor`, on the folders of both other commands."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pyro_pacbnn as pb


def visits(n, seed, signal=3.0):
    rng = np.random.default_rng(seed)
    is_ill = rng.random(n) < 0.3
    marker = (rng.normal(size=n) + signal * is_ill).round(4)
    columns = {"marker": marker, "ward": rng.choice(["east", "west", ""], n)}
    columns["risk"] = (1 / (1 + np.exp(5 - 3 * marker))).round(4)
    columns["patient"] = [f"P{seed}-{row // 2}" for row in range(n)]
    return pd.DataFrame(columns).assign(state=np.where(is_ill, "ill", "well"))


CLAIMS = "--claim recall:ill=0.8 --claim by:ward:error --claim cost:ill/well=3,well/ill=1"
COMMANDS = {
    "run": "run old.csv --net linear --epochs 30 --lr 0.1 --no-reports",
    "scores": "certify old.csv --scores risk --positive ill",
}


@pytest.mark.parametrize("command", COMMANDS)
def test_from_a_certificate_to_an_alarm(pacbnn, command):
    visits(1600, 0).to_csv("old.csv", index=False)
    pacbnn(f"{COMMANDS[command]} --target state --group patient {CLAIMS} --out model")
    assert "No claim has been tested" in pacbnn("monitor model").stdout

    good = pd.concat([visits(600, 1), visits(1600, 0)[:50]], ignore_index=True)
    good.to_csv("good.csv", index=False)
    pd.concat([visits(1600, 0), good]).to_csv("grown.csv", index=False)
    assert "not the data" in pacbnn.error("monitor model good.csv --data grown.csv")
    said = pacbnn("monitor model good.csv").stdout
    assert "No alarm" in said and "on 300 new rows" in said and "cost is not watched" in said
    certificate = pb.load_certificate("model")
    ours = pb.Monitor(certificate, known_subjects=visits(1600, 0).patient)
    ours.update(good, good.state, groups="patient")
    stored = pb.Monitor(certificate, path="model/monitor")
    pd.testing.assert_frame_equal(stored.table(), ours.table())

    good.iloc[::-1, ::-1].to_csv("again.csv", index=False, sep=";", decimal=",")
    good.assign(note=True).to_parquet("again.parquet")
    for again in ("good.csv", "again.csv", "again.parquet"):
        assert "count once" in pacbnn(f"monitor model {again}").stdout
    assert stored.update(good, good.state, groups="patient").repeats == 1
    visits(100, 2).drop(columns="state").to_csv("unlabelled.csv", index=False)
    assert "are unfamiliar" in pacbnn("monitor model unlabelled.csv").stdout

    visits(600, 3, signal=0.5).to_csv("shifted.csv", index=False)
    assert "ALARM" in pacbnn("monitor model shifted.csv", status=3).stdout
    assert "Alarm in batch 3" in pacbnn("monitor model", status=3).stdout
    assert Path("model/monitor/evidence.png").stat().st_size > 5000
    assert "--false-alarm 0.05" in pacbnn.error("monitor model --false-alarm 0.5")
    assert "No claim" in pacbnn("monitor model --state elsewhere").stdout
    assert "Verified" in pacbnn("verify model").stdout


def test_arrays_are_watched_with_their_targets_or_without(pacbnn):
    for seed, name in enumerate(("old", "new")):
        x = np.random.default_rng(seed).normal(size=(300, 2))
        np.savez(f"{name}.npz", x=x, y=x.sum(1) + 9 * seed)
    np.savez("inputs.npz", x=x + 1)
    pacbnn("run old.npz --net linear --epochs 40 --lr 0.1 --tolerance 1 --no-reports --out model")
    assert "tests no claim" in pacbnn("monitor model inputs.npz").stdout
    assert "measured 100% on 300" in pacbnn("monitor model new.npz", status=3).stdout


def test_an_equal_small_file_of_another_day_is_not_dropped(pacbnn):
    rows = visits(400, 0).assign(said=lambda t: np.where(t.risk > 0.5, "ill", "well"))
    rows.to_csv("old.csv", index=False)
    pacbnn("certify old.csv --target state --scores said --independent --out model")
    rows[:3].to_csv("today.csv", index=False)
    pacbnn("monitor model today.csv")
    assert "count once" in pacbnn("monitor model today.csv").stdout
    os.utime("today.csv", (0, 0))
    assert "--batch NAME" in pacbnn.error("monitor model today.csv")
    assert "on 6 new rows" in pacbnn("monitor model today.csv --batch tuesday").stdout
