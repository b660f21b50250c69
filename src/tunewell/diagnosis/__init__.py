"""Implements `doctor`, which checks this machine or finds the root cause in any tool's log."""
