"""Runs a sweep's trials, in turn locally or in parallel on a cluster, and finishes the best."""

import math
import time
from contextlib import suppress
from typing import Any

from tunewell.console import say, shell_word, short_path, transcribed, warn
from tunewell.errors import Failed, Interrupted, Refused, plural, require_extra
from tunewell.files import write_text
from tunewell.job import loading, text
from tunewell.job.schema import Job
from tunewell.job.unused_keys import useless
from tunewell.judging.verdict import Verdict, figure
from tunewell.runs import consent
from tunewell.runs.folder import RunFolder, is_run
from tunewell.runs.records import SweepTrial
from tunewell.tasks import default_models
from tunewell.tracking.report import spare, sweep_page
from tunewell.workflows import status
from tunewell.workflows.resume import resume
from tunewell.workflows.start import start
from tunewell.workflows.sweep.comparable import ranked_fairly
from tunewell.workflows.sweep.folder import SweepFolder
from tunewell.workflows.sweep.jobs import trial_job

UNSEARCHABLE = ("name", "output", "sweep", "trial", "eval.metric", "slurm", "ray")
MAX_CRASHES = 3  # This limits a trial's attempts, as a local crash ends the sweep's process too.
SECONDS_BETWEEN_LOOKS = 2


def sweep(job: Job) -> dict[str, Any]:
    """Run or resume a job's hyperparameter search, and return its trials and the best run."""
    _require_searchable(job)
    require_extra("sweep", "A sweep", "optuna")
    job = ranked_fairly(job)
    if job.ray:  # Its trials may have been submitted from another machine.
        consent.remember_cluster(job.ray.cluster)
    folder = SweepFolder(job)
    with folder.owned(), spare.used_if_killed(folder.path):
        folder.keep_rows_from_python(job)
        try:
            return _Sweep(job, folder).run()
        except Exception as error:
            with suppress(OSError, Refused):  # the folder may be what failed
                sweep_page.write(folder.path, folder.record, "failed", str(error))
            raise
        except KeyboardInterrupt:
            sweep_page.write(folder.path, folder.record, "interrupted")
            going = " Its submitted trials go on." if job.submitted_to else ""
            raise Interrupted(
                f"The sweep has stopped.{going} The same command takes it up again."
            ) from None


def _require_searchable(job: Job) -> None:
    """Refuse a job whose `sweep` section is missing, or has keys or values that can't be used."""
    if job.sweep is None:
        raise Refused(
            "The job has no sweep section. Add one, as in 'sweep.space={train.epochs: [2, 4]}'."
        )
    if job.sweep.parallel and job.sweep.parallel > 1 and not job.submitted_to:
        raise useless(
            "sweep.parallel", "without a slurm or ray section, each trial takes the whole machine"
        )
    for key, candidates in job.sweep.space.items():
        if key in UNSEARCHABLE or key.startswith(("sweep.", "trial.")):
            raise Refused(
                f"sweep.space: {key} must be the same for all trials. Remove it from there."
            )
        values = candidates
        if isinstance(candidates, dict):
            ((kind, (low, high)),) = candidates.items()
            # Also try a fraction, so that a key that takes only integers refuses the range.
            values = [low, high] if kind == "int" else [low, high, low + (high - low) / math.pi]
        try:
            for value in values:
                trial_job(job, {key: value})
        except Refused as error:
            raise Refused(f"sweep.space: {error}") from None


