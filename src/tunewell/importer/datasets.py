"""Resolves LLaMA-Factory's data set names to files and columns, through its dataset_info.json."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from tunewell.data.chat.messages import SPEAKERS
from tunewell.errors import Refused, nearest
from tunewell.files import read_json
from tunewell.job import text


class Column(NamedTuple):
    """A column's role in tunewell, and the name that LLaMA-Factory assumes for it by default."""

    role: str  # in tunewell
    usual_name: str | None = None


class Dataset(NamedTuple):
    """One data set as job keys: its source, such as `data.train`, and its columns' roles."""

    source: dict[str, Any]
    columns: dict[str, str]  # for `data.columns`


# Each format's columns, by their role in LLaMA-Factory.
ALPACA = {
    "prompt": Column("prompt", "instruction"),
    "query": Column("context", "input"),
    "response": Column("response", "output"),
    "system": Column("system"),
    "history": Column("history"),
    "images": Column("image"),
    "kto_tag": Column("label"),
    "chosen": Column("chosen"),
    "rejected": Column("rejected"),
}
SHAREGPT = {
    "messages": Column("messages", "conversations"),
    "system": Column("system"),
    "tools": Column("tools"),
    "images": Column("image"),
    "kto_tag": Column("label"),
    "chosen": Column("chosen"),
    "rejected": Column("rejected"),
}
TURN_KEYS = ("role", "from", "content", "value")


def look_up(names: str, folder: Path, stage: str, left_out: dict[str, str]) -> list[Dataset]:
    """Finds data sets in the folder's dataset_info.json.

    Args:
        names: The data sets, with commas between them.
        folder: LLaMA-Factory's `dataset_dir`.
        stage: LLaMA-Factory's `stage`, which decides the columns in use.
        left_out: Each setting that can't be imported is added to this dict, with the reason.
    """
    file = folder / "dataset_info.json"
    datasets = []
    try:
        entries = dict(read_json(file))
        for name in map(str.strip, names.split(",")):
            if name not in entries:
                hint = nearest(name, entries)
                raise Refused(f"{file} has no data set {name}.{hint} Correct the name.")
            source = _source(entries[name], folder)
            datasets.append(Dataset(source, _columns(name, entries[name], stage, left_out)))
    except (OSError, ValueError, TypeError, AttributeError, KeyError):
        raise Refused(f"{file} is not laid out as LLaMA-Factory's. Check it.") from None
    return datasets


def look_up_v1(
    written: str, locate: Callable[[str], Path], left_out: dict[str, str]
) -> list[Dataset]:
    """Return the data sets that a `dataset` value names in LLaMA-Factory's v1 format.

    `written` is a YAML file that lists data sets, or else a path or Hub id of the data itself. No
    columns are returned, since tunewell detects them.
    """
    file = locate(written)
    if not written.endswith(".yaml"):
        return [Dataset({"path": str(file) if file.exists() else written}, {})]
    datasets = []
    try:
        for name, entry in text.parse(file.read_text(encoding="utf-8-sig"), str(file)).items():
            is_local = entry.get("source") == "local"
            source = {"path": str(locate(entry["path"]) if is_local else entry["path"])}
            if entry.get("split") and not is_local:
                source["split"] = str(entry["split"])
            limit = {"limit": int(entry["size"])} if entry.get("size") else {}
            if entry.get("weight"):
                left_out[f"{name}: weight"] = "it repeats rows; data.train's weights are shares"
            datasets.append(Dataset(source | limit, {}))
    except (OSError, ValueError, TypeError, AttributeError, KeyError):
        raise Refused(f"{file} can't be read as LLaMA-Factory's data sets. Check it.") from None
    return datasets


def _source(entry: dict[str, Any], folder: Path) -> dict[str, Any]:
    if "hf_hub_url" in entry:
        source = {"path": entry["hf_hub_url"]}
        if entry.get("subset"):
            source["config"] = entry["subset"]
        if entry.get("split"):
            source["split"] = entry["split"]
    else:
        path = folder / entry["file_name"]
        source = {"path": str(path / "*" if path.is_dir() else path)}
    if entry.get("num_samples"):
        source["limit"] = entry["num_samples"]
    return source


def _columns(
    name: str, entry: dict[str, Any], stage: str, left_out: dict[str, str]
) -> dict[str, str]:
    """Return a dataset_info.json entry's column names, keyed by their roles in tunewell."""
    renamed = entry.get("columns", {})
    layout = ALPACA if entry.get("formatting", "alpaca") == "alpaca" else SHAREGPT
    for role in sorted(renamed.keys() - layout.keys()):
        reason = "tunewell has no such role, so that column is not read"
        left_out[f"{name}: columns.{role}"] = reason
    for tag, value in entry.get("tags", {}).items():
        if value not in (*SPEAKERS, *TURN_KEYS):
            reason = f"rename {value} to one of OpenAI's or ShareGPT's names"
            left_out[f"{name}: tags.{tag}"] = reason

    columns = {column.role: renamed.get(role, column.usual_name) for role, column in layout.items()}
    if stage == "pt" and layout is SHAREGPT:
        raise Refused(f"The stage pt takes plain texts, and {name} holds conversations. Use sft.")
    if stage == "pt":
        return {"text": columns["prompt"]}
    unused = ["chosen", "rejected"]
    if stage in ("dpo", "rm"):
        columns["prompt"] = columns.pop("messages", None) or columns["prompt"]
        unused = ["response", "label"]
    return {role: column for role, column in columns.items() if column and role not in unused}
