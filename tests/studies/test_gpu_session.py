import json

import pytest
import torch

from studies import gpu


def test_it_fails_plainly_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="There is no GPU"):
        gpu.main()
    assert sum(limit for limit, _ in gpu.steps("run").values()) < 600


def test_a_step_that_fails_or_overruns_is_recorded_and_the_rest_go_on(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a card")
    monkeypatch.setattr(gpu, "RESULTS", tmp_path / "gpu.json")
    steps = {"slow": (0, ["platform"]), "broken": (60, ["absent"]), "fine": (60, ["platform"])}
    monkeypatch.setattr(gpu, "steps", lambda _: steps)
    with pytest.raises(SystemExit, match=r"Failed: slow, broken\."):
        gpu.main()
    results = json.loads(gpu.RESULTS.read_text())
    assert results["fine"]["passed"] and "No module named" in results["broken"]["output"][0]
