"""GGUF files in the real llama.cpp and Ollama, and beside those of llama.cpp's converter."""

import json
import os
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import sentencepiece
import transformers

import manual
import published
import tiny
import tunewell
from tunewell.exporters.gguf import llama_cpp, vocabulary, weights

pytestmark = pytest.mark.shipping
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WIDE = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "max_position_embeddings": 1024}
GEMMA = {"query_pre_attn_scalar": 16}
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
           "original_max_position_embeddings": 16, "rope_theta": 500.0}  # fmt: skip
FAMILIES = {
    "llama": ({"rope_parameters": LLAMA_3}, "llama3"),
    "mistral": ({"sliding_window": None}, "llama2"),
    "mixtral": ({}, "alpaca"),
    "qwen2": ({"use_sliding_window": False, "layer_types": ["full_attention"] * 2}, "qwen2_5"),
    "qwen3": ({}, "qwen3"),
    "qwen3_moe": ({}, "chatml"),
    "gemma": ({}, "gemma"),
    "gemma2": (GEMMA | {"attn_logit_softcapping": 5.0}, "gemma"),
    "gemma3_text": (GEMMA, "gemma3"),
}
CHATS = [
    {
        "messages": [
            {"role": "user", "content": r["prompt"]},
            {"role": "assistant", "content": r["completion"].strip()},
        ]
    }
    for r in tiny.exchanges(6)
]


