"""Weights & Biases, through its own client, which reads the WANDB_* variables."""

import os
import shlex
import uuid
from pathlib import Path

from tunewell.console import shell_word
from tunewell.tracking.base import Line, Tracker, numbers

# No crash reports, and no probes of the machine, which include a cloud's metadata address.
# Nothing from the git repository either, whose uncommitted changes may hold the user's rows.
DEFAULTS = {
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_META": "true",
    "WANDB_DISABLE_CODE": "true",
    "WANDB_DISABLE_GIT": "true",
    "WANDB_CONSOLE": "off",
    "WANDB_INIT_TIMEOUT": "20",
    "WANDB_PROJECT": "tunewell",
}


class Wandb(Tracker):
    """Sends a run's settings and metrics to Weights & Biases."""

    final_tries = 1  # its client retries by itself

    def open(self, step: int) -> None:
        project = self.job.track.wandb
        for name, value in DEFAULTS.items():
            os.environ.setdefault(name, value)
        os.environ.setdefault("WANDB_NAME", self.folder.path.name)
        os.environ.setdefault("WANDB_DIR", str(self.folder.path))
        import wandb

        if self.state.run_id is None:
            self.state.run_id = os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12]
        self._run = wandb.init(
            project=project if isinstance(project, str) else None,
            id=self.state.run_id,
            resume="allow",
        )
        if self.state.offline and not self._run.offline:
            self.state.sent = 0  # the server has none of it
        self.state.offline = self._run.offline
        self._run.config.update(self.settings(), allow_val_change=True)
        # W&B's own step counter can't go back, and would drop the steps that a resumed run repeats.
        self._run.define_metric("*", step_metric="step")
        if self._run.url:
            self.say(f"W&B: {self._run.url}")

    def log(self, lines: list[Line]) -> None:
        for line in lines:
            self._run.log({"step": line["step"], **numbers(line)})

    def finish(self, run_state: str) -> None:
        self._run.summary.update(self.results())
        folder = Path(self._run.dir).parents[1]
        self._run.finish(exit_code=1 if run_state == "failed" else 0)
        if self.state.offline:
            attempts = f"{shell_word(folder)}/offline-run-*-{shlex.quote(str(self.state.run_id))}"
            self.say(f"W&B is offline, so nothing is sent yet. To send it: wandb sync {attempts}")
