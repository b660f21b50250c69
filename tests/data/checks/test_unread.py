"""Whatever a row holds is used, or is named as unused before training."""

import json
import re
import shlex
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet
import pytest

import published
import tiny
import tunewell
from tunewell import Refused
from tunewell.cli import views


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


@pytest.fixture
def plan(model):
    def facts(rows, *keys, kind="llama", **options):
        data = {"train": rows, "holdout": 0}
        return tunewell.plan(f"model={model(kind, **options)}", *keys, data=data, measure=False)

    return facts


def texts(model_folder, source, *keys):
    ready = tiny.prepared(model_folder, source, *keys)
    return [ready.task.describe(example)["pieces"] for example in tiny.examples(ready)]


def test_history_is_learned_and_the_context_stays_with_the_last_prompt(plan):
    row = {"instruction": "Q2", "input": "C", "output": "A2", "history": [["Q1", "A1"]]}
    example = plan([row], "data.template=chatml")["example"]
    assert example["supervised"] == "A1<|im_end|>A2<|im_end|>"
    assert "user\nQ1<|im_end|>" in example["text"] and "user\nQ2\n\nC<|im_end|>" in example["text"]


@pytest.mark.parametrize(
    "mark", [{"loss_mask": 0}, {"loss_weight": 0.0}, {"train": False}, {"loss": "false"}]
)
def test_a_turn_that_is_marked_in_any_spelling_is_not_learned(plan, mark):
    turns = [
        turn("user", "q"),
        turn("assistant", "no", **mark),
        turn("user", "q"),
        turn("gpt", "yes"),
    ]
    facts = plan([{"messages": turns}])
    assert (facts["example"]["supervised"], facts["warnings"]) == ("yes</s>", [])


@pytest.mark.parametrize(
    "content",
    [
        [{"type": "text", "value": "a"}, {"type": "text", "value": "b"}],
        [{"type": "output_text", "text": "ab"}],
        [{"type": "text", "text": "ab", "image_url": None}],
    ],
)
def test_text_parts_are_read_in_any_spelling(plan, content):
    rows = [{"messages": [turn("user", "q"), turn("assistant", content)]}]
    assert plan(rows)["example"]["supervised"] == "ab</s>"


def test_calls_and_reasoning_may_be_parts(model):
    call = {"name": "f", "arguments": {"a": 1}}
    parts = [
        {"type": "reasoning", "value": "why"},
        {"type": "tool_call", "value": json.dumps(call)},
    ]
    fields = turn("assistant", None, reasoning_content="why", tool_calls=[{"function": call}])
    rows = [
        {"messages": [turn("user", "q"), reply]} for reply in (turn("assistant", parts), fields)
    ]
    first, second = texts(published.language_model(model, "qwen3"), rows)
    assert first == second and "why" in first[1][0] and '{"a": 1}' in first[1][0]


@pytest.mark.parametrize(("column", "good", "bad"), [("label", True, False), ("kto_tag", 1, 0)])
def test_answers_marked_as_bad_are_skipped(plan, column, good, bad):
    rows = [row | {column: bad if n % 3 else good} for n, row in enumerate(tiny.exchanges(9))]
    facts = plan(rows, "task=sft")
    assert (facts["rows"]["train"], facts["skipped"]) == (3, 6)
    assert "because the answer is marked as bad" in facts["warnings"][0]


def test_openais_and_trls_preferences(plan):
    asked = {"messages": [turn("user", "The sky is")], "tools": [], "parallel_tool_calls": True}
    answers = {"preferred_output": "blue", "non_preferred_output": "green"}
    openai = {"input": asked} | {k: [turn("assistant", f" {v}.")] for k, v in answers.items()}
    implicit = {"chosen": "The sky is blue.", "rejected": "The sky is green."}
    for row in (openai, implicit):
        example = plan([row], "data.template=plain")["example"]
        assert example["text"] == "The sky is blue.</s>"
        assert (example["supervised"], example["rejected"]) == (" blue.</s>", " green.</s>")


