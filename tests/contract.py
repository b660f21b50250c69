"""Every task with what the contract suite needs of it: a model, rows, and plain transformers' results.

tasks/test_contract.py, workers/test_same_result.py and gpu/test_tasks.py each run over `CASES`.
"""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers

import manual
import tiny


@dataclass(frozen=True)
class Case:
    kind: str  # of tiny model
    rows: Callable  # (count, seed)
    auto_class: str
    loss: Callable  # (model, tokenizer, rows): a step's mean loss
    prediction: Callable  # (model, tokenizer, row): one value of `predict`'s result, by its name
    keys: Callable = lambda folder: []  # that name the task, where its columns don't
    reads_one_text: bool = True  # whether a row's first cell is all that `prediction` needs


def encoded(tokenizer, text):
    return tokenizer(text, return_tensors="pt")


def class_loss(model, tokenizer, rows):
    logits = torch.cat([model(**encoded(tokenizer, row["text"])).logits for row in rows])
    return F.cross_entropy(logits, torch.tensor([model.config.label2id[r["label"]] for r in rows]))


def confidence(model, tokenizer, row):
    return {"confidence": model(**encoded(tokenizer, row["text"])).logits.softmax(1).max().item()}


def reply_losses(model, tokenizer, prompt, reply):
    start = len(tokenizer(prompt)["input_ids"])
    ids = encoded(tokenizer, prompt + reply + tokenizer.eos_token)["input_ids"]
    return F.cross_entropy(model(ids).logits[0, start - 1 : -1], ids[0, start:], reduction="none")


def reply_loss(model, tokenizer, rows):
    return torch.cat([reply_losses(model, tokenizer, *row.values()) for row in rows]).mean()


def preference_loss(model, tokenizer, rows):
    """The model is its own reference, as at the first step."""
    margins = torch.stack([
        reply_losses(model, tokenizer, row["prompt"], row["rejected"]).sum()
        - reply_losses(model, tokenizer, row["prompt"], row["chosen"]).sum()
        for row in rows
    ])  # fmt: skip
    return -F.logsigmoid(0.1 * (margins - margins.detach())).mean()


def rated(count, seed=0):
    sides = [("chosen", True), ("rejected", False)] * count
    return [
        {"prompt": row["prompt"], "completion": row[side], "label": is_good}
        for row, (side, is_good) in zip(tiny.preferences(count, seed), sides, strict=False)
    ]


def rating_loss(model, tokenizer, rows):
    """The model is its own reference, so the baseline is 0."""
    losses = torch.stack([reply_losses(model, tokenizer, r["prompt"], r["completion"]).sum() for r in rows])  # fmt: skip
    signs = torch.tensor([1 if row["label"] else -1 for row in rows])
    return (0.1 * signs * (losses - losses.detach())).sigmoid().mean()


def score(model, tokenizer, row, side):
    return model(**encoded(tokenizer, row["prompt"] + row[side] + tokenizer.eos_token)).logits[0, 0]


def ranking_loss(model, tokenizer, rows):
    margins = [score(model, tokenizer, r, "chosen") - score(model, tokenizer, r, "rejected") for r in rows]  # fmt: skip
    return -F.logsigmoid(torch.stack(margins)).mean()


def chosen_score(model, tokenizer, row):
    return {"chosen_score": score(model, tokenizer, row, "chosen").item()}


def prompts(count, seed=0):
    return [{"prompt": row["prompt"]} for row in tiny.exchanges(count, seed)]


RECORDED = """
import json

def low_ids(prompts, completion_ids, **_):
    rewards = [-sum(ids) / 1000 for ids in completion_ids]
    with open({file!r}, "w") as file:
        json.dump(list(zip(prompts, completion_ids, rewards)), file)
    return rewards
"""


def rewarded(folder):
    """A reward that also writes down the answers it was last given."""
    Path(folder, "rewards.py").write_text(RECORDED.format(file=f"{folder}/answers.json"))
    return ["task=grpo", f"grpo={{rewards: '{folder}/rewards.py:low_ids', samples: 3, max_new_tokens: 4}}"]  # fmt: skip


