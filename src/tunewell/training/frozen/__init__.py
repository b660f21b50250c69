"""Linear heads on the frozen model: the start of a classifier, and a baseline for its verdict."""
