"""Finds a model's files, loads its weights, and assembles the network."""
