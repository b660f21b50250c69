"""Carries out a merge, and records it in a run folder with a status and a summary."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tunewell import tracking
from tunewell.console import Transcript, say, short_path, warn
from tunewell.errors import Failed, Refused, first_line
from tunewell.exporters import merge_check, merged_model
from tunewell.exporters.card import write_card
from tunewell.exporters.checkpoint import export_checkpoint
from tunewell.files import atomic_folder, remove_folder
from tunewell.hardware import machine
from tunewell.hardware.cpu import heap
from tunewell.hardware.cpu.matmul import DTYPES
from tunewell.job import code, stored
from tunewell.job.schema import Job
from tunewell.models.heads import LANGUAGE_MODEL
from tunewell.models.heads import registry as head_registry
from tunewell.models.loading.libraries import quiet_libraries
from tunewell.models.loading.source import locate
from tunewell.models.weights.merging import Merged
from tunewell.runs import consent, effects
from tunewell.runs.checkpoints import Checkpoints
from tunewell.runs.endings import recorded
from tunewell.runs.folder import RunFolder, create, opened
from tunewell.runs.records import Summary
from tunewell.tracking import uploaders
from tunewell.tracking.report import live
from tunewell.training import results
from tunewell.workflows.merge.request import MergeRequest, store

NOTICEABLE_ROUNDING = 0.1  # of the adapter's update


@dataclass(frozen=True)
class _Result:
    """What writing and checking the merged model have measured."""

    precision: str
    rounding_error: float  # as a share of the adapter's update
    peak_bytes: int  # while writing
    checked_whole: bool  # or else layer by layer
    logit_difference: float
    tolerance: float

    def metrics(self) -> dict[str, float]:
        return {
            "merge/max_logit_difference": self.logit_difference,
            "merge/tolerance": self.tolerance,
            "merge/rounding_error": self.rounding_error,
        }


def start(request: MergeRequest, transcript: Transcript) -> RunFolder:
    """Makes a merge's run and carries it out. An adapter that is refused leaves no folder."""
    job = request.job
    tracking.require(job, "merge")
    with quiet_libraries(), _open_adapter(request) as merged:
        folder = create(Path(job.output), job.name, job.model, partial(store, request))
        consent.remember(folder, job, only=effects.ALL_BUT_DATA)  # A merge doesn't check the data.
        with folder.owned():
            _attempt(folder, request, merged, transcript)
    return folder


def resume(folder: RunFolder, job: Job, transcript: Transcript) -> None:
    """Run an existing merge again from the beginning, since a merge has no checkpoints."""
    source = folder.read_setup().merge
    assert source
    paths = source.model_dump(include={"adapter", "base"}, exclude_none=True)
    moved = {key: stored.current_place(path, folder.path) for key, path in paths.items()}
    request = MergeRequest(job, source.model_copy(update=moved))
    with folder.owned(), quiet_libraries(), _open_adapter(request) as merged:
        _attempt(folder, request, merged, transcript)


@contextmanager
def _open_adapter(request: MergeRequest) -> Iterator[Merged]:
    """Open the adapter that is to be merged, together with its base model."""
    source = request.source
    with tempfile.TemporaryDirectory() as scratch:
        adapter = source.adapter
        if source.step is not None:
            _export_adapter(opened(Path(adapter)), source.step, request.job, Path(scratch))
            adapter = scratch
        model_source = locate(adapter, source.revision, source.base)
        try:
            merged = Merged(model_source, request.job.trust_remote_code)
        except Refused:
            raise
        except Exception as error:  # any library's complaint about the files
            fix = "Check its files."
            if "trust_remote_code" in str(error):
                fix = "Set trust_remote_code=true if you trust it."
            raise Refused(
                f"The adapter {source.adapter} can't be put on {model_source.root.name} "
                f"({first_line(error)}). {fix}"
            ) from None
        yield merged


def _export_adapter(run: RunFolder, step: int, job: Job, into: Path) -> None:
    """Save the adapter from the checkpoint of the run that is being merged."""
    checkpoints = Checkpoints(run.checkpoints, job.save.keep)
    if checkpoints.state(step) is None:
        raise Refused(f"{short_path(checkpoints.path(step))} is damaged. Merge another checkpoint.")
    trained_on = (run.read_setup().fingerprints or {}).get("model")
    base = locate(job.model, job.revision).root
    if trained_on and trained_on != base.fingerprint():
        raise Refused(f"model ({base.name}) has changed since the run began. Restore it to merge.")
    export_checkpoint(into, job, checkpoints.load(step, "weights"), facts=run.read_setup().data)