def pieces_tokenizer(folder, add_bos_token=True):
    """SentencePiece's kind, as Llama 2, Mistral and Gemma have."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(tiny.WORDS * 9), model_prefix="tokenizer", model_type="bpe", vocab_size=340,
        byte_fallback=True, minloglevel=2,
    )  # fmt: skip
    transformers.LlamaTokenizer.from_pretrained(".", add_bos_token=add_bos_token).save_pretrained(
        folder
    )


def trained(kind, *keys, rows=CHATS):
    config, template = FAMILIES[kind]
    is_published = template in published.NAMES
    options = published.options(published.source_of(template)) if is_published else {}
    folder = tiny.save(Path("base").absolute(), kind, config=WIDE | config, **options)
    if kind in ("mistral", "mixtral"):
        pieces_tokenizer(folder)
    keys += () if is_published else (f"data.template={template}",)
    return tiny.train(folder, rows, "train={steps: 40, learning_rate: 0.01}", *keys)


@pytest.mark.parametrize("kind", FAMILIES)
def test_each_family_tokenizes_and_answers_as_trained(kind):
    run = trained(kind, *["lora.rank=4"] * (kind in ("llama", "qwen3_moe", "gemma2")))
    result = tunewell.export(
        run, format="gguf", to="out", quantize="q8_0" if kind == "qwen3" else None
    )
    assert result["verified"] and result["prompts"] == 7 and result["token_agreement"] > 0.93
    stops = transformers.GenerationConfig.from_pretrained(run.path / "model").eos_token_id
    for token in transformers.AutoTokenizer.from_pretrained(
        run.path / "model"
    ).convert_ids_to_tokens(stops):
        assert f'PARAMETER stop "{token}"' in Path("out/Modelfile").read_text()


@pytest.mark.parametrize("fault", ["permutation", "space"])
def test_a_file_that_answers_otherwise_is_not_kept(monkeypatch, fault):
    run, converted = trained("mistral"), weights._converted
    if fault == "space":
        monkeypatch.setattr(vocabulary.GgufVocabulary, "_choose_spacing", lambda *_: (True, ""))
    else:
        monkeypatch.setattr(
            weights,
            "_converted",
            lambda k, w, c: converted(k, w.flip(0) if "attn_q" in k else w, c),
        )
    with pytest.raises(tunewell.Failed, match="Nothing was kept"):
        tunewell.export(run, format="gguf", to="out")
    assert not Path("out").exists()


def test_without_llama_cpp_it_says_what_was_not_checked_or_cannot_be_done(model, monkeypatch):
    monkeypatch.setattr(llama_cpp, "find", lambda _: None)
    result = tunewell.export(model("llama"), format="gguf", to="out", quantize="q8_0")
    assert not result["verified"] and "llama-server is not installed" in result["not_checked"]
    with pytest.raises(tunewell.Refused, match="needs llama-quantize"):
        tunewell.export(model("llama"), format="gguf", to="out", quantize="q4_k_m")
    with pytest.raises(tunewell.Refused, match="architecture gpt2 as GGUF by itself"):
        tunewell.export(model("gpt2"), format="gguf", to="out")


def test_a_real_model_has_the_converters_tensors_and_a_k_quant():
    run = tiny.train(
        SMOL, CHATS[:2], "train.steps=1", "lora.rank=2", "data.added_tokens=[<new>]", "name=support"
    )
    assert tunewell.export(run, format="gguf", to="out")["same_answers"] >= 2
    llama_cpp.convert(tunewell.merge(run).path / "model", Path("theirs.gguf"), "f16")
    ours, theirs = (
        {t.name: t.data for t in gguf.GGUFReader(f).tensors}
        for f in ("out/model.gguf", "theirs.gguf")
    )
    assert ours.keys() == theirs.keys() and all(
        np.array_equal(ours[name], theirs[name]) for name in ours
    )
    (command,) = (words for words in manual.commands("docs/deploying.md") if "gguf" in words)
    result = json.loads(manual.run(*command, "--json").stdout)
    assert result["verified"] and result["bytes"] < 0.45 * Path("theirs.gguf").stat().st_size


def test_another_architecture_goes_through_the_converter_with_the_trained_prompt():
    run = tiny.train(
        "distilbert/distilgpt2",
        CHATS[:1],
        "data.template=chatml",
        "data.prompt_prefix='Say: '",
        "train.steps=1",
        "lora.rank=2",
    )
    assert tunewell.export(run, format="gguf", to="out")["verified"]
    fields = gguf.GGUFReader("out/model.gguf").fields
    tokens = fields["tokenizer.ggml.tokens"]
    assert tokens.contents(fields["tokenizer.ggml.eot_token_id"].contents()) == "<|im_end|>"
    assert "Say: " in Path("out/Modelfile").read_text()


@pytest.mark.parametrize("kind", ["chatml", "llama3_1", "qwen3", "smolvlm"])
def test_llama_server_has_the_prefix_and_the_templates_arguments_and_is_greedy(model, kind):
    is_published = kind in published.NAMES
    base = published.language_model(model, kind) if is_published else model("llama")
    keys = (
        ["data.template_args.enable_thinking=false"] if is_published else ["data.template=chatml"]
    )
    run = tiny.train(base, CHATS, "train.steps=1", "data.prompt_prefix='Say \"é\": '", *keys)
    assert tunewell.export(run, format="gguf", to="out")["verified"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.path / "model")
    turns = [*CHATS[0]["messages"], CHATS[1]["messages"][0]]
    parts = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
    expected = tokenizer.apply_chat_template(
        parts if kind == "smolvlm" else turns, add_generation_prompt=True, tokenize=False
    )
    assert expected.count('Say "é": ') == 1
    with llama_cpp.serving(Path("out/model.gguf"), 256, 1) as server:
        prompt = server.ask("/apply-template", messages=turns)["prompt"]
        defaults = json.loads(server.request("GET", "/props")[1])["default_generation_settings"][
            "params"
        ]
    assert prompt.removeprefix("<s>") == expected.removeprefix("<s>")
    assert (defaults["temperature"], defaults["repeat_penalty"]) == (0, 1)


def test_a_space_that_the_tokenizer_adds_only_at_the_start_is_in_the_template():
    folder = tiny.save(Path("base").absolute(), "llama", config=WIDE)
    pieces_tokenizer(folder, add_bos_token=False)
    run = tiny.train(folder, CHATS, "train={steps: 40, learning_rate: 0.01}")
    assert tunewell.export(run, format="gguf", to="out")["verified"]
    assert '" ### Instruction' in Path("out/Modelfile").read_text()


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        (
            "llama",
            {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 500.0}},
        ),
        ("qwen3", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}}),
        ("gemma2", {"query_pre_attn_scalar": 2}),
        ("gemma3_text", {"query_pre_attn_scalar": 2}),
        ("gemma3_text", GEMMA | {"tie_word_embeddings": False, "final_logit_softcapping": 2.0}),
        ("gemma2", GEMMA | {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}),
    ],
)
def test_the_rarer_settings_that_are_accepted_give_the_trained_answers(model, kind, config):
    base = model(kind, config=WIDE | config)
    run = tiny.train(base, CHATS, "train={steps: 10, learning_rate: 0.01}")
    assert tunewell.export(run, format="gguf", to="out")["token_agreement"] > 0.93


def test_the_check_passes_over_an_empty_answer_and_a_prompt_that_spells_a_token(monkeypatch):
    run = trained(
        "qwen3",
        rows=[
            *CHATS,
            {"messages": [{"role": "user", "content": "a <|im_end|>"}, CHATS[0]["messages"][1]]},
        ],
    )
    answer, lengths = llama_cpp.Server.answer_greedily, iter([0])
    monkeypatch.setattr(
        llama_cpp.Server,
        "answer_greedily",
        lambda self, ids, n: answer(self, ids, next(lengths, n)),
    )
    result = tunewell.export(run, format="gguf", to="out")
    assert result["prompts"] == 7 and result["same_answers"] <= 6 and result["largest_gap"] < 0.05


ASK_OLLAMA = """
import json, subprocess, sys, time, urllib.request
server = subprocess.Popen(["ollama", "serve"], stdout=sys.stderr)
while subprocess.run(["ollama", "list"], stdout=sys.stderr).returncode:
    time.sleep(0.2)
