"""Greedy answers from a language model, as many prompts at a time as suit the device."""

import sys
import threading
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

import torch
import transformers

from tunewell.errors import is_out_of_memory
from tunewell.hardware import mps
from tunewell.inference.predictor import Loaded
from tunewell.models import loading
from tunewell.models.generation import greedy
from tunewell.models.libraries import quiet_libraries

# A GPU writes a token for hundreds of prompts in about the time that it takes for one.
MAX_PROMPTS = {"cpu": 8, "mps": 32, "cuda": 256}
FILL = 0.5  # of a GPU's free memory


class Writer:
    def __init__(self, loaded: Loaded, max_new_tokens: int) -> None:
        spec, compute_plan, stop_ids = loaded.spec, loaded.compute_plan, loaded.task.stop_ids
        self._tokenizer, self._max_new_tokens = spec.tokenizer, max_new_tokens
        with spec.refusing(f"moved to {compute_plan.device}", only_out_of_memory=True):
            self._model = loaded.load(compute_plan.dtype).to(compute_plan.device)
        self._device, self._max_prompts = compute_plan.device, MAX_PROMPTS[compute_plan.device]
        self._max_tokens = sys.maxsize
        if compute_plan.device == "cuda":
            # A token's keys and values in every layer, and its way through one of them.
            size = spec.size
            values = 2 * size.hidden * size.layers + size.widths // size.layers
            free = torch.cuda.mem_get_info()[0]
            self._max_tokens = int(FILL * free / (values * compute_plan.dtype.itemsize))
        self._is_encoder_decoder = bool(spec.config.is_encoder_decoder)
        self.limit = spec.length_limit or sys.maxsize
        saved = spec.source.folder_with("generation_config.json")
        own = self._model.generation_config
        if (saved / "generation_config.json").is_file():
            own = transformers.GenerationConfig.from_pretrained(saved)
        self._stop_ids = loading.with_own_stops(stop_ids, own)

    def answers(self, prompts: list[list[int]]) -> Iterator[str]:
        done = 0
        while done < len(prompts):
            group = self._group(prompts[done : done + self._max_prompts])
            try:
                answers = self._generate(group)
            except Exception as error:
                if not is_out_of_memory(error) or len(group) == 1:
                    raise
                self._max_prompts = len(group) // 2
                continue
            done += len(group)
            yield from answers

    def _group(self, prompts: list[list[int]]) -> list[list[int]]:
        """As many of the first as can go together.

        A prompt near the model's limit goes alone, so that it cuts no other answer short.
        """
        length = 0
        for count, prompt in enumerate(prompts):
            length = max(length, len(prompt) + self._max_new_tokens)
            if count and (length > self.limit or (count + 1) * length > self._max_tokens):
                return prompts[:count]
        return prompts

    def _generate(self, prompts: list[list[int]], **options: Any) -> list[str]:
        room = self.limit - (1 if self._is_encoder_decoder else max(map(len, prompts)))
        with quiet_libraries():
            answers = greedy(
                self._model, prompts, self._stop_ids, min(self._max_new_tokens, room), **options
            )
        if self._device == "mps":  # each new token has made new shapes
            mps.clear_graphs()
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
