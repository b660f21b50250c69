"""The server's model thread, without HTTP, and so without the `serve` extra."""

import asyncio
import functools
import json
import re
import threading
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import pictures
import published
import tiny
import tunewell
from tunewell.data.chat.messages import Leftovers, messages_of
from tunewell.inference.predictor import Predictor
from tunewell.inference.request import open_request
from tunewell.serving.changes import warnings_about
from tunewell.serving.generation_batcher import GenerationBatcher, GenerationResult, GenerationWork
from tunewell.serving.parameters import Chat, Completion
from tunewell.serving.prediction_batcher import PredictionBatcher, PredictionWork
from tunewell.serving.queue import Queue, Work
from tunewell.serving.rejection import Rejected

ASKED = [{"role": "user", "content": "the cold day"}]
TOOL = {"type": "function", "function": {"name": "sun", "parameters": {}}}


def predictor_of(folder, *overrides):
    keys = ["compute.device=cpu", "compute.precision=fp32", *overrides]
    return Predictor(open_request(str(folder), keys, Path("runs"), "serve"), claims_process=False)


@pytest.fixture(scope="module")
def qwen(model):
    return model("llama", **published.options(published.source_of("qwen3")))


@pytest.fixture
def batcher(qwen):
    return GenerationBatcher(predictor_of(qwen))


def in_one_batch(queue, make_works):
    """Returns the events of each work, of which the last is its result or its `Rejected`."""

    async def events_of(work):
        events = []
        try:
            while not events or (
                isinstance(work, GenerationWork) and not isinstance(events[-1], GenerationResult)
            ):
                events.append(await work.receive())
        except Rejected as rejection:
            events.append(rejection)
        return events

    async def run():
        works = make_works()
        queue.put(works)
        thread = threading.Thread(target=queue.work, daemon=True)
        thread.start()
        events = [await events_of(work) for work in works]
        queue.close()
        thread.join()
        return events

    return asyncio.run(run())


def generate(batcher, *requests):
    def writing(request):
        request = {"max_tokens": 8} | request
        if "prompt" in request:
            body = Completion(**request)
            return GenerationWork(
                functools.partial(batcher.prompts.of_completion, body.prompt), body, 0
            )
        body = Chat(**{"messages": ASKED} | request)
        given = (body.messages, body.tools, body.chat_template_kwargs)
        return GenerationWork(functools.partial(batcher.prompts.of_messages, *given), body, 0)

    return in_one_batch(batcher.queue, lambda: [writing(request) for request in requests])


def results(batcher, *requests):
    return [events[-1] for events in generate(batcher, *requests)]


def calling(arguments):
    call = {"id": "a", "function": {"name": "sun", "arguments": arguments}}
    turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "hot"}]
    return {"messages": ASKED + turns}


@given(st.lists(st.booleans(), min_size=1, max_size=20), st.integers(1, 20))
def test_a_batch_that_fails_takes_only_its_bad_inputs_with_it(are_bad, most_that_fit):
    class Input(Work):
        def __init__(self, is_bad):
            super().__init__()
            self.is_bad = is_bad

    def run(works):
        if len(works) > most_that_fit:
            raise MemoryError
        for work in works:
            if work.is_bad:
                raise ValueError("bad")
            work.finish("done")

    events = in_one_batch(Queue(run, 16, 64), lambda: [Input(is_bad) for is_bad in are_bad])
    assert [getattr(last, "status", last) for (last,) in events] == [
        500 if is_bad else "done" for is_bad in are_bad
    ]


def test_half_an_emoji_in_a_call_is_refused_alone(batcher):
    good, bad = results(batcher, calling('{"a": "\\ud83d\\ude00"}'), calling('{"a": "\\ud83d"}'))
    assert good.completion_tokens == 8
    assert bad.status == 422 and "surrogate" in bad.message