def test_texts_that_refer_to_images_are_refused_until_those_are_ignored(plan):
    rows = [{"prompt": "<image>Who?", "completion": "Kane", "images": ["1.jpg"]}]
    with pytest.raises(Refused, match="row 1: <image> stands for a file in images") as refusal:
        plan(rows)
    (key,) = shlex.split(str(refusal.value).rpartition("set ")[2].rstrip("."))
    facts = plan(rows, key)
    assert (facts["unread_columns"], facts["warnings"]) == (["images"], [])


@pytest.mark.parametrize(
    ("column", "cell", "content"),
    [
        ("chat_history", [["a", "b"]], "earlier turns"),
        ("Complex_CoT", "first", "reasoning"),
        ("sample_weight", 2, "a mask or a weight"),
        ("is_correct", False, "how good an answer is"),
        ("sytem", "Be brief", "a system prompt"),
        ("audio_path", "a.wav", "images or sound"),
    ],
)
@pytest.mark.integration
def test_a_column_that_may_matter_is_warned_of_with_keys_that_work(plan, column, cell, content):
    rows = tiny.exchanges(3000)
    rows[-1] |= {column: cell, "source": "web"}
    facts = plan(rows, "data.columns={prompt: prompt, response: completion}")
    (warning,) = [warning for warning in facts["warnings"] if "not read" in warning]
    assert content in warning
    assert f"not read    {column.lower()}, source" in views.plan(facts)
    for key in shlex.split(" ".join(re.findall(r"'data\.[^']*'", warning))):
        again = plan(
            [rows[-1], rows[-1] | {column: True if cell is False else cell}], "task=sft", key
        )
        assert not any("not read" in warning for warning in again["warnings"])


def test_a_messages_unread_field_is_listed(plan):
    facts = plan([{"messages": [turn("user", "q", sent=5), turn("assistant", "a", mask=1)]}])
    assert facts["unread_columns"] == ["messages.sent", "messages.mask"]
    assert ["messages.mask" in warning for warning in facts["warnings"]] == [True]


@pytest.mark.parametrize(
    "row",
    [
        {"anchor": "q", "positive": "p", "negative": ["n1", "n2"]},
        {"query": "q", "pos": ["p"], "neg": ["n1", "n2"]},
        {"query": "q", "positive_passages": [{"text": "p"}], "negative_passages": [{"text": "n1"}, {"text": "n2"}]},
        {"anchor": "q", "positive": "p", "negative_1": "n1", "negative_2": "n2", "negative_3": ""},
    ],
)  # fmt: skip
def test_negatives_are_read_in_any_layout(plan, row):
    facts = plan([row], kind="bert")
    assert facts["task"] == "embed"
    assert facts["example"]["text"].split() == [f"<s>{text}</s>" for text in ("q", "p", "n1", "n2")]


def tool_rows():
    rows = []
    for name, argument, value in [("tide", "harbour", "Port 1"), ("timer", "minutes", 2)]:
        schema = {"type": "object", "properties": {argument: {"type": type(value).__name__}}}
        call = {"type": "function", "function": {"name": name, "arguments": {argument: value}}}
        messages = [turn("user", name), turn("assistant", None, tool_calls=[call])]
        rows.append({"messages": messages, "tools": [{"name": name, "parameters": schema}]})
    return rows


@pytest.mark.parametrize("saved_as", ["struct", "struct as json lines", "json", "save_to_disk"])
def test_nested_arrow_types_give_what_json_lines_give(model, saved_as):
    folder, rows, table = published.language_model(model, "qwen2_5"), tool_rows(), None
    expected = texts(folder, rows)
    features = datasets.Features({name: datasets.List(datasets.Json()) for name in rows[0]})
    if saved_as.startswith("struct"):
        table = pa.Table.from_pylist(rows)
        pyarrow.parquet.write_table(table, "rows.parquet")
    elif saved_as == "json":
        datasets.Dataset.from_list(rows, features).to_parquet("rows.parquet")
    else:
        datasets.Dataset.from_list(rows, features).save_to_disk("saved")
    source = "saved" if saved_as == "save_to_disk" else "rows.parquet"
    assert texts(folder, table.to_pylist() if "lines" in saved_as else source) == expected


