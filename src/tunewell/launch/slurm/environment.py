"""Builds the environment for Slurm's commands, where variables override a script's options."""

import os
from collections.abc import Collection

from tunewell.job.slurm_gpus import GPU_OPTIONS, RESOURCE_OPTIONS
from tunewell.launch.slurm.script import OWN_OPTIONS

# These filter what a command lists, or describe the job from within which we submit.
_FOREIGN = ("SLURM_", "SRUN_", "SQUEUE_", "SINFO_", "SCANCEL_", "SCONTROL_")
_TO_REACH_THE_CLUSTER = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS")
_OF_THE_PRESENT_JOB = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
# The options whose variable is not simply SBATCH_ and their name.
_OPTION_NAMES = {"timelimit": "time", "mem-per-node": "mem", "array-inx": "array"}
_MEMORY_OPTIONS = {"mem", "mem-per-cpu", "mem-per-gpu"}  # These exclude each other.


def clean(options: Collection[str] = ()) -> dict[str, str]:
    """Return the environment for a Slurm command, without variables that would mislead it.

    That includes the variables that would override sbatch's `options`.
    """
    dropped = {name for name in os.environ if name.startswith(_FOREIGN)}
    dropped -= set(_TO_REACH_THE_CLUSTER)
    dropped |= set(overruled(options))
    if "SLURM_JOB_ID" in os.environ:
        dropped |= set(_OF_THE_PRESENT_JOB)
    return {name: value for name, value in os.environ.items() if name not in dropped}


def overruled(options: Collection[str]) -> list[str]:
    """Name the variables in the environment, such as SBATCH_GPUS, that the job's keys override.

    Variables for anything that the job leaves open, such as a site's account, are not named.
    """
    decided = {*options, *GPU_OPTIONS, *RESOURCE_OPTIONS, "cpus-per-gpu", "get-user-env"}
    decided |= set(OWN_OPTIONS) - {"time"}
    if decided & _MEMORY_OPTIONS:
        decided |= _MEMORY_OPTIONS
    names = ["SLURM_CLUSTERS"] if "clusters" in options else []
    for name in sorted(os.environ):
        option = name.removeprefix("SBATCH_").lower().replace("_", "-")
        if name.startswith("SBATCH_") and _OPTION_NAMES.get(option, option) in decided:
            names.append(name)
    return [name for name in names if name in os.environ]
