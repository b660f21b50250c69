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
        """All that the model is given. Copies of it stay on one side of a holdout."""
        given = [m["content"] for m in self.messages if m["role"] != "assistant"]
        return "\x1f".join([*given, self.context])


def conversation_of(row: dict[str, list[Any]], *, answered: bool) -> Conversation:
    """A row's cells by role. Unless `answered`, it ends where the model is to reply."""
    system = joined(row.get("system", [None]), "system prompt", required=False)
    if "messages" in row:
        messages = _messages(row["messages"][0])
    elif isinstance(row["prompt"][0], list):  # TRL's conversational prompt and completion
        messages = _messages(row["prompt"][0]) + (_reply(row["response"]) if answered else [])
    else:
        messages = [{"role": "user", "content": joined(row["prompt"], "prompt")}]
        messages += _reply(row["response"]) if answered else []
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
    """The chosen and the rejected conversation. An answer may repeat the turns before it."""
    pair = []
    for role in ("chosen", "rejected"):
        cell = [row[role][0]] if isinstance(row[role][0], dict) else row[role][0]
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


def _reply(cells: list[Any]) -> list[Message]:
    if isinstance(cells[0], list):
        return _messages(cells[0])
    return [{"role": "assistant", "content": joined(cells, "response")}]


def _decoded(cell: Any) -> Any:
    """Structured values often come as JSON inside a string."""
    return parse(cell) if isinstance(cell, str) and cell.strip() else cell


def _messages(cell: Any) -> list[Message]:
    turns = _decoded(cell)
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
    message |= {k: turn[k] for k in ("name", "tool_call_id", "reasoning_content") if k in turn}
    if calls := _decoded(calls):
        message["tool_calls"] = [
            _call(c, number) for c in (calls if isinstance(calls, list) else [calls])
        ]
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
    function = (value.get("function") or value) if isinstance(value, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(f"{what} has no function name: {quoted(value)}")
    return function


def _call(call: Any, number: int) -> dict[str, Any]:
    function = _function(call, f"a tool call in turn {number}")
    # Templates expect the arguments as an object; OpenAI writes them as a string.
    arguments = _decoded(function.get("arguments")) or {}
    named = {"id": call["id"]} if call.get("id") else {}
    body = {"name": function["name"], "arguments": arguments}
    return named | {"type": "function", "function": body}


def _tools(cell: Any) -> list[dict[str, Any]] | None:
    if not (tools := _decoded(cell)):
        return None
    tools = tools if isinstance(tools, list) else [tools]
    return [{"type": "function", "function": _function(tool, "a tool")} for tool in tools]
