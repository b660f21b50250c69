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


def pieces_tokenizer(folder):
    """SentencePiece's kind, as Llama 2, Mistral and Gemma have."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(tiny.WORDS * 9), model_prefix="tokenizer", model_type="bpe", vocab_size=340,
        byte_fallback=True, minloglevel=2,
    )  # fmt: skip
    transformers.LlamaTokenizer.from_pretrained(".", add_bos_token=True).save_pretrained(folder)


def trained(kind, *keys):
    config, template = FAMILIES[kind]
    is_published = template in published.NAMES
    options = published.options(published.source_of(template)) if is_published else {}
    folder = tiny.save(Path("base").absolute(), kind, config=WIDE | config, **options)
    if kind in ("mistral", "mixtral"):
        pieces_tokenizer(folder)
    keys += () if is_published else (f"data.template={template}",)
    return tiny.train(folder, CHATS, "train={steps: 40, learning_rate: 0.01}", *keys)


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


@pytest.mark.parametrize("fault", ["permutation", "bos"])
def test_a_file_that_answers_otherwise_is_not_kept(monkeypatch, fault):
    run, converted = trained("mistral"), weights._converted
    if fault == "bos":
        monkeypatch.setattr(vocabulary.Vocabulary, "_is_only_an_opening", lambda *_: True)
        monkeypatch.setattr(vocabulary.Vocabulary, "_adds_a_space", lambda _: True)
    else:
        monkeypatch.setattr(
            weights,
            "_converted",
            lambda k, w, c: converted(k, w.flip(0) if "q_proj" in k else w, c),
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


def test_another_architecture_goes_through_the_converter():
    run = tiny.train(
        "distilbert/distilgpt2",
        [{"text": "The day was very cold."}],
        "task=sft",
        "train.steps=1",
        "lora.rank=2",
    )
    assert tunewell.export(run, format="gguf", to="out")["verified"]


ASK_OLLAMA = """
import json, subprocess, sys, time, urllib.request
server = subprocess.Popen(["ollama", "serve"], stdout=sys.stderr)
while subprocess.run(["ollama", "list"], stdout=sys.stderr).returncode:
    time.sleep(0.2)
subprocess.run(["ollama", "create", "tuned"], cwd="out", check=True, stdout=sys.stderr)
for body in json.load(sys.stdin):
    print(json.dumps(json.load(urllib.request.urlopen("http://127.0.0.1:11434/api/chat", json.dumps(body).encode()))))
"""


@pytest.mark.parametrize("kind", ["mistral", "qwen2"])
def test_ollama_reads_the_modelfile_and_answers_as_trained(kind):
    run = trained(kind)
    tunewell.export(run, format="gguf", to="out")
    long = [
        {"role": "system", "content": 'be "{{ hot }}"'},
        *CHATS[0]["messages"],
        CHATS[1]["messages"][0],
    ]
    chats = [long, *(row["messages"][:1] for row in CHATS)]
    bodies = [
        {"model": "tuned", "messages": messages, "stream": False, "options": {"num_predict": 40}}
        for messages in chats
    ]
    env = {"PATH": os.environ["PATH"], "HOME": str(Path.cwd()), "OLLAMA_NO_CLOUD": "1"}
    words = [manual.ROOT / "scripts/isolated", sys.executable, "-c", ASK_OLLAMA]
    printed = subprocess.check_output(
        words, input=json.dumps(bodies), env=env, text=True, timeout=200
    )
    answers, tokenizer = (
        list(map(json.loads, printed.splitlines())),
        transformers.AutoTokenizer.from_pretrained(run.path / "model"),
    )
    for messages, answer in zip(chats, answers, strict=True):
        assert answer["prompt_eval_count"] == len(
            tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        )
    assert [a["message"]["content"].strip() for a in answers[1:]] == [
        r["text"] for r in tunewell.predict(run, CHATS)
    ]
