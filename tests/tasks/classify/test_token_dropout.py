"""`train.token_dropout`, which leaves tokens out of a classifier's training texts."""

import numpy as np
import pytest

import tiny
from tunewell.data.examples import Example
from tunewell.tasks.classify import token_dropout
from tunewell.training.frozen import linear_probe

SPECIAL = [0, 1]


def example_of(words):
    tokens = np.r_[0, 2 + np.arange(words), 1]
    return Example(7, tokens, {"token_type_ids": tokens % 2}, label=2, num_targets=0.5)


@pytest.mark.parametrize("seed", range(3))
def test_a_share_of_the_ordinary_tokens_goes_and_all_else_stays(seed):
    whole = example_of(2000)
    cut = token_dropout.apply(whole, 0.1, SPECIAL, seed, 1)
    assert len(cut) / len(whole) == pytest.approx(0.9, abs=0.03)
    assert (cut.tokens[0], cut.tokens[-1], cut.label, cut.num_targets) == (0, 1, 2, 0.5)
    assert (np.diff(cut.tokens[:-1]) > 0).all()
    assert (cut.fields["token_type_ids"] == cut.tokens % 2).all()
    again, later = (token_dropout.apply(whole, 0.1, SPECIAL, seed, step) for step in (1, 2))
    assert cut.tokens.tolist() == again.tokens.tolist() != later.tokens.tolist()


def test_a_text_never_loses_all_of_its_words():
    assert all(
        len(token_dropout.apply(example_of(1), 0.9, SPECIAL, 0, step)) == 3 for step in range(20)
    )


@pytest.mark.parametrize(
    ("penalty", "keys", "many_rows", "drops"),
    [
        (0.1, [], 5000, True),
        (0.1, ["train.token_dropout=0"], 5000, False),
        (0.1, [], 30, False),
        (1.0, [], 5000, False),
        (1.0, ["train.token_dropout=0.1"], 5000, True),
    ],
)
def test_it_is_the_default_only_where_a_fitted_head_tells_few_rows_apart(
    model, monkeypatch, penalty, keys, many_rows, drops
):
    monkeypatch.setattr("tunewell.training.frozen.regression.choose_penalty", lambda rows: penalty)
    monkeypatch.setattr(token_dropout, "MANY_ROWS", many_rows)
    ready = tiny.prepared(model("bert"), tiny.labelled(30), "train.fit_head=true", *keys)
    ready.task.targets.fitted_head = linear_probe.fit_head(ready, "cpu")
    whole = ready.splits["train"].all()
    assert (sum(map(len, ready.task.make_step(whole, 0, 1))) < sum(map(len, whole))) == drops