def test_dotted_paths_reach_into_objects_and_lists(plan):
    row = {"question": "Who?", "answers": {"text": ["Kane", "Kane"], "answer_start": [1, 9]}}
    key = "data.columns={prompt: question, response: answers.text}"
    assert plan([row], key)["example"]["supervised"] == "Kane</s>"
    row["answers"]["text"][1] = "Harry Kane"
    with pytest.raises(Refused, match=r"a list of several texts.*COLUMN\.0"):
        plan([row], key)
    assert plan([row], key.replace("text", "text.1"))["example"]["supervised"] == "Harry Kane</s>"
    with pytest.raises(Refused, match="Under answers it has 'text', 'answer_start'"):
        plan([row], key.replace("text", "txt"))


def test_text_that_changes_on_its_way_is_counted(plan):
    rows = [{"prompt": text, "completion": "a"} for text in ("a</s>b", "cafÃ©", "x</s>y", "ok</s>")]
    control, garbled = plan(rows)["warnings"]
    assert control.startswith(
        "In 2 rows, some text spells one of the model's control tokens: '</s>'"
    )
    assert (
        "In 1 row, some text was garbled by a wrong encoding: 'Ã©' (first at data.train, row 2)"
        in garbled
    )


@pytest.mark.integration
def test_unknown_characters_are_named_and_scores_compare_with_the_true_text(model):
    folder = Path(tiny.save("narrow", "t5"))
    state = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = state["model"]["vocab"]
    vocabulary |= {f"unused{sign}": vocabulary.pop(sign) for sign in "{}"}
    state["model"]["unk_token"] = "<unk>"
    (folder / "tokenizer.json").write_text(json.dumps(state))
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"unk_token": "<unk>"}))

    rows = [{"prompt": "hot", "completion": "{sun}"}] * 4
    keys = (
        "train={steps: 80, learning_rate: 0.01, dropout: 0}",
        "eval={samples: 1, every: 80}",
        "data.eval=train.jsonl",
    )
    run = tiny.train(str(folder), rows, *keys)
    assert "In 4 rows, some text is not in the model's vocabulary, and becomes <unk>: '{', '}'" in (
        (run.path / "log.txt").read_text()
    )
    (sample,) = json.loads((run.path / "evaluation.json").read_text())["samples"]
    assert (sample["expected"], sample["text"], run.summary["eval/exact_match"]) == (
        "{sun}",
        "sun",
        0,
    )


def test_rows_between_two_stray_quotes_are_counted(plan):
    lines = [f"ticket {n},{'ab'[n % 2]}" for n in range(100)]
    lines[10], lines[87] = '"quoted start,a', 'a screen of 5",b'
    Path("a.csv").write_text("\n".join(["text,label", *lines]))
    (warning,) = plan("a.csv", "data.max_length=256", kind="bert")["warnings"][-1:]
    assert "'77 rows, up to line 89' (first at a.csv, line 12)" in warning


def test_an_unclosed_quote_costs_one_row_and_prose_in_quotes_is_not_doubted(plan):
    prose = '"Dear Sir,\nmy card, sadly, is late,\nand so, I write.\nYours, Ann",a'
    lines = [f"ticket {n},{'ab'[n % 2]}" for n in range(20)]
    Path("a.csv").write_text("\n".join(["text,label", prose, '"open,a', *lines]))
    facts = plan("a.csv", "data.on_bad_row=skip", kind="bert")
    assert (facts["rows"]["train"], facts["skipped"], len(facts["warnings"])) == (21, 1, 1)


def test_a_file_in_another_code_page_is_refused_or_doubted(plan, capsys):
    Path("a.csv").write_text("text;label\nГде моя карта;доставка\nВерните деньги;оплата", "cp1251")
    with pytest.raises(Refused, match=r"it looks like cp1251\. Save it as UTF-8"):
        plan("a.csv", kind="bert")
    Path("a.csv").write_text("text;label\nZażółć gęślą jaźń;płatność\nŁódź;dostawa", "cp1250")
    plan("a.csv", kind="bert")
    assert "Warning: a.csv: not UTF-8" in capsys.readouterr().err
