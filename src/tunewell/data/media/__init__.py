"""Finds and checks the inputs that are not text, such as images, without importing torch."""
