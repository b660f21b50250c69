"""Fills in the job keys that decide how rows are rendered, before a renderer is built."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tunewell.console import warn
from tunewell.data.chat.conversations import Conversation
from tunewell.data.columns import Roles, has_turns
from tunewell.data.rows import folded
from tunewell.errors import Refused
from tunewell.job.schema import Job
from tunewell.job.unused_keys import useless
from tunewell.rendering.renderer import ChatRenderer
from tunewell.rendering.templates import choice

if TYPE_CHECKING:
    from tunewell.models.spec import ModelSpec

_CONVERSATION_ROLES = ("messages", "context", "system", "history", "tools", "image")


def choose_template(job: Job, spec: ModelSpec, roles: Roles) -> None:
    """Fill in `data.template` and `data.prompt_prefix`, and check that the template works.

    This also tells the spec of the template, and adds any tokens that the template needs to the
    vocabulary.
    """
    is_encoder_decoder = bool(spec.config.is_encoder_decoder)
    if is_encoder_decoder and ("text" in roles or "input_ids" in roles):
        raise Refused(
            f"{spec.source.name} is an encoder-decoder, which needs a prompt and a "
            "response. Name them in data.columns, or choose a decoder."
        )
    if not has_turns(roles):
        if job.data.prompt_prefix:
            raise useless("data.prompt_prefix", "these rows have no prompts")
        return
    if job.data.prompt_prefix is None:
        job.data.prompt_prefix = spec.saved_prompt_prefix()
    if job.data.template == "auto":
        is_literal = is_encoder_decoder or not _needs_turn_markers(roles)
        job.data.template = choice.default_for(spec.tokenizer, is_literal)
    if job.data.template == "chatml":
        spec.add_tokens(choice.CHATML_TOKENS)

    renderer = ChatRenderer(spec, job)  # This refuses a template that can't be used.
    spec.trained_template = renderer.chat_template
    prefix = renderer.tokenize.prefix
    prompt = renderer.template.prompt(Conversation([{"role": "user", "content": "?"}]))
    if job.data.template != "auto" and not prompt.startswith(prefix):
        warn(f"The template doesn't open with {prefix}, which this model expects.")


def _needs_turn_markers(roles: Roles) -> bool:
    """Return whether the rows are questions or conversations, rather than prompts to continue."""
    if any(role in roles for role in _CONVERSATION_ROLES):
        return True
    return folded(roles["prompt"][0]) in ("instruction", "question")
