"""A language model's own answers to a sample of the evaluation rows."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tunewell.data.examples import Example, Examples
from tunewell.data.order import permutation
from tunewell.models import fast
from tunewell.models.batch import Batch
from tunewell.models.generation import greedy
from tunewell.models.network import Network
from tunewell.models.spec import ModelSpec
from tunewell.tasks.base import Evaluation, PredictBatches

LEEWAY = 16  # tokens beyond the longest expected answer


def answered(
    predict_batches: PredictBatches,
    examples: Examples,
    count: int,
    spec: ModelSpec,
    stop_ids: list[int],
) -> Evaluation:
    """Each row's last reply is written anew and compared, but for surrounding space."""
    rows = examples.take(np.sort(permutation(len(examples), "samples")[:count]))
    prompts, expected = zip(*map(_parted, rows), strict=True)
    most = max(map(len, expected)) + LEEWAY
    limit = spec.length_limit or np.inf
    is_encoder_decoder = spec.config.is_encoder_decoder

    def write(network: Network, batch: Batch) -> Tensor:
        ids = [example.tokens.tolist() for example in batch.examples]
        room = int(min(most, limit - (1 if is_encoder_decoder else max(map(len, ids)))))
        with fast.set_aside(network):
            answers = greedy(network.core, ids, stop_ids, room, synced_gpus=network.in_step)
        return torch.tensor([answer + [-1] * (most - len(answer)) for answer in answers])

    # A prompt near the model's limit goes alone, so that it cuts no other answer short.
    tight = [index for index, prompt in enumerate(prompts) if len(prompt) + most > limit]
    groups = [sorted(set(range(len(rows))) - set(tight)), *([index] for index in tight)]
    written: dict[int, np.ndarray] = {}
    for group in filter(None, groups):
        written.update(
            zip(group, predict_batches(write, [prompts[index] for index in group]), strict=True)
        )

    def text(ids: Any, *, plain: bool = True) -> str:
        kept = [token for token in ids.tolist() if token >= 0 and not (plain and token in stop_ids)]
        return str(spec.tokenizer.decode(kept, skip_special_tokens=plain)).strip()

    samples = [
        {
            "prompt": text(prompt.tokens, plain=False),
            "expected": text(ids),
            "text": text(written[n]),
        }
        for n, (prompt, ids) in enumerate(zip(prompts, expected, strict=True))
    ]
    matches = [sample["text"] == sample["expected"] for sample in samples]
    return Evaluation({"exact_match": float(np.mean(matches))}, {"samples": samples})


def _parted(example: Example) -> tuple[Example, np.ndarray]:
    """What precedes the last reply, and that reply."""
    end = int(np.flatnonzero(example.marks)[-1]) + 1
    start = int(np.flatnonzero(example.marks[:end] == 0)[-1]) + 1
    prompt = Example(example.id, example.tokens[:start], example.marks[:start])
    return prompt, example.tokens[start:end]
