"""`chat`, `predict` on standard input, and an evaluation's own answers."""

import json

import pytest
import transformers
from typer.testing import CliRunner

import tiny
import tunewell
from tunewell.cli.commands import app

TURNS = "{% for m in messages %}{{ m.role }}<s>{{ m.content }}</s>{% endfor %}{{ 'assistant<s>' if add_generation_prompt }}"


def plain_answer(folder, turns, most):
    words = transformers.AutoTokenizer.from_pretrained(folder)
    asked = words.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    ids = transformers.AutoModelForCausalLM.from_pretrained(folder).generate(
        **asked, max_new_tokens=most
    )
    return words.decode(ids[0, asked["input_ids"].shape[1] :], skip_special_tokens=True).strip(" ")


def test_chat_streams_word_by_word(model):
    rows = [{"prompt": "hot day", "completion": "cold and mild and hot"}] * 4
    run = tiny.train(model("llama", template=TURNS), rows, "train={steps: 40, learning_rate: 0.01}")
    assert list(tunewell.chat(run)("hot day")) == ["cold", " and", " mild", " and", " hot"]


def test_chat_keeps_the_history(model):
    folder = model("llama", template=TURNS)
    ask = tunewell.chat(folder, "compute.precision=fp32", system="mild", max_new_tokens=12)
    turns = [{"role": "system", "content": "mild"}]
    for message in ("hot day", "and then"):
        turns.append({"role": "user", "content": message})
        pieces = list(ask(message))
        assert "".join(pieces) == plain_answer(folder, turns, 12)
        turns.append({"role": "assistant", "content": "".join(pieces)})


def test_a_long_chat_drops_its_oldest_turns_and_says_so(model):
    words = ["chat", model("gpt2", template=TURNS), "--max-new-tokens", "3"]
    result = CliRunner().invoke(app, words, input=f"{'hot ' * 100}\n\n" * 5)
    assert result.exit_code == 0 and result.stdout.count("\n") >= 3
    assert "oldest exchange is left out" in result.stderr
    result = CliRunner().invoke(app, words, input="hot " * 300)
    assert result.exit_code == 2 and "no room to answer" in result.stderr
    with pytest.raises(tunewell.Refused, match="doesn't write"):
        tunewell.chat(model("bert", head=["a", "b"]))


@pytest.mark.parametrize(
    "piped",
    [
        '{"note": "hot, sun"}\n{"note": "ice"}\n',
        'id,Note\n1,"hot, sun"\n2,ice\n',
        "hot, sun\nice\n",
    ],
)
def test_predict_reads_standard_input(model, piped):
    rows = [{"note": row["text"], "label": row["label"]} for row in tiny.labelled(6)]
    run = tiny.train(model("bert"), rows, "train.steps=1")
    result = CliRunner().invoke(app, ["predict", run.name, "-"], input=piped)
    expected = tunewell.predict(run, [{"note": "hot, sun"}, {"note": "ice"}])
    assert list(map(json.loads, result.stdout.splitlines())) == expected


def test_bare_lines_are_not_split_for_a_run_on_numbered_columns(model):
    with open("train.tsv", "w") as file:
        file.writelines(f"{row['text']}\t{row['label']}\n" for row in tiny.labelled(6))
    run = tiny.train(
        model("bert"), "train.tsv", "train.steps=1", "data.columns={text: 1, label: 2}"
    )
    result = CliRunner().invoke(app, ["predict", run.name, "-"], input="hot, sun\n")
    assert [json.loads(result.stdout)] == tunewell.predict(run, [{"text": "hot, sun"}])


def test_an_evaluation_answers_a_sample_as_plain_transformers_does(model):
    rows = [
        {"prompt": word, "completion": name}
        for name, words in tiny.TOPICS.items()
        for word in words
    ]
    held_out = [*rows[:3], rows[5] | {"completion": "teal"}]
    settings = (
        "train={steps: 40, learning_rate: 0.02, batch_size: 12}",
        "eval={every: 20, samples: 4, metric: exact_match}",
        f"data.eval={tiny.write('eval.jsonl', held_out)}",
    )
    run = tiny.train(model("llama", template=TURNS), rows, *settings)
    turns = [[{"role": "user", "content": row["prompt"]}] for row in held_out]
    theirs = [plain_answer(run.path / "model", each, 20) for each in turns]
    samples = json.loads((run.path / "evaluation.json").read_text())["samples"]
    assert [sample["text"] for sample in samples] == theirs == ["low", "low", "low", "mid"]
    assert [sample["expected"] for sample in samples] == ["low", "low", "low", "teal"]
    assert run.summary["eval/exact_match"] == tunewell.eval(run, held_out)["exact_match"] == 0.75
    assert run.summary["fast_path"]
