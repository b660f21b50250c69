"""A model's prediction for each row."""

import math
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tunewell import tasks
from tunewell.console import Bar, warn
from tunewell.data import cache, columns
from tunewell.data.encoding import Cells, parse_rows
from tunewell.data.examples import examples_in
from tunewell.data.rows import BadRow, Chunk
from tunewell.errors import Failed, Refused
from tunewell.inference.new_rows import NewRows
from tunewell.inference.options import Options
from tunewell.inference.predictor import Predictor
from tunewell.job import code
from tunewell.tasks.base import Task
from tunewell.training import microbatches

Results = Iterator[dict[str, Any] | BadRow]  # one for each row of a chunk


def predict(predictor: Predictor, new: NewRows, options: Options) -> Iterator[dict[str, Any]]:
    """Yields one result for each row, in order. A skipped row's result is its `error`."""
    columns.require(new.sample, {"--keep": options.keep})
    task = _build_task(predictor, new, options.side)
    results_of = _write if task.head.is_generative else _read
    # A bar would draw over results that go to the same terminal.
    with Bar("Predicting", 1, drawn=options.shows_progress and not sys.stdout.isatty()) as bar:
        done = 0
        for chunk in new.rows.chunks(task.wanted + options.keep):
            kept = {name: chunk.cells(name) for name in options.keep}
            for position, result in enumerate(results_of(predictor, task, chunk, options)):
                if isinstance(result, BadRow):
                    if new.job.data.on_bad_row == "refuse":
                        raise cache.refusal(chunk.where(position), result)
                    result = {"error": result.cause}
                # A kept column never hides the prediction, nor the prediction the column.
                copied = {
                    f"input_{name}" if name in result else name: _without_nan(cells[position])
                    for name, cells in kept.items()
                }
                yield copied | result
                done += 1
                bar.show(new.rows.share_read, f"{done:,} rows")


def _build_task(predictor: Predictor, new: NewRows, side: str | None) -> Task:
    name, task_class = predictor.task_name, predictor.task_class.prediction_task()
    predicting_name = next((n for n, each in tasks.TASKS.items() if each is task_class), name)
    new.job.eval.samples = new.job.eval.metric = None
    if task_class.sides:
        roles = new.roles_of_side(name, side, task_class.sides_differ(new.job, predictor.spec))
    elif side:
        raise Refused(
            f"--side is for embeddings, and this is a model for {code.name_of(name)}. Leave it out."
        )
    else:
        roles = new.roles_to_predict(name, predicting_name)
    if task_class.head.is_generative and "input_ids" in roles:
        raise Refused("A language model answers text, not token ids. Give data.columns.prompt.")
    return predictor.build_task(task_class, new.job, roles)


def _read(predictor: Predictor, task: Task, chunk: Chunk, options: Options) -> Results:
    """For a classifier or an embedding model."""
    encoded = task.encode_chunk(chunk)
    if encoded.cut.any():
        warn(f"{chunk.file}: texts cut to {task.max_length} tokens: {encoded.cut.sum():,}.")
    first_segments = [example.segments()[0] for example in examples_in(encoded)]
    outputs: Iterator[Tensor] = iter(())
    if first_segments:
        engine = predictor.engine(task.probe, first_segments)
        rows = microbatches.predict_batches(engine, task.outputs, first_segments, None)
        outputs = iter(torch.from_numpy(rows))
    for position in range(len(chunk)):
        yield encoded.faults.get(position) or _result(task, next(outputs), options.top_k)


def _result(task: Task, output: Tensor, top_k: int | None) -> dict[str, Any]:
    try:
        result = dict(task.predict(output))
    except Exception as error:  # in a user's task
        cause = f"{type(task).__name__}.predict failed ({code.describe_error(error)})"
        raise Failed(f"{cause}. Correct it to return a dict.") from error
    ranked = task.rank(output, top_k) if top_k else None
    return result if ranked is None else result | {"top": ranked}


def _write(predictor: Predictor, task: Task, chunk: Chunk, options: Options) -> Results:
    """For a language model."""
    generator = predictor.generator
    prompts, faults = parse_rows(chunk, task.roles, partial(_prompt, task, generator.limit))
    texts = generator.answer(list(prompts.values()), task.stop_ids, options.max_new_tokens)
    for position in range(len(chunk)):
        yield faults.get(position) or {"text": next(texts)}


def _prompt(task: Task, limit: int, cells: Cells) -> list[int]:
    ids = task.prompt_ids(cells)
    if len(ids) >= limit:
        cause = f"the prompt's {len(ids):,} tokens leave the model no room to answer"
        raise BadRow(cause, "Shorten it")
    return ids


def _without_nan(cell: Any) -> Any:
    """JSON has none."""
    return None if isinstance(cell, float) and not math.isfinite(cell) else cell
