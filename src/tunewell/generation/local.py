"""Generates with a model that is loaded in this process, in batches that suit the device."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tunewell.errors import is_out_of_memory
from tunewell.generation.decoding import decode
from tunewell.generation.generator import Completion, Generator, Prompt, length_limit
from tunewell.hardware import machine, mps
from tunewell.hardware.compute_plan import ComputePlan
from tunewell.job.schema import Job
from tunewell.models import generation_config
from tunewell.models.fast.decoding import keep_laid_out
from tunewell.models.loading.libraries import quiet_libraries
from tunewell.models.spec import ModelSpec

# A device generates a token for this many prompts in little more time than it takes for one.
MAX_PROMPTS = {"cpu": 64, "mps": 32, "cuda": 256}
# Images allow fewer, because the vision tower reads all of a batch's images at once.
MAX_PROMPTS_WITH_MEDIA = {"cpu": 8, "mps": 8, "cuda": 32}
# The most tokens in a batch's prompts and completions, on a device whose free memory is unknown.
MAX_TOKENS = 2**13
# The shares of the free memory that a batch may fill. A CPU that runs out gets no second try.
GPU_FILL = 0.5
CPU_FILL = 0.25


class LocalGenerator(Generator):
    """The generator of `predict`, `chat` and `serve`, for a model whose weights never change."""

    def __init__(self, model: Any, spec: ModelSpec, compute_plan: ComputePlan, job: Job) -> None:
        self._model = model
        self._spec = spec
        self._device = compute_plan.device
        self.max_prompts = MAX_PROMPTS[self._device]
        if self._device == "cpu":
            keep_laid_out(model, compute_plan.back_ends)
        self._max_tokens = _tokens_that_fit(spec, compute_plan)
        self._config = generation_config.for_inference(spec, job)
        self.default_max_new_tokens = generation_config.default_max_new_tokens(spec, self._config)
        if spec.config.is_encoder_decoder:
            self._max_tokens = max(1, self._max_tokens // self._config.num_beams)

    def generate(self, prompts: Sequence[Prompt]) -> Iterator[Completion]:
        """Yield one completion for each prompt, in order, a batch at a time.

        If a batch runs out of memory, this and all later batches are halved. A batch with streamed
        prompts raises the error instead, since their tokens can't be taken back.
        """
        done = 0
        while done < len(prompts):
            batch = self._next_batch(prompts[done : done + self.max_prompts])
            try:
                completions = self._decode(batch)
            except Exception as error:
                was_streamed = any(prompt.on_token for prompt in batch)
                if not is_out_of_memory(error) or len(batch) == 1 or was_streamed:
                    raise
                self.max_prompts = len(batch) // 2
                continue
            done += len(batch)
            yield from completions

    def _next_batch(self, prompts: Sequence[Prompt]) -> Sequence[Prompt]:
        """Take the longest run of prompts that share stop tokens and whose KV cache fits."""
        limit = length_limit(self._spec)
        longest = 0
        for count, prompt in enumerate(prompts):
            length = len(prompt.ids) + (prompt.max_new_tokens or self.default_max_new_tokens)
            longest = max(longest, min(limit, length))
            is_full = (count + 1) * longest > self._max_tokens
            if prompt.media and count >= MAX_PROMPTS_WITH_MEDIA[self._device]:
                is_full = True
            if count and (is_full or prompt.stop_ids != prompts[0].stop_ids):
                return prompts[:count]
        return prompts

    def _decode(self, batch: Sequence[Prompt]) -> list[Completion]:
        with quiet_libraries():
            completions = decode(
                self._model,
                batch,
                self._spec.length_limit,
                default_max_new_tokens=self.default_max_new_tokens,
                config=self._config,
                media=self._spec.media if any(prompt.media for prompt in batch) else None,
            )
        if self._device == "mps":  # Each new token has made new shapes, and MPS keeps their graphs.
            mps.clear_graphs()
        return completions


def _tokens_that_fit(spec: ModelSpec, compute_plan: ComputePlan) -> int:
    """Estimate how many tokens of prompts and completions fit into the device's free memory."""
    if compute_plan.device == "cuda":
        room = GPU_FILL * torch.cuda.mem_get_info()[0]
    elif compute_plan.device == "cpu":
        room = CPU_FILL * machine.free_memory()
    else:
        return MAX_TOKENS
    # A token takes its keys and values in every layer, and its activations in one layer.
    size = spec.size
    values = 2 * size.hidden * size.layers + size.widths // size.layers
    return int(room / (values * compute_plan.dtype.itemsize))
