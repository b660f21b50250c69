"""Extractive question answering: find the span of a context that answers a question."""

from __future__ import annotations

import ast
import itertools
import json
import re
import string
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from tunewell.console import say, warn
from tunewell.data import columns, originals
from tunewell.data.columns import Header, Roles, Shape
from tunewell.data.encoding import Cells, EncodedChunk, EncodedRow, Encoding, parse_rows, text_hash
from tunewell.data.examples import Example, Examples
from tunewell.data.labels import label_cells, offsets
from tunewell.data.rows import BadRow, Chunk, Remark, TooLong, as_text, folded, joined
from tunewell.errors import Refused, quoted
from tunewell.job.defaults import by_rows
from tunewell.job.schema import Job
from tunewell.metrics.evaluation import Baseline, Cases, Evaluation
from tunewell.metrics.row_scores import RowScores
from tunewell.models.heads.question_answering import QUESTION_ANSWERER
from tunewell.tasks.base import NO_DATA, Reading, Task, TaskData
from tunewell.tasks.detect.base import ColumnDetector

if TYPE_CHECKING:
    from torch import Tensor

    from tunewell.models.batch import Batch
    from tunewell.models.network import Network
    from tunewell.models.spec import ModelSpec
    from tunewell.tasks.base import PredictBatches

# These are BERT's settings for SQuAD, which most published models follow.
OVERLAP = 128  # tokens that neighbouring windows share
MAX_ANSWER_TOKENS = 30  # raised if over 1% of the training answers are longer

MAX_DRIFT = 20  # characters by which an `answer_start` may miss one of several occurrences
IMPOSSIBLE = "is_impossible"  # SQuAD 2.0's column that marks a question without an answer

# Bits of the token field `target`.
FIRST = 1
LAST = 2

_PARTLY_LEARNED = Remark(
    "no window holds the whole answer, so only a part of it is learned", "Raise data.max_length"
)
_MOVED = Remark(
    "answer_start is wrong, so the answer is taken from the nearest place where the context has it",
    "Count characters from 0",
)
_BLANK = Remark(
    "the answer is missing or blank, which is taken to mean that the context has none",
    "Write [] where that is meant",
)
_NOT_IN_CONTEXT = Remark(
    "the context has none of the answers, so no prediction can match them exactly",
    "Copy them from there",
)
_QUESTION_CUT = Remark(
    "the end of the question is cut off, to leave room in the window for the context",
    "Shorten the question, or raise data.max_length",
)


class Answer(NamedTuple):
    """A true answer, with its place in characters of the context."""

    text: str
    start: int
    end: int


class Question(NamedTuple):
    """A parsed row. It has no `answers` if it is unanswerable, or is only being predicted."""

    text: str
    context: str
    answers: list[str]
    taught: Answer | None  # the one answer that is learned, and that the loss is computed on
    remarks: list[Remark]


class Prediction(NamedTuple):
    """The model's answer, in characters of the context. It is empty if the model abstains."""

    window: int  # the index, among the question's windows, of the one that gave the answer
    start: int
    end: int
    confidence: float


class QaDetector(ColumnDetector):
    """Finds the columns of SQuAD and of the data sets that follow it."""

    def fits(self, roles: Roles) -> bool:
        # The answers have one column, or one for their texts and one for their starts.
        return super().fits(roles) and len(roles["answers"]) <= 2

    def guess_roles(self, header: Header) -> Roles:
        roles = _named_roles(header)
        if header.task_is_given:
            return roles if self.fits(roles) else super().guess_roles(header)
        # An answer without its place may as well be meant for a language model to write.
        return roles if "answers" in header.given or _has_places(header, roles) else {}

    def guess_for_encoder(self, header: Header) -> Roles:
        roles = _named_roles(header)
        is_labelled = header.first(columns.LABELS)
        return roles if self.fits(roles) and not is_labelled and _has_spans(header, roles) else {}

    def wins(self, header: Header, roles: Roles, rivals: Mapping[str, Roles]) -> bool:
        return _has_places(header, roles)

    def can_split(self, roles: Roles) -> bool:
        return True


