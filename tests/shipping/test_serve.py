"""The real server on loopback, with OpenAI's own client and a real browser."""

import http.client
import http.server
import json
import os
import re
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import openai
import psutil
import pytest
import transformers
from selenium.webdriver.support.wait import WebDriverWait

import contract
import manual
import pictures
import published
import tiny
import tunewell
from workers.servers import running, until

pytestmark = pytest.mark.shipping
MARKUP = '<img src=x onerror="document.title=1">'
LEARNS = "train={steps: 100, batch_size: 16, learning_rate: 0.01}"


class Server:
    def __init__(self, process, port, key):
        self.process, self.port, self.key = process, port, key
        self.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1", api_key=key or "none", max_retries=0
        )

    def send(self, path, body, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        content = body if isinstance(body, bytes) else json.dumps(body)
        connection.request("POST", path, content, {"Authorization": f"Bearer {self.key}"} | headers)
        return connection

    def post(self, path, body, status=200, **headers):
        response = self.send(path, body, **headers).getresponse()
        answer = json.load(response)
        assert response.status == status, answer
        return answer

    def type_into_page(self, browser, images=0, **fields):
        browser.get(f"http://127.0.0.1:{self.port}/")
        button = browser.find_element("tag name", "button")
        WebDriverWait(browser, 20).until(lambda _: button.is_enabled())
        for name, text in fields.items():
            browser.find_element("id", name).send_keys(text)
        button.click()
        WebDriverWait(browser, 60).until(lambda _: button.is_enabled())
        browser.save_screenshot("page.png")
        assert len(browser.find_elements("tag name", "img")) == images
        assert not browser.get_log("browser")
        return browser.find_element("tag name", "body").text


@contextmanager
def served(run, *words, key=""):
    log, env = Path(f"serve-{time.monotonic_ns()}.log"), os.environ | {"TUNEWELL_API_KEY": key}
    with running(
        [sys.executable, "-m", "tunewell", "serve", run, "--port", "0", *words], log, env=env
    ) as process:
        until(lambda: "Serving" in log.read_text() or process.poll() is not None)
        yield Server(process, int(re.search(r"127.0.0.1:(\d+)", log.read_text())[1]), key)
    assert "Traceback" not in log.read_text() and not (key and key in log.read_text())


def test_a_classifier(model, browser):
    rows = [row | {"label": MARKUP + row["label"]} for row in tiny.labelled(60)]
    run, texts = (
        tiny.train(
            model("bert"), rows, "train.steps=12", "train.learning_rate=0.003", "name=intents"
        ),
        [row["text"] for row in rows],
    )
    threshold = (
        f"eval.threshold={np.median([r['confidence'] for r in tunewell.predict(run, texts)])}"
    )
    expected = tunewell.predict(run, texts, threshold)
    for words in manual.commands("docs/deploying.md"):
        if "onnx" in words:
            manual.run(*words)
    exec(manual.blocks("docs/deploying.md", "python")[0], names := {})
    assert names["logits"].shape == (1, 3)
    with served(run.path, threshold, key="sesame") as server, ThreadPoolExecutor(16) as pool:
        alone = list(pool.map(lambda text: server.post("/predict", {"inputs": text}), texts))
        for answers in (alone, server.post("/predict", {"inputs": [[text] for text in texts]})):
            assert [a[0]["score"] for a in answers] == pytest.approx(
                [r["confidence"] for r in expected], abs=1e-5
            )
            assert [a[0]["label"] if a[0]["predicted"] else None for a in answers] == [
                r["label"] for r in expected
            ]
        for body, status, kind in [
            ({"inputs": []}, 400, "Empty"),
            (b"{", 400, "Validation"),
            ({"inputs": 3}, 422, "Validation"),
            ({"inputs": " "}, 422, "Validation"),
            ({"inputs": [["a"]] * 257}, 413, "Validation"),
            ({"inputs": "a " * 300, "truncate": False}, 413, "Validation"),
        ]:
            assert server.post("/predict", body, status)["error_type"] == kind
        server.post("/predict", b"", 413, **{"Content-Length": str(2**30)})
        server.post("/predict", {"inputs": "a"}, 401, Authorization="Bearer wrong")
        with pytest.raises(openai.BadRequestError, match="Use /predict"):
            server.client.embeddings.create(model="any", input="a")
        page = server.type_into_page(browser, key="sesame", text="hot sun")
        assert f"{MARKUP}high" in page and "cut to" not in page
        page = server.type_into_page(browser, key="sesame", text="a " * 260 + "</s> \ufffd")
        assert "cut to 256 tokens" in page and "garbled" in page
        with pytest.raises(tunewell.Refused, match="can't be opened"):
            tunewell.serve(run, port=server.port)


def test_an_embedder_and_a_reranker(model, browser):
    run = tiny.train(
        model("bert"),
        tiny.pairs(8),
        "train.steps=2",
        "lora.rank=2",
        "data={query_prefix: 'a ', passage_prefix: 'the '}",
    )
    texts = ["hot sun", "cold", "the rain and the wind"]
    queries, passages = (
        np.array([r["embedding"] for r in tunewell.predict(run, texts, side=side)])
        for side in ("query", "passage")
    )
    units = passages / np.linalg.norm(passages, axis=1, keepdims=True)
    with served(run.path) as server:
        for options in ({}, {"encoding_format": "float"}):
            answer = server.client.embeddings.create(model="any", input=texts, **options)
            assert np.array([each.embedding for each in answer.data]) == pytest.approx(
                queries, abs=1e-5
            )
        for ids in ([5, 6], [[5, 6]]):
            with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
                server.client.embeddings.create(model="any", input=ids)
        server.post("/v1/embeddings", {"input": "a " * 300, "truncate": False}, 413)
        assert [each.id for each in server.client.models.list()] == [
            run.name
        ] and answer.usage.total_tokens > 12
        assert np.array(
            server.post("/embed", {"inputs": texts, "prompt_name": "passage"})
        ) == pytest.approx(units, abs=1e-5)
        ranks = server.post("/rerank", {"query": texts[0], "texts": texts})
        assert [rank["index"] for rank in ranks] == np.argsort(-units @ queries[0]).tolist()
        assert MARKUP in server.type_into_page(browser, text="hot", second=f"cold\n{MARKUP}")

    pairs = [{"text": "hot", "text_pair": text, "score": n / 2} for n, text in enumerate(texts)]
    run = tiny.train(model("bert"), pairs, "task=classify", "train.steps=2")
    with served(run.path) as server:
        ranks = server.post("/rerank", {"query": "hot", "texts": texts, "return_text": True})
        page = server.type_into_page(browser, text="hot", second=texts[0])
    (first,) = (rank["score"] for rank in ranks if rank["index"] == 0)
    assert "Second text" in page and float(page.split()[-1]) == pytest.approx(first, abs=1e-3)
    expected = {
        text: pytest.approx(r["value"], abs=1e-5)
        for text, r in zip(texts, tunewell.predict(run, pairs), strict=True)
    }
    assert {rank["text"]: rank["score"] for rank in ranks} == expected and ranks[0][
        "score"
    ] > ranks[-1]["score"]


def test_a_tagger_and_a_reward_model(model, browser):
    run = tiny.train(model("bert"), tiny.with_spans(60), LEARNS, "train.steps=40")
    texts = [f"{MARKUP} the hot day", "a cold " * 200]
    expected = [result["entities"] for result in tunewell.predict(run, texts)]
    with served(run.path) as server:
        answers = server.post("/predict", {"inputs": [[text] for text in texts]})
        scored = [[entity | {"score": entity["confidence"]} for entity in own] for own in expected]
        assert answers == contract.close_to(scored, 1e-5)
        assert "high" in server.type_into_page(browser, text=texts[0])
    assert expected[1][-1]["end"] > 1300

    run = tiny.train(model("llama"), tiny.preferences(8), "task=reward", "train.steps=2")
    (scores,) = tunewell.predict(run, [{"prompt": "hot", "chosen": " sun", "rejected": " ice"}])
    with served(run.path) as server:
        ranks = server.post(
            "/rerank", {"query": "hot", "texts": [" sun", " ice"], "raw_scores": True}
        )
    served_scores = [rank["score"] for rank in sorted(ranks, key=lambda rank: rank["index"])]
    assert served_scores == pytest.approx(list(scores.values()), abs=1e-5)


def test_a_question_answering_model(model, browser):
    run = tiny.train(model("bert"), tiny.questions(60), LEARNS, "train.steps=20")
    pairs = [["a day", f"the {MARKUP} very hot day"], ["was", "the a " * 300 + "cold more"]]
    expected = tunewell.predict(run, [{"question": q, "context": c} for q, c in pairs])
    with served(run.path) as server:
        assert server.post("/predict", {"inputs": pairs}) == contract.close_to(expected, 1e-5)
        assert server.post("/predict", {"inputs": pairs[0]}) == contract.close_to(expected[0], 1e-5)
        named = [{"context": context, "question": question} for question, context in pairs]
        assert server.post("/predict", {"inputs": named}) == contract.close_to(expected, 1e-5)
        assert server.post("/predict", {"inputs": named[0]}) == contract.close_to(expected[0], 1e-5)
        for wrong in ({}, {"question": "a day"}, named[0] | {"title": "hot"}):
            assert '"context"' in server.post("/predict", {"inputs": wrong}, 422)["error"]
        assert "context" in server.post("/predict", {"inputs": "a day"}, 422)["error"]
        server.post("/rerank", {"query": "a day", "texts": ["hot"]}, 422)
        assert "confidence" in server.type_into_page(browser, text=pairs[0][0], second=pairs[0][1])


def test_a_language_model_that_holds_no_conversations_names_the_route_that_works(model):
    Path("mine.py").write_text(
        "from tunewell.extend import LANGUAGE_MODEL, Encoding, Shape, Task\n"
        "class Mine(Task):\n"
        "    head, shapes = LANGUAGE_MODEL, (Shape(('text',)),)\n"
        "    def encode(self, row): return Encoding(self.tokenizer(row['text'])['input_ids'])\n"
        "    def loss(self, network, batch): return network.token_loss(batch)\n"
    )
    run = tiny.train(model("llama"), [{"text": "a hot day"}], "task=mine.py:Mine", "train.steps=1")
    with served(run.path) as server:
        assert "Use /v1/completions." in server.post("/predict", {"inputs": "a"}, 422)["error"]
        assert server.post("/v1/completions", {"prompt": "a", "max_tokens": 1})["choices"]


def test_a_language_model_with_openais_client(model, browser):
    call = {"type": "function", "function": {"name": "sun", "arguments": {"day": "a"}}}
    tools = [{"type": "function", "function": {"name": "sun", "parameters": {}}}]
    asked, reply = [{"role": "user", "content": "cold"}], f"snow é and ice then {MARKUP}"
    rows = [
        {"messages": [*asked, {"role": "assistant", "content": reply}]},
        {
            "messages": [
                {"role": "user", "content": "hot"},
                {"role": "assistant", "content": "", "tool_calls": [call, call]},
            ],
            "tools": tools,
        },
    ]
    run = tiny.train(model("llama"), rows, LEARNS, "data.template=chatml")
    with served(run.path) as server:

        def ask(messages=asked, **options):
            """Whole and as a stream, which must agree."""
            options |= {"model": "any", "messages": messages}
            whole = server.client.chat.completions.create(**options)
            with server.client.chat.completions.stream(
                **options, stream_options={"include_usage": True}
            ) as stream:
                streamed = stream.until_done().current_completion_snapshot
            for a, b in zip(whole.choices, streamed.choices, strict=True):
                assert (a.message.content or "", a.finish_reason) == (
                    b.message.content,
                    b.finish_reason,
                )
                assert [c.function.arguments for c in a.message.tool_calls or []] == [
                    c.function.arguments for c in b.message.tool_calls or []
                ]
            assert whole.usage == streamed.usage
            return whole

        assert (
            ask().choices[0].message.content == reply == tunewell.predict(run, rows[:1])[0]["text"]
        )
        assert ask(stop=["and ice", "x"]).choices[0].message.content == "snow é "
        short = ask(max_tokens=2)
        assert (short.choices[0].finish_reason, short.usage.completion_tokens) == ("length", 2)
        assert (
            len({c.message.content for c in ask(temperature=5, seed=1, n=3, max_tokens=9).choices})
            == 3
        )
        assert len(ask(rows[1]["messages"][:1], tools=tools).choices[0].message.tool_calls) == 2
        called = ask(rows[1]["messages"][:1], tools=tools, parallel_tool_calls=False).choices[0]
        (made,) = called.message.tool_calls
        assert (called.finish_reason, made.function.name, json.loads(made.function.arguments)) == (
            "tool_calls",
            "sun",
            {"day": "a"},
        )
        result = {"role": "tool", "tool_call_id": made.id, "content": "ice"}
        assert ask(
            [rows[1]["messages"][0], called.message.model_dump(exclude_none=True), result],
            max_tokens=1,
        ).choices
        assert server.client.completions.create(model="any", prompt="cold").choices[0].text == reply
        for options in (
            {"top_p": 0, "user": "me", "metadata": {"a": "b"}, "presence_penalty": 0},
            {"extra_body": {"top_k": 1}},
            {"extra_body": {"min_p": 1}},
        ):
            assert ask(temperature=50, **options).choices[0].message.content == reply
        for options in (
            {"logprobs": True},
            {"reasoning_effort": "low"},
            {"extra_body": {"chat_template_kwargs": {"enable_thinking": True}}},
            {"temperature": -1},
            {"messages": [{"role": "user", "content": "a " * 300}]},
            {"messages": [{}], "stream": True},
        ):
            with pytest.raises(openai.BadRequestError):
                server.client.chat.completions.create(
                    **{"model": "any", "messages": asked} | options
                )
        assert reply in server.type_into_page(browser, text="cold")


def test_a_full_queue_a_client_that_leaves_and_sigterm():
    folder = tiny.save("endless", "llama", config={"max_position_embeddings": 10**6})
    network = transformers.AutoModelForCausalLM.from_pretrained(folder)
    network.lm_head.weight.data[network.config.eos_token_id] = 0  # so it is never the likeliest
    network.save_pretrained(folder)
    endless = {"prompt": "the day", "max_tokens": 10**5}
    with served(folder) as server:
        process = psutil.Process(server.process.pid)
        for stream in (True, False):
            connections = [server.send("/v1/completions", endless | {"stream": stream})]
            until(lambda: process.cpu_percent(0.3) > 10)
            connections += [server.send("/v1/completions", endless | {"n": 16}) for _ in range(4)]
            time.sleep(0.5)
            assert (
                server.post("/v1/completions", endless, 429)["error"]["type"] == "rate_limit_error"
            )
            for connection in connections:
                connection.close()
            until(lambda: process.cpu_percent(0.5) < 5, seconds=20)

        response = server.send(
            "/v1/completions", endless | {"max_tokens": 1500, "stream": True}
        ).getresponse()
        with socket.create_connection(("127.0.0.1", server.port)) as stalled:
            stalled.sendall(
                b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n"
                b"Expect: 100-continue\r\n\r\n"
            )
            assert b"100 Continue" in stalled.recv(100)  # so the route is waiting for the body
            server.process.send_signal(signal.SIGTERM)
            assert b'"finish_reason": "length"' in response.read()
            assert server.process.wait(30) == 0


def test_reasoning_that_is_cut_off_is_no_answer_and_can_be_sent_back(model, browser):
    asked = [{"role": "user", "content": "cold"}]
    thought = "the day was very cold and then more snow"
    rows = [{"messages": [*asked, {"role": "assistant", "reasoning": thought, "content": "ice"}]}]
    run = tiny.train(
        model("llama", **published.options(published.source_of("qwen3"))), rows, LEARNS
    )
    with served(run.path) as server:
        create = partial(server.client.chat.completions.create, model="any", messages=asked)
        whole = create().choices[0].message
        assert (whole.content, whole.reasoning_content) == ("ice", thought)

        (cut,) = create(max_tokens=6).choices
        assert (cut.message.content, cut.finish_reason) == ("", "length")
        assert cut.message.reasoning_content and thought.startswith(cut.message.reasoning_content)
        deltas = [chunk.choices[0].delta for chunk in create(max_tokens=6, stream=True)]
        assert not any(delta.content for delta in deltas)
        assert deltas[-1].reasoning_content == cut.message.reasoning_content

        assert create(messages=[*asked, cut.message, *asked], max_tokens=1).choices
        assert f"{thought}\nice" in server.type_into_page(browser, text="cold")


def test_only_allowed_web_pages_can_use_the_server(model, browser):
    Path("site").mkdir()
    handler = partial(http.server.SimpleHTTPRequestHandler, directory="site")
    fetch = """
        const [url, done] = arguments;
        const headers = {"Content-Type": "application/json", Authorization: "Bearer sesame"};
        fetch(url, {method: "POST", headers, body: '{"prompt": "a", "max_tokens": 1}'})
            .then(response => done(response.status), () => done("blocked"));
    """
    with ExitStack() as stack:
        origins = []
        for _ in range(2):
            site = stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler))
            threading.Thread(target=site.serve_forever, daemon=True).start()
            stack.callback(site.shutdown)
            origins.append(f"http://127.0.0.1:{site.server_port}")
        allow = ("--allow", origins[0], "--allow", "models.example.com")
        server = stack.enter_context(served(model("llama"), *allow, key="sesame"))
        for origin, expected in zip(origins, (200, "blocked"), strict=True):
            browser.get(origin)
            url = f"http://127.0.0.1:{server.port}/v1/completions"
            assert browser.execute_async_script(fetch, url) == expected
        browser.get_log("browser")  # which clears the complaints about CORS

        body = {"prompt": "a", "max_tokens": 1}
        server.post("/v1/completions", body, Host="models.example.com")
        server.post("/v1/completions", body, 403, Host="other.example.com")
        server.post("/v1/completions", body, 403, Origin=origins[1])


