"""A stored job as the template for a new run, as in `tunewell train RUN/job.yaml model=OTHER`.

A run's job has every default filled in, and many of those suit only its own model.
"""

from pathlib import Path

from tunewell.job.schema import Job
from tunewell.runs.folder import RunFolder

# These say which rows are read, and how. No model has a say in them.
_OF_THE_SOURCES = {
    "data.train", "data.eval", "data.test", "data.corpus", "data.columns", "data.label_type",
}  # fmt: skip
# These follow from the training rows, so they are chosen again only for other rows.
_OF_THE_ROWS = {"data.labels"}
# These may be wrong for another model. They serve if a run has not recorded its defaults.
_OF_THE_MODEL = {
    "data.max_length", "data.max_target_length", "data.template", "data.prompt_prefix",
    "data.query_prefix", "data.passage_prefix", "train.fit_head",
}  # fmt: skip


def default_folds(folder: RunFolder) -> set[str]:
    """Return the keys by which a run was cross-validated, if that was tunewell's choice.

    A new run makes that choice again, since its other keys may rule the folds out.
    """
    defaulted = folder.read_setup().defaulted or ()
    return {"eval.folds", "data.holdout"} if "eval.folds" in defaulted else set()


def keys_to_choose_again(
    folder: RunFolder, stored: Job, model: str, has_new_rows: bool
) -> set[str]:
    """Return the keys of a stored job that must not carry over to a run of another model.

    Args:
        folder: The run or the sweep that holds the job.
        stored: The job as it is stored.
        model: The new run's model.
        has_new_rows: Whether the new run has other training data too.
    """
    defaulted = folder.read_setup().defaulted
    if defaulted is None:
        # A sweep's job has no defaults filled in, and a run's own model suits all of its job.
        is_run = (folder.path / "status.json").is_file()
        is_own_model = Path(model).resolve().is_relative_to(folder.path.resolve())
        is_other_model = model != stored.model and not is_own_model
        return stored.filled_keys() & _OF_THE_MODEL if is_run and is_other_model else set()
    keys = stored.filled_keys().intersection(defaulted) - _OF_THE_SOURCES
    return keys if has_new_rows else keys - _OF_THE_ROWS
