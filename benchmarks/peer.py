"""Trains with Trainer, TRL, sentence-transformers or LLaMA-Factory, and times each step.

Usage: peer.py FOLDER TASK MODEL BATCH LENGTH [WORD ...], with the rows in FOLDER/rows.jsonl.
Without a word, a peer runs on its defaults. The words: fp32, bf16, micro=N, by-length,
no-recompute, padding-free, cached=N (gradient caching), compile, loaders=N, llama-factory.
"""

import itertools
import json
import re
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

import datasets
import transformers


@dataclass
class Work:
    model: str
    length: int
    words: dict[str, str]


def classify(work: Work, rows: datasets.Dataset, settings: dict[str, Any]) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(work.model)
    rows = rows.class_encode_column("label").map(
        lambda batch: tokenizer(batch["text"], max_length=work.length, truncation=True),
        batched=True,
    )
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        work.model, num_labels=len(rows.features["label"].names)
    )
    arguments = transformers.TrainingArguments(**settings)
    return transformers.Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer)


def images(work: Work, rows: datasets.Dataset, settings: dict[str, Any]) -> Any:
    """Without augmentation, which tunewell's time includes."""
    processor = transformers.AutoImageProcessor.from_pretrained(work.model)
    rows = rows.class_encode_column("label").cast_column("image", datasets.Image("RGB"))
    model = transformers.AutoModelForImageClassification.from_pretrained(
        work.model, num_labels=len(rows.features["label"].names)
    )
    rows.set_transform(
        lambda batch: {**processor(batch["image"], return_tensors="pt"), "label": batch["label"]}
    )
    arguments = transformers.TrainingArguments(
        **settings,
        remove_unused_columns=False,
        dataloader_num_workers=int(work.words.get("loaders", 0)),
    )
    return transformers.Trainer(model, arguments, train_dataset=rows)


def tag(work: Work, rows: datasets.Dataset, settings: dict[str, Any]) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(work.model)
    names = sorted({name for tags in rows["tags"] for name in tags})

    def encode(row: dict[str, Any]) -> Any:
        inputs = tokenizer(row["tokens"], is_split_into_words=True)
        inputs["labels"] = [
            -100 if word in (None, before) else names.index(row["tags"][word])
            for before, word in itertools.pairwise([None, *inputs.word_ids()])
        ]
        return inputs

    model = transformers.AutoModelForTokenClassification.from_pretrained(
        work.model, num_labels=len(names)
    )
    collator = transformers.DataCollatorForTokenClassification(tokenizer)
    arguments = transformers.TrainingArguments(**settings)
    return transformers.Trainer(model, arguments, collator, rows.map(encode))


def mlm(work: Work, rows: datasets.Dataset, settings: dict[str, Any]) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(work.model)
    rows = rows.map(lambda row: tokenizer(row["text"], max_length=work.length, truncation=True))
    model = transformers.AutoModelForMaskedLM.from_pretrained(work.model)
    collator = transformers.DataCollatorForLanguageModeling(tokenizer)
    return transformers.Trainer(model, transformers.TrainingArguments(**settings), collator, rows)


def seq2seq(work: Work, rows: datasets.Dataset, settings: dict[str, Any]) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(work.model)
    rows = rows.map(lambda row: tokenizer(row["prompt"], text_target=row["completion"]))
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(work.model)
    collator = transformers.DataCollatorForSeq2Seq(tokenizer, model)
    arguments = transformers.Seq2SeqTrainingArguments(**settings)
    return transformers.Seq2SeqTrainer(model, arguments, collator, rows)


def sft(work: Work, rows: datasets.Dataset, settings: dict[str, Any]) -> Any:
    import peft
    import trl

    arguments = trl.SFTConfig(
        **settings, max_length=work.length, padding_free="padding-free" in work.words
    )
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear")
    return trl.SFTTrainer(work.model, arguments, train_dataset=rows, peft_config=adapter)


def dpo(work: Work, rows: datasets.Dataset, settings: dict[str, Any]) -> Any:
    import peft
    import trl

    arguments = trl.DPOConfig(
        **settings,
        max_length=work.length,
        precompute_ref_log_probs=True,  # as tunewell does, so neither's steps include the reference
    )
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear")
    return trl.DPOTrainer(work.model, args=arguments, train_dataset=rows, peft_config=adapter)


