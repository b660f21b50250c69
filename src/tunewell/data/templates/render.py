"""Renders conversations with a tokenizer's chat template, and learns that template's habits."""

import json
import re
from os.path import commonprefix
from typing import Any

from tunewell.data.conversations import Conversation, Message
from tunewell.data.rows import BadRow
from tunewell.errors import Refused, first_line

MARKER = "\ue000reply\ue001"  # private-use characters survive trimming and change of case
MARKED_REPLY = {"role": "assistant", "content": MARKER}
ANOTHER = "Choose another data.template"
_CONTEXT = "\ue003"
_QUESTION = {"role": "user", "content": "\ue002"}


class Template:
    """The tokenizer's chat template, which transformers renders in Jinja's sandbox."""

    def __init__(self, tokenizer: Any, title: str) -> None:
        """Renders a few made-up conversations to learn the template's habits."""
        self._tokenizer = tokenizer
        added = [token.content for token in tokenizer.added_tokens_decoder.values()]
        specials = {*tokenizer.all_special_tokens, *(token for token in added if token.strip())}
        longest_first = sorted(specials, key=len, reverse=True)
        self._special = re.compile("|".join(re.escape(token) for token in longest_first))
        self._end_token = re.compile(rf"\s*({self._special.pattern})")

        after_last = self._after_last_reply(title)
        with_context = self.try_render([_QUESTION | {"context": _CONTEXT}, MARKED_REPLY])
        self._places_context = _CONTEXT in with_context
        two_exchanges = self.try_render([_QUESTION, MARKED_REPLY, _QUESTION, MARKED_REPLY])
        after_first = two_exchanges.partition(MARKER)[2].partition(_QUESTION["content"])[0]

        last_end = self._special.search(after_last)
        first_end = self._end_token.match(after_first)
        self.ends_replies = last_end is not None
        end_tokens = [match[0].strip() for match in (last_end, first_end) if match]
        self.stop_tokens = list(dict.fromkeys(end_tokens))

        # What closes a reply: the text up to the end token, or in a turn that gets none, the text
        # that it shares with the last turn.
        self._suffixes = [""]
        before_end = after_last
        if last_end:
            self._suffixes.append(after_last[: last_end.end()])
            before_end = after_last[: last_end.start()]
        self._suffixes.append(commonprefix([before_end, after_first]).rstrip())

    def _after_last_reply(self, title: str) -> str:
        """Returns the text that follows the last reply.

        It also finds out whether contents must be lists of parts, as for models that see images.
        """
        self._in_parts = False
        plain = self.try_render([_QUESTION, MARKED_REPLY])
        self._in_parts = MARKER not in plain
        _, marker, after = self.try_render([_QUESTION, MARKED_REPLY]).partition(MARKER)
        if marker:
            return after
        self._in_parts = False
        try:
            self.render([_QUESTION, MARKED_REPLY])
        except BadRow as fault:
            raise Refused(f"data.template={title}: {fault.cause}. Correct the template.") from None
        raise Refused(
            f"data.template={title} never prints the assistant's message. "
            "It should loop over `messages` and print each one's `content`."
        )

    def prompt(self, conversation: Conversation) -> str:
        """Renders a conversation up to where the model's reply begins."""
        return self.render(self.messages(conversation), conversation.tools, prompt=True)

    def messages(self, conversation: Conversation) -> list[Message]:
        """Copies the messages, adding the context and dropping end tokens that would double."""
        messages = [dict(message) for message in conversation.messages]
        if conversation.context:
            first = next((m for m in messages if m["role"] == "user"), messages[0])
            if self._places_context:
                first["context"] = conversation.context
            else:
                first["content"] += f"\n\n{conversation.context}"
        for message in messages:
            if message["role"] != "assistant":
                continue
            for token in self.stop_tokens:
                if message["content"].rstrip().endswith(token):
                    message["content"] = message["content"].rstrip().removesuffix(token)
        return messages

    def render(self, messages: list[Message], tools: Any = None, *, prompt: bool = False) -> str:
        """Renders messages, or raises `BadRow`. `prompt` adds the start of the assistant's turn."""
        if self._in_parts:
            messages = [_with_parts(message) for message in messages]
        try:
            try:
                return self._apply(messages, tools, prompt)
            except TypeError:  # some templates want a call's arguments as a string
                messages = [_with_text_arguments(message) for message in messages]
                return self._apply(messages, tools, prompt)
        except Exception as error:  # a template is a program, and may raise anything
            raise BadRow(f"the template fails ({first_line(error)})", ANOTHER) from None

    def _apply(self, messages: list[Message], tools: Any, prompt: bool) -> str:
        return self._tokenizer.apply_chat_template(
            messages, tools=tools, add_generation_prompt=prompt, tokenize=False
        )

    def try_render(
        self, messages: list[Message], tools: Any = None, *, prompt: bool = False
    ) -> str:
        """Like `render`, but returns "" if the template refuses the messages."""
        try:
            return self.render(messages, tools, prompt=prompt)
        except BadRow:
            return ""

    def past_end_token(self, text: str, end: int) -> int:
        """Moves the end of a reply's content past its end token."""
        token = self._end_token.match(text, end)
        if token:
            return token.end()
        return end + max(len(suffix) for suffix in self._suffixes if text.startswith(suffix, end))

    def common_length(self, text: str, other: str) -> int:
        """How far two renderings agree, not counting half a special token."""
        length = len(commonprefix([text, other]))
        for token in self._special.finditer(text, max(0, length - 100), length + 100):
            if token.start() < length < token.end():
                return token.start()
        return length


def _with_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _with_text_arguments(message: Message) -> Message:
    if not message.get("tool_calls"):
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls}
