"""Recognises tokens and passwords, so that none reaches a job, a message or a log."""

import os
import re
from typing import Any, NamedTuple

from tunewell.errors import Refused
from tunewell.job.text import flat

# Names such as hf_hub_download start alike, but have no long run of letters and digits.
HUB_TOKEN = re.compile(
    r"""\bhf_(?:
        (?:oauth|jwt)_[\w.-]{20,}                # from a login, in parts that dots separate
        | [A-Za-z0-9]{30,}                       # an access token, which has 34
        | (?=[a-z0-9]*[A-Z])[A-Za-z0-9]{20,}     # most of one: random, so not all in lower case
    )""",
    re.VERBOSE,
)
_SECRET_NAME = re.compile(
    r"""(?:
        TOKEN | SECRET | PASSWORD | PASSWD | PASSPHRASE | (?:API|ACCESS|SECRET|PRIVATE|AUTH)KEY
        | (?:^|_)(?:KEY|PASS|PAT) | _PWD
    )(?:_ID|_BASE|_?\d+)?$
    | (?:API_?KEY|SECRET|PASSWORD)_(?!(?:.*_)?(?:FILE|PATH|DIR|NAME)$)""",
    re.IGNORECASE | re.VERBOSE,
)
# These patterns find a secret within a longer text. A value that starts with $ or ` is filled in
# by the shell, so it is not itself a secret.
_VALUE = r"""["']?(?P<secret>[^\s"'$`<,;&|(][^\s"',;&|]*)"""
_ASSIGNMENT = re.compile(rf"(?<![\w-])(?P<name>[\w-]+)={_VALUE}")
_IN_TEXT = (
    re.compile(r"://[^/\s:@]*:(?P<secret>[^/\s$`][^/\s]*)@"),  # a password in a URL
    re.compile(r"://(?P<secret>[\w-]{20,})@"),  # a token in place of the user's name
    re.compile(rf"[?&](?:sig|signature|x-amz-signature)={_VALUE}", re.IGNORECASE),
    re.compile(rf"(?:--(?:token|password|api-key)|wandb login(?: +--\S+)*|Bearer) +(?!-){_VALUE}"),
    # OpenAI's and Anthropic's keys, GitHub's, GitLab's, Slack's and AWS's
    re.compile(r"(?<![\w/.-])(?P<secret>(?:sk-|gh[opsu]_|github_pat_|glpat-|xox[bp]-)[\w-]{20,})"),
    re.compile(r"\b(?P<secret>AKIA[A-Z0-9]{16})\b"),
)
_SCANNED_SECTIONS = ("env", "slurm", "hub", "track", "ray")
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
    """Return whether an environment variable's name or value looks like a secret."""
    return _names_secret(name) or _hide_secrets(value) != value


def _names_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name.replace("-", "_")))


def _hide_secrets(text: str) -> str:
    def hide(match: re.Match[str]) -> str:
        start, end = (position - match.start() for position in match.span("secret"))
        return f"{match[0][:start]}***{match[0][end:]}"

    for kind in _TOKEN_KINDS:
        text = kind.pattern.sub("***", text)
    for pattern in _IN_TEXT:
        text = pattern.sub(hide, text)
    # One assignment may be another's value, as in export=KEY=..., so each = is looked at.
    for start in reversed([name.start() for name in re.finditer(r"(?<![\w-])[\w-]+=", text)]):
        match = _ASSIGNMENT.match(text, start)
        if match and _names_secret(match["name"]):
            text = text[:start] + hide(match) + text[match.end() :]
    return text


def refuse_tokens(value: object) -> None:
    """Raises `Refused` if there is a token anywhere in `value`, without repeating it."""
    for kind in _TOKEN_KINDS:
        if kind.pattern.search(repr(value)):
            raise _refusal(f"The job holds {kind.title}", kind.advice)


def refuse_in(job: dict[str, Any], stored: dict[str, Any] | None = None) -> None:
    """Raise `Refused` if a job's keys hold a token or a password.

    Call this before validation, whose errors quote values. `stored` is the job of an existing run.
    Values that are unchanged from it are only checked for Hub and W&B tokens, so that the run can
    still be opened.
    """
    refuse_tokens(job)
    known = dict(flat(stored or {}))
    for key, value in flat(job):
        if value == known.get(key) or hide_setting(key, value) == value:
            continue
        section, _, name = key.partition(".")
        if key == "track.wandb":
            raise _refusal("track.wandb holds a W&B key", _WANDB_ADVICE)
        problem = f"{key} holds a password or a token"
        if section == "env" and _names_secret(name):
            problem = f"{key} looks like a secret"
        raise _refusal(problem, _advice_for(section, name))


def hide_setting(key: str, value: Any) -> Any:
    """Returns the value of a dotted job key, with *** in place of any secret."""
    if isinstance(value, list):
        return [hide_setting(key, item) for item in value]
    if value is None or key.partition(".")[0] not in _SCANNED_SECTIONS:
        return value
    text = str(value)
    if _names_secret(key.rpartition(".")[2]):
        return "***"
    if key == "track.wandb" and _OLD_WANDB_KEY.fullmatch(text):
        return "***"
    hidden = _hide_secrets(text)
    return value if hidden == text else hidden


def redact(text: str) -> str:
    """Replaces secrets with ***, as in a library's message that quotes what it was given."""
    for name, value in os.environ.items():
        if _names_secret(name) and len(value.strip()) > 5:
            text = text.replace(value.strip(), "***")
    return _hide_secrets(text)


def _advice_for(section: str, name: str) -> str:
    if section == "env":
        return "export it in your shell: the workers inherit it, on Ray if ray.pass_env names it"
    if section == "slurm":
        return "export it in your shell: the workers inherit it"
    if section == "hub":
        return _HUB_ADVICE
    if "wandb" in name:
        return _WANDB_ADVICE
    return _SERVER_ADVICE


def _refusal(problem: str, advice: str) -> Refused:
    return Refused(f"{problem}, which would end up in the run folder. Remove it, and {advice}.")
