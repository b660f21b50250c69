"""Tells whether a folder still holds the weights that an adapter was trained on. Needs no torch."""

import json
from pathlib import Path
from typing import BinaryIO

import xxhash

SAMPLE_BYTES = 2**12
SAMPLES_OF_A_TENSOR = 8
SAMPLES_OF_A_FILE = 1024


def of_files(files: list[Path]) -> str:
    """Return a hash of samples of every tensor in the files. It is quick even for a large model.

    How safetensors are divided among files makes no difference.
    """
    digests = {}
    for path in files:
        with path.open("rb") as file:
            if path.suffix != ".safetensors":
                digests[path.name] = _sample(file, 0, path.stat().st_size, SAMPLES_OF_A_FILE)
                continue
            length = int.from_bytes(file.read(8), "little")
            tensors = json.loads(file.read(min(length, 2**27)))
            tensors.pop("__metadata__", None)
            for name, tensor in tensors.items():
                start, end = (8 + length + offset for offset in tensor["data_offsets"])
                digests[name] = _sample(file, start, end, SAMPLES_OF_A_TENSOR)
    return xxhash.xxh3_128_hexdigest(json.dumps(digests, sort_keys=True).encode())


def _sample(file: BinaryIO, start: int, end: int, count: int) -> str:
    """Hash the length of a file's byte range, and about `count` evenly spaced samples of it."""
    digest = xxhash.xxh3_64(str(end - start).encode())
    for position in range(start, end, max(SAMPLE_BYTES, (end - start) // count)):
        file.seek(position)
        digest.update(file.read(min(SAMPLE_BYTES, end - position)))
    return digest.hexdigest()
