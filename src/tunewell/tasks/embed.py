"""Embeddings, from pairs or triplets with the whole step as negatives, or from scored pairs."""

import itertools
from collections import defaultdict
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tunewell.data.cache import Encoded, text_hash
from tunewell.data.columns import Roles, names_in
from tunewell.data.examples import Example, Examples, segments_of
from tunewell.data.order import permutation
from tunewell.data.rows import BadRow, Chunk, TooLong, joined
from tunewell.data.targets import text_of
from tunewell.job.schema import Job
from tunewell.models.batch import Batch
from tunewell.models.network import Network
from tunewell.models.spec import ModelSpec
from tunewell.tasks import metrics
from tunewell.tasks.base import Evaluation, PredictBatches, parse_rows
from tunewell.tasks.texts import Cutter

SCALE = 20.0  # of cosines, as in sentence-transformers
EVALUATION_GROUP = 32  # rows that are each other's negatives in the evaluation's loss


class Embed:
    def __init__(self, spec: ModelSpec, job: Job, roles: Roles) -> None:
        """Records the prefixes in the job and in the model's layout. One side alone will do."""
        data, layout = job.data, spec.sentences
        self._tokenizer, self._roles, self._lower = spec.tokenizer, roles, layout.lower_case
        self._cutter = Cutter(self._tokenizer, data.max_length or 0, pairs=False)
        self._truncate = data.on_too_long == "truncate"
        query, passage = layout.prefixes()
        data.query_prefix = query = query if data.query_prefix is None else data.query_prefix
        data.passage_prefix = passage = (
            passage if data.passage_prefix is None else data.passage_prefix
        )
        layout.set_prefixes(query, passage)
        layout.max_length = data.max_length
        self._prefixes = [query] * ("anchor" in roles) + [passage] * (
            ("positive" in roles) + len(roles.get("negative", ()))
        )
        pooled = layout.pooling.get("include_prompt", True)
        self._unpooled = [0 if pooled else self._prefix_length(p) for p in self._prefixes]
        self.scored = "score" in roles
        ranking = ("spearman", "pearson") if self.scored else ("ndcg@10", "mrr@10", "recall@10")
        self.metrics = dict.fromkeys(ranking, True) | {"loss": False}
        self.wanted = names_in(roles)
        self.stop_ids: list[int] = []
        self.corpus: Examples | None = None

    def _prefix_length(self, prefix: str) -> int:
        ids = self._tokenizer(prefix.lower() if self._lower else prefix)["input_ids"]
        return len(ids) - (ids[-1] in self._tokenizer.all_special_ids) if prefix and ids else 0

    def encode(self, chunk: Chunk) -> Encoded:
        rows, faults = parse_rows(chunk, self._roles, self._parse)
        prefixed = [
            prefix + text
            for texts, _ in rows.values()
            for prefix, text in zip(self._prefixes, texts, strict=True)
        ]
        ids, _, cuts = self._cutter([[text.lower() if self._lower else text] for text in prefixed])
        width, kept = len(self._prefixes), {}
        for start, position in zip(itertools.count(0, width), rows):
            segments, cut = ids[start : start + width], any(cuts[start : start + width])
            if cut and not self._truncate:
                faults[position] = TooLong(f"a text has more than {self._cutter.limit:,} tokens")
            elif any(
                len(s) <= skipped for s, skipped in zip(segments, self._unpooled, strict=True)
            ):
                faults[position] = BadRow("a text gives no tokens", "Fill it in")
            else:
                kept[position] = segments, cut
        sizes = [[len(segment) for segment in segments] for segments, _ in kept.values()]
        hashes = [[text_hash(text.strip()) for text in rows[position][0]] for position in kept]
        marks = [
            np.arange(n) >= skip
            for row in sizes
            for n, skip in zip(row, self._unpooled, strict=True)
        ]
        return Encoded(
            tokens=np.array([t for row, _ in kept.values() for s in row for t in s], np.int32),
            marks=np.concatenate([np.empty(0, bool), *marks]),
            lengths=np.array([sum(row) for row in sizes]),
            weights=np.ones(len(kept)),
            texts=[text_hash(repr(row[:2])) for row in hashes],
            cut=np.array([cut for _, cut in kept.values()]),
            labels=[rows[position][1] for position in kept],
            faults=faults,
            sizes=sizes,
            hashes=hashes,
        )

    def _parse(self, row: dict[str, list[Any]]) -> tuple[list[str], str]:
        texts = [joined(row[role], role) for role in ("anchor", "positive") if role in row]
        texts += [joined([cell], "negative") for cell in row.get("negative", ())]
        return texts, text_of(row["score"][0]) if "score" in row else ""

    def outputs(self, network: Network, batch: Batch) -> Tensor:
        return network.embeddings(batch)

    def coupled_loss(self, outputs: Tensor, examples: list[Example]) -> Tensor:
        vectors = F.normalize(outputs, dim=-1).unflatten(0, (len(examples), -1))
        with torch.autocast(outputs.device.type, enabled=False):
            if self.scored:
                scores = torch.tensor([float(e.label) for e in examples], device=outputs.device)
                return _cosent(vectors, scores) * len(examples)
            similar = SCALE * vectors[:, 0] @ vectors[:, 1:].flatten(0, 1).T
        right = torch.arange(len(examples), device=outputs.device) * (vectors.shape[1] - 1)
        repeated = torch.from_numpy(self._false_negatives(examples)).to(outputs.device)
        return F.cross_entropy(similar.masked_fill(repeated, -torch.inf), right, reduction="sum")

    def _false_negatives(self, examples: list[Example]) -> np.ndarray:
        """[anchors, candidates]: the anchor's own text, and a positive of any copy of it."""
        texts = np.array([example.hashes for example in examples], np.uint64)
        candidates = texts[:, 1:].ravel()
        found = texts[:, :1] == candidates
        answers = texts[:, 1:2] == candidates
        for anchor in np.unique(texts[:, 0]):
            copies = texts[:, 0] == anchor
            found[copies] |= answers[copies].any(0)
        found[np.arange(len(texts)), np.arange(len(texts)) * (texts.shape[1] - 1)] = False
        return found

    def loss(self, network: Network, batch: Batch) -> Tensor:
        return self.coupled_loss(self.outputs(network, batch), batch.examples)

    def probe(self, network: Network, batch: Batch) -> Tensor:
        vectors = F.normalize(self.outputs(network, batch), dim=-1).flatten()
        return (vectors * torch.arange(len(vectors), device=vectors.device).cos()).sum()

    def evaluate(self, predict_batches: PredictBatches, examples: Examples) -> Evaluation:
        """Each distinct text of each side is embedded once."""
        rows = examples.take(range(len(examples)))
        further = self.corpus.take(range(len(self.corpus))) if self.corpus else []
        queries = {row.hashes[0]: row.segments()[0] for row in rows}
        passages = {
            text: segment
            for row, first in [*((row, 1) for row in rows), *((row, 0) for row in further)]
            for text, segment in zip(row.hashes[first:], row.segments()[first:], strict=True)
        }
        vectors = predict_batches(self.outputs, [*queries.values(), *passages.values()])
        vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        query_at = {text: index for index, text in enumerate(queries)}
        passage_at = {text: index for index, text in enumerate(passages)}
        places = np.array([
            [query_at[row.hashes[0]], *(len(queries) + passage_at[t] for t in row.hashes[1:])]
            for row in rows
        ])  # fmt: skip
        if self.scored:
            cosines = (vectors[places[:, 0]] * vectors[places[:, 1]]).sum(1)
            scores = metrics.correlations(examples.labels, cosines)
        else:
            relevant = defaultdict(set)
            for row in rows:
                relevant[row.hashes[0]].add(passage_at[row.hashes[1]])
            sides = vectors[: len(queries)], vectors[len(queries) :]
            own = [passage_at.get(text) for text in queries]
            scores = metrics.retrieval(*sides, [relevant[text] for text in queries], own)
        order, loss = permutation(len(rows), "evaluation"), 0.0
        for group in np.split(order, range(EVALUATION_GROUP, len(rows), EVALUATION_GROUP)):
            outputs = torch.from_numpy(vectors[places[group].ravel()])
            loss += self.coupled_loss(outputs, [rows[index] for index in group]).item()
        return Evaluation(scores | {"loss": loss / len(rows)})

    def describe(self, example: Example) -> dict[str, Any]:
        roles = ["anchor", "positive", *["negative"] * len(self._roles.get("negative", ()))]
        texts = [
            self._tokenizer.decode(segment.tokens.tolist(), clean_up_tokenization_spaces=False)
            for segment in segments_of([example])
        ]
        pieces = []
        for role, text in zip(roles, texts, strict=True):
            pieces += [(f"{role}: ", False), (text, role == "positive" and not self.scored)]
            pieces += [("\n", False)]
        supervised = f"{example.label:g}" if self.scored else texts[1]
        return {"text": "\n".join(texts), "supervised": supervised, "pieces": pieces[:-1]}


def _cosent(vectors: Tensor, scores: Tensor) -> Tensor:
    """CoSENT: a pair with a higher score should have a higher cosine, on any scale of scores."""
    cosines = SCALE * (vectors[:, 0] * vectors[:, 1]).sum(-1)
    wrong_way = (cosines[:, None] - cosines)[scores[:, None] < scores]
    return torch.cat([cosines.new_zeros(1), wrong_way]).logsumexp(0)
