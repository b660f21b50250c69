"""Stages a model's folder for upload, without the local paths in its config files."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tunewell.files import read_json, write_json

ADAPTER_CONFIG = "adapter_config.json"
# What an uploaded adapter names in place of a local base. The dot keeps it from being taken for
# a Hub id, under which somebody else's model could be loaded without an error.
BASE_FOLDER = "./base_model"
_PATH_KEY = re.compile(r".*_(path|file|dir|spm)")  # as in _name_or_path and vocab_file
_HUB_SNAPSHOT = re.compile(r".*/models--(?P<repo>[^/]+)/snapshots/(?P<commit>[0-9a-f]{40})")
_ABOUT_THE_BASE = f"""
## The base model

This adapter was trained on a local model, which is not part of this upload. To load the adapter,
put that model, or a link to it, at `{BASE_FOLDER}` in your working folder. Or load the base model
yourself, and pass it to `PeftModel.from_pretrained`.
"""


def local_base(model: Path) -> Path | None:
    """Return the local folder of an adapter's base, or None for a Hub base or a full model."""
    if not (model / ADAPTER_CONFIG).is_file():
        return None
    name = read_json(model / ADAPTER_CONFIG)["base_model_name_or_path"]
    if Path(name).is_absolute() and not _HUB_SNAPSHOT.fullmatch(name):
        return Path(name)
    return None


@contextmanager
def staged(model: Path) -> Iterator[Path]:
    """Yields a temporary folder named `model`, which is ready to be uploaded.

    It holds cleaned copies of the files that name a local path, and links to all the others.
    """
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        for file in filter(Path.is_file, model.rglob("*")):
            target = folder / file.relative_to(model)
            target.parent.mkdir(parents=True, exist_ok=True)
            config = _cleaned_config(file)
            if config is not None:
                write_json(target, config)
            elif file == model / "README.md" and local_base(model):
                target.write_bytes(file.read_bytes() + _ABOUT_THE_BASE.encode())
            else:
                target.symlink_to(file.absolute())
        yield folder


def _cleaned_config(file: Path) -> dict[str, Any] | None:
    """Returns a config file's content without local paths, or None if the file can go as it is."""
    if not file.match("*config*.json"):
        return None
    original = read_json(file)
    config = original
    if file.name == ADAPTER_CONFIG:
        config = original | _name_of_base(original["base_model_name_or_path"])
    cleaned = _without_paths(config)
    return None if cleaned == original else cleaned


def _name_of_base(name: str) -> dict[str, str]:
    """Returns the entries of an adapter's config by which others can find this base model."""
    snapshot = _HUB_SNAPSHOT.fullmatch(name)
    if snapshot:  # a folder of the Hub's cache, which tells the repository and the commit
        repo = snapshot["repo"].replace("--", "/")
        return {"base_model_name_or_path": repo, "revision": snapshot["commit"]}
    if Path(name).is_absolute():
        return {"base_model_name_or_path": BASE_FOLDER}
    return {}


def _without_paths(config: dict[str, Any]) -> dict[str, Any]:
    """Return a config without its entries for local paths, which libraries refill on loading."""
    cleaned = {}
    for key, value in config.items():
        if isinstance(value, dict):
            cleaned[key] = _without_paths(value)
        elif not (_PATH_KEY.fullmatch(key) and str(value).startswith("/")):
            cleaned[key] = value
    return cleaned
