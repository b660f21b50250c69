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
    """A rendered conversation, with the character ranges of its supervised replies."""

    text: str
    spans: list[Span] = field(default_factory=list)  # of the replies to learn

    def reply(self, index: int) -> str:
        start, end = self.spans[index]
        return self.text[start:end]


class Replies:
    """Renders conversations for training.

    Args:
        template: The chat template.
        last_only: Learn only each conversation's last reply.
        may_divide: Whether a conversation may become several texts.
    """

    def __init__(self, template: Template, *, last_only: bool, may_divide: bool = True) -> None:
        self._template = template
        self._last_only = last_only
        self._may_divide = may_divide
        roles = ("system", "user", "assistant", "user", "assistant")
        sample = [{"role": role, "content": f"Turn{n}"} for n, role in enumerate(roles)]
        # Whether the fast method is exact, for conversations with and without a system turn.
        self._is_regular = {True: self._agrees(sample), False: self._agrees(sample[1:])}

    def _agrees(self, messages: list[Message]) -> bool:
        """Return whether the fast and the exact method find the same spans in these messages."""
        try:
            rendering = _Rendering(self._template, Conversation(messages))
            quick = rendering.verbatim(rendering.replies)
            thorough = rendering.by_prompts(rendering.replies, may_divide=True)
        except BadRow:
            return False
        return thorough == [Rendered(rendering.text, quick or [])] and not rendering.remarks

    def render(self, conversation: Conversation) -> list[Rendered]:
        """Return a conversation's training texts, the longest first.

        Whatever the template leaves out is added to the conversation's remarks.
        """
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
    """Return whether the user and the assistant take turns, with nothing but text."""
    return all(
        message["role"] == ("assistant" if turn % 2 else "user")
        and "tool_calls" not in message
        and not reasoning_of(message)
        and "think>" not in message["content"]
        for turn, message in enumerate(messages)
    )


def written_as(template: Template, messages: list[Message]) -> str:
    """Return what the model must write for the last of these messages, or "" if it can't."""
    try:
        rendered = _Rendering(template, Conversation(messages)).alone(len(messages) - 1)
    except BadRow:
        return ""
    return rendered.reply(0) if rendered else ""


class _Rendering:
    """One rendered conversation, with the methods that locate its replies.

    A `turn` is an index into `messages`, and `replies` lists the turns that may be supervised.
    """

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
        """Locate replies by the fast method, or return None if the template has altered them.

        The conversation is rendered once more with a marker in place of each reply. The texts
        around the markers, joined with the replies, must give the real rendering.
        """
        marked = [MARKED_REPLY if i in turns else m for i, m in enumerate(self.messages)]
        frames = self._render(marked).split(MARKER)
        if len(frames) != len(turns) + 1:
            return None
        for trim in (str, str.strip, str.rstrip):
            rebuilt = frames[0]
            spans = []
            for turn, frame in zip(turns, frames[1:], strict=True):
                content = trim(self.messages[turn]["content"])
                stop = self._template.end_of_reply(frame, 0, {}) or 0
                spans.append((len(rebuilt), len(rebuilt) + len(content) + stop))
                rebuilt += content + frame
            if rebuilt == self.text:
                return spans
        return None

    def by_prompts(self, turns: list[int], may_divide: bool) -> list[Rendered]:
        """Locate replies by the exact method: find each after its own prompt, the last first.

        With `may_divide`, a reply that doesn't follow its prompt in the text gets a text of its
        own.
        """
        texts = [Rendered(self.text)]
        for turn in reversed(turns):
            rendered = texts[-1]
            span = self._span_after_prompt(turn, rendered.text)
            if not span or not self._is_whole(turn, rendered.text[slice(*span)]):
                own = self.alone(turn) if may_divide or len(turns) == 1 else None
                if own and (not span or own.reply(0) != rendered.text[slice(*span)]):
                    texts.append(own)
                    rendered = own
                    span = own.spans.pop()
                elif not span:
                    rendered = texts[0]
                    span = self._span_in_place(turn)
            rendered.spans = sorted([span, *rendered.spans])
            self._remark_on_losses(self.messages[turn], rendered.text[slice(*span)])
        texts = [rendered for rendered in texts if rendered.spans] or texts
        if len(texts) > 1:
            self.remarks.append(_SEVERAL_TEXTS)
        if turns:
            self._remark_on_dropped_turns(turns[-1])
        return texts

    def _span_after_prompt(self, turn: int, text: str) -> Span | None:
        """Return a reply's span in `text`, or None if the text doesn't start with its prompt."""
        prompt = self._render(self.messages[:turn], prompt=True) if turn else ""
        if not prompt or not text.startswith(prompt):
            return None
        end = self._template.end_of_reply(text, len(prompt), self.messages[turn])
        if end is None or self._runs_into_next_turn(turn, text[len(prompt) : end]):
            return None
        return len(prompt), end

    def _runs_into_next_turn(self, turn: int, reply: str) -> bool:
        """Return whether the stop token that was found for a reply belongs to a later turn."""
        if turn + 1 == len(self.messages):
            return False
        changed = [*self.messages[: turn + 1], self.messages[turn + 1] | {"content": MARKER}]
        before, marker, _ = self._render([*changed, *self.messages[turn + 2 :]]).partition(MARKER)
        return bool(marker) and reply not in before

    def _is_whole(self, turn: int, learned: str) -> bool:
        """Return whether the supervised text holds all of a reply's reasoning and content."""
        message = self.messages[turn]
        parts = [reasoning_of(message), without_reasoning(message)["content"]]
        return all(_holds(learned, part) for part in parts)

    def alone(self, turn: int) -> Rendered | None:
        """Render a reply after its own prompt, as the template prints it when it is the last turn.

        The result is None if the reply has no prompt or no stop token.
        """
        history = self.messages[:turn]
        reply = self.messages[turn]
        prompt = self._render(history, prompt=True) if history else ""
        if not prompt:
            return None
        opening, written = self._after_history(history, reply)
        open_thinking = _OPEN_THINKING.search(prompt)
        reasoning = reasoning_of(reply)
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
        """Return the rest of the prompt and the rest of the full text, from where they diverge."""
        # The turns before may be printed differently in the two, so a marker shows where they end.
        marked = [
            *history[:-1],
            history[-1] | {"content": history[-1]["content"] + _END_OF_HISTORY},
        ]
        prompt = self._render(marked, prompt=True)
        text = self._render([*marked, reply])
        if _END_OF_HISTORY in prompt and _END_OF_HISTORY in text:
            prompt = prompt.rpartition(_END_OF_HISTORY)[2]
            text = text.rpartition(_END_OF_HISTORY)[2]
            for token in self._template.stop_tokens:  # The two may end that turn differently.
                prompt = prompt.removeprefix(token)
                text = text.removeprefix(token)
        common = self._template.common_length(text, prompt)
        return prompt[common:], text[common:]

    def _span_in_place(self, turn: int) -> Span:
        """Return the span at which a reply is printed in the whole conversation.

        This is the fallback for a reply that has no prompt, or that may not get a text of its own.
        """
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
        """Add a remark if the supervised text lacks a reply's reasoning or some of its content."""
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
        """Add a remark for each turn before `last` that the template leaves out of the prompt."""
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
    """Return whether `learned` contains a text, which the template may have escaped or trimmed."""
    if text.strip() in learned:
        return True
    words = re.findall(r"[A-Za-z0-9]+", text)
    return bool(words) and all(word in learned for word in words)
