"""Builds the chat template that a job names, as one Jinja source that can be saved whole."""

import json
import re
from importlib import resources
from pathlib import Path
from typing import Any

from tunewell.errors import Refused, first_line, nearest, quoted
from tunewell.job.paths import TEMPLATES
from tunewell.rendering.templates.prompt_prefix import with_prompt_prefix
from tunewell.rendering.templates.render import Template

CHATML_TOKENS = ["<|im_start|>", "<|im_end|>"]
_FINAL_EOS = (
    '{% if messages[-1].role == "assistant" and not add_generation_prompt %}'
    "{{ eos_token }}{% endif %}"
)


def default_for(tokenizer: Any, literal_prompts: bool) -> str:
    """Name the template for a job that sets none. `auto` means the tokenizer's own."""
    if tokenizer.chat_template:
        return "auto"
    return "plain" if literal_prompts else "instruction-answer"


def load(
    tokenizer: Any,
    choice: str,
    arguments: dict[str, Any],
    prefix: str,
    prompt_prefix: str | None = None,
) -> Template:
    """Load a chat template, and build the job's variables and prompt prefix into its source.

    Args:
        tokenizer: The model's tokenizer, which is only read.
        choice: "auto", a built-in template's name, or a Jinja file.
        arguments: Variables to set at the template's top.
        prefix: What the tokenizer puts before a text by itself, usually BOS or nothing.
        prompt_prefix: What goes before the user's first turn. None keeps any that the template has.
    """
    if choice == "auto":
        source = tokenizer.get_chat_template()
    elif choice in TEMPLATES:
        files = resources.files(__package__)
        source = (files / "tools.jinja").read_text() + (files / f"{choice}.jinja").read_text()
        if choice == "llama2":
            arguments = arguments | _spaces(tokenizer)
        elif prefix:
            source = f"{{{{- {_literal(prefix)} -}}}}{source}"
    else:
        source = _read(Path(choice))
    source = _with_arguments(source, arguments)
    if prompt_prefix is not None:
        source = with_prompt_prefix(source, prompt_prefix)
    template = Template(tokenizer, source, choice)
    if template.ends_replies:
        return template
    # Jinja drops one final newline, which must not come back in front of the end token.
    return Template(tokenizer, source.removesuffix("\n") + _FINAL_EOS, choice)


def with_variables(tokenizer: Any, template: Template, variables: dict[str, Any]) -> Template:
    """Return a copy of a loaded template in which these variables are set."""
    return Template(tokenizer, _with_arguments(template.source, variables), "auto")


def _with_arguments(source: str, arguments: dict[str, Any]) -> str:
    """Set variables at the top of a template's source."""
    for name, value in arguments.items():
        if not name.isidentifier():
            raise Refused(
                f"data.template_args: {quoted(name)} is not a variable's name. Rename it."
            )
        source = without_argument(source, name)
        source = f"{{%- set {name} = {_literal(value)} -%}}{{{{- '' }}}}{source}"
    return source


def without_argument(source: str, name: str) -> str:
    """Remove the line by which an earlier run has set a variable, since it would set it again."""
    return re.sub(rf"{{%- set {re.escape(name)} = (?:(?!-%}}).)* -%}}{{{{- '' }}}}", "", source)


def _spaces(tokenizer: Any) -> dict[str, str]:
    """Return the variables that give the `llama2` template the spaces of the original format.

    That format tokenizes each turn alone, and SentencePiece then puts a space before each.
    """

    def ids(text: str) -> list[int]:
        return list(tokenizer(text, add_special_tokens=False)["input_ids"])

    def space_between(left: str, right: str) -> str:
        return "" if ids(left + right) == ids(left) + ids(right) else " "

    return {
        "before_turn": space_between(tokenizer.bos_token or "", "[INST]"),
        "before_reply": space_between("[/INST]", "a"),
    }


def _literal(value: Any) -> str:
    """Spell a value as a Jinja literal."""
    return json.dumps(value, ensure_ascii=False)


def _read(path: Path) -> str:
    """Read a template file, or refuse it with a hint at the built-in names."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise Refused(
            f"data.template: {path} can't be read: {cause}.{nearest(path.name, TEMPLATES)} "
            f"Give a UTF-8 Jinja file, or one of {', '.join(TEMPLATES)}."
        ) from None
