"""Weights & Biases, through its own client, which reads the WANDB_* variables."""

import os
import uuid

from tunewell.tracking.base import Line, Tracker, numbers

# No crash reports, and no probes of the machine, which include a cloud's metadata address.
DEFAULTS = {
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_META": "true",
    "WANDB_CONSOLE": "off",
    "WANDB_INIT_TIMEOUT": "20",
}


class Wandb(Tracker):
    last_tries = 1  # its client retries by itself

    def open(self, step: int) -> None:
        project = self.job.track.wandb
        own = {"WANDB_NAME": self.folder.path.name, "WANDB_DIR": str(self.folder.path)}
        for name, value in (DEFAULTS | own | {"WANDB_PROJECT": "tunewell"}).items():
            os.environ.setdefault(name, value)
        import wandb

        self.record.setdefault("run_id", os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12])
        self._run = wandb.init(
            project=project if isinstance(project, str) else None,
            id=self.record["run_id"],
            resume="allow",
        )
        self._run.config.update(self.settings(), allow_val_change=True)
        # Its own count of steps can't go back, and would drop those that a resumed run repeats.
        self._run.define_metric("*", step_metric="step")
        if self._run.url:
            self.say(f"W&B: {self._run.url}")

    def log(self, lines: list[Line]) -> None:
        for line in lines:
            self._run.log({"step": line["step"], **dict(numbers(line))})

    def finish(self, state: str) -> None:
        self._run.summary.update(self.results())
        self._run.finish(exit_code=int(state == "failed"))
