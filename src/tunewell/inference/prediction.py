"""Runs a model on new rows, and yields one prediction for each."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from tunewell.console import Bar, warn
from tunewell.data import cache, columns
from tunewell.data.checks import unread
from tunewell.data.checks.remarks import Tally
from tunewell.data.checks.survey import Cuts
from tunewell.data.encoding import Cells, EncodedChunk, parse_rows
from tunewell.data.examples import Example, examples_in, segments_of
from tunewell.data.rows import BadRow, Chunk, Empty, Remark, TooLong
from tunewell.errors import Failed, Refused, plural
from tunewell.generation.generator import max_prompt_tokens
from tunewell.inference.generation import RAISE_THE_LIMIT, prompt_of
from tunewell.inference.new_rows import NewRows
from tunewell.inference.options import Options
from tunewell.inference.predictor import Predictor
from tunewell.job import code
from tunewell.prepare.changed_text import ChangedText, text_columns
from tunewell.rendering.renderer import Renderer
from tunewell.tasks import registry
from tunewell.tasks.base import Reading, Task
from tunewell.tasks.protocols import HasSides, Ranks
from tunewell.training import microbatches

Results = Iterator[dict[str, Any] | BadRow]  # one for each row of a chunk
# Results that are streamed come in groups: first this many, then GROWTH times those so far.
FIRST_ROWS, GROWTH = 4, 8
_NO_RESULT = Remark("there is nothing to predict from", "Such a row keeps its place, with an error")
_ONLY_REASONING = Remark("the model was still reasoning when it stopped", RAISE_THE_LIMIT)
_CUT_OFF = Remark("the answer was cut off at the default length", RAISE_THE_LIMIT)


def predict(predictor: Predictor, new: NewRows, options: Options) -> Iterator[dict[str, Any]]:
    """Yield the model's prediction for each row, in order.

    An empty or skipped row gets a dict with its `error` instead.
    """
    columns.require(new.sample, {"--keep": options.keep})
    task = _build_task(predictor, new, options)
    reader, tally = _ChunkPredictor(predictor, task, options), Tally()
    files = {title: index for index, title in enumerate(new.rows.file_titles)}
    with Bar("Predicting", 1, drawn=options.shows_progress) as bar:
        done = 0
        for chunk in new.rows.chunks(task.wanted + options.keep):
            kept = {name: chunk.cells(name) for name in options.keep}
            for position, result in enumerate(reader.results(chunk)):
                if isinstance(result, Empty):
                    chunk.remark(position, _NO_RESULT)
                elif isinstance(result, BadRow) and new.job.data.on_bad_row == "refuse":
                    raise cache.refusal(chunk.where(position), result)
                if isinstance(result, BadRow):
                    result = {"error": result.cause}
                # A kept column never hides the prediction, nor the prediction the column.
                copied = {
                    f"input_{name}" if name in result else name: _without_nan(cells[position])
                    for name, cells in kept.items()
                }
                yield copied | result
                done += 1
                bar.show(new.rows.share_read, plural(done, "row"))
            tally.add(chunk, files[chunk.file])
    for warning in reader.cuts.warnings(task.max_length) + tally.warnings(new.rows.file_titles):
        warn(warning)


def _build_task(predictor: Predictor, new: NewRows, options: Options) -> Task:
    """Check the options against the model, find the input columns, and build the task."""
    name, task_class = predictor.task_name, predictor.inference_class
    predicting_name = next((n for n, each in registry.TASKS.items() if each is task_class), name)
    new.job.eval.samples = new.job.eval.metric = new.job.eval.turns = None
    other_model = f"and this is a model for {code.name_of(name)}. Leave it out."
    if options.top_k and not task_class.head.scores_labels:
        raise Refused(f"--top-k is for classifiers, {other_model}")
    if options.decoding.temperature and not task_class.head.is_generative:
        raise Refused(f"--temperature is for language models, {other_model}")
    media = predictor.spec.media
    new.expect_media(media.kind if media else None, alone=bool(task_class.head.media))
    if issubclass(task_class, HasSides):
        sides_differ = task_class.sides_differ(new.job, predictor.spec)
        roles = new.roles_of_side(name, options.side, sides_differ)
    elif options.side:
        raise Refused(f"--side is for embeddings, {other_model}")
    else:
        roles = new.roles_to_predict(name, predicting_name)
    if task_class.head.is_generative and "input_ids" in roles:
        raise Refused("A language model answers text, not token ids. Give data.columns.prompt.")
    unread.refuse_media(new.sample, roles, new.job.data.ignore_columns or [])
    return predictor.build_task(task_class, new.job, roles)


class _ChunkPredictor:
    """Predicts a chunk of rows at a time, and notes texts that are cut or changed in tokenizing."""

    def __init__(self, predictor: Predictor, task: Task, options: Options) -> None:
        self._predictor, self._task, self._options = predictor, task, options
        if task.tokenizer is not None:
            self._changed_text = ChangedText(
                task.tokenizer,
                writes=False,
                renderer=task.renderer,
                fills_masks=task.head.reads_mask_token,
            )
        self._rows_done = 0
        self.cuts = Cuts()

    def results(self, chunk: Chunk) -> Results:
        """Yield a prediction for each row of the chunk, or a `BadRow` for an unusable one."""
        return self._generate(chunk) if self._task.head.is_generative else self._read(chunk)

    def _read(self, chunk: Chunk) -> Results:
        """Yield each row's prediction from a model that doesn't generate, such as a classifier."""
        task = self._task
        encoded = task.encode_chunk(chunk)
        self.cuts.add(encoded.lengths, encoded.lost_tokens)
        if task.tokenizer is not None:
            self._changed_text.check(chunk, text_columns(task.roles), encoded)
        examples, rows = examples_in(encoded), list(chunk.rows(task.roles))
        for group in self._groups(len(chunk)):
            part = slice(*np.searchsorted(encoded.positions, [group.start, group.stop]))
            readings = _run_model(self._predictor, task, examples[part], encoded.positions[part])
            for position in group:
                yield encoded.faults.get(position) or result_of(
                    task, rows[position], readings[position], self._options.top_k
                )

    def _groups(self, count: int) -> Iterator[range]:
        """Divide a chunk's positions into groups to run together.

        If results are streamed, the first groups are small, so that something appears at once.
        """
        start = 0
        while start < count:
            size = max(FIRST_ROWS, GROWTH * self._rows_done) if self._options.streams else count
            group = range(start, min(count, start + size))
            yield group
            start, self._rows_done = group.stop, self._rows_done + len(group)

    def _generate(self, chunk: Chunk) -> Results:
        """Yield a language model's response to each row."""
        task = self._task
        renderer = task.renderer
        assert renderer is not None
        generator = self._predictor.generator
        examples, faults = parse_rows(chunk, task.roles, partial(self._prompt, renderer, chunk))
        self._changed_text.check(chunk, text_columns(task.roles), None)
        decoding = self._options.decoding
        prompts = [
            prompt_of(example, decoding, self._rows_done + position, renderer.stop_ids)
            for position, example in examples.items()
        ]
        self._rows_done += len(chunk)
        completions = generator.generate(prompts)
        for position in range(len(chunk)):
            if position in faults:
                yield faults[position]
                continue
            tokens = next(completions).tokens
            response = renderer.parse_response(tokens)
            if response.keys() == {"text", "reasoning"} and not response["text"]:
                chunk.remark(position, _ONLY_REASONING)
            elif not decoding.max_new_tokens and len(tokens) == generator.default_max_new_tokens:
                chunk.remark(position, _CUT_OFF)
            yield response

    def _prompt(self, renderer: Renderer, chunk: Chunk, cells: Cells) -> Example:
        """Render a row's generation prompt, and raise `BadRow` if it is too long."""
        prompt, lost_tokens = renderer.generation_prompt(cells, chunk)
        ids = prompt.tokens
        if len(ids) > max_prompt_tokens(self._task.spec):
            cause = f"the prompt's {len(ids):,} tokens leave the model no room to answer"
            raise BadRow(cause, "Shorten it")
        if lost_tokens and not self._task.truncates:
            raise TooLong(f"the source has more than {len(ids):,} tokens", "Shorten it")
        self.cuts.add(np.array([len(ids)]), np.array([lost_tokens]))
        return prompt


