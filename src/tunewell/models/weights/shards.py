"""Safetensors files, read a tensor at a time and written a shard at a time."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

SMALLEST_SHARD = 2**28
LARGEST_SHARD = 5 * 10**9
FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "F64": torch.float64}


class Tensors(Mapping[str, Tensor]):
    """The tensors in some files, by name.

    Each is memory-mapped when it is asked for, and leaves memory when the caller lets go of it.
    """

    def __init__(self, files: Iterable[Path]) -> None:
        self._files: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.floats: dict[str, torch.dtype | None] = {}  # None for any other kind of type
        for file in files:
            with safe_open(file, "pt") as reader:
                for name in reader.keys():  # noqa: SIM118
                    header = reader.get_slice(name)
                    self._files[name] = file
                    self.shapes[name] = tuple(header.get_shape())
                    self.floats[name] = FLOATS.get(header.get_dtype())

    def __getitem__(self, name: str) -> Tensor:
        with safe_open(self._files[name], "pt") as reader:
            tensor: Tensor = reader.get_tensor(name)
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


def write(folder: Path, stem: str, tensors: Iterable[tuple[str, Tensor]]) -> dict[Path, list[str]]:
    """Writes STEM.safetensors, STEM-2.safetensors and so on, and returns the names in each.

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
