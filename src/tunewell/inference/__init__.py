"""Runs a fine-tuned or any other model on new rows, for `load`, `predict`, `eval` and `chat`."""
