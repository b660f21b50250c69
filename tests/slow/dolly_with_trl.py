"""The oracle for the Dolly run: TRL trains the adapter, and plain PEFT scores any adapter."""

import json
import random

import datasets
import peft
import torch
import transformers
import trl

MODEL = "HuggingFaceTB/SmolLM2-135M"
BATCH, LENGTH, LEARNING_RATE, WARMUP, RANK = 16, 1024, 5e-4, 6, 8


def split(data):
    """1,000 rows to train on and 100 held out, as Dolly's own columns."""
    with open(data / "dolly15k/dolly15k.jsonl", encoding="utf-8") as file:
        rows = random.Random(0).sample([json.loads(line) for line in file], 1100)
    return rows[:1000], rows[1000:]


def prompt_of(row):
    context = f"### Context\n{row['context']}\n\n" if row["context"] else ""
    return f"### Instruction\n{row['instruction']}\n\n{context}### Answer\n"


def train(rows, folder):
    pairs = [{"prompt": prompt_of(row), "completion": row["response"]} for row in rows]
    trainer = trl.SFTTrainer(
        model=MODEL,
        train_dataset=datasets.Dataset.from_list(pairs),
        peft_config=peft.LoraConfig(
            r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM"
        ),
        args=trl.SFTConfig(
            output_dir=str(folder),
            max_length=LENGTH,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=BATCH,
            num_train_epochs=1,
            learning_rate=LEARNING_RATE,
            lr_scheduler_type="cosine",
            warmup_steps=WARMUP,
            weight_decay=0.0,
            bf16=False,
            gradient_checkpointing=False,
            use_cpu=True,
            report_to="none",
            save_strategy="no",
        ),
    )
    trainer.train()
    trainer.save_model(str(folder))


def load(adapter):
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    return peft.PeftModel.from_pretrained(base, adapter).eval()


@torch.no_grad()
def held_out_loss(model, rows):
    """The mean loss per response token."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    total = count = 0
    for row in rows:
        start = len(tokenizer(prompt_of(row)).input_ids)
        ids = tokenizer(prompt_of(row) + row["response"] + tokenizer.eos_token).input_ids[:LENGTH]
        if len(ids) > start:
            labels = [-100] * start + ids[start:]
            loss = model(input_ids=torch.tensor([ids]), labels=torch.tensor([labels])).loss
            total, count = total + loss.item() * (len(ids) - start), count + len(ids) - start
    return total / count


def main(data, folder):
    train_rows, eval_rows = split(data)
    train(train_rows, folder)
    model = load(folder)
    losses = {"tuned": held_out_loss(model, eval_rows)}
    with model.disable_adapter():
        losses["untuned"] = held_out_loss(model, eval_rows)
    (folder / "losses.json").write_text(json.dumps(losses))
