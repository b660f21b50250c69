"""Trains a workload with Trainer, TRL or sentence-transformers, tuned for this CPU.

Usage: peer.py WORKLOAD ROWS.jsonl FOLDER. Writes each step's seconds to FOLDER/seconds.json.
"""

import itertools
import json
import sys
import time
from pathlib import Path
from typing import Any

import datasets
import transformers

from workloads import WORKLOADS, Workload


def classify(work: Workload, rows: datasets.Dataset, settings: dict[str, Any]) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(work.model)
    rows = rows.class_encode_column("label").map(
        lambda batch: tokenizer(batch["text"], max_length=work.length, truncation=True),
        batched=True,
    )
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        work.model, num_labels=len(rows.features["label"].names)
    )
    # Steps of one length change what is learned, but they are Trainer's way around padding.
    arguments = transformers.TrainingArguments(
        **settings, train_sampling_strategy="group_by_length"
    )
    return transformers.Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer)


def sft(work: Workload, rows: datasets.Dataset, settings: dict[str, Any]) -> Any:
    import peft
    import trl

    arguments = trl.SFTConfig(**settings, max_length=work.length, gradient_checkpointing=False)
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear")
    return trl.SFTTrainer(work.model, arguments, train_dataset=rows, peft_config=adapter)


def dpo(work: Workload, rows: datasets.Dataset, settings: dict[str, Any]) -> Any:
    import peft
    import trl

    arguments = trl.DPOConfig(
        **settings,
        max_length=work.length,
        gradient_checkpointing=False,
        precompute_ref_log_probs=True,  # as tunewell does, so neither's steps include the reference
    )
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear")
    return trl.DPOTrainer(work.model, args=arguments, train_dataset=rows, peft_config=adapter)


def embed(work: Workload, rows: datasets.Dataset, settings: dict[str, Any]) -> Any:
    import sentence_transformers as library
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    model = library.SentenceTransformer(work.model)
    model.max_seq_length = work.length
    arguments = library.SentenceTransformerTrainingArguments(**settings)
    loss = MultipleNegativesRankingLoss(model)
    return library.SentenceTransformerTrainer(model, arguments, train_dataset=rows, loss=loss)


class StepEnds(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.times.append(time.perf_counter())


def has_bf16_instructions() -> bool:
    info = Path("/proc/cpuinfo")
    return info.exists() and "bf16" in info.read_text()


def main(name: str, rows_file: str, folder: str) -> None:
    work = WORKLOADS[name]
    with Path(rows_file).open(encoding="utf-8") as lines:
        rows = datasets.Dataset.from_list(list(map(json.loads, lines)))
    settings = {
        "output_dir": folder,
        "num_train_epochs": 1,
        "per_device_train_batch_size": work.peer_micro_batch,
        "gradient_accumulation_steps": work.batch // work.peer_micro_batch,
        "bf16": has_bf16_instructions(),
        "use_cpu": True,
        "save_strategy": "no",
        "report_to": "none",
    }
    trainer = {"classify": classify, "sft": sft, "embed": embed, "dpo": dpo}[work.task](
        work, rows, settings
    )
    trainer.add_callback(ends := StepEnds())
    trainer.train()
    seconds = [end - start for start, end in itertools.pairwise(ends.times)]
    Path(folder, "seconds.json").write_text(json.dumps(seconds))


if __name__ == "__main__":
    main(*sys.argv[1:])
