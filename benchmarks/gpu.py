"""On one NVIDIA GPU: a Llama of a billion random weights, beside the fastest of Trainer's settings.

Needs no network and no data. Usage: gpu.py
"""

import itertools
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from measure import header, row

BATCH, STEPS, UNTIMED, VOCABULARY = 64, 12, 3, 32000
# Trainer's pass size, and whether it sorts steps by length.
SETTINGS = list(itertools.product((8, 16, 32), (False, True)))


def prepare(folder: Path) -> None:
    import tokenizers
    import transformers

    words = {f"w{number}": number for number in range(VOCABULARY)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="w1", eos_token="w2"
    ).save_pretrained(folder / "model")
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, hidden_size=2048, intermediate_size=5632, num_hidden_layers=22,
        num_attention_heads=32, num_key_value_heads=4, pad_token_id=1,
    )  # fmt: skip
    with torch.device("cuda"):
        transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder / "model")
    rng = random.Random(0)
    lengths = [min(1023, 16 + int(rng.lognormvariate(5, 0.9))) for _ in range(BATCH * STEPS)]
    rows = ({"input_ids": [*rng.choices(range(3, VOCABULARY), k=n), 2]} for n in lengths)
    (folder / "rows.jsonl").write_text("".join(json.dumps(each) + "\n" for each in rows))


def ours(folder: Path) -> list[float]:
    import tunewell

    run = tunewell.train(
        model=folder / "model",
        output=folder,
        task="sft",
        data={"train": folder / "rows.jsonl", "holdout": 0},
        train={"batch_size": BATCH, "epochs": 1},
        compute={"device": "cuda", "workers": 1},
    )
    return [line["seconds"] for line in run.metrics]


def trainer(folder: Path, size: int, by_length: bool) -> list[float]:
    import transformers

    ends = [time.perf_counter()]

    class Ends(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            torch.cuda.synchronize()
            ends.append(time.perf_counter())

    newer = torch.cuda.get_device_capability()[0] >= 8
    arguments = transformers.TrainingArguments(
        str(folder / "peer"), num_train_epochs=1, per_device_train_batch_size=size,
        gradient_accumulation_steps=BATCH // size, bf16=newer, fp16=not newer, report_to="none",
        save_strategy="no", optim="adamw_torch_fused",
        train_sampling_strategy="group_by_length" if by_length else "random",
    )  # fmt: skip
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "model")
    transformers.Trainer(
        transformers.AutoModelForCausalLM.from_pretrained(folder / "model", dtype=torch.float32),
        arguments,
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        list(map(json.loads, (folder / "rows.jsonl").read_text().splitlines())),
        callbacks=[Ends()],
    ).train()
    return [end - start for start, end in itertools.pairwise(ends)]


def apart(*words: object) -> list[float] | None:
    """In a process of its own, on the first GPU. None if it fails, as for lack of memory."""
    command = ["env", "CUDA_VISIBLE_DEVICES=0", sys.executable, __file__, json.dumps(words)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        print(done.stderr.strip().splitlines()[-1], file=sys.stderr)
        return None
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    if not torch.cuda.is_available():
        print("Skipped: torch sees no GPU.")
        return
    with tempfile.TemporaryDirectory() as scratch:
        prepare(Path(scratch))
        torch.cuda.empty_cache()
        header(torch.cuda.get_device_name(), "examples/s", "GiB")
        entries = {"tunewell": (scratch,)} | {
            f"Trainer, passes of {size}{', by length' * by_length}": (scratch, size, by_length)
            for size, by_length in SETTINGS
        }
        for title, words in entries.items():
            found = apart(*words)
            row(title, *(f"{value:.1f}" for value in found) if found else ("failed", ""))


def measure_one(folder: str, *setting: Any) -> None:
    timed = (trainer(Path(folder), *setting) if setting else ours(Path(folder)))[UNTIMED:]
    print(json.dumps([BATCH * len(timed) / sum(timed), torch.cuda.max_memory_reserved() / 2**30]))


if __name__ == "__main__":
    measure_one(*json.loads(sys.argv[1])) if sys.argv[1:] else main()
