"""Direct preference optimisation, with the reference's log-probabilities worked out beforehand."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tunewell.data.cache import Encoded, text_hash
from tunewell.data.columns import Roles, names_in
from tunewell.data.conversations import preference_of
from tunewell.data.examples import Example, Examples
from tunewell.data.rows import BadRow, Chunk, Pointless, TooLong
from tunewell.errors import Refused
from tunewell.job.schema import Job
from tunewell.models.batch import Batch
from tunewell.models.network import Network
from tunewell.models.spec import ModelSpec
from tunewell.tasks.base import Evaluation, PredictBatches, parse_rows
from tunewell.tasks.sft import Sft

BETA = 0.1
Marked = tuple[np.ndarray, np.ndarray]


class Dpo:
    """An example's segments are the chosen and the rejected conversation."""

    def __init__(self, spec: ModelSpec, job: Job, roles: Roles) -> None:
        for key, rate in (("train", job.train.dropout), ("lora", job.lora and job.lora.dropout)):
            if rate and not (key == "lora" and spec.source.base):
                raise Refused(
                    f"{key}.dropout: dpo trains without dropout, which would set the model apart "
                    "from its reference. Remove the key."
                )
        self._beta = job.train.beta = job.train.beta or BETA
        self._roles, self._data = roles, job.data
        if job.data.loss_on == "all":
            raise Refused("data.loss_on: dpo compares the last replies alone. Remove the key.")
        job.data.loss_on = "last"
        self._sft = Sft(spec, job, roles if "prompt" in roles else {"messages": ["chosen"]})
        self.metrics = {"loss": False, "accuracy": True, "margin": True}
        self.wanted, self.stop_ids = names_in(roles), self._sft.stop_ids

    def encode(self, chunk: Chunk) -> Encoded:
        rows, faults = parse_rows(
            chunk, self._roles, lambda row: [self._sft.rendered(c) for c in preference_of(row)]
        )
        marked = self._sft.tokenized([text for pair in rows.values() for text in pair])
        limit, kept = self._data.max_length or 0, {}
        for position, *pair in zip(rows, marked[::2], marked[1::2], strict=True):
            cut = max(len(tokens) for tokens, _ in pair) > limit
            short = [(tokens[:limit], marks[:limit]) for tokens, marks in pair]
            if fault := self._fault(pair, short, cut):
                faults[position] = fault
            else:
                kept[position] = short, cut
        segments = [segment for pair, _ in kept.values() for segment in pair]
        sizes = [[len(tokens) for tokens, _ in pair] for pair, _ in kept.values()]
        return Encoded(
            tokens=np.concatenate([np.empty(0, np.int32), *(tokens for tokens, _ in segments)]),
            marks=np.concatenate([np.empty(0, bool), *(marks for _, marks in segments)]),
            lengths=np.array([sum(pair) for pair in sizes]),
            weights=np.ones(len(kept)),
            texts=[text_hash(rows[position][0].question) for position in kept],
            cut=np.array([cut for _, cut in kept.values()]),
            faults=faults,
            sizes=sizes,
        )

    def _fault(self, whole: list[Marked], short: list[Marked], cut: bool) -> BadRow | None:
        limit = f"data.max_length ({self._data.max_length:,} tokens)"
        if np.array_equal(whole[0][0], whole[1][0]):
            return Pointless("the chosen and the rejected answer are the same")
        if not all(marks.any() for _, marks in whole):
            return BadRow("an answer has no token to learn", "Fill it in")
        if cut and self._data.on_too_long != "truncate":
            return TooLong(f"the row is beyond {limit}")
        if not all(marks.any() for _, marks in short):
            return TooLong(f"the prompt alone fills {limit}")
        if np.array_equal(short[0][0], short[1][0]):
            return TooLong(f"the answers differ only beyond {limit}")
        return None

    def log_probabilities(self, network: Network, batch: Batch) -> Tensor:
        """[examples, 2]: of the chosen and the rejected answer."""
        return -network.segment_losses(batch).view(-1, 2)

    def loss(self, network: Network, batch: Batch) -> Tensor:
        rewards = self._beta * (self.log_probabilities(network, batch) - batch.labels)
        return -F.logsigmoid(rewards[:, 0] - rewards[:, 1]).sum()

    def probe(self, network: Network, batch: Batch) -> Tensor:
        losses = network.segment_losses(batch)
        return (losses * torch.arange(1, len(losses) + 1, device=losses.device)).sum()

    def evaluate(self, predict_batches: PredictBatches, examples: Examples) -> Evaluation:
        found = predict_batches(self.log_probabilities, examples.take(range(len(examples))))
        chosen, rejected = (self._beta * (found.astype(np.float64) - examples.labels)).T
        scores = {
            "loss": np.logaddexp(0, rejected - chosen),
            "accuracy": chosen > rejected,
            "margin": chosen - rejected,
        }
        return Evaluation({name: float(values.mean()) for name, values in scores.items()})

    def describe(self, example: Example) -> dict[str, Any]:
        chosen, rejected = map(self._sft.describe, example.segments())
        titles = [[(title, False)] for title in ("chosen:\n", "\nrejected:\n")]
        pieces = titles[0] + chosen["pieces"] + titles[1] + rejected["pieces"]
        return chosen | {"pieces": pieces, "rejected": rejected["supervised"]}