def test_an_image_token_without_an_image_is_refused_alone(image_model):
    batcher = GenerationBatcher(predictor_of(image_model("qwen2_5_vl")))
    url = pictures.data_url(pictures.labelled(1)[0]["image"])
    shown = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
    spec = batcher.asking.task.spec
    good, *bad = results(
        batcher,
        {"messages": [shown]},
        {"prompt": [5, spec.config.image_token_id]},
        {"prompt": f"{spec.media.placeholder} a"},
    )
    assert isinstance(good, GenerationResult)
    assert [rejection.status for rejection in bad] == [422, 422]


def test_streams_go_on_unharmed_after_their_batch_has_failed(qwen):
    requests = [{"stream": True, "temperature": 1, "seed": seed} for seed in range(3)]
    expected = results(GenerationBatcher(predictor_of(qwen)), *requests)
    calls = []

    def fail_midway(module, *_):
        if isinstance(module, transformers.LlamaModel):
            calls.append(module)
            if len(calls) == 6:
                raise MemoryError

    with torch.nn.modules.module.register_module_forward_hook(fail_midway):
        streams = generate(GenerationBatcher(predictor_of(qwen)), *requests)
    assert len(calls) > 16
    assert [events[-1] for events in streams] == expected
    assert ["".join(events[1:-1]) for events in streams] == [e.response["text"] for e in expected]


def test_each_request_of_a_batch_has_its_own_sampling(batcher, qwen):
    ids = [5, 300, 301, 5, 300]
    narrowed = [{"temperature": 50} | cut for cut in ({"top_k": 1}, {"min_p": 1}, {"top_p": 0})]
    requests = [{"temperature": 50, "top_k": -1}, {"repetition_penalty": 0.3}, {}, *narrowed]
    free, penalized, *greedy = (
        result.response for result in results(batcher, *({"prompt": ids} | r for r in requests))
    )
    plain = transformers.AutoModelForCausalLM.from_pretrained(qwen)

    def expected(**options):
        generated = plain.generate(
            torch.tensor([ids]), max_new_tokens=8, do_sample=False, **options
        )
        return batcher.asking.renderer.parse_response(generated[0, len(ids) :].tolist())

    assert greedy == [expected()] * 4 and free != expected()
    assert penalized == expected(repetition_penalty=0.3) != expected()


@pytest.mark.parametrize("saved", [None, True, False])
def test_template_variables_hold_for_their_own_request(qwen, saved):
    folder = qwen
    if saved is not None:
        keys = ("train.steps=1", f"data.template_args.enable_thinking={json.dumps(saved)}")
        rows = [{"messages": [*ASKED, {"role": "assistant", "content": "ice"}]}]
        folder = tiny.train(qwen, rows, *keys).path
    prompts = GenerationBatcher(predictor_of(folder)).prompts
    tokenizer = transformers.AutoTokenizer.from_pretrained(qwen)
    for asked in (False, True, None):
        variables = None if asked is None else {"enable_thinking": asked}
        expected = tokenizer.apply_chat_template(
            ASKED, add_generation_prompt=True, enable_thinking=saved if asked is None else asked
        )
        tokens = prompts.of_messages(ASKED, None, variables).example.tokens
        assert tokens.tolist() == expected["input_ids"]


def test_what_the_template_has_no_place_for_is_refused(model):
    source = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    refused = results(
        GenerationBatcher(predictor_of(model("llama", template=source))),
        {"tools": [TOOL]},
        calling("{}"),
        {"chat_template_kwargs": {"enable_thinking": True}},
        {"chat_template_kwargs": {"messages": "a"}},
    )
    causes = ["the tools", "tool calls", "no variable 'enable_thinking'", "no variable 'messages'"]
    for rejection, cause in zip(refused, causes, strict=True):
        assert rejection.status == 422 and cause in rejection.message


