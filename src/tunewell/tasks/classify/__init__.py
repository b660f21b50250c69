"""Sequence and image classification: single-label, multi-label and regression."""
