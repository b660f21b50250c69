"""Slurm: the batch script, the cluster's commands, a run's state there, and the job's own steps."""
