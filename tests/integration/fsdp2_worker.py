"""One of two FSDP2 workers. Each takes half a step; their gradients must be the plain model's."""

import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers.modeling_layers import GradientCheckpointingLayer

import tiny
from networks import build, theirs
from tunewell.models.batch import Batch


def check(folder, task, lora, rank, mesh):
    network, plain, ready = build(folder, task, lora)
    wanted = {"packing", "chunked-logits" if task == "sft" else "first-token"}
    assert wanted <= set(network.fast_paths)
    for layer in [m for m in network.modules() if isinstance(m, GradientCheckpointingLayer)]:
        fully_shard(layer, mesh=mesh)
    fully_shard(network, mesh=mesh)

    loss = network(ready.task.loss, Batch(tiny.examples(ready)[rank::2]))
    (loss * 2).backward()  # FSDP2 averages over the workers
    total = loss.detach().clone()
    dist.all_reduce(total)
    trained = {n: p for n, p in network.model.named_parameters() if p.grad is not None}
    assert any(p.to_local().numel() < p.numel() for p in trained.values())
    expected_loss, expected = theirs(plain, ready)
    torch.testing.assert_close(total.item(), expected_loss, rtol=1e-5, atol=0)
    assert (
        tiny.relative_error({n: p.grad.full_tensor() for n, p in trained.items()}, expected) < 1e-5
    )
    print("equal", task, lora)


if __name__ == "__main__":
    rank, store, encoder, decoder = sys.argv[1:]
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=int(rank), world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    for folder, task in ((encoder, "classify"), (decoder, "sft")):
        for lora in (False, True):
            check(folder, task, lora, int(rank), mesh)
    dist.destroy_process_group()
