"""Which true answers the built-in reward `answer` reads, and rewards that never apply."""

import pytest

import contract
import tiny
import tunewell
from tunewell.tasks.grpo import true_answers

SMALL = "task=grpo", "grpo={samples: 2, max_new_tokens: 3}"
WORKED = "Let $n = 3$. Then $n - 1 = 2$ is the least, since $5$ fails."


def rows_with(count, **columns):
    return [row | columns for row in contract.prompts(count)]


@pytest.mark.parametrize(
    ("named", "columns", "expected"),
    [
        (None, ["solution", "final_answer"], "final_answer"),
        (None, ["answer", "Final_Answer"], "Final_Answer"),
        (None, ["solution", "answer"], "answer"),
        ("solution", ["solution", "final_answer"], "solution"),
    ],
)
def test_the_column_of_final_answers_is_preferred(named, columns, expected):
    assert true_answers.choose_column(named, columns) == expected


@pytest.mark.parametrize(
    "cell",
    [
        WORKED, [WORKED], "Tom has 3 apples and buys 4 more, so he has 7.", "3 + 4 = 7\n7 * 2 = 14",
        r"One root is \boxed{1}, and the other is \boxed{2}.", r"\boxed{}", r"So \boxed{4",
        ["1", "2"], "['1', '2']", {"value": 2}, "It follows by induction. " * 20,
        r"$$\begin{aligned} 2x - 2 &= 16 \\ 2x &= 18 \\ x &= 9 \end{aligned}$$",
    ],
)  # fmt: skip
def test_a_true_answer_in_doubt_is_not_read(cell):
    answer, doubt = true_answers.read(cell)
    assert answer == "" and doubt


def test_the_column_is_named_and_one_in_doubt_is_refused(model, capsys):
    rows = rows_with(2, solution=WORKED, final_answer=["2"])
    tiny.prepared(model("llama"), rows, *SMALL, "grpo.rewards=answer")
    assert "true answers from the column 'final_answer'" in capsys.readouterr().err
    with pytest.raises(tunewell.Refused, match=r"'solution' in 2 of 2 rows.*line 1.*answer:COLUMN"):
        tiny.prepared(model("llama"), rows, *SMALL, "grpo.rewards=answer:solution")


@pytest.mark.integration
def test_an_evaluation_refuses_true_answers_in_doubt(model):
    file = tiny.write("a.jsonl", rows_with(2, solution=WORKED))
    with pytest.raises(tunewell.Refused, match="can't read a final answer"):
        tunewell.eval(model("llama"), str(file), *SMALL, "grpo.rewards=answer")


def test_a_reward_that_never_applies_is_named_and_has_no_figure(model, capsys):
    keys = "grpo.rewards=answer", "data.on_bad_row=skip", "train.steps=2", "data.holdout=2"
    run = tiny.train(model("llama"), rows_with(6, solution=WORKED), *SMALL, *keys)
    said = capsys.readouterr().err
    assert "Such rows get no reward" in said
    assert "answer never applied: it returned None for every answer in the last 2 steps" in said
    assert "rewards are equal" not in said
    assert "reward" not in (run.path / "metrics.jsonl").read_text().replace("eval/reward", "")
    assert "eval/reward/answer" not in run.summary
    assert "never applied" in (run.path / "report.html").read_text()


@pytest.mark.integration
def test_a_reward_may_apply_in_some_steps_and_evaluations_only(model):
    calls = []

    def at_times(completions, **_):
        calls.append(None)
        return [None if len(calls) % 2 else 1.0] * len(completions)

    keys = "train.steps=4", "data.holdout=2"
    run = tiny.train(
        model("llama"), contract.prompts(6), *SMALL, *keys, grpo={"rewards": [at_times]}
    )
    assert tiny.steps(run, "reward/at_times") == [1, 1]
