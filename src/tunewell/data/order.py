"""Shuffles by a seed without a library's random stream, which may change between versions."""

import hashlib

import numpy as np


def seed_of(*parts: object) -> int:
    """Hash the parts into a 64-bit seed that is the same in every process and version."""
    digest = hashlib.blake2b("\x1f".join(map(str, parts)).encode(), digest_size=8)
    return int.from_bytes(digest.digest(), "little")


def scrambled(values: np.ndarray, seed: int) -> np.ndarray:
    """Hash each value with SplitMix64. Distinct values never collide, so they sort without ties."""
    x = values.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def uniform(count: int, seed: int) -> np.ndarray:
    """Return `count` numbers that are spread evenly between 0 and 1, and fixed by the seed."""
    return scrambled(np.arange(count), seed) / 2.0**64


def permutation(count: int, *parts: object) -> np.ndarray:
    """Return a permutation of `range(count)` that is seeded by `parts`.

    Example:
        permutation(len(examples), "epoch", seed, epoch)
    """
    return np.argsort(scrambled(np.arange(count), seed_of(*parts)))
