"""On one NVIDIA GPU: Llamas with random weights, beside TRL with packing and Liger.

Needs no network and no data, and stops within ten minutes. `--tiny` rehearses it on any device.

Usage: gpu.py [--tiny]
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

from measure import header, row

SECONDS = 570
STEPS, UNTIMED, RANK = 11, 3, 16
ROWS_PER_MICRO_BATCH, MICRO_BATCHES = 4, 2  # the peer's, each of `max_position_embeddings` tokens
LLAMA_3 = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8,
           "max_position_embeddings": 2048}  # fmt: skip
ONE_B = LLAMA_3 | {"hidden_size": 2048, "intermediate_size": 8192, "tie_word_embeddings": True}
EIGHT_B = LLAMA_3 | {"hidden_size": 4096, "intermediate_size": 14336}
# AdamW on all of 8B takes 120 GiB, so one GPU trains a quarter of its layers in full.
MODELS = {
    "1B": (ONE_B | {"num_hidden_layers": 16}, ("LoRA", "QLoRA", "full")),
    "8B": (EIGHT_B | {"num_hidden_layers": 32}, ("LoRA", "QLoRA")),
    "8B, 8 of 32 layers": (EIGHT_B | {"num_hidden_layers": 8}, ("full",)),
}
TINY = {"vocab_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 64,
        "intermediate_size": 128, "num_hidden_layers": 1, "max_position_embeddings": 4}  # fmt: skip


def write_model_and_rows(folder: str, shape: dict[str, Any]) -> dict[str, Any]:
    import tokenizers
    import torch
    import transformers

    vocabulary, length = shape["vocab_size"], shape["max_position_embeddings"]
    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(vocabulary)}, "w0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="w1", eos_token="w2"
    )
    tokenizer.save_pretrained(f"{folder}/model")
    config = transformers.LlamaConfig(**shape, pad_token_id=1)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(f"{folder}/model")

    # Lengths as in instruction data: a median of an eighth of the limit, and a long tail.
    draw, tokens = random.Random(0), 0
    with Path(folder, "rows.jsonl").open("w") as file:
        while tokens < (STEPS + 2) * MICRO_BATCHES * ROWS_PER_MICRO_BATCH * length:
            count = min(length, 2 + int(length / 8 * draw.lognormvariate(0, 0.9)))
            ids = [*draw.choices(range(3, vocabulary), k=count - 1), 2]
            print(json.dumps({"input_ids": ids}), file=file)
            tokens += count
    return {}


def train_with_tunewell(folder: str, length: int, method: str) -> dict[str, Any]:
    """Trains on tunewell's defaults. Like the peer, it saves nothing."""
    import torch

    import tunewell
    from tunewell.runs.checkpoints import Checkpoints
    from tunewell.training import results

    lora = {"rank": RANK, "quantize": "4bit" if method == "QLoRA" else None}
    with (
        mock.patch.object(Checkpoints, "save"),
        mock.patch.object(results, "finish") as finish,
    ):
        run = tunewell.train(
            model=f"{folder}/model",
            output=folder,
            task="sft",
            data={"train": f"{folder}/rows.jsonl", "holdout": 0},
            lora=None if method == "full" else lora,
            train={"batch_tokens": MICRO_BATCHES * ROWS_PER_MICRO_BATCH * length, "steps": STEPS},
            compute={"device": "cuda" if torch.cuda.is_available() else "cpu"},
        )
    network, compute_plan = finish.call_args.args[2:4]
    notes = []
    if compute_plan.recompute:
        notes.append("checkpointing")
    if compute_plan.device == "cuda" and sum("liger" in path for path in network.fast_paths) < 4:
        notes.append(f"only {', '.join(network.fast_paths)}")
    steps = [(line["tokens"], line["seconds"]) for line in run.metrics]
    return _metrics(steps) | {"notes": notes}


def train_with_trl(folder: str, length: int, method: str, checkpointing: bool) -> dict[str, Any]:
    import gpu_peer

    sizes = length, ROWS_PER_MICRO_BATCH, MICRO_BATCHES, STEPS
    steps = gpu_peer.train(Path(folder), method, RANK, *sizes, checkpointing)
    notes = ["checkpointing"] if checkpointing else []
    return _metrics(steps) | {"notes": notes}


def _metrics(steps: list[tuple[int, float]]) -> dict[str, Any]:
    import torch

    from tunewell.hardware import machine

    tokens, seconds = map(sum, zip(*steps[UNTIMED:], strict=True))
    peak = torch.cuda.max_memory_reserved() if torch.cuda.is_available() else machine.peak_memory()
    return {"speed": tokens / seconds, "gib": peak / 2**30}


def run_apart(deadline: float, function: Any, *arguments: object) -> dict[str, Any]:
    """Calls `function` in a new process. If that fails, the result holds only an `error`."""
    command = [sys.executable, __file__, json.dumps([function.__name__, *arguments])]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=max(0, deadline - time.monotonic())
        )
    except subprocess.TimeoutExpired:
        return {"error": "out of time"}
    if done.returncode:
        print(done.stderr[-3000:], file=sys.stderr)
        return {"error": (done.stderr.strip() or "killed").splitlines()[-1][:120]}
    return json.loads(done.stdout.splitlines()[-1])


def _cell(result: dict[str, Any]) -> str:
    if "error" in result:
        return f"failed: {result['error']}"
    return "; ".join([f"{result['speed']:,.0f} in {result['gib']:.1f}", *result["notes"]])


def main(tiny: bool) -> bool:
    """Prints the table, and returns whether every run gave its figures."""
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    deadline, all_ran = time.monotonic() + SECONDS, True
    header("Llama", "method", "tunewell: tokens/s in GiB", "TRL", "speed", "memory", "target")
    models = {"tiny": (TINY, MODELS["1B"][1])} if tiny else MODELS
    for name, (shape, methods) in models.items():
        with tempfile.TemporaryDirectory() as folder:
            run_apart(deadline, write_model_and_rows, folder, shape)
            for method in methods:
                case = folder, shape["max_position_embeddings"], method
                ours = run_apart(deadline, train_with_tunewell, *case)
                peer = run_apart(deadline, train_with_trl, *case, False)
                if "out of memory" in peer.get("error", ""):
                    peer = run_apart(deadline, train_with_trl, *case, True)
                verdict = ["", "", ""]
                if "error" in ours | peer:
                    all_ran = False
                else:
                    speed, memory = ours["speed"] / peer["speed"], ours["gib"] / peer["gib"]
                    met = "met" if speed >= 1 >= memory else "missed"
                    verdict = [f"{speed:.2f} ×", f"{memory:.2f} ×", "" if tiny else met]
                row(name, method, _cell(ours), _cell(peer), *verdict)
    return all_ran


if __name__ == "__main__":
    if sys.argv[1:] in ([], ["--tiny"]):
        sys.exit(0 if main(tiny=bool(sys.argv[1:])) else 1)
    name, *arguments = json.loads(sys.argv[1])
    print(json.dumps(globals()[name](*arguments)))
