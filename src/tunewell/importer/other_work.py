"""Refuses LLaMA-Factory files that train nothing, and suggests the tunewell command to use."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tunewell.errors import Refused


def is_true(value: Any) -> bool:
    return str(value).lower() in ("true", "1", "yes")


def require_training(options: dict[str, Any], origin: str, locate: Callable[[str], Path]) -> None:
    """Refuses options that are for merging, chatting, predicting or evaluating."""
    options = {name: value for name, value in options.items() if value is not None}
    is_other = "export_dir" in options or any(
        is_true(options.get(name)) for name in ("do_predict", "do_eval")
    )
    has_data = "dataset" in options or "stage" in options
    if is_true(options.get("do_train", has_data and not is_other)):
        return
    raise Refused(f"{origin} trains nothing, so there is no job file. {_advice(options, locate)}")


def _advice(options: dict[str, Any], locate: Callable[[str], Path]) -> str:
    def path(written: str) -> str:
        return str(locate(written)) if locate(written).exists() else written

    model = path(str(options.get("model_name_or_path", "MODEL")))
    adapters = [path(name) for name in adapters_in(options)]
    if len(adapters) > 1:
        return merge_advice(model, adapters)
    keys = [f"model={model}"] if adapters else []
    if is_true(options.get("trust_remote_code")):
        keys.append("trust_remote_code=true")
    source = adapters[0] if adapters else model

    if "export_quantization_bit" in options:
        return "It quantizes a model with GPTQ, which tunewell doesn't do."
    if "export_dir" in options and not adapters:
        return f"It copies a whole model, which tunewell uses as it is: {_command('chat', source)}"
    if "export_dir" in options:
        folder = Path(options["export_dir"])
        place = ["--name", folder.name, "--output", str(folder.parent)]
        return f"This does its work: {_command('merge', source, *keys, *place)}"
    data = options.get("eval_dataset") or options.get("dataset")
    if not data:
        return f"This does its work: {_command('chat', source, *keys)}"
    verb = "predict" if is_true(options.get("do_predict")) else "eval"
    command = _command(verb, source, "FILE", *keys)
    return f"With the file of {data} as FILE, this does its work: {command}"


def adapters_in(options: dict[str, Any]) -> list[str]:
    """Return the adapters listed in the comma-separated option `adapter_name_or_path`."""
    written = str(options.get("adapter_name_or_path") or "")
    return [name.strip() for name in written.split(",") if name.strip()]


def merge_advice(model: str, adapters: list[str]) -> str:
    """Return a message with the commands that merge stacked adapters into `model` in turn."""
    lines = []
    for number, adapter in enumerate(adapters, 1):
        lines.append(_command("merge", adapter, f"model={model}", "--name", f"merged-{number}"))
        model = f"runs/merged-{number}/model"
    return (
        f"It stacks {len(adapters)} adapters, and tunewell takes one. Merge them in turn, "
        f"and name {model} as the model:{''.join(lines)}"
    )


def _command(*words: str) -> str:
    return f"\n  tunewell {shlex.join(words)}"
