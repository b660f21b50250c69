"""Recognises tokens and passwords, so that none reaches a job, a message or a log."""

import os
import re
from typing import Any, NamedTuple

from tunewell.errors import Refused

# Names such as hf_hub_download start alike, but have no long run of letters and digits.
HUB_TOKEN = re.compile(
    r"""\bhf_(?:
        (?:oauth|jwt)_[\w.-]{20,}                # from a login, in parts that dots separate
        | [A-Za-z0-9]{30,}                       # an access token, which has 34
        | (?=[a-z0-9]*[A-Z])[A-Za-z0-9]{20,}     # most of one: random, so not all in lower case
    )""",
    re.VERBOSE,
)
_SECRET_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|KEY)(_ID)?$", re.IGNORECASE)
_PASSWORD_IN_URL = re.compile(r"(?<=://)[^/\s:@]*:[^/\s]+(?=@)")
_OLD_WANDB_KEY = re.compile(r"(local-)?[0-9a-f]{40}")  # like a commit, so only under track.wandb

_HUB_ADVICE = "set HF_TOKEN in the environment or run `hf auth login`"
_WANDB_ADVICE = "set WANDB_API_KEY in the environment or run `wandb login`"
_SERVER_ADVICE = (
    "set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN, "
    "in the environment (for Ray, RAY_AUTH_TOKEN)"
)


class _TokenKind(NamedTuple):
    title: str
    pattern: re.Pattern[str]
    advice: str


_TOKEN_KINDS = (
    _TokenKind("a Hub token", HUB_TOKEN, _HUB_ADVICE),
    _TokenKind("a W&B key", re.compile(r"\bwandb_v1_\w{30,}"), _WANDB_ADVICE),
)


def is_secret(name: str, value: str) -> bool:
    """Whether an environment variable is a secret, by its name or by its value."""
    if _SECRET_NAME.search(name):
        return True
    return any(kind.pattern.search(value) for kind in _TOKEN_KINDS)


def refuse_tokens(value: object) -> None:
    """Raises `Refused` if there is a token anywhere in `value`, without repeating it."""
    for kind in _TOKEN_KINDS:
        if kind.pattern.search(repr(value)):
            raise _refusal(f"The job holds {kind.title}", kind.advice)


def refuse_in(job: dict[str, Any]) -> None:
    """Refuses a job that holds a secret. Call it before validation, whose errors quote values."""
    refuse_tokens(job)
    for name in _entries(job.get("env")):
        if _SECRET_NAME.search(name):
            advice = "export it in your shell: the workers inherit it"
            raise _refusal(f"env.{name} looks like a secret", advice)
    for section in ("hub", "track", "ray"):
        for name, value in _entries(job.get(section)).items():
            if name == "wandb" and _OLD_WANDB_KEY.fullmatch(value):
                raise _refusal("track.wandb holds a W&B key", _WANDB_ADVICE)
            if _PASSWORD_IN_URL.search(value) or _SECRET_NAME.search(name):
                problem = f"{section}.{name} holds a password or a token"
                raise _refusal(problem, _advice_for(section, name))


def redact(text: str) -> str:
    """Replaces secrets with ***, as in a library's message that quotes what it was given."""
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value.strip()) > 5:
            text = text.replace(value.strip(), "***")
    for kind in _TOKEN_KINDS:
        text = kind.pattern.sub("***", text)
    return _PASSWORD_IN_URL.sub("***", text)


def _entries(section: Any) -> dict[str, str]:
    """The section has not been validated, so it may be anything."""
    if not isinstance(section, dict):
        return {}
    return {str(name): str(value) for name, value in section.items()}


def _advice_for(section: str, name: str) -> str:
    if section == "hub":
        return _HUB_ADVICE
    if "wandb" in name:
        return _WANDB_ADVICE
    return _SERVER_ADVICE


def _refusal(problem: str, advice: str) -> Refused:
    return Refused(f"{problem}, which would end up in the run folder. Remove it, and {advice}.")
