"""A trained model's metrics on a file."""

import gc
from pathlib import Path
from typing import Any

import numpy as np

from tunewell.console import warn
from tunewell.data import labels, survey, targets
from tunewell.data.cache import Cache
from tunewell.data.examples import Examples
from tunewell.data.sources import Rows
from tunewell.errors import Refused
from tunewell.inference.predictor import Loaded
from tunewell.inference.request import Request
from tunewell.models import loading
from tunewell.models.fast import check
from tunewell.models.libraries import quiet_libraries
from tunewell.prepare.examples import Skipped, corpus, tokenized, usable
from tunewell.tasks.building import without_data
from tunewell.tasks.classify import Classify
from tunewell.tasks.dpo import Dpo
from tunewell.tasks.embed import Embed
from tunewell.training import baseline, microbatches


def evaluate(request: Request, details: bool) -> dict[str, Any]:
    with quiet_libraries():
        loaded, data, rows = Loaded(request, "eval"), request.job.data, request.rows
        filled = tokenized(rows, rows.fingerprint(), loaded.spec, loaded.task, data)
        skipped: Skipped = []
        examples = usable(filled, rows.title, _targets(loaded, filled), data, skipped)
        if isinstance(loaded.task, Embed) and data.corpus:
            passages = Rows(data.corpus, "corpus")
            loaded.task.corpus = corpus(passages, loaded.spec, loaded.job, skipped)
        cut = int(examples.column("cut").sum())
        for warning in survey.losses(skipped, cut, data.max_length or 0):
            warn(warning)
        if isinstance(loaded.task, Dpo):
            examples.labels = _reference(request, loaded, loaded.task, examples)
            gc.collect()  # the reference leaves before the model comes
        engine = loaded.engine(examples.take(range(min(check.EXAMPLES, len(examples)))))
        found = microbatches.evaluate(engine, loaded.task, examples)
    return (
        found.scores
        | {"rows": len(examples), "skipped": len(skipped)}
        | (found.details if details else {})
    )


def _targets(loaded: Loaded, filled: Cache) -> targets.Targets:
    if not isinstance(loaded.task, Classify):
        return targets.Targets("number" if "score" in loaded.roles else "none")
    own, given = loaded.task.targets, loaded.job.data.labels
    given = labels.from_file(Path(given)) if isinstance(given, str) else given
    if given and labels.names_of(given) != own.names:
        raise Refused("data.labels must name the model's own labels, in its order. Correct it.")
    return targets.settle(own.kind, filled.label_texts, given or own.names)


def _reference(request: Request, loaded: Loaded, task: Dpo, examples: Examples) -> np.ndarray:
    """The scores of the model that the run started from."""
    if request.trained is None or request.trained.task != "dpo":
        raise Refused("Preferences are scored against a dpo run's own reference. Name such a run.")
    job = request.trained.model_copy(deep=True)
    spec, _ = without_data(job)
    if job.lora and not loaded.quantize:
        job.lora.quantize = None
        job.lora = job.lora if spec.source.base else None  # a new adapter changes nothing yet

    def load(dtype: Any) -> Any:
        device, none = loaded.compute_plan.device, targets.Targets()
        return loading.for_training(spec, dtype, job=job, targets=none, device=device).eval()

    engine = loaded.engine(examples.take(range(min(check.EXAMPLES, len(examples)))), load)
    return baseline.reference(engine, task, examples, np.arange(len(examples)))