def _named_roles(header: Header) -> Roles:
    """Complete the job's roles with the columns that have the usual names."""

    def first(*names: str) -> list[str]:
        # Unlike `Header.first`, this also finds a column whose own name has a dot.
        return [name for name in names if name in header.free][:1]

    context = first("context", "passage", "paragraph", "document", "text")
    starts = first("answer_start", "answers.answer_start", "answer.answer_start", "answer_starts")
    texts = first("answers", "answer", "answer_text", "answers.text", "answer.text")
    if starts and not texts and context != ["text"]:
        texts = first("text")
    named = {
        "question": first("question", "query"),
        "context": context,
        "answers": texts + starts if texts and not header.holds_objects(texts) else texts,
    }
    return columns.without_empty(named) | header.given


def _has_places(header: Header, roles: Roles) -> bool:
    """Return whether the answers in a file's first rows come with an `answer_start`."""
    names = roles.get("answers", [])
    cells = [cell for name in names for cell in header.sample.cells(name)]
    return len(names) == 2 or any("answer_start" in str(cell) for cell in cells)


def _has_spans(header: Header, roles: Roles) -> bool:
    """Return whether the answers in a file's first rows are mostly parts of their contexts."""
    parse = partial(parse_question, needs_place=False)
    questions, _ = parse_rows(header.sample, roles, parse)
    answered = [question for question in questions.values() if question.answers]
    spans = [question.taught.text for question in answered if question.taught]
    # A few answers that keep coming back, such as "no" or "B", are classes that occur by chance.
    are_varied = len(set(spans)) > min(5, len(spans) / 2)
    return are_varied and len(spans) > len(answered) / 2


