"""Detects the machine's devices and memory, and chooses how a run computes on them."""
