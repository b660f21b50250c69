"""Judges a trained model: confidence intervals, baselines, its mistakes, and comparisons."""
