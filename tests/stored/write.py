"""Writes an interrupted and a finished run, with their model, into a new folder: write.py FOLDER"""

import os
import re
import signal
import sys
from contextlib import suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).absolute().parents[1]))

import tiny
import tunewell
from tunewell import loop

(folder := Path(sys.argv[1]).absolute()).mkdir()
os.chdir(folder)
sizes = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "max_position_embeddings": 64,
}
job = (
    tiny.save(folder / "base", "bert", config=sizes), tiny.labelled(30), "output=.", "data.holdout=6",
    "train={steps: 8, batch_size: 4, dropout: 0, learning_rate: 0.01}", "eval.every=4", "save.keep=1",
)  # fmt: skip
tiny.train(*job, "name=finished")
step = loop.Loop._step
loop.Loop._step = lambda self, n: (n == 4 and os.kill(os.getpid(), signal.SIGTERM), step(self, n))[
    1
]
with suppress(tunewell.Interrupted):
    tiny.train(*job, "name=interrupted")

# So that they can be moved, and say nothing of where they were made.
for file in [path for path in folder.rglob("*") if path.is_file()]:
    if file.name.startswith(".") or file.suffix == ".html":
        file.unlink()
    elif file.suffix != ".safetensors":
        text = re.sub(r'"host": ".*"', '"host": "elsewhere"', file.read_text())
        file.write_text(text.replace(str(folder), ".."))
