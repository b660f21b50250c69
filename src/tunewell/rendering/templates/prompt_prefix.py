"""Builds `data.prompt_prefix` into a chat template, so that every program that renders it agrees.

A few lines at the top of the template put the prefix before the text of the user's first turn.
They use only the part of Jinja that llama.cpp has too.
"""

import json
import re

_START, _END = "{#- data.prompt_prefix -#}", "{#- end of data.prompt_prefix -#}{{- '' }}"
# A content is a string, or a list of parts in which images stay in front of the prefix. The parts
# are walked by index, because vLLM sends lists to any template that loops over a content.
# llama.cpp has no `dict`, with which the turn keeps its other fields.
_LINES = """
{%- set prefixing = namespace(messages=[], parts=[], is_done=false) -%}
{%- for turn in messages -%}
    {%- if turn.role != "user" or prefixing.is_done -%}
        {%- set prefixing.messages = prefixing.messages + [turn] -%}
    {%- else -%}
        {%- set given = turn.content -%}
        {%- if given is string -%}
            {%- set prefixed = prompt_prefix + given -%}
        {%- else -%}
            {%- for index in range(given | length) -%}
                {%- set part = given[index] -%}
                {%- if part.type == "text" and not prefixing.is_done -%}
                    {%- set part = {"type": "text", "text": prompt_prefix + part.text} -%}
                    {%- set prefixing.is_done = true -%}
                {%- endif -%}
                {%- set prefixing.parts = prefixing.parts + [part] -%}
            {%- endfor -%}
            {%- set alone = {"type": "text", "text": prompt_prefix} -%}
            {%- set prefixed = prefixing.parts + ([] if prefixing.is_done else [alone]) -%}
        {%- endif -%}
        {%- if dict is defined -%}
            {%- set changed = dict(turn, content=prefixed) -%}
        {%- else -%}
            {%- set changed = {"role": "user", "content": prefixed} -%}
        {%- endif -%}
        {%- set prefixing.messages = prefixing.messages + [changed] -%}
        {%- set prefixing.is_done = true -%}
    {%- endif -%}
{%- endfor -%}
{%- set messages = prefixing.messages -%}
"""
_EARLIER = re.compile(f"{re.escape(_START)}.*?{re.escape(_END)}", re.DOTALL)


def with_prompt_prefix(source: str, prefix: str) -> str:
    """Return a template's source with this prefix, in place of any that it had. "" removes it."""
    source = _EARLIER.sub("", source)
    if not prefix:
        return source
    literal = json.dumps(prefix, ensure_ascii=False)
    return f"{_START}\n{{%- set prompt_prefix = {literal} -%}}{_LINES}{_END}{source}"
