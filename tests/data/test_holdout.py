import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
import tunewell
from tunewell import Refused
from tunewell.data.holdout import families, held_out, with_every_label
from tunewell.data.labels.targets import strata
from tunewell.prepare.examples import prepare
from tunewell.prepare.holding_out import RARE_LABELS
from tunewell.prepare.inputs import open_inputs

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


@given(rows, st.booleans(), st.integers(1, 20), st.integers(0, 5))
def test_exchanging_rows_splits_no_family_and_loses_no_label(rows, grouped, wanted, seed):
    texts, groups, labels = np.array(rows).T
    family = families(texts, groups) if grouped else texts
    even = held_out(family, None, labels, wanted, seed)
    mask = with_every_label(even, family, labels, wanted, seed)
    assert not set(family[mask]) & set(family[~mask])
    assert set(labels[~mask]) == set(labels) and set(labels[mask]) >= set(labels[even])
    assert set(labels[even]) != set(labels) or (mask == even).all()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("group_size", [1, 4])
@pytest.mark.parametrize("is_multi_label", [False, True])
def test_every_label_that_can_spare_a_row_is_held_out(seed, group_size, is_multi_label):
    flags = np.zeros((1000, 5), bool)
    for label, count in enumerate([1, 2, 3, 5]):
        flags[np.arange(count) * 40 + label * 8, label] = True
    flags[:, 4] = True if is_multi_label else ~flags.any(1)
    labels = flags if is_multi_label else flags.argmax(1)
    family = np.arange(1000) // group_size
    even = held_out(family, None, strata(labels), 40, seed)
    mask = with_every_label(even, family, labels, 40, seed)
    assert flags[mask].sum(0)[:4].tolist() == [0, 1, 1, 1] and mask.sum() == 40


def test_a_holdout_too_small_for_every_label_keeps_its_size():
    labels, family = np.arange(200) % 20, np.arange(200)
    even = held_out(family, None, labels, 5, 0)
    assert (with_every_label(even, family, labels, 5, 0) == even).all()


def with_rare_label(count):
    return [{"text": f"day {n}", "label": "hot" if n < count else "cold"} for n in range(200)]


def test_the_default_holdout_grows_to_have_every_label(model):
    data = [{"text": f"day {n}", "label": f"kind {n % 8}"} for n in range(48)]
    assert sorted(
        tiny.prepared(model("bert"), data, "data.holdout=null").splits["eval"].labels
    ) == list(range(8))


def test_a_resumed_run_keeps_its_holdout_whether_or_not_rows_were_exchanged(model):
    source = tiny.write("rare.jsonl", with_rare_label(3))
    first = tiny.prepared(model("bert"), source, "data.holdout=20")
    assert first.facts["absent_labels"] == {"eval": []}
    resumed = prepare(open_inputs(first.job), first.fingerprints)
    assert resumed.splits["eval"].ids.tolist() == first.splits["eval"].ids.tolist()

    del first.fingerprints[RARE_LABELS]
    resumed = prepare(open_inputs(first.job), first.fingerprints)
    both = resumed.splits["train"].joined(resumed.splits["eval"])
    even = held_out(both.column("texts"), None, both.labels, 20, first.job.train.seed)
    assert resumed.splits["eval"].ids.tolist() == np.flatnonzero(even).tolist()


def test_a_label_that_cannot_be_evaluated_is_named_before_and_after_training(model):
    keys, data = [f"model={model('bert')}", "train.steps=1"], {"train": with_rare_label(1)}
    warnings = tunewell.plan(*keys, data=data, measure=False)["warnings"]
    findings = tunewell.train(*keys, data=data).summary["verdict/findings"]
    for messages in (warnings, findings):
        assert any("row has the label 'hot', so macro_f1" in message for message in messages)
