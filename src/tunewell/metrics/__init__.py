"""Metrics computed from a model's outputs, and the records that hold them."""
