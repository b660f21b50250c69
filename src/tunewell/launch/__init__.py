"""Launchers only start the same worker on a run folder. None imports torch."""
