"""Finds the characters that the assistant wrote, with any template.

Few templates mark the assistant's turns, and many render a turn differently once another follows.
So the conversation is rendered again with markers for the replies: what differs is a reply.
"""

from tunewell.data.conversations import Conversation
from tunewell.data.rows import BadRow
from tunewell.data.templates.render import ANOTHER, MARKED_REPLY, MARKER, Template

Span = tuple[int, int]


def with_replies(template: Template, conversation: Conversation) -> tuple[str, list[Span]]:
    """The text, and the span of each reply to be learned, with its end token."""
    rendering = _Rendering(template, conversation)
    rendering.require_tools()
    turns = [
        turn
        for turn, message in enumerate(rendering.messages)
        if message["role"] == "assistant" and message.get("weight") != 0
    ]
    spans = rendering.verbatim(turns) or [
        span for turn in turns for span in rendering.verbatim([turn]) or [rendering.reshaped(turn)]
    ]
    return rendering.text, spans


class _Rendering:
    def __init__(self, template: Template, conversation: Conversation) -> None:
        self._template, self._tools = template, conversation.tools
        self.messages = template.messages(conversation)
        self.text = template.render(self.messages, self._tools)

    def require_tools(self) -> None:
        """A template that knows no tools drops them without a word."""
        fix = f"{ANOTHER}, such as chatml"
        if self._tools and self._template.attempt(self.messages) == self.text:
            raise BadRow("the template leaves out the tools", fix)
        bare = [{k: v for k, v in m.items() if k != "tool_calls"} for m in self.messages]
        if bare != self.messages and self._template.attempt(bare, self._tools) == self.text:
            raise BadRow("the template leaves out tool calls", fix)

    def _around(self, turns: list[int]) -> list[str]:
        """The text between the given replies."""
        marked = [MARKED_REPLY if i in turns else m for i, m in enumerate(self.messages)]
        return self._template.attempt(marked, self._tools).split(MARKER)

    def verbatim(self, turns: list[int]) -> list[Span] | None:
        """The usual case, in one rendering: each reply is printed as it is, or trimmed."""
        frames = self._around(turns)
        for trim in (str, str.strip, str.rstrip) if len(frames) == len(turns) + 1 else ():
            rebuilt, spans = frames[0], []
            for turn, frame in zip(turns, frames[1:], strict=True):
                start = len(rebuilt)
                rebuilt += trim(self.messages[turn]["content"])
                spans.append((start, len(rebuilt)))
                rebuilt += frame
            if rebuilt == self.text:
                return [(start, self._template.closed(rebuilt, end)) for start, end in spans]
        return None

    def reshaped(self, turn: int) -> Span:
        """A reply that the template rewrites, such as a tool call or a <think> block."""
        template, text, before = self._template, self.text, self.messages[:turn]
        asked = template.attempt(before, self._tools, prompt=True)
        prompted = text.startswith(asked) and asked not in (
            "",
            template.attempt(before, self._tools),
        )
        starts, ends = [len(asked)] if prompted else [], []
        if len(frames := self._around([turn])) == 2:
            starts.append(template.agreement(text, frames[0]))
            rest = frames[1][template.closed(frames[1], 0) :]
            if text.endswith(rest):
                ends.append(len(text) - len(rest))
        # Some templates put a tool's result inside the turn that called it. Such a reply ends
        # where the conversation would without the result.
        ends.append(
            template.agreement(
                text, template.attempt(self.messages[: turn + 1], self._tools).rstrip()
            )
        )
        start, limit = min(starts, default=len(text)), self._next_content(turn)
        for end in ends:
            if start < end <= limit:
                return start, end
        raise BadRow(f"the assistant's turn {turn + 1} can't be found in the text", ANOTHER)

    def _next_content(self, turn: int) -> int:
        """Where the content of the message after `turn` begins."""
        changed = [
            m | {"content": MARKER} if i == turn + 1 else m for i, m in enumerate(self.messages)
        ]
        other = self._template.attempt(changed, self._tools)
        return self._template.agreement(self.text, other) if other else len(self.text)
