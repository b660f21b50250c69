"""Uploads a model's folder to the Hub: on request, at the end of a run, and after each save."""

import tempfile
import time
from contextlib import suppress
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.utils.tqdm import disable_progress_bars

from tunewell.console import warn
from tunewell.errors import Failed, Refused, first_line
from tunewell.files import read_json
from tunewell.job import schema, secrets
from tunewell.runs.folder import saved_steps
from tunewell.tracking.base import Tracker

TRIES = 4
# Left in the repository by an earlier model, these would be loaded in place of the new one.
LOADED_FIRST = (".safetensors", ".safetensors.index.json", "adapter_config.json")


def require_access(settings: schema.Hub) -> None:
    """Creates the repository, if need be."""
    if not get_token():
        raise Refused(
            f"Uploading to {settings.repo} needs a token with write access. "
            "Set HF_TOKEN, or run `hf auth login`."
        )
    api, denied = HfApi(), (401, 403)
    try:
        repo = api.create_repo(settings.repo, private=settings.private, exist_ok=True).repo_id
    except Exception as error:  # the HTTP client's own errors come through as well
        if _status(error) in denied:
            raise _no_access(settings.repo) from None
        raise Refused(
            f"The Hub did not take {settings.repo} ({secrets.masked(first_line(error))}). "
            "Check the name and the network, or go on without it: hub=null."
        ) from None
    public = False
    try:  # a mirror may answer neither question
        public = api.model_info(repo).private is False
        api.auth_check(repo, write=True)
    except Exception as error:
        if _status(error) in denied:
            raise _no_access(repo) from None
    if public and settings.private:
        raise Refused(
            f"{repo} exists and is public. To publish the model there, "
            "set hub.private=false (for push: --public). Or name another repository."
        )


def _status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _no_access(repo: str) -> Refused:
    return Refused(
        f"The Hub token may not write to {repo}. Use a token with write access, "
        "and a repository under your own name or your organisation's."
    )


def upload(folder: Path, settings: schema.Hub, message: str) -> str:
    """One commit, so that the repository always holds a whole model. Returns its address."""
    api = HfApi()
    repo = api.create_repo(settings.repo, private=settings.private, exist_ok=True)
    files = {p.relative_to(folder).as_posix(): p for p in sorted(folder.rglob("*")) if p.is_file()}
    stale: list[str] = []
    with suppress(Exception):
        there = [file.rfilename for file in api.model_info(repo.repo_id).siblings or ()]
        stale = [name for name in there if name.endswith(LOADED_FIRST) and name not in files]
    changes: list[CommitOperationAdd | CommitOperationDelete] = [
        *(CommitOperationAdd(name, path) for name, path in files.items()),
        *(CommitOperationDelete(name) for name in stale if "/" not in name),
    ]
    with disable_progress_bars():
        api.create_commit(repo.repo_id, changes, commit_message=message)
    return str(repo)


def push(folder: Path, settings: schema.Hub, message: str) -> str:
    require_access(settings)
    if (adapter := folder / "adapter_config.json").is_file() and Path(
        base := read_json(adapter)["base_model_name_or_path"]
    ).is_absolute():
        warn(f"The adapter's base is the folder {base}, which others lack. A merge needs none.")
    for attempt in range(TRIES):
        time.sleep(2**attempt - 1)
        try:
            return upload(folder, settings, message)
        except Exception as error:
            cause = secrets.masked(first_line(error))
    raise Failed(f"The upload failed {TRIES} times ({cause}). Nothing is lost: push again later.")


class Hub(Tracker):
    last_tries = TRIES

    def tend(self) -> None:
        """Saves that were made during an upload are passed over for the newest."""
        assert self.job.hub
        step = max(saved_steps(self.folder.checkpoints), default=0)
        if self.job.hub.every_save and step > self.record.get("step", 0):
            with tempfile.TemporaryDirectory(prefix=".upload-", dir=self.folder.path) as scratch:
                self.expect(self.folder.checkpoints)
                self.export(step, Path(scratch))
                upload(Path(scratch), self.job.hub, f"Step {step}, while training")
            self.record["step"] = step

    def finish(self, state: str) -> None:
        assert self.job.hub
        if state == "succeeded":
            self.expect(self.folder.model)
            address = upload(self.folder.model, self.job.hub, f"Upload {self.folder.path.name}")
            self.say(f"Uploaded to {address}")
