"""A reward model: one score for a conversation, learned from chosen and rejected answers."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from tunewell.data.chat.conversations import Conversation, conversation_of, report_leftovers
from tunewell.data.columns import Roles
from tunewell.data.encoding import Cells, EncodedChunk, EncodedRow, Encoding, parse_rows, text_hash
from tunewell.data.examples import Example, Examples, segments_of
from tunewell.data.rows import BadRow, Chunk, Pointless, TooLong, joined
from tunewell.job.defaults import by_rows
from tunewell.job.schema import Job
from tunewell.job.unused_keys import useless
from tunewell.metrics.evaluation import Baseline, Evaluation
from tunewell.models.heads import CLASSIFIER
from tunewell.rendering.configuration import choose_template
from tunewell.rendering.renderer import ChatRenderer
from tunewell.rendering.texts import TruncatingTokenizer
from tunewell.tasks.base import Reading, Task, require_no_dropout
from tunewell.tasks.detect.preference import RewardDetector
from tunewell.tasks.preference import pairs

if TYPE_CHECKING:
    from torch import Tensor

    from tunewell.models.batch import Batch
    from tunewell.models.network import Network
    from tunewell.models.spec import ModelSpec
    from tunewell.tasks.running import PredictBatches


class Reward(Task):
    """Trains a model to give the chosen answer of each pair a higher score than the rejected one.

    An example has two segments: the chosen and the rejected conversation. A decoder reads each
    through its chat template. An encoder reads a pair of texts: all that comes before the last
    answer, and that answer.
    """

    head = CLASSIFIER
    shapes = pairs.SHAPES
    detector = RewardDetector()
    uses_dropout = False
    has_predictions = False
    reads_labels = False
    reads_conversations = True

    @cached_property
    def renderer(self) -> ChatRenderer | None:
        """A decoder's renderer of conversations. An encoder has none."""
        return ChatRenderer(self.spec, self.job) if self.spec.is_decoder else None

    @classmethod
    def default_max_length(cls, spec: ModelSpec) -> int:
        return 2048

    @classmethod
    def configure(cls, job: Job, spec: ModelSpec, roles: Roles) -> None:
        require_no_dropout(job, spec, "which would blur the difference between two answers")
        if job.data.labels or job.data.loss_on != "response":
            key = "data.labels" if job.data.labels else "data.loss_on"
            raise useless(key, "a reward model gives one score for a whole conversation")
        if spec.is_decoder:
            choose_template(job, spec, pairs.conversation_roles(roles))
        elif job.data.template != "auto":
            raise useless("data.template", "an encoder reads a prompt and its answer as a pair")

    def default_epochs(self, rows: int) -> int:
        return by_rows(rows, {2000: 3}, 1)

    def encode_chunk(self, chunk: Chunk) -> EncodedChunk:
        rows, faults = parse_rows(chunk, self.roles, self._encode_row)
        for position, (row, conversations) in rows.items():
            row.position = position
            if "chosen" not in self.roles:
                continue
            for conversation in conversations:
                report_leftovers(conversation.leftovers, chunk, position, self.roles)
        return EncodedChunk.of([row for row, _ in rows.values()], faults, self.field_types)

    def _encode_row(self, cells: Cells) -> tuple[EncodedRow, list[Conversation]]:
        """Encode a pair, one answer or a plain text. Also return the conversations in the row."""
        if "text_pair" in cells:  # This is how `serve` passes a prompt and an answer.
            cells = {"prompt": cells["text"], "response": cells["text_pair"]}
        if "text" in cells:
            segment, lost_tokens = self._encode_texts([joined(cells["text"], "text")])
            return EncodedRow(0, [segment], 0, lost_tokens), []
        if "chosen" in cells:
            conversations = pairs.read_pair(cells, self.roles)
        else:
            conversations = [conversation_of(cells, answered=True)]
        segments, lost = zip(*map(self.encode_conversation, conversations), strict=True)
        lost_tokens = sum(lost)
        if lost_tokens and not self.truncates:
            raise TooLong(f"the row has more than {self.max_length:,} tokens")
        if len(segments) == 2 and np.array_equal(segments[0].tokens, segments[1].tokens):
            if lost_tokens:
                limit = f"data.max_length ({self.max_length:,} tokens)"
                raise TooLong(f"the answers differ only beyond {limit}")
            raise Pointless("the chosen and the rejected answer are the same")
        question = text_hash(conversations[0].question())
        return EncodedRow(0, list(segments), question, lost_tokens), conversations

    def encode_conversation(self, conversation: Conversation) -> tuple[Encoding, int]:
        """Tokenize and truncate a conversation, and count the tokens that were lost."""
        if self.renderer is None:
            *earlier, answer = (turn["content"] for turn in conversation.messages)
            prompt = "\n\n".join(filter(None, [*earlier, conversation.context]))
            return self._encode_texts([prompt, answer])
        ids = self.renderer.conversation_ids(conversation)
        kept = ids[: self.max_length]
        return Encoding(kept, {"token_type_ids": [0] * len(kept)}), len(ids) - len(kept)

    def _encode_texts(self, texts: list[str]) -> tuple[Encoding, int]:
        """Tokenize and truncate a text or a pair of texts, and count the tokens that were lost."""
        result = TruncatingTokenizer(self.tokenizer, self.max_length, pairs=len(texts) > 1)([texts])
        (ids,) = result.ids
        if not ids:
            raise BadRow("the text gives no tokens", "Fill it in")
        types = result.types[0] if result.types else [0] * len(ids)
        return Encoding(ids, {"token_type_ids": types}), result.lost_tokens[0]

    def loss(self, network: Network, batch: Batch) -> Tensor:
        """Sum the Bradley-Terry loss over the batch's pairs."""
        import torch.nn.functional as F

        chosen, rejected = network.class_logits(batch).view(-1, 2).T
        return -F.logsigmoid(chosen - rejected).sum()

    @property
    def metrics(self) -> Mapping[str, bool]:
        return {"accuracy": True, "loss": False, "margin": True}

    @property
    def scores_untuned_model(self) -> bool:
        """Whether the model is a reward model already, and so is worth evaluating at step 0."""
        config = self.spec.config
        return self.head.is_named_in(config) and self.head.gives_one_score(config)

    def evaluate(self, predict_batches: PredictBatches, examples: Examples) -> Evaluation:
        scores = predict_batches(self.outputs, segments_of(examples.all()))
        chosen, rejected = scores.astype(np.float64).reshape(-1, 2).T
        return pairs.evaluate_pairs(chosen - rejected, np.logaddexp(0, rejected - chosen))

    def baseline(self, train: Examples, examples: Examples) -> Baseline:
        """Score always preferring the longer or the shorter answer, or having no preference."""
        if self.metric.name != "accuracy":
            return Baseline("Having no preference", pairs.INDIFFERENT[self.metric.name])

        def leads(split: Examples) -> np.ndarray:
            """Return 1 for each pair whose chosen answer is longer, and -1 if it is shorter."""
            starts = split.cache.starts["sizes"][split.ids]
            sizes = split.cache.columns["sizes"]
            return np.sign(sizes[starts] - sizes[starts + 1])

        # Length is what a reward model learns most easily.
        side = 1 if leads(train).mean() >= 0 else -1
        method = f"Preferring the {'longer' if side > 0 else 'shorter'} answer"
        return Baseline(method, float((1 + side * leads(examples).mean()) / 2))

    def predict_row(self, cells: Cells, reading: Reading) -> dict[str, Any]:
        """Return the score of one answer, or the two scores of a pair."""
        scores = [float(f"{output[0]:.7g}") for _, output in reading]
        names = ["score"] if len(scores) == 1 else ["chosen_score", "rejected_score"]
        return dict(zip(names, scores, strict=True))

    def describe(self, example: Example) -> dict[str, Any]:
        chosen, rejected = (self._decode(segment.tokens) for segment in example.segments())
        pieces = [("chosen:\n", False), (chosen, True), (f"\nrejected:\n{rejected}", False)]
        return {"text": chosen, "supervised": chosen, "rejected": rejected, "pieces": pieces}
