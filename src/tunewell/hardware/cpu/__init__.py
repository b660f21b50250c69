"""Speeds up training on a CPU: memory allocation, matrix products and compiled kernels."""
