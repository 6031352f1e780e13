import gc
import os
from dataclasses import replace

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--on-gpu", action="store_true", help='let device="auto" find CUDA everywhere')


def pytest_configure(config):
    if "PYTEST_XDIST_WORKER" in os.environ:
        # Workers that each take every core slow one another down many times over.
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)


def pytest_collection_finish():
    """The libraries' millions of objects would be walked again at each full collection."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Only tests marked `gpu` see one. The others compare with the CPU's tensors and its draws."""
    sees_gpu = item.get_closest_marker("gpu") or item.config.getoption("--on-gpu")
    if sees_gpu or not torch.cuda.is_available():
        return (yield)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: False)
        patch.setenv("CUDA_VISIBLE_DEVICES", "")  # For the processes that it starts.
        return (yield)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")


@pytest.fixture(autouse=True)
def seeded_torch():
    """Networks that a test builds are the same on every run."""
    torch.manual_seed(0)


@pytest.fixture
def few_draws(monkeypatch):
    """Smaller ensembles and Monte Carlo samples, for tests that do not look at their sizes."""
    monkeypatch.setattr("pyro_pacbnn.certificates.pac_bayes.members.DEFAULT_MEMBERS", 3)
    monkeypatch.setattr("pyro_pacbnn.certificates.posteriors.DEFAULT_EVALUATIONS", 5000)
    monkeypatch.setattr("pyro_pacbnn.training.tempering._DRAWS", 4)
    monkeypatch.setattr("pyro_pacbnn.report.export.DRAWS", 30)


@pytest.fixture
def short_training(monkeypatch):
    """A few epochs at most, for tests that do not look at how well the model fits."""
    from pyro_pacbnn.training import loop

    def shortened(*arguments):
        pace = choose_pace(*arguments)
        epochs = min(pace.epochs, 6)
        return replace(pace, epochs=epochs, warmup=pace.warmup * epochs / pace.epochs)

    choose_pace = loop.choose_pace
    monkeypatch.setattr(loop, "choose_pace", shortened)
