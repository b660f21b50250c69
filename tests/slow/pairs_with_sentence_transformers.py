"""Tunes all-MiniLM-L6-v2 on Dolly's questions and contexts with sentence-transformers' trainer."""

import json
import random
import sys
from pathlib import Path

import datasets
import sentence_transformers as library
from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TRAIN, HELD_OUT = 1920, 1000
BATCH, LEARNING_RATE, WARMUP = 32, 5e-5, 6


def split(data):
    """No question and no passage stands twice."""
    with open(data / "dolly15k/dolly15k.jsonl", encoding="utf-8") as file:
        rows = [row for row in map(json.loads, file) if row["context"].strip()]
    passage_of = {row["instruction"].strip(): row["context"].strip() for row in rows}
    question_of = dict(zip(passage_of.values(), passage_of, strict=True))
    pairs = [{"anchor": question, "positive": text} for text, question in question_of.items()]
    chosen = random.Random(0).sample(pairs, TRAIN + HELD_OUT)
    return chosen[:TRAIN], chosen[TRAIN:]


def ndcg(model, rows):
    queries, passages = (
        {str(n): row[key] for n, row in enumerate(rows)} for key in ("anchor", "positive")
    )
    evaluator = InformationRetrievalEvaluator(queries, passages, {n: {n} for n in queries})
    return float(evaluator(model)["cosine_ndcg@10"])


def main(data, folder):
    train, held_out = split(data)
    model = library.SentenceTransformer(MODEL, device="cpu")
    untuned = ndcg(model, held_out)
    settings = library.SentenceTransformerTrainingArguments(
        output_dir=str(folder), use_cpu=True, report_to="none", save_strategy="no",
        num_train_epochs=1, per_device_train_batch_size=BATCH, learning_rate=LEARNING_RATE,
        warmup_steps=WARMUP, lr_scheduler_type="cosine", weight_decay=0.0,
    )  # fmt: skip
    library.SentenceTransformerTrainer(
        model,
        settings,
        train_dataset=datasets.Dataset.from_list(train),
        loss=MultipleNegativesRankingLoss(model),
    ).train()
    found = {"untuned": untuned, "tuned": ndcg(model, held_out)}
    (folder / "ndcg.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
