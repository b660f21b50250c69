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
    """A tensor is mapped from its file, and leaves memory when the caller lets go of it."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._files: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.floats: dict[str, torch.dtype | None] = {}
        for file in files:
            with safe_open(file, "pt") as opened:
                for name in opened.keys():  # noqa: SIM118
                    header = opened.get_slice(name)
                    self._files[name], self.shapes[name] = file, tuple(header.get_shape())
                    self.floats[name] = FLOATS.get(header.get_dtype())

    def __getitem__(self, name: str) -> Tensor:
        with safe_open(self._files[name], "pt") as opened:
            tensor: Tensor = opened.get_tensor(name)
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


def write(folder: Path, stem: str, tensors: Iterable[tuple[str, Tensor]]) -> dict[Path, list[str]]:
    """Writes STEM.safetensors, STEM-2.safetensors and so on, and returns the names in each.

    Shards grow with what has been written, so that they are few and yet small beside the whole.
    """
    files: dict[Path, list[str]] = {}
    held: dict[str, Tensor] = {}
    size = written = 0

    def flush() -> None:
        file = folder / f"{stem}{f'-{len(files) + 1}' if files else ''}.safetensors"
        save_file(held, file, {"format": "pt"})
        files[file] = list(held)
        held.clear()

    for name, tensor in tensors:
        held[name] = tensor.detach().cpu().contiguous()
        size += tensor.nbytes
        del tensor
        if size >= min(LARGEST_SHARD, max(SMALLEST_SHARD, written // 16)):
            flush()
            size, written = 0, written + size
    if held or not files:
        flush()
    return files
