"""Writes tiny runs of the present format: write.py FOLDER [TASK ...]

Each task gets a base model, a finished run and an interrupted twin. The classifier's lie in FOLDER
itself, and the others in a folder of the task's name. sft also gets a merge, and a twin that was
submitted to Slurm.
"""

import itertools
import os
import re
import signal
import sys
from contextlib import chdir
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).absolute().parents[1]))

from torch.optim.optimizer import register_optimizer_step_post_hook

import tiny
import tunewell
from tunewell.launch.slurm import cluster, submission

SIZES = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "max_position_embeddings": 64,
}
JOBS = {
    "classify": ("bert", tiny.labelled, "train.dropout=0"),
    "sft": ("llama", tiny.exchanges, "lora.rank=2"),
    "dpo": ("llama", tiny.preferences, "train.beta=0.2"),
    "embed": ("bert", tiny.pairs, "train.dropout=0"),
}


def train_until_step_4(*job):
    """By a hook of torch's, since a callback would be stored in the run's job."""
    steps = itertools.count(1)

    def interrupt(*_):
        if next(steps) == 4:
            os.kill(os.getpid(), signal.SIGTERM)

    try:
        with register_optimizer_step_post_hook(interrupt):
            tiny.train(*job)
    except tunewell.Interrupted:
        return
    raise AssertionError("the run was not interrupted")


def submit(run):
    """Leaves what a submission leaves, with no cluster."""
    with mock.patch.object(submission, "fit"), mock.patch.object(cluster, "command") as sbatch:
        sbatch.return_value = "1"
        tunewell.resume(run, "slurm={time: 5, cpus_per_node: 1}")


def make_portable(folder):
    """So that the runs can be moved, and say nothing of where they were made.

    A job's paths count from its file. Any other path holds a @NAME@, which the tests fill in.
    """
    for file in [path for path in folder.rglob("*") if path.is_file()]:
        if file.name.startswith(".") or file.suffix == ".html":
            file.unlink()
        elif file.suffix != ".safetensors":
            text = re.sub(r'"host": ".*"', '"host": "elsewhere"', file.read_text())
            text = text.replace(str(folder), ".." if file.name == "job.yaml" else "@RUNS@")
            text = text.replace(sys.executable, "@PYTHON@")
            file.write_text(re.sub(r"(export \w+_CACHE=).*", r"\1@CACHE@", text))


def write(folder, task):
    kind, rows, option = JOBS[task]
    job = (
        tiny.save(folder / "base", kind, config=SIZES), rows(30), "output=.", "data.holdout=6",
        "train={steps: 8, batch_size: 4, learning_rate: 0.01}", "eval.every=4", "save.keep=1", option,
    )  # fmt: skip
    tiny.train(*job, "name=finished")
    train_until_step_4(*job, "name=interrupted")
    if task == "sft":
        tunewell.merge("finished", name="merged", output=".")
        train_until_step_4(*job, "name=submitted")
        submit(folder / "submitted")
    make_portable(folder)


if __name__ == "__main__":
    for task in sys.argv[2:] or JOBS:
        folder = Path(sys.argv[1], "" if task == "classify" else task).absolute()
        folder.mkdir()
        with chdir(folder):
            write(folder, task)
