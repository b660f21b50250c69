"""Writes Ollama's Modelfile, whose template is in Go's template language."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tunewell.console import warn
from tunewell.exporters.gguf.turns import Table, Turns
from tunewell.rendering.templates.render import Template

# Go's templates have no functions for texts, so these two walk through a text byte by byte.
# "json" prints a value as Jinja's tojson does: with spaces, and without Go's escapes for HTML.
_JSON = r"""{{ define "json" }}{{ $rest := json . }}{{ $quoted := false }}
{{- range len $rest }}{{ if $rest }}
  {{- $next := slice $rest 0 1 }}{{ $six := printf "%.6s" $rest }}
  {{- if eq $six `\u003c` }}<{{ $next = $six }}
  {{- else if eq $six `\u003e` }}>{{ $next = $six }}
  {{- else if eq $six `\u0026` }}&{{ $next = $six }}
  {{- else if eq $next `\` }}{{ $next = slice $rest 0 2 }}{{ $next }}
  {{- else }}{{ $next }}{{ end }}
  {{- if eq $next "\x22" }}{{ $quoted = not $quoted }}{{ end }}
  {{- if and (not $quoted) (eq $next "," ":") }} {{ end }}
  {{- $rest = slice $rest (len $next) }}
{{- end }}{{ end }}{{ end }}"""
_TRIM = r"""{{ define "trim" }}{{ $text := . }}
{{- range len $text }}{{ if $text }}
  {{- $last := len (slice $text 1) }}
  {{- if eq (slice $text 0 1) " " "\n" "\r" "\t" }}{{ $text = slice $text 1 }}
  {{- else if eq (slice $text $last) " " "\n" "\r" "\t" }}{{ $text = slice $text 0 $last }}{{ end }}
{{- end }}{{ end }}{{ $text }}{{ end }}"""
# Ollama's own JSON has "required" before "properties", where tools are usually written otherwise.
_FUNCTION = """{{ define "function" }}{"name": {{ template "json" .Name }}
{{- with .Description }}, "description": {{ template "json" . }}{{ end }}
{{- with .Parameters }}{{ if .Type }}, "parameters": {"type": {{ template "json" .Type -}}
  , "properties": {{ if .Properties }}{{ template "json" .Properties }}{{ else }}{}{{ end }}
  {{- with .Required }}, "required": {{ template "json" . }}{{ end }}}
{{- end }}{{ end }}}{{ end }}"""
# This is never printed. Ollama reads the tags from it, and then parts reasoning from the answer.
_THINKING = "{{ range .Messages }}{{ if false }}<think>{{ .Thinking }}</think>{{ end }}{{ end }}"
# Ollama's own `.System` leaves out a `developer` message, which is a system prompt in training.
_SYSTEM = r"""{{ $system := "" }}
{{- range .Messages }}{{ if eq .Role "system" "developer" }}
  {{- if $system }}{{ $system = print $system "\n\n" }}{{ end }}
  {{- $system = print $system .Content }}
{{- end }}{{ end }}"""
_PROPERTY_KEYS = ("anyOf", "type", "items", "description", "enum", "properties", "required")


def write(
    file: Path,
    template: Template | None,
    stops: list[str],
    *,
    bos: str = "",
    opening: str = "",
    tools: Sequence[Any] = (),
    splits_as_trained: bool = True,
) -> list[str]:
    """Write the Modelfile. Warn of each way in which its prompts differ, and return the warnings.

    Args:
        file: Where it goes. Nothing is written if the template can't be expressed at all.
        template: The trained chat template, if the model has one.
        stops: The tokens that end an answer.
        bos: What Ollama puts before every prompt by itself.
        opening: What the template must print first.
        tools: Some of the tools that the model was trained with.
        splits_as_trained: Whether Ollama follows the tokenizer's rules for splitting words.
    """
    source = "{{ .Prompt }}"
    warnings = []
    if template:
        turns = Turns(template)
        warnings = [
            f"{text} llama-server has the trained template." for text in _gaps(turns, tools)
        ]
        source = _in_go(turns, bos, opening) if turns.between else ""
    if not splits_as_trained:
        warnings.append(
            "Ollama splits words by Qwen's rules in every Qwen 3, and this tokenizer has others, "
            "so some prompts get other tokens there. llama-server has the trained rules."
        )
    for warning in warnings:
        warn(warning)
    if not source:
        return warnings

    lines = ["FROM ./model.gguf", f'TEMPLATE """{source}"""']
    # Such a line can't hold quotes or line breaks. The GGUF file lists every stop token too.
    lines += [
        f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop
    ]
    lines += ["PARAMETER temperature 0", "PARAMETER repeat_penalty 1"]
    file.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return warnings


def _gaps(turns: Turns, tools: Sequence[Any]) -> list[str]:
    """Describe where Ollama's prompts won't be the trained ones."""
    if not turns.between:
        return ["There is no Modelfile, since Ollama's language can't express this chat template."]
    gaps = []
    if turns.differences:
        cases = ", and for ".join(turns.differences)
        gaps.append(f"The Modelfile's template differs from the trained one for {cases}.")
    if turns.knows_tools and not turns.has_tools:
        gaps.append(
            'Ollama will say that this model "does not support tools", since the Modelfile '
            "can't express this template's format for them."
        )
    if turns.has_tools and not all(map(_is_kept_by_ollama, tools)):
        gaps.append(
            "Ollama sorts a tool's parameters by name and keeps only their common keys, so it "
            "shows this model's tools a little otherwise than in training."
        )
    return gaps


def _is_kept_by_ollama(tool: dict[str, Any]) -> bool:
    """Return whether Ollama prints a tool's definition with the same keys in the same order."""

    def follows(mapping: dict[str, Any], order: Sequence[str]) -> bool:
        return list(mapping) == [key for key in order if key in mapping]

    function = tool.get("function", tool)
    parameters = function.get("parameters") or {}
    properties = parameters.get("properties") or {}
    return (
        follows(function, ("name", "description", "parameters"))
        and follows(parameters, ("type", "properties", "required"))
        and parameters.get("required") != []
        and follows(properties, sorted(properties))
        and all(follows(each, _PROPERTY_KEYS) for each in properties.values())
    )


def _in_go(turns: Turns, bos: str, opening: str) -> str:
    """Write the table as a Go template, in which `$last` names the part that was printed last."""
    table = {
        (last, part): opening + text.removeprefix(bos) if last == "start" else text
        for (last, part), text in turns.between.items()
    }

    def content(role: str, value: str = ".Content") -> str:
        action = f'template "trim" {value}' if role in turns.trimmed else value
        return f"{_before(role, table)}{{{{ {action} }}}}"

    lines = [_TRIM] if turns.trimmed else []
    if turns.thinks:
        lines.append(_THINKING)
    lines += [
        '{{ $last := "start" }}',
        _SYSTEM,
        "{{ if $system }}" + content("system", "$system") + "{{ end }}",
    ]
    calls = ""
    if turns.has_tools:
        definition = '{{ template "function" .Function }}'
        if turns.wraps_functions:
            definition = '{"type": "function", "function": ' + definition + "}"
        lines += [_JSON, _FUNCTION]
        lines.append("{{ range .Tools }}" + _before("function", table) + definition + "{{ end }}")
        # This is never printed. Ollama reads from it how a call begins in the model's answer.
        lines.append("{{ if .ToolCalls }}" + _call_tag(table) + "{{ end }}")
        calls = (
            "{{ range .ToolCalls }}" + _before("call", table) + "{{ .Function.Name }}"
            + _before("arguments", table) + '{{ template "json" .Function.Arguments }}{{ end }}'
        )  # fmt: skip
    lines += [
        "{{ range .Messages }}",
        '{{ if eq .Role "assistant" }}',
        "{{ if or .Content (not .ToolCalls) }}" + content("assistant") + "{{ end }}" + calls,
    ]
    if turns.has_tools:
        lines.append('{{ else if eq .Role "tool" }}' + content("tool"))
    lines += [
        '{{ else if not (eq .Role "system" "developer") }}' + content("user"),
        "{{ end }}{{ end }}",
        # After a last turn of the assistant, the model continues that turn.
        '{{ if ne $last "assistant" }}' + _before("end", table) + "{{ end }}",
    ]
    return "\n".join("{{- " + line.removeprefix("{{ ") for line in lines)


def _before(part: str, table: Table) -> str:
    """Print the text that leads to a part. The first in the table serves for unforeseen orders."""
    (_, usual), *others = [(last, text) for (last, to), text in table.items() if to == part]
    branches = [f'if eq $last "{last}" }}}}{_text(text)}' for last, text in others if text != usual]
    source = _text(usual)
    if branches:
        source = "{{ " + "{{ else ".join(branches) + "{{ else }}" + source + "{{ end }}"
    return f'{source}{{{{ $last = "{part}" }}}}'


def _call_tag(table: Table) -> str:
    """Return the text with which the model begins a call, such as <tool_call>."""
    opening = table["user", "call"].removeprefix(table["user", "assistant"])
    return re.split('[{"]', opening)[0].strip()


def _text(text: str) -> str:
    """Print a text as a Go string, so that no brace or quote in it means anything."""
    escaped = re.sub(
        r"\\(.)", lambda m: r"\x22" if m[1] == '"' else m[0], json.dumps(text, ensure_ascii=False)
    )
    return f"{{{{ {escaped} }}}}" if text else ""
