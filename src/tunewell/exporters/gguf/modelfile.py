"""Ollama's Modelfile. Its template is in Go's language, and is learned from the Jinja one."""

import json
import re

from tunewell.console import warn
from tunewell.data.conversations import Conversation
from tunewell.data.rows import BadRow
from tunewell.data.templates.render import Template

_CONTENT = "\ue000"
_IS_LAST = "eq (len (slice $.Messages $i)) 1"


def render(template: Template | None, stops: list[str], bos: str, repetition_penalty: float) -> str:
    """`bos` is what Ollama puts before every prompt by itself."""
    source = _in_go(template, bos) if template else "{{ .Prompt }}"
    lines = ["FROM ./model.gguf", f'TEMPLATE """{source}"""']
    # Such a line can't hold quotes or line breaks. The GGUF file lists every stop token too.
    lines += [
        f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop
    ]
    lines += ["PARAMETER temperature 0", f"PARAMETER repeat_penalty {repetition_penalty:g}"]
    return "\n".join(lines) + "\n"


def _in_go(template: Template, bos: str) -> str:
    def around(*roles: str) -> list[str]:
        """The texts before, between and after the contents of such turns. Empty if it refuses."""
        turns = [{"role": role, "content": _CONTENT} for role in roles]
        try:
            pieces = template.prompt(Conversation(turns)).removeprefix(bos).split(_CONTENT)
        except BadRow:
            return []
        return pieces if len(pieces) == len(roles) + 1 else []

    opening, asking = around("user") or ("", "")
    _, before_reply, after_reply, _ = around("user", "assistant", "user") or (
        "",
        asking,
        opening,
        "",
    )
    before_system, after_system, _ = around("system", "user") or (opening, "\n\n", "")
    expected = [
        before_system,
        after_system,
        before_reply,
        after_reply,
        before_reply,
        after_reply,
        asking,
    ]
    if around("system", *("user", "assistant") * 2, "user") != expected:
        warn(
            "The Modelfile's template differs a little from the trained one, for a system prompt "
            "or earlier turns. llama-server uses the trained template exactly."
        )
    return (
        f"{{{{ if .System }}}}{_text(before_system)}{{{{ .System }}}}{_text(after_system)}"
        f"{{{{ else }}}}{_text(opening)}{{{{ end }}}}"
        f"{{{{ range $i, $turn := .Messages }}}}{{{{ $last := {_IS_LAST} }}}}"
        '{{ if eq .Role "assistant" }}{{ .Content }}'
        f"{{{{ if not $last }}}}{_text(after_reply)}{{{{ end }}}}"
        '{{ else if ne .Role "system" }}{{ .Content }}'
        f"{{{{ if $last }}}}{_text(asking)}{{{{ else }}}}{_text(before_reply)}{{{{ end }}}}"
        "{{ end }}{{ end }}"
    )


def _text(text: str) -> str:
    """As a Go string, so that no brace or quote in it means anything."""
    escaped = re.sub(
        r"\\(.)", lambda m: r"\x22" if m[1] == '"' else m[0], json.dumps(text, ensure_ascii=False)
    )
    return f"{{{{ {escaped} }}}}" if text else ""