def policy_loss(model, tokenizer, rows):
    texts, answers, rewards = zip(*json.loads(Path("answers.json").read_text()), strict=True)
    assert sorted(texts) == sorted([row["prompt"] for row in rows] * 3)
    rewards = torch.tensor(rewards).view(-1, 3)
    advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-4)
    losses = []
    for text, ids, advantage in zip(texts, answers, advantages.flatten(), strict=True):
        logits = model(torch.tensor([tokenizer(text)["input_ids"] + ids[:-1]])).logits
        log_probs = -F.cross_entropy(logits[0, -len(ids) :], torch.tensor(ids), reduction="none")
        losses.append(-advantage * (log_probs - log_probs.detach()).exp())
    return torch.cat(losses).mean()


def answer(model, tokenizer, row):
    ids = encoded(tokenizer, row["prompt"])["input_ids"]
    written = model.generate(ids, do_sample=False, max_new_tokens=4)[0, ids.shape[1] :]
    return {"text": tokenizer.decode(written, skip_special_tokens=True).strip(" ")}


def vector(model, tokenizer, text):
    return model(**encoded(tokenizer, text))[0][0].mean(0)


def contrastive_loss(model, tokenizer, rows):
    vectors = torch.stack([vector(model, tokenizer, text) for row in rows for text in row.values()])
    vectors = F.normalize(vectors).view(len(rows), 3, -1)
    logits = 20 * vectors[:, 0] @ vectors[:, 1:].flatten(0, 1).T
    return F.cross_entropy(logits, 2 * torch.arange(len(rows)))


def embedding(model, tokenizer, row):
    return {"embedding": vector(model, tokenizer, row["anchor"]).tolist()}


def word_logits(model, tokenizer, words):
    """At each word's first token, as transformers' own example has it."""
    inputs = tokenizer(words, is_split_into_words=True, return_tensors="pt")
    firsts = [inputs.word_ids().index(number) for number in range(len(words))]
    return model(**inputs).logits[0, firsts]


def tag_loss(model, tokenizer, rows):
    rows = tiny.with_entities(len(rows))
    logits = torch.cat([word_logits(model, tokenizer, row["tokens"]) for row in rows])
    classes = [model.config.label2id[tag] for row in rows for tag in row["tags"]]
    return F.cross_entropy(logits, torch.tensor(classes))


def entities(model, tokenizer, row):
    from seqeval.metrics.sequence_labeling import get_entities

    words = row["text"].split()
    confidences, classes = word_logits(model, tokenizer, words).softmax(1).max(1)
    found = []
    for label, first, last in get_entities([model.config.id2label[n] for n in classes.tolist()]):
        text, end = " ".join(words[first : last + 1]), len(" ".join(words[: last + 1]))
        confidence = confidences[first : last + 1].mean().item()
        found.append({"label": label, "text": text, "start": end - len(text), "end": end, "confidence": confidence})  # fmt: skip
    return {"entities": found}


def with_a_gap(count, seed=0):
    rng = random.Random(seed)
    return [{"text": f"{tiny.sentence(rng)}<unk> {tiny.sentence(rng)}"} for _ in range(count)]


def masked_loss(model, tokenizer, rows):
    """transformers' own loss, on the masks of the first step."""
    ready = tiny.prepared(tokenizer.name_or_path, rows, "task=mlm")
    total = count = 0
    for example in ready.task.make_step(tiny.examples(ready), 0, 1):
        original = encoded(tokenizer, rows[example.id]["text"])["input_ids"]
        labels = original.where(torch.tensor(example.fields["loss_mask"]), -100)
        masked = (labels >= 0).sum()
        total += model(torch.tensor(example.tokens)[None], labels=labels).loss * masked
        count += masked
    return total / count


def filled_gap(model, tokenizer, row):
    inputs = encoded(tokenizer, row["text"])
    logits = model(**inputs).logits[inputs["input_ids"] == tokenizer.mask_token_id][0]
    word = tokenizer.decode([logits.argmax()]).strip()
    return {"masks": [{"text": word, "confidence": logits.softmax(0).max().item()}]}


