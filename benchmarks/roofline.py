"""Counts a large Llama's peak memory and memory traffic for one step, on the simulated GPU.

The real engines run a Llama that is K times smaller in every width and in tokens, so that each
matrix is K * K times smaller, and the counts are scaled up. Other ranks are torch's fake ones.
Nothing here is measured on a GPU.

Usage: PYTHONPATH=tests python -m simcuda -- benchmarks/roofline.py [CASE]
"""

import gc
import os
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import chdir
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import transformers
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tiny
from measure import header, row
from simcuda import device, triton_kernels
from tunewell import console, engines
from tunewell.data.examples import Example
from tunewell.engines.world import World
from tunewell.hardware.compute_plan import ComputePlan
from tunewell.hardware.cpu.matmul import Backends
from tunewell.hardware.memory import GIB, LIBRARIES
from tunewell.models.fast import logits
from tunewell.models.loading.libraries import quiet_libraries
from tunewell.training import setup, trainer

TOKENS, LENGTH, VOCABULARY = 8192, 2048, 128256
# K, layers, and query heads for each key head. With K = 32, LoRA's rank 1 stands for 32.
SHAPES = {"8B": (32, 32, 4), "70B": (64, 80, 8)}
# What a Triton kernel moves beyond reading or writing each of its tensors once.
MOVED_AGAIN = {
    "_swiglu_backward_kernel": ("a_ptr", "b_ptr"),
    "liger_cross_entropy_kernel": ("X_ptr", "X_ptr"),
}


@dataclass(frozen=True)
class Case:
    shape: str
    lora: bool = False
    gpus: int = 1
    nodes: int = 1  # that each shard a copy of their own
    checkpointing: bool = False
    micro_batches: int = 1
    zero3: bool = False
    quantized: bool = False


CASES = {
    "8B, LoRA": Case("8B", lora=True),
    "8B, full, FSDP2 on 32 GPUs": Case("8B", gpus=32),
    "70B, the same with checkpointing": Case("70B", gpus=32, checkpointing=True),
    "8B, LoRA, checkpointing": Case("8B", lora=True, checkpointing=True),
    "8B, QLoRA": Case("8B", lora=True, quantized=True),
    "8B, full, ZeRO-3 on 32 GPUs": Case("8B", gpus=32, zero3=True),
    "8B, LoRA, ZeRO-3 on 8 GPUs": Case("8B", lora=True, gpus=8, zero3=True),
    "8B, full, FSDP2 within each of 4 nodes": Case("8B", gpus=32, nodes=4),
    "8B, full, FSDP2, two micro-batches": Case("8B", gpus=32, micro_batches=2),
    "70B, two micro-batches": Case("70B", gpus=32, checkpointing=True, micro_batches=2),
}


class Traffic(TorchDispatchMode):
    """Bytes read and written outside the large matrix products and attention, by operator."""

    def __init__(self) -> None:
        super().__init__()
        self.moved: Counter[str] = Counter()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        inputs, outputs = _on_gpu((args, kwargs)), _on_gpu(result)
        name, moved = op.overloadpacket.__name__, sum(map(_size, inputs + outputs))
        is_free = op.is_view or "empty" in name or name in ("_unsafe_view", "scatter_")
        if (
            not moved
            or is_free
            or "attention" in name
            or op.namespace not in ("aten", "bitsandbytes")
        ):
            return result
        if name in ("mm", "addmm", "addmm_"):
            if min(*inputs[-2].shape, inputs[-1].shape[1]) < 8:
                self.moved["LoRA's products"] += moved
        elif name in ("copy_", "zeros_like", "new_zeros", "gather", "embedding"):
            self.moved[name] += moved - _size(inputs[0])  # which is not read, or not whole
        else:
            # AdamW reads four tensors for each weight, and writes three of them.
            self.moved[name] += moved * 7 // 4 if name == "_fused_adamw_" else moved
        return result

    def launched(self, kernel: Any, arguments: dict[str, Any], _: Any) -> None:
        name = kernel.fn.__name__
        tensors = [*arguments.values(), *(arguments[key] for key in MOVED_AGAIN.get(name, ()))]
        self.moved[name] += sum(each.nbytes for each in tensors if torch.is_tensor(each))


def _on_gpu(values: Any) -> list[torch.Tensor]:
    plain = (torch.Tensor, torch.nn.Parameter)
    return [each for each in tree_leaves(values) if type(each) in plain and each.is_cuda]


def _size(tensor: torch.Tensor) -> int:
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())


