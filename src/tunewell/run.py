"""Makes a job's run folder, and has it trained: in this process, or by workers."""

import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.util import find_spec
from pathlib import Path

from tunewell import attempt, teamwork
from tunewell.data.steps import StepPlan
from tunewell.engines.joining import joined
from tunewell.engines.team import Team
from tunewell.errors import Refused
from tunewell.hardware.choices import count_workers
from tunewell.hardware.machine import environment
from tunewell.job import zero
from tunewell.job.loading import dump
from tunewell.job.schema import Job
from tunewell.launch import local
from tunewell.models.blueprint import quiet_libraries
from tunewell.prepare.examples import Prepared, prepare
from tunewell.prepare.inputs import Inputs
from tunewell.progress import Transcript
from tunewell.runs.endings import recorded
from tunewell.runs.folder import RunFolder, create
from tunewell.runs.stopping import stop_requests
from tunewell.storage import remove_folder, write_text


def start(inputs: Inputs, transcript: Transcript) -> RunFolder:
    """A job that is refused leaves no folder."""
    with quiet_libraries():
        prepared = prepare(inputs)
        workers = _workers(prepared)
        require_engine(prepared, workers or 1)
        if workers is None:
            ready = attempt.get_ready(prepared, None, Team())
            folder = frozen(prepared)
            with folder.owned():
                _alone(folder, ready, transcript)
            return folder
    folder = frozen(prepared)
    transcript.attach(folder.log)
    with _removed_if_refused(folder):
        local.run(folder, workers, (), prepared.job.env)
    return folder


def resume(
    folder: RunFolder, inputs: Inputs, overrides: Sequence[str], transcript: Transcript
) -> None:
    setup = folder.read("setup")
    with quiet_libraries():
        prepared = prepare(inputs, setup["fingerprints"])
        workers = _workers(prepared)
        require_engine(prepared, workers or 1, overrides)
        if workers is None:
            with folder.owned():
                folder.forget_stop_requests()
                _alone(
                    folder, attempt.get_ready(prepared, setup.get("hardware"), Team()), transcript
                )
            return
    transcript.attach(folder.log)
    local.run(folder, workers, overrides, prepared.job.env)


def start_with_team(
    opened: Callable[[], AbstractContextManager[Inputs]], transcript: Transcript
) -> RunFolder:
    """Under the user's own torchrun, the first worker makes the folder while the others wait."""
    team = joined()

    def make() -> Path:
        with opened() as inputs, quiet_libraries():
            prepared = prepare(inputs)
            _require_as_launched(prepared.job, team)
            require_engine(prepared, team.size)
            return frozen(prepared).path

    folder = RunFolder(team.from_leader(make))
    with (
        _removed_if_refused(folder) if team.leads else nullcontext(),
        stop_requests(quietly=not team.leads) as stop,
    ):
        teamwork.work(folder, (), team, transcript, stop)
    return folder


def resume_with_team(
    folder: RunFolder,
    opened: Callable[[], Inputs],
    overrides: Sequence[str],
    transcript: Transcript,
) -> None:
    team = joined()

    def check() -> None:
        folder.require_idle()
        with quiet_libraries():
            prepared = prepare(opened(), folder.read("setup")["fingerprints"])
        require_engine(prepared, team.size, overrides)

    team.from_leader(check)
    with stop_requests(quietly=not team.leads) as stop:
        teamwork.work(folder, overrides, team, transcript, stop)


def _require_as_launched(job: Job, team: Team) -> None:
    if job.compute.workers not in ("auto", team.local_size):
        raise Refused(
            f"compute.workers is {job.compute.workers}, but torchrun has started {team.local_size} "
            "on this node. Set compute.workers=auto."
        )


@contextmanager
def _removed_if_refused(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except Refused:
        remove_folder(folder.path)
        raise


def _workers(prepared: Prepared) -> int | None:
    """How many to launch. None: this process trains alone."""
    job, lengths = prepared.job, prepared.splits["train"].lengths
    plan = StepPlan(lengths, job.train)
    step = len(plan.examples(1))
    tokens = int(plan.steps * step * lengths.mean())
    count = count_workers(job.compute, prepared.blueprint.size, not job.lora, step, tokens)
    return None if count == 1 and job.compute.engine_asked in ("auto", "native") else count


def require_engine(
    prepared: Prepared, workers: int, overrides: Sequence[str] | None = None
) -> None:
    """`overrides` are those of a run that is being resumed, whose DeepSpeed file has passed."""
    job = prepared.job
    if job.compute.engine_asked != "deepspeed":
        return
    if find_spec("deepspeed") is None:
        raise Refused("The deepspeed engine needs an extra: pip install 'tunewell[deepspeed]'.")
    if job.train.optimizer == "adafactor":
        raise Refused(
            "DeepSpeed flattens the weights, and so loses Adafactor's factoring. "
            "Set compute.engine=fsdp2, or train.optimizer=adamw."
        )
    if overrides is None or any("deepspeed" in word.partition("=")[0] for word in overrides):
        zero.require_agreement(
            job, StepPlan(prepared.splits["train"].lengths, job.train).steps, workers
        )


def frozen(prepared: Prepared) -> RunFolder:
    """A new run's folder, which holds all that a worker needs to know."""

    def fill(draft: RunFolder) -> None:
        job = prepared.job.model_copy(deep=True, update={"name": draft.path.name})
        for source in job.data.sources().values():
            if source.title:  # rows from Python move in, so that the run can be resumed
                source.path = [Path(shutil.copy(source.path[0], draft.path)).name]
        if (settings := job.compute.deepspeed) and settings.file:
            settings.file = shutil.copyfile(settings.file, draft.path / "deepspeed.json").name
        write_text(draft.job, dump(job))
        draft.write("setup", {"fingerprints": prepared.fingerprints})
        if prepared.skipped:
            lines = (json.dumps(row) + "\n" for row in prepared.skipped)
            write_text(draft.path / "skipped.jsonl", "".join(lines))

    return create(Path(prepared.job.output), prepared.job.name, prepared.job.model, fill)


def _alone(folder: RunFolder, ready: attempt.Ready, transcript: Transcript) -> None:
    with stop_requests() as stop, recorded(folder), environment(ready.prepared.job.env):
        transcript.attach(folder.log)
        attempt.run(folder, ready, Team(), stop, None)
