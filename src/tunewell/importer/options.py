"""LLaMA-Factory's options as job keys. Its defaults are written out, since ours differ."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tunewell.errors import Refused
from tunewell.files import read_json
from tunewell.importer import datasets
from tunewell.importer.launch import Launch
from tunewell.job.loading import BLANK

TASKS = {"sft": "sft", "pt": "sft", "dpo": "dpo"}
TEMPLATES = ("llama2", "alpaca", "chatml")
TRACKERS = ("tensorboard", "mlflow", "wandb")
SCHEDULES = {
    "cosine": "cosine",
    "linear": "linear",
    "constant": "constant",
    "constant_with_warmup": "constant",
}
OPTIMIZERS = {"adamw_torch": "adamw", "adamw_torch_fused": "adamw", "adamw_hf": "adamw",
              "adafactor": "adafactor", "sgd": "sgd"}  # fmt: skip
# Options that have no counterpart because tunewell sees to it.
UNNEEDED = {
    "passes are sized in tokens": ("per_device_eval_batch_size", "packing", "neat_packing"),
    "every step is in metrics.jsonl": ("logging_steps", "plot_loss", "logging_strategy"),
    "rows are tokenized once, into a cache": (
        "preprocessing_num_workers", "dataloader_num_workers", "overwrite_cache", "tokenized_path",
    ),
    "the attention kernel is chosen and checked for you": (
        "flash_attn", "enable_liger_kernel", "use_unsloth",
    ),
    "a run is never overwritten, and `resume` continues it": (
        "overwrite_output_dir", "resume_from_checkpoint", "save_only_model",
    ),
    "see compute.timeout": ("ddp_timeout",),
    "the best model is always the one kept": ("load_best_model_at_end",),
    "it sizes no split; see data.holdout and data.train.limit": ("train_size",),
}  # fmt: skip


def typed(value: Any) -> Any:
    """A number where the text is one, so that the job file reads plainly."""
    for kind in (int, float):
        try:
            if isinstance(value, str) and math.isfinite(number := kind(value)):
                return int(number) if number == int(number) else number
        except ValueError:
            pass
    return value


class Translation:
    def __init__(self, launch: Launch, place: Callable[[str], Path]) -> None:
        """`place` gives the path that the script means."""
        self._launch, self._place, self.left = launch, place, launch.left
        self._options = {key: value for key, value in launch.options.items() if value is not None}
        self.notes: list[str] = []

    def _take(self, name: str, default: Any = None) -> Any:
        return typed(self._options.pop(name, default))

    def _flag(self, name: str) -> bool:
        return str(self._options.pop(name, "")).lower() in ("true", "1", "yes")

    def _choice(self, name: str, known: dict[str, str], default: str) -> str:
        value = str(self._take(name, default))
        if value not in known and not BLANK.search(value):
            self.left[name] = f"there is no {value}, so {known[default]} is used"
            value = default
        return known.get(value, value)

    def _path(self, value: Any) -> str:
        found = self._place(str(value))
        return str(found) if found.exists() else str(value)

    def job(self) -> dict[str, Any]:
        stage = str(self._take("stage", "sft"))
        self._take("do_train"), self._take("do_eval")
        if stage not in TASKS or self._take("pref_loss", "sigmoid") != "sigmoid":
            raise Refused(
                "Only the stages sft, pt and dpo, with the sigmoid loss, can be imported."
            )
        model = self._take("model_name_or_path", "<model_name_or_path>")
        job = {
            **self._folder(),
            "task": TASKS[stage],
            "model": self._path(self._take("adapter_name_or_path", model)),
            "revision": self._options.pop("model_revision", None),
            "trust_remote_code": self._flag("trust_remote_code") or None,
            "data": (data := self._data(stage)),
            "lora": self._lora(),
            "train": self._train(stage),
            "eval": self._eval(data),
            "save": self._save(),
            "compute": self._compute(),
            "env": self._launch.env or None,
            "track": self._track(),
            "hub": self._hub(),
            "slurm": {
                k: typed(v) if k in ("nodes", "cpus_per_node") else v
                for k, v in self._launch.slurm.items()
            }
            or None,
        }
        reasons = {name: reason for reason, names in UNNEEDED.items() for name in names}
        for name in self._options:
            self.left[name] = reasons.get(name, "tunewell has no such option")
        return dict(_pruned(job))

    def _track(self) -> dict[str, bool] | None:
        asked = set(re.findall(r"\w+", str(self._take("report_to", "")))) - {"none"}
        if others := sorted(asked - set(TRACKERS)):
            self.left["report_to"] = (
                f"for {', '.join(others)} set track to one of {', '.join(TRACKERS)}"
            )
        return {name: True for name in TRACKERS if name in asked} or None

    def _hub(self) -> dict[str, Any] | None:
        if "hub_model_id" not in self._options or not self._flag("push_to_hub"):
            return None
        every_save = self._take("hub_strategy", "every_save") != "end"
        self._take("hub_private_repo")
        return {"repo": self._take("hub_model_id"), "every_save": every_save, "private": True}

    def _folder(self) -> dict[str, Any]:
        written = str(self._take("output_dir", ""))
        if BLANK.search(written):
            return {"output": written}
        path = Path(written).expanduser().absolute()
        return {"name": path.name, "output": str(path.parent)} if written else {}

    def _data(self, stage: str) -> dict[str, Any]:
        folder = str(self._take("dataset_dir", "data"))
        data: dict[str, Any] = {}
        most = self._take("max_samples")
        for split, option in (("train", "dataset"), ("eval", "eval_dataset")):
            if not (names := str(self._take(option, "<dataset>" if split == "train" else ""))):
                continue
            if (
                BLANK.search(names + folder)
                or not (self._place(folder) / "dataset_info.json").is_file()
            ):
                data[split] = names if BLANK.search(names) else f"<file of {names}>"
                self.notes.append(f"No dataset_info.json in {folder} names the file of {names}.")
                continue
            source, columns = datasets.looked_up(names, self._place(folder), stage, self.left)
            if data.setdefault("columns", columns) != columns:
                raise Refused(
                    f"{option} has other columns than dataset. Convert them to one layout."
                )
            if most:
                source["limit"] = _product(most, names.count(",") + 1)
                self.notes.append(
                    "max_samples has become a seeded sample, not each file's first rows."
                )
            data[split] = source
        share = self._take("val_size", 0)
        if "eval" not in data:
            data["holdout"] = _share(share) if isinstance(share, float) else share
        template = str(self._take("template", ""))
        if template in TEMPLATES or BLANK.search(template):
            data["template"] = template
        elif template and stage != "pt":
            self.left["template"] = f"the tokenizer's own is used in place of {template}"
        if "context" in data.get("columns", ()) and template not in ("llama2", "alpaca"):
            self.notes.append(
                "An input follows its instruction after a blank line, not a line break."
            )
        learned = (
            "all"
            if self._flag("train_on_prompt")
            else "last"
            if self._flag("mask_history")
            else None
        )
        return data | {"loss_on": learned, "max_length": self._take("cutoff_len", 2048)}

    def _lora(self) -> dict[str, Any] | None:
        kind = self._take("finetuning_type", "lora")
        if kind == "full":
            return None
        if kind != "lora":
            raise Refused(
                f"finetuning_type is {kind}, and tunewell trains full or lora. Choose one."
            )
        targets = [name.strip() for name in str(self._take("lora_target", "all")).split(",")]
        four_bits = str(self._options.get("quantization_bit")) == "4"
        return {
            "rank": self._take("lora_rank", 8),
            "alpha": self._take("lora_alpha"),
            "dropout": self._take("lora_dropout"),
            "targets": None if targets == ["all"] else targets,
            "quantize": self._take("quantization_bit") and "4bit" if four_bits else None,
        }

    def _train(self, stage: str) -> dict[str, Any]:
        launch = self._launch
        factors = [
            self._take("per_device_train_batch_size", 8),
            self._take("gradient_accumulation_steps", 1),
        ]
        devices = _product(typed(launch.nodes), typed(launch.devices or 1))
        guessed = (
            "" if launch.devices else " The file names no devices; --devices gives their number."
        )
        self.notes.append(
            f"train.batch_size is {factors[0]} on each device x {factors[1]} accumulated x "
            f"{devices} in all.{guessed}"
        )
        steps, epochs = self._take("max_steps", -1), self._take("num_train_epochs", 3)
        ratio, warmup = self._take("warmup_ratio", 0), self._take("warmup_steps", 0)
        return {
            "batch_size": _product(*factors, devices),
            **({"epochs": epochs} if steps == -1 else {"steps": steps}),
            "learning_rate": self._take("learning_rate", "5e-5"),
            "schedule": self._choice("lr_scheduler_type", SCHEDULES, "linear"),
            "warmup": _share(warmup) if isinstance(warmup, float) else warmup or _share(ratio),
            "weight_decay": self._take("weight_decay", 0),
            "clip": self._take("max_grad_norm", 1),
            "optimizer": self._choice("optim", OPTIMIZERS, "adamw_torch"),
            "beta": self._take("pref_beta", self._take("dpo_beta")) if stage == "dpo" else None,
            "seed": self._take("seed", 42),
        }

    def _eval(self, data: dict[str, Any]) -> dict[str, Any]:
        name = "eval_strategy" if "eval_strategy" in self._options else "evaluation_strategy"
        strategy, steps = self._take(name, "no"), self._take("eval_steps")
        if strategy != "no" and not (data.get("eval") or data.get("holdout")):
            self.left[name] = "no validation set is named; set data.holdout or data.eval"
            return {}
        every = self._interval(
            "eval_steps", steps or typed(self._options.get("logging_steps", 500))
        )
        return {
            "every": every
            if strategy == "steps"
            else strategy
            if BLANK.search(str(strategy))
            else None,
            "patience": self._take("early_stopping_steps"),
        }

    def _save(self) -> dict[str, Any]:
        strategy, steps = self._take("save_strategy", "steps"), self._take("save_steps", 500)
        if strategy == "no":
            self.left["save_strategy"] = "a run always keeps a checkpoint to resume from"
        every = self._interval("save_steps", steps) if strategy == "steps" else strategy
        return {"every": None if every == "no" else every, "keep": self._take("save_total_limit")}

    def _interval(self, name: str, steps: Any) -> Any:
        if isinstance(steps, float):
            self.left[name] = "give a number of steps, not a share"
            return None
        return steps

    def _compute(self) -> dict[str, Any]:
        file = self._take("deepspeed")
        file = file and self._path(file)
        if file and Path(file).is_file() and _stage_of(Path(file)) in (0, 1):
            self.left["deepspeed"], file = "below stage 2 the native engine does the same", None
        low = [self._flag("bf16"), self._flag("pure_bf16")]
        return {
            "precision": "bf16"
            if any(low)
            else "fp16"
            if not file and self._flag("fp16")
            else None,
            "deepspeed": file,
            "recompute": self._flag("gradient_checkpointing") or None,
        }


def _stage_of(file: Path) -> object:
    try:
        return read_json(file).get("zero_optimization", {}).get("stage", 0)
    except (OSError, ValueError, AttributeError):
        return None  # `train` says what is wrong with it


def _product(*factors: Any) -> Any:
    """With a blank among the factors, it is left for the user to work out."""
    known = math.prod(factor for factor in factors if isinstance(factor, int))
    blanks = [str(factor) for factor in factors if not isinstance(factor, int)]
    return " x ".join([*blanks, *[str(known)] * (known != 1)]) if blanks else known


def _share(ratio: Any) -> Any:
    return f"{100 * ratio:g}%" if ratio and not isinstance(ratio, str) else ratio


def _pruned(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    pruned = {key: _pruned(inner) for key, inner in value.items()}
    return {key: inner for key, inner in pruned.items() if inner is not None and inner != {}}