def _attempt(
    folder: RunFolder, request: MergeRequest, merged: Merged, transcript: Transcript
) -> None:
    """Write and check the merged model, and record the outcome in the merge's run folder."""
    heap.keep_freed_memory(False)
    precision = _precision(request, merged)
    trackers = tracking.chosen(request.job, "merge")
    with recorded(folder), uploaders.tracked(trackers, folder, request.job, 0) as end:
        transcript.attach(folder.log)
        folder.forget_stop_requests()
        folder.start_attempt(1)
        say(f"Run {short_path(folder.path)}: into {merged.source.root.name}, in {precision}.")
        if merged.quantization.method != "none":
            say(
                f"The base model is quantized ({merged.quantization.method}). "
                "The merged model holds its dequantized weights, so it is larger."
            )
        if _was_quantized(request.job) and not merged.quantization.is_4bit:
            say(
                "The adapter was trained beside 4-bit weights. It is merged into the original "
                "ones, so check the result with `tunewell eval`."
            )
        with atomic_folder(folder.model) as temporary:
            may_widen = request.source.precision == "auto"
            result = _write_and_check(temporary, folder, merged, precision, may_widen)
            folder.save(_summary(request, merged, result))  # even if the check then fails
            _require_agreement(result)
            _write_card(temporary, request, merged, result)
        folder.set_status(step=1)
        _report(folder, result)
        live.write(folder, "succeeded")
        end("succeeded")


def _precision(request: MergeRequest, merged: Merged) -> str:
    """Resolves `auto` to the precision of the base model's files."""
    dtype = DTYPES.get(request.source.precision, merged.stored_dtype)
    for name, known_dtype in DTYPES.items():
        if known_dtype == dtype:
            return name
    return "fp32"


def _was_quantized(job: Job) -> bool:
    """Return whether the adapter was trained on a base model in 4 bits."""
    return bool(job.lora and job.lora.quantize)


def _write_and_check(
    into: Path, folder: RunFolder, merged: Merged, precision: str, may_widen: bool
) -> _Result:
    """Write the merged model, and compare it with the base model under its adapter.

    With `may_widen`, a model whose update is lost in rounding is written again in fp32.
    """
    dtype = DTYPES[precision]
    rounding_error = merged_model.write(into, merged, dtype, folder.stop_request)
    if may_widen and rounding_error > NOTICEABLE_ROUNDING:
        say(
            f"Rounding to {precision} would move the weights by {rounding_error:.0%} of the "
            f"adapter's own update, so the model is written in fp32. compute.precision={precision} "
            "gives the smaller one."
        )
        remove_folder(into)
        into.mkdir()
        return _write_and_check(into, folder, merged, "fp32", may_widen=False)
    peak_bytes = machine.peak_memory()
    whole = merge_check.fits(merged)
    if not whole:
        say("The model doesn't fit in memory, so it is checked layer by layer.")
    comparison = merge_check.compare(into, merged, whole)
    return _Result(
        precision=precision,
        rounding_error=rounding_error,
        peak_bytes=peak_bytes,
        checked_whole=whole,
        logit_difference=comparison.max_difference,
        tolerance=merge_check.TOLERANCES[dtype] * max(1.0, comparison.max_logit),
    )


def _summary(request: MergeRequest, merged: Merged, result: _Result) -> Summary:
    return Summary.from_dict(
        {
            **result.metrics(),
            "task": request.job.task and code.name_of(request.job.task),
            "merge/source": request.source.adapter,
            "merge/into": merged.source.root.name,
            "merge/trained_quantized": _was_quantized(request.job),
            "merge/step": request.source.step,
            "merge/precision": result.precision,
            "merge/check": "whole" if result.checked_whole else "layer by layer",
            **({"merge/checked_with_an_image": True} if merge_check.uses_an_image(merged) else {}),
            "merge/writing_peak_gib": result.peak_bytes / 2**30,
            **results.versions(),
            "finished": time.time(),
        }
    )


def _require_agreement(result: _Result) -> None:
    """Fail if the merged model's outputs differ from the adapter's beyond the tolerance."""
    if result.logit_difference <= result.tolerance:  # This is false for NaN.
        return
    fix = "Use the adapter unmerged"
    if result.rounding_error:
        fix = "Merge with compute.precision=fp32"
    raise Failed(
        f"The merged model's logits differ from the adapter's by {result.logit_difference:.3g}, "
        f"beyond the {result.tolerance:.3g} that {result.precision} allows, so it is not kept. "
        f"{fix}."
    )


def _write_card(into: Path, request: MergeRequest, merged: Merged, result: _Result) -> None:
    """Write the merged model's card, with its source run's job and scores if it has one."""
    base = merged.source.root.name
    head = head_registry.of_adapter(merged.settings)
    if merged.model.can_generate():  # a multimodal model's adapter names no task
        head = LANGUAGE_MODEL
    metrics = result.metrics()
    if not request.source.trained:
        write_card(into, None, head, base, metrics, None, merged=True)
        return
    run = RunFolder(Path(request.source.adapter))
    if request.source.step is None:  # The run's scores don't apply to its other checkpoints.
        metrics = run.read_summary().select("eval/", "test/") | metrics
    write_card(into, request.job, head, base, metrics, run.read_setup().data, merged=True)


def _report(folder: RunFolder, result: _Result) -> None:
    """Print the outcome of the merge, with a warning if rounding has changed it noticeably."""
    if result.rounding_error > NOTICEABLE_ROUNDING:
        warn(
            f"Rounding to {result.precision} moves the weights by {result.rounding_error:.0%} of "
            "the adapter's own update. compute.precision=fp32 keeps all of it."
        )
    say(
        f"Done: logits within {result.logit_difference:.3g} of the adapter's "
        f"({result.tolerance:.3g} allowed)."
    )
    say(f"The model is in {short_path(folder.model)}")
