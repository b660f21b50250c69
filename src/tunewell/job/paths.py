"""Makes the paths in a job absolute, and tells them from Hub ids."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tunewell.job import code
from tunewell.job.schema import SOURCES, Source, is_mixture
from tunewell.job.values import BUILT_IN_REWARD, RANGES

TEMPLATES = ("auto", "llama2", "alpaca", "chatml", "instruction-answer", "plain")
HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")

Tree = dict[str, Any]


def make_absolute(layer: Tree, base: Path) -> Tree:
    """Make the paths in a nested dict of job keys absolute, in place, and return the dict.

    Relative paths start from `base`. A value that looks like a Hub id is kept as it is, unless such
    a path exists.
    """

    def reference(value: Any) -> Any:
        if isinstance(value, list):
            return [reference(item) for item in value]
        return _absolute(value, base) if code.names_file(value) else value

    for dotted in code.KEYS:
        section_name, _, key = dotted.rpartition(".")
        section = layer.get(section_name) if section_name else layer
        if isinstance(section, dict) and key in section:
            section[key] = reference(section[key])
    if "output" in layer:
        layer["output"] = _absolute(layer["output"], base)
    if "model" in layer:
        layer["model"] = _path_or_hub_id(layer["model"], base)
    distill = layer.get("distill")
    if isinstance(distill, dict) and "teacher" in distill:
        distill["teacher"] = _path_or_hub_id(distill["teacher"], base)
    section = layer.get("grpo")
    if isinstance(section, dict) and section.get("rewards"):
        given = section["rewards"]
        rewards = given if isinstance(given, list) else [given]
        section["rewards"] = [_path_or_hub_id(r, base) if names_model(r) else r for r in rewards]
    _make_file_absolute(layer.get("compute"), "deepspeed", base)
    _make_file_absolute(layer, "slurm", base)
    if isinstance(layer.get("data"), dict):
        _make_data_absolute(layer["data"], base)
    sweep = layer.get("sweep")
    if isinstance(sweep, dict) and isinstance(sweep.get("space"), dict):
        sweep["space"] = dict(_flat_space(sweep["space"], "", base))
    return layer


def names_model(reward: Any) -> bool:
    """Return whether a reward names a reward model, and not a built-in or a user's function."""
    is_text = isinstance(reward, str)
    return is_text and not BUILT_IN_REWARD.fullmatch(reward) and not code.is_reference(reward)


def _flat_space(space: Tree, prefix: str, base: Path) -> Iterator[tuple[str, Any]]:
    """Yield (dotted key, candidate values) for a sweep's search space, with absolute paths."""
    for name, candidates in space.items():
        key = f"{prefix}{name}"
        if isinstance(candidates, dict) and candidates and not set(candidates) & set(RANGES):
            yield from _flat_space(candidates, f"{key}.", base)
        elif isinstance(candidates, list):
            yield key, [_absolute_value(key, value, base) for value in candidates]
        else:
            yield key, candidates


def _absolute_value(key: str, value: Any, base: Path) -> Any:
    """Return the value of one dotted job key, with any paths in it made absolute."""
    for part in reversed(key.split(".")):
        value = {part: value}
    value = make_absolute(value, base)
    for part in key.split("."):
        value = value[part]
    return value


def _make_file_absolute(parent: Any, key: str, base: Path) -> None:
    """Make the `file` of the section `parent[key]` absolute. A string means {file: string}."""
    if not isinstance(parent, dict):
        return
    section = parent.get(key)
    if isinstance(section, str):
        section = {"file": section}
    if isinstance(section, dict) and "file" in section:
        parent[key] = section | {"file": _absolute(section["file"], base)}


def _make_data_absolute(data: Tree, base: Path) -> None:
    for split in SOURCES:
        if is_mixture(data.get(split)):
            data[split] = [_absolute_source(source, base) for source in data[split]]
        elif data.get(split) is not None:
            data[split] = _absolute_source(data[split], base)
    if isinstance(data.get("labels"), str):
        data["labels"] = _absolute(data["labels"], base)
    if "template" in data and data["template"] not in TEMPLATES:
        data["template"] = _absolute(data["template"], base)


def _absolute_source(source: Any, base: Path) -> Any:
    if isinstance(source, Source):
        return source
    if not isinstance(source, dict):
        source = {"path": source}
    for key, value in source.items():
        if key == "path" and value is not None:
            source[key] = source_paths(value, base)
        elif str(key).isdecimal():  # keys for one source of a mixture
            source[key] = _absolute_source(value, base)
    return source


def _absolute(value: Any, base: Path) -> Any:
    """Return a path made absolute. Other types pass unchanged, for the schema to refuse."""
    if not isinstance(value, str):
        return value
    return os.path.normpath(base / _expand_home(value))


def _path_or_hub_id(value: Any, base: Path) -> Any:
    if not isinstance(value, str) or not value:
        return value
    path = _absolute(value, base)
    if HUB_ID.fullmatch(value) and not Path(path).exists():
        return value
    return path


def source_paths(written: Any, base: Path) -> Any:
    """Make a data source's path or paths absolute, but keep a Hub id such as `owner/name`.

    A value counts as a Hub id only if no such path exists.
    """
    if isinstance(written, list):
        return [source_paths(item, base) for item in written]
    if not isinstance(written, str) or not written:
        return written
    path = _expand_home(written)
    if not (base / path).exists():
        names_a_file = re.search(r"\.[A-Za-z]{2,7}$", written) or (base / path).parent.exists()
        if HUB_ID.fullmatch(written) and "/" in written and not names_a_file:
            return written
        if glob.has_magic(written):
            base = Path(glob.escape(str(base)))
    return os.path.normpath(base / path)


def _expand_home(written: str) -> Path:
    try:
        return Path(written).expanduser()
    except RuntimeError:  # no such user, so the tilde is part of a name
        return Path(written)
