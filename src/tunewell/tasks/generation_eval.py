"""A language model's own answers to a sample of the evaluation's prompts."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from tunewell.data import originals
from tunewell.data.checks import survey
from tunewell.data.examples import Example, Examples
from tunewell.data.order import permutation
from tunewell.errors import Refused
from tunewell.generation.distributed import DistributedGenerator
from tunewell.generation.generator import Prompt
from tunewell.metrics.evaluation import Baseline, Cases, Evaluation
from tunewell.metrics.generation import score_answers
from tunewell.metrics.row_scores import RowScores
from tunewell.rendering.renderer import Renderer
from tunewell.tasks.base import Task

if TYPE_CHECKING:
    from tunewell.tasks.running import PredictBatches

LEEWAY = 16  # tokens beyond the longest expected answer
ROWS_FOR_COMMONEST = 5000
Answer = dict[str, Any]  # as `predict` gives it


@dataclass
class _Question:
    position: int  # of the first example that asks it
    prompt: Example
    longest_reply: int = 0  # in tokens
    expected: list[Answer] = field(default_factory=list)

    @property
    def calls_a_tool(self) -> bool:
        return any("tool_calls" in answer for answer in self.expected)


def answer(task: Task, predict_batches: PredictBatches, examples: Examples) -> Evaluation:
    """Writes the sampled replies anew, and compares them with the true ones."""
    questions = _sample(task, examples)
    renderer = _renderer(task)
    # A model that never stops gets as far as it would in `predict`, so that its score is that of
    # `predict`'s responses. It gets further only if a reference is longer.
    longest_reply = max(question.longest_reply for question in questions)
    generator = DistributedGenerator(
        predict_batches, task.spec, min_default_tokens=longest_reply + LEEWAY
    )
    prompts = [
        Prompt(
            question.prompt.tokens.tolist(), None, renderer.stop_ids, media=question.prompt.media
        )
        for question in questions
    ]
    responses = [renderer.parse_response(each.tokens) for each in generator.generate(prompts)]
    evaluation = _judge(questions, responses)
    evaluation.details["samples"] = [
        {
            "prompt": _own_prompt(task, examples, question),
            "expected": expected,
            "text": text,
            "where": survey.where(examples.cache.place(question.prompt.id)),
            **originals.preview(examples, question.position),
        }
        for question, text, expected in zip(
            questions, evaluation.predictions, evaluation.references, strict=True
        )
    ]
    return evaluation


def commonest_answer(task: Task, train: Examples, examples: Examples) -> Baseline:
    some = train.subset(np.sort(permutation(len(train), "samples")[:ROWS_FOR_COMMONEST]))
    replies = [reply for question in _questions(task, some) for reply in question.expected]
    commonest, _ = Counter(map(_as_text, replies)).most_common(1)[0]
    reply = next(reply for reply in replies if _as_text(reply) == commonest)
    questions = _sample(task, examples)
    score = task.metric.score_of(_judge(questions, [reply] * len(questions)))
    return Baseline("Always giving the commonest training answer", score)


def _renderer(task: Task) -> Renderer:
    assert task.renderer is not None, "only a task that generates has generation metrics"
    return task.renderer


def _judge(questions: list[_Question], answers: list[Answer]) -> Evaluation:
    positions = np.array([question.position for question in questions])
    texts = list(map(_as_text, answers))
    references = [list(map(_as_text, question.expected)) for question in questions]
    scores = score_answers(texts, references, positions)
    calling = [index for index, question in enumerate(questions) if question.calls_a_tool]
    if calling:
        are_right = [
            _calls(answers[index]) in map(_calls, questions[index].expected)
            and "tool_calls" in answers[index]
            for index in calling
        ]
        scores["tool_calls"] = RowScores.of("share", positions[calling], values=np.array(are_right))
    evaluation = Evaluation.of(scores)
    evaluation.predictions = texts
    evaluation.references = [
        text if text in true else true[0] for text, true in zip(texts, references, strict=True)
    ]
    is_right, overlap = (scores[name].columns["values"] for name in ("exact_match", "rouge_l"))
    evaluation.cases = Cases(
        positions,
        np.where(is_right, 0, 2 - overlap),
        lambda row: {"label": references[row][0], "predicted": texts[row]},
    )
    return evaluation


def _calls(answer: Answer) -> list[str]:
    """Their order doesn't count, nor that of their arguments."""
    functions = [call["function"] for call in answer.get("tool_calls", ())]
    return sorted(json.dumps(each, sort_keys=True, ensure_ascii=False) for each in functions)


def _as_text(answer: Answer) -> str:
    """Without the reasoning."""
    return "\n".join([answer["text"].strip(), *_calls(answer)]).strip()


def _sample(task: Task, examples: Examples) -> list[_Question]:
    questions = _questions(task, examples)
    if task.job.eval.metric == "tool_calls":
        questions = [question for question in questions if question.calls_a_tool]
        if not questions:
            raise Refused(
                "eval.metric: no reply of the rows to evaluate calls a tool. Choose another metric."
            )
    sampled = np.sort(permutation(len(questions), "samples")[: task.job.eval.samples])
    return [questions[index] for index in sampled]


def _questions(task: Task, examples: Examples) -> list[_Question]:
    """The distinct prompts. Rows that share one give it several true answers."""
    questions: dict[object, _Question] = {}
    rows, every_turn = examples.column("rows"), task.job.eval.turns == "all"
    for position, example in enumerate(examples.all()):
        is_rows_last = position + 1 == len(rows) or rows[position + 1] != rows[position]
        if not (every_turn or is_rows_last):
            continue
        replies = _replies(task, example, examples.reference(position))
        for start, end, text in replies if every_turn else replies[-1:]:
            prompt = example.first(start)
            key = (prompt.tokens.tobytes(), *(image.digest for image in prompt.media))
            question = questions.setdefault(key, _Question(position, prompt))
            question.longest_reply = max(question.longest_reply, end - start)
            question.expected.append(_renderer(task).parse_reference(text))
    return list(questions.values())


def _replies(task: Task, example: Example, kept: str) -> list[tuple[int, int, str]]:
    """Where each reply's tokens start and end, and its text.

    That is the file's own, where the task has `kept` it: the tokens may lack some characters.
    """
    edges = np.flatnonzero(np.diff(example.fields["loss_mask"].astype(int), prepend=0, append=0))
    spans = edges.reshape(-1, 2).tolist()
    texts = json.loads(kept) if kept else []
    if len(texts) < len(spans):
        decode = _renderer(task).decode_reference
        texts = [decode(example.tokens[start:end].tolist()) for start, end in spans]
    return [(start, end, text) for (start, end), text in zip(spans, texts, strict=False)]


def _own_prompt(task: Task, examples: Examples, question: _Question) -> str:
    """A conversation is shown as the model saw it, up to the reply in question."""
    cells = originals.cells_of(examples, question.position) or {}
    is_one_turn = isinstance(cells.get("prompt", [None])[0], str) and "history" not in cells
    if is_one_turn or question.prompt.media:
        return task.input_text(examples, question.position).strip()
    return str(task.tokenizer.decode(question.prompt.tokens.tolist())).strip()