def read(predictor: Predictor, task: Task, encoded: EncodedChunk) -> dict[int, Reading]:
    """Run a model that doesn't generate, such as a classifier, on a chunk of tokenized rows.

    Return the pairs of example and output for each usable row, by the row's position.
    """
    return _run_model(predictor, task, examples_in(encoded), encoded.positions)


def _run_model(
    predictor: Predictor, task: Task, whole: list[Example], positions: np.ndarray
) -> dict[int, Reading]:
    """Run the model on examples, and group the outputs by their row's position."""
    examples = segments_of(whole)
    positions = np.repeat(positions, [len(example.segments()) for example in whole])
    if not examples:
        return {}
    engine, readings = predictor.engine(task.head.probe_for(task.job), examples), defaultdict(list)
    outputs = torch.from_numpy(microbatches.predict_batches(engine, task.outputs, examples, None))
    for position, example, output in zip(positions.tolist(), examples, outputs, strict=True):
        readings[position].append((example, output))
    return readings


def result_of(
    task: Task, cells: Cells, reading: Reading, top_k: int | None = None
) -> dict[str, Any]:
    """Turn one row's outputs into its prediction, with the `top_k` best answers if asked."""
    try:
        result = dict(task.predict_row(cells, reading))
    except Exception as error:  # A user's own task may raise anything.
        cause = f"{type(task).__name__}.predict failed ({code.describe_error(error)})"
        raise Failed(f"{cause}. Correct it to return a dict.") from error
    if not top_k or not isinstance(task, Ranks):
        return result
    ranked = task.rank(reading[0][1], top_k)
    return result if ranked is None else result | {"top": ranked}


def _without_nan(cell: Any) -> Any:
    """Replace NaN and infinity by None, since JSON can't hold them."""
    return None if isinstance(cell, float) and not math.isfinite(cell) else cell
