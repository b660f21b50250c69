"""Token classification, such as named entity recognition or part-of-speech tagging."""

from __future__ import annotations

import itertools
import json
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from tunewell.console import warn
from tunewell.data import originals
from tunewell.data.columns import Roles, Shape
from tunewell.data.encoding import Cells, EncodedChunk, EncodedRow, Encoding, parse_rows, text_hash
from tunewell.data.examples import Example, Examples
from tunewell.data.labels import label_cells
from tunewell.data.rows import (
    BadRow,
    Chunk,
    TooLong,
)
from tunewell.errors import Refused, plural
from tunewell.job.defaults import by_rows
from tunewell.job.schema import Job
from tunewell.metrics import entities
from tunewell.metrics.entities import OUTSIDE, Scheme, Sentence
from tunewell.metrics.evaluation import Baseline, Evaluation
from tunewell.metrics.row_scores import RowScores
from tunewell.models.heads import TAGGER
from tunewell.tasks import distillation
from tunewell.tasks.base import NO_DATA, Reading, Task, TaskData
from tunewell.tasks.classify import calibration
from tunewell.tasks.detect.tag import TagDetector
from tunewell.tasks.tag import word_parts, words
from tunewell.tasks.tag.rows import TaggedText, TaggedTextReader, read_input
from tunewell.tasks.tag.word_parts import Cuts

if TYPE_CHECKING:
    from torch import Tensor

    from tunewell.models.batch import Batch
    from tunewell.models.network import Network
    from tunewell.models.spec import ModelSpec
    from tunewell.tasks.running import PredictBatches

BASELINE_EXAMPLES = 20_000  # The baseline looks words up in this many training examples.
IGNORED = -100  # The class of a token that has no loss, as in torch.


