import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from tunewell import Refused
from tunewell.data.holdout import held_out

rows = st.lists(
    st.tuples(st.integers(0, 40), st.integers(0, 25), st.integers(0, 3)), min_size=2, max_size=80
)


@given(rows, st.booleans(), st.integers(1, 20), st.integers(0, 5))
def test_copies_and_groups_stay_on_one_side_and_every_label_is_trained(rows, grouped, wanted, seed):
    texts, groups, labels = np.array(rows).T
    mask = held_out(texts, groups if grouped else None, labels, wanted, seed)
    assert not set(texts[mask]) & set(texts[~mask])
    assert not grouped or not set(groups[mask]) & set(groups[~mask])
    assert set(labels[~mask]) == set(labels)


@pytest.mark.parametrize("seed", range(3))
def test_each_label_gives_its_share(seed):
    labels = np.repeat([0, 1, 2], [700, 250, 50])
    mask = held_out(np.arange(1000), None, labels, 100, seed)
    assert np.bincount(labels[mask]).tolist() == [70, 25, 5]
    assert (mask != held_out(np.arange(1000), None, labels, 100, seed + 1)).any()


@pytest.mark.parametrize("seed", range(6))
def test_a_family_that_is_most_of_the_data_is_never_held_out(seed):
    texts = np.array([0] * 99 + [1])
    assert held_out(texts, None, np.zeros(100, int), 10, seed).sum() <= 1


def test_a_job_holds_out_by_group(model):
    data = [row | {"Customer": f"c{index // 5}"} for index, row in enumerate(tiny.labelled(60))]
    ready = tiny.prepared(model("bert"), data, "data.holdout=25%", "data.group_by=customer")
    train, held = ({data[i]["Customer"] for i in ready.splits[s].ids} for s in ("train", "eval"))
    assert (len(train), len(held), train & held) == (9, 3, set())


def test_answers_to_one_prompt_stay_on_one_side(model):
    data = [{"prompt": f"day {n // 3}", "completion": f" hot {n}"} for n in range(60)]
    ready = tiny.prepared(model("llama"), data, "data.holdout=12")
    assert (ready.facts["rows"]["eval"], ready.facts["overlap"]) == (12, {"eval": 0})


@pytest.mark.parametrize(
    ("holdout", "message"), [("6", "leaves none"), ("2", "No row can be held out")]
)
def test_a_holdout_that_cannot_be_had_is_refused(model, holdout, message):
    with pytest.raises(Refused, match=message):
        tiny.prepared(model("bert"), tiny.labelled(3) * 2, f"data.holdout={holdout}")