def _config(shape: str, divisor: int) -> dict[str, int]:
    k, layers, groups = SHAPES[shape]
    hidden = 128 * k // divisor
    heads = groups if divisor > 1 else hidden // 128
    return {
        "hidden_size": hidden, "intermediate_size": 7 * hidden // 2, "num_hidden_layers": layers,
        "num_attention_heads": heads, "num_key_value_heads": heads // groups,
        "head_dim": hidden // heads, "vocab_size": VOCABULARY // divisor,
        "max_position_embeddings": LENGTH,
    }  # fmt: skip


def _lora(case: Case, rank: int) -> list[str]:
    if not case.lora:
        return []
    return [f"lora={{rank: {rank}, quantize: {'4bit' if case.quantized else 'null'}}}"]


def _choices(case: Case, tokens: int) -> ComputePlan:
    engine = "deepspeed" if case.zero3 else "fsdp2" if case.gpus > 1 else "native"
    return ComputePlan(
        "cuda", 1, "bf16", tokens, case.checkpointing, Backends(),
        workers=case.gpus, engine=engine, replicas=case.nodes,
    )  # fmt: skip


def calculate(case: Case) -> float:
    """What `plan` says of the model at its real size, without the libraries' own memory."""
    transformers.LlamaConfig(**_config(case.shape, 1)).save_pretrained("whole")
    tiny.tokenizer().save_pretrained("whole")
    examples = case.gpus * case.micro_batches * TOKENS // LENGTH
    rows = [{"input_ids": [5 + n % 300, 5 + n // 300] * (LENGTH // 2)} for n in range(examples)]
    lora = _lora(case, SHAPES[case.shape][0])
    job = tiny.prepared("whole", rows, "task=sft", f"train.batch_size={examples}", *lora)
    memory_estimate = _choices(case, TOKENS).memory_estimate(job.workload)
    return memory_estimate.peak(TOKENS, case.checkpointing) - LIBRARIES["cuda"]


def count(case: Case) -> tuple[int, Counter[str], int]:
    """The peak, the traffic by operator, and the bytes exchanged, of a second step."""
    k = SHAPES[case.shape][0]
    model = tiny.save(
        "shrunk", "llama", config=_config(case.shape, k) | {"initializer_range": 0.02}
    )
    job = tiny.prepared(model, tiny.exchanges(4), *_lora(case, 1))
    world = World(0, case.gpus)
    world.gather = lambda value: [value]
    if case.gpus > 1:
        os.environ |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": str(case.gpus)}
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=case.gpus)
    ready = setup.load_network(job, _choices(case, TOKENS // k), world)
    engine = engines.start(ready.network, ready.compute_plan, job.job, world)
    length, draw = LENGTH // k, np.random.default_rng(0)
    examples = [
        Example(index, draw.integers(4, 400, length), {"loss_mask": np.arange(length) > 0})
        for index in range(case.gpus * case.micro_batches * TOKENS // LENGTH)
    ]

    def step() -> None:
        trainer.forward_backward(engine, job.task, examples, (0, 1))
        engine.update(1e-5)

    traffic = Traffic()
    chunks = {"LOGITS_PER_CHUNK": logits.LOGITS_PER_CHUNK // k**2, "MIN_ROWS": 1}
    with mock.patch.multiple(logits, **chunks):  # which shrink with the matrices
        step()
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        device.bytes_exchanged.value = 0
        with traffic, mock.patch.object(triton_kernels, "observers", [traffic.launched]):
            step()
    moved = Counter({name: size * k**2 for name, size in traffic.moved.items()})
    return torch.cuda.max_memory_allocated() * k**2, moved, device.bytes_exchanged.value * k**2


def report(name: str) -> None:
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        calculated = calculate(CASES[name])
        peak, traffic, exchanged = count(CASES[name])
    plan = f"{calculated / GIB:.1f} ({calculated / peak - 1:+.0%})"
    sizes = (f"{size / 1e9:.0f}" for size in (traffic.total(), exchanged))
    most = ", ".join(f"{op} {size / 1e9:.0f}" for op, size in traffic.most_common(4))
    row(name, f"{peak / GIB:.1f}", plan, *sizes, most)


def main() -> None:
    """A process for each case, since DeepSpeed keeps its first process group."""
    header("counted", "peak, GiB", "`plan`, GiB", "traffic, GB", "exchanged, GB", "most traffic")
    for name in CASES:
        command = [sys.executable, __file__, name]
        printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        print(printed.splitlines()[-1], flush=True)


if __name__ == "__main__":
    with quiet_libraries(), console.muted():
        report(sys.argv[1]) if sys.argv[1:] else main()