class Tag(Task):
    """Learns a tag for each word, at the word's first token.

    A long text is read in overlapping windows, each of which is an example. If entities in the
    training rows often begin or end within a word, every token learns a tag.
    """

    head = TAGGER
    shapes = (Shape(("text", "spans")), Shape(("tokens", "tags")))
    detector = TagDetector()
    keys = ("train.label_smoothing", "distill")
    token_fields: ClassVar = {
        "word": np.int32,  # At a word's first token, its number in the example. Elsewhere -1.
        "start": np.int32,  # The token's first character in the row's text.
        "end": np.int32,  # The end of the token's word.
        "tag": np.uint64,  # A hash, since the classes are known only once all rows are read.
        "is_cut": np.uint8,  # Whether an entity begins or ends just before it, within a word.
    }

    def __init__(self, spec: ModelSpec, job: Job, roles: Roles, data: TaskData = NO_DATA) -> None:
        super().__init__(spec, job, roles, data)
        self._prefix_ids = spec.vocabulary.prefix_ids
        self._suffix_ids = spec.vocabulary.suffix_ids
        self._room = self.max_length - len(self._prefix_ids) - len(self._suffix_ids)
        if self._room < 1:
            raise Refused("data.max_length leaves no room for text. Raise it.")
        self._reader = TaggedTextReader(roles, may_lack_tags=job.distill is not None)
        if data.train is not None and self._has_many_cuts(data.train):
            self.targets = replace(self.targets, settings={"splits_words": True})

    def _has_many_cuts(self, train: Examples) -> bool:
        """Return whether entities begin or end within a word often enough to learn that."""
        fields = train.cache.fields
        if not fields["is_cut"].any():
            return False
        return word_parts.are_common(fields, self.targets.names, self._scheme)

    @classmethod
    def configure(cls, job: Job, spec: ModelSpec, roles: Roles) -> None:
        if not spec.tokenizer.is_fast:
            raise Refused(
                f"model: the tokenizer of {spec.source.name} can't tell which characters a token "
                "stands for. Choose a model that has a tokenizer.json."
            )
        words.add_leading_space(spec.tokenizer)
        # Some tokenizers make a token of the space before a word. Word lists are then tagged at
        # that token, and texts at the next one. The config records which of the two the model has
        # learned, so that it later reads both kinds of rows in that way.
        if _spaces_open_words(spec) is None and {"tags", "spans"} & set(roles):
            spec.config.spaces_open_words = "tags" in roles

    def default_epochs(self, rows: int) -> int:
        return by_rows(rows, {500: 20, 2000: 8, 50_000: 3}, 2)

    def cache_key(self) -> dict[str, Any]:
        return super().cache_key() | {
            "distill": self.job.distill is not None,
            "spaces_open_words": _spaces_open_words(self.spec),
        }

    def encode_chunk(self, chunk: Chunk) -> EncodedChunk:
        rows, faults = parse_rows(chunk, self.roles, lambda cells: self._reader.read(cells, chunk))
        examples = []
        for (position, row), found in zip(rows.items(), self._find_words(rows), strict=True):
            if not (found.first_tokens >= 0).any():
                faults[position] = BadRow("the text gives no tokens", "Fill it in")
            elif len(found.tokens) > self._room and not self.truncates:
                faults[position] = TooLong(f"the row has more than {self.max_length:,} tokens")
            else:
                if row.spans is not None:
                    row.tags, remarks = word_parts.tags_of_spans(row.text, row.spans, found)
                    row.remarks += remarks
                examples += self._examples(position, row, found)
                for remark in row.remarks:
                    chunk.remark(position, remark)
        return EncodedChunk.of(examples, faults, self.field_types)

    def _find_words(self, rows: dict[int, TaggedText]) -> list[words.Words]:
        """Tokenize the rows in one call, and locate the words of each among its tokens."""
        if not rows:
            return []
        texts = [row.text for row in rows.values()]
        encoded = self.tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True)
        tokenized = zip(rows.values(), encoded["input_ids"], encoded["offset_mapping"], strict=True)
        learned = _spaces_open_words(self.spec)
        return [
            words.in_list(row.words, ids, offsets, learned is not False)
            if row.words
            else words.in_text(row.text, ids, offsets, learned is True)
            for row, ids, offsets in tokenized
        ]

    def _examples(self, position: int, row: TaggedText, found: words.Words) -> list[EncodedRow]:
        """Build one example for each window of a row. `position` is the row's in its chunk."""
        examples = []
        further = word_parts.FurtherTokens.of(found, row.tags)
        word_tags = word_parts.tags_of_words(found, row.tags) if row.tags else []
        for token_span, word_span in words.windows(found, self._room):
            tokens = [*self._prefix_ids, *found.tokens[token_span], *self._suffix_ids]
            shift = len(self._prefix_ids) - token_span.start  # from the text's tokens to `tokens`
            fields: dict[str, np.ndarray] = {
                name: np.zeros(len(tokens), kind) for name, kind in self.field_types.items()
            }

            # Mark the first token of each word. A word may have no token at all.
            starts = found.starts[word_span]
            ends = found.ends[word_span]
            first_tokens = found.first_tokens[word_span]
            numbers = np.flatnonzero(first_tokens >= 0)
            places = first_tokens[numbers] + shift
            fields["word"][:] = -1
            fields["word"][places] = numbers
            fields["start"][places] = starts[numbers]
            fields["end"][places] = ends[numbers]

            # Mark the words' further tokens, at which an entity may begin or end too.
            inner = further.within(int(starts[0]), int(ends[-1]), token_span.stop)
            inner_places = inner.tokens + shift
            fields["start"][inner_places] = inner.starts
            fields["end"][inner_places] = inner.ends

            own_words = [row.text[start:end] for start, end in zip(starts, ends, strict=True)]
            example = EncodedRow(position, [Encoding(tokens, fields)], text_hash(repr(own_words)))
            example.num_targets = len(numbers)
            tags = word_tags[word_span]
            if tags:
                fields["tag"][places] = [text_hash(tags[number]) for number in numbers]
                fields["tag"][inner_places] = list(map(text_hash, inner.tags))
                fields["is_cut"][inner_places] = inner.are_cuts
                used = {*tags, *inner.tags[inner.are_cuts]}
                example.label = label_cells.list_text(sorted(used))
            example.reference = json.dumps([own_words, tags])
            examples.append(example)
        return examples

    def check_data(self, train: Examples) -> None:
        """Warn if entities begin or end within a word too rarely for the model to learn that."""
        cuts = int(np.count_nonzero(train.cache.fields["is_cut"]))
        if cuts and not self.targets.settings.get("splits_words", False):
            warn(
                f"Entities begin or end within a word in only {plural(cuts, 'place')}, so the "
                "model learns whole words, each with the tag of its first entity. To learn parts "
                f"of words, it needs them in {word_parts.MIN_SHARE_OF_CUTS:.0%} of a label's "
                "entities."
            )

    @cached_property
    def _scheme(self) -> Scheme:
        """The tagging scheme, such as BIO, that the names of the classes follow."""
        return Scheme(self.targets.names)

    @cached_property
    def _class_by_hash(self) -> dict[int, int]:
        """The class of each hash that the token field `tag` may hold."""
        return {text_hash(tag): number for tag, number in self.targets.class_by_tag.items()}

    def _classes(self, example: Example) -> np.ndarray:
        """Return the class to learn at each token, or `IGNORED`, as [tokens]."""
        hashes = example.fields["tag"].tolist()
        classes = np.array([self._class_by_hash.get(each, IGNORED) for each in hashes])
        if self.targets.settings.get("splits_words", False):
            return classes
        return word_parts.widened(classes, example, self.targets.class_by_tag.get(OUTSIDE))

    def _true_cuts(self, example: Example) -> Cuts:
        """Return the places where the example's true entities begin or end within a word."""
        places = np.flatnonzero(example.fields["is_cut"]).tolist()
        classes = [self._class_by_hash[int(example.fields["tag"][place])] for place in places]
        tags = [self.targets.names[index] for index in classes]
        return word_parts.cuts_at(example, dict(zip(places, tags, strict=True)))

    def _predicted_tags(self, example: Example, logits: np.ndarray) -> dict[int, str]:
        """Map each token that begins a word, or a part of one, to its predicted tag, in order."""
        names = self.targets.names
        places = np.flatnonzero(example.fields["word"] >= 0)
        classes = logits[places].argmax(1)
        tags = {place: names[index] for place, index in zip(places.tolist(), classes, strict=True)}
        if self.targets.settings.get("splits_words", False):
            return word_parts.with_predicted_cuts(tags, example, logits, names, self._scheme)
        return tags

    def loss(self, network: Network, batch: Batch) -> Tensor:
        import torch.nn.functional as F

        logits = network.logits(batch)  # [tokens, classes]
        classes = batch.to_tensor(np.concatenate(list(map(self._classes, batch.examples))))
        smoothing = self.job.train.label_smoothing or 0.0
        loss = F.cross_entropy(logits, classes, reduction="sum", label_smoothing=smoothing)
        if not distillation.has_teacher(batch):
            return loss
        is_first = np.concatenate([example.fields["word"] >= 0 for example in batch.examples])
        word_logits = logits.index_select(0, batch.to_tensor(np.flatnonzero(is_first)))
        return distillation.mix_classes(self.job, "single", loss, word_logits, batch)

    @property
    def metrics(self) -> Mapping[str, bool]:
        return {"f1": True, "precision": True, "recall": True, "accuracy": True, "loss": False}

    def evaluate(self, predict_batches: PredictBatches, examples: Examples) -> Evaluation:
        windows = examples.all()
        predicted = []
        predicted_cuts = []
        losses = []
        for example, logits in zip(windows, predict_batches(self.outputs, windows), strict=True):
            classes = self._classes(example)
            places = np.flatnonzero(classes >= 0)
            losses.append(calibration.losses(logits[places], classes[places], "single").sum())
            tags = self._predicted_tags(example, logits)
            numbers = example.fields["word"].tolist()
            predicted.append({numbers[at]: tag for at, tag in tags.items() if numbers[at] >= 0})
            cuts = {at: tag for at, tag in tags.items() if numbers[at] < 0}
            predicted_cuts.append(word_parts.cuts_at(example, cuts))
        evaluation = self._score_tags(examples, predicted, predicted_cuts)
        loss = RowScores.of("mean", values=np.array(losses), weights=examples.num_targets)
        evaluation.scores["loss"] = loss.score()
        evaluation.row_scores["loss"] = loss
        return evaluation

    def _score_tags(
        self, examples: Examples, predicted: list[dict[int, str]], predicted_cuts: list[Cuts]
    ) -> Evaluation:
        """Compute the entity metrics, given each example's predictions by the word's number.

        The windows of a row are joined again. A word is divided wherever the truth or the model
        cuts it.
        """
        sentences = []
        rows = examples.column("rows")
        windows = examples.all()
        for _, group in itertools.groupby(range(len(examples)), rows.__getitem__):
            positions = list(group)
            all_words: list[str] = []
            true: list[str] = []
            guessed: list[str | None] = []
            true_cuts: Cuts = {}
            guessed_cuts: Cuts = {}
            for position in positions:
                own_words, own_tags = self._words_and_tags(examples, position)
                for number, cuts in self._true_cuts(windows[position]).items():
                    true_cuts[len(all_words) + number] = cuts
                for number, cuts in predicted_cuts[position].items():
                    guessed_cuts[len(all_words) + number] = cuts
                all_words += own_words
                true += own_tags
                guessed += map(predicted[position].get, range(len(own_words)))
            filled = self._scheme.fill_gaps(guessed)
            parts, (true, filled) = word_parts.divide(
                all_words, [(true, true_cuts), (filled, guessed_cuts)], self._scheme
            )
            sentences.append(Sentence(positions[0], parts, true, filled))
        return entities.evaluate(sentences, self._scheme)

    def _words_and_tags(self, examples: Examples, position: int) -> tuple[list[str], list[str]]:
        """Return the words of the example at `position`, and the true tag of each."""
        own_words, tags = json.loads(examples.reference(position))
        return own_words, [self.targets.names[self.targets.class_by_tag[tag]] for tag in tags]

    def baseline(self, train: Examples, examples: Examples) -> Baseline | None:
        """Score a tagger that gives each word its most frequent tag in the training rows."""
        if self.metric.name == "loss":
            return None
        seen: dict[str, list[str]] = {}
        for position in range(min(len(train), BASELINE_EXAMPLES)):
            for word, tag in zip(*self._words_and_tags(train, position), strict=True):
                seen.setdefault(word, []).append(tag)
        usual = {word: max(sorted(set(tags)), key=tags.count) for word, tags in seen.items()}
        predicted = []
        for position in range(len(examples)):
            own_words, _ = json.loads(examples.reference(position))
            predicted.append(dict(enumerate(usual.get(word, OUTSIDE) for word in own_words)))
        score = self.metric.score_of(self._score_tags(examples, predicted, [{}] * len(examples)))
        return Baseline("Looking each word up in the training rows", score)

    def predict_row(self, cells: Cells, reading: Reading) -> dict[str, Any]:
        """Return a row's entities, and for a list of words also the tag of each."""
        row = read_input(cells)
        found = self._tags_by_extent(reading)
        extents = list(found)
        if row.words:  # Every listed word needs a tag, even one that gave no token.
            starts, ends = words.extents_of(row.words)
            extents = list(zip(starts.tolist(), ends.tolist(), strict=True))
        tags = self._scheme.fill_gaps([found[at][0] if at in found else None for at in extents])
        result = []
        for first, last, label in self._scheme.entities(tags):
            start = extents[first][0]
            end = extents[last - 1][1]
            confidence = np.mean([found[at][1] for at in extents[first:last] if at in found])
            result.append({
                "label": label, "text": row.text[start:end], "start": start, "end": end,
                "confidence": round(float(confidence), 6),
            })  # fmt: skip
        return {"entities": result, "tags": tags} if row.words else {"entities": result}

    def _tags_by_extent(self, reading: Reading) -> dict[tuple[int, int], tuple[str, float]]:
        """Map the start and end of each word, or part of one, to its tag and the confidence."""
        found = {}
        for example, logits in reading:
            tags = self._predicted_tags(example, logits.float().numpy())
            places = list(tags)
            starts = example.fields["start"][places]
            ends = example.fields["end"][places].copy()
            ends[:-1] = np.minimum(ends[:-1], starts[1:])  # A part ends where the next begins.
            confidences = logits[places].softmax(-1).amax(-1).tolist()
            for start, end, tag, confidence in zip(
                starts.tolist(), ends.tolist(), tags.values(), confidences, strict=True
            ):
                found[start, end] = (tag, confidence)
        return found

    def input_text(self, examples: Examples, position: int) -> str:
        cells = originals.cells_of(examples, position)
        if cells:
            return read_input(cells).text
        return " ".join(json.loads(examples.reference(position))[0])

    def describe(self, example: Example) -> dict[str, Any]:
        text = self._decode(example.tokens)
        classes = self._classes(example)
        is_cut = (example.fields["is_cut"] > 0) & self.targets.settings.get("splits_words", False)
        places = np.flatnonzero((example.fields["word"] >= 0) | is_cut)
        edges = [*places, len(example) - len(self._suffix_ids)]
        # A token that continues a word decodes correctly only after the tokens before it.
        lengths = [len(self._decode(example.tokens[:edge])) for edge in edges]
        own_words = [text[start:end].strip() for start, end in itertools.pairwise(lengths)]
        tags = [self.targets.names[index] for index in classes[places] if index >= 0]
        supervised = entities.show(set(self._scheme.entities(tags)), own_words)
        return {"text": text, "supervised": supervised or "no entity", "pieces": [(text, False)]}

    def teacher_outputs(
        self, teacher: Task, predict_batches: PredictBatches, own: Examples, theirs: Examples
    ) -> list[np.ndarray]:
        """Return the teacher's logits for each example's words, as [words, classes].

        The teacher may tokenize a text differently, so words are matched by their characters.
        """
        windows = theirs.all()
        by_row: dict[int, list[tuple[np.ndarray, np.ndarray]]] = {}
        outputs = predict_batches(teacher.outputs, windows)
        for row, window, logits in zip(
            theirs.column("rows").tolist(), windows, outputs, strict=True
        ):
            places = np.flatnonzero(window.fields["word"] >= 0)
            by_row.setdefault(row, []).append((window.fields["start"][places], logits[places]))
        results = []
        for row, example in zip(own.column("rows").tolist(), own.all(), strict=True):
            starts, logits = map(np.concatenate, zip(*by_row[row], strict=True))
            own_starts = example.fields["start"][example.fields["word"] >= 0]
            nearest = (np.searchsorted(starts, own_starts, side="right") - 1).clip(min=0)
            results.append(logits[nearest])
        return results


def _spaces_open_words(spec: ModelSpec) -> bool | None:
    """Return whether the model tags a word at the lone space before it, or None if unknown."""
    return getattr(spec.config, "spaces_open_words", None)
