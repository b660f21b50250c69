"""Where a model's files are: a folder, an earlier run, or a commit on the Hub. Needs no torch."""

import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tunewell.data import hub
from tunewell.errors import Refused, first_line
from tunewell.progress import warn
from tunewell.storage import read_json

DESCRIPTIONS = ["*.json", "*.txt", "*.model", "*.jinja", "*.codes", "*.tiktoken", "*.py"]
WEIGHTS = ["model*.safetensors", "adapter_model.safetensors"]


@dataclass(frozen=True)
class ModelSource:
    name: str  # a Hub id, or an absolute path
    commit: str | None
    folder: Path  # holds the configuration and the tokenizer; the weights follow on demand
    base: "ModelSource | None" = None  # the model under an adapter

    @property
    def root(self) -> "ModelSource":
        """The source that holds whole weights."""
        return self.base or self

    def folder_with(self, file: str) -> Path:
        return self.folder if (self.folder / file).is_file() else self.root.folder

    def fetch(self, patterns: list[str]) -> None:
        if self.commit:
            _download(self.name, self.commit, patterns)

    def weights(self) -> Path:
        """The folder, once its weights are there."""
        self.fetch(WEIGHTS)
        if not any(self.folder.glob("*.safetensors")):
            raise Refused(
                f"model: {self.name} has no safetensors weights, and tunewell never unpickles a "
                ".bin file, which could run code. Convert it with save_pretrained, or set revision "
                "to a conversion on the Hub, such as refs/pr/1."
            )
        return self.folder


def locate(name: str, revision: str = "main") -> ModelSource:
    """Fetches a Hub model's small files only, so that a faulty job is refused without weights."""
    folder, commit = Path(name), None
    if not folder.is_absolute():
        folder = _download(name, revision, DESCRIPTIONS)
        commit = folder.name
    elif not folder.is_dir():
        raise Refused(f"model: there is no folder {name}. Give a model's folder or a Hub id.")
    elif (folder / "status.json").is_file():
        if not (folder / "model").is_dir():
            if (folder / "ray.json").is_file() and not read_json(folder / "ray.json")["mounted"]:
                raise Refused(
                    f"The run {name} lies on its cluster. "
                    "Use its model from MLflow, or from the Hub after `tunewell push`."
                )
            raise Refused(f"The run {name} has no model yet. Finish it with `tunewell resume`.")
        folder = folder / "model"
    if (adapter := folder / "adapter_config.json").is_file():
        try:
            settings = read_json(adapter)
            base_name = str(settings["base_model_name_or_path"])
        except (ValueError, KeyError, TypeError):
            raise Refused(f"{adapter} names no base model. Save the adapter again.") from None
        if Path(base_name).exists():
            base_name = str(Path(base_name).absolute())
        if (Path(base_name) / adapter.name).is_file():
            raise Refused(f"{adapter} names another adapter as its base. Name the whole model.")
        base = locate(base_name, settings.get("revision") or "main")
        return ModelSource(name if commit else str(folder), commit, folder, base)
    if not (folder / "config.json").is_file():
        raise Refused(
            f"model: {name} holds no config.json, so it is no transformers model. "
            "Give the folder that save_pretrained wrote, or a Hub id."
        )
    return ModelSource(name if commit else str(folder), commit, folder)


def _download(name: str, revision: str, patterns: list[str]) -> Path:
    import huggingface_hub
    from huggingface_hub import errors
    from huggingface_hub.utils.tqdm import disable_progress_bars

    shown = patterns is WEIGHTS and sys.stderr.isatty()
    fetch = partial(
        huggingface_hub.snapshot_download,
        name,
        revision=revision,
        allow_patterns=patterns,
        ignore_patterns=None if "/" in patterns[0] else ["*/*"],
    )
    try:
        if cached := _cached(fetch, name, revision, patterns is WEIGHTS):
            return cached
        if not hub.answers(hub.SECONDS_WITHOUT_A_COPY):
            raise Refused(
                f"model: {name} is not a folder here, nor in the Hub's cache with its weights, and "
                "the Hub does not answer. Check the spelling and the network, or give a folder."
            )
        with nullcontext() if shown else disable_progress_bars():
            return Path(str(fetch()))
    except Refused:
        raise
    except errors.GatedRepoError:
        cause = f"is gated. Accept its terms at huggingface.co/{name}, and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        cause = f"has no revision {revision}. Give one of its branches, tags or commits"
    except Exception as error:  # the HTTP client's own errors come through as well
        answer = first_line(error.__cause__ or error)
        cause = (
            f"is not a folder here, and the Hub did not give it ({answer}). "
            "Check the spelling and the network; a private model needs HF_TOKEN"
        )
    raise Refused(f"model: {name} {cause}.")


def _cached(fetch: Callable[..., Any], name: str, revision: str, weights: bool) -> Path | None:
    """The cached copy, if it is a whole commit's, or if the Hub can't be asked for a better one."""
    from huggingface_hub import errors, get_cached_repo_tree

    try:
        folder = Path(fetch(local_files_only=True))
    except errors.IncompleteSnapshotError as error:  # transformers fetches only what it reads
        if weights or hub.answers(hub.SECONDS_WITHOUT_A_COPY):
            return None
        warn(f"The Hub does not answer, and the cached copy of {name} lacks some small files.")
        return Path(error.snapshot_path)
    except errors.LocalEntryNotFoundError:
        return None
    if weights and not any(folder.glob("*.safetensors")):
        return None
    with suppress(errors.CachedRepoTreeNotFoundError):
        if folder.name == revision and get_cached_repo_tree(name, revision=revision):
            return folder
    return None if hub.answers() else folder
