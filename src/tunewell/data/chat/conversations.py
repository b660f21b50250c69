"""Builds a conversation in OpenAI's format from a row in any of the supported chat formats."""

import re
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import Any

from tunewell.data.chat.messages import (
    IMAGE,
    Leftovers,
    Message,
    drop_other_tools_arguments,
    messages_of,
    parse_if_json,
    tools_of,
)
from tunewell.data.checks.remarks import MAX_UNREAD
from tunewell.data.columns import Roles
from tunewell.data.media import references
from tunewell.data.media.images.kind import IMAGES
from tunewell.data.rows import BadRow, Chunk, Remark, folded, is_filled, joined
from tunewell.errors import plural, quoted

_IMAGE_OR_PLACEHOLDER = re.compile(f"{IMAGE}|<image>\n?")


@dataclass
class Conversation:
    """A row's messages in OpenAI's format, with all else that the chat template is given."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    context: str = ""  # a passage that is added to a user turn when the chat is rendered
    context_turn: int = 0  # The context goes in the first user turn at or after this index.
    leftovers: Leftovers = field(default_factory=Leftovers)
    images: list[Any] = field(default_factory=list)  # as written, one for each `IMAGE`

    def question(self) -> str:
        """Return the context and all turns but the assistant's, joined into one string.

        Rows for which this is equal stay on the same side of the train/eval split.
        """
        inputs = [turn["content"] for turn in self.messages if turn["role"] != "assistant"]
        return "\x1f".join([*inputs, self.context])


def conversation_of(
    row: dict[str, list[Any]], *, answered: bool, takes_images: bool = False
) -> Conversation:
    """Build a conversation from a row, or raise `BadRow`.

    Args:
        row: The cells of each role.
        answered: Whether the row must hold a reply. If not, any final replies are removed.
        takes_images: Whether the turns may hold images.

    Example:
        conversation_of({"prompt": ["2+2?"], "response": ["4"]}, answered=True)
    """
    leftovers = Leftovers()
    history = _history(row.get("history", [None])[0], leftovers, answered)
    if "messages" in row:
        messages = history + messages_of(row["messages"][0], leftovers, blank_replies=not answered)
    else:
        if any(map(is_filled, row.get("prompt", ()))) or "image" not in row:
            messages = history + _turns(row["prompt"], "user", "prompt", leftovers, answered)
        else:  # the image alone is the prompt
            messages = [*history, {"role": "user", "content": ""}]
        if answered:
            messages += _turns(row["response"], "assistant", "response", leftovers, answered)
    system = joined(row.get("system", [None]), "system prompt", required=False)
    if system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    elif system and system != messages[0]["content"]:
        cause = "the system column is left out, as the conversation has a system turn of its own"
        leftovers.remarks.append(Remark(cause, "Keep one of the two"))
    if answered and not any(message["role"] == "assistant" for message in messages):
        raise BadRow("the conversation has no assistant turn", "Add the reply")
    while not answered and messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages:
        raise BadRow("the conversation has no turn to reply to", "Add one")

    tools = tools_of(row.get("tools", [None])[0])
    drop_other_tools_arguments(messages, tools or [])
    context = joined(row.get("context", [None]), "context", required=False)
    roles = [message["role"] for message in messages]
    context_turn = 0
    if history and "user" in roles:  # The context belongs to the question after the history.
        context_turn = len(roles) - 1 - roles[::-1].index("user")
    images = []
    if leftovers.images and not takes_images:
        fix = "Remove it, or use task=sft with a vision-language model"
        raise BadRow("a turn holds an image, and this job reads text only", fix)
    if leftovers.images or "image" in row:
        images = _place_images(messages, leftovers.images, row.get("image"))
    return Conversation(messages, tools, context, context_turn, leftovers, images)


def report_leftovers(leftovers: Leftovers, chunk: Chunk, position: int, roles: Roles) -> None:
    """Record a conversation's unread fields and remarks in its chunk, for the run to warn of.

    `position` is the row's position in the chunk.
    """
    role = next(role for role in ("messages", "chosen", "prompt", "response") if role in roles)
    column = folded(roles[role][0])
    for field_name in leftovers.fields:
        name = f"{column}.{field_name}"
        if name not in chunk.unread and len(chunk.unread) < MAX_UNREAD:
            chunk.unread.append(name)
    for remark in leftovers.remarks:
        chunk.remark(position, remark)


def _place_images(messages: list[Message], parts: list[Any], cells: list[Any] | None) -> list[Any]:
    """Mark each image's place in the messages with `IMAGE`, and return the images in that order.

    The images in the row's `cells` fill the empty image parts and each `<image>` in the text.
    Where there is no such place, they open the user's first turn.
    """
    unplaced = references.listed_in(cells or [])
    parts_left = iter(parts)
    images = []
    for message in messages:
        places = _IMAGE_OR_PLACEHOLDER if cells else re.compile(IMAGE)
        for place in places.findall(message["content"]):
            if message["role"] == "assistant":
                raise BadRow("the assistant's turn holds an image", "Move it to the user's")
            part = next(parts_left, None) if place == IMAGE else None
            images.append(part if IMAGES.content_of(part) else None)
        message["content"] = places.sub(IMAGE, message["content"])

    first = next((message for message in messages if message["role"] == "user"), messages[0])
    if not images:
        first["content"] = IMAGE * len(unplaced) + first["content"]
        images = [None] * len(unplaced)
    if not first["content"]:
        raise BadRow("the row has neither a prompt nor an image", "Fill one in")
    if images.count(None) != len(unplaced):
        places_for = f"the text has places for {plural(images.count(None), 'image')}"
        raise BadRow(f"{places_for}, and the row lists {len(unplaced)}", "Give one for each place")
    return [unplaced.pop(0) if image is None else image for image in images]


def preference_of(row: dict[str, list[Any]], *, hold_prompt: bool) -> list[Conversation]:
    """Build the chosen and the rejected conversation of a preference pair, or raise `BadRow`.

    An answer is either a reply or a whole conversation. With `hold_prompt`, both answers are texts
    that begin with their prompt.
    """
    if hold_prompt and isinstance(row["chosen"][0], str):
        row = row | _split_off_prompt(row)
    pair = []
    for role in ("chosen", "rejected"):
        cell = row[role][0]
        if isinstance(cell, dict):  # a single turn
            cell = [cell]
        if _is_turns(cell) and messages_of(cell, Leftovers())[0]["role"] != "assistant":
            pair.append(conversation_of(row | {"messages": [cell]}, answered=True))
        elif "prompt" not in row:
            raise BadRow(f"the {role} answer has no prompt", "Name data.columns.prompt")
        else:
            reply = cell if _is_turns(cell) else joined(row[role], f"{role} answer")
            pair.append(conversation_of(row | {"response": [reply]}, answered=True))
    if pair[0].question() != pair[1].question():
        raise BadRow("the chosen and the rejected conversation have different prompts")
    return pair


def shared_prompt(chosen: str, rejected: str) -> str:
    """Return the whole words with which both answers begin, which TRL calls the implicit prompt."""
    shared = commonprefix([chosen, rejected])
    # With a letter added, the last word is always one that may be unfinished.
    *words, _ = f"{shared}a".rsplit(maxsplit=1)
    return "".join(words)


def _split_off_prompt(row: dict[str, list[Any]]) -> dict[str, list[Any]]:
    """Return the cells of the implicit prompt, and of the two answers without it."""
    answers = {role: joined(row[role], f"{role} answer") for role in ("chosen", "rejected")}
    prompt = shared_prompt(*answers.values())
    if not prompt:
        raise BadRow("the two answers don't begin with the same prompt", "Add it to both")
    return {"prompt": [prompt]} | {role: [text[len(prompt) :]] for role, text in answers.items()}


def _is_turns(cell: Any) -> bool:
    """Return whether a cell holds a list of turns rather than a text."""
    if not isinstance(cell, list):
        return False
    return any(not isinstance(item, str) or item.startswith('{"') for item in cell)


def _turns(
    cells: list[Any], speaker: str, role: str, leftovers: Leftovers, answered: bool
) -> list[Message]:
    """Read a prompt or a response, which is either the `speaker`'s text or a list of turns."""
    if _is_turns(cells[0]):  # TRL's conversational prompt and completion
        return messages_of(cells[0], leftovers, blank_replies=not answered)
    return [{"role": speaker, "content": joined(cells, role)}]


def _history(cell: Any, leftovers: Leftovers, answered: bool) -> list[Message]:
    """Read earlier turns, given as messages or as Alpaca's pairs of a prompt and a response."""
    turns = []
    entries = parse_if_json(cell) or []
    for entry in entries if isinstance(entries, list) else [entries]:
        if isinstance(entry, dict):
            turns.append(entry)
        elif isinstance(entry, list) and len(entry) == 2:
            turns.append({"role": "user", "content": entry[0]})
            turns.append({"role": "assistant", "content": entry[1]})
        else:
            raise BadRow(f"the history holds {quoted(entry)}", "Give [prompt, response] pairs")
    return messages_of(turns, leftovers, blank_replies=not answered) if turns else []