class _Sweep:
    def __init__(self, job: Job, folder: SweepFolder) -> None:
        assert job.sweep
        self._job = job
        self._settings = job.sweep
        self._folder = folder
        self._record = folder.record
        self._trials = folder.record.trials

    def run(self) -> dict[str, Any]:
        """Run trials until the budget or the search space is used up, and return the result."""
        budget = self._settings.trials
        at_once = 1
        if self._job.submitted_to:
            at_once = self._settings.parallel or min(4, math.ceil(budget / 2))
        if self._trials:
            say(f"Going on with the sweep {short_path(self._folder.path)}.")
            self._save()
        for trial in self._active():
            self._launch(trial)
        is_exhausted = False
        while True:
            for trial in self._active():
                self._look_at(trial)
            has_more = len(self._trials) < budget and not is_exhausted
            if has_more and len(self._active()) < at_once:
                is_exhausted = not self._add_trial()
            elif self._active():
                time.sleep(SECONDS_BETWEEN_LOOKS)
            else:
                return self._conclude()

    def _active(self) -> list[SweepTrial]:
        return [trial for trial in self._trials if trial.state == "running"]

    def _add_trial(self) -> bool:
        """Choose the next values and launch their trial. Return False if all have been tried."""
        from tunewell.workflows.sweep import search

        settings = self._settings
        higher_is_better = self._record.higher_is_better
        values = search.propose(
            settings.space, self._trials, settings.trials, higher_is_better, self._job.train.seed
        )
        if values is None:
            say(f"All {plural(len(self._trials), 'combination')} have been tried.")
            return False
        number = len(self._trials) + 1
        trial = SweepTrial(
            run=f"{self._folder.path.name}-trial-{number}", values=values, state="running"
        )
        trial.bar = search.bar(self._trials, higher_is_better)
        if self._folder.run(trial.run).path.exists():
            raise Refused(
                f"The name {trial.run} is in use. Remove that run, or choose another name=NAME."
            )
        self._trials.append(trial)
        self._save()
        overrides = " ".join(f"{key}={value}" for key, value in values.items())
        say(f"Trial {number} of {settings.trials}: {overrides}")
        self._launch(trial)
        return True

    def _launch(self, trial: SweepTrial) -> None:
        """Start a trial's run, or resume it if it was interrupted."""
        run = self._folder.run(trial.run)
        self._keep_default_model()
        if is_run(run.path):
            # The stored trial is trusted as far as the user's job is. If it asks to run other
            # code or reach other places, the sweep is refused.
            consent.remember(run, trial_job(self._job, trial.values))
            consent.job_of(run)
        try:
            if not is_run(run.path):
                job = trial_job(
                    self._job, trial.values, name=trial.run, trial={"bar": trial.bar}, hub=None
                )
                job.track.registered_name = None  # Only the winner is registered.
                with transcribed() as transcript:
                    start(job, transcript)
                return
            now = status.current_status(run)
            has_crashed_often = now.reason is not None and now.attempt >= MAX_CRASHES
            if now.state == "interrupted" and not has_crashed_often:
                resume(run, ())
        except (Failed, Refused) as error:
            earlier = [each.reason for each in self._trials]
            if isinstance(error, Refused) and earlier[:-1] == [str(error)]:
                # The first two trials were refused alike, so the job is at fault.
                raise
            self._end(trial, "failed", str(error))

    def _keep_default_model(self) -> None:
        """Give a job without a model the default that an earlier trial has chosen.

        So all trials have the same model, even if the sweep goes on with other hardware.
        """
        if self._job.model or "model" in self._settings.space:
            return
        for trial in self._trials:
            run = self._folder.run(trial.run)
            model = _stored_job(run).model if is_run(run.path) else ""
            if model in default_models.names():
                self._job = self._job.model_copy(update={"model": model})
                return

    def _look_at(self, trial: SweepTrial) -> None:
        """Check a trial's run and, if it has ended, record its state, score and learning curve."""
        run = self._folder.run(trial.run)
        now = status.current_status(run)
        if now.is_active:
            return
        verdict = Verdict.from_summary(run.read_summary().to_dict())
        if now.state != "succeeded" or verdict is None:
            self._end(trial, "failed", now.reason or f"It is {now.state}.")
            return
        self._record.metric = verdict.metric
        self._record.higher_is_better = verdict.higher_is_better
        key = f"eval/{verdict.metric}"
        steps = now.steps or 1
        trial.score = run.read_summary().to_dict()[key]
        trial.curve = [
            (line["step"] / steps, line[key])
            for line in run.metrics()
            if line.get(key) is not None and line["step"]
        ]
        self._end(trial, "pruned" if run.read_summary().to_dict().get("pruned") else "succeeded")

    def _end(self, trial: SweepTrial, state: str, reason: str | None = None) -> None:
        trial.state = state
        trial.reason = reason
        self._save()
        if trial.score is None:
            warn(f"{trial.run} has failed, and the sweep goes on. {reason}")
        else:
            ending = "was stopped early" if state == "pruned" else "has ended"
            say(f"{trial.run} {ending}: eval/{self._record.metric} {figure(trial.score)}")

    def _save(self, state: str = "running") -> None:
        self._record.space = self._settings.space
        self._folder.save()
        sweep_page.write(self._folder.path, self._record, state)

    def _conclude(self) -> dict[str, Any]:
        """Finish the best trial, write its job to best.yaml, and return the sweep's result."""
        finished = [trial for trial in self._trials if trial.state == "succeeded"]
        if not finished:
            has_run = any(self._folder.run(trial.run).path.exists() for trial in self._trials)
            raise (Failed if has_run else Refused)(
                f"No trial has succeeded. {self._trials[-1].reason}"
            )
        sign = 1 if self._record.higher_is_better else -1
        winner = max(finished, key=lambda trial: sign * (trial.score or 0.0))
        self._keep_default_model()
        job = trial_job(self._job, winner.values)
        best = self._finish_winner(winner, job)
        self._record.best = best.path.name
        self._record.job = text.dump(job.model_dump(exclude_unset=True, exclude_none=True))
        write_text(self._folder.path / "best.yaml", self._record.job)
        consent.remember(RunFolder(self._folder.path), job)
        self._save("succeeded")
        say(f"The sweep's page is {short_path(self._folder.path / 'report.html')}")
        say(
            "To train the winner again: "
            f"tunewell train {shell_word(self._folder.path / 'best.yaml')}"
        )
        trials = [
            {
                "run": str(self._folder.run(trial.run).path),
                "values": trial.values,
                "score": trial.score,
                "state": trial.state,
            }
            | ({"reason": trial.reason} if trial.reason else {})
            for trial in self._trials
        ]
        scores = best.read_summary().select("eval/", "test/")
        return {
            "best": str(best.path),
            "metric": self._record.metric,
            "scores": scores,
            "job": self._record.job,
            "trials": trials,
        }

    def _finish_winner(self, winner: SweepTrial, job: Job) -> RunFolder:
        """Finish the best trial as an ordinary run, which scores the test rows and uploads it."""
        run = self._folder.run(winner.run)
        has_test_rows = bool((run.read_setup().data or {}).get("rows", {}).get("test"))
        has_more_to_do = has_test_rows or job.hub or job.track.registered_name
        if run.remote_path() and has_more_to_do:  # Its files are out of reach, so it is repeated.
            run = self._folder.run(f"{winner.run}-tested")
            if not is_run(run.path):
                with transcribed() as transcript:
                    start(job.model_copy(update={"name": run.path.name}), transcript)
        elif not run.remote_path():
            _reopen(run, job, again=bool(has_more_to_do))
        consent.remember(run, job)
        now = status.current_status(run)
        if not now.is_active and now.state != "succeeded":
            say(f"The winner is {winner.run}. It now goes on as a plain run.")
            resume(run, ())
        if status.current_status(run).is_active:
            status.wait(run)
        return run


def _stored_job(run: RunFolder) -> Job:
    """Read a trial's job as it is stored. Nothing that it names may be executed or contacted."""
    return loading.undumped(run.job.read_text(encoding="utf-8"))


def _reopen(run: RunFolder, job: Job, again: bool) -> None:
    """Turn a trial into an ordinary run. With `again`, mark it as interrupted, for resuming."""
    stored = _stored_job(run)
    if stored.trial is None:
        return
    stored.trial, stored.hub, stored.track = None, job.hub, job.track
    status.wait_for_job_to_exit(run)  # The old cluster job would be mistaken for the resumed one.
    with run.owned():
        if again:
            run.set_status(state="interrupted")
        write_text(run.job, loading.dump(stored))
