"""A language model's answers, as many prompts at a time as suit the device."""

import queue
import sys
import threading
from collections import abc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch

from tunewell.data.examples import Example
from tunewell.data.order import seed_of
from tunewell.errors import is_out_of_memory
from tunewell.generation.decoding import Prompt, Sampling, write
from tunewell.hardware import machine, mps
from tunewell.hardware.compute_plan import ComputePlan
from tunewell.inference.options import Decoding
from tunewell.job.schema import Job
from tunewell.models import generation_config
from tunewell.models.fast.decoding import keep_laid_out
from tunewell.models.loading.libraries import quiet_libraries
from tunewell.models.spec import ModelSpec

# A device writes a token for this many prompts in little more time than it takes for one.
MAX_PROMPTS = {"cpu": 64, "mps": 32, "cuda": 256}
MAX_PROMPTS_WITH_IMAGES = {"cpu": 8, "mps": 8, "cuda": 32}  # a tower reads all of them at once
MAX_TOKENS = 2**13  # of a batch's prompts and answers, where the free memory isn't asked
RAISE_THE_LIMIT = "Allow longer answers, as with --max-new-tokens 4096"
GPU_FILL, CPU_FILL = 0.5, 0.25  # of the free memory. A CPU that runs out gets no second try


def prompt_of(example: Example, decoding: Decoding, number: int) -> Prompt:
    """`number` counts the rows or the turns, so that each has draws of its own."""
    sampling = None
    if decoding.temperature:
        sampling = Sampling(decoding.temperature, seed_of(decoding.seed, number), decoding.top_p)
    max_new_tokens = decoding.max_new_tokens or generation_config.MAX_NEW_TOKENS
    return Prompt(example.tokens.tolist(), max_new_tokens, sampling, media=example.media)


def _tokens_that_fit(spec: ModelSpec, compute_plan: ComputePlan) -> int:
    if compute_plan.device == "cuda":
        room = GPU_FILL * torch.cuda.mem_get_info()[0]
    elif compute_plan.device == "cpu":
        room = CPU_FILL * machine.free_memory()
    else:
        return MAX_TOKENS
    # A token's keys and values in every layer, and its way through one of them.
    size = spec.size
    values = 2 * size.hidden * size.layers + size.widths // size.layers
    return int(room / (values * compute_plan.dtype.itemsize))


class Generator:
    def __init__(self, model: Any, spec: ModelSpec, compute_plan: ComputePlan, job: Job) -> None:
        self._model, self._device = model, compute_plan.device
        self._spec = spec
        self.limit = spec.length_limit or sys.maxsize
        self.max_prompts = MAX_PROMPTS[self._device]
        if self._device == "cpu":
            keep_laid_out(model, compute_plan.back_ends)
        self._max_tokens = _tokens_that_fit(spec, compute_plan)
        self._config = generation_config.for_inference(spec, job)
        self.max_new_tokens = generation_config.default_max_new_tokens(spec, self._config)
        self.max_prompt_tokens = self.limit - 1
        if spec.config.is_encoder_decoder:
            self.max_prompt_tokens = self.limit
            self._max_tokens = max(1, self._max_tokens // self._config.num_beams)

    def answer(self, prompts: list[Prompt], stop_ids: list[int]) -> abc.Iterator[list[int]]:
        """Yields the answers' tokens, in order."""
        done = 0
        while done < len(prompts):
            group = self._group(prompts[done : done + self.max_prompts])
            try:
                answers = self._write(group, stop_ids)
            except Exception as error:
                was_streamed = any(prompt.on_token for prompt in group)
                if not is_out_of_memory(error) or len(group) == 1 or was_streamed:
                    raise
                self.max_prompts = len(group) // 2
                continue
            done += len(group)
            yield from answers

    def stream(self, prompt: Prompt, stop_ids: list[int]) -> abc.Generator[int, None, None]:
        """Yield one answer's tokens as they come. Closing the generator stops the model."""
        tokens: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        closed = threading.Event()

        def on_token(token: int) -> bool:
            tokens.put(token)
            return not closed.is_set()

        with ThreadPoolExecutor(1) as thread:
            writing = thread.submit(self._write, [replace(prompt, on_token=on_token)], stop_ids)
            writing.add_done_callback(lambda _: tokens.put(None))  # also after an error
            try:
                yield from iter(tokens.get, None)
                writing.result()
            finally:
                closed.set()

    def _group(self, prompts: list[Prompt]) -> list[Prompt]:
        """As many of the first as can go together."""
        length = 0
        for count, prompt in enumerate(prompts):
            length = max(length, min(self.limit, len(prompt.ids) + prompt.max_new_tokens))
            is_full = prompt.media and count >= MAX_PROMPTS_WITH_IMAGES[self._device]
            if is_full or (count and (count + 1) * length > self._max_tokens):
                return prompts[:count]
        return prompts

    def _write(self, prompts: list[Prompt], stop_ids: list[int]) -> list[list[int]]:
        with quiet_libraries():
            media = self._spec.media if any(prompt.media for prompt in prompts) else None
            answers = write(
                self._model, prompts, stop_ids, self.limit, config=self._config, media=media
            )
        if self._device == "mps":  # each new token has made new shapes
            mps.clear_graphs()
        return answers
