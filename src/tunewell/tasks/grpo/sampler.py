"""Where the answers come from that a model learns from. `Sampler` is all that the task sees."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from tunewell.data.examples import Example
from tunewell.generation.decoding import Prompt, Sampling, write
from tunewell.models import fast
from tunewell.models.batch import Batch
from tunewell.models.generation_config import with_own_stops
from tunewell.models.network import Network
from tunewell.tasks.running import Runner

PADDING = -1


@dataclass(frozen=True)
class Answer:
    tokens: list[int]  # with the end token, if it got that far
    is_cut_off: bool


class Sampler(Protocol):
    def sample(self, prompts: list[np.ndarray], seeds: list[list[int]]) -> list[list[Answer]]:
        """An answer to each prompt for each of its seeds, from the model as it is now."""


@dataclass
class OwnSampler:
    """Samples in the training processes. The workers divide the prompts, and read each once."""

    runner: Runner
    stop_ids: list[int]
    length_limit: int | None
    max_new_tokens: int
    temperature: float
    prompts_at_once: int  # which bounds the memory for keys and values

    def sample(self, prompts: list[np.ndarray], seeds: list[list[int]]) -> list[list[Answer]]:
        examples = [
            Example(index, tokens, label=own)
            for index, (tokens, own) in enumerate(zip(prompts, seeds, strict=True))
        ]
        groups = []
        for start in range(0, len(examples), self.prompts_at_once):
            written = self.runner(self._write, examples[start : start + self.prompts_at_once])
            groups += [
                [Answer(row[1:][row[1:] != PADDING].tolist(), bool(row[0])) for row in group]
                for group in written
            ]
        return groups

    def _write(self, network: Network, batch: Batch) -> Tensor:
        """[prompts, samples, 1 + max_new_tokens]: whether it was cut off, then its tokens."""
        prompts = [
            Prompt(example.tokens.tolist(), self.max_new_tokens, Sampling(self.temperature, seed))
            for example in batch.examples
            for seed in example.label
        ]
        stop_ids = with_own_stops(self.stop_ids, network.core.generation_config)
        with fast.set_aside(network):
            answers = write(
                network.core,
                prompts,
                stop_ids,
                self.length_limit,
                lockstep=network.lockstep,
                keep_end_token=True,
            )
        rows = [
            [ids[-1] not in stop_ids, *ids, *[PADDING] * (self.max_new_tokens - len(ids))]
            for ids in answers
        ]
        return torch.tensor(rows).unflatten(0, (len(batch.examples), -1))
