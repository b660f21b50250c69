"""The rule for any template: a reply is learned whole, after exactly the prompt that precedes it."""

import re

import pytest

import published
import tiny
import tunewell
from tunewell.data.chat.conversations import Conversation, conversation_of
from tunewell.data.rows import BadRow
from tunewell.rendering.templates import choice
from tunewell.rendering.templates.answers import Answers
from tunewell.rendering.templates.replies import Replies, written_as


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, number, **arguments):
    function = {"name": name, "arguments": arguments}
    return {"id": f"call_{number}", "type": "function", "function": function}


ASK1, ASK2 = turn("user", "ASK1"), turn("user", "ASK2")
REPLY1, REPLY2 = turn("assistant", "REPLY1"), turn("assistant", "REPLY2")
CALL = turn("assistant", "", tool_calls=[call("weather", 1, city="LEARN1")])
RESULT = turn("tool", "RESULT1", name="weather", tool_call_id="call_1")
CITY = {"city": {"type": "string", "description": "A city."}}
PARAMETERS = {"type": "object", "properties": CITY, "required": ["city"]}
TOOLS = [{"name": "weather", "description": "Tells it.", "parameters": PARAMETERS}]
CONVERSATIONS = {
    "single": [ASK1, REPLY1],
    "several": [ASK1, REPLY1, ASK2, REPLY2],
    "system": [turn("system", "SYSTEM1"), ASK1, REPLY1, ASK2, REPLY2],
    "tool": [ASK1, CALL, RESULT, REPLY1],
    "text beside a call": [ASK1, CALL | {"content": "LEARN2"}, RESULT, REPLY1],
    "inline reasoning": [
        ASK1, turn("assistant", "<think>\nWHY1\n</think>\n\nREPLY1"),
        ASK2, turn("assistant", "<think>\nWHY2\n</think>\n\nREPLY2"),
    ],
    "reasoning in a field": [ASK1, REPLY1 | {"thinking": "WHY1"}, ASK2, REPLY2 | {"reasoning": "WHY2"}],
}  # fmt: skip
OWN, OTHERS = r"(?:REPLY|WHY|LEARN)\d", r"(?:ASK|SYSTEM|RESULT)\d"


def install(name):
    return choice.load(published.tokenizer(name), "auto", {}, "")


def check(template, messages):
    tools = TOOLS if RESULT in messages else None
    conversation = conversation_of({"messages": [messages], "tools": [tools]}, answered=True)
    try:
        texts = Replies(template, last_only=False).render(conversation)
    except BadRow as fault:
        assert re.match("the template (fails|leaves out)", fault.cause)
        assert tools or messages[0]["role"] == "system"
        return
    spans = [(each.text, span) for each in reversed(texts) for span in each.spans]
    turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    remarks = " ".join(remark.cause for remark in conversation.leftovers.remarks)
    for index, (text, (start, end)) in zip(turns, spans, strict=True):
        before = Conversation(conversation.messages[:index], conversation.tools)
        learned = text[start:end]
        assert text[:start] == template.prompt(before)
        assert learned.endswith(tuple(template.stop_tokens))
        assert sum(map(learned.count, template.stop_tokens)) == 1
        assert not re.findall(OTHERS, learned)
        missing = set(re.findall(OWN, str(messages[index]))) - set(re.findall(OWN, learned))
        assert not any(word.startswith("REPLY") or word == "LEARN1" for word in missing)
        assert not missing or "leaves out" in remarks
    given = set(re.findall(OTHERS, str(messages)))
    assert given == set(re.findall(OTHERS, spans[-1][0])) or "leaves out a turn" in remarks


@pytest.mark.parametrize("name", published.NAMES)
def test_each_reply_is_learned_after_its_prompt_and_nothing_goes_without_a_word(name):
    template = install(name)
    for messages in CONVERSATIONS.values():
        check(template, messages)


@pytest.mark.parametrize("name", published.NAMES)
def test_what_a_model_has_learned_to_write_is_read_back(name):
    template = install(name)
    answers = Answers(template)

    def read(reply):
        written = written_as(template, [ASK1, reply])
        stop = next((token for token in template.stop_tokens if written.endswith(token)), "")
        return written, answers.read(written.removesuffix(stop))

    assert read(REPLY1)[1]["text"].strip() == "REPLY1"
    written, answer = read(REPLY1 | {"reasoning": "WHY1"})
    assert answer["text"].strip() == "REPLY1"
    assert answer.get("reasoning") == ("WHY1" if "WHY1" in written else None)
    calls = [call("weather", 1, city="New York", days=3, units="a, b"), call("now", 2, zone="CET")]
    for some in (calls[:1], calls):
        written, answer = read(turn("assistant", "", tool_calls=some))
        if all(each["function"]["name"] in written for each in some):
            assert [c["function"] for c in answer["tool_calls"]] == [c["function"] for c in some]


