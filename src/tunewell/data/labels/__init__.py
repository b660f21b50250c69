"""Reads label cells as classes, numbers, probabilities or spans."""
