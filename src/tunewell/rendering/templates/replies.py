"""Finds what the assistant must write, with any template.

The rule: a reply is learned after exactly the prompt that the model would be given for it, and
through its stop token. Most templates print a whole conversation so. Others print a reply
differently once another follows, and such a reply then becomes a text of its own.
"""

import re
from dataclasses import dataclass, field

from tunewell.data.chat.conversations import Conversation
from tunewell.data.chat.messages import Message
from tunewell.data.rows import BadRow, Remark
from tunewell.rendering.templates.render import (
    ANOTHER,
    MARKED_REPLY,
    MARKER,
    Template,
    in_think_tags,
    reasoning_of,
    without_reasoning,
)

Span = tuple[int, int]
_END_OF_HISTORY = "\ue005"
_OPEN_THINKING = re.compile(r"<([\w:]*think\w*)>\s*\Z")
_SEVERAL_TEXTS = Remark(
    "the template changes a reply once another follows, so that reply is an example of its own",
    "data.loss_on=last would learn only the last one",
)


@dataclass
class Rendered:
    text: str
    spans: list[Span] = field(default_factory=list)  # of the replies to learn

    def reply(self, index: int) -> str:
        start, end = self.spans[index]
        return self.text[start:end]


class Replies:
    """Renders conversations for training.

    Args:
        template: The job's.
        last_only: Learn only each conversation's last reply.
        may_divide: Whether a conversation may become several texts.
    """

    def __init__(self, template: Template, *, last_only: bool, may_divide: bool = True) -> None:
        self._template, self._last_only, self._may_divide = template, last_only, may_divide
        roles = ("system", "user", "assistant", "user", "assistant")
        sample = [{"role": role, "content": f"Turn{n}"} for n, role in enumerate(roles)]
        self._is_regular = {True: self._agrees(sample), False: self._agrees(sample[1:])}

    def _agrees(self, messages: list[Message]) -> bool:
        """Whether the quick way gives what the thorough one does."""
        try:
            rendering = _Rendering(self._template, Conversation(messages))
            quick = rendering.verbatim(rendering.replies)
            thorough = rendering.by_prompts(rendering.replies, may_divide=True)
        except BadRow:
            return False
        return thorough == [Rendered(rendering.text, quick or [])] and not rendering.remarks

    def render(self, conversation: Conversation) -> list[Rendered]:
        """Returns the texts to train on, the longest first. Adds to the conversation's remarks."""
        rendering = _Rendering(self._template, conversation)
        messages = rendering.messages
        turns = rendering.replies[-1:] if self._last_only else rendering.replies
        has_system = messages[0]["role"] == "system"
        if self._is_regular[has_system] and _is_plain(messages[1:] if has_system else messages):
            spans = None if conversation.tools else rendering.verbatim(turns)
            if spans:
                return [Rendered(rendering.text, spans)]
        self._template.require_tools(messages, conversation.tools, rendering.text)
        texts = rendering.by_prompts(turns, self._may_divide)
        conversation.leftovers.remarks += rendering.remarks
        return texts


def _is_plain(messages: list[Message]) -> bool:
    """Whether the user and the assistant take turns, with nothing but text."""
    return all(
        message["role"] == ("assistant" if turn % 2 else "user")
        and "tool_calls" not in message
        and not reasoning_of(message)
        and "think>" not in message["content"]
        for turn, message in enumerate(messages)
    )


def written_as(template: Template, messages: list[Message]) -> str:
    """Returns what the model must write for the last of these messages, or "" if it can't."""
    try:
        rendered = _Rendering(template, Conversation(messages)).alone(len(messages) - 1)
    except BadRow:
        return ""
    return rendered.reply(0) if rendered else ""