@pytest.mark.parametrize("name", published.NAMES)
def test_reasoning_is_never_taken_for_the_answer_wherever_it_is_cut_off(name):
    template = install(name)
    answers, tokenizer = Answers(template), published.tokenizer(name)
    for reply in (REPLY1, CALL):
        written = written_as(template, [ASK1, reply | {"reasoning": "WHY1 WHY2"}])
        if "WHY1" not in written:
            continue
        ids = tokenizer(written, add_special_tokens=False)["input_ids"][:-1]
        for count in range(len(ids) + 1):
            so_far = tokenizer.decode(ids[:count])
            answer = answers.read(so_far)
            assert "WHY" not in answer["text"] + answers.read_unfinished(so_far)
            assert "WHY1" in answer.get("reasoning", "") or "WHY1" not in so_far
            assert reply is CALL or "REPLY1".startswith(answer["text"].strip())
        assert answer["reasoning"] == "WHY1 WHY2"
        assert ("tool_calls" in answer) == ("LEARN1" in written)


@pytest.mark.parametrize("name", published.NAMES[::9])
def test_a_prompt_prefix_in_the_template_equals_one_that_is_typed(name):
    typed = install(name)
    tokenizer = published.tokenizer(name)
    tokenizer.chat_template = choice.load(tokenizer, "auto", {}, "", "an earlier prefix").source
    prefix = 'Say "{{ so }}" \\ #} in é:\n'
    built_in = choice.load(tokenizer, "auto", {}, "", prefix)
    for messages in map(CONVERSATIONS.get, ("several", "system")):
        prefixed = [turn("user", prefix + "ASK1") if each is ASK1 else each for each in messages]
        assert built_in.try_render(messages) == typed.try_render(prefixed)


@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        ("gptoss", {"<|return|>", "<|call|>"}),
        ("gemma4_v5", {"<turn|>", "<|tool_response>"}),
        ("glm4moe", {"</s>", "<|user|>", "<|observation|>"}),
        ("cohere2", {"<|END_OF_TURN_TOKEN|>"}),
        ("qwen3", {"<|im_end|>"}),
    ],
)
def test_the_stop_tokens_are_those_that_end_a_turn(name, tokens):
    assert set(install(name).stop_tokens) == tokens


def plan(model, name, rows, *keys):
    data = f"data.train={tiny.write('train.jsonl', rows)}"
    folder = published.language_model(model, name)
    return tunewell.plan(f"model={folder}", data, *keys, measure=False)


@pytest.mark.parametrize("name", ["gptoss", "qwen3", "deepseek_r1_distill", "deepseekv3"])
@pytest.mark.parametrize("conversation", ["inline reasoning", "reasoning in a field"])
def test_reasoning_is_learned_in_every_turn(model, name, conversation):
    rows = [{"messages": CONVERSATIONS[conversation]}]
    ready = tiny.prepared(published.language_model(model, name), rows)
    learned = [ready.task.describe(example)["supervised"] for example in tiny.examples(ready)]
    assert sorted(re.findall(OWN, "".join(learned))) == ["REPLY1", "REPLY2", "WHY1", "WHY2"]


def test_reasoning_that_the_template_has_no_place_for_is_warned_of(model):
    facts = plan(model, "llama3", [{"messages": CONVERSATIONS["reasoning in a field"]}])
    assert "leaves out a reply's reasoning (first at train.jsonl, line 1)" in facts["warnings"][0]


def test_a_reply_that_the_template_rewrites_later_is_an_example_of_its_own(model):
    rows = [{"messages": CONVERSATIONS["several"]}]
    assert plan(model, "gptoss", rows)["rows"]["train"] == 2


def test_both_answers_of_a_pair_are_scored_from_the_same_place(model):
    row = {"messages": [ASK1, CALL, RESULT], "tools": TOOLS, "chosen": CALL, "rejected": REPLY1}
    example = plan(model, "qwen3", [row])["example"]
    assert example["supervised"].startswith("<think>\n\n</think>\n\n<tool_call>")
    assert example["rejected"].startswith("<think>\n\n</think>\n\nREPLY1")


def test_a_tuned_model_reasons_answers_calls_and_stops(model):
    questions = [[turn("user", word)] for word in ("hot", "cold")]
    replies = [REPLY1 | {"thinking": "sun"}, CALL]
    rows = [{"messages": [*asked, reply]} for asked, reply in zip(questions, replies, strict=True)]
    keys = "train={steps: 120, learning_rate: 0.01, batch_size: 2, schedule: constant}"
    template = published.source_of("gptoss").partition("{#- Render system message #}")
    source = template[0] + template[2][template[2].index("{#- Extract developer message #}") :]
    run = tiny.train(model("llama", **published.options(source)), rows, keys)
    answer, called = tunewell.predict(run, [{"messages": asked} for asked in questions])
    assert answer == {"text": "REPLY1", "reasoning": "sun"}
    assert called["tool_calls"][0]["function"] == CALL["tool_calls"][0]["function"]
