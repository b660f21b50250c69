"""Run folders of each released format, as `write.py` made them."""

import os
import shutil
import sys
from pathlib import Path
from unittest import mock

from tunewell.workflows.sweep import identity

JOB_1 = Path(__file__).with_name("format-1")  # written by 774aeb5
JOB_2 = Path(__file__).with_name("job-2")  # written by e576bff
VERSION_1 = Path(__file__).absolute().with_name("version-1")  # see write_version_1.py
FORMATS = [JOB_1, JOB_2]
# Step 4 of format 1's classifier, trained again with compute={workers: 2, engine: fsdp2}.
CHECKPOINT_3 = Path(__file__).with_name("checkpoint-3")


def unpack(source, task):
    """Copies one task's runs to ./runs, as if they had been made there."""
    runs = Path("runs").absolute()
    is_at_the_top = source == JOB_1 and task == "classify"
    shutil.copytree(source if is_at_the_top else source / task, runs)
    paths = {"@RUNS@": runs, "@PYTHON@": sys.executable, "@CACHE@": os.environ["TUNEWELL_CACHE"]}
    for file in [*runs.rglob("*.json"), *runs.rglob("*.jsonl"), *runs.rglob("*.sh")]:
        text = file.read_text()
        for name, path in paths.items():
            text = text.replace(name, str(path))
        file.write_text(text)
    return runs


def portable_sweeps():
    """A sweep is known by a hash of its job. In this context that leaves out its model's folder."""
    of_job = identity.of_job
    return mock.patch.object(
        identity, "of_job", lambda job: of_job(job.model_copy(update={"model": "base"}))
    )
