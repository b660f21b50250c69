"""Makes a trial's job from a sweep's."""

from typing import Any

from tunewell.job import loading
from tunewell.job.schema import Job


def trial_job(job: Job, values: dict[str, Any], **keys: Any) -> Job:
    """Returns the sweep's job with these `values` for the searched keys, and any further `keys`."""
    base = job.model_dump(exclude_unset=True, exclude_none=True, exclude={"sweep", "name"})
    # A section among the values replaces the job's own, which it would otherwise be merged into.
    cleared = [{key: None} for key, value in values.items() if isinstance(value, dict)]
    return loading.load(
        None, base, *cleared, *({key: value} for key, value in values.items()), keys
    )
