"""A trained model's metrics on a file."""

from pathlib import Path

from tunewell import loop
from tunewell.data import labels, survey
from tunewell.errors import Refused
from tunewell.inference.loaded import Loaded
from tunewell.inference.request import Request
from tunewell.models.blueprint import quiet_libraries
from tunewell.prepare.examples import Skipped, tokenized, usable
from tunewell.progress import warn


def evaluate(request: Request) -> dict[str, float]:
    with quiet_libraries():
        loaded, data, rows = Loaded(request, answered=True), request.job.data, request.rows
        filled = tokenized(rows, rows.fingerprint(), loaded.blueprint, loaded.task, data)
        given = labels.from_file(Path(data.labels)) if isinstance(data.labels, str) else data.labels
        if given and labels.names_of(given) != loaded.labels:
            raise Refused("data.labels must name the model's own labels, in its order. Correct it.")
        naming = given or labels.for_cells(loaded.labels, filled.label_texts)
        skipped: Skipped = []
        examples = usable(filled, rows.title, naming, data, skipped)
        cut = int(examples.column("cut").sum())
        for warning in survey.losses(skipped, cut, data.max_length or 0):
            warn(warning)
        engine = loaded.engine(examples.take(range(min(3, len(examples)))))
        scores = loop.evaluate(engine, loaded.task, examples)
    return scores | {"rows": len(examples), "skipped": len(skipped)}
