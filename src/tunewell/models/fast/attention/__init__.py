"""Attention within each example of a packed batch, with a kernel for each device."""
