"""The job's DeepSpeed settings: a stage, or a DeepSpeed file that must not contradict the job."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from tunewell.errors import Refused, first_line, quoted
from tunewell.job.schema import Compute, Job, Zero
from tunewell.job.values import count_of

OFFLOADS = ("offload_optimizer", "offload_param")
# Options that round what workers exchange, or update only some weights, and so move the result.
LOSSY = ("zero_quantized_weights", "zero_quantized_gradients",
         "zero_quantized_nontrainable_weights", "zenflow")  # fmt: skip
OPTIMIZERS = {"adam": "adamw", "adamw": "adamw", "fusedadam": "adamw", "sgd": "sgd"}
SCHEDULES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}


def section(job: Job, hidden: int) -> dict[str, Any]:
    """`zero_optimization`, with each "auto" worked out as transformers does."""
    asked = job.compute.deepspeed or Zero.model_construct()
    own = _without_auto(_file(asked).get("zero_optimization", {}))
    stage = asked.stage or own.get("stage", 3)
    if asked.offload is not None:
        own = {key: value for key, value in own.items() if key not in OFFLOADS}
        own |= {key: {"device": "cpu"} for key in OFFLOADS[: stage - 1] if asked.offload}
    sizes = {"reduce_bucket_size": hidden**2, "allgather_bucket_size": 2**24}
    if stage == 3:
        sizes |= {
            "stage3_prefetch_bucket_size": int(0.9 * hidden**2),
            "stage3_param_persistence_threshold": 10 * hidden,
            "stage3_max_reuse_distance": 0,  # by default, a billion weights stay gathered
            "sub_group_size": 2**24,
        }
    return sizes | own | {"stage": stage}


def precision(compute: Compute) -> str | None:
    """What the job's DeepSpeed file says of bf16, if it says anything but "auto"."""
    if compute.engine_asked != "deepspeed" or not compute.deepspeed:
        return None
    bf16 = _file(compute.deepspeed).get("bf16")
    enabled = bf16.get("enabled") if isinstance(bf16, dict) else None
    return None if not isinstance(enabled, bool) else "bf16" if enabled else "fp32"


def stage_and_offload(job: Job) -> tuple[int, bool]:
    """For the calculated memory. A file that is not DeepSpeed's is refused later."""
    with suppress(Refused, AttributeError, TypeError):
        own = section(job, 1)
        return own["stage"], own.get("offload_optimizer", {}).get("device") == "cpu"
    return 3, False


def require_agreement(job: Job, steps: int, workers: int) -> None:
    """The job's defaults are filled in."""
    asked = job.compute.deepspeed or Zero.model_construct()
    config = _without_auto(_file(asked))
    try:
        _require_supported(config, asked)
        for key, theirs, job_key, ours in _comparisons(config, job, steps, workers):
            if theirs is not None and theirs != ours:
                raise Refused(
                    f"{asked.file}: {key} is {quoted(theirs)}, but {job_key} is {quoted(ours)}. "
                    'Write "auto" in the file, or make the two agree.'
                )
    except (AttributeError, TypeError) as error:
        raise Refused(
            f"{asked.file} is not laid out as DeepSpeed's ({error}). Correct it."
        ) from None


def _require_supported(config: dict[str, Any], asked: Zero) -> None:
    own = config.get("zero_optimization", {})
    if asked.file and (asked.stage or own.get("stage", 3 if own else 0)) not in (2, 3):
        raise Refused(
            f"{asked.file}: zero_optimization.stage must be 2 or 3. "
            "To train without sharding, remove compute.deepspeed."
        )
    for key in (*OFFLOADS, *LOSSY):
        if own.get(key) and (key in LOSSY or own[key].get("device") == "nvme"):
            cause = "would change the result" if key in LOSSY else "can go to the cpu, not to nvme"
            raise Refused(f"{asked.file}: zero_optimization.{key} {cause}. Remove it.")


def _comparisons(
    config: dict[str, Any], job: Job, steps: int, workers: int
) -> Iterator[tuple[str, Any, str, Any]]:
    """The file's key and value, and the job's."""
    train, precision = job.train, job.compute.precision
    yield "train_batch_size", config.get("train_batch_size"), "train.batch_size", train.batch_size
    parts = [
        config.get(k) for k in ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    ]
    if None not in parts:
        product = "train_micro_batch_size_per_gpu x gradient_accumulation_steps x workers"
        yield product, parts[0] * parts[1] * workers, "train.batch_size", train.batch_size  # type: ignore[operator]
    yield "gradient_clipping", config.get("gradient_clipping"), "train.clip", train.clip
    for name in ("fp16", "bf16"):
        if precision != "auto" or name == "fp16":
            enabled = config.get(name, {}).get("enabled")
            yield f"{name}.enabled", enabled, f"compute.precision={name}", precision == name
    if kind := config.get("optimizer", {}).get("type"):
        yield (
            "optimizer.type",
            OPTIMIZERS.get(kind.lower(), kind),
            "train.optimizer",
            train.optimizer,
        )
    if kind := config.get("scheduler", {}).get("type"):
        yield "scheduler.type", SCHEDULES.get(kind, kind), "train.schedule", train.schedule
    ours = {
        "lr": ("train.learning_rate", train.learning_rate),
        "weight_decay": ("train.weight_decay", train.weight_decay),
        "betas": ("AdamW's", [0.9, 0.999]),
        "eps": ("AdamW's", 1e-8),
        "warmup_max_lr": ("train.learning_rate", train.learning_rate),
        "warmup_min_lr": ("the first step's rate", 0),
        "warmup_num_steps": ("train.warmup", count_of(train.warmup, steps)),
        "total_num_steps": ("the job's count of steps", steps),
    }
    for part in ("optimizer", "scheduler"):
        for key, value in config.get(part, {}).get("params", {}).items():
            if key in ours:
                yield f"{part}.params.{key}", value, *ours[key]


def _file(asked: Zero) -> dict[str, Any]:
    try:
        return dict(json.loads(Path(asked.file).read_bytes())) if asked.file else {}
    except (OSError, ValueError, TypeError, RecursionError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise Refused(
            f"compute.deepspeed: {asked.file} can't be read ({cause}). "
            "Give a DeepSpeed JSON file, or {stage: 3}."
        ) from None


def _without_auto(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_auto(inner) for key, inner in value.items() if inner != "auto"}
