"""Under torchrun: carries out a list of jobs through the Python API, as a user's script would.

Usage: many.py JOBS.json. Each entry is a verb, its arguments, and a step at which to stop or null.
A refusal is written beside that file.
"""

import json
import os
import signal
import sys
from pathlib import Path

import tunewell
from tunewell import loop

step = loop.Loop._step

for verb, words, stop_at in json.loads(Path(sys.argv[1]).read_text()):

    def watched(self, number, stop_at=stop_at):
        choices, team = self.engine.choices, self.engine.team
        if (choices.device, choices.engine) == ("cpu", "native") and team.size > 1:
            assert self.engine._pooled == (team.local_size == team.size)
        # Only the last worker is told, so the others must learn of it.
        if number == stop_at and team.rank == team.size - 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return step(self, number)

    loop.Loop._step = watched
    try:
        getattr(tunewell, verb)(*words)
    except tunewell.Interrupted:
        assert stop_at
    except tunewell.Refused as refusal:
        Path(sys.argv[1]).with_name(f"refused-{os.environ['RANK']}.txt").write_text(str(refusal))
