from pathlib import Path

import pytest
from transformers import AutoTokenizer

import tiny
import tunewell
from tunewell.models.spec import ModelSpec
from tunewell.rendering.texts import TruncatingTokenizer

# It closes no reply, so training appends the end token to it.
OWN = (
    "{% for m in messages %}{{ m.role | upper if loud else m.role }}: {{ m.content }}\n{% endfor %}"
)
CHAT = [{"role": "user", "content": "the day"}, {"role": "assistant", "content": "was hot"}]
KEYS = ("data.template_args.loud=true", "data.prompt_prefix=Say")


def state_of(tokenizer):
    settings = ("chat_template", "padding_side", "truncation_side", "special_tokens_map")
    return [tokenizer.backend_tokenizer.to_str(), *(getattr(tokenizer, key) for key in settings)]


@pytest.fixture
def loaded(monkeypatch):
    """Collect each tokenizer that a command loads, with the state that it starts in."""
    tokenizers = []
    construct = ModelSpec.__init__

    def record(spec, *args, **kwargs):
        construct(spec, *args, **kwargs)
        tokenizers.append((spec.tokenizer, state_of(spec.tokenizer)))

    monkeypatch.setattr(ModelSpec, "__init__", record)
    return tokenizers


@pytest.mark.parametrize("task", ["sft", "dpo", "reward"])
def test_the_trained_template_is_saved_and_the_shared_tokenizer_is_unchanged(model, loaded, task):
    row = {"messages": CHAT}
    if task != "sft":
        row = {"chosen": CHAT, "rejected": [CHAT[0], CHAT[1] | {"content": "rain"}]}
    job = model("llama", template=OWN), [row], f"task={task}", *KEYS[: 1 if task == "reward" else 2]
    trained = tiny.examples(tiny.prepared(*job))[0].segments()[0].tokens.tolist()
    run = tiny.train(*job, "train.steps=1")
    tunewell.predict(
        run, [{"messages": CHAT}], **({} if task == "reward" else {"max_new_tokens": 1})
    )

    assert len(loaded) >= 3
    for tokenizer, state in loaded:
        assert state_of(tokenizer) == state
    saved = AutoTokenizer.from_pretrained(run.path / "model")
    assert saved.apply_chat_template(CHAT)["input_ids"] == trained
    assert saved.decode(trained).startswith("USER: ")
    assert trained[-1] == saved.eos_token_id


def test_the_template_is_saved_when_documents_come_before_the_conversations(model):
    sources = [
        tiny.write("a.jsonl", [{"text": "the day"}]),
        tiny.write("b.jsonl", [{"messages": CHAT}]),
    ]
    run = tiny.train(
        model("llama", template=OWN), f"[{', '.join(sources)}]", *KEYS, "train.steps=1"
    )
    saved = AutoTokenizer.from_pretrained(run.path / "model")
    assert saved.apply_chat_template(CHAT, tokenize=False).startswith("USER: Saythe day")


def test_renderers_with_different_variables_share_one_tokenizer(model):
    quiet = tiny.prepared(model("llama", template=OWN), [{"messages": CHAT}]).task.renderer
    loud = quiet.with_variables({"loud": True})
    assert loud.tokenizer is quiet.tokenizer
    prompts = [each.prompt_ids({"messages": [CHAT]}) for each in (quiet, loud)]
    assert quiet.tokenizer.batch_decode(prompts) == ["user: the day\n", "USER: the day\n"]


def test_an_edited_template_file_tokenizes_again_and_warns_once_of_a_missing_bos(model, caplog):
    job = model("llama", bos=True), [{"messages": CHAT}], "data.template=own.jinja"
    for opening in ("one ", "two "):
        caplog.clear()
        Path("own.jinja").write_text(opening + OWN)
        ready = tiny.prepared(*job)
        assert ready.spec.tokenizer.decode(tiny.examples(ready)[0].tokens).startswith(opening)
        assert caplog.text.count("The template doesn't open with") == 1


@pytest.mark.parametrize("row", [["the very hot day " * 4], ["the very hot day " * 4, "sun"]])
def test_truncating_leaves_no_limit_on_the_tokenizer(row):
    tokenizer = tiny.tokenizer(encoder=True)
    state = state_of(tokenizer)
    assert len(TruncatingTokenizer(tokenizer, 6, pairs=len(row) > 1)([row]).ids[0]) == 6
    assert state_of(tokenizer) == state
