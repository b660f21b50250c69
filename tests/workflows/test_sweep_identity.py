"""A stored sweep is found again, whatever happens to the defaults and whichever keys are added."""

import pytest

from tunewell.job import loading
from tunewell.job.schema import Train
from tunewell.workflows.sweep import identity

JOB = {"model": "org/base", "data": {"train": "org/rows"}, "sweep": {"space": {"train.epochs": [1, 2]}}}  # fmt: skip
MIXTURE = {"data": {"train": [{"path": "org/a", "weight": 2}, {"path": "org/b", "weight": 1}]}}
SECTIONS = {"lora": {}, "distill": {"teacher": "org/big"}, "grpo": {"rewards": "json"}}


# The identities are those that commit e576bff stored.
@pytest.mark.parametrize(
    ("changes", "stored"),
    [
        ({}, "51c6ef81e588"),
        (MIXTURE, "e68c5c6f5258"),
        (SECTIONS, "e5a0f902c1be"),
        ({"version": 1}, "802eed7b986a"),
    ],
)
def test_a_job_keeps_the_identity_that_its_sweep_has_stored(changes, stored):
    assert identity.of_job(loading.load(None, JOB, changes)).startswith(stored)


def test_a_changed_default_and_a_new_key_leave_the_identity_alone():
    class LaterTrain(Train):
        clip: float = 5.0
        new_key: str = "default"

    job = loading.load(None, JOB)
    later = job.model_copy(update={"train": LaterTrain()})
    assert identity.of_job(later) == identity.of_job(job)


def test_only_a_key_that_differs_from_its_first_default_makes_another_sweep():
    plain, same, other = (
        identity.of_job(loading.load(None, JOB, *keys))
        for keys in ([], ["train.seed=0"], ["train.seed=1"])
    )
    assert plain == same != other
