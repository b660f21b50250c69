"""A merge as a run: its folder, its status and its summary."""

import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from tunewell import tracking
from tunewell.console import Transcript, say, short_path, warn
from tunewell.errors import Failed, Refused, first_line
from tunewell.exporters import merge_check, merged_model
from tunewell.exporters.card import write_card
from tunewell.exporters.checkpoint import export_checkpoint
from tunewell.files import atomic_folder
from tunewell.hardware import heap, machine
from tunewell.hardware.matmul import DTYPES
from tunewell.job.schema import Job
from tunewell.models.libraries import quiet_libraries
from tunewell.models.source import locate
from tunewell.models.weights.merging import Merged
from tunewell.runs.checkpoints import Checkpoints
from tunewell.runs.endings import recorded
from tunewell.runs.folder import RunFolder, create
from tunewell.tracking import uploaders
from tunewell.tracking.report import live
from tunewell.training import results
from tunewell.workflows.merge.request import Request, job_of, store

NOTICEABLE_ROUNDING = 0.1  # of the adapter's update


def start(request: Request, transcript: Transcript) -> RunFolder:
    job = request.job
    tracking.require(job, curves=False)
    with quiet_libraries(), _opened(request) as merged:
        folder = create(Path(job.output), job.name, job.model, partial(store, request))
        with folder.owned():
            _attempt(folder, request, merged, transcript)
    return folder


def resume(folder: RunFolder, overrides: Sequence[str], transcript: Transcript) -> None:
    """A merge has no checkpoints, so it starts again."""
    request = Request(job_of(folder, overrides), **folder.read("setup")["merge"])
    with folder.owned(), quiet_libraries(), _opened(request) as merged:
        _attempt(folder, request, merged, transcript)


@contextmanager
def _opened(request: Request) -> Iterator[Merged]:
    with tempfile.TemporaryDirectory() as scratch:
        if request.step is not None:
            _adapter_at(RunFolder(Path(request.adapter)), request.step, request.job, Path(scratch))
        source = locate(request.adapter if request.step is None else scratch, request.revision)
        try:
            merged = Merged(source, request.job.trust_remote_code)
        except Refused:
            raise
        except Exception as error:  # any library's complaint about the files
            remote = "trust_remote_code" in str(error)
            raise Refused(
                f"The adapter {request.adapter} can't be put on {source.root.name} "
                f"({first_line(error)}). "
                + ("Set trust_remote_code=true if you trust it." if remote else "Check its files.")
            ) from None
        yield merged


def _adapter_at(run: RunFolder, step: int, job: Job, folder: Path) -> None:
    checkpoints = Checkpoints(run.checkpoints, job.save.keep)
    if checkpoints.state(step) is None:
        raise Refused(f"{short_path(checkpoints.path(step))} is damaged. Merge another checkpoint.")
    export_checkpoint(folder, job, checkpoints.load(step, "weights"))


def _attempt(folder: RunFolder, request: Request, merged: Merged, transcript: Transcript) -> None:
    heap.keep_freed_memory(False)
    dtype = DTYPES.get(request.precision, merged.stored_dtype)
    precision = next((name for name, known in DTYPES.items() if known == dtype), "fp32")
    trackers = tracking.chosen(request.job, curves=False)
    with recorded(folder), uploaders.tracked(trackers, folder, request.job, 0) as end:
        transcript.attach(folder.log)
        folder.forget_stop_requests()
        folder.start_attempt(1)
        say(f"Run {short_path(folder.path)}: into {merged.source.root.name}, in {precision}.")
        if quantized := bool(request.job.lora and request.job.lora.quantize):
            say(
                "The adapter was trained beside 4-bit weights. It is merged into the original "
                "ones, so check the result with `tunewell eval`."
            )
        with atomic_folder(folder.model) as temporary:
            lost = merged_model.write(temporary, merged, DTYPES[precision], folder.stop_request)
            peak = machine.peak_memory()
            if not (whole := merge_check.fits(merged)):
                say("The model doesn't fit in memory, so it is checked layer by layer.")
            difference, largest = merge_check.difference(temporary, merged, whole)
            tolerance = merge_check.TOLERANCES[DTYPES[precision]] * max(1.0, largest)
            figures = {
                "merge/max_logit_difference": difference,
                "merge/tolerance": tolerance,
                "merge/rounding_error": lost,
            }
            about = {
                "task": request.job.task,
                "merge/source": request.adapter,
                "merge/into": merged.source.root.name,
                "merge/trained_quantized": quantized,
                "merge/step": request.step,
                "merge/precision": precision,
                "merge/check": "whole" if whole else "layer by layer",
                "merge/writing_peak_gib": peak / 2**30,
            }
            folder.write(
                "summary", figures | about | results.versions() | {"finished": time.time()}
            )
            if not difference <= tolerance:
                fix = "Merge with compute.precision=fp32" if lost else "Use the adapter unmerged"
                raise Failed(
                    f"The merged model's logits differ from the adapter's by {difference:.3g}, "
                    f"beyond the {tolerance:.3g} that {precision} allows, so it is not kept. {fix}."
                )
            job = request.job if request.trained else None
            source = RunFolder(Path(request.adapter))
            facts = source.read("setup").get("data") if job else None
            # The source's scores are those of its best step, which a checkpoint need not be.
            scores = source.read("summary").items() if job and request.step is None else ()
            figures = {k: v for k, v in scores if k.startswith(("eval/", "test/"))} | figures
            write_card(temporary, job, merged.source.root.name, figures, facts, merged=True)
        folder.set_status(step=1)
        if lost > NOTICEABLE_ROUNDING:
            warn(
                f"Rounding to {precision} moves the weights by {lost:.0%} of the adapter's own "
                "update. compute.precision=fp32 keeps all of it."
            )
        say(f"Done: logits within {difference:.3g} of the adapter's ({tolerance:.3g} allowed).")
        say(f"The model is in {short_path(folder.model)}")
        live.write(folder, "succeeded")
        end("succeeded")
