"""Translates LLaMA-Factory's options to job keys.

LLaMA-Factory's defaults are written into the job, since tunewell's differ.
"""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tunewell.errors import Refused
from tunewell.files import read_json
from tunewell.importer import datasets, other_work
from tunewell.importer.launch import Launch
from tunewell.job.loading import BLANK
from tunewell.job.trackers import TRACKERS

TASKS = {"sft": "sft", "pt": "sft", "dpo": "dpo", "kto": "kto", "rm": "reward"}
PAIR_LOSSES = {"sigmoid": None, "ipo": "ipo", "simpo": "simpo", "orpo": "orpo"}
RATED_STAGES = ("dpo", "kto", "rm")  # These are never packed, and train without dropout.
GPUS_PER_NODE = 8  # on the usual large node
TEMPLATES = ("llama2", "alpaca", "chatml")
REPORT_TO = [name for name, spec in TRACKERS.items() if spec.keys[0] == f"track.{name}"]
SCHEDULES = {
    "cosine": "cosine",
    "linear": "linear",
    "constant": "constant",
    "constant_with_warmup": "constant",
}
OPTIMIZERS = {"adamw_torch": "adamw", "adamw_torch_fused": "adamw", "adamw_hf": "adamw",
              "adafactor": "adafactor", "sgd": "sgd"}  # fmt: skip
# Options that tunewell doesn't need, grouped by the reason that the user is told.
UNNEEDED = {
    "micro-batches are sized in tokens": ("per_device_eval_batch_size", "batching_strategy"),
    "every step is in metrics.jsonl": ("logging_steps", "plot_loss", "logging_strategy"),
    "rows are tokenized once, into a cache": (
        "preprocessing_num_workers", "dataloader_num_workers", "overwrite_cache", "tokenized_path",
    ),
    "the attention kernel is chosen and checked for you": (
        "flash_attn", "enable_liger_kernel", "use_unsloth", "kernel_config.name",
    ),
    "a run is never overwritten, and `resume` continues it": (
        "overwrite_output_dir", "resume_from_checkpoint", "save_only_model",
    ),
    "see compute.timeout": ("ddp_timeout",),
    "the best model is always the one kept": ("load_best_model_at_end",),
    "the engine is chosen by the model's size; see compute.engine": ("dist_config.name", "fsdp"),
}  # fmt: skip


def _as_number(value: Any) -> Any:
    """Converts a text that is a number, so that the job file reads plainly."""
    if not isinstance(value, str):
        return value
    with suppress(ValueError):
        return int(value)
    with suppress(ValueError):
        number = float(value)
        if math.isfinite(number):
            return int(number) if number.is_integer() else number
    return value


