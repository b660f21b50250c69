"""Tiny random models, their tokenizers and rows for them, all made without the network."""

import functools
import json
import random
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import tunewell
from tunewell.job import loading
from tunewell.models.loading.libraries import quiet_libraries
from tunewell.prepare.examples import prepare
from tunewell.prepare.inputs import open_inputs
from tunewell.runs.checkpoints import Checkpoints

TOPICS = {
    "low": ["cold", "snow", "ice", "winter"],
    "mid": ["mild", "rain", "wind", "spring"],
    "high": ["hot", "sun", "sand", "summer"],
}
FILLERS = ["the", "a", "day", "was", "very", "and", "then", "more", "Colour:", "teal", "Oslo"]
WORDS = FILLERS + [word for words in TOPICS.values() for word in words]

_COMMON = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,  # large enough that attention is far from uniform
}
_DECODER = _COMMON | {"num_key_value_heads": 2, "head_dim": 8}
_WINDOW = {"sliding_window": 4}
_MIXED = {"layer_types": ["sliding_attention", "full_attention"]}
_RELATIVE = {"relative_attention": True, "pos_att_type": ["c2p", "p2c"], "pooler_hidden_size": 32}
ENCODERS = {
    "bert": _COMMON,
    "distilbert": {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48, "initializer_range": 0.2},
    "roberta": _COMMON | {"type_vocab_size": 1},
    "modernbert": _COMMON | _MIXED | {"local_attention": 4, "classifier_pooling": "mean",
                                      "cls_token_id": 2, "sep_token_id": 3},
}  # fmt: skip
DECODERS = {
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256, "initializer_range": 0.2},
    "llama": _DECODER,
    "mistral": _DECODER | _WINDOW,
    "qwen2": _DECODER | _WINDOW | _MIXED | {"use_sliding_window": True},
    "qwen3": _DECODER,
    "gemma": _DECODER,
    "gemma2": _DECODER | _WINDOW | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0,
                                    "query_pre_attn_scalar": 8},
    "gemma3_text": _DECODER | _WINDOW | _MIXED | {"query_pre_attn_scalar": 8},
    "granite": _DECODER | {"logits_scaling": 4.0},
    "cohere": _DECODER | {"logit_scale": 0.5},
}  # fmt: skip
WITH_OWN_ATTENTION = {
    "deberta": _COMMON | _RELATIVE,
    "deberta-v2": _COMMON | _RELATIVE,
    "mpnet": _COMMON,
}
OTHERS = {
    "gemma3": {"text_config": DECODERS["gemma3_text"] | {"vocab_size": 400}, "mm_tokens_per_image": 4,
               "vision_config": _COMMON | {"image_size": 8, "patch_size": 4}},
    "mixtral": _DECODER | {"num_local_experts": 4},
    "qwen3_moe": _DECODER | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32,
                             "norm_topk_prob": True},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "t5": {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4,
           "decoder_start_token_id": 1},
    "lfm2": _COMMON | {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]},
    "deepseek_v3": _COMMON | {"num_key_value_heads": 4, "n_routed_experts": 4, "num_experts_per_tok": 2,
                              "n_group": 2, "topk_group": 1, "moe_intermediate_size": 16,
                              "first_k_dense_replace": 1, "kv_lora_rank": 8, "q_lora_rank": 16,
                              "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8},
}  # fmt: skip


@functools.cache
def _byte_pairs():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<unk>", "<pad>", "<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([f"{word} {word}" for word in WORDS], trainer)
    return backend.to_str()


def tokenizer(*, encoder=False, types=False, bos=False, template=None, specials=(), added=()):
    """An encoder's frames its text and can pad; a decoder's has no pad token."""
    backend = Tokenizer.from_str(_byte_pairs())
    if encoder or bos:
        backend.post_processor = processors.TemplateProcessing(
            single="<s> $A </s>" if encoder else "<s> $A",
            pair="<s> $A </s> $B:1 </s>:1" if encoder else "<s> $A $B",
            special_tokens=[("<s>", 2), ("</s>", 3)],
        )
    made = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<pad>" if encoder else None,
        mask_token="<unk>" if encoder else None,
        model_input_names=["input_ids", *["token_type_ids"] * types, "attention_mask"],
        chat_template=template,
    )
    made.add_tokens(list(specials), special_tokens=True)
    made.add_tokens(list(added))
    return made


def save(folder, kind, *, head=None, config=None, dtype=torch.float32, **tokenizer_options):
    """`head`: the labels of a classifier's head to include."""
    encoder = kind in ENCODERS or kind in WITH_OWN_ATTENTION or kind == "t5"
    words = tokenizer(encoder=encoder, types=kind == "bert", **tokenizer_options)
    settings = (ENCODERS | DECODERS | WITH_OWN_ATTENTION | OTHERS)[kind] | {
        "vocab_size": len(words),
        "pad_token_id": words.pad_token_id,
        "bos_token_id": 2,
        "eos_token_id": 3,
    }
    auto = transformers.AutoModel if encoder else transformers.AutoModelForCausalLM
    if kind == "t5":
        auto = transformers.AutoModelForSeq2SeqLM
    if head:
        auto = transformers.AutoModelForSequenceClassification
        settings |= {"id2label": dict(enumerate(head))}
    torch.manual_seed(0)
    with quiet_libraries():
        model = auto.from_config(
            transformers.AutoConfig.for_model(kind, **settings | (config or {}))
        )
        model.to(dtype).save_pretrained(folder)
        words.save_pretrained(folder)
    return str(folder)


def sentence(rng, words=WORDS, most=12):
    return " ".join(rng.choices(words, k=rng.randint(3, most)))


