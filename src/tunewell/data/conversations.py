"""Every chat shape becomes OpenAI's: a list of messages, and perhaps tools."""

import json
from dataclasses import dataclass
from typing import Any

from tunewell.data.formats.jsons import parse
from tunewell.data.rows import BadRow, as_text, folded, joined
from tunewell.errors import quoted

Message = dict[str, Any]
SPEAKERS = {
    "system": "system", "developer": "system",
    "user": "user", "human": "user",
    "assistant": "assistant", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant",
    "bot": "assistant", "function_call": "assistant",
    "tool": "tool", "function": "tool", "observation": "tool", "function_response": "tool",
}  # fmt: skip


@dataclass
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    context: str = ""  # of the first user turn, for the template to place

    def question(self) -> str:
        """Joins all that the model is given. Copies of it stay on one side of a holdout."""
        inputs = [turn["content"] for turn in self.messages if turn["role"] != "assistant"]
        return "\x1f".join([*inputs, self.context])


def conversation_of(row: dict[str, list[Any]], *, answered: bool) -> Conversation:
    """Builds a conversation from a row, or raises `BadRow`.

    Args:
        row: The cells of each role.
        answered: Whether it must hold a reply. If not, it ends where the model is to reply.

    Example:
        conversation_of({"prompt": ["2+2?"], "response": ["4"]}, answered=True)
    """
    system = joined(row.get("system", [None]), "system prompt", required=False)
    if "messages" in row:
        messages = _messages(row["messages"][0])
    else:
        messages = _prompt(row["prompt"])
        if answered:
            messages += _reply(row["response"])
    if system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    if answered and not any(message["role"] == "assistant" for message in messages):
        raise BadRow("the conversation has no assistant turn", "Add the reply")
    while not answered and messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages:
        raise BadRow("the conversation has no turn to reply to", "Add one")
    context = joined(row.get("context", [None]), "context", required=False)
    return Conversation(messages, _tools(row.get("tools", [None])[0]), context)


def preference_of(row: dict[str, list[Any]]) -> list[Conversation]:
    """Builds the chosen and the rejected conversation. An answer may repeat earlier turns."""
    pair = []
    for role in ("chosen", "rejected"):
        cell = row[role][0]
        if isinstance(cell, dict):  # a single turn
            cell = [cell]
        if isinstance(cell, list) and _messages(cell)[0]["role"] != "assistant":
            pair.append(conversation_of(row | {"messages": [cell]}, answered=True))
        elif "prompt" not in row:
            raise BadRow(f"the {role} answer has no prompt", "Name data.columns.prompt")
        else:
            reply = cell if isinstance(cell, list) else joined(row[role], f"{role} answer")
            pair.append(conversation_of(row | {"response": [reply]}, answered=True))
    if pair[0].question() != pair[1].question():
        raise BadRow("the chosen and the rejected conversation have different prompts")
    return pair


def _prompt(cells: list[Any]) -> list[Message]:
    if isinstance(cells[0], list):  # TRL's conversational prompt and completion
        return _messages(cells[0])
    return [{"role": "user", "content": joined(cells, "prompt")}]


def _reply(cells: list[Any]) -> list[Message]:
    if isinstance(cells[0], list):
        return _messages(cells[0])
    return [{"role": "assistant", "content": joined(cells, "response")}]


def _parse_if_json(cell: Any) -> Any:
    """Parses a string, since structured values often come as JSON inside one."""
    return parse(cell) if isinstance(cell, str) and cell.strip() else cell


def _messages(cell: Any) -> list[Message]:
    turns = _parse_if_json(cell)
    if not turns or not isinstance(turns, list):
        raise BadRow(f"the messages are {quoted(cell)}, not a list of turns", "Give a list")
    return [_message(turn, number) for number, turn in enumerate(turns, 1)]


def _message(turn: Any, number: int) -> Message:
    if not isinstance(turn, dict):
        raise BadRow(f"turn {number} is {quoted(turn)}, not an object with a role and content")
    turn = {folded(key): value for key, value in turn.items() if value is not None}
    speaker = folded(turn.get("role", turn.get("from", "")))
    if speaker not in SPEAKERS:
        raise BadRow(
            f"turn {number} has the unknown role {quoted(speaker)}",
            "Use system, user, assistant or tool",
        )
    content = turn.get("content", turn.get("value"))
    calls = turn.get("tool_calls") or turn.get("function_call")
    if speaker == "function_call":
        content, calls = "", content
    if SPEAKERS[speaker] == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    message: Message = {"role": SPEAKERS[speaker], "content": _content(content, number)}
    for key in ("name", "tool_call_id", "reasoning_content"):
        if key in turn:
            message[key] = turn[key]
    calls = _parse_if_json(calls)
    if calls:
        message["tool_calls"] = [_call(call, number) for call in _as_list(calls)]
    elif message["role"] in ("user", "assistant") and not message["content"].strip():
        raise BadRow(f"the {message['role']}'s turn {number} is empty", "Fill it in")
    if turn.get("weight") == 0:  # OpenAI's mark for a reply that is not to be learned
        message["weight"] = 0
    return message


def _content(content: Any, number: int) -> str:
    role = f"content of turn {number}"
    if not isinstance(content, list):
        return as_text(content, role)
    parts = [part if isinstance(part, dict) else {"text": part} for part in content]
    for part in parts:
        if part.get("text") is None:
            kind = quoted(part.get("type"))
            raise BadRow(f"turn {number} has a part of type {kind}, not text", "Remove the part")
    return "".join(as_text(part["text"], role) for part in parts)


def _function(value: Any, what: str) -> dict[str, Any]:
    """Returns the function of a tool or a call, which may or may not be wrapped."""
    function = value
    if isinstance(value, dict) and value.get("function"):
        function = value["function"]
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(f"{what} has no function name: {quoted(value)}")
    return function


def _call(call: Any, number: int) -> dict[str, Any]:
    function = _function(call, f"a tool call in turn {number}")
    # Templates expect the arguments as an object; OpenAI writes them as a string.
    arguments = _parse_if_json(function.get("arguments")) or {}
    body = {"name": function["name"], "arguments": arguments}
    if call.get("id"):
        return {"id": call["id"], "type": "function", "function": body}
    return {"type": "function", "function": body}


def _tools(cell: Any) -> list[dict[str, Any]] | None:
    tools = _parse_if_json(cell)
    if not tools:
        return None
    return [{"type": "function", "function": _function(tool, "a tool")} for tool in _as_list(tools)]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
