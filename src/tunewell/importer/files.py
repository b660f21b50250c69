"""Reads the file to be imported, and writes the job file with a list of what it leaves out."""

import re
from pathlib import Path
from typing import Any

from tunewell.console import printable, short_path
from tunewell.errors import Refused
from tunewell.importer import launch
from tunewell.importer.options import Translation
from tunewell.job import loading, secrets, text


def imported(file: Path, devices: int | None) -> dict[str, Any]:
    """`job`, `not_carried_over`, `notes`, and all three as the `text` of a job file."""
    content = _read(file)
    is_yaml = file.suffix.lower() in (".yaml", ".yml", ".json")
    found = (
        launch.Launch(_options(content, file))
        if is_yaml
        else launch.read(content, short_path(file))
    )
    # LLaMA-Factory's paths start from where it is run, which is usually above its examples.
    homes = [Path.cwd(), *file.absolute().parents]
    homes = [home / folder for folder in found.folders for home in homes[:2]] + homes

    def place(written: str) -> Path:
        candidates = [home / Path(written).expanduser() for home in homes]
        return next((path for path in candidates if path.exists()), candidates[0])

    if found.file:
        other = place(str(found.file))
        found.options = _options(_read(other), other) | found.options
    if devices:
        found.nodes, found.devices = "1", str(devices)
    elif workers := found.options.pop("ray_num_workers", None):
        found.devices = str(workers)
    translation = Translation(found, place)
    job, left, notes = translation.job(), translation.left, list(dict.fromkeys(translation.notes))
    secrets.refuse_tokens([job, left, notes])
    if blanks := [key for key, _ in loading.blanks_in(job)]:
        notes.append(f"Fill in before training: {', '.join(blanks)}.")
    remarks = [
        *notes,
        *["Not carried over:"] * bool(left),
        *(f"  {k}: {v}" for k, v in left.items()),
    ]
    comments = "".join(f"# {_one_line(remark)}\n" for remark in remarks)
    return {
        "job": job,
        "not_carried_over": left,
        "notes": notes,
        "text": f"{text.dump(job)}\n{comments}",
    }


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
        raise Refused(f"{short_path(file)} is no YAML file or script. Give LLaMA-Factory's.")
    return content.decode("utf-8-sig", errors="replace").replace("\r\n", "\n")


def _options(content: str, file: Path) -> dict[str, Any]:
    options = text.parse(content, short_path(file))
    if not isinstance(options, dict) or not {"model_name_or_path", "stage"} & set(options):
        raise Refused(
            f"{short_path(file)} has neither model_name_or_path nor stage, so it is not "
            "LLaMA-Factory's. Give one of its YAML files, or a launch script."
        )
    joined = {k: ",".join(map(str, v)) if isinstance(v, list) else v for k, v in options.items()}
    return {key: str(value) if isinstance(value, str) else value for key, value in joined.items()}
