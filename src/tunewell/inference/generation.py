"""Greedy answers from a language model, as many prompts at a time as suit the device."""

import sys
import threading
from collections import abc
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import transformers

from tunewell.errors import is_out_of_memory
from tunewell.hardware import mps
from tunewell.hardware.compute_plan import ComputePlan
from tunewell.models import loading
from tunewell.models.generation import greedy
from tunewell.models.libraries import quiet_libraries
from tunewell.models.spec import ModelSpec

# A GPU writes a token for hundreds of prompts in about the time that it takes for one.
MAX_PROMPTS = {"cpu": 8, "mps": 32, "cuda": 256}
FILL = 0.5  # of a GPU's free memory


class Generator:
    def __init__(self, model: Any, spec: ModelSpec, compute_plan: ComputePlan) -> None:
        self._model, self._tokenizer, self._device = model, spec.tokenizer, compute_plan.device
        self.limit = spec.length_limit or sys.maxsize
        self._max_prompts, self._max_tokens = MAX_PROMPTS[self._device], sys.maxsize
        if self._device == "cuda":
            # A token's keys and values in every layer, and its way through one of them.
            size = spec.size
            values = 2 * size.hidden * size.layers + size.widths // size.layers
            free = torch.cuda.mem_get_info()[0]
            self._max_tokens = int(FILL * free / (values * compute_plan.dtype.itemsize))
        self._config = model.generation_config
        folder = spec.source.folder_with("generation_config.json")
        if (folder / "generation_config.json").is_file():  # an adapter's comes before its base's
            self._config = transformers.GenerationConfig.from_pretrained(folder)

    def answer(
        self, prompts: list[list[int]], stop_ids: list[int], max_new_tokens: int
    ) -> abc.Iterator[list[int]]:
        done = 0
        while done < len(prompts):
            group = self._group(prompts[done : done + self._max_prompts], max_new_tokens)
            try:
                answers = self._generate(group, stop_ids, max_new_tokens)
            except Exception as error:
                if not is_out_of_memory(error) or len(group) == 1:
                    raise
                self._max_prompts = len(group) // 2
                continue
            done += len(group)
            yield from answers

    def stream(
        self, prompt: list[int], stop_ids: list[int], max_new_tokens: int, written: list[int]
    ) -> abc.Generator[str, None, None]:
        """Yields one answer as it is written, and adds its tokens to `written`.

        Closing the generator stops the model.
        """
        all_stops = loading.with_own_stops(stop_ids, self._config)
        streamer = _Streamer(self._tokenizer, all_stops, written)
        closed = threading.Event()

        def is_closed(ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            return torch.tensor([closed.is_set()], device=ids.device)

        options = {"streamer": streamer, "stopping_criteria": [is_closed]}
        with ThreadPoolExecutor(1) as thread:
            writing = thread.submit(self._generate, [prompt], stop_ids, max_new_tokens, **options)
            writing.add_done_callback(lambda _: streamer.end())  # also after an error
            try:
                yield from _strip_spaces(streamer)
                writing.result()
            finally:
                closed.set()

    def _group(self, prompts: list[list[int]], max_new_tokens: int) -> list[list[int]]:
        """As many of the first as can go together.

        A prompt near the model's limit goes alone, so that it cuts no other answer short.
        """
        length = 0
        for count, prompt in enumerate(prompts):
            length = max(length, len(prompt) + max_new_tokens)
            if count and (length > self.limit or (count + 1) * length > self._max_tokens):
                return prompts[:count]
        return prompts

    def _generate(
        self, prompts: list[list[int]], stop_ids: list[int], max_new_tokens: int, **options: Any
    ) -> list[list[int]]:
        used = 1 if self._model.config.is_encoder_decoder else max(map(len, prompts))
        room = min(max_new_tokens, self.limit - used)
        stop_ids = loading.with_own_stops(stop_ids, self._config)
        with quiet_libraries():
            answers = greedy(self._model, prompts, stop_ids, room, **options)
        if self._device == "mps":  # each new token has made new shapes
            mps.clear_graphs()
        return answers


class _Streamer(transformers.TextIteratorStreamer):
    """Leaves out the token that ends the answer, even if it is no special one."""

    def __init__(self, tokenizer: Any, stop_ids: list[int], written: list[int]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._stop_ids, self._written = stop_ids, written

    def put(self, value: torch.Tensor) -> None:
        if not self.next_tokens_are_prompt:
            token = int(value.flatten()[-1])
            if token in self._stop_ids:
                return
            self._written.append(token)
        super().put(value)


def _strip_spaces(pieces: abc.Iterable[str]) -> abc.Iterator[str]:
    """Yields the text without spaces at its ends, as `predict` gives it."""
    held, has_begun = "", False
    for piece in pieces:
        held = held + piece if has_begun else piece.lstrip(" ")
        text = held.rstrip(" ")
        if text:
            yield text
            held, has_begun = held[len(text) :], True
