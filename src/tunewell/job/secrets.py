"""Tells tokens from other text, so that none reaches a job, a message or a log."""

import os
import re
from collections.abc import Iterator
from typing import Any

from tunewell.errors import Refused

_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|KEY)(_ID)?$", re.IGNORECASE)
_HUB = "set HF_TOKEN in the environment or run `hf auth login`"
_WANDB = "set WANDB_API_KEY in the environment or run `wandb login`"
_SERVER = (
    "set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN, "
    "in the environment (for Ray, RAY_AUTH_TOKEN)"
)
_SHAPES = {
    re.compile(r"\bhf_[A-Za-z0-9]{30,}"): ("a Hub token", _HUB),
    re.compile(r"\bwandb_v1_\w{30,}"): ("a W&B key", _WANDB),
}
_PASSWORD = re.compile(r"(?<=://)[^/\s:@]*:[^/\s]+(?=@)")


def is_secret(name: str, value: str) -> bool:
    return bool(_NAME.search(name) or any(shape.search(value) for shape in _SHAPES))


def refuse_tokens(value: object) -> None:
    for shape, (kind, way) in _SHAPES.items():
        if shape.search(repr(value)):
            raise _refusal(f"The job holds {kind}", way)


def refuse_in(job: dict[str, Any]) -> None:
    """Before the schema's check, whose message would repeat the value."""
    refuse_tokens(job)
    for name, _ in _entries(job.get("env")):
        if is_secret(name, ""):
            way = "export it in your shell: the workers inherit it"
            raise _refusal(f"env.{name} looks like a secret", way)
    for section in ("hub", "track", "ray"):
        for name, value in _entries(job.get(section)):
            if name == "wandb" and re.fullmatch(r"(local-)?[0-9a-f]{40}", value):
                raise _refusal("track.wandb holds a W&B key", _WANDB)
            if _PASSWORD.search(value) or is_secret(name, ""):
                way = _HUB if section == "hub" else _WANDB if "wandb" in name else _SERVER
                raise _refusal(f"{section}.{name} holds a password or a token", way)


def _entries(section: Any) -> Iterator[tuple[str, str]]:
    return ((str(k), str(v)) for k, v in (section.items() if isinstance(section, dict) else ()))


def _refusal(what: str, way: str) -> Refused:
    return Refused(f"{what}, which would end up in the run folder. Remove it, and {way}.")


def masked(text: str) -> str:
    """A library's message, which may quote what it was given."""
    for name, value in os.environ.items():
        if _NAME.search(name) and len(value.strip()) > 5:
            text = text.replace(value.strip(), "***")
    for shape in (*_SHAPES, _PASSWORD):
        text = shape.sub("***", text)
    return text
