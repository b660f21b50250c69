"""Reads the file to be imported, and writes the job file with a list of what it leaves out."""

import re
from functools import partial
from pathlib import Path
from typing import Any

from tunewell.console import printable, short_path
from tunewell.errors import Refused
from tunewell.importer import launch, other_work, v1
from tunewell.importer.options import Translation
from tunewell.job import loading, secrets, text


def imported(file: Path, devices: int | None) -> dict[str, Any]:
    """Translates a LLaMA-Factory run into a job.

    Args:
        file: The run's YAML file, or a launch script, which is read and never run.
        devices: The number of GPUs that the run used. It overrides what the file says.

    Returns:
        A dict with the `job`'s keys, the options that are `not_carried_over`, `notes` for the
        user, and the `text` of a job file that holds all three.
    """
    content = _read(file)
    if file.suffix.lower() in (".yaml", ".yml", ".json"):
        run = launch.Launch({}, file=file.absolute())
    else:
        run = launch.read(content, short_path(file))
    locate = partial(_locate, folders=_search_path(file, run.folders))
    if run.file:
        _add_options(run, locate(str(run.file)))
    other_work.require_training(run.options, short_path(file), locate)
    if devices:
        run.nodes = "1"
        run.devices = str(devices)
    elif run.options.get("ray_num_workers"):
        run.devices = str(run.options["ray_num_workers"])

    translation = Translation(run, locate)
    job = translation.job()
    notes = list(dict.fromkeys(translation.notes))
    secrets.refuse_tokens([job, run.left_out, notes])
    blanks = [key for key, _ in loading.blanks_in(job)]
    if blanks:
        notes.append(f"Fill in before training: {', '.join(blanks)}.")
    return {
        "job": job,
        "not_carried_over": run.left_out,
        "notes": notes,
        "text": f"{text.dump(job)}\n{_comments(notes, run.left_out)}",
    }


def _search_path(file: Path, cd_targets: list[Path]) -> list[Path]:
    """Lists the folders from which the file's paths may start, the likeliest first."""
    # LLaMA-Factory's paths start from where it is run, which is usually above its examples.
    bases = [Path.cwd(), *file.absolute().parents]
    return [base / target for target in cd_targets for base in bases[:2]] + bases


def _locate(written: str, folders: list[Path]) -> Path:
    """Resolve a path against the first of `folders` in which it exists, or else the first."""
    candidates = [folder / Path(written).expanduser() for folder in folders]
    return next((path for path in candidates if path.exists()), candidates[0])


def _comments(notes: list[str], left_out: dict[str, str]) -> str:
    remarks = list(notes)
    if left_out:
        remarks.append("Not carried over:")
        remarks += [f"  {name}: {reason}" for name, reason in left_out.items()]
    return "".join(f"# {_one_line(remark)}\n" for remark in remarks)


def _one_line(remark: str) -> str:
    return re.sub(r"[\n\u2028\u2029]", " ", printable(remark))


def _read(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            content = stream.read(text.MAX_BYTES + 1)
    except OSError as error:
        raise Refused(
            f"{short_path(file)} can't be read: {error.strerror}. Check the path."
        ) from None
    if len(content) > text.MAX_BYTES or b"\0" in content:
        raise Refused(f"{short_path(file)} is not a YAML file or a script. Give LLaMA-Factory's.")
    return content.decode("utf-8-sig", errors="replace").replace("\r\n", "\n")


def _add_options(run: launch.Launch, file: Path) -> None:
    """Add a YAML file's options to `run.options`. Those from the command line take priority."""
    options = text.parse(_read(file), short_path(file))
    if isinstance(options, dict) and "distributed_type" in options:
        raise Refused(
            f"{short_path(file)} configures Accelerate's launcher, and describes no training. "
            "Import the training's own file; compute.engine=fsdp2 then shards the model."
        )
    if isinstance(options, dict) and v1.is_v1(options):
        options = v1.respelled(options)
        run.is_v1 = True
    if not isinstance(options, dict) or not {"model_name_or_path", "stage"} & set(options):
        raise Refused(
            f"{short_path(file)} names neither a model nor a stage, so it is not LLaMA-Factory's "
            "file for a training. Give one of those, or a launch script."
        )
    for key, value in options.items():
        if isinstance(value, list):
            options[key] = ",".join(map(str, value))
        elif isinstance(value, str):
            options[key] = str(value)  # Make it a plain string, without `Bare`'s mark.
    run.options = options | run.options
