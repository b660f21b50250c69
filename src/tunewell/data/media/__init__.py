"""Inputs that are not text, as the data refers to them. Needs no torch."""
