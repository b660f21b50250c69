import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from tunewell import Refused
from tunewell.data.chat.conversations import conversation_of
from tunewell.data.rows import BadRow, Chunk
from tunewell.rendering.templates import choice
from tunewell.rendering.templates.replies import Replies

LOOP = "{%% for m in messages %%}%s{%% endfor %%}{%% if add_generation_prompt %%}<|go|>assistant\n{%% endif %%}"
HEAD = "<|go|>{{ m.role }}\n"
# Each with what closes a reply, in the middle and at the end.
TEMPLATES = {
    "verbatim": (LOOP % (HEAD + "{{ m.content }}<|end|>\n"), "<|end|>", "<|end|>"),
    "trimmed": (LOOP % (HEAD + "{{ m.content | trim }} <|end|>"), " <|end|>", " <|end|>"),
    "closed at the very end": (LOOP % (HEAD + "{{ m.content }}<|end|>\n") + "{{ eos_token }}", "<|end|>", "<|end|>"),
    "last turn differs": (LOOP % (HEAD + "{{ m.content }}{{ eos_token if loop.last else '<|end|>' }}"), "</s>", "</s>"),
    "no end token": (LOOP % (HEAD + "{{ m.content }};"), ";</s>", ";</s>"),
}  # fmt: skip
THINKING = LOOP % (
    HEAD + "{% if m.role != 'assistant' %}{{ m.content }}{% elif not loop.last %}"
    "{{ m.content.split('</think>')[-1].strip() }}{% else %}<think>\n"
    "{{ m.content.split('</think>')[0].split('<think>')[-1].strip() if '</think>' in m.content }}"
    "\n</think>\n\n{{ m.content.split('</think>')[-1].strip() }}{% endif %}<|end|>\n"
)
TOOL = {"name": "weather", "parameters": {"type": "object"}}
CALL = {"name": "weather", "arguments": {"city": "Oslo"}}


def template(source, name="auto"):
    words = tiny.tokenizer(template=source, specials=("<|go|>", "<|end|>", *choice.CHATML_TOKENS))
    return choice.load(words, name, {}, "")


def replies(made, *turns, tools=None):
    roles = ["user", "assistant"] * len(turns)
    messages = [
        t if isinstance(t, dict) else {"role": r, "content": t}
        for r, t in zip(roles, turns, strict=False)
    ]
    conversation = conversation_of({"messages": [messages], "tools": [tools]}, answered=True)
    texts = Replies(made, last_only=False).render(conversation)
    return [each.text[start:end] for each in reversed(texts) for start, end in each.spans]


# Contents that echo each other and the templates' own words.
contents = st.lists(
    st.sampled_from(["a", "é", " ", "\n", "assistant", "user: ", "{{ x }}"]), max_size=5
).map(lambda parts: f"a{''.join(parts)}a")


@pytest.mark.parametrize("name", TEMPLATES)
def test_exactly_the_replies_and_their_end_tokens_are_supervised(name):
    source, middle, last = TEMPLATES[name]
    made = template(source)

    @given(st.lists(st.tuples(contents, contents), min_size=1, max_size=4))
    def check(exchanges):
        expected = [reply + middle for _, reply in exchanges[:-1]] + [exchanges[-1][1] + last]
        assert replies(made, *(turn for pair in exchanges for turn in pair)) == expected

    check()


@pytest.mark.parametrize("name", ["llama2", "alpaca", "chatml", "instruction-answer"])
def test_the_marked_tokens_decode_to_the_replies(model, name):
    long = model("llama", config={"max_position_embeddings": 2048})
    ready = tiny.prepared(
        long, [{"messages": [{"role": "assistant", "content": "a"}]}], f"data.template={name}"
    )
    end = "<|im_end|>" if name == "chatml" else "</s>"

    @given(st.lists(st.tuples(contents, contents), min_size=1, max_size=3))
    def check(exchanges):
        turns = [
            {"role": r, "content": c}
            for pair in exchanges
            for r, c in zip(("user", "assistant"), pair, strict=True)
        ]
        encoded = ready.task.encode_chunk(Chunk("a", "line", [1], {"messages": [turns]}))
        learned = ready.spec.tokenizer.decode(
            encoded.tokens[encoded.fields["loss_mask"].astype(bool)].tolist()
        )
        assert learned == "".join(reply + end for _, reply in exchanges)

    check()


def test_a_reply_is_found_when_the_template_rewrites_its_think_block():
    turns = ("q", "<think>one</think> first", "q", "<think>two</think>second")
    assert replies(template(THINKING), *turns) == [
        "<think>\none\n</think>\n\nfirst<|end|>",
        "<think>\ntwo\n</think>\n\nsecond<|end|>",
    ]
    assert replies(template(THINKING), "q", "plain") == ["<think>\n\n</think>\n\nplain<|end|>"]