class Qa(Task):
    """Learns the first and the last token of each question's answer.

    A long context is read in overlapping windows, and each window is an example. A window without
    the answer learns to point at its first token, as in BERT.
    """

    head = QUESTION_ANSWERER
    shapes = (Shape(("question", "context", "answers")),)
    detector = QaDetector()
    keys = ("eval.abstain",)
    scores_whole_rows = True
    # `start` and `end` are a token's characters in the context. Both are 0 for a token at which no
    # answer can begin or end: one of the question, a special token, or white space.
    token_fields: ClassVar = {"start": np.int32, "end": np.int32, "target": np.uint8}

    def __init__(self, spec: ModelSpec, job: Job, roles: Roles, data: TaskData = NO_DATA) -> None:
        super().__init__(spec, job, roles, data)
        # Only a saved model has targets while its rows are read. It is scored, and not trained.
        self._needs_places = data.targets is None
        is_ignored = IMPOSSIBLE in map(folded, job.data.ignore_columns or ())
        has_header = not all(map(str.isdecimal, self.wanted))
        self._marks = [IMPOSSIBLE] if "answers" in roles and has_header and not is_ignored else []
        self.wanted = [*self.wanted, *self._marks]

        # A saved model brings these settings in its targets. Training derives them from its rows.
        settings = {"abstains": False, "max_answer_tokens": MAX_ANSWER_TOKENS}
        settings |= self.targets.settings
        if data.train is not None:
            lengths = _answer_lengths(data.train)
            long_answer = int(np.percentile(lengths, 99, method="higher"))
            settings = {
                "abstains": bool((lengths == 0).any()),
                "max_answer_tokens": max(MAX_ANSWER_TOKENS, long_answer),
                "window_length": self.max_length,
            }
        if job.eval.abstain is not None:
            settings["abstains"] = job.eval.abstain
        self.targets = replace(self.targets, settings=settings)

    @classmethod
    def configure(cls, job: Job, spec: ModelSpec, roles: Roles) -> None:
        if not spec.tokenizer.is_fast:
            raise Refused(
                f"model: the tokenizer of {spec.source.name} can't tell which characters a token "
                "stands for. Choose a model that has a tokenizer.json."
            )
        if (job.data.max_length or 0) < spec.tokenizer.num_special_tokens_to_add(pair=True) + 2:
            raise Refused(
                "data.max_length leaves no room for a question and its context. Raise it."
            )

    def default_epochs(self, rows: int) -> int:
        return by_rows(rows, {500: 8, 5000: 3}, 2)

    def cache_key(self) -> dict[str, Any]:
        return super().cache_key() | {"needs_places": self._needs_places, "marks": self._marks}

    def check_data(self, train: Examples) -> None:
        lengths = _answer_lengths(train)
        unanswered = int((lengths == 0).sum())
        if unanswered == len(lengths):
            raise Refused(
                "data.train: no question has an answer, so the model could only learn to abstain. "
                "Train on rows with answers, or name their column in data.columns.answers."
            )
        if unanswered:
            verb = "has" if unanswered == 1 else "have"
            outcome = "so the model may abstain"
            if not self.targets.settings["abstains"]:
                outcome = "but eval.abstain=false makes the model always give one"
            say(f"{unanswered:,} of {len(lengths):,} questions {verb} no answer, {outcome}.")

    def encode_chunk(self, chunk: Chunk) -> EncodedChunk:
        parse = partial(
            parse_question,
            needs_place=self._needs_places,
            allows_blank=bool(self.job.eval.abstain),
        )
        questions, faults = parse_rows(chunk, self.roles | {IMPOSSIBLE: self._marks}, parse)
        examples = []
        if questions:
            pairs = [(question.text, question.context) for question in questions.values()]
            encoded = self.tokenizer(pairs, verbose=False)
            for (position, question), pair in zip(
                questions.items(), encoded.encodings, strict=True
            ):
                try:
                    examples += self._encode_windows(position, question, pair)
                except BadRow as fault:
                    faults[position] = fault
                    continue
                for remark in question.remarks:
                    chunk.remark(position, remark)
        return EncodedChunk.of(examples, faults, self.field_types)

    def _encode_windows(self, position: int, question: Question, pair: Any) -> list[EncodedRow]:
        """Build an example for each window. `pair` is the tokenizer's untruncated encoding."""
        if len(pair.ids) > self.max_length and not self.truncates:
            raise TooLong(f"the row has more than {self.max_length:,} tokens")
        tokens = np.array(pair.ids)
        token_types = np.array(pair.type_ids)
        sides = np.array(pair.sequence_ids, float)  # 0: question, 1: context, NaN: special token
        in_context = np.flatnonzero(sides == 1)
        starts, ends = _token_characters(question.context, pair.offsets, in_context)
        if not ends.any():
            raise BadRow("the context gives no tokens", "Fill it in")

        # Every window repeats the frame: the special tokens and the question.
        in_question = np.flatnonzero(sides == 0)
        special = np.flatnonzero(np.isnan(sides))
        room = self.max_length - len(special)
        kept_question = in_question[: max(room // 2, room - len(in_context))]
        frame = np.concatenate([special, kept_question])
        windows = [in_context[part] for part in split(len(in_context), room - len(kept_question))]

        taught = np.empty(0, int)
        if answer := question.taught:
            taught = np.flatnonzero((ends > answer.start) & (starts < answer.end))
            if not len(taught) and self._needs_places:
                cause = f"the answer {quoted(answer.text)} gives no tokens"
                raise BadRow(cause, "Correct it, or choose another model")
        held = [taught[(taught >= window[0]) & (taught <= window[-1])] for window in windows]
        most_held = max(map(len, held))
        if most_held < len(taught):
            question.remarks.append(_PARTLY_LEARNED)

        examples = []
        for window, answer_tokens in zip(windows, held, strict=True):
            target = np.zeros(len(tokens), np.uint8)
            if len(answer_tokens) == most_held > 0:
                target[answer_tokens[0]] |= FIRST
                target[answer_tokens[-1]] |= LAST
            places = np.sort(np.concatenate([frame, window]))
            fields = {
                "token_type_ids": token_types[places],
                "start": starts[places],
                "end": ends[places],
                "target": target[places],
            }
            text = question.context[_offset(fields) : fields["end"].max()]
            example = EncodedRow(
                position,
                [Encoding(tokens[places], fields)],
                input_hash=text_hash(repr((question.text, text))),
                segment_hashes=[text_hash(question.context)],
                reference=json.dumps([question.text, text, question.answers]),
            )
            examples.append(example)
        examples[0].lost_tokens = len(in_question) - len(kept_question)
        if examples[0].lost_tokens:
            question.remarks.append(_QUESTION_CUT)
        return examples

    def input_identities(self, examples: Examples) -> np.ndarray:
        """Keep all questions about one context on the same side of a holdout."""
        return examples.hashes_of_segment(0)

    def loss(self, network: Network, batch: Batch) -> Tensor:
        import torch
        import torch.nn.functional as F

        # Unlike in transformers, padding takes no part in the softmax. Otherwise a window's loss
        # would depend on the others in its micro-batch.
        logits = self.outputs(network, batch)  # [windows, longest, 2]
        logits = logits.masked_fill(~batch.attention_mask[..., None], -torch.inf)
        targets = batch.to_tensor(np.array([_targets(window) for window in batch.examples]))
        return F.cross_entropy(logits, targets, reduction="sum") / 2

    @property
    def metrics(self) -> Mapping[str, bool]:
        return {"f1": True, "exact_match": True, "loss": False}

    def evaluate(self, predict_batches: PredictBatches, examples: Examples) -> Evaluation:
        windows = examples.all()
        logits = predict_batches(self.outputs, windows)  # [windows, longest, 2]
        answers = []
        confidences = []
        for positions in _by_question(examples):
            found = self._best_answer(
                [(windows[position], logits[position]) for position in positions]
            )
            position = positions[found.window]
            _, text, _ = json.loads(examples.reference(position))
            offset = _offset(windows[position].fields)
            answers.append(text[found.start - offset : found.end - offset] if found.end else "")
            confidences.append(found.confidence)
        evaluation = _score(examples, answers, confidences)

        losses = []
        for window, output in zip(windows, logits, strict=True):
            log_probs = _log_softmax(output[: len(window)])
            losses.append(-log_probs[_targets(window), [0, 1]].mean())
        loss = RowScores.of("mean", values=np.array(losses))
        evaluation.row_scores["loss"] = loss
        evaluation.scores["loss"] = loss.score()
        evaluation.findings = self._findings(evaluation.references)
        if self.data.train is None:  # Only a run has a verdict that shows the findings.
            for finding in evaluation.findings:
                warn(finding)
        return evaluation

    def _findings(self, truths: Sequence[list[str]]) -> list[str]:
        """Say how questions without an answer distort the scores, given each one's true answers."""
        unanswered = sum(not answers for answers in truths)
        findings = []
        if unanswered == len(truths):
            findings.append(
                "No question has an answer, so the scores only tell how often the model abstains. "
                "If the answers are withheld, use predict."
            )
        if unanswered and not self.targets.settings["abstains"]:
            findings.append(
                f"The model always gives an answer, and {unanswered:,} of the {len(truths):,} "
                "questions can't be answered. Train it on such questions, or set "
                "eval.abstain=true if it already was."
            )
        return findings

    def baseline(self, train: Examples, examples: Examples) -> Baseline | None:
        if self.metric.name == "loss":
            return None
        sentences = []
        for positions in _by_question(examples):
            references = [json.loads(examples.reference(position)) for position in positions]
            texts = [text for _, text, _ in references]
            sentences.append(_closest_sentence(references[0][0], texts))
        methods = {
            "Answering with the sentence that is most like the question": sentences,
            "Never answering": [""] * len(sentences),
        }
        baselines = [
            Baseline(method, self.metric.score_of(_score(examples, answers, [1.0] * len(answers))))
            for method, answers in methods.items()
        ]
        return max(baselines, key=lambda baseline: baseline.score)

    def predict_row(self, cells: Cells, reading: Reading) -> dict[str, Any]:
        found = self._best_answer([(window, logits.float().numpy()) for window, logits in reading])
        confidence = round(found.confidence, 6)
        if not found.end:
            return {"text": "", "start": None, "end": None, "confidence": confidence}
        text = joined(cells["context"], "context")[found.start : found.end]
        return {"text": text, "start": found.start, "end": found.end, "confidence": confidence}

    def _best_answer(self, windows: list[tuple[Example, np.ndarray]]) -> Prediction:
        settings = self.targets.settings
        return best_answer(windows, settings["max_answer_tokens"], settings["abstains"])

    def input_text(self, examples: Examples, position: int) -> str:
        """Show the question first, since a table of mistakes may cut the context short."""
        question, context, _ = json.loads(examples.reference(position))
        if cells := originals.cells_of(examples, position):
            context = joined(cells["context"], "context")
        return f"{question}\n\n{context}"

    def describe(self, example: Example) -> dict[str, Any]:
        text = self._decode(example.tokens)
        supervised = "no answer"
        if example.fields["target"].any():
            first, last = _targets(example)
            supervised = self._decode(example.tokens[first : last + 1]).strip()
        return {"text": text, "supervised": supervised, "pieces": [(text, False)]}


# Reading rows

_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
# NumPy prints `array([...], dtype=...)`, and leaves out the commas between an array's items.
_NUMPY_SYNTAX = re.compile(
    rf"(?P<item>{_STRING}|\}})(?P<gap>\s+(?=['\"{{]))?|\barray|\bnp\.\w+|,\s*dtype=[^)]*"
)
_PRINTED_NUMBER = re.compile(r"(?<![\w.])-?\d+")  # but not the 64 of `np.int64(7)`


def parse_question(
    cells: Cells, *, needs_place: bool = True, allows_blank: bool = False
) -> Question:
    """Read a row's question and context, and its answers if it has that role.

    Args:
        cells: The row, which may also have a cell under `IMPOSSIBLE`.
        needs_place: Whether it is a bad row if none of its answers has a certain place.
        allows_blank: Whether a missing or blank answer means that the context has none.
    """
    text = joined(cells["question"], "question").strip()
    context = joined(cells["context"], "context")
    if "answers" not in cells:
        return Question(text, context, [], None, [])

    written = _written_answers(cells["answers"], context)
    is_impossible = _is_impossible(cells)
    if is_impossible is not None and is_impossible == bool(written):
        state = "true, but the row has an" if is_impossible else "false, but the row has no"
        raise BadRow(f"{IMPOSSIBLE} is {state} answer", "Correct one of them")
    if written is None and not is_impossible:
        if not allows_blank:
            raise BadRow(
                "the answer is missing or blank",
                "If the context has none, write [] (with eval.abstain=true, every blank means "
                "that). Otherwise fill it in",
            )
        return Question(text, context, [], None, [_BLANK])
    if not written:
        return Question(text, context, [], None, [])
    taught, remarks = _first_located(written, context, needs_place)
    return Question(text, context, [answer.strip() for answer, _ in written], taught, remarks)


def _is_impossible(cells: Cells) -> bool | None:
    """Return whether a row is marked as having no answer, or None if it has no such mark."""
    mark = joined(cells.get(IMPOSSIBLE, []), IMPOSSIBLE, required=False).strip()
    return label_cells.flag_of(mark) if mark else None


def _written_answers(cells: list[Any], context: str) -> list[tuple[str, Any]] | None:
    """Return the text and the `answer_start` of each answer in a row, in any of their layouts.

    SQuAD has a list of objects, `datasets` one object of lists, and a table may hold either as
    printed text, or the texts and the starts in two columns. A bare text has None for its start.

    The result is empty only if the row has an empty list. It is None if the row is merely blank.
    """
    cell = cells[0]
    if isinstance(cell, str) and (cell == "[]" or cell not in context):
        cell = _parse_printed(cell)
    if len(cells) == 2:
        starts = cells[1]
        if isinstance(starts, str) and starts.startswith("["):
            starts = _PRINTED_NUMBER.findall(starts)
        cell = {"text": cell, "answer_start": starts}

    answers = []
    is_empty_list = cell == []
    for item in cell if isinstance(cell, list) else [cell]:
        if not isinstance(item, dict):
            item = {"text": item}
        if "text" not in item:
            fix = 'Write {"text": ..., "answer_start": ...}'
            raise BadRow(f"the answer {quoted(item)} has no text", fix)
        is_empty_list |= item["text"] == []
        texts = _as_list(item["text"])
        starts = item.get("answer_start")
        starts = [None] * len(texts) if starts in (None, "", []) else _as_list(starts)
        if texts and len(starts) != len(texts):
            cause = f"the answers {quoted(item)} don't have one answer_start for each text"
            raise BadRow(cause)
        for text, start in zip(texts, starts, strict=False):
            if written := as_text(text, "answer").rstrip():
                answers.append((written, start))
    return answers if answers or is_empty_list else None


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _parse_printed(cell: str) -> Any:
    """Parse a list or an object as JSON, Python or NumPy print it. Return other text unchanged."""

    def as_python(match: re.Match[str]) -> str:
        return (match["item"] or "") + ("," if match["gap"] else "")

    if cell.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(_NUMPY_SYNTAX.sub(as_python, cell.strip()))
    return cell


def _first_located(
    written: list[tuple[str, Any]], context: str, needs_place: bool
) -> tuple[Answer | None, list[Remark]]:
    """Return the first of a row's answers whose place is certain, and any remarks about it.

    If there is none, that is a bad row when it `needs_place`. Otherwise any occurrence will do.
    """
    faults = []
    for text, start in written:
        try:
            answer, is_moved = _locate(text, start, context)
        except BadRow as fault:
            faults.append(fault)
        else:
            return answer, [_MOVED] if is_moved else []
    if needs_place:
        raise faults[0]
    for text in (text.lstrip() for text, _ in written):
        if (place := context.find(text)) >= 0:
            return Answer(text, place, place + len(text)), []
    return None, [_NOT_IN_CONTEXT]


def _locate(written: str, start: Any, context: str) -> tuple[Answer, bool]:
    """Find an answer in its context. Also return whether its `answer_start` had to be corrected."""
    text = written.lstrip()
    start_text = as_text(start, "answer_start").strip().removesuffix(".0")  # as pandas saves it
    if start_text.isdecimal():
        given = int(start_text)
        places = [given]
        if not context.startswith(written, given):
            # Annotation tools that run in a browser count an emoji as two characters.
            counted = offsets.Text(context)
            span = offsets.Written(given, given + 1, "", None)
            found = (counted.locate(span, counting) for counting in counted.countings)
            places = [place[0] for place in found if place]
        for place in places:
            if context.startswith(written, place):
                end = place + len(written)
                return Answer(text, end - len(text), end), False
        nearby = range(max(0, given - MAX_DRIFT), given + MAX_DRIFT + 1)
        places = [place for place in nearby if context.startswith(text, place)]
        if places:
            place = min(places, key=lambda place: abs(place - given))
            return Answer(text, place, place + len(text)), True

    place = context.find(text)
    if place < 0:
        raise BadRow(f"the answer {quoted(text)} is not in the context", "Copy it from there")
    if place != context.rfind(text):
        cause = "it has no answer_start"
        if start_text:
            cause = f"its answer_start {start_text} is near none of those places"
        raise BadRow(
            f"the context has the answer {quoted(text)} more than once, and {cause}",
            "Give its first character as answer_start, counting from 0",
        )
    return Answer(text, place, place + len(text)), bool(start_text)


# Windows and spans


def split(length: int, room: int) -> list[slice]:
    """Cover `length` tokens with overlapping windows of at most `room` tokens."""
    overlap = min(OVERLAP, room // 2)
    starts = range(0, max(1, length - overlap), room - overlap)
    return [slice(start, start + room) for start in starts]


def _token_characters(
    context: str, token_offsets: list[tuple[int, int]], in_context: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each token's start and end in the context, without the white space that it includes.

    Both are 0 for a token that is only white space, or whose index is not among `in_context`.
    """
    visible = np.flatnonzero(~np.char.isspace(np.array(list(context))))
    first, stop = np.searchsorted(visible, np.array(token_offsets).reshape(-1, 2)[in_context].T)
    has_text = first < stop
    starts = np.zeros(len(token_offsets), np.int32)
    ends = np.zeros(len(token_offsets), np.int32)
    starts[in_context[has_text]] = visible[first[has_text]]
    ends[in_context[has_text]] = visible[stop[has_text] - 1] + 1
    return starts, ends


def _offset(fields: Mapping[str, np.ndarray]) -> int:
    """Return the character of the context at which a window begins, given the window's fields."""
    return int(fields["start"][np.argmax(fields["end"] > 0)])


def _targets(window: Example) -> list[int]:
    """Return the indices of the answer's first and last token, or [0, 0] if the window lacks it."""
    return [int(np.argmax(window.fields["target"] & bit)) for bit in (FIRST, LAST)]


def _by_question(examples: Examples) -> list[list[int]]:
    """Return the positions of each question's windows in a split."""
    rows = examples.column("rows").tolist()
    return [list(group) for _, group in itertools.groupby(range(len(rows)), rows.__getitem__)]


def _answer_lengths(examples: Examples) -> np.ndarray:
    """Return the length in tokens of each question's answer, which is 0 if it has none."""
    cache = examples.cache
    target = cache.fields["target"]
    firsts = np.flatnonzero(target & FIRST)
    owners = np.searchsorted(cache.starts["tokens"], firsts, side="right") - 1
    by_row = np.zeros(cache.columns["rows"].max() + 1, int)
    by_row[cache.columns["rows"][owners]] = np.flatnonzero(target & LAST) - firsts + 1
    return by_row[np.unique(examples.column("rows"))]


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    """Normalise [tokens, 2] logits over the tokens."""
    return logits - np.logaddexp.reduce(logits.astype(np.float64), axis=0)


def best_answer(
    windows: Sequence[tuple[Example, np.ndarray]], max_tokens: int, abstains: bool
) -> Prediction:
    """Choose the span whose start and end logits have the highest sum, among all of the windows.

    The confidence is the span's probability within its window.

    Args:
        windows: Each window of one question, with its [tokens, 2] logits, which may be padded.
        max_tokens: The length of the longest span to consider.
        abstains: Whether to give no answer if every window's first token outscores that span.
    """
    spans = []  # (score, prediction) for each window
    refusals = []
    for index, (window, output) in enumerate(windows):
        is_candidate = window.fields["end"] > 0
        logits = np.where(is_candidate[:, None], output[: len(window)], -np.inf)
        # [first token, length]: each span's score, from the end logits that follow its first token.
        end_logits = np.pad(logits[:, 1], (0, max_tokens - 1), constant_values=-np.inf)
        scores = logits[:, :1] + np.lib.stride_tricks.sliding_window_view(end_logits, max_tokens)
        first, further = np.unravel_index(scores.argmax(), scores.shape)
        last = first + further

        logits[0] = output[0]  # "No answer here" competes for the probability.
        log_probs = _log_softmax(logits)
        confidence = float(np.exp(log_probs[first, 0] + log_probs[last, 1]))
        start = int(window.fields["start"][first])
        end = int(window.fields["end"][last])
        spans.append((scores.max(), Prediction(index, start, end, confidence)))
        refusal = Prediction(index, 0, 0, float(np.exp(log_probs[0].sum())))
        refusals.append((logits[0].sum(), refusal))
    score, span = max(spans, key=lambda scored: scored[0])
    refusal_score, refusal = min(refusals, key=lambda scored: scored[0])
    return refusal if abstains and refusal_score > score else span


# SQuAD's metrics

_WITHOUT_PUNCTUATION = str.maketrans("", "", string.punctuation)


def _words(text: str) -> list[str]:
    """Split a text as SQuAD does: in lower case, without ASCII punctuation or English articles."""
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_WITHOUT_PUNCTUATION)).split()


def squad_scores(predicted: str, answers: list[str]) -> tuple[float, float]:
    """Return a prediction's exact match and F1, each against the true answer that suits it best."""
    words = _words(predicted)
    truths = [truth for truth in map(_words, answers) if truth]
    if not truths:
        return float(not words), float(not words)
    f1 = max(
        2 * (Counter(words) & Counter(truth)).total() / (len(words) + len(truth))
        for truth in truths
    )
    return float(words in truths), f1


def _score(examples: Examples, answers: list[str], confidences: list[float]) -> Evaluation:
    """Compare one predicted answer for each question of a split with its true answers."""
    positions = np.array([own[0] for own in _by_question(examples)])
    truths = [json.loads(examples.reference(position))[2] for position in positions]
    exact, f1 = np.array(list(map(squad_scores, answers, truths))).T
    evaluation = Evaluation.of(
        {
            "f1": RowScores.of("mean", positions, values=f1),
            "exact_match": RowScores.of("share", positions, values=exact),
        }
    )

    def describe(row: int) -> dict[str, Any]:
        return {
            "label": " | ".join(dict.fromkeys(truths[row])) or "no answer",
            "predicted": answers[row] or "no answer",
            "confidence": round(confidences[row], 6),
        }

    # The worst mistake shares no word with a true answer, and is made with confidence.
    badness = (1 - exact) * (2 - f1) * (1 + np.array(confidences))
    evaluation.cases = Cases(positions, badness, describe, "confident_errors")
    evaluation.predictions = answers
    evaluation.references = truths
    return evaluation


def _closest_sentence(question: str, texts: list[str]) -> str:
    """Return the sentence of the `texts` that shares the most words with the question."""
    asked = set(_words(question))
    sentences = [part for text in texts for part in re.split(r"(?<=[.!?])\s+|\n|\u3002", text)]
    return max(sentences, key=lambda sentence: len(asked.intersection(_words(sentence))))
