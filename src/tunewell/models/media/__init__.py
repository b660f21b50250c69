"""Turns inputs that are not text, such as images, into a model's tensors."""