def test_a_reply_without_an_answer_is_taken_as_history(batcher, qwen):
    replies = [{"content": ""}, {"content": None}, {"content": "", "reasoning_content": "so"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(qwen)
    blank = [*ASKED, {"role": "assistant", "content": ""}, *ASKED]
    expected = tokenizer.apply_chat_template(blank, add_generation_prompt=True)["input_ids"]
    for reply in replies:
        messages = [*ASKED, {"role": "assistant"} | reply, *ASKED]
        assert batcher.prompts.of_messages(messages, None, None).example.tokens.tolist() == expected


def test_the_warnings_are_those_of_predict_and_stay_with_their_input(model, capsys):
    folder = model("bert", head=["a", "b"])
    texts = ["cold", "the day " * 20, "caf\u00c3\u00a9"]
    batcher = PredictionBatcher(predictor_of(folder, "data.max_length=16"))
    events = in_one_batch(batcher.queue, lambda: [PredictionWork({"text": text}) for text in texts])
    fine, cut, garbled = (warnings_about([result.changes], 16) for (result,) in events)
    assert fine == [] and len(cut) == len(garbled) == 1
    assert "garbled" in garbled[0]
    assert "on_too_long" not in cut[0]  # which `serve` doesn't take
    tunewell.predict(folder, texts[1:2], "data.max_length=16")
    loss = re.search(r"cut to 16 tokens, which loses \d+% of all tokens", cut[0])[0]
    assert loss in " ".join(capsys.readouterr().err.split())


def test_a_truncated_source_is_warned_of(model):
    prompts = GenerationBatcher(predictor_of(model("t5"), "data.max_length=16")).prompts
    text = "the day " * 20
    for tokenized in (
        prompts.of_completion(text),
        prompts.of_messages([{"role": "user", "content": text}], None, None),
    ):
        (warning,) = warnings_about([tokenized.changes], 16)
        assert "cut to 16 tokens" in warning


def test_text_parts_get_a_line_break_unless_the_template_reads_parts(model, batcher, qwen):
    parts = [{"type": "text", "text": text} for text in ("the cold", "day")]
    asked = [{"role": "user", "content": parts}]

    def prompt_of(folder, content):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        messages = [{"role": "user", "content": content}]
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    served = batcher.prompts.of_messages(asked, None, None).example.tokens
    assert served.tolist() == prompt_of(qwen, "the cold\nday")
    assert messages_of(asked, Leftovers())[0]["content"] == "the coldday"  # as rows are read

    source = (
        "{% for m in messages %}{% for p in m.content %}{{ p.text }}{% endfor %}</s>{% endfor %}"
    )
    folder = model("llama", template=source)
    served = (
        GenerationBatcher(predictor_of(folder))
        .prompts.of_messages(asked, None, None)
        .example.tokens
    )
    assert served.tolist() == prompt_of(folder, parts)


@pytest.mark.parametrize("reasons", [False, True])
def test_only_a_model_that_never_reasons_takes_a_switch_that_its_template_lacks(model, reasons):
    source = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    source += "{% if add_generation_prompt %}<think>{% endif %}" * reasons
    batcher = GenerationBatcher(predictor_of(model("llama", template=source)))
    plain, switched = results(batcher, {}, {"chat_template_kwargs": {"enable_thinking": False}})
    if reasons:
        assert "no variable 'enable_thinking'" in switched.message
    else:
        assert switched == plain


def test_bad_json_in_an_earlier_call_is_refused_with_its_place(batcher):
    (rejection,) = results(batcher, calling("{oops"))
    assert "`arguments` of the call of 'sun' in turn 2" in rejection.message


def test_a_call_that_breaks_a_strict_tools_schema_never_reaches_the_client(model, monkeypatch):
    source = "{% if tools %}sun{% endif %}{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    batcher = GenerationBatcher(predictor_of(model("llama", template=source)))
    call = {"type": "function", "function": {"name": "sun", "arguments": {"hours": "many"}}}
    answer = {"text": "", "tool_calls": [call]}
    monkeypatch.setattr(batcher.asking.chat_renderer, "parse_response", lambda _: dict(answer))

    def tool(hours, strict=True):
        parameters = {"type": "object", "properties": {"hours": hours}}
        function = {"name": "sun", "parameters": parameters, "strict": strict}
        return {"tools": [{"type": "function", "function": function}], "max_tokens": 1}

    kept, loose, broken, invalid, dangling = results(
        batcher,
        tool({"type": "string"}),
        tool({"type": "integer"}, strict=False),
        tool({"type": "integer"}),
        tool({"type": "whole"}),
        tool({"$ref": "#/$defs/none"}),
    )
    assert kept.response == loose.response == answer
    assert broken.status == 422 and "$.hours" in broken.message
    assert "no JSON Schema" in invalid.message
    assert "can't be followed" in dangling.message


def test_evaluation_predict_chat_and_the_server_give_the_same_greedy_answer(model):
    """Evaluation and `predict` batch all prompts, `chat` runs each alone, and the server streams."""
    source = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    # The length limit of 24 ends a completion wherever no stop token does.
    folder = model("llama", template=source, config={"max_position_embeddings": 24})
    texts = ["the cold day", "hot", "a very hot sun and rain"]
    asked = [[{"role": "user", "content": text}] for text in texts]
    rows = [{"messages": [*turns, {"role": "assistant", "content": "ice"}]} for turns in asked]
    fp32 = "compute.precision=fp32"

    predicted = tunewell.predict(folder, [{"messages": turns} for turns in asked], fp32)
    expected = [result["text"] for result in predicted]
    assert all(expected) and len(set(expected)) > 1

    evaluated = tunewell.eval(folder, rows, fp32, "eval.metric=chrf", details=True)["samples"]
    assert [sample["text"] for sample in evaluated] == [text.strip() for text in expected]
    assert ["".join(tunewell.chat(folder, fp32)(text)) for text in texts] == expected
    requests = [{"messages": turns, "max_tokens": None, "stream": True} for turns in asked]
    streams = generate(GenerationBatcher(predictor_of(folder)), *requests)
    assert [events[-1].response["text"] for events in streams] == expected
    assert ["".join(events[1:-1]) for events in streams] == expected


def test_a_stop_string_ends_only_its_own_completion(qwen):
    sampled = {"temperature": 5, "seed": 1}
    (whole,) = results(GenerationBatcher(predictor_of(qwen)), sampled)
    text = whole.response["text"]
    stop = text[len(text) // 2 :][:2]
    batcher = GenerationBatcher(predictor_of(qwen))
    stopped, other = results(batcher, sampled | {"stop": stop}, sampled)
    assert (other, other.finish_reason) == (whole, "length")
    assert (stopped.response["text"], stopped.finish_reason) == (text.partition(stop)[0], "stop")
    assert stopped.completion_tokens < whole.completion_tokens


def served(batcher, *inputs, raw=False):
    """Return the body of /predict for each input, which is a list of one or two texts."""
    works = [batcher.input_of(texts) for texts in inputs]
    events = in_one_batch(batcher.queue, lambda: [PredictionWork(cells) for cells in works])
    return [batcher.format(result, raw=raw) for (result,) in events]


def test_a_classifier_ranks_its_labels_for_texts_and_pairs_in_one_batch(model):
    folder = model("bert", head=["a", "b"])
    alone, pair = served(PredictionBatcher(predictor_of(folder)), ["cold"], ["cold", "the day"])
    for scores, row in [
        (alone, {"text": "cold"}),
        (pair, {"text": "cold", "text_pair": "the day"}),
    ]:
        (expected,) = tunewell.predict(folder, [row], "compute.precision=fp32")
        best = {
            "label": expected["label"],
            "score": pytest.approx(expected["confidence"], abs=1e-5),
        }
        assert scores[0] == best | {"predicted": True}
        assert not scores[1]["predicted"]


def test_a_task_with_two_inputs_and_no_labels_is_answered_as_by_predict(model):
    rows = tiny.questions(3)
    run = tiny.train(model("bert"), rows, "train.steps=1")
    batcher = PredictionBatcher(predictor_of(run.path))
    with pytest.raises(Rejected, match=r'Give \["question", "context"\]'):
        batcher.input_of(["a lone text"])
    answers = served(batcher, *([row["question"], row["context"]] for row in rows))
    expected = tunewell.predict(run, rows, "compute.precision=fp32")
    assert answers == [pytest.approx(result, abs=1e-5) for result in expected]
