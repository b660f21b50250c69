"""Converts chat turns and tool definitions from other programs' formats to OpenAI's."""

import json
from dataclasses import dataclass, field
from typing import Any

from tunewell.data.labels.label_cells import flag_of
from tunewell.data.media.images.kind import IMAGES
from tunewell.data.rows import BadRow, Remark, as_text, folded, is_filled
from tunewell.data.sources.formats.jsons import parse
from tunewell.errors import quoted

# A message has OpenAI's fields, and may have `reasoning`. `weight: 0` excludes it from the loss.
Message = dict[str, Any]
IMAGE = "\ue006image\ue007"  # stands in a message's content where an image does
SPEAKERS = {
    "system": "system", "developer": "system",
    "user": "user", "human": "user",
    "assistant": "assistant", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant",
    "bot": "assistant", "function_call": "assistant",
    "tool": "tool", "function": "tool", "observation": "tool", "function_response": "tool",
    "ipython": "tool",
}  # fmt: skip
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning", "thought")
# These fields say whether a turn counts in the loss. A bare `mask` is ambiguous, so it only warns.
_LEARN_FIELDS = ("weight", "loss_weight", "loss_mask", "loss", "train", "training", "trainable",
                 "train_on_turn", "learn")  # fmt: skip
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "tool_result")
_CALL_PARTS = ("tool_call", "tool_calls", "tool_use", "function_call")
_PART_CONTENT = ("text", "value", "content", "refusal", *REASONING_FIELDS)


@dataclass
class Leftovers:
    """What was found in a row besides its messages: unread fields, remarks and image parts."""

    fields: list[str] = field(default_factory=list)
    remarks: list[Remark] = field(default_factory=list)
    images: list[Any] = field(default_factory=list)  # the parts for which `IMAGE` stands


@dataclass
class _Content:
    """What the content of one turn holds, once its parts are sorted by kind."""

    text: str = ""
    reasoning: str = ""
    calls: list[Any] = field(default_factory=list)
    is_result: bool = False


def parse_if_json(cell: Any) -> Any:
    """Parse a string as JSON, and return any other value as it is."""
    return parse(cell) if isinstance(cell, str) and cell.strip() else cell


def _parse_field(value: Any, what: str) -> Any:
    """Parse a value that may be a JSON string. `what` names it in the error if it is malformed."""
    try:
        return parse_if_json(value)
    except BadRow as fault:
        raise BadRow(f"in {what}, {fault.cause}", fault.fix) from None


def messages_of(cell: Any, leftovers: Leftovers, *, blank_replies: bool = False) -> list[Message]:
    """Read a list of turns as messages, or raise `BadRow`.

    `blank_replies` accepts an assistant's turn without an answer. That is a mistake in rows to
    learn from, but a prompt's history may hold one, as when the model's reasoning was cut off.
    """
    turns = parse_if_json(cell)
    if isinstance(turns, dict) and all(isinstance(values, list) for values in turns.values()):
        # A list for each field, as `datasets` stored a sequence of objects.
        rows = zip(*turns.values(), strict=False)
        turns = [dict(zip(turns, row, strict=True)) for row in rows]
    if not turns or not isinstance(turns, list):
        raise BadRow(f"the messages are {quoted(cell)}, not a list of turns", "Give a list")
    return [
        _message(turn, number, leftovers, blank_replies) for number, turn in enumerate(turns, 1)
    ]


def _message(turn: Any, number: int, leftovers: Leftovers, blank_replies: bool) -> Message:
    """Convert one turn to a message, or raise `BadRow`. `number` counts turns from 1."""
    if isinstance(turn, str) and turn.startswith("{"):
        turn = _parse_field(turn, f"turn {number}")
    if not isinstance(turn, dict):
        raise BadRow(f"turn {number} is {quoted(turn)}, not an object with a role and content")
    unread = {folded(key): value for key, value in turn.items() if is_filled(value)}
    speaker = folded(_take(unread, "role", "from"))
    if speaker not in SPEAKERS:
        raise BadRow(
            f"turn {number} has the unknown role {quoted(turn.get('role', turn.get('from', '')))}",
            "Use system, user, assistant or tool",
        )
    role = SPEAKERS[speaker]
    value = _take(unread, "content", "value", "refusal")
    calls = _take(unread, "tool_calls", "function_call")
    if speaker == "function_call":
        calls = value
        value = None
    if role == "tool" and isinstance(value, dict):
        value = json.dumps(value, ensure_ascii=False)
    content = _content(value, number, leftovers)
    message: Message = {"role": "tool" if content.is_result else role, "content": content.text}
    message |= {key: unread.pop(key) for key in ("name", "tool_call_id") if key in unread}

    reasoning = as_text(_take(unread, *REASONING_FIELDS), "reasoning") or content.reasoning
    if reasoning.strip():
        message["reasoning"] = reasoning
    calls = content.calls + _as_list(
        _parse_field(calls, f"the `tool_calls` of turn {number}") or []
    )
    needs_text = message["role"] == "user" or (message["role"] == "assistant" and not blank_replies)
    if calls:
        message["tool_calls"] = [_call(call, number) for call in calls]
    elif needs_text and not content.text.strip():
        raise BadRow(f"the {role}'s turn {number} is empty", "Fill it in")
    _read_weight(_take(unread, *_LEARN_FIELDS), message, leftovers)
    leftovers.fields += unread
    return message


