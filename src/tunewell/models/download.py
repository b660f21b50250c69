"""A Hub model's files, from the cache where that will do. Needs no torch."""

import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

from tunewell.console import warn
from tunewell.data import hub
from tunewell.errors import Refused, first_line

DESCRIPTIONS = ["*.json", "*.txt", "*.model", "*.jinja", "*.codes", "*.tiktoken", "*.py"]
WEIGHTS = ["model*.safetensors", "adapter_model.safetensors"]


def download(name: str, revision: str, patterns: list[str]) -> Path:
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