def labelled(count, seed=0, topics=TOPICS):
    rng, names = random.Random(seed), list(topics)
    return [
        {"text": f"{sentence(rng, topics[name], 4)} {sentence(rng, FILLERS)}", "label": name}
        for name in (names[index % len(names)] for index in range(count))
    ]


def exchanges(count, seed=0):
    rng = random.Random(seed)
    return [{"prompt": sentence(rng), "completion": f" {sentence(rng)}"} for _ in range(count)]


def pairs(count, seed=0, negatives=0):
    """No text stands twice."""
    rng = random.Random(seed)
    roles = ["anchor", "positive", *(f"negative_{n}" for n in range(1, negatives + 1))]
    return [
        {role: f"{sentence(rng, most=4 + 6 * bool(n))} {row}{n}" for n, role in enumerate(roles)}
        for row in range(count)
    ]


def preferences(count, seed=0):
    rng = random.Random(seed)
    return [
        {
            "prompt": sentence(rng),
            "chosen": f" {sentence(rng, TOPICS['high'], 6)}",
            "rejected": f" {sentence(rng, TOPICS['low'], 9)}",
        }
        for _ in range(count)
    ]


def tagged(count, seed=0):
    """Rows with one to three labels."""
    rng = random.Random(seed)
    chosen = [rng.sample(list(TOPICS), 1 + index % 3) for index in range(count)]
    return [
        {"text": " ".join(sentence(rng, TOPICS[n], 4) for n in names), "labels": names}
        for names in chosen
    ]


def with_entities(count, seed=0):
    """Rows of `tokens` and `tags`. An entity has one or two of a topic's words."""
    rng, rows = random.Random(seed), []
    for _ in range(count):
        tokens, tags = [], []
        for name in rng.choices(list(TOPICS), k=rng.randint(1, 3)):
            fillers = rng.choices([word for word in FILLERS if word.isalpha()], k=rng.randint(1, 3))
            opening, going_on = TOPICS[name][:2], [f"{word}est" for word in TOPICS[name][2:]]
            entity = [rng.choice(opening), *rng.choices(going_on, k=rng.randint(0, 1))]
            tokens += fillers + entity
            tags += ["O"] * len(fillers) + [f"B-{name}"] + [f"I-{name}"] * (len(entity) - 1)
        rows.append({"tokens": tokens, "tags": tags})
    return rows


def with_spans(count, seed=0):
    """The same rows, as a text with the characters of its entities."""
    rows = []
    for row in with_entities(count, seed):
        spans, start = [], 0
        for word, tag in zip(row["tokens"], row["tags"], strict=True):
            if tag[0] == "B":
                spans.append([start, start + len(word), tag[2:]])
            elif tag[0] == "I":
                spans[-1][1] = start + len(word)
            start += len(word) + 1
        rows.append({"text": " ".join(row["tokens"]), "spans": spans})
    return rows


def questions(count, seed=0):
    """Rows as `datasets` has SQuAD's. The answer is the only words of a topic in its context."""
    rng, rows = random.Random(seed), []
    for name in rng.choices(list(TOPICS), k=count):
        before, after = sentence(rng, FILLERS, 6), sentence(rng, FILLERS, 6)
        answer = " ".join(rng.choices(TOPICS[name], k=rng.randint(1, 2)))
        rows.append({
            "question": sentence(rng, FILLERS, 4),
            "context": f"{before} {answer} {after}",
            "answers": {"text": [answer], "answer_start": [len(before) + 1]},
        })  # fmt: skip
    return rows


def write(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(name)


def train(model, rows, *overrides, **keys):
    """In fp32 on the CPU, with no holdout unless an override sets one or names `data.eval`.

    Rows to evaluate are scored even if they repeat training rows, as made-up ones often do.
    """
    source = rows if isinstance(rows, str) else write("train.jsonl", rows)
    fixed = ("compute.device=cpu", "compute.precision=fp32", "data.holdout=0", "eval.repeats=keep")
    return tunewell.train(f"model={model}", f"data.train={source}", *fixed, *overrides, **keys)


def prepared(model, rows, *overrides, **keys):
    source = rows if isinstance(rows, str) else write("train.jsonl", rows)
    fixed = {"model": model, "data": {"train": source, "holdout": 0}, "eval": {"repeats": "keep"}}
    job = loading.load(None, fixed, *overrides, keys)
    with quiet_libraries():
        return prepare(open_inputs(job))


def examples(ready, split="train"):
    return ready.splits[split].take(range(len(ready.splits[split])))


def steps(run, key="loss"):
    return [line[key] for line in run.metrics if key in line]


def weights(run):
    return load_file(next((run.path / "model").glob("*.safetensors")))


def checkpoint(run, step):
    """The weights of a step, whichever workers wrote them."""
    return dict(Checkpoints(run.path / "checkpoints", 1).load(step, "weights"))


def gradient(model, rows, *overrides):
    """The loss of one step over all rows, and its gradient, read off a step of plain SGD."""
    one = ("train.steps=1", "train.warmup=0", "train.clip=0", "train.weight_decay=0",
           "train.optimizer=sgd", f"train.batch_size={len(rows)}", *overrides)  # fmt: skip
    before, after = (train(model, rows, *one, f"train.learning_rate={rate}") for rate in (0, 64))
    start, end = checkpoint(before, 1), checkpoint(after, 1)
    return before, {name: (start[name] - end[name]) / 64 for name in start}


def gradients_of(model):
    named = model.named_parameters()
    return {
        n: torch.zeros_like(p) if p.grad is None else p.grad for n, p in named if p.requires_grad
    }


def relative_error(got, expected):
    """The distance between two sets of tensors, as a share of the second's global norm."""
    assert got.keys() == expected.keys()
    error = sum((got[k].double() - expected[k].double()).square().sum() for k in expected)
    return float((error / sum(v.double().square().sum() for v in expected.values())).sqrt())
