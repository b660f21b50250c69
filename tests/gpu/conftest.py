"""These run on a real NVIDIA GPU, and unchanged on the simulated one."""

import gc
from pathlib import Path

import pytest
import torch

from tunewell.models.fast.attention import varlen


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.gpu)
            item.add_marker(pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))


@pytest.fixture(autouse=True)
def no_kernel_fails_its_check():
    yield
    assert all(varlen._verdicts.values()), varlen._verdicts


@pytest.fixture
def peak():
    """Gives the most GPU memory that was held since the test began, or since the last call."""

    def reset():
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        return torch.cuda.memory_allocated()

    def since():
        nonlocal before
        most = torch.cuda.max_memory_allocated() - before
        before = reset()
        return most

    # The matrix libraries' workspaces are made once, and belong to no test.
    torch.nn.Linear(8, 8, device="cuda")(torch.ones(8, 8, device="cuda")).sum().backward()
    before = reset()
    return since
