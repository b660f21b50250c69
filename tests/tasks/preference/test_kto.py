import pytest
import trl

import contract
import tiny
import tunewell
import with_trl
from tunewell.tasks.preference.kto import Kto

TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}{{ 'assistant:' if add_generation_prompt }}"


@pytest.mark.parametrize("lora", [[], ["lora={rank: 4, alpha: 64}"]], ids=["full", "lora"])
def test_losses_and_gradients_equal_trls(model, lora):
    """Most answers are good and alike, so the model moves towards other rows' answers too."""
    rows = [row | {"label": n % 4 > 0} for n, row in enumerate(contract.rated(16)[::2])]
    folder = model("llama", config=with_trl.CALM)
    settings = trl.KTOConfig(**with_trl.settings(8), beta=0.5, undesirable_weight=1.5)
    inputs = with_trl.inputs(with_trl.unmoved(folder, rows, *lora), rows)
    trainer = trl.KTOTrainer(args=settings, **inputs)
    # It shuffles the rows before it takes each one's neighbour for the baseline.
    rows.sort(key=lambda row: list(trainer.train_dataset["prompt"]).index(row["prompt"]))
    keys = "train={beta: 0.5, class_weights: {bad: 1.5}}", "compute.micro_batch_tokens=60"
    run = with_trl.train(folder, rows, *lora, *keys)
    with_trl.assert_same_steps(run, trainer)
    assert tiny.steps(run, "kl") == pytest.approx(with_trl.logged(trainer, "kl"), abs=1e-4)
    assert tiny.steps(run, "kl")[1] > 1e-3


def test_it_learns_to_tell_good_answers_from_bad_ones(model):
    keys = "train={steps: 10, learning_rate: 0.01}", "data.holdout=20", "eval.metric=accuracy"
    run = tiny.train(model("llama", config=with_trl.CALM), contract.rated(60), *keys)
    assert run.summary["task"] == "kto" and run.summary["eval/accuracy"] >= 0.9


def chat(answer):
    return [{"role": "user", "content": "hot"}, {"role": "assistant", "content": answer}]


@pytest.mark.parametrize(
    ("row", "good", "bad"),
    [
        (lambda text, mark: {"messages": chat(text), "label": mark}, True, False),
        (lambda text, mark: {"prompt": chat(text)[:1], "completion": chat(text)[1:], "label": mark}, True, False),
        (lambda text, mark: {"instruction": "hot", "output": text, "kto_tag": mark}, "TRUE", "FALSE"),
        (lambda text, mark: {"question": "hot", "answer": text, "thumbs": mark}, "Up", "down"),
        (lambda text, mark: {"prompt": "hot", "response": text, "feedback": mark}, "👍", "👎"),
    ],
)  # fmt: skip
def test_each_layout_of_ratings_is_recognised(model, row, good, bad):
    ready = tiny.prepared(model("llama", template=TURNS), [row("sun", good), row("ice", bad)])
    shown = [ready.task.describe(example) for example in tiny.examples(ready)]
    assert isinstance(ready.task, Kto)
    assert [(each["supervised"], each["rating"]) for each in shown] == [
        (" sun</s>", "good"),
        (" ice</s>", "bad"),
    ]


def test_a_rating_that_is_neither_names_its_row(model):
    rows = contract.rated(4)
    rows[2]["label"] = "so-so"
    with pytest.raises(tunewell.Refused, match=r"train.jsonl, line 3.*'so-so'.*true or false"):
        tiny.prepared(model("llama"), rows, "task=kto")


def test_ratings_of_mostly_one_kind_bring_advice(model, capsys):
    rows = [row | {"label": n > 0} for n, row in enumerate(contract.rated(6))]
    tiny.prepared(model("llama"), rows)
    assert "5 good answers and 1 bad. Consider train.class_weights" in capsys.readouterr().err
