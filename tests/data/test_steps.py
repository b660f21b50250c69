import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunewell.data.order import permutation, scrambled
from tunewell.data.steps import StepPlan, micro_batches, schedule
from tunewell.job.schema import Train

lengths = st.lists(st.integers(1, 50), min_size=1, max_size=60).map(np.array)


@given(
    lengths, st.integers(1, 80), st.sampled_from(["batch_size", "batch_tokens"]), st.integers(0, 9)
)
def test_each_epoch_holds_each_example_once_in_whichever_order_steps_are_asked(
    lengths, size, key, seed
):
    settings = Train(**{key: size}, epochs=2, seed=seed)
    plan, backwards = StepPlan(lengths, settings), StepPlan(lengths, settings)
    steps = [plan.examples(step) for step in range(1, plan.steps + 1)]
    for step in range(plan.steps, 0, -1):
        assert backwards.examples(step).tolist() == steps[step - 1].tolist()
    for epoch in np.split(np.concatenate(steps), 2):
        assert sorted(epoch) == list(range(len(lengths)))
    assert sum(map(plan.ends_epoch, range(1, plan.steps + 1))) == 2
    for step in steps:
        assert len(step) == 1 or (len(step) if key == "batch_size" else lengths[step].sum()) <= size


@pytest.mark.parametrize(
    ("length", "steps"), [({"epochs": 0.5}, 5), ({"epochs": 2.3}, 23), ({"steps": 31}, 31)]
)
def test_the_number_of_steps(length, steps):
    assert StepPlan(np.ones(38), Train(batch_size=4, **length)).steps == steps


def test_the_order_is_splitmix64_and_differs_between_epochs_and_seeds():
    # The generator's published first outputs for the seed 0.
    assert scrambled(np.array([1, 2]), 0).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]
    orders = {tuple(permutation(20, seed, epoch)) for seed in range(3) for epoch in range(3)}
    assert len(orders) == 9


@given(lengths, st.integers(1, 120), st.booleans())
def test_micro_batches_hold_each_example_once_within_the_budget(lengths, budget, padded):
    passes = micro_batches(lengths, budget, padded=padded)
    assert sorted(np.concatenate(passes)) == list(range(len(lengths)))
    for part in passes:
        size = lengths[part].max() * len(part) if padded else lengths[part].sum()
        assert size <= budget or len(part) == 1


@given(st.lists(st.integers(1, 300), min_size=1, max_size=40), st.integers(1, 6), st.booleans())
def test_workers_share_a_step_evenly_by_tokens(lengths, workers, padded):
    lengths = np.array(lengths)
    shares = [
        [int(p) for part in passes for p in part]
        for passes in schedule(lengths, 256, workers, padded=padded)
    ]
    assert sorted(p for share in shares for p in share) == list(range(len(lengths)))
    loads = [lengths[share].sum() for share in shares]
    assert len(loads) == workers and max(loads) - min(loads) <= lengths.max()
