"""Evaluates a language model by generating responses to a sample of the evaluation's prompts."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

import numpy as np

from tunewell.data import originals
from tunewell.data.checks import survey
from tunewell.data.examples import Example, Examples
from tunewell.data.order import permutation
from tunewell.errors import Refused
from tunewell.generation.distributed import DistributedGenerator
from tunewell.generation.generator import Prompt
from tunewell.metrics.evaluation import Baseline, Cases, Evaluation
from tunewell.metrics.generation import generation_metrics
from tunewell.metrics.row_scores import RowScores
from tunewell.rendering.renderer import Renderer, Response

if TYPE_CHECKING:
    from tunewell.job.schema import Job
    from tunewell.models.spec import ModelSpec
    from tunewell.tasks.metric_choice import Metric
    from tunewell.tasks.running import PredictBatches

LEEWAY = 16  # A response may be this many tokens longer than the longest reference.
ROWS_FOR_COMMONEST = 5000


class GeneratingTask(Protocol):
    """The parts of a `Task` that this evaluation reads."""

    job: Job
    spec: ModelSpec

    @property
    def renderer(self) -> Renderer | None: ...

    @property
    def metric(self) -> Metric: ...

    def input_text(self, examples: Examples, position: int) -> str: ...


@dataclass
class _Question:
    """A distinct prompt, with the references of all the examples that have it."""

    position: int  # of the first example that asks it
    prompt: Example
    longest_reply: int = 0  # in tokens
    expected: list[Response] = field(default_factory=list)

    @property
    def calls_a_tool(self) -> bool:
        """Whether any of the references is a tool call."""
        return any("tool_calls" in response for response in self.expected)


def answer(task: GeneratingTask, predict_batches: PredictBatches, examples: Examples) -> Evaluation:
    """Generate responses to `eval.samples` prompts, and score them against their references."""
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
            "prompt": _shown_prompt(task, examples, question),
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


def commonest_answer(task: GeneratingTask, train: Examples, examples: Examples) -> Baseline:
    """Score the baseline that gives the commonest training reply to every prompt."""
    some = train.subset(np.sort(permutation(len(train), "samples")[:ROWS_FOR_COMMONEST]))
    replies = [reply for question in _questions(task, some) for reply in question.expected]
    commonest, _ = Counter(map(_as_text, replies)).most_common(1)[0]
    reply = next(reply for reply in replies if _as_text(reply) == commonest)
    questions = _sample(task, examples)
    score = task.metric.score_of(_judge(questions, [reply] * len(questions)))
    return Baseline("Always giving the commonest training answer", score)


def _renderer(task: GeneratingTask) -> Renderer:
    assert task.renderer is not None, "only a task that generates has generation metrics"
    return task.renderer


def _judge(questions: list[_Question], responses: list[Response]) -> Evaluation:
    """Compute the generation metrics for one response to each question."""
    positions = np.array([question.position for question in questions])
    texts = list(map(_as_text, responses))
    references = [list(map(_as_text, question.expected)) for question in questions]
    scores = generation_metrics(texts, references, positions)
    calling = [index for index, question in enumerate(questions) if question.calls_a_tool]
    if calling:
        are_right = [
            _calls(responses[index]) in map(_calls, questions[index].expected)
            and "tool_calls" in responses[index]
            for index in calling
        ]
        scores["tool_calls"] = RowScores.of("share", positions[calling], values=np.array(are_right))
    evaluation = Evaluation.of(scores)
    evaluation.predictions = texts
    # Of several references, the one that the response matches is shown.
    evaluation.references = [
        text if text in true else true[0] for text, true in zip(texts, references, strict=True)
    ]
    is_right = scores["exact_match"].columns["values"]
    overlap = scores["rouge_l"].columns["values"]
    # A wrong response ranks as a worse error the less it overlaps with its references.
    evaluation.cases = Cases(
        positions,
        np.where(is_right, 0, 2 - overlap),
        lambda row: {"label": references[row][0], "predicted": texts[row]},
    )
    return evaluation


def _calls(response: Response) -> list[str]:
    """Return a response's tool calls as JSON, in which the order of calls and keys is fixed."""
    functions = [call["function"] for call in response.get("tool_calls", ())]
    return sorted(json.dumps(each, sort_keys=True, ensure_ascii=False) for each in functions)


def _as_text(response: Response) -> str:
    """Return the text that the metrics compare: a response's text and calls, without reasoning."""
    return "\n".join([response["text"].strip(), *_calls(response)]).strip()


def _sample(task: GeneratingTask, examples: Examples) -> list[_Question]:
    """Choose the questions to evaluate on. They are the same at every evaluation."""
    questions = _questions(task, examples)
    if task.job.eval.metric == "tool_calls":
        questions = [question for question in questions if question.calls_a_tool]
        if not questions:
            raise Refused(
                "eval.metric: no reply of the rows to evaluate calls a tool. Choose another metric."
            )
    sampled = np.sort(permutation(len(questions), "samples")[: task.job.eval.samples])
    return [questions[index] for index in sampled]


def _questions(task: GeneratingTask, examples: Examples) -> list[_Question]:
    """Collect the distinct prompts. Rows that share a prompt give it several references."""
    questions: dict[object, _Question] = {}
    rows = examples.column("rows")
    every_turn = task.job.eval.turns == "all"
    for position, example in enumerate(examples.all()):
        is_rows_last = position + 1 == len(rows) or rows[position + 1] != rows[position]
        if not (every_turn or is_rows_last):
            continue
        replies = _replies(task, example, examples.reference(position))
        if not every_turn:
            replies = replies[-1:]
        for start, end, text in replies:
            prompt = example.first(start)
            key = (prompt.tokens.tobytes(), *(file.digest for file in prompt.media))
            question = questions.setdefault(key, _Question(position, prompt))
            question.longest_reply = max(question.longest_reply, end - start)
            question.expected.append(_renderer(task).parse_reference(text))
    return list(questions.values())


def _replies(task: GeneratingTask, example: Example, stored: str) -> list[tuple[int, int, str]]:
    """Return the first token, the end and the text of each supervised reply in an example.

    `stored` is a JSON list of the replies as the file spells them, if the task has stored one. That
    is preferred, because decoding the tokens may lose characters.
    """
    edges = np.flatnonzero(np.diff(example.fields["loss_mask"].astype(int), prepend=0, append=0))
    spans = edges.reshape(-1, 2).tolist()
    texts = json.loads(stored) if stored else []
    if len(texts) < len(spans):
        decode = _renderer(task).decode_reference
        texts = [decode(example.tokens[start:end].tolist()) for start, end in spans]
    return [(start, end, text) for (start, end), text in zip(spans, texts, strict=False)]


def _shown_prompt(task: GeneratingTask, examples: Examples, question: _Question) -> str:
    """Return a question's prompt as the report shows it.

    A single turn is shown as the file has it, and a conversation as the model saw it.
    """
    cells = originals.cells_of(examples, question.position) or {}
    is_one_turn = isinstance(cells.get("prompt", [None])[0], str) and "history" not in cells
    if is_one_turn or question.prompt.media:
        return task.input_text(examples, question.position).strip()
    return str(task.spec.tokenizer.decode(question.prompt.tokens.tolist())).strip()