def _take(fields: dict[str, Any], *names: str) -> Any:
    """Remove the first of these fields that is present, and return its value or None.

    Any of the other fields that has the same value is removed too.
    """
    value = next((fields[name] for name in names if name in fields), None)
    for name in names:
        if name in fields and fields[name] == value:
            del fields[name]
    return value


def _read_weight(weight: Any, message: Message, leftovers: Leftovers) -> None:
    """Set `weight: 0` on a reply that is excluded from the loss, and note unsupported weights."""
    if weight is None:
        return
    is_learned = flag_of(weight)
    if is_learned is None:
        cause = "a turn has a weight other than 0 and 1, which counts as 1"
        leftovers.remarks.append(Remark(cause, "Give 0 for a turn that is not to be learned"))
    elif not is_learned and message["role"] == "assistant":
        message["weight"] = 0
    elif is_learned and message["role"] != "assistant":
        cause = "a turn is marked for learning, but only the assistant's are learned"
        leftovers.remarks.append(Remark(cause, "data.loss_on=all learns every turn"))


def _content(value: Any, number: int, leftovers: Leftovers) -> _Content:
    """Read a turn's content, which is a text or a list of parts."""
    role = f"content of turn {number}"
    if not isinstance(value, list):
        return _Content(as_text(value, role))
    content = _Content()
    for item in value:
        if IMAGES.is_part(item):
            content.text += IMAGE
            leftovers.images.append(item)
            continue
        part = item if isinstance(item, dict) else {"text": item}
        part = {key: value for key, value in part.items() if value is not None}
        kind = part.pop("type", "text")
        inner = _take(part, *_PART_CONTENT)
        if kind in _CALL_PARTS:
            calls = _parse_field(inner, f"a tool call in turn {number}")
            content.calls += _as_list(calls or part.get(kind) or part)
        elif kind in REASONING_FIELDS:
            content.reasoning += as_text(inner, role)
        elif kind in _TEXT_PARTS and inner is not None:
            content.text += _content(inner, number, leftovers).text
            content.is_result |= kind == "tool_result"
            leftovers.fields += [key for key in part if is_filled(part[key])]
        elif kind in _TEXT_PARTS:
            raise BadRow(f"turn {number} has a text part without a text", "Put it under `text`")
        else:
            cause = f"turn {number} has a part of type {quoted(kind)}, which tunewell can't read"
            raise BadRow(cause, "Remove the part")
    return content


def _function(value: Any, what: str) -> dict[str, Any]:
    """Return the function of a tool or a call, which may or may not be wrapped in `function`."""
    function = value
    if isinstance(value, dict) and value.get("function"):
        function = value["function"]
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(f"{what} has no function name: {quoted(value)}")
    return function


def _call(call: Any, number: int) -> dict[str, Any]:
    """Convert a tool call to OpenAI's format, but with its arguments parsed."""
    call = _parse_field(call, f"a tool call in turn {number}")
    function = _function(call, f"a tool call in turn {number}")
    # Templates expect the arguments as an object; OpenAI writes them as a string.
    arguments = _parse_field(
        _take(dict(function), "arguments", "parameters", "input", "args"),
        f"the `arguments` of the call of {quoted(function['name'])} in turn {number}",
    )
    body = {"name": function["name"], "arguments": arguments or {}}
    _require_text([body, call.get("id")], f"tool call in turn {number}")
    if call.get("id"):
        return {"id": call["id"], "type": "function", "function": body}
    return {"type": "function", "function": body}


def tools_of(cell: Any) -> list[dict[str, Any]] | None:
    """Read a row's tool definitions in OpenAI's format, or return None if it has none."""
    listed = _as_list(_parse_field(cell, "the tools") or [])
    tools = [_parse_field(tool, f"tool {number}") for number, tool in enumerate(listed, 1)]
    functions = [_without_nulls(_function(tool, "a tool")) for tool in tools]
    if functions:
        _require_text(functions, "list of tools")
    return [{"type": "function", "function": function} for function in functions] or None


def _require_text(value: Any, role: str) -> None:
    """Raise `BadRow` for a lone surrogate, which JSON can spell and no tokenizer accepts."""
    as_text(json.dumps(value, ensure_ascii=False, default=str), role)


def _without_nulls(schema: Any) -> Any:
    """Remove the null fields from a tool's schema.

    A table that is exported to JSON gives each tool the fields of all the others, as nulls.
    """
    if not isinstance(schema, dict):
        return schema
    kept = (key for key, value in schema.items() if value is not None or key == "default")
    return {key: _without_nulls(schema[key]) for key in kept}


def drop_other_tools_arguments(messages: list[Message], tools: list[dict[str, Any]]) -> None:
    """Remove from each tool call the null arguments that its tool doesn't take.

    A table that is exported to JSON gives each call the arguments of all the others, as nulls.
    """
    parameters = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
    for call in (call["function"] for turn in messages for call in turn.get("tool_calls", ())):
        schema = parameters.get(call["name"])
        if isinstance(schema, dict) and isinstance(call["arguments"], dict):
            taken = schema.get("properties") or {}
            arguments = call["arguments"].items()
            call["arguments"] = {k: v for k, v in arguments if v is not None or k in taken}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