def test_a_reply_is_found_when_the_template_escapes_it():
    made = template(LOOP % (HEAD + "{{ m.content | tojson }}<|end|>"))
    assert replies(made, "q", 'say "a"', "q", "b\nc") == ['"say \\"a\\""<|end|>', '"b\\nc"<|end|>']


def test_tool_calls_are_learned_and_their_results_are_not_in_either_shape():
    openai = [
        {"role": "user", "content": [{"type": "text", "text": "Rain"}, {"type": "text", "text": "?"}]},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "type": "function", "function": CALL | {"arguments": json.dumps(CALL["arguments"])}}]},
        {"role": "tool", "tool_call_id": "1", "content": "wet"},
        {"role": "assistant", "content": "Yes."},
    ]  # fmt: skip
    speakers = {
        "human": "Rain?",
        "function_call": json.dumps(CALL),
        "observation": "wet",
        "gpt": "Yes.",
    }
    sharegpt = [{"from": speaker, "value": value} for speaker, value in speakers.items()]
    made = template(None, "chatml")
    expected = [f"<tool_call>\n{json.dumps(CALL)}\n</tool_call><|im_end|>", "Yes.<|im_end|>"]
    assert replies(made, *openai, tools=[{"type": "function", "function": TOOL}]) == expected
    assert replies(made, *sharegpt, tools=json.dumps([TOOL])) == expected
    for tools in (None, [TOOL]):
        with pytest.raises(BadRow, match="the template leaves out"):
            replies(template(TEMPLATES["verbatim"][0]), *sharegpt, tools=tools)


@pytest.mark.parametrize(
    "columns", ["{}", "{prompt: prompt, response: completion, system: system}"]
)
def test_a_system_prompt_that_only_a_late_row_has_is_used(model, columns):
    rows = [{"prompt": "a", "completion": "b"}] * 2100
    rows.append(rows[0] | {"system": "LATE"})
    ready = tiny.prepared(model("llama"), rows, f"data.columns={columns}")
    assert ready.task.describe(tiny.examples(ready)[-1])["text"].startswith("LATE")


def test_a_reply_of_weight_zero_is_not_learned():
    turns = ("q", {"role": "assistant", "content": "wrong", "weight": 0}, "q", "right")
    assert replies(template(None, "chatml"), *turns) == ["right<|im_end|>"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llama2", "<s>[INST] <<SYS>>\nS\n<</SYS>>\n\nQ\nC [/INST]A</s>"),
        ("alpaca", "<s>S\n\n### Instruction:\nQ\n\n### Input:\nC\n\n### Response:\nA</s>"),
        ("chatml", "<s><|im_start|>system\nS<|im_end|>\n<|im_start|>user\nQ\n\nC<|im_end|>\n<|im_start|>assistant\nA<|im_end|>\n"),
        ("auto", "<s>S\n\n### Instruction\nQ\n\n### Context\nC\n\n### Answer\nA</s>"),
    ],
)  # fmt: skip
def test_the_built_in_templates_spell_their_formats(model, name, expected):
    row = {"system": "S", "instruction": "Q", "input": "C", "output": "A"}
    ready = tiny.prepared(model("llama", bos=True), [row], f"data.template={name}")
    assert ready.task.describe(tiny.examples(ready)[0])["text"] == expected


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{% for m in messages %}", "the template fails"),
        ("{{ messages[0].content }}", "never prints the assistant's message"),
        ("{{ messages.__class__.__mro__[1].__subclasses__() }}", "unsafe"),
    ],
)
def test_a_faulty_or_prying_template_is_refused(model, source, message):
    Path("own.jinja").write_text(source)
    with pytest.raises(Refused, match=f"own.jinja.*{message}"):
        tiny.prepared(model("llama"), tiny.exchanges(2), "data.template=own.jinja")


@pytest.mark.parametrize(
    ("turns", "message"),
    [
        ([{"role": "user", "content": "q"}], "no assistant turn"),
        ([{"role": "narrator", "content": "q"}], "unknown role 'narrator'"),
        ([{"role": "assistant", "content": " "}], "turn 1 is empty"),
        ([{"role": "user", "content": [{"type": "input_audio"}]}], "part of type 'input_audio'"),
        ([{"role": "user"}, {"role": "assistant", "content": "a"}], "user's turn 1 is empty"),
        ([{"role": "assistant", "tool_calls": [{"name": "\ud800"}]}], "surrogate"),
        (["q", "a"], "not an object"),
        (7, "not a list of turns"),
    ],
)
def test_a_faulty_conversation_is_refused_by_line(model, turns, message):
    with pytest.raises(Refused, match=f"train.jsonl, line 1: .*{message}"):
        tiny.prepared(model("llama"), [{"messages": turns}])
