"""The job's DeepSpeed settings: a stage, or a DeepSpeed file that must not contradict the job."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tunewell.errors import Refused, first_line, quoted
from tunewell.job.schema import Compute, Job, Zero
from tunewell.job.values import count_of

OFFLOADS = ("offload_optimizer", "offload_param")
# Options that round what workers exchange, or update only some weights, and so move the result.
LOSSY = ("zero_quantized_weights", "zero_quantized_gradients",
         "zero_quantized_nontrainable_weights", "zenflow")  # fmt: skip
# Options that DeepSpeed takes with and without `stage3_` in front, but not as both at once.
ALIASED = (
    "prefetch_bucket_size", "param_persistence_threshold", "model_persistence_threshold",
    "max_live_parameters", "max_reuse_distance", "gather_16bit_weights_on_model_save",
    "module_granularity_threshold", "use_all_reduce_for_fetch_params", "allgather_sequential",
)  # fmt: skip
OLD_OFFLOADS = {"cpu_offload": "offload_optimizer", "cpu_offload_param": "offload_param"}
# The keys of a DeepSpeed file that tunewell uses, checks against the job, or satisfies anyway.
HEEDED = (
    "zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu", "fp16", "bf16",
    "gradient_accumulation_steps", "gradient_clipping", "optimizer", "scheduler",
    "zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer", "steps_per_print",
)  # fmt: skip
OPTIMIZERS = {"adam": "adamw", "adamw": "adamw", "fusedadam": "adamw", "sgd": "sgd"}
SCHEDULES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}


class Sharding(NamedTuple):
    """A ZeRO stage, and whether the optimizer state is offloaded to the CPU."""

    stage: int
    offload: bool


class _Setting(NamedTuple):
    """Something that both the DeepSpeed file and the job may set."""

    file_key: str
    file_value: Any
    job_key: str
    job_value: Any


def section(job: Job, hidden: int) -> dict[str, Any]:
    """Builds DeepSpeed's `zero_optimization`, with each "auto" worked out as transformers does.

    Args:
        job: The job. Keys in `compute.deepspeed` override those of the DeepSpeed file.
        hidden: The model's hidden size, which sizes the buckets.
    """
    zero = job.compute.deepspeed or Zero.model_construct()
    options = _one_spelling(_without_auto(_read_file(zero).get("zero_optimization", {})))
    stage = zero.stage or options.get("stage", 3)
    if zero.offload is not None:
        options = {key: value for key, value in options.items() if key not in OFFLOADS}
    if zero.offload:
        for key in OFFLOADS[: stage - 1]:  # stage 2 can offload only the optimizer
            options[key] = {"device": "cpu"}
    sizes = {"reduce_bucket_size": hidden**2, "allgather_bucket_size": 2**24}
    if stage == 3:
        sizes |= {
            "stage3_prefetch_bucket_size": int(0.9 * hidden**2),
            "stage3_param_persistence_threshold": 10 * hidden,
            "stage3_max_reuse_distance": 0,  # by default, a billion weights stay gathered
            "sub_group_size": 2**24,
        }
    return sizes | options | {"stage": stage}


def _one_spelling(options: dict[str, Any]) -> dict[str, Any]:
    """Return ZeRO options with their aliases and old names replaced by the current names."""
    renamed = {}
    for key, value in options.items():
        if key in ALIASED:
            renamed[f"stage3_{key}"] = value
        elif key not in OLD_OFFLOADS:
            renamed[key] = value
        elif value:
            renamed.setdefault(OLD_OFFLOADS[key], {"device": "cpu"})
    return renamed


def ignored_parts(job: Job) -> list[str]:
    """Return the top-level keys of the job's DeepSpeed file that tunewell ignores."""
    config = _read_file(job.compute.deepspeed or Zero.model_construct())
    return [key for key, value in config.items() if key not in HEEDED and value]


def precision(compute: Compute) -> str | None:
    """Returns "bf16" or "fp32" if the job's DeepSpeed file turns bf16 on or off."""
    if compute.engine_asked != "deepspeed" or not compute.deepspeed:
        return None
    bf16 = _read_file(compute.deepspeed).get("bf16")
    if not isinstance(bf16, dict) or not isinstance(bf16.get("enabled"), bool):
        return None
    return "bf16" if bf16["enabled"] else "fp32"


