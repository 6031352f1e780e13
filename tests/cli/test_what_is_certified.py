"""The claim that the command prints is about the user's file as they understand it."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest


def rewrite(name, change):
    change(pd.read_csv(name)).to_csv(name, index=False)


def test_merged_labels_and_unknown_classes_are_among_the_assumptions(pacbnn):
    rewrite("fruit.csv", lambda f: f.assign(fruit=f.fruit.mask(f.index >= 90, "Melon")))
    pacbnn(f"run fruit.csv --target fruit --nll {pacbnn.quick}")
    assumed = json.loads(Path("runs/fruit/certificate-nll.json").read_text())["assumptions"]
    assert "count as one class" in " ".join(assumed) and "no output for" in " ".join(assumed)


def test_row_numbers_with_gaps_are_left_out(pacbnn):
    rewrite("fruit.csv", lambda f: pd.concat([f, f[:5]]).assign(record=3 * np.arange(101)))
    output = pacbnn(f"run fruit.csv --target fruit {pacbnn.quick}").output
    assert "Left out 'record': a row number" in output


@pytest.mark.parametrize("seed", range(3))
def test_targets_may_lie_on_the_limits_of_the_range(pacbnn, seed):
    rewrite("prices.csv", lambda f: f.assign(price=(f.price - 800).clip(0, 1500.1)))
    pacbnn(f"run prices.csv --target price --range 0 1500.1 --seed {seed} {pacbnn.quick}")
    assert "empirical risk matches" in pacbnn("verify runs/prices").stdout


def test_resuming_with_renamed_classes_is_refused(pacbnn):
    command = f"run fruit.csv --target fruit {pacbnn.quick} --resume"
    pacbnn(command)
    rewrite("fruit.csv", lambda f: f.replace("melon", "pumpkin"))
    assert "the data differs" in pacbnn(command, status=1).stderr


def test_a_layer_that_initialises_itself_sees_no_real_row(pacbnn):
    Path("mine.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def __init__(self, shape, outputs):\n"
        "        super().__init__(shape[0], outputs)\n"
        "        self.register_buffer('centre', torch.full(shape, torch.nan))\n"
        "    def forward(self, x):\n"
        "        if self.centre.isnan().any():\n"
        "            self.centre.copy_(x.mean(0))\n"
        "        assert not self.centre.any()\n"
        "        return super().forward(x - self.centre)\n"
    )
    pacbnn(
        "run fruit.csv --target fruit --net mine.py:Net --prior gaussian --epochs 1 --no-reports"
    )


@pytest.mark.parametrize("absent", ["", "n/a", "-"])
def test_a_row_number_with_a_few_blanks_is_still_left_out(pacbnn, absent):
    numbers = [absent if row % 9 == 0 else row for row in range(96)]
    rewrite("fruit.csv", lambda f: f.assign(record=numbers))
    output = pacbnn(f"run fruit.csv --target fruit {pacbnn.quick}").output
    assert "Left out 'record': a row number" in output


def test_a_target_in_per_cent_says_how_it_was_read_wherever_its_numbers_appear(pacbnn):
    rewrite("prices.csv", lambda f: f.assign(price=[f"{row / 2}%" for row in range(96)]))
    run = f"run prices.csv --target price --tolerance 2 {pacbnn.quick}"
    for command in (run, "verify runs/prices", "predict runs/prices prices.csv"):
        assert "read as a fraction: '47.5%' is 0.475" in pacbnn(command).output
    assert "vacuous" in pacbnn("verify runs/prices").output
