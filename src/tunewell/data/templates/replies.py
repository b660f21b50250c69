"""Finds the characters that the assistant wrote, with any template.

Few templates mark the assistant's turns, and many render a turn differently once another follows.
So the conversation is rendered again with markers for the replies: what differs is a reply.
"""

from tunewell.data.conversations import Conversation
from tunewell.data.rows import BadRow
from tunewell.data.templates.render import ANOTHER, MARKED_REPLY, MARKER, Template

Span = tuple[int, int]


def with_replies(template: Template, conversation: Conversation) -> tuple[str, list[Span]]:
    """Renders a conversation. Also returns the span of each reply to learn, with its end token."""
    rendering = _Rendering(template, conversation)
    rendering.require_tools()
    turns = [
        turn
        for turn, message in enumerate(rendering.messages)
        if message["role"] == "assistant" and message.get("weight") != 0
    ]
    spans = rendering.verbatim(turns)
    if not spans:  # the template rewrites some reply, so each is looked for by itself
        spans = []
        for turn in turns:
            spans += rendering.verbatim([turn]) or [rendering.rewritten(turn)]
    return rendering.text, spans


class _Rendering:
    def __init__(self, template: Template, conversation: Conversation) -> None:
        self._template = template
        self._tools = conversation.tools
        self.messages = template.messages(conversation)
        self.text = template.render(self.messages, self._tools)

    def require_tools(self) -> None:
        """Raises `BadRow` if the template drops tools or calls, as some do without a word."""
        fix = f"{ANOTHER}, such as chatml"
        if self._tools and self._template.try_render(self.messages) == self.text:
            raise BadRow("the template leaves out the tools", fix)
        bare = [{k: v for k, v in m.items() if k != "tool_calls"} for m in self.messages]
        if bare != self.messages and self._template.try_render(bare, self._tools) == self.text:
            raise BadRow("the template leaves out tool calls", fix)

    def _around(self, turns: list[int]) -> list[str]:
        """The text between the given replies."""
        marked = [MARKED_REPLY if i in turns else m for i, m in enumerate(self.messages)]
        return self._template.try_render(marked, self._tools).split(MARKER)

    def verbatim(self, turns: list[int]) -> list[Span] | None:
        """Finds replies in one rendering, if each is printed as it is or trimmed, as is usual."""
        frames = self._around(turns)
        if len(frames) != len(turns) + 1:
            return None
        for trim in (str, str.strip, str.rstrip):
            rebuilt, spans = frames[0], []
            for turn, frame in zip(turns, frames[1:], strict=True):
                start = len(rebuilt)
                rebuilt += trim(self.messages[turn]["content"])
                spans.append((start, len(rebuilt)))
                rebuilt += frame
            if rebuilt == self.text:
                return [
                    (start, self._template.past_end_token(rebuilt, end)) for start, end in spans
                ]
        return None

    def rewritten(self, turn: int) -> Span:
        """Finds a reply that the template rewrites, such as a tool call or a <think> block."""
        template, text = self._template, self.text
        starts, ends = [], []

        # It starts after the generation prompt, if the template has one.
        before = self.messages[:turn]
        prompt = template.try_render(before, self._tools, prompt=True)
        if (
            prompt
            and text.startswith(prompt)
            and prompt != template.try_render(before, self._tools)
        ):
            starts.append(len(prompt))

        # It is what differs from a rendering with a marker in its place.
        frames = self._around([turn])
        if len(frames) == 2:
            starts.append(template.common_length(text, frames[0]))
            later_turns = frames[1][template.past_end_token(frames[1], 0) :]
            if text.endswith(later_turns):
                ends.append(len(text) - len(later_turns))

        # Some templates put a tool's result inside the turn that called it. Such a reply ends
        # where the conversation would without the result.
        through_turn = template.try_render(self.messages[: turn + 1], self._tools)
        ends.append(template.common_length(text, through_turn.rstrip()))

        start = min(starts, default=len(text))
        limit = self._next_content(turn)
        for end in ends:
            if start < end <= limit:
                return start, end
        raise BadRow(f"the assistant's turn {turn + 1} can't be found in the text", ANOTHER)

    def _next_content(self, turn: int) -> int:
        """Where the content of the message after `turn` begins."""
        changed = list(self.messages)
        if turn + 1 < len(changed):
            changed[turn + 1] = changed[turn + 1] | {"content": MARKER}
        other = self._template.try_render(changed, self._tools)
        return self._template.common_length(self.text, other) if other else len(self.text)
