"""Run folders of each released format, as `write.py` made them."""

import os
import shutil
import sys
from pathlib import Path

FORMATS = sorted(Path(__file__).parent.glob("format-*"))
# Step 4 of format 1's classifier, trained again with compute={workers: 2, engine: fsdp2}.
CHECKPOINT_3 = Path(__file__).with_name("checkpoint-3")


def unpack(source, task):
    """Copies one task's runs to ./runs, as if they had been made there."""
    runs = Path("runs").absolute()
    shutil.copytree(source if task == "classify" else source / task, runs)
    paths = {"@RUNS@": runs, "@PYTHON@": sys.executable, "@CACHE@": os.environ["TUNEWELL_CACHE"]}
    for file in [*runs.rglob("*.json"), *runs.rglob("*.sh")]:
        text = file.read_text()
        for name, path in paths.items():
            text = text.replace(name, str(path))
        file.write_text(text)
    return runs
