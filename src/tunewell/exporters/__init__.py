"""Weights become a folder that other libraries load."""
