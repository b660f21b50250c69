"""The simulated device refuses what CUDA refuses, so that a test which passes on it means something."""

import pytest
import torch

import simcuda

pytestmark = [
    pytest.mark.simulated,
    pytest.mark.skipif(not simcuda.is_active(), reason="see simcuda"),
]


@pytest.fixture
def x():
    return torch.arange(6.0).cuda()


@pytest.fixture
def syncs_raise(x):
    torch.cuda.set_sync_debug_mode("error")
    yield
    torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x: x + torch.ones(6),
        lambda x: x.index_select(0, torch.tensor([0])),
        lambda x: x.normal_(generator=torch.Generator()),
        lambda x: x.numpy(),
    ],
)
def test_devices_can_not_be_mixed(x, wrong):
    with pytest.raises((RuntimeError, TypeError), match=r"same device|'cuda' device|cuda:0 device"):
        wrong(x)


@pytest.mark.parametrize(
    "waits",
    [
        lambda x: bool(x[0]),
        lambda x: x.tolist(),
        lambda x: x[x > 2],
        lambda x: x[[0, 1]],
        lambda x: x.unique(),
        lambda x: x.repeat_interleave(x.long()),
        lambda x: x.new_tensor([1.0]),
        lambda x: x.copy_(torch.ones(6), non_blocking=True),
        lambda x: torch.empty(6).copy_(x),
        lambda _: torch.cuda.synchronize(),
    ],
)
def test_whatever_would_wait_raises(x, syncs_raise, waits):
    with pytest.raises(RuntimeError, match="synchronizing CUDA operation"):
        waits(x)


def test_what_would_not_wait_passes(x, syncs_raise):
    x = x * torch.tensor(2.0) + torch.ones(6).pin_memory().to("cuda", non_blocking=True)
    counts = torch.histc(x.int(), bins=2, min=0, max=11).repeat_interleave(2)
    assert counts.dtype == torch.int32
    assert counts.to("cpu", non_blocking=True).tolist() == [3, 3, 3, 3]


def test_memory_is_counted_until_it_is_freed():
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    view = torch.ones(1000, device="cuda").exp()[:10]
    assert torch.cuda.memory_allocated() - before == 4000
    view.untyped_storage().resize_(0)  # as FSDP frees a layer
    assert torch.cuda.memory_allocated() == before
    assert torch.cuda.max_memory_allocated() - before == 8000
    with pytest.raises(torch.OutOfMemoryError):
        torch.cuda.set_per_process_memory_fraction(0)
        try:
            torch.ones(1, device="cuda")
        finally:
            torch.cuda.set_per_process_memory_fraction(1)
