"""Defines the `Model` that `tunewell.load` returns, and opens the data that is given to a model."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunewell.data import columns
from tunewell.data.media import kinds
from tunewell.data.sources import in_memory, stdin
from tunewell.errors import Refused
from tunewell.inference.new_rows import NewRows
from tunewell.inference.options import Decoding, Options
from tunewell.inference.plain_texts import names_data, texts_as_rows
from tunewell.inference.request import Request

if TYPE_CHECKING:
    from tunewell.inference.predictor import Predictor


class Model:
    """A model whose weights are in memory. `tunewell.load` makes one. Use it from one thread."""

    def __init__(self, predictor: "Predictor") -> None:
        self._predictor = predictor

    def predict(
        self,
        data: Any,
        /,
        *overrides: str,
        keep: Sequence[str] = (),
        top_k: int | None = None,
        max_new_tokens: int | None = None,
        side: str | None = None,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int = 0,
    ) -> list[dict[str, Any]]:
        """Returns one result for each row, in order, as `tunewell.predict` does.

        Args:
            data: A text or a list of texts, or whatever `tunewell.predict` takes. A string that
                is a file's name, or that looks like one or like a Hub id, is read as that; give
                such a text as `[{"text": ...}]`.
            overrides: For these rows alone, keys under `data` and `eval`, as `key=value`.
            keep: Columns to copy into the results.
            top_k: Also list this many of a classifier's best labels, under `top`.
            max_new_tokens: The longest answer: 256, or an encoder-decoder's target length.
            side: For an embedding model, whether the texts are each a `query` or a `passage`.
            temperature, top_p, seed: How a language model samples. At 0 it is greedy.

        Example:
            >>> model = tunewell.load("runs/intents")
            >>> model.predict(["My card has not arrived"])
            [{'label': 'card_arrival', 'confidence': 0.98}]
        """
        from tunewell.inference import prediction

        decoding = Decoding(max_new_tokens, temperature, top_p, seed)
        options = Options(keep, top_k, decoding, side, shows_progress=False)
        if isinstance(data, list | tuple) and not data:
            return []
        if isinstance(data, str) and not names_data(data):
            is_media = any(kind.is_data_url(data) for kind in kinds.KINDS)
            data = [data] if is_media else [{"text": data}]
        with open_rows(self._predictor.request, data, overrides) as new:
            return list(prediction.predict(self._predictor, new, options))


@contextmanager
def open_rows(request: Request, data: Any, overrides: Sequence[str] = ()) -> Iterator[NewRows]:
    """Open data to predict on or evaluate, as `NewRows` that are valid within the block.

    `data` is a data source, the rows themselves, or "-" for standard input.
    """
    predicting = not request.is_scoring
    if predicting:
        data = texts_as_rows(data)
    with tempfile.TemporaryDirectory() as scratch:
        if in_memory.is_rows(data):
            data = in_memory.spool(data, Path(scratch), "data", "The data")
        elif data == "-":
            trained_roles = request.trained.data.columns.roles() if request.trained else {}
            data = stdin.spool(Path(scratch), columns.names_in(trained_roles))
        job = request.job_for(data, overrides)
        if len(job.data.sources("train")) > 1:
            raise Refused("DATA can't be a mixture. Give its files one at a time.")
        yield NewRows(job, request.trained, predicting=predicting)
