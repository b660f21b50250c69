"""Downloads a Hub model's files, unless the cache has them. Imports no torch."""

import fnmatch
import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

from tunewell.console import warn
from tunewell.data.sources import hub
from tunewell.errors import Refused, first_line
from tunewell.models.weights.files import weight_files

SMALL_FILES = ["*.json", "*.txt", "*.model", "*.spm", "*.jinja", "*.codes", "*.tiktoken", "*.py"]
WEIGHTS = ["model*.safetensors", "adapter_model.safetensors"]
PICKLED_WEIGHTS = ["pytorch_model*.bin", "adapter_model.bin"]


def download(name: str, revision: str, patterns: list[str]) -> Path:
    """Download a revision's files that match `patterns`, and return their folder in the cache.

    Files that the cache has are not fetched again. Any failure is raised as `Refused`, with its
    likely cause.
    """
    import huggingface_hub
    from huggingface_hub import errors
    from huggingface_hub.utils.tqdm import disable_progress_bars

    wants_weights = patterns in (WEIGHTS, PICKLED_WEIGHTS)
    shows_progress = wants_weights and sys.stderr.isatty()
    wants_subfolders = "/" in patterns[0]
    fetch = partial(
        huggingface_hub.snapshot_download,
        name,
        revision=revision,
        allow_patterns=patterns,
        ignore_patterns=None if wants_subfolders else ["*/*"],
    )
    try:
        cached = _find_cached(fetch, name, revision, wants_weights)
        if cached:
            return cached
        if not hub.answers(hub.SECONDS_WITHOUT_A_COPY):
            raise Refused(
                f"model: {name} is not a folder here, nor in the Hub's cache with its weights, and "
                "the Hub does not answer. Check the spelling and the network, or give a folder."
            )
        with nullcontext() if shows_progress else disable_progress_bars():
            return Path(str(hub.patiently(fetch)))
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
        if hub.wait_asked(error) is not None:
            cause = f"was not downloaded. {hub.RATE_LIMIT_ADVICE}"
    raise Refused(f"model: {name} {cause}.")


def lists_weights(name: str, commit: str) -> bool:
    """Return whether a Hub repository's cached file list has weights, or True if none is cached."""
    from huggingface_hub import errors, get_cached_repo_tree

    try:
        paths = [file.path for file in get_cached_repo_tree(name, revision=commit)]
    except errors.CachedRepoTreeNotFoundError:
        return True
    return any(fnmatch.filter(paths, pattern) for pattern in WEIGHTS + PICKLED_WEIGHTS)


def _find_cached(
    fetch: Callable[..., Any], name: str, revision: str, wants_weights: bool
) -> Path | None:
    """Return the cached snapshot's folder if it can be used without a download, or else None.

    It can if it is complete and `revision` is a commit, or if the Hub does not answer.
    """
    from huggingface_hub import errors, get_cached_repo_tree

    try:
        folder = Path(fetch(local_files_only=True))
    except errors.IncompleteSnapshotError as error:  # transformers fetches only what it reads
        if wants_weights or hub.answers(hub.SECONDS_WITHOUT_A_COPY):
            return None
        warn(f"The Hub does not answer, and the cached copy of {name} lacks some small files.")
        return Path(error.snapshot_path)
    except errors.LocalEntryNotFoundError:
        return None
    if wants_weights and not weight_files(folder):
        return None
    with suppress(errors.CachedRepoTreeNotFoundError):
        if folder.name == revision and get_cached_repo_tree(name, revision=revision):
            return folder
    if hub.answers():  # the branch may have moved on
        return None
    return folder
