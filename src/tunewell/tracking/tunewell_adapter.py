"""Goes into MLflow beside an adapter whose base is a local folder. Needs no tunewell.

The uploaded adapter doesn't hold that folder's path. The machine that uploaded it keeps a link to
the folder in tunewell's cache. Any other needs the base model at ./base_model.
"""

import importlib
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

CONFIG = "adapter_config.json"


def link_to_base(adapter: Path) -> Path | None:
    """Returns where the cache keeps the link to an adapter's base, by its weights' fingerprint."""
    note = adapter / "base_model.json"
    if not note.is_file():
        return None
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    cache = Path(os.environ.get("TUNEWELL_CACHE") or caches / "tunewell").expanduser()
    fingerprint = json.loads(note.read_text(encoding="utf-8"))["fingerprint"]
    return cache / "bases" / Path(fingerprint).name


def load(path: str, build: Callable[[Path], Any]) -> Any:
    """Find an adapter's base model, and call `build` on a copy of the adapter that names it."""
    adapter = Path(path).absolute()
    config = json.loads((adapter / CONFIG).read_text(encoding="utf-8"))
    named = Path(config["base_model_name_or_path"]).absolute()
    bases = [base for base in (link_to_base(adapter), named) if base and base.is_dir()]
    if not bases:
        raise FileNotFoundError(
            "This adapter was trained on a local model, which MLflow doesn't hold. "
            f"Put that model, or a link to it, at {named}."
        )
    # PEFT finds the base only through the config file, so it is given a corrected copy.
    with tempfile.TemporaryDirectory() as scratch:
        for file in adapter.iterdir():
            if file.name != CONFIG:
                Path(scratch, file.name).symlink_to(file)
        config["base_model_name_or_path"] = str(bases[0])
        Path(scratch, CONFIG).write_text(json.dumps(config), encoding="utf-8")
        return build(Path(scratch))


def _load_pyfunc(path: str) -> Any:
    """Load the adapter onto its base model. MLflow calls this function by its name."""
    return load(path, importlib.import_module("tunewell_model").Model)