class _Rendering:
    def __init__(self, template: Template, conversation: Conversation) -> None:
        self._template = template
        self._tools = conversation.tools
        self.messages = template.messages(conversation)
        self.text = template.render(self.messages, self._tools)
        self.replies = [
            turn
            for turn, message in enumerate(self.messages)
            if message["role"] == "assistant" and message.get("weight") != 0
        ]
        self.remarks: list[Remark] = []

    def _render(self, messages: list[Message], *, prompt: bool = False) -> str:
        return self._template.try_render(messages, self._tools, prompt=prompt)

    def verbatim(self, turns: list[int]) -> list[Span] | None:
        """The quick way: renders markers in place of the replies, and sees what differs."""
        marked = [MARKED_REPLY if i in turns else m for i, m in enumerate(self.messages)]
        frames = self._render(marked).split(MARKER)
        if len(frames) != len(turns) + 1:
            return None
        for trim in (str, str.strip, str.rstrip):
            rebuilt, spans = frames[0], []
            for turn, frame in zip(turns, frames[1:], strict=True):
                content = trim(self.messages[turn]["content"])
                stop = self._template.end_of_reply(frame, 0, {}) or 0
                spans.append((len(rebuilt), len(rebuilt) + len(content) + stop))
                rebuilt += content + frame
            if rebuilt == self.text:
                return spans
        return None

    def by_prompts(self, turns: list[int], may_divide: bool) -> list[Rendered]:
        """The thorough way: looks for each reply after its own prompt, from the last one back."""
        texts = [Rendered(self.text)]
        for turn in reversed(turns):
            rendered, span = texts[-1], self._span_after_prompt(turn, texts[-1].text)
            if not span or not self._is_whole(turn, rendered.text[slice(*span)]):
                own = self.alone(turn) if may_divide or len(turns) == 1 else None
                if own and (not span or own.reply(0) != rendered.text[slice(*span)]):
                    texts.append(own)
                    rendered, span = own, own.spans.pop()
                elif not span:
                    rendered, span = texts[0], self._span_in_place(turn)
            rendered.spans = sorted([span, *rendered.spans])
            self._remark_on_losses(self.messages[turn], rendered.text[slice(*span)])
        texts = [rendered for rendered in texts if rendered.spans] or texts
        if len(texts) > 1:
            self.remarks.append(_SEVERAL_TEXTS)
        if turns:
            self._remark_on_dropped_turns(turns[-1])
        return texts

    def _span_after_prompt(self, turn: int, text: str) -> Span | None:
        prompt = self._render(self.messages[:turn], prompt=True) if turn else ""
        if not prompt or not text.startswith(prompt):
            return None
        end = self._template.end_of_reply(text, len(prompt), self.messages[turn])
        if end is None or self._runs_into_next_turn(turn, text[len(prompt) : end]):
            return None
        return len(prompt), end

    def _runs_into_next_turn(self, turn: int, reply: str) -> bool:
        """Whether a reply has no stop token of its own, so that the one found is a later turn's."""
        if turn + 1 == len(self.messages):
            return False
        changed = [*self.messages[: turn + 1], self.messages[turn + 1] | {"content": MARKER}]
        before, marker, _ = self._render([*changed, *self.messages[turn + 2 :]]).partition(MARKER)
        return bool(marker) and reply not in before

    def _is_whole(self, turn: int, learned: str) -> bool:
        message = self.messages[turn]
        parts = [reasoning_of(message), without_reasoning(message)["content"]]
        return all(_holds(learned, part) for part in parts)

    def alone(self, turn: int) -> Rendered | None:
        """Joins a reply's prompt and the reply, as the template prints it when it is the last."""
        history, reply = self.messages[:turn], self.messages[turn]
        prompt = self._render(history, prompt=True) if history else ""
        if not prompt:
            return None
        opening, written = self._after_history(history, reply)
        open_thinking, reasoning = _OPEN_THINKING.search(prompt), reasoning_of(reply)
        is_cut = self._template.reasoning_place == "tags" and not _holds(written, reasoning)
        is_ruled_out = not open_thinking and (opening or prompt.rstrip().endswith("</think>"))
        if reasoning and is_ruled_out:
            _, written = self._after_history(history, without_reasoning(reply))
        elif open_thinking and f"</{open_thinking[1]}>" not in written:
            thought = f"{reasoning}\n" if reasoning else ""
            written = f"{thought}</{open_thinking[1]}>\n\n{written.lstrip()}"
        elif is_cut:
            written = in_think_tags(reasoning) + written.lstrip()
        end = self._template.end_of_reply(written, 0, reply)
        if end is None:
            return None
        return Rendered(prompt + written[:end], [(len(prompt), len(prompt) + end)])

    def _after_history(self, history: list[Message], reply: Message) -> tuple[str, str]:
        """Returns how the prompt goes on, and how the reply does, from where the two part."""
        # The turns before may be printed differently in the two, so a marker shows where they end.
        marked = [
            *history[:-1],
            history[-1] | {"content": history[-1]["content"] + _END_OF_HISTORY},
        ]
        prompt, text = self._render(marked, prompt=True), self._render([*marked, reply])
        if _END_OF_HISTORY in prompt and _END_OF_HISTORY in text:
            prompt, text = (each.rpartition(_END_OF_HISTORY)[2] for each in (prompt, text))
            for token in self._template.stop_tokens:  # of which each may have another
                prompt, text = prompt.removeprefix(token), text.removeprefix(token)
        common = self._template.common_length(text, prompt)
        return prompt[common:], text[common:]

    def _span_in_place(self, turn: int) -> Span:
        """For a reply that has no prompt, or that may not stand alone: where it is printed."""
        marked = [MARKED_REPLY if i == turn else m for i, m in enumerate(self.messages)]
        before, marker, after = self._render(marked).partition(MARKER)
        start = self._template.common_length(self.text, before)
        end = self._template.end_of_reply(self.text, start, self.messages[turn])
        if end is None or self._runs_into_next_turn(turn, self.text[start:end]):
            end = len(self.text) - len(after) if self.text.endswith(after) else start
        if not marker or end <= start:
            raise BadRow(f"the assistant's turn {turn + 1} can't be found in the text", ANOTHER)
        return start, end

    def _remark_on_losses(self, message: Message, learned: str) -> None:
        if not _holds(learned, reasoning_of(message)):
            fix = "To learn it, turn thinking on, as with data.template_args.enable_thinking=true"
            if self._template.reasoning_place is None:
                fix = (
                    "To learn it, put it at the start of the content, between <think> and </think>"
                )
            self.remarks.append(Remark("the template leaves out a reply's reasoning", fix))
        if not _holds(learned, without_reasoning(message)["content"]):
            cause = "the template leaves out some of a reply's text, such as that beside a call"
            self.remarks.append(Remark(cause, f"{ANOTHER} to learn it"))

    def _remark_on_dropped_turns(self, last: int) -> None:
        marked = [
            message if message["role"] == "assistant" else message | {"content": f"Turn{turn}x"}
            for turn, message in enumerate(self.messages[:last])
        ]
        prompt = self._render(marked, prompt=True) if marked else ""
        for turn, message in enumerate(self.messages[:last] if prompt else ()):
            is_lost = f"Turn{turn}x" not in prompt and message["content"].strip()
            if is_lost and message["role"] != "assistant":
                cause = f"the template leaves out a turn of the role {message['role']}"
                self.remarks.append(Remark(cause, f"{ANOTHER}, such as chatml, to keep it"))


def _holds(learned: str, text: str) -> bool:
    """Whether a text is in what is learned, where a template may have escaped or trimmed it."""
    if text.strip() in learned:
        return True
    words = re.findall(r"[A-Za-z0-9]+", text)
    return bool(words) and all(word in learned for word in words)
