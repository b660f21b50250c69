"""Saves trained weights in formats that other libraries load."""
