"""Greedy answers from a language model, a few prompts at a time."""

import sys
import threading
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

import torch
import transformers

from tunewell.hardware.choices import Choices
from tunewell.models import loading
from tunewell.models.blueprint import Blueprint
from tunewell.models.generation import greedy
from tunewell.models.libraries import quiet_libraries

PROMPTS_AT_ONCE = 8


class Writer:
    def __init__(
        self, blueprint: Blueprint, choices: Choices, stop_ids: list[int], max_new_tokens: int
    ) -> None:
        self._tokenizer, self._max_new_tokens = blueprint.tokenizer, max_new_tokens
        self._model = loading.for_inference(blueprint, choices.dtype).to(choices.device)
        self._two_sided = bool(blueprint.config.is_encoder_decoder)
        self.limit = blueprint.length_limit or sys.maxsize
        saved = blueprint.source.folder_with("generation_config.json")
        own = self._model.generation_config
        if (saved / "generation_config.json").is_file():
            own = transformers.GenerationConfig.from_pretrained(saved)
        self._stop_ids = loading.with_own_stops(stop_ids, own)

    def answers(self, prompts: list[list[int]]) -> Iterator[str]:
        group: list[list[int]] = []
        for prompt in prompts:
            # A prompt near the model's limit goes alone, so that it cuts no other answer short.
            tight = any(
                len(ids) + self._max_new_tokens > self.limit for ids in [*group[:1], prompt]
            )
            if len(group) == PROMPTS_AT_ONCE or (group and tight):
                yield from self._generate(group)
                group = []
            group.append(prompt)
        if group:
            yield from self._generate(group)

    def _generate(self, prompts: list[list[int]], **options: Any) -> list[str]:
        room = self.limit - (1 if self._two_sided else max(map(len, prompts)))
        with quiet_libraries():
            answers = greedy(
                self._model, prompts, self._stop_ids, min(self._max_new_tokens, room), **options
            )
        return [self._text(ids).rstrip(" ") for ids in answers]

    def _text(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=True)).lstrip(" ")

    def streamed(self, prompt: list[int]) -> Generator[str, None, None]:
        """One answer, as it is written. Closing the generator stops the model."""
        tokens: SimpleQueue[int | None] = SimpleQueue()
        closed = threading.Event()

        def watch(ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            tokens.put(int(ids[0, -1]))
            return torch.tensor([closed.is_set()], device=ids.device)

        with ThreadPoolExecutor(1) as thread:
            writing = thread.submit(self._generate, [prompt], stopping_criteria=[watch])
            writing.add_done_callback(lambda _: tokens.put(None))
            ids, shown = [], ""
            try:
                while (token := tokens.get()) is not None and token not in self._stop_ids:
                    ids.append(token)
                    # A character's bytes may be spread over several tokens.
                    text = self._text(ids).rstrip("\ufffd ")
                    if text.startswith(shown) and text != shown:
                        yield text[len(shown) :]
                        shown = text
                if rest := writing.result()[0][len(shown) :]:
                    yield rest
            finally:
                closed.set()