class Translation:
    """Builds a tunewell job from a LLaMA-Factory run's options.

    Each option is removed as it is translated. Those that remain go to `launch.left_out`.

    Args:
        launch: The run to translate.
        locate: Resolves one of the run's relative paths.
    """

    def __init__(self, launch: Launch, locate: Callable[[str], Path]) -> None:
        self._launch = launch
        self._locate = locate
        self._left_out = launch.left_out
        self._options = {key: value for key, value in launch.options.items() if value is not None}
        self.notes: list[str] = []

    def _take(self, name: str, default: Any = None) -> Any:
        """Remove an option and return its value, as a number if it spells one."""
        return _as_number(self._options.pop(name, default))

    def _flag(self, name: str) -> bool:
        return other_work.is_true(self._options.pop(name, ""))

    def _choice(self, name: str, known: dict[str, str], default: str) -> str:
        """Remove an option and map it through `known`. An unknown value gets the default."""
        value = str(self._take(name, default))
        if value not in known and not BLANK.search(value):
            self._left_out[name] = f"there is no {value}, so {known[default]} is used"
            value = default
        return known.get(value, value)

    def _path(self, value: Any) -> str:
        path = self._locate(str(value))
        return str(path) if path.exists() else str(value)

    def job(self) -> dict[str, Any]:
        """Return the job as a nested dict. Call this only once, since it consumes the options."""
        stage = str(self._take("stage", "sft"))
        self._take("do_train")
        self._take("do_eval")
        if stage not in TASKS or self._options.get("pref_loss", "sigmoid") not in PAIR_LOSSES:
            raise Refused(
                f"Only the stages {', '.join(TASKS)} can be imported, and for pref_loss only "
                f"{', '.join(PAIR_LOSSES)}."
            )
        model = self._path(self._take("model_name_or_path", "<model_name_or_path>"))
        adapters = [self._path(name) for name in other_work.adapters_in(self._options)]
        if len(adapters) > 1:
            raise Refused(f"adapter_name_or_path: {other_work.merge_advice(model, adapters)}")
        self._take("adapter_name_or_path")
        if self._launch.is_v1:
            self.notes.append(f"v1's files name no stage. If it isn't {stage}, change the task.")
        data = self._data(stage)
        job = {
            **self._folder(),
            "task": TASKS[stage],
            "model": adapters[0] if adapters else model,
            "revision": self._options.pop("model_revision", None),
            "trust_remote_code": self._flag("trust_remote_code") or None,
            "data": data,
            "lora": self._lora(stage, continues=bool(adapters)),
            "train": self._train(stage, data),
            "eval": self._eval(data),
            "save": self._save(),
            "compute": self._compute(),
            "env": self._launch.env or None,
            "track": self._track(),
            "hub": self._hub(),
            "slurm": self._slurm(),
            "ray": self._ray(),
        }
        reasons = {name: reason for reason, names in UNNEEDED.items() for name in names}
        for name in self._options:
            self._left_out[name] = reasons.get(name, "tunewell has no such option")
        return dict(_prune(job))

    def _slurm(self) -> dict[str, Any]:
        slurm = dict(self._launch.slurm)
        for key in ("nodes", "cpus_per_node"):
            if key in slurm:
                slurm[key] = _as_number(slurm[key])
        return slurm

    def _ray(self) -> dict[str, Any] | None:
        workers = self._take("ray_num_workers")
        if not workers:
            return None
        nodes = 1
        gpus = workers
        if isinstance(workers, int) and workers > GPUS_PER_NODE:
            gpus = math.gcd(workers, GPUS_PER_NODE)
            nodes = workers // gpus
        self.notes.append("ray.nodes x ray.gpus_per_node is ray_num_workers; fit it to your nodes.")
        return {"cluster": "<cluster>", "nodes": nodes, "gpus_per_node": gpus}

    def _track(self) -> dict[str, bool] | None:
        trackers = set(re.findall(r"\w+", str(self._take("report_to", "")))) - {"none"}
        others = sorted(trackers - set(REPORT_TO))
        if others:
            self._left_out["report_to"] = (
                f"for {', '.join(others)} set track to one of {', '.join(REPORT_TO)}"
            )
        return {name: True for name in REPORT_TO if name in trackers} or None

    def _hub(self) -> dict[str, Any] | None:
        if "hub_model_id" not in self._options or not self._flag("push_to_hub"):
            return None
        every_save = self._take("hub_strategy", "every_save") != "end"
        if "hub_private_repo" not in self._options:
            self.notes.append("The Hub repository is private. hub.private=false publishes it.")
        private = other_work.is_true(self._take("hub_private_repo", True))
        return {"repo": self._take("hub_model_id"), "every_save": every_save, "private": private}

    def _folder(self) -> dict[str, Any]:
        written = str(self._take("output_dir", ""))
        if BLANK.search(written):
            return {"output": written}
        if not written:
            return {}
        path = Path(written).expanduser().absolute()
        return {"name": path.name, "output": str(path.parent)}

    def _data(self, stage: str) -> dict[str, Any]:
        data = self._sources(stage)
        holdout = self._take("val_size", 0)
        if "eval" not in data:
            data["holdout"] = _percent(holdout) if isinstance(holdout, float) else holdout

        template = str(self._take("template", ""))
        if template in TEMPLATES or BLANK.search(template):
            data["template"] = template
        elif template and stage != "pt":
            self._left_out["template"] = (
                f"in place of {template}, the tokenizer's own is used. A base model may have none, "
                "and then gets instruction-answer or plain; see what `plan` shows"
            )
        has_context = "context" in str([data.get("columns"), data["train"]])
        if has_context and template not in ("llama2", "alpaca"):
            self.notes.append(
                "An input follows its instruction after a blank line, not a line break."
            )

        if self._flag("train_on_prompt"):
            data["loss_on"] = "all"
        elif self._flag("mask_history"):
            data["loss_on"] = "last"
        data["max_length"] = self._take("cutoff_len", 2048)
        pixels = self._take("image_max_pixels")
        if isinstance(pixels, int):
            data["max_image_size"] = math.isqrt(pixels)
            self.notes.append("data.max_image_size caps an image's longer side, not its area.")
        return data

    def _sources(self, stage: str) -> dict[str, Any]:
        """Return the `train`, `eval` and `columns` keys of the job's `data` section.

        A data set whose file can't be found gets a placeholder as its path.
        """
        folder = str(self._take("dataset_dir", "data"))
        limits = dict.fromkeys(("train", "eval"), self._take("max_samples"))
        if limits["train"]:
            self.notes.append("max_samples has become a seeded sample, not each file's first rows.")
        if not isinstance(_as_number(self._options.get("train_size")), float):
            limits["train"] = self._take("train_size", limits["train"])
        data: dict[str, Any] = {}
        for split, option, default in (
            ("train", "dataset", "<dataset>"),
            ("eval", "eval_dataset", ""),
        ):
            names = str(self._take(option, default))
            if not names:
                continue
            entries = self._datasets(names, folder, stage)
            sources = [entry.source for entry in entries]
            if limits[split]:
                sources = [source | {"limit": limits[split]} for source in sources]
            if (
                len(entries) == 1
                and data.setdefault("columns", entries[0].columns) == entries[0].columns
            ):
                data[split] = sources[0]
            else:
                pairs = zip(sources, entries, strict=True)
                data[split] = [_prune(source | {"columns": each.columns}) for source, each in pairs]
        if isinstance(data.get("train"), list) and self._options.get("interleave_probs"):
            self._take("mix_strategy")
            weights = str(self._take("interleave_probs")).split(",")
            for source, weight in zip(data["train"], weights, strict=False):
                source["weight"] = _as_number(weight.strip())
            self.notes.append("An epoch has as many examples as all the data sets together.")
        return data

    def _datasets(self, names: str, folder: str, stage: str) -> list[datasets.Dataset]:
        if self._launch.is_v1:
            return datasets.look_up_v1(names, self._locate, self._left_out)
        has_blank = BLANK.search(names + folder)
        if not has_blank and (self._locate(folder) / "dataset_info.json").is_file():
            return datasets.look_up(names, self._locate(folder), stage, self._left_out)
        self.notes.append(f"No dataset_info.json in {folder} names the file of {names}.")
        blanks = [n if BLANK.search(n) else f"<file of {n.strip()}>" for n in names.split(",")]
        return [datasets.Dataset({"path": blank}, {}) for blank in blanks]

    def _lora(self, stage: str, continues: bool) -> dict[str, Any] | None:
        kind = self._take("finetuning_type", "lora")
        if kind == "full":
            return None
        if kind != "lora":
            raise Refused(
                f"finetuning_type is {kind}, and tunewell trains full or lora. Choose one."
            )
        targets = [name.strip() for name in str(self._take("lora_target", "all")).split(",")]
        quantize = None
        if str(self._options.get("quantization_bit")) == "4":  # any other is left out
            self._take("quantization_bit")
            quantize = "4bit"
        if continues:
            for name in ("lora_rank", "lora_alpha", "lora_dropout", "use_dora", "use_rslora"):
                self._take(name)
            self.notes.append("The adapter trains on, with its own rank and targets.")
            return {"targets": "all-linear", "quantize": quantize}
        dropout = self._take("lora_dropout")
        if dropout and stage in RATED_STAGES:
            self._left_out["lora_dropout"], dropout = f"{TASKS[stage]} trains without dropout", None
        variants = [name for name in ("dora", "rslora") if self._flag(f"use_{name}")]
        if len(variants) > 1:
            self._left_out["use_rslora"] = "lora.variant is DoRA or rsLoRA, not both"
        return {
            "rank": self._take("lora_rank", 8),
            "alpha": self._take("lora_alpha"),
            "dropout": dropout,
            "targets": None if targets == ["all"] else targets,
            "variant": variants[0] if variants else None,
            "quantize": quantize,
        }

    def _train(self, stage: str, data: dict[str, Any]) -> dict[str, Any]:
        train = {"batch_size": self._batch_size()}
        is_neat = self._flag("neat_packing")
        is_packed = other_work.is_true(self._take("packing", stage == "pt")) or is_neat
        if is_packed and stage not in RATED_STAGES:  # LLaMA-Factory ignores packing there.
            train = {"batch_tokens": _product(train["batch_size"], data["max_length"])}
            self.notes.append(
                "For packing, train.batch_tokens is that many rows of cutoff_len tokens. "
                "Examples in one row don't attend to each other."
            )
        elif stage == "pt":
            data["on_too_long"] = "truncate"
        steps = self._take("max_steps", -1)
        epochs = self._take("num_train_epochs", 3)
        if steps == -1:
            train["epochs"] = epochs
        else:
            train["steps"] = steps
        warmup = self._warmup()
        if warmup and self._options.get("lr_scheduler_type") == "constant":
            self._left_out["the warm-up"], warmup = "the schedule constant has none", 0
        train |= {
            "learning_rate": self._take("learning_rate", "5e-5"),
            "schedule": self._choice("lr_scheduler_type", SCHEDULES, "linear"),
            "warmup": warmup,
            "weight_decay": self._take("weight_decay", 0),
            "clip": self._take("max_grad_norm", 1),
            "optimizer": self._choice("optim", OPTIMIZERS, "adamw_torch"),
        }
        if not other_work.is_true(self._take("freeze_vision_tower", True)):
            train["vision"] = True
        return train | self._preferences(stage) | {"seed": self._take("seed", 42)}

    def _preferences(self, stage: str) -> dict[str, Any]:
        if stage not in ("dpo", "kto"):
            return {}
        keys = {"beta": self._take("pref_beta", self._take("dpo_beta"))}
        if stage == "kto":
            weights = {
                "good": self._take("kto_chosen_weight"),
                "bad": self._take("kto_rejected_weight"),
            }
            return keys | {"class_weights": weights}
        keys["loss"] = PAIR_LOSSES[self._take("pref_loss", "sigmoid")]
        if keys["loss"] == "simpo":
            keys |= {"beta": keys["beta"] or 0.1, "gamma": self._take("simpo_gamma")}
        return keys

    def _batch_size(self) -> Any:
        """Return the global batch size, and add a note on how it was computed, if it was."""
        per_device = self._take("per_device_train_batch_size", 8)
        if "global_batch_size" in self._options:
            return self._take("global_batch_size")
        accumulation = self._take("gradient_accumulation_steps", 1)
        devices = _product(_as_number(self._launch.nodes), _as_number(self._launch.devices or 1))
        note = (
            f"A step's batch is {per_device} on each device x {accumulation} accumulated x "
            f"{devices} in all."
        )
        if not self._launch.devices:
            note += " The file names no devices; --devices gives their number."
        self.notes.append(note)
        return _product(per_device, accumulation, devices)

    def _warmup(self) -> Any:
        ratio = self._take("warmup_ratio", 0)
        steps = self._take("warmup_steps", 0)
        if isinstance(steps, float):  # a share, as newer versions allow
            return _percent(steps)
        return steps or _percent(ratio)

    def _eval(self, data: dict[str, Any]) -> dict[str, Any]:
        name = "eval_strategy" if "eval_strategy" in self._options else "evaluation_strategy"
        strategy = self._take(name, "no")
        steps = self._take("eval_steps") or _as_number(self._options.get("logging_steps", 500))
        if strategy != "no" and not (data.get("eval") or data.get("holdout")):
            del data["holdout"]
            self.notes.append("It evaluates, and no validation set is named, so rows are held out.")
        interval = self._interval("eval_steps", steps)
        every = None
        if strategy == "steps":
            every = interval
        elif BLANK.search(str(strategy)):
            every = strategy
        return {"every": every, "patience": self._take("early_stopping_steps")}

    def _save(self) -> dict[str, Any]:
        strategy = self._take("save_strategy", "steps")
        steps = self._take("save_steps", 500)
        if strategy == "no":
            self._left_out["save_strategy"] = "a run always keeps a checkpoint to resume from"
            every = None
        elif strategy == "steps":
            every = self._interval("save_steps", steps)
        else:
            every = strategy
        return {"every": every, "keep": self._take("save_total_limit")}

    def _interval(self, name: str, steps: Any) -> Any:
        if isinstance(steps, float):
            self._left_out[name] = "give a number of steps, not a share"
            return None
        return steps

    def _compute(self) -> dict[str, Any]:
        deepspeed = self._take("deepspeed")
        if deepspeed:
            deepspeed = self._path(deepspeed)
            if Path(deepspeed).is_file() and _stage_of(Path(deepspeed)) in (0, 1):
                self._left_out["deepspeed"] = "below stage 2 the native engine does the same"
                deepspeed = None

        bf16 = self._flag("bf16")
        pure_bf16 = self._flag("pure_bf16")
        precision = None
        if bf16 or pure_bf16:
            precision = "bf16"
        elif not deepspeed and self._flag("fp16"):
            precision = "fp16"
        return {
            "precision": precision,
            "deepspeed": deepspeed,
            "recompute": self._flag("gradient_checkpointing") or None,
        }


def _stage_of(file: Path) -> object:
    try:
        return read_json(file).get("zero_optimization", {}).get("stage", 0)
    except (OSError, ValueError, AttributeError):
        return None  # `train` says what is wrong with it


def _product(*factors: Any) -> Any:
    """Multiply integers. With placeholders among them, return text such as "<NNODES> x 8"."""
    known = math.prod(factor for factor in factors if isinstance(factor, int))
    blanks = [str(factor) for factor in factors if not isinstance(factor, int)]
    if not blanks:
        return known
    if known == 1:
        return " x ".join(blanks)
    return " x ".join([*blanks, str(known)])


def _percent(ratio: Any) -> Any:
    """Format a ratio such as 0.1 as "10%". Return zero or a placeholder unchanged."""
    if not ratio or isinstance(ratio, str):
        return ratio
    return f"{100 * ratio:g}%"


def _prune(value: Any) -> Any:
    """Drops unset keys and empty sections."""
    if not isinstance(value, dict):
        return value
    pruned = {key: _prune(inner) for key, inner in value.items()}
    return {key: inner for key, inner in pruned.items() if inner is not None and inner != {}}
