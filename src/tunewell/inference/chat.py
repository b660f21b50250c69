"""A conversation with a language model, whose answers arrive piece by piece."""

from collections.abc import Iterator

from tunewell.console import say
from tunewell.data.rows import BadRow
from tunewell.errors import Refused
from tunewell.inference.generation import Writer
from tunewell.inference.predictor import Loaded
from tunewell.inference.request import Request
from tunewell.models.libraries import quiet_libraries
from tunewell.tasks.sft import Sft


class Chat:
    def __init__(self, request: Request, system: str | None, max_new_tokens: int) -> None:
        with quiet_libraries():
            loaded = Loaded(request, "chat")
            assert isinstance(loaded.task, Sft)
            self._writer = Writer(loaded, max_new_tokens)
        self._task, self._system, self._most = loaded.task, system, max_new_tokens
        self._history: list[dict[str, str]] = []

    def __call__(self, text: str) -> Iterator[str]:
        """The answer's pieces. What has been read of it joins the history."""
        asked = {"role": "user", "content": text}
        pieces = self._writer.streamed(self._prompt(asked))
        answer = ""
        try:
            for piece in pieces:
                answer += piece
                yield piece
        finally:
            pieces.close()
            if answer.strip():
                self._history += [asked, {"role": "assistant", "content": answer}]

    def _prompt(self, asked: dict[str, str]) -> list[int]:
        limit = self._writer.limit
        while True:
            try:
                row = {"messages": [[*self._history, asked]], "system": [self._system]}
                ids = self._task.prompt_ids(row)  # type: ignore[arg-type]
            except BadRow as fault:
                raise Refused(f"The message can't be used: {fault.cause}. {fault.fix}.") from None
            if len(ids) + min(self._most, limit // 4) <= limit or not self._history:
                break
            del self._history[:2]
            say(
                "The conversation is beyond the model's length, so its oldest exchange is left out."
            )
        if len(ids) >= limit:
            raise Refused(f"The message's {len(ids):,} tokens leave no room to answer. Shorten it.")
        return ids
