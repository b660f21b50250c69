"""Submits runs to Slurm, follows them, and supplies the steps that the batch script calls."""
