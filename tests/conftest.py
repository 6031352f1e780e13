import os

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--on-gpu", action="store_true", help='let device="auto" find CUDA everywhere')


def pytest_configure(config):
    if "PYTEST_XDIST_WORKER" in os.environ:
        # Workers that each take every core slow one another down many times over.
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)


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
