"""One attempt at a run: its set-up, its steps and its results."""