def answer_loss(model, tokenizer, rows):
    """transformers' own loss, a row at a time, since padding would take part in its softmax."""
    losses = []
    for row in rows:
        inputs = tokenizer(row["question"], row["context"], return_tensors="pt")
        (text,), (start,) = row["answers"].values()
        first, last = (
            torch.tensor([inputs.char_to_token(character, sequence_index=1)])
            for character in (start, start + len(text) - 1)
        )
        losses.append(model(**inputs, start_positions=first, end_positions=last).loss)
    return torch.stack(losses).mean()


def best_span(model, tokenizer, row):
    inputs = tokenizer(row["question"], row["context"], return_tensors="pt")
    output = model(**inputs)
    places = [place for place, side in enumerate(inputs.sequence_ids()) if side == 1]
    first, last = max(
        ((first, last) for first in places for last in places if first <= last < first + 30),
        key=lambda span: output.start_logits[0, span[0]] + output.end_logits[0, span[1]],
    )
    start, end = inputs.token_to_chars(first).start, inputs.token_to_chars(last).end
    return {"text": row["context"][start:end].strip()}


def counted(count, seed=0):
    rng = random.Random(seed)
    texts = [tiny.sentence(rng) for _ in range(count)]
    return [{"text": text, "score": len(text.split()) // 3} for text in texts]


def count_loss(model, tokenizer, rows):
    log_rates = torch.cat([model(**encoded(tokenizer, row["text"])).logits[0] for row in rows])
    return (log_rates.exp() - log_rates * torch.tensor([row["score"] for row in rows])).mean()


def count(model, tokenizer, row):
    return {"count": model(**encoded(tokenizer, row["text"])).logits.exp().item()}


def write_counts(folder):
    """The manual's worked example, which lies outside the package."""
    file = Path(folder, "counts.py")
    file.write_text(manual.blocks("docs/extending.md", "python")[0])
    return file


def triplets(count, seed=0):
    return tiny.pairs(count, seed, negatives=1)


CLASSIFIER, CAUSAL = "AutoModelForSequenceClassification", "AutoModelForCausalLM"
CASES = {
    "classify": Case("bert", tiny.labelled, CLASSIFIER, class_loss, confidence),
    "sft": Case("gpt2", tiny.exchanges, CAUSAL, reply_loss, answer),
    "embed": Case("bert", triplets, "AutoModel", contrastive_loss, embedding),
    "dpo": Case("llama", tiny.preferences, CAUSAL, preference_loss, answer),
    "tag": Case("bert", tiny.with_spans, "AutoModelForTokenClassification", tag_loss, entities),
    "mlm": Case(
        "distilbert", with_a_gap, "AutoModelForMaskedLM", masked_loss, filled_gap,
        keys=lambda folder: ["task=mlm"],
    ),
    "grpo": Case("llama", prompts, CAUSAL, policy_loss, answer, keys=rewarded),
    "kto": Case("gpt2", rated, CAUSAL, rating_loss, answer),
    "reward": Case(
        "llama", tiny.preferences, CLASSIFIER, ranking_loss, chosen_score,
        keys=lambda folder: ["task=reward"], reads_one_text=False,
    ),
    "qa": Case(
        "bert", tiny.questions, "AutoModelForQuestionAnswering", answer_loss, best_span,
        reads_one_text=False,
    ),
    "counts": Case(
        "bert", counted, CLASSIFIER, count_loss, count,
        keys=lambda folder: [f"task={write_counts(folder)}:Counts"],
    ),
}  # fmt: skip


def close_to(value, tolerance):
    """`pytest.approx` for nested lists and dicts."""
    if isinstance(value, dict):
        return {key: close_to(item, tolerance) for key, item in value.items()}
    if isinstance(value, list):
        return [close_to(item, tolerance) for item in value]
    return pytest.approx(value, abs=tolerance)


def plain(case, run):
    """A run's model and tokenizer, as plain transformers loads them."""
    folder = run.path / "model"
    model = getattr(transformers, case.auto_class).from_pretrained(folder)
    return model.eval(), transformers.AutoTokenizer.from_pretrained(folder)
