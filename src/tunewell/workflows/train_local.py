"""Trains a job on this machine: in this process, by workers, or under the user's torchrun."""

import gc
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from tunewell.console import Transcript, warn
from tunewell.engines.process_group import joined
from tunewell.engines.world import World
from tunewell.errors import OutOfMemory, Refused
from tunewell.hardware import devices, gpus, machine
from tunewell.hardware.machine import environment
from tunewell.job import code
from tunewell.job.schema import Job
from tunewell.launch import local
from tunewell.models.libraries import quiet_libraries
from tunewell.prepare.examples import Prepared, prepare
from tunewell.prepare.inputs import Inputs
from tunewell.runs.endings import diagnosed, recorded
from tunewell.runs.folder import RunFolder, removed_if_refused
from tunewell.runs.stopping import stop_requests
from tunewell.tracking.report.live import shown_in_notebook
from tunewell.training import attempt, distributed
from tunewell.workflows.new_run import frozen, require_means


def start(inputs: Inputs, transcript: Transcript) -> RunFolder:
    """A job that is refused leaves no folder."""
    apart = _needs_new_process(inputs.job)
    with quiet_libraries(), environment({} if apart else inputs.job.env):
        prepared = prepare(inputs)
        workers = _workers(prepared, apart)
        require_means(prepared, workers or 1)
        if workers is None:
            ready = [attempt.get_ready(prepared, None, World())]
            folder = frozen(prepared)
            with folder.owned():
                _alone(folder, ready, transcript)
            return folder
    folder = frozen(prepared)
    transcript.attach(folder.log)
    with removed_if_refused(folder), shown_in_notebook(folder):
        local.run(folder, workers, (), prepared.job.env)
    return folder


def resume(
    folder: RunFolder, inputs: Inputs, overrides: Sequence[str], transcript: Transcript
) -> None:
    setup = folder.read("setup")
    apart = _needs_new_process(inputs.job)
    with quiet_libraries(), environment({} if apart else inputs.job.env):
        prepared = prepare(inputs, setup["fingerprints"])
        folder.forget_cluster()
        workers = _workers(prepared, apart)
        require_means(prepared, workers or 1, overrides)
        if workers is None:
            with folder.owned():
                folder.forget_stop_requests()
                _alone(folder, [attempt.get_ready(prepared, folder, World())], transcript)
            return
    transcript.attach(folder.log)
    with shown_in_notebook(folder):
        local.run(folder, workers, overrides, prepared.job.env)


def start_under_torchrun(
    opened: Callable[[], AbstractContextManager[Inputs]], transcript: Transcript
) -> RunFolder:
    """Under the user's own torchrun, the first worker makes the folder while the others wait."""
    world = joined()

    def make() -> Path:
        with opened() as inputs, quiet_libraries():
            prepared = prepare(inputs)
            _require_as_launched(prepared.job, world)
            require_means(prepared, world.size)
            return frozen(prepared).path

    folder = RunFolder(world.from_main(make))
    with removed_if_refused(folder) if world.is_main else nullcontext():
        _work_under_torchrun(folder, (), world, transcript)
    return folder


def resume_under_torchrun(
    folder: RunFolder,
    opened: Callable[[], Inputs],
    overrides: Sequence[str],
    transcript: Transcript,
) -> None:
    world = joined()

    def check() -> None:
        folder.require_idle()
        folder.forget_cluster()
        with quiet_libraries():
            prepared = prepare(opened(), folder.read("setup")["fingerprints"])
        require_means(prepared, world.size, overrides)

    world.from_main(check)
    _work_under_torchrun(folder, overrides, world, transcript)


def _work_under_torchrun(
    folder: RunFolder, overrides: Sequence[str], world: World, transcript: Transcript
) -> None:
    with (
        stop_requests(quietly=not world.is_main) as stop,
        diagnosed(folder) if world.is_main else nullcontext(),
    ):
        distributed.work(folder, overrides, world, transcript, stop)


def _require_as_launched(job: Job, world: World) -> None:
    if where := job.submitted_to:
        raise Refused(
            f"The job has a {where} section, but torchrun has started it. Set {where}=null."
        )
    if job.compute.workers not in ("auto", world.local_size):
        raise Refused(
            f"compute.workers is {job.compute.workers}, but torchrun has started "
            f"{world.local_size} on this node. Set compute.workers=auto."
        )


def _needs_new_process(job: Job) -> bool:
    may_use_cuda = job.compute.device in ("auto", "cuda") and job.compute.engine != "xla"
    return may_use_cuda and not machine.tpu() and gpus.needs_new_process(job.env)


def _workers(prepared: Prepared, apart: bool) -> int | None:
    """How many to launch. None: this process trains alone, which it may not if `apart`."""
    count = _count_workers(prepared, apart)
    if count is None or code.is_portable(prepared.job):
        return count
    compute = prepared.job.compute
    may_train_alone = compute.workers == "auto" and compute.engine_asked in ("auto", "native")
    if not (may_train_alone and not apart and devices.device_of(compute) == "cpu"):
        code.require_portable(prepared.job)
    return None  # on all the cores, and with the same result


def _count_workers(prepared: Prepared, apart: bool) -> int | None:
    compute = prepared.job.compute
    if apart and isinstance(compute.workers, int):
        return compute.workers
    if apart:
        return gpus.count_under(prepared.job.env) or 1
    devices.require_granted_gpu(compute)
    count, engine = prepared.workers(), compute.engine_asked
    return None if count == 1 and engine in ("auto", "native", "xla") else count


def _alone(folder: RunFolder, ready: list[attempt.Ready], transcript: Transcript) -> None:
    """Takes its network out of the list, so that it can let go of it."""
    prepared = ready[0].prepared
    with stop_requests() as stop, diagnosed(folder), recorded(folder), shown_in_notebook(folder):
        transcript.attach(folder.log)
        while True:
            try:
                return attempt.run(folder, ready.pop(), World(), stop, None)
            except OutOfMemory as error:
                warn(f"{error}.")
            gc.collect()
            ready.append(attempt.get_ready(prepared, folder, World()))
