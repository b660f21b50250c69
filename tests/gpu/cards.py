"""What the tests need to know of the GPU, and jobs for it."""

from importlib.util import find_spec

import pytest
import torch

from tunewell.hardware.cpu.matmul import DTYPES
from workers import sameness

ON_GPU = "compute={device: cuda, workers: 1}"
HAS_BF16 = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] >= 8
LOW = "bf16" if HAS_BF16 else "fp16"
LOW_DTYPE = DTYPES[LOW]
QUANTIZABLE = {"hidden_size": 64, "intermediate_size": 128}


def needs(library):
    return pytest.mark.skipif(not find_spec(library), reason=f"needs {library}")


def job(model, folder, task, **options):
    """Six steps, without dropout, since a GPU draws its own masks. On the CPU until `ON_GPU`."""
    words = [*sameness.job(model, folder, task, **options), "train.steps=6", "eval.every=3"]
    return words if task == "dpo" else [*words, "train.dropout=0"]
