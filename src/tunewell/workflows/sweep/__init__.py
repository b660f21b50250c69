"""Implements `sweep`, a hyperparameter search in which each trial is an ordinary run."""
