"""Launchers, which start worker processes on a run's folder. None of them imports torch."""
