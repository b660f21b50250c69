"""`train.token_dropout`, which leaves tokens out of a classifier's training texts."""

import numpy as np
import pytest

import tiny
from tunewell.data.examples import Example
from tunewell.tasks.classify import token_dropout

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


def test_it_is_the_default_only_after_a_fitted_head_on_few_rows(model, monkeypatch):
    def share_of_tokens(*keys):
        ready = tiny.prepared(model("bert"), tiny.labelled(30), *keys)
        whole = ready.splits["train"].all()
        return sum(map(len, ready.task.make_step(whole, 0, 1))) / sum(map(len, whole))

    assert 0.8 < share_of_tokens("train.fit_head=true") < 1
    assert share_of_tokens("train.fit_head=false") == 1
    assert share_of_tokens("train.fit_head=true", "train.token_dropout=0") == 1
    monkeypatch.setattr("tunewell.prepare.starting_point.ROWS_WITHOUT_TOKEN_DROPOUT", 30)
    assert share_of_tokens("train.fit_head=true") == 1