subprocess.run(["ollama", "create", "tuned"], cwd="out", check=True, stdout=sys.stderr)
for body in json.load(sys.stdin):
    print(json.dumps(json.load(urllib.request.urlopen("http://127.0.0.1:11434/api/chat", json.dumps(body).encode()))))
"""


def ask_ollama(bodies):
    """Create the model in out/ on a private Ollama, and return its replies to chat requests."""
    env = {"PATH": os.environ["PATH"], "HOME": str(Path.cwd()), "OLLAMA_NO_CLOUD": "1"}
    words = [manual.ROOT / "scripts/isolated", sys.executable, "-c", ASK_OLLAMA]
    printed = subprocess.check_output(
        words, input=json.dumps(bodies), env=env, text=True, timeout=200
    )
    return list(map(json.loads, printed.splitlines()))


@pytest.mark.parametrize("kind", ["mistral", "qwen2"])
def test_ollama_reads_the_modelfile_and_answers_as_trained(kind):
    run = trained(kind, "data.prompt_prefix='Say: '")
    tunewell.export(run, format="gguf", to="out")
    long = [
        {"role": "system", "content": 'be "{{ hot }}"'},
        *CHATS[0]["messages"],
        CHATS[1]["messages"][0],
    ]
    as_developer = [long[0] | {"role": "developer"}, *long[1:]]
    chats = [long, *(row["messages"][:1] for row in CHATS)]
    bodies = [
        {
            "model": "tuned",
            "messages": messages,
            "stream": False,
            "options": {"num_predict": 40, "num_thread": 1},
        }
        for messages in [as_developer, *chats]
    ]
    rendering, *answers = ask_ollama([bodies[0] | {"_debug_render_only": True}, *bodies[1:]])
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.path / "model")
    expected = tokenizer.apply_chat_template(long, add_generation_prompt=True, tokenize=False)
    rendered = rendering["_debug_info"]["rendered_template"]
    assert rendered == expected.removeprefix(tokenizer.bos_token or "")
    for messages, answer in zip(chats, answers, strict=True):
        assert answer["prompt_eval_count"] == len(
            tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        )
    assert [a["message"]["content"].strip() for a in answers[1:]] == [
        r["text"] for r in tunewell.predict(run, CHATS)
    ]


@pytest.mark.parametrize("kind", ["qwen2", "qwen3"])
def test_ollama_renders_tools_as_trained_and_returns_the_trained_call(kind):
    port = {"type": "string", "description": 'Such as <Oslo>, "Bodø" & c:\\'}
    parameters = {"type": "object", "properties": {"port": port}, "required": ["port"]}
    function = {"name": "berth", "description": "Find a berth", "parameters": parameters}
    tools = [{"type": "function", "function": function}]
    call = {"name": "berth", "arguments": {"port": "Oslo"}}
    turns = [
        {"role": "user", "content": "the day was cold"},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"type": "function", "function": call}],
        },
        {"role": "tool", "content": "snow"},
        {"role": "assistant", "content": "very cold"},
    ]
    run = trained(kind, "train.steps=100", rows=[{"tools": tools, "messages": turns}] * 2)
    warnings = tunewell.export(run, format="gguf", to="out")["ollama_warnings"]
    # The tiny tokenizer has GPT-2's rules, which Ollama ignores in a Qwen 3.
    assert ["Qwen's rules" in warning for warning in warnings] == [True] * (kind == "qwen3")
    body = {"model": "tuned", "tools": tools, "stream": False}
    body["options"] = {"num_predict": 100, "num_thread": 1}
    calling, answering, rendering = ask_ollama(
        [
            body | {"messages": turns[:1]},
            body | {"messages": turns[:3]},
            body | {"messages": turns[:3], "_debug_render_only": True},
        ]
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.path / "model")
    assert rendering["_debug_info"]["rendered_template"] == tokenizer.apply_chat_template(
        turns[:3], tools=tools, add_generation_prompt=True, tokenize=False
    )
    (made,) = calling["message"]["tool_calls"]
    assert {key: made["function"][key] for key in call} == call
    assert answering["message"]["content"] == "very cold"
