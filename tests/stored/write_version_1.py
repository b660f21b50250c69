"""Writes tiny runs that show what job version 1 did differently: write_version_1.py SRC [NAME ...]

SRC is the `src` folder of commit 774aeb5, whose code trains the runs. Each case gets a folder in
`version-1`, with a base model, a finished run, a twin that was stopped half-way, and
`answers.json`, which holds what the finished run predicted and scored.
"""

import json
import os
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

sys.path.insert(0, str(Path(__file__).absolute().parents[1]))

import torch
import transformers
from safetensors.torch import load_file, save_file

import stored
import tiny
import zoo
from stored.write import SIZES, T5_SIZES, make_portable

# What the old code runs, in the case's folder.
TRAIN = """
import itertools, json, os, signal, sys
from torch.optim.optimizer import register_optimizer_step_post_hook
import tunewell

finished = tunewell.train(None, *sys.argv[1:], "name=finished")
generates = (finished.path / "model/generation_config.json").exists()
options = {"max_new_tokens": 5} if generates else {}
answers = {
    "options": options,
    "predictions": list(tunewell.predict(finished, "new.jsonl", **options)),
    "scores": tunewell.eval(finished, "new.jsonl"),
}
json.dump(answers, open("answers.json", "w"), indent=1)

steps = itertools.count(1)
register_optimizer_step_post_hook(
    lambda *_: os.kill(os.getpid(), signal.SIGTERM) if next(steps) == 2 else None
)
try:
    tunewell.train(None, *sys.argv[1:], "name=interrupted")
except tunewell.Interrupted:
    pass
"""
COMMON = (
    "model=base", "output=.", "data.train=train.jsonl", "data.holdout=3", "eval.every=2",
    "train={steps: 4, batch_size: 3, learning_rate: 0.01, dropout: 0}", "save.keep=1",
    "compute={device: cpu, precision: fp32}",
)  # fmt: skip
DECODER = SIZES | {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 4}
TOKENS = {"vocab_size": 400, "pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 3}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# As Qwen3's does, it drops the reasoning of every reply but the last.
FORGETFUL = CHATML.replace(
    "{{ m.content }}", "{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
)
SPECIALS = ("<|im_start|>", "<|im_end|>", "<|unused|>")


def save_base(kind, auto, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **settings)
    getattr(transformers, auto).from_config(config).save_pretrained("base")
    tiny.tokenizer(encoder=config.is_encoder_decoder).save_pretrained("base")


def documents():
    """Each line of a glob of text files was a row, and a long one was truncated."""
    tiny.save("base", "llama", config=DECODER)
    rows = [{"text": row["prompt"] + row["completion"]} for row in tiny.exchanges(12)]
    Path("docs").mkdir()
    for name, part in (("a", rows[:6]), ("b", rows[6:])):
        Path(f"docs/{name}.txt").write_text("".join(row["text"] + "\n" for row in part))
    return rows, "data.train=docs/*.txt", "data.max_length=8", "data.eval=new.jsonl"


def held_out_documents():
    """The holdout went by another hash of each document."""
    return documents()[:-1]


def multi_label():
    """Lists of one label were multi-label, at a threshold of 0.5. The keys had no effect."""
    tiny.save("base", "bert", config=SIZES)
    rows = [{"text": row["text"], "labels": [row["label"]]} for row in tiny.labelled(18)]
    tiny.write("eval.jsonl", rows[12:])
    Path("unused.jinja").write_text(CHATML)
    ignored = (
        "data.template=unused.jinja", "data.loss_on=all", "data.train.sheet=1",
        "data.train.revision=v2", "data.group_by=text", "track.experiment=unused", "revision=v2",
    )  # fmt: skip
    return rows[:12], "data.eval=eval.jsonl", "data.columns={text: text, label: labels}", *ignored


def reasoning():
    """A conversation was always one example."""
    tiny.save("base", "llama", config=DECODER, template=FORGETFUL, specials=SPECIALS)
    turns = [
        [
            {"role": "user", "content": row["prompt"][:8]},
            {"role": "assistant", "content": f"<think>sun</think>{row['completion'][:8]}"},
        ]
        for row in tiny.exchanges(24)
    ]
    pairs = zip(turns[::2], turns[1::2], strict=True)
    return ([{"messages": first + second} for first, second in pairs],)


def shared_length():
    """An encoder-decoder's source and target shared `data.max_length`."""
    tiny.save("base", "t5", config=T5_SIZES)
    return tiny.exchanges(12), "data.max_length=20"


def long_targets():
    """A target could be longer than today's default of 512 tokens."""
    tiny.save("base", "t5", config=T5_SIZES)
    rows = tiny.exchanges(12)
    rows[5]["completion"] = " sun" * 520
    return rows, "data.max_length=600"


def marian():
    """Marian's position tables were trained, although they are never saved."""
    sizes = {f"{side}_{key}": size for side in ("encoder", "decoder")
             for key, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 8))}  # fmt: skip
    settings = TOKENS | sizes | {"decoder_start_token_id": 1, "forced_eos_token_id": None}
    save_base("marian", "AutoModelForSeq2SeqLM", d_model=8, max_position_embeddings=64, **settings)
    return (tiny.exchanges(12),)


