"""Renders conversations with a chat template, and finds out that template's conventions."""

import copy
import itertools
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from os.path import commonprefix
from typing import Any

from tunewell.data.chat.conversations import Conversation
from tunewell.data.chat.messages import IMAGE, REASONING_FIELDS, Message
from tunewell.data.rows import BadRow
from tunewell.errors import Refused, first_line
from tunewell.rendering.templates.literal import protect

# Made-up conversations hold private-use characters, which survive trimming and change of case.
MARKER = "\ue000reply\ue001"
ASKED = "\ue002"
THOUGHT = "\ue004"
_CONTEXT = "\ue003"
QUESTION = {"role": "user", "content": ASKED}
MARKED_REPLY = {"role": "assistant", "content": MARKER}
ANOTHER = "Choose another data.template"
_INLINE_REASONING = re.compile(r"\s*<think>(.*?)</think>\s*(.*)", re.DOTALL)


def call_of(name: str, arguments: dict[str, Any]) -> Message:
    """Build a made-up assistant turn that calls a tool."""
    call = {"id": "a" * 9, "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def reasoning_of(message: Message) -> str:
    """Return a turn's reasoning, whether it is in a field or in <think> tags in the content."""
    inline = _INLINE_REASONING.match(message["content"])
    return str(message.get("reasoning") or (inline[1] if inline else "")).strip()


def without_reasoning(message: Message) -> Message:
    """Return a copy of a message without its reasoning."""
    inline = _INLINE_REASONING.match(message["content"])
    rest = {key: value for key, value in message.items() if key != "reasoning"}
    return rest | {"content": inline[2]} if inline else rest


def in_think_tags(reasoning: str) -> str:
    return f"<think>\n{reasoning}\n</think>\n\n"


class Template:
    """A Jinja chat template, which transformers renders in its sandbox.

    Attributes:
        source: The Jinja source.
        special: A pattern that matches the tokenizer's special tokens.
        reasoning_place: Where the template expects a reply's reasoning: the name of a field,
            "parts" for a part of the content, "tags" for <think> tags, or None for nowhere.
        ends_replies: Whether it closes the last reply with a special token.
        stop_tokens: The tokens that end a reply or a tool call.
        frames_prompts: Whether it marks where a prompt ends. The `plain` template doesn't.
    """

    def __init__(self, tokenizer: Any, source: str, title: str) -> None:
        """Render a few made-up conversations to find out the template's conventions.

        `title` names the template in the error that refuses an unusable one.
        """
        self._tokenizer = tokenizer
        self.source = source
        added = [
            token for token in tokenizer.added_tokens_decoder.values() if token.content.strip()
        ]
        self._added = _any_of([*tokenizer.all_special_tokens, *(t.content for t in added)])
        special = [*tokenizer.all_special_tokens, *(each.content for each in added if each.special)]
        self.special = _any_of(special)
        self._in_parts = False  # whether contents must be lists, as for models that see images
        self.reasoning_place: str | None = None
        self._image_text: str | None = None  # if the template has no way to write an image

        self._control_tokens = _any_of([])
        after_last = self._after_last_reply(title)
        self.reasoning_place = self._find_reasoning_place()
        with_context = self.try_render([QUESTION | {"context": _CONTEXT}, MARKED_REPLY])
        self._places_context = _CONTEXT in with_context
        self.ends_replies = self._added.search(after_last) is not None
        self.stop_tokens = self._find_stop_tokens(after_last)
        self._stop = _any_of(self.stop_tokens)
        self.frames_prompts = not self.try_render([QUESTION], prompt=True).endswith(ASKED)
        self._control_tokens = _any_of(self._find_control_tokens(special))

    def _after_last_reply(self, title: str) -> str:
        """Return the text that follows the last reply, or refuse a template that prints no reply.

        This also finds out whether the template needs each content as a list of parts.
        """
        for in_parts in (False, True):
            self._in_parts = in_parts
            _, marker, after = self.try_render([QUESTION, MARKED_REPLY]).partition(MARKER)
            if marker:
                return after
        self._in_parts = False
        try:
            self.render([QUESTION, MARKED_REPLY])
        except BadRow as fault:
            raise Refused(f"data.template={title}: {fault.cause}. Correct the template.") from None
        raise Refused(
            f"data.template={title} never prints the assistant's message. "
            "It should loop over `messages` and print each one's `content`."
        )

    def _find_reasoning_place(self) -> str | None:
        """Try each place for a reply's reasoning, and return the first that the template prints."""
        turns = [MARKED_REPLY, call_of("a", {"a": "a"})]  # some print it only before a call
        for place in (*REASONING_FIELDS, "parts"):
            self.reasoning_place = place
            for turn in turns:
                text = self.try_render([QUESTION, turn | {"reasoning": THOUGHT}])
                if THOUGHT in text and not re.search(r"type.{3,4}thinking", text):  # a raw list
                    return place
        knows_tags = "<think>" in self._tokenizer.get_added_vocab()
        return "tags" if knows_tags or "think>" in self.source else None

    def _find_control_tokens(self, special: list[str]) -> list[str]:
        """List the tokens that stay text where a user, a system prompt or a tool spells them.

        Those are the special tokens, and any other added token that opens or closes a turn. A
        template that puts nothing around a prompt has none: its prompts come formatted already.
        """
        if not self.frames_prompts:
            return []
        system = {"role": "system", "content": ASKED}
        turns = [QUESTION, MARKED_REPLY, QUESTION]
        with_system = self.try_render([system, *turns], prompt=True)
        frames = with_system or self.try_render(turns, prompt=True)
        # Prompts often name the tags between which a model is to reason.
        framing = [token for token in self._added.findall(frames) if "think" not in token.lower()]
        return [*special, *framing, *self.stop_tokens]

    def _find_stop_tokens(self, after_last: str) -> list[str]:
        """Find the tokens that end the last reply, an earlier reply, and a tool call."""
        text = self.try_render([QUESTION, MARKED_REPLY, QUESTION, MARKED_REPLY])
        after_question = text.partition(ASKED)[2].partition(MARKER)[0]
        after_first = text.partition(MARKER)[2].partition(ASKED)[0]
        closing = self._added.match(after_question.lstrip())
        closes_question = closing[0] if closing else None
        thinking = self.try_render([QUESTION, MARKED_REPLY | {"reasoning": THOUGHT}])
        within_reply = thinking.partition(THOUGHT)[2].partition(MARKER)[0]

        # A token that also parts the reasoning from the answer must not stop the model.
        after_last = self._without(self._added.findall(within_reply), after_last) or after_last
        stops = self._closing_token(after_last, closes_question)
        if self._added.match(after_first.lstrip()):
            earlier = self._closing_token(after_first, closes_question)
            stops += [token for token in earlier if token not in within_reply]
        return list(dict.fromkeys(stops + self._call_stop_token(stops)))

    def _without(self, tokens: list[str], text: str) -> str:
        """Remove these tokens from a text, or return "" if no added token would be left in it."""
        rest = _any_of(tokens).sub("", text)
        return rest if self._added.search(rest) else ""

    def _closing_token(self, after_reply: str, closes_question: str | None) -> list[str]:
        """Return the token that closes a reply, as a list that is empty if there is none.

        Some templates close a reply with a token of its own, and then with the token that closes
        any turn. The second one is then the stop token.
        """
        tokens = self._added.findall(after_reply)
        if tokens[1:2] == [closes_question] and tokens[0] + tokens[1] in after_reply:
            return tokens[1:2]
        return tokens[:1]

    def _call_stop_token(self, stops: list[str]) -> list[str]:
        """List the token that ends a tool call, or nothing if one of `stops` ends it."""
        call = call_of("a", {"a": "ARGUMENT"})
        result = {"role": "tool", "name": "a", "tool_call_id": "a" * 9, "content": "RESULT"}
        answered = self.try_render([QUESTION, call, result, MARKED_REPLY])
        between, has_result, _ = answered.partition("ARGUMENT")[2].partition("RESULT")
        if not has_result or any(token in between for token in stops):
            return []
        as_last = self.try_render([QUESTION, call]).partition("ARGUMENT")[2]
        written = between[: self.common_length(between, as_last)].rstrip()
        # The token that a call ends with; where it has none, that which opens the tool's turn.
        tokens = self.special.finditer(between)
        return [token[0] for token in tokens if token.end() >= len(written)][:1]

    def learn_images(self, token: str) -> None:
        """Find out how to make the template print `token`, the placeholder for an image.

        Most templates print it for a part of the type `image`. For others it is put into the text.
        """
        self._image_text = None
        if self.try_render([{"role": "user", "content": IMAGE + ASKED}]).count(token) != 1:
            self._image_text = token

    def prompt(self, conversation: Conversation) -> str:
        """Render a conversation up to where the model's reply begins."""
        messages = self.messages(conversation)
        text = self.render(messages, conversation.tools, prompt=True)
        self.require_tools(messages, conversation.tools, text, prompt=True)
        return text

    def require_tools(
        self, messages: list[Message], tools: Any, text: str, *, prompt: bool = False
    ) -> None:
        """Raise `BadRow` if `text`, the rendered messages, lacks their tools or tool calls."""
        fix = f"{ANOTHER}, such as chatml"
        if tools and self.try_render(messages, prompt=prompt) == text:
            raise BadRow("the template leaves out the tools", fix)
        bare = [{k: v for k, v in m.items() if k != "tool_calls"} for m in messages]
        if bare != messages and self.try_render(bare, tools, prompt=prompt) == text:
            raise BadRow("the template leaves out tool calls", fix)

    def messages(self, conversation: Conversation) -> list[Message]:
        """Copy a conversation's messages for rendering, with its context added to the user's turn.

        A stop token at the end of a reply is removed, since the template writes one itself.
        """
        messages = [dict(message) for message in conversation.messages]
        if conversation.context:
            later = messages[conversation.context_turn :]
            first = next((m for m in later if m["role"] == "user"), messages[0])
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
        """Render messages, or raise `BadRow`. `prompt` adds the start of the assistant's turn."""
        messages = [self._spell(self._protect(message)) for message in messages]
        tools = protect(tools, self._control_tokens)
        try:
            return self._apply(messages, tools, prompt)
        except Exception as error:  # a template is a program, and may raise anything
            cause = first_line(error)
        if any("tool_calls" in message for message in messages):
            for respell in (_with_text_arguments, _with_short_ids):
                with suppress(Exception):
                    return self._apply(respell(messages), tools, prompt)
        raise BadRow(f"the template fails ({cause})", ANOTHER)

    def _protect(self, message: Message) -> Message:
        """Mark the control tokens that a message spells, so that they stay ordinary text.

        A reply keeps its control tokens, since the model may have to write them.
        """
        is_reply = message["role"] == "assistant"
        return message if is_reply else protect(message, self._control_tokens)

    def _spell(self, message: Message) -> Message:
        """Move a message's reasoning and content to where this template looks for them."""
        place = self.reasoning_place
        parts = []
        reasoning = reasoning_of(message) if message["role"] == "assistant" else ""
        if reasoning and place not in (None, "tags"):
            message = without_reasoning(message)
            if place == "parts":
                parts = [{"type": "thinking", "thinking": reasoning}]
            else:
                message[str(place)] = reasoning
        elif "reasoning" in message:
            message = without_reasoning(message)
            if place == "tags":
                message["content"] = in_think_tags(reasoning) + message["content"]
        if IMAGE in message["content"]:
            if not self._image_text:
                return message | {"content": _with_image_parts(message["content"])}
            message = message | {"content": message["content"].replace(IMAGE, self._image_text)}
        if self._in_parts or parts:
            return message | {"content": [*parts, {"type": "text", "text": message["content"]}]}
        return message

    def _apply(self, messages: list[Message], tools: Any, prompt: bool) -> str:
        return self._tokenizer.apply_chat_template(
            messages,
            tools=tools,
            chat_template=self.source,
            add_generation_prompt=prompt,
            tokenize=False,
        )

    def try_render(
        self, messages: list[Message], tools: Any = None, *, prompt: bool = False
    ) -> str:
        """Render messages, or return "" if the template refuses them."""
        try:
            return self.render(messages, tools, prompt=prompt)
        except BadRow:
            return ""

    def end_of_reply(self, text: str, start: int, reply: Message) -> int | None:
        """Return the position in `text` after the stop token of the reply that begins at `start`.

        Stop tokens that the reply itself spells are skipped. The result is None if no other
        follows.
        """
        own = len(self._stop.findall(json.dumps(reply, ensure_ascii=False, default=str)))
        stop = next(itertools.islice(self._stop.finditer(text, start), own, None), None)
        return stop.end() if stop else None

    def common_length(self, text: str, other: str) -> int:
        """Return the length of the common prefix of two texts, without splitting an added token."""
        length = len(commonprefix([text, other]))
        for token in self._added.finditer(text, max(0, length - 100), length + 100):
            if token.start() < length < token.end():
                return token.start()
        return length


def _with_image_parts(content: str) -> list[dict[str, str]]:
    """Split a content at its image markers into a list of text parts and image parts."""
    pieces = filter(None, re.split(f"({IMAGE})", content))
    return [{"type": "image"} if p == IMAGE else {"type": "text", "text": p} for p in pieces]


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Compile a pattern that matches any of these tokens, preferring the longest."""
    longest_first = sorted(set(tokens), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _with_text_arguments(messages: list[Message]) -> list[Message]:
    """Copy messages with each tool call's arguments as a JSON string, as some templates need."""
    messages = copy.deepcopy(messages)
    for call in (call["function"] for turn in messages for call in turn.get("tool_calls", ())):
        if not isinstance(call["arguments"], str):
            call["arguments"] = json.dumps(call["arguments"], ensure_ascii=False)
    return messages


def _with_short_ids(messages: list[Message]) -> list[Message]:
    """Copy messages with an id of nine characters on each call and result, as Mistral needs."""
    messages = copy.deepcopy(messages)
    unanswered = {}
    for number, message in enumerate(messages):
        for index, call in enumerate(message.get("tool_calls", ())):
            short_id = f"c{number:04}{index:04}"
            unanswered[call.get("id", short_id)] = short_id
            call["id"] = short_id
        if message["role"] == "tool":
            written = message.get("tool_call_id")
            oldest = next(iter(unanswered))
            message["tool_call_id"] = unanswered.pop(written if written in unanswered else oldest)
    return messages