def test_a_classifier_of_images(image_model, browser):
    file = pictures.labelled(12)[0]["image"]
    run = tiny.train(image_model("dinov2"), "photos", "train.learning_rate=3e-3", "train.epochs=4")
    (expected,) = tunewell.predict(run, file)
    Path("large.bmp").write_bytes(
        pictures.encoded(pictures.picture("red", size=(1000, 1000)), "BMP")
    )
    with served(run.path) as server:
        best = server.post("/predict", {"inputs": pictures.data_url(file)})[0]
        assert (best["label"], best["score"]) == (
            "blue",
            pytest.approx(expected["confidence"], abs=1e-5),
        )
        assert (
            server.post("/predict", {"inputs": [[pictures.data_url("large.bmp")]]})[0][0]["label"]
            == "red"
        )
        for wrong in (str(Path(file).absolute()), "data:image/png;base64,AAAA", "a text"):
            assert "the image" in server.post("/predict", {"inputs": wrong}, 422)["error"]
        assert "blue" in server.type_into_page(browser, images=1, image=str(Path(file).absolute()))


def test_a_vision_language_model(image_model, browser):
    files = [row["image"] for row in pictures.labelled(24)]
    keys = ("task=sft", "data.prompt_prefix=Colour", "train.epochs=15", "train.learning_rate=1e-2")
    run = tiny.train(image_model("qwen2_5_vl"), "photos", *keys)

    def ask(url):
        messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
        return (
            server.client.chat.completions.create(model="m", messages=messages)
            .choices[0]
            .message.content
        )

    with served(run.path) as server, ThreadPoolExecutor(3) as pool:
        assert list(pool.map(ask, map(pictures.data_url, files[::8]))) == ["blue", "green", "red"]
        with pytest.raises(openai.BadRequestError, match="not a data URL"):
            ask(Path(files[0]).absolute().as_uri())
        server.type_into_page(browser, images=1, image=str(Path(files[0]).absolute()), text="a")
        assert browser.find_elements("class name", "turn")[-1].text
    typed = manual.CliRunner().invoke(
        manual.app, ["chat", str(run.path)], f"/image {files[0]}\na\n"
    )
    assert typed.stdout.strip() == "".join(tunewell.chat(run)("a", [files[0]])).strip() != ""