def experts(router_aux_loss_coef=0.0):
    """`all-linear` also adapted the router, and gave a fused matrix twice the rank."""
    settings = DECODER | TOKENS | zoo.SHARED_EXPERT | {"router_aux_loss_coef": router_aux_loss_coef}
    save_base("qwen2_moe", "AutoModelForCausalLM", **settings)
    return tiny.exchanges(12), "lora.rank=2"


def frozen_experts():
    """`all-linear` left the experts of other families frozen."""
    settings = DECODER | TOKENS | zoo.EXPERTS | {"router_aux_loss_coef": 0.0}
    save_base("gpt_oss", "AutoModelForCausalLM", **settings)
    return tiny.exchanges(12), "lora.rank=2"


def router():
    """The router's loss was left out."""
    return experts(router_aux_loss_coef=0.1)


def chat_tokens(*keys):
    """The embeddings of untrained chat tokens stayed frozen beside an adapter."""
    config = DECODER | {"max_position_embeddings": 128}
    tiny.save("base", "llama", config=config, template=CHATML, specials=SPECIALS)
    weights = load_file("base/model.safetensors")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        weights[name][-len(SPECIALS) :] = 0
    save_file(weights, "base/model.safetensors", {"format": "pt"})
    return tiny.exchanges(12), "lora.rank=2", *keys


def added_tokens():
    """Only the added tokens' rows trained, and not those of untrained chat tokens."""
    return chat_tokens("data.added_tokens=[' sun ice']")


def text_part(*keys):
    """A multimodal model was loaded as its language model alone."""
    text = zoo.DELTA_NET | DECODER | TOKENS | {"num_hidden_layers": 2, "head_dim": 32}
    vision = zoo.QWEN_IMAGES | {
        "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 8,
        "patch_size": 2, "num_position_embeddings": 4,
    }  # fmt: skip
    save_base("qwen3_5", "AutoModelForImageTextToText", text_config=text, vision_config=vision)
    return tiny.exchanges(12), *keys


def text_part_adapter():
    return text_part("lora.rank=2")


def towers(*keys):
    """A vision tower was trainable, and a text that refers to an image was accepted."""
    text = DECODER | TOKENS | {"query_pre_attn_scalar": 4}
    vision = zoo.IMAGES | {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    settings = {"text_config": text, "vision_config": vision, "mm_tokens_per_image": 4}
    save_base("gemma3", "AutoModelForImageTextToText", **settings)
    rows = tiny.exchanges(12)
    rows[-1] |= {"prompt": "<image> the day", "image": "day.png"}
    return rows, *keys


def towers_adapter():
    return towers("lora.rank=2")


CASES = (
    documents, held_out_documents, multi_label, reasoning, shared_length, long_targets, marian,
    experts, frozen_experts, router, chat_tokens, added_tokens, text_part, text_part_adapter,
    towers, towers_adapter,
)  # fmt: skip


def write_case(case, old_source):
    folder = stored.VERSION_1 / case.__name__
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    with chdir(folder):
        rows, *keys = case()
        tiny.write("train.jsonl", rows)
        tiny.write("new.jsonl", rows[:4])
        command = [sys.executable, "-c", TRAIN, *COMMON, *keys]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": old_source}, check=True)
    make_portable(folder)
    # The tokenizers are most of the size.
    for file in folder.rglob("tokenizer.json"):
        file.write_text(json.dumps(json.loads(file.read_text()), separators=(",", ":")))


if __name__ == "__main__":
    source, *names = sys.argv[1:]
    for each in CASES:
        if not names or each.__name__ in names:
            write_case(each, str(Path(source).absolute()))
