"""LLaMA-Factory's names for data sets, looked up in its dataset_info.json."""

from pathlib import Path
from typing import Any

from tunewell.data.conversations import SPEAKERS
from tunewell.errors import Refused, nearest
from tunewell.files import read_json

# Each format's columns: LLaMA-Factory's role, then ours and the column's usual name.
ALPACA = {"prompt": ("prompt", "instruction"), "query": ("context", "input"),
          "response": ("response", "output"), "system": ("system", None),
          "chosen": ("chosen", None), "rejected": ("rejected", None)}  # fmt: skip
SHAREGPT = {"messages": ("messages", "conversations"), "system": ("system", None),
            "tools": ("tools", None), "chosen": ("chosen", None),
            "rejected": ("rejected", None)}  # fmt: skip
TURN_KEYS = ("role", "from", "content", "value")


def looked_up(
    names: str, folder: Path, stage: str, left: dict[str, str]
) -> tuple[dict[str, Any], dict[str, str]]:
    """A source and its columns. Adds what can't be carried over to `left`."""
    file = folder / "dataset_info.json"
    try:
        known = dict(read_json(file))
        wanted = [name.strip() for name in names.split(",")]
        for name in set(wanted) - set(known):
            raise Refused(f"{file} has no data set {name}.{nearest(name, known)} Correct the name.")
        found = [(_source(known[n], folder), _columns(n, known[n], stage, left)) for n in wanted]
    except (OSError, ValueError, TypeError, AttributeError, KeyError):
        raise Refused(f"{file} is not laid out as LLaMA-Factory's. Check it.") from None
    sources, columns = zip(*found, strict=True)
    if any(each != columns[0] for each in columns) or (
        sources[1:] and any(len(s) > 1 for s in sources)
    ):
        raise Refused(
            f"The data sets {names} differ in their columns or splits, and a job reads one layout. "
            "Convert them to one, or import the file with one of them."
        )
    paths = [source["path"] for source in sources]
    return sources[0] | {"path": paths if paths[1:] else paths[0]}, columns[0]


def _source(entry: dict[str, Any], folder: Path) -> dict[str, Any]:
    further = {
        "config": entry.get("subset"),
        "split": entry.get("split"),
        "limit": entry.get("num_samples"),
    }
    if "hf_hub_url" in entry:
        return {"path": entry["hf_hub_url"]} | {
            key: value for key, value in further.items() if value
        }
    path = folder / entry["file_name"]
    limit = {"limit": further["limit"]} if further["limit"] else {}
    return {"path": str(path / "*" if path.is_dir() else path)} | limit


def _columns(name: str, entry: dict[str, Any], stage: str, left: dict[str, str]) -> dict[str, str]:
    given, talks = entry.get("columns", {}), entry.get("formatting", "alpaca") != "alpaca"
    roles = SHAREGPT if talks else ALPACA
    for role in given.keys() - roles.keys():
        left[f"{name}: columns.{role}"] = "tunewell has no such role, so that column is not read"
    for tag, value in entry.get("tags", {}).items():
        if value not in (*SPEAKERS, *TURN_KEYS):
            left[f"{name}: tags.{tag}"] = f"rename {value} to one of OpenAI's or ShareGPT's names"
    columns = {ours: given.get(theirs, usual) for theirs, (ours, usual) in roles.items()}
    if stage == "pt":
        return {"text": columns["prompt"]}
    if stage == "dpo":
        columns["prompt"] = columns.pop("messages", None) or columns["prompt"]
    unused = ("response",) if stage == "dpo" else ("chosen", "rejected")
    return {role: column for role, column in columns.items() if column and role not in unused}
