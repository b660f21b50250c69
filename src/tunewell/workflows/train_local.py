"""Trains a job on this machine, in one of three ways.

- In this process, if one worker is enough.
- In worker processes that `launch.local` starts.
- As one of the workers that the user's own torchrun has started.

Each way checks the job and its data first, so that a job that is refused leaves no run folder.
"""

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
from tunewell.models.loading.libraries import quiet_libraries
from tunewell.prepare.examples import Prepared, prepare
from tunewell.prepare.inputs import Inputs
from tunewell.runs import consent
from tunewell.runs.endings import diagnosed, recorded
from tunewell.runs.folder import RunFolder, removed_if_refused
from tunewell.runs.stopping import stop_requests
from tunewell.tracking.report.live import shown_in_notebook, written_on_failure
from tunewell.training import attempt, distributed, setup
from tunewell.workflows.new_run import create_run, require_runnable


def start(inputs: Inputs, transcript: Transcript) -> RunFolder:
    """Makes a new run, and trains it to its end."""
    needs_new_process = _needs_new_process(inputs.job)
    with quiet_libraries(), environment({} if needs_new_process else inputs.job.env):
        prepared = prepare(inputs)
        workers = _workers_to_launch(prepared, needs_new_process)
        require_runnable(prepared, workers or 1)
        if workers is None:
            # The model is loaded before the folder is made, since loading may refuse the job.
            training = _InProcess(prepared)
            training.load_model(None)
            folder = create_run(prepared)
            with folder.owned():
                training.run(folder, transcript)
            return folder

    folder = create_run(prepared)
    transcript.attach(folder.log)
    with removed_if_refused(folder), written_on_failure(folder), shown_in_notebook(folder):
        local.run(folder, workers, (), prepared.job.env)
    return folder


def resume(
    folder: RunFolder, inputs: Inputs, overrides: Sequence[str], transcript: Transcript
) -> None:
    """Train a run from its newest checkpoint. `inputs` holds its job, with `overrides` applied."""
    needs_new_process = _needs_new_process(inputs.job)
    with quiet_libraries(), environment({} if needs_new_process else inputs.job.env):
        prepared = prepare(inputs, folder.read_setup().fingerprints)
        folder.forget_cluster()
        workers = _workers_to_launch(prepared, needs_new_process)
        require_runnable(prepared, workers or 1, overrides)
        if workers is None:
            with folder.owned():
                folder.forget_stop_requests()
                training = _InProcess(prepared)
                training.load_model(folder)
                training.run(folder, transcript)
            return

    transcript.attach(folder.log)
    with written_on_failure(folder), shown_in_notebook(folder):
        local.run(folder, workers, overrides, prepared.job.env)


class _InProcess:
    """Trains with this process as the only worker.

    This object holds the only reference to the model, and drops it as training begins. So after
    running out of memory, the model is freed before it is loaded again.
    """

    def __init__(self, prepared: Prepared) -> None:
        self._prepared = prepared
        self._ready: setup.Ready | None = None

    def load_model(self, folder: RunFolder | None) -> None:
        """Load the model for training. Given an existing run's `folder`, keep its choices."""
        self._ready = setup.get_ready(self._prepared, folder, World())

    def run(self, folder: RunFolder, transcript: Transcript) -> None:
        """Train to the end, reloading the model and trying again whenever memory runs out.

        The caller must hold the run folder's lock.
        """
        with (
            stop_requests() as stop,
            written_on_failure(folder),
            diagnosed(folder),
            recorded(folder),
            shown_in_notebook(folder),
        ):
            transcript.attach(folder.log)
            while True:
                try:
                    attempt.run(folder, self._take_model(), World(), stop, None)
                    return
                except OutOfMemory as error:
                    warn(f"{error}.")
                gc.collect()  # Until the handler ended, the error's traceback held the model.
                self.load_model(folder)

    def _take_model(self) -> setup.Ready:
        """Return the loaded model, and drop this object's reference to it."""
        assert self._ready
        ready = self._ready
        self._ready = None
        return ready


def _needs_new_process(job: Job) -> bool:
    """Return whether the job's `env` needs a new process, as CUDA has already read this one's."""
    may_use_cuda = job.compute.device in ("auto", "cuda") and job.compute.engine != "xla"
    return may_use_cuda and not machine.tpu() and gpus.needs_new_process(job.env)


def _workers_to_launch(prepared: Prepared, needs_new_process: bool) -> int | None:
    """Returns how many worker processes to start, or None to train in this process."""
    job = prepared.job
    compute = prepared.job.compute
    if needs_new_process:
        code.require_portable(job)
        if isinstance(compute.workers, int):
            return compute.workers
        return gpus.count_under(job.env) or 1

    devices.require_granted_gpu(compute)
    workers = prepared.workers()
    if workers == 1 and compute.engine_asked in ("auto", "native", "xla"):
        return None
    if code.is_portable(job):
        return workers

    # Functions that were given from Python can't reach another process. On a CPU, one process
    # gives the same result on all the cores, so it stands in unless the job asks for more.
    is_left_to_us = compute.workers == "auto" and compute.engine_asked in ("auto", "native")
    if not is_left_to_us or devices.device_of(compute) != "cpu":
        code.require_portable(job)  # This raises, since the job is not portable.
    return None


def start_under_torchrun(
    open_inputs: Callable[[], AbstractContextManager[Inputs]], transcript: Transcript
) -> RunFolder:
    """Start a new run in each of torchrun's workers. The main worker creates its folder."""
    world = joined()

    def check_and_create() -> Path:
        with open_inputs() as inputs, quiet_libraries():
            prepared = prepare(inputs)
            _require_as_launched(prepared.job, world)
            require_runnable(prepared, world.size)
            return create_run(prepared).path

    folder = RunFolder(world.from_main(check_and_create))
    # Another node may have a cache of its own. One that can't see the folder is refused below.
    if not world.is_main and folder.job.exists():
        consent.remember(folder)
    with removed_if_refused(folder) if world.is_main else nullcontext():
        _work_under_torchrun(folder, (), world, transcript)
    return folder


def resume_under_torchrun(
    folder: RunFolder,
    open_inputs: Callable[[], Inputs],
    overrides: Sequence[str],
    transcript: Transcript,
) -> None:
    """Resume a run in each of torchrun's workers, after the main worker has checked it."""
    world = joined()

    def check() -> None:
        folder.require_idle()
        folder.forget_cluster()
        with quiet_libraries():
            prepared = prepare(open_inputs(), folder.read_setup().fingerprints)
        require_runnable(prepared, world.size, overrides)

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
    """Refuse a job that asks for a cluster, or for other workers than torchrun has started."""
    section = job.submitted_to
    if section:
        raise Refused(
            f"The job has a {section} section, but torchrun has started it. Set {section}=null."
        )
    if job.compute.workers not in ("auto", world.local_size):
        raise Refused(
            f"compute.workers is {job.compute.workers}, but torchrun has started "
            f"{world.local_size} on this node. Set compute.workers=auto."
        )
