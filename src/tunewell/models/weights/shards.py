"""Weight files, read a tensor at a time, and written as safetensors a shard at a time."""

import pickle
import warnings
import zipfile
from collections.abc import Collection, Iterable
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from tunewell.errors import Refused, first_line
from tunewell.models.weights.named import LazyTensors

SMALLEST_SHARD = 2**28
LARGEST_SHARD = 5 * 10**9
FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "F64": torch.float64}


class Tensors(LazyTensors):
    """The tensors in some files, by name.

    Each is memory-mapped when it is asked for, and leaves memory when the caller lets go of it.
    """

    def __init__(self, files: Iterable[Path]) -> None:
        self._files: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.floats: dict[str, torch.dtype | None] = {}  # None for any other type, such as FP8
        self.dtypes: dict[str, str] = {}  # as the file's format names them
        self._unpickled: dict[str, Tensor] = {}
        for file in files:
            if file.suffix == ".bin":
                self._add_pickled(file)
                continue
            with safe_open(file, "pt") as reader:
                for name in reader.keys():  # noqa: SIM118
                    header = reader.get_slice(name)
                    self._files[name] = file
                    self.shapes[name] = tuple(header.get_shape())
                    self.floats[name] = FLOATS.get(header.get_dtype())
                    self.dtypes[name] = header.get_dtype()

    def _add_pickled(self, file: Path) -> None:
        for name, tensor in unpickle(file).items():
            self._files[name], self._unpickled[name] = file, tensor
            self.shapes[name] = tuple(tensor.shape)
            self.floats[name] = tensor.dtype if tensor.dtype in FLOATS.values() else None
            self.dtypes[name] = str(tensor.dtype)

    def __getitem__(self, name: str) -> Tensor:
        if name in self._unpickled:
            return self._unpickled[name].clone()  # tied ones share memory, which can't be saved
        with safe_open(self._files[name], "pt") as reader:
            tensor: Tensor = reader.get_tensor(name)
        return tensor

    def _names(self) -> Collection[str]:
        return self._files


def unpickle(file: Path, device: str = "cpu") -> dict[str, Tensor]:
    """Read a PyTorch file of tensors, and refuse one that holds anything else."""
    try:
        is_zip = zipfile.is_zipfile(file)  # an older file can't be memory-mapped
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(file, map_location=device, weights_only=True, mmap=is_zip)
    except pickle.UnpicklingError:
        raise Refused(
            f"model: {file} is damaged, or holds more than tensors, and reading that could run its "
            "code. If you trust it, load it yourself and save the model with save_pretrained."
        ) from None
    except Exception as error:  # torch raises many kinds for a file that is cut short
        raise Refused(
            f"model: {file} can't be read ({first_line(error)}). Copy it again."
        ) from None
    if not isinstance(content, dict) or not all(isinstance(v, Tensor) for v in content.values()):
        raise Refused(f"model: {file} doesn't map names to tensors. Use save_pretrained.")
    return content


def write(folder: Path, stem: str, tensors: Iterable[tuple[str, Tensor]]) -> dict[Path, list[str]]:
    """Write STEM.safetensors, STEM-2.safetensors and so on, and return the names in each.

    One shard is in memory at a time. The total size isn't known beforehand, so shards grow with
    what has been written: that keeps them few, and each small beside the whole.
    """
    files: dict[Path, list[str]] = {}
    shard: dict[str, Tensor] = {}
    shard_bytes = written_bytes = 0

    def flush() -> None:
        suffix = f"-{len(files) + 1}" if files else ""
        file = folder / f"{stem}{suffix}.safetensors"
        save_file(shard, file, {"format": "pt"})
        files[file] = list(shard)
        shard.clear()

    for name, tensor in tensors:
        shard[name] = tensor.detach().cpu().contiguous()
        shard_bytes += tensor.nbytes
        del tensor  # or it would stay in memory while the next one is made
        if shard_bytes >= min(LARGEST_SHARD, max(SMALLEST_SHARD, written_bytes // 16)):
            flush()
            written_bytes += shard_bytes
            shard_bytes = 0
    if shard or not files:
        flush()
    return files