def stage_and_offload(job: Job) -> Sharding:
    """Return the job's ZeRO stage and whether it offloads, for the memory estimate.

    An invalid DeepSpeed file gives stage 3 without offloading. A later check refuses that file.
    """
    try:
        options = section(job, hidden=1)
        offload = options.get("offload_optimizer", {}).get("device") == "cpu"
    except (Refused, AttributeError, TypeError):
        return Sharding(stage=3, offload=False)
    return Sharding(options["stage"], offload)


def require_agreement(job: Job, steps: int, workers: int) -> None:
    """Refuses a DeepSpeed file that contradicts the job, or asks for what is not supported.

    Args:
        job: The job, with its defaults filled in.
        steps: The number of optimizer steps in the whole run.
        workers: The number of workers on all nodes together.
    """
    zero = job.compute.deepspeed or Zero.model_construct()
    config = _without_auto(_read_file(zero))
    try:
        _require_supported(config, zero)
        for setting in _shared_settings(config, job, steps, workers):
            if setting.file_value is not None and setting.file_value != setting.job_value:
                raise Refused(
                    f"{zero.file}: {setting.file_key} is {quoted(setting.file_value)}, "
                    f"but {setting.job_key} is {quoted(setting.job_value)}. "
                    'Write "auto" in the file, or make the two agree.'
                )
    except (AttributeError, TypeError) as error:
        raise Refused(
            f"{zero.file} is not laid out as DeepSpeed's ({error}). Correct it."
        ) from None


def _require_supported(config: dict[str, Any], zero: Zero) -> None:
    options = config.get("zero_optimization", {})
    default_stage = 3 if options else 0
    if zero.file and (zero.stage or options.get("stage", default_stage)) not in (2, 3):
        raise Refused(
            f"{zero.file}: zero_optimization.stage must be 2 or 3. "
            "To train without sharding, remove compute.deepspeed."
        )
    for key in OFFLOADS:
        if options.get(key) and options[key].get("device") == "nvme":
            raise Refused(
                f"{zero.file}: zero_optimization.{key} can go to the cpu, not to nvme. Remove it."
            )
    for key in ALIASED:
        alias = f"stage3_{key}"
        if key in options and alias in options and options[key] != options[alias]:
            raise Refused(f"{zero.file}: {key} and {alias} are one option. Keep one of them.")
    for key in LOSSY:
        if options.get(key):
            raise Refused(
                f"{zero.file}: zero_optimization.{key} would change the result. Remove it."
            )


def _shared_settings(
    config: dict[str, Any], job: Job, steps: int, workers: int
) -> Iterator[_Setting]:
    """Yield each setting that both the DeepSpeed file and the job can make, with both values."""
    train = job.train
    batch_size = config.get("train_batch_size")
    yield _Setting("train_batch_size", batch_size, "train.batch_size", train.batch_size)
    micro_batch = config.get("train_micro_batch_size_per_gpu")
    accumulation = config.get("gradient_accumulation_steps")
    if micro_batch is not None and accumulation is not None:
        factors = "train_micro_batch_size_per_gpu x gradient_accumulation_steps x workers"
        batch_size = micro_batch * accumulation * workers
        yield _Setting(factors, batch_size, "train.batch_size", train.batch_size)
    yield _Setting("gradient_clipping", config.get("gradient_clipping"), "train.clip", train.clip)

    for name in ("fp16", "bf16"):
        if name == "bf16" and job.compute.precision == "auto":
            continue  # the file decides: see `precision`
        in_file = config.get(name, {}).get("enabled")
        in_job = job.compute.precision == name
        yield _Setting(f"{name}.enabled", in_file, f"compute.precision={name}", in_job)

    optimizer = config.get("optimizer", {}).get("type")
    if optimizer:
        optimizer = OPTIMIZERS.get(optimizer.lower(), optimizer)
        yield _Setting("optimizer.type", optimizer, "train.optimizer", train.optimizer)
    scheduler = config.get("scheduler", {}).get("type")
    if scheduler:
        scheduler = SCHEDULES.get(scheduler, scheduler)
        yield _Setting("scheduler.type", scheduler, "train.schedule", train.schedule)

    counterparts = {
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
            if key in counterparts:
                job_key, job_value = counterparts[key]
                yield _Setting(f"{part}.params.{key}", value, job_key, job_value)


def _read_file(zero: Zero) -> dict[str, Any]:
    if not zero.file:
        return {}
    try:
        return dict(json.loads(Path(zero.file).read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise Refused(
            f"compute.deepspeed: {zero.file} can't be read ({cause}). "
            "Give a DeepSpeed JSON file, or {stage: 3}."
        ) from None


def _without_auto(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_auto(inner) for key, inner in value.items() if inner != "auto"}
