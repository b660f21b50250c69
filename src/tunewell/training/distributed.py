"""Runs one worker of a distributed run: locks the run's folder, and shares errors among workers."""

import os
import traceback
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from threading import Event

import torch
import torch.distributed as dist

from tunewell import console
from tunewell.engines.world import World
from tunewell.errors import Failed, Interrupted, OutOfMemory, Refused, first_line, plural
from tunewell.hardware import machine
from tunewell.hardware.devices import claim, require_granted_gpu
from tunewell.job.schema import Job
from tunewell.job.slurm_gpus import gpus_of
from tunewell.job.values import seconds_of
from tunewell.models.loading.libraries import quiet_libraries
from tunewell.prepare.examples import prepare
from tunewell.prepare.inputs import open_inputs
from tunewell.runs import consent, endings
from tunewell.runs.folder import RunFolder
from tunewell.runs.watch import GRACE_SECONDS, Fault, Watch
from tunewell.training import attempt, setup

# Errors with these words mean that another worker has ended, and its error is the one to report.
_CONTACT = ("gloo", "nccl", "connection closed", "connection reset", "broken pipe")


def work(
    folder: RunFolder,
    overrides: Sequence[str],
    world: World,
    transcript: console.Transcript,
    stop: Event,
) -> None:
    """Run one worker of a distributed training run, from the job stored in the run's folder.

    Either all workers return, or all raise the same error.
    """
    with ExitStack() as stack:
        stack.enter_context(quiet_libraries())
        stack.enter_context(nullcontext() if world.is_main else console.muted())
        _require_shared(folder, world, world.from_main(lambda: _take_over(folder, stack)))
        transcript.attach(folder.log)
        job = consent.unchecked_job_of(folder, *overrides)
        watch = Watch(
            folder,
            world.rank,
            world.size,
            seconds_of(job.compute.timeout),
            lambda: (world.collectives, world.activity),
        )

        def give_up(fault: Fault) -> None:
            if world.is_main:
                with suppress(OSError):
                    folder.set_status(state="failed", reason=fault.message)

        stack.enter_context(watch.running(give_up))
        with (
            endings.recorded(folder) if world.is_main else nullcontext(),
            _sharing_faults(folder, watch),
        ):
            watch.expects_progress = True
            _check_devices(job, world)
            watch.expects_progress = False
            fingerprints = folder.read_setup().fingerprints
            with console.muted():  # The launcher has already printed these messages.
                prepared = prepare(open_inputs(job), fingerprints)
            ready = setup.get_ready(prepared, folder, world)
            attempt.run(folder, ready, world, stop, watch)


def _take_over(folder: RunFolder, stack: ExitStack) -> str:
    """Lock the run's folder for this attempt, and return the name of a new marker file in it.

    The other workers look for that file to check that they see the same folder.
    """
    stack.enter_context(folder.owned())
    # The launcher of a queued run has already done this.
    if folder.read_status().state != "queued":
        folder.forget_stop_requests()
    folder.forget_workers()
    folder.workers.mkdir()
    mark = uuid.uuid4().hex
    (folder.workers / mark).touch()
    return mark


def _require_shared(folder: RunFolder, world: World, mark: str) -> None:
    """Refuse the run unless every node sees the marker file `mark` in the run's folder."""
    node_if_blind = None if folder.shows(mark) else machine.node_name()
    blind = [node for node in world.gather(node_if_blind) if node]
    if blind:
        message = (
            f"Node {blind[0]} can't see the run's folder, {folder.path}. "
            "Set output to a folder that all nodes share."
        )
        if world.is_main:
            folder.set_status(state="failed", reason=message)
        raise Refused(message)


def _check_devices(job: Job, world: World) -> None:
    """Check that every node has its GPUs, and that an all-reduce gives the right sum."""
    granted = gpus_of(job.slurm).number if job.slurm and "SLURM_JOB_ID" in os.environ else 0
    gpus = torch.cuda.device_count()
    on_gpus = job.compute.device == "cuda" or (job.compute.device == "auto" and (granted or gpus))
    fault = None
    if on_gpus and gpus < world.local_size:
        fault = (
            f"On {machine.node_name()}, torch {torch.__version__} sees {plural(gpus, 'GPU')} for "
            f"{plural(world.local_size, 'worker')}. "
            "Run `tunewell doctor` there, or set compute.device=cpu."
        )
    elif not on_gpus:
        try:
            require_granted_gpu(job.compute)
        except Refused as refusal:
            fault = str(refusal)
    faults = [message for message in world.gather(fault) if message]
    if faults:
        raise Refused(faults[0])
    claim(job.compute, world.local_rank, world.local_size)
    total = torch.ones((), device="cuda" if on_gpus else "cpu")
    world.collectives += 1
    dist.all_reduce(total)
    if total != world.size:
        raise Refused(f"On {machine.node_name()}, a sum over the workers is wrong. Check its GPUs.")


@contextmanager
def _sharing_faults(folder: RunFolder, watch: Watch) -> Iterator[None]:
    """Make all workers raise the error of whichever worker fails first within the block."""
    try:
        yield
    except Interrupted:
        raise
    except Exception as error:
        lost = isinstance(error, RuntimeError) and any(w in str(error).lower() for w in _CONTACT)
        if not watch.fault(GRACE_SECONDS if lost else 0):
            with suppress(OSError), folder.log.open("a", encoding="utf-8") as log:
                log.write(f"{watch.name}:\n{traceback.format_exc()}")
            if lost:
                cause = f"{watch.name} lost contact with another ({first_line(error)})"
                message = endings.failure(folder, cause)
            else:
                message = endings.explained(error, folder, watch.name)
            watch.report(
                message,
                refused=isinstance(error, Refused),
                lost=lost,
                out_of_memory=isinstance(error, OutOfMemory),
            )
        fault = watch.fault()
        assert fault is not None
        if fault.refused:
            raise Refused(fault.message) from None
        raise Failed(fault.message) from None
