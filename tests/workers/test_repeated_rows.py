"""Workers read the launcher's division of the rows, and score the same ones as a lone process."""

import pytest

import tiny

pytestmark = pytest.mark.workers


def test_two_workers_leave_out_the_same_repeats_as_one(model):
    rows = [row | {"prompt": f"day {n}"} for n, row in enumerate(tiny.preferences(24))]
    keys = "eval.repeats=null", "data.holdout=4", "train={steps: 2, warmup: 0, learning_rate: 0.01}"
    first = tiny.train(model("llama"), rows[:16], *keys)
    more = f"data.test={tiny.write('test.jsonl', rows[8:])}", "train.seed=1"
    alone, shared = (
        tiny.train(first.path, rows[:20], *keys, *more, f"compute.workers={count}").summary
        for count in (1, 2)
    )
    assert alone["rows/test_repeated"] > 0
    for key in ("eval/loss", "test/loss", "with_repeats/test/loss", "rows/test_repeated"):
        assert shared[key] == pytest.approx(alone[key], rel=1e-4)
