"""The run folder: its job, status, metrics and checkpoints."""
