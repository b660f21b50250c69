"""Makes llama-server render a chat template as transformers did in training.

The two give a template different variables, so a few lines at its top set those that it uses.
"""

import json
from contextlib import suppress
from typing import Any

_QUESTION = "\ue000"


def for_llama_cpp(tokenizer: Any, opening: str) -> str:
    """Return the tokenizer's template as a GGUF file needs it. It prints `opening` first."""
    source = tokenizer.get_chat_template()
    # llama.cpp defines no special tokens but BOS and EOS, and every file must have a BOS.
    variables = {
        name: json.dumps(token, ensure_ascii=False)
        for name, token in tokenizer.special_tokens_map.items()
        if name not in ("bos_token", "eos_token")
    }
    if tokenizer.bos_token is None:
        variables["bos_token"] = '""'
    # llama-server passes today's date, where Llama 3.1 was trained with its template's own.
    variables["date_string"] = variables["datetime"] = "never_defined"
    usual = _prompt(tokenizer)
    thinking = _prompt(tokenizer, enable_thinking=True)
    if usual != thinking:  # llama-server turns thinking on by default
        variables["enable_thinking"] = "never_defined"

    lines = [
        f"{{%- set {name} = {value} -%}}" for name, value in variables.items() if name in source
    ]
    if _QUESTION not in usual:
        # The template takes contents only as lists. llama-server finds that out by watching for a
        # loop over a content, which it can't see once a prompt prefix has copied that content.
        lines.append("{%- for part in messages[0].content -%}{%- endfor -%}")
    if lines or opening:
        lines.append(f'{{{{- "{opening}" }}}}')
    return "".join([*lines, source])


def _prompt(tokenizer: Any, **variables: bool) -> str:
    """Render one question, or return "" if the template refuses it."""
    with suppress(Exception):  # a template is a program, and may raise anything
        return tokenizer.apply_chat_template(
            [{"role": "user", "content": _QUESTION}],
            add_generation_prompt=True,
            tokenize=False,
            **variables,
        )
    return ""
