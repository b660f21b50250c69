"""Uploads a model's folder to the Hub: on request, at the end of a run, and after each save."""

import re
import tempfile
import time
from functools import partial
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.utils.tqdm import disable_progress_bars

from tunewell.console import warn
from tunewell.data.sources.hub import RATE_LIMIT_ADVICE, patiently, wait_asked
from tunewell.errors import Failed, Refused, first_line
from tunewell.job import schema, secrets
from tunewell.runs.folder import saved_steps
from tunewell.tracking import public_model
from tunewell.tracking.base import Tracker

TRIES = 4
ABOUT_A_LOCAL_BASE = (
    "The adapter's base is a local folder, which is not uploaded. Whoever loads the adapter needs "
    f"that model at {public_model.BASE_FOLDER}. A model from `tunewell merge` needs no base."
)
# Left in the repository by an earlier model, these would be loaded with the new one, or instead.
MODEL_FILES = re.compile(
    r"""[^/]*\.safetensors(\.index\.json)? | (pytorch|adapter)_model[^/]*\.bin(\.index\.json)?
    | (\w+_)?config\.json | (modules|config_sentence_transformers|base_model)\.json
    | \d+_[A-Z]\w+/.* | chat_template\.(jinja|json) | additional_chat_templates/.*
    | (tokenizer|vocab|added_tokens|special_tokens_map)\.json | (vocab|merges)\.txt
    | (tokenizer|spiece|spm|sentencepiece\.bpe)\.model""",
    re.VERBOSE,
)


def require_access(settings: schema.Hub) -> None:
    """Refuses unless the token may write to the repository, which is created if need be."""
    if not get_token():
        raise Refused(
            f"Uploading to {settings.repo} needs a token with write access. "
            "Set HF_TOKEN, or run `hf auth login`."
        )
    api = HfApi()
    create = partial(api.create_repo, settings.repo, private=settings.private, exist_ok=True)
    try:
        repo = patiently(create).repo_id
    except Exception as error:  # the HTTP client's own errors come through as well
        if _is_denied(error):
            raise _no_access(settings.repo) from None
        if wait_asked(error) is not None:
            raise Refused(f"{settings.repo} could not be checked. {RATE_LIMIT_ADVICE}.") from None
        raise Refused(
            f"The Hub did not take {settings.repo} ({secrets.redact(first_line(error))}). "
            "Check the name and the network, or go on without it: hub=null."
        ) from None
    is_public = False
    try:  # A mirror of the Hub may support neither call.
        is_public = patiently(partial(api.model_info, repo)).private is False
        api.auth_check(repo, write=True)
    except Exception as error:
        if _is_denied(error):
            raise _no_access(repo) from None
    if is_public and settings.private:
        raise Refused(
            f"{repo} exists and is public. To publish the model there, "
            "set hub.private=false (for push: --public). Or name another repository."
        )


def _is_denied(error: Exception) -> bool:
    response = getattr(error, "response", None)
    return getattr(response, "status_code", None) in (401, 403)


def _no_access(repo: str) -> Refused:
    return Refused(
        f"The Hub token may not write to {repo}. Use a token with write access, "
        "and a repository under your own name or your organisation's."
    )


def upload(folder: Path, settings: schema.Hub, message: str) -> str:
    """Uploads a model as one commit, so that no reader sees half of it. Returns its address."""
    with public_model.staged(folder) as staged:
        return _commit(staged, settings, message)


def _commit(folder: Path, settings: schema.Hub, message: str) -> str:
    """Commit a folder's files, delete an earlier model's leftovers, and return the repo's URL."""
    api = HfApi()
    repo = api.create_repo(settings.repo, private=settings.private, exist_ok=True)
    paths = [path for path in sorted(folder.rglob("*")) if path.is_file()]
    files = {path.relative_to(folder).as_posix(): path for path in paths}

    changes: list[CommitOperationAdd | CommitOperationDelete] = []
    for name, path in files.items():
        changes.append(CommitOperationAdd(name, path))
    for name in _files_on_hub(api, repo.repo_id):
        if MODEL_FILES.fullmatch(name) and name not in files:
            changes.append(CommitOperationDelete(name))
    with disable_progress_bars():
        api.create_commit(repo.repo_id, changes, commit_message=message)
    return str(repo)


def _files_on_hub(api: HfApi, repo: str) -> list[str]:
    try:
        return [file.rfilename for file in api.model_info(repo).siblings or ()]
    except Exception as error:
        if wait_asked(error) is not None:
            raise
        return []  # a mirror may not list them


def push(folder: Path, settings: schema.Hub, message: str) -> str:
    """Checks access and uploads a model, trying a few times. Returns the repository's address."""
    require_access(settings)
    if public_model.local_base(folder):
        warn(ABOUT_A_LOCAL_BASE)
    for attempt in range(TRIES):
        time.sleep(2**attempt - 1)
        try:
            return patiently(partial(upload, folder, settings, message))
        except Exception as error:
            cause = secrets.redact(first_line(error))
            if wait_asked(error) is not None:  # The rate limit lasts longer than we wait.
                break
    raise Failed(f"The upload failed ({cause}). Nothing is lost: push again later.")


class Hub(Tracker):
    """Uploads a run's model to the Hub at its end and, with `hub.every_save`, at checkpoints."""

    final_tries = TRIES

    def poll(self) -> None:
        """Uploads the newest checkpoint. Older ones that were saved meanwhile are skipped."""
        assert self.job.hub
        step = max(saved_steps(self.folder.checkpoints), default=0)
        if self.job.hub.every_save and step > self.state.step:
            with tempfile.TemporaryDirectory(prefix=".upload-", dir=self.folder.path) as scratch:
                self.expect_upload(self.folder.checkpoints)
                self.export_step(step, Path(scratch))
                self._upload(Path(scratch), f"Step {step}, while training")
            self.state.step = step

    def finish(self, run_state: str) -> None:
        if run_state == "succeeded":
            self.expect_upload(self.folder.model)
            address = self._upload(self.folder.model, f"Upload {self.folder.path.name}")
            self.say(f"Uploaded to {address}")
            if public_model.local_base(self.folder.model):
                self.say(f"Warning: {ABOUT_A_LOCAL_BASE}")

    def _upload(self, folder: Path, message: str) -> str:
        assert self.job.hub
        request = partial(upload, folder, self.job.hub, message)
        return patiently(request, before_wait=partial(self.expect_upload, folder))
