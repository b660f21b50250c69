"""Trains a run on one worker: the set-up, the training loop and the results."""
