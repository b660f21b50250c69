"""Converts LLaMA-Factory's v1 config format to its classic option names, with v1's defaults."""

from typing import Any

from tunewell.job.text import flat

RENAMED = {
    "model": "model_name_or_path",
    "train_dataset": "dataset",
    "micro_batch_size": "per_device_train_batch_size",
    "enable_activation_checkpointing": "gradient_checkpointing",
    "peft_config.name": "finetuning_type",
    "peft_config.r": "lora_rank",
    "peft_config.lora_alpha": "lora_alpha",
    "peft_config.lora_dropout": "lora_dropout",
    "peft_config.target_modules": "lora_target",
    "peft_config.use_dora": "use_dora",
    "peft_config.use_rslora": "use_rslora",
    "peft_config.adapter_name_or_path": "adapter_name_or_path",
    "peft_config.export_dir": "export_dir",
    "quant_config.quantization_bit": "quantization_bit",
    "dist_config.config_file": "deepspeed",
    "optim_config.name": "optim",
    "lr_scheduler_config.name": "lr_scheduler_type",
}
DEFAULTS = {
    "finetuning_type": "full",
    "per_device_train_batch_size": 1,
    "learning_rate": "1e-4",
    "lr_scheduler_type": "constant",
    "weight_decay": "0.01",
    "bf16": "true",
}
LORA_DEFAULTS = {"lora_alpha": 16, "lora_dropout": "0.05"}


def is_v1(options: dict[str, Any]) -> bool:
    """Return whether a LLaMA-Factory YAML file is in the v1 format, judging by its keys."""
    return "model" in options and bool(
        {"train_dataset", "peft_config", "model_class"} & set(options)
    )


def respelled(options: dict[str, Any]) -> dict[str, Any]:
    """Return v1 options under LLaMA-Factory's classic names, with v1's defaults filled in.

    `stage` is guessed, because v1 takes it from the command line and not from the file.
    """
    usual = {RENAMED.get(key, key): value for key, value in flat(options) if value is not None}
    if usual.get("model_class") == "llm":
        del usual["model_class"]
    if "dataset" in usual:
        has_pairs = "dpo" in str(usual["dataset"]) or any(key.startswith("pref_") for key in usual)
        usual["stage"] = "dpo" if has_pairs else "sft"
    if usual.get("finetuning_type") == "lora" and "adapter_name_or_path" not in usual:
        usual = LORA_DEFAULTS | usual
    if usual.get("batching_strategy") in ("dynamic_batching", "dynamic_padding_free"):
        del usual["batching_strategy"]
        usual["packing"] = "true"  # Both strategies fill each batch up to a number of tokens.
    return DEFAULTS | usual