def grpo(work: Work, rows: datasets.Dataset, settings: dict[str, Any]) -> Any:
    import peft
    import trl

    def right(completions: list[Any], answer: list[int], **_: Any) -> list[bool]:
        numbers = [re.findall(r"\d+", each[0]["content"])[-1:] for each in completions]
        return [given == [str(true)] for given, true in zip(numbers, answer, strict=True)]

    def short(completion_ids: list[list[int]], **_: Any) -> list[float]:
        return [1 - len(ids) / 16 for ids in completion_ids]

    settings["per_device_train_batch_size"] *= 8  # which counts answers there
    arguments = trl.GRPOConfig(**settings, num_generations=8, max_completion_length=16)
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear")
    return trl.GRPOTrainer(work.model, [right, short], arguments, rows, peft_config=adapter)


def embed(work: Work, rows: datasets.Dataset, settings: dict[str, Any]) -> Any:
    import sentence_transformers as library
    from sentence_transformers.sentence_transformer import losses

    model = library.SentenceTransformer(work.model)
    model.max_seq_length = work.length
    arguments = library.SentenceTransformerTrainingArguments(**settings)
    loss = losses.MultipleNegativesRankingLoss(model)
    if size := int(work.words.get("cached", 0)):
        loss = losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=size)
    return library.SentenceTransformerTrainer(model, arguments, train_dataset=rows, loss=loss)


class StepEnds(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.times.append(time.perf_counter())


def llama_factory(work: Work, folder: Path, settings: dict[str, Any], ends: StepEnds) -> None:
    sys.modules["torchaudio"] = MagicMock(__spec__=MagicMock())  # which only sound needs
    from llamafactory.train.tuner import run_exp

    columns = {"prompt": "prompt", "response": "completion", "query": None}
    listing = {"rows": {"file_name": "rows.jsonl", "columns": columns}}
    (folder / "dataset_info.json").write_text(json.dumps(listing))
    own = {
        "model_name_or_path": work.model, "stage": "sft", "do_train": True, "template": "empty",
        "finetuning_type": "lora", "lora_rank": 8, "lora_target": "all", "cutoff_len": work.length,
        "dataset": "rows", "dataset_dir": str(folder),
        "disable_gradient_checkpointing": not settings.pop("gradient_checkpointing", True),
    }  # fmt: skip
    run_exp(settings | own, [ends])


def main(place: str, task: str, model: str, batch: str, length: str, *given: str) -> None:
    folder = Path(place)
    work = Work(model, int(length), dict(word.partition("=")[::2] for word in given))
    micro = int(work.words.get("micro", batch))
    settings = {
        "output_dir": str(folder / "theirs"),
        "num_train_epochs": 1,
        "per_device_train_batch_size": micro,
        "gradient_accumulation_steps": int(batch) // micro,
        "use_cpu": True,
        "save_strategy": "no",
        "report_to": "none",
    }
    meanings = {
        "fp32": {"bf16": False},
        "bf16": {"bf16": True},
        "by-length": {"train_sampling_strategy": "group_by_length"},
        "no-recompute": {"gradient_checkpointing": False},
        "compile": {"torch_compile": True},
    }
    for word in work.words:
        settings |= meanings.get(word, {})
    ends = StepEnds()
    if "llama-factory" in work.words:
        llama_factory(work, folder, settings, ends)
    else:
        with (folder / "rows.jsonl").open(encoding="utf-8") as lines:
            rows = datasets.Dataset.from_list(list(map(json.loads, lines)))
        builders = classify, images, tag, mlm, seq2seq, sft, embed, dpo, grpo
        trainer = {each.__name__: each for each in builders}[task](work, rows, settings)
        trainer.add_callback(ends)
        trainer.train()
    seconds = [end - start for start, end in itertools.pairwise(ends.times)]
    (folder / "seconds.json").write_text(json.dumps(seconds))


if __name__ == "__main__":
    main(*sys.argv[1:])
