"""A trained model's prediction for each row."""

import itertools
import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tunewell.console import Bar, warn
from tunewell.data import cache, columns
from tunewell.data.examples import Example
from tunewell.data.rows import BadRow, Chunk
from tunewell.engines.native import Native
from tunewell.errors import Refused
from tunewell.inference.generation import Writer
from tunewell.inference.predictor import Loaded
from tunewell.inference.request import Request
from tunewell.models.libraries import quiet_libraries
from tunewell.models.network import Network
from tunewell.tasks.base import parse_rows
from tunewell.tasks.classify import Classify
from tunewell.tasks.sft import Sft
from tunewell.training import microbatches

Answers = Iterator[dict[str, Any] | BadRow]


def predict(
    request: Request, keep: list[str], top_k: int | None, max_new_tokens: int, side: str | None
) -> Iterator[dict[str, Any]]:
    """Streams one result for each row, in order. A skipped row's result is its `error`."""
    columns.require(request.sample, {"--keep": keep})
    with quiet_libraries():
        loaded = Loaded(request, "predict", side)
        answer = (
            _Writing(loaded, max_new_tokens)
            if isinstance(loaded.task, Sft)
            else _Reading(loaded, top_k)
        )
    # A bar would draw over results that go to the same terminal.
    with Bar("Predicting", 1, drawn=not sys.stdout.isatty()) as bar:
        done = 0
        for chunk in request.rows.chunks(loaded.task.wanted + keep):
            kept = {name: chunk.cells(name) for name in keep}
            for position, result in enumerate(answer(chunk)):
                if isinstance(result, BadRow):
                    if loaded.job.data.on_bad_row == "refuse":
                        raise cache.refusal(chunk.where(position), result)
                    result = {"error": result.cause}
                # A kept column never hides the prediction, nor the prediction the column.
                yield {
                    f"input_{name}" if name in result else name: _plain(cells[position])
                    for name, cells in kept.items()
                } | result
                done += 1
                bar.show(request.rows.share_read, f"{done:,} rows")


def _plain(cell: Any) -> Any:
    return None if isinstance(cell, float) and not math.isfinite(cell) else cell


class _Reading:
    """For a classifier or an embedder."""

    def __init__(self, loaded: Loaded, top_k: int | None) -> None:
        self._loaded, self._top_k = loaded, top_k
        self._engine: Native | None = None

    def __call__(self, chunk: Chunk) -> Answers:
        task = self._loaded.task
        encoded = task.encode(chunk)
        if cut := int(encoded.cut.sum()):
            warn(f"{chunk.file}: texts cut to {self._loaded.job.data.max_length} tokens: {cut:,}.")
        ends = [0, *np.cumsum(encoded.lengths).tolist()]
        examples = [
            Example(index, encoded.tokens[start:end], encoded.marks[start:end])
            for index, (start, end) in enumerate(itertools.pairwise(ends))
        ]
        outputs: Iterator[Tensor] = iter(())
        if examples:
            with quiet_libraries():
                self._engine = self._engine or self._loaded.engine(examples)
            work = Network.class_logits if isinstance(task, Classify) else Network.embeddings
            outputs = iter(
                torch.from_numpy(microbatches.predict_batches(self._engine, work, examples, None))
            )
        for position in range(len(chunk)):
            yield encoded.faults.get(position) or self._result(next(outputs))

    def _result(self, output: Tensor) -> dict[str, Any]:
        task = self._loaded.task
        if not isinstance(task, Classify):
            return {"embedding": output.double().round(decimals=8).tolist()}
        if task.targets.kind == "number":
            return {"value": float(f"{output[0]:.7g}")}
        single, names = task.targets.kind == "single", task.targets.names
        probs = output.softmax(-1) if single else output.sigmoid()
        given = 1 if single else int((probs >= task.threshold).sum())
        best = probs.topk(min(max(self._top_k or 0, given), len(names)))
        top = [
            {"label": names[index], "confidence": round(chance, 6)}
            for index, chance in zip(best.indices.tolist(), best.values.tolist(), strict=True)
        ]
        result = top[0] if single else {"labels": [found["label"] for found in top[:given]]}
        return result | ({"top": top[: self._top_k]} if self._top_k else {})


class _Writing:
    def __init__(self, loaded: Loaded, max_new_tokens: int) -> None:
        assert isinstance(loaded.task, Sft)
        if "input_ids" in loaded.roles:
            raise Refused("A language model answers text, not token ids. Give data.columns.prompt.")
        self._task, self._roles = loaded.task, loaded.roles
        self._writer = Writer(loaded, max_new_tokens)

    def __call__(self, chunk: Chunk) -> Answers:
        prompts, faults = parse_rows(chunk, self._roles, self._prompt)
        texts = self._writer.answers(list(prompts.values()))
        for position in range(len(chunk)):
            yield faults.get(position) or {"text": next(texts)}

    def _prompt(self, row: dict[str, list[Any]]) -> list[int]:
        ids = self._task.prompt_ids(row)
        if len(ids) >= self._writer.limit:
            cause = f"the prompt's {len(ids):,} tokens leave the model no room to answer"
            raise BadRow(cause, "Shorten it")
        return ids
