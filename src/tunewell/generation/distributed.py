"""Generates with the network that the workers train or evaluate. They divide the prompts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from tunewell.data.examples import Example
from tunewell.generation.decoding import decode
from tunewell.generation.generator import Completion, Generator, Prompt
from tunewell.models import fast
from tunewell.models.batch import Batch
from tunewell.models.generation_config import default_max_new_tokens
from tunewell.models.network import Network, Objective
from tunewell.models.spec import ModelSpec

NO_TOKEN = -1


@dataclass(frozen=True)
class DistributedGenerator(Generator):
    """The generator of evaluation and rollouts. All workers must give it the same prompts.

    Only the worker that runs a prompt would call its callbacks, so prompts should have none.

    Attributes:
        predict_batches: Runs a function of the network on all workers, and gathers its rows.
        group_size: Each run of this many prompts has the same token ids. Such a group stays on one
            worker, which reads the ids once.
        max_groups: The most groups to generate at once, which bounds the KV cache's memory.
        min_default_tokens: Raises the model's default `max_new_tokens` to at least this.
    """

    predict_batches: Callable[[Objective, list[Example]], np.ndarray]
    spec: ModelSpec
    group_size: int = 1
    max_groups: int | None = None
    min_default_tokens: int = 0

    def generate(self, prompts: Sequence[Prompt]) -> Iterator[Completion]:
        """Yield one completion for each prompt, in order, from the model as it is now."""
        # The workers schedule examples, so each group travels as the label of one.
        examples: list[Example] = []
        for start in range(0, len(prompts), self.group_size):
            group = prompts[start : start + self.group_size]
            tokens = np.array(group[0].ids)
            examples.append(Example(len(examples), tokens, label=group, media=group[0].media))
        at_once = self.max_groups or max(1, len(examples))
        for start in range(0, len(examples), at_once):
            groups = self.predict_batches(self._decode, examples[start : start + at_once])
            for rows in groups:
                yield from map(_from_row, rows)

    def _decode(self, network: Network, batch: Batch) -> Tensor:
        """Decode one micro-batch, and return [groups, group_size, 2 + longest completion]."""
        prompts = [prompt for example in batch.examples for prompt in example.label]
        count = len(prompts)
        # A sharded vision tower must run on every worker, if need be on a made-up image.
        for extra in network.with_media(batch.examples)[len(batch.examples) :]:
            prompts.append(replace(prompts[0], ids=extra.tokens.tolist(), media=extra.media))
        usual = default_max_new_tokens(self.spec, network.core.generation_config)
        with fast.set_aside(network):
            completions = decode(
                network.core,
                prompts,
                self.spec.length_limit,
                default_max_new_tokens=max(usual, self.min_default_tokens),
                lockstep=network.lockstep,
                media=network.media,
            )
        rows = [_as_row(completion) for completion in completions[:count]]
        padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        return padded.unflatten(0, (len(batch.examples), -1))


def _as_row(completion: Completion) -> Tensor:
    """Encode a completion for gathering: its length, its stop token, and then its tokens."""
    stop_token = NO_TOKEN if completion.stop_token is None else completion.stop_token
    return torch.tensor([len(completion.tokens), stop_token, *completion.tokens])


def _from_row(row: np.ndarray) -> Completion:
    """Decode a row of `_as_row`, which may have been padded since."""
    length, stop_token, *tokens = row.tolist()
    if stop_token == NO_TOKEN:
        return Completion(tokens[:length], "length")
    return Completion(tokens[:length], "stop", stop_token)
