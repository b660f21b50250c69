"""Reads data files as rows, caches their tokens on disk, and plans the training steps."""
