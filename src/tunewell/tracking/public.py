"""Removes local paths from a run's job, summary and tables before they are uploaded."""

import os
import re
from pathlib import PurePath
from typing import Any

from tunewell.job import code
from tunewell.job.schema import Job
from tunewell.job.secrets import hide_setting
from tunewell.runs.records import WEAK_SLICES

HIDDEN_PATH = "[local path]"
# Keys whose value is a path, unless it is a Hub id or a built-in name.
_PATH_KEY = re.compile(r"model|distill\.teacher|data\.template|.*\.(path|file)")
# Keys with free text, such as a shell line, in which a path may stand anywhere.
_FREE_TEXT_KEY = re.compile(r"(env|slurm|ray)\..*|track\.mlflow")
_PATH_IN_TEXT = re.compile(r"""(^|[\s=:,;"'(<>]|\s-\w)(~\w*|\.\.?|\$\{?\w+\}?)?/(?!/)|:///""")


def setting(key: str, value: Any) -> Any:
    """Returns the value of a dotted job key without secrets, and with only a path's last part.

    Example:
        setting("data.train.path", "/home/ann/tickets.csv") == "tickets.csv"
    """
    if isinstance(value, list):
        return [setting(key, item) for item in value]
    value = hide_setting(key, value)
    if not isinstance(value, str):
        return value
    if key == "output":
        return HIDDEN_PATH
    if _FREE_TEXT_KEY.fullmatch(key):
        # A path may hold spaces, so there is no telling where it ends.
        return HIDDEN_PATH if _PATH_IN_TEXT.search(value) else value
    path = PurePath(value)
    if _PATH_KEY.fullmatch(key) or key in code.KEYS:
        is_local = value.startswith(("/", "../"))
    else:  # Any other text may begin with a slash too, as the prefix /no_think does.
        is_local = path.is_absolute() and len(path.parts) > 2 and os.access(value, os.F_OK)
    return path.name if is_local else value


def settings(job: Job) -> dict[str, Any]:
    """Return the job as nested dicts, without its secrets and local paths."""

    def clean(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: clean(f"{key}.{name}", inner) for name, inner in value.items()}
        if isinstance(value, list):
            return [clean(key, item) for item in value]
        return setting(key, value)

    sections = job.model_dump(exclude_none=True, exclude={"output"})
    return {name: clean(name, section) for name, section in sections.items()}


def summary(values: dict[str, Any]) -> dict[str, Any]:
    """Return a run's summary with its local paths shortened, and no values of slices."""
    cleaned = dict(values)
    for key in ("merge/source", "merge/into"):
        if str(cleaned.get(key)).startswith("/"):
            cleaned[key] = PurePath(cleaned[key]).name
    if cleaned.get("verdict/source"):
        files = cleaned["verdict/source"].split(", ")
        cleaned["verdict/source"] = ", ".join(PurePath(file).name for file in files)
    cleaned.pop("slices", None)  # Their values are cells of the user's rows.
    if "verdict/findings" in cleaned:
        cleaned["verdict/findings"] = [
            f"{WEAK_SLICES}some slices." if finding.startswith(WEAK_SLICES) else finding
            for finding in cleaned["verdict/findings"]
        ]
    return cleaned


def tables(details: Any) -> Any:
    """Return evaluation.json's tables with each row's `where` shortened to the file's name."""
    if isinstance(details, list):
        return [tables(item) for item in details]
    if not isinstance(details, dict):
        return details
    cleaned = {key: tables(value) for key, value in details.items()}
    if isinstance(cleaned.get("where"), str):
        cleaned["where"] = PurePath(cleaned["where"]).name
    return cleaned
