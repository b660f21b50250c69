"""A language model's own answers to a sample of the evaluation rows."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from tunewell.data.examples import Example, Examples
from tunewell.data.order import permutation
from tunewell.models import fast
from tunewell.models.batch import Batch
from tunewell.models.generation import greedy
from tunewell.models.network import Network
from tunewell.tasks.base import Evaluation, Task

if TYPE_CHECKING:
    from tunewell.tasks.base import PredictBatches

LEEWAY = 16  # tokens beyond the longest expected answer
PADDING = -1


def answer(task: Task, predict_batches: PredictBatches, examples: Examples) -> Evaluation:
    """Writes each sampled row's last reply anew, and compares it, but for surrounding space."""
    sampled = np.sort(permutation(len(examples), "samples")[: task.job.eval.samples])
    prompts, replies = zip(*map(_split_off_reply, examples.take(sampled)), strict=True)
    max_new_tokens = max(map(len, replies)) + LEEWAY

    # A prompt near the model's limit goes alone, so that it cuts no other answer short.
    room = (task.spec.length_limit or np.inf) - max_new_tokens
    short = [index for index, prompt in enumerate(prompts) if len(prompt) <= room]
    long = [[index] for index, prompt in enumerate(prompts) if len(prompt) > room]
    written: dict[int, np.ndarray] = {}
    for group in [short, *long]:
        if group:
            generate = partial(_generate, task, max_new_tokens)
            answers = predict_batches(generate, [prompts[index] for index in group])
            written.update(zip(group, answers, strict=True))

    texts = [_plain_text(task, written[index]) for index in range(len(prompts))]
    # The file's own text, where the task has kept it: the tokens may lack some of its characters.
    expected = [
        _without_tokens(task, examples.reference(position)) or _plain_text(task, reply)
        for position, reply in zip(sampled, replies, strict=True)
    ]
    samples = [
        {
            "prompt": task.tokenizer.decode(prompt.tokens.tolist()).strip(),
            "expected": reply,
            "text": text,
        }
        for prompt, reply, text in zip(prompts, expected, texts, strict=True)
    ]
    exact_match = float(np.mean([sample["text"] == sample["expected"] for sample in samples]))
    return Evaluation({"exact_match": exact_match}, {"samples": samples}, texts, expected)


def _generate(task: Task, max_new_tokens: int, network: Network, batch: Batch) -> Tensor:
    """[examples, max_new_tokens], padded."""
    prompts = [example.tokens.tolist() for example in batch.examples]
    used = 1 if task.spec.config.is_encoder_decoder else max(map(len, prompts))
    room = int(min(max_new_tokens, (task.spec.length_limit or np.inf) - used))
    with fast.set_aside(network):
        answers = greedy(network.core, prompts, task.stop_ids, room, synced_gpus=network.in_step)
    return torch.tensor([ids + [PADDING] * (max_new_tokens - len(ids)) for ids in answers])


def _plain_text(task: Task, ids: np.ndarray) -> str:
    kept = [token for token in ids.tolist() if token != PADDING and token not in task.stop_ids]
    return str(task.tokenizer.decode(kept, skip_special_tokens=True)).strip()


def _without_tokens(task: Task, text: str) -> str:
    added = task.tokenizer.added_tokens_decoder
    for index, token in added.items():
        if token.special or index in task.stop_ids:
            text = text.replace(token.content, "")
    return text.strip()


def _split_off_reply(example: Example) -> tuple[Example, np.ndarray]:
    """Returns what precedes the last reply, and that reply."""
    loss_mask = example.fields["loss_mask"]
    end = int(np.flatnonzero(loss_mask)[-1]) + 1
    start = int(np.flatnonzero(loss_mask[:end] == 0)[-1]) + 1
    return example.select(slice(start)), example.tokens[start:end]
