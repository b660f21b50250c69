"""Peak memory beyond the libraries, on random Llama models: sharded training, and merging."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from measure import header, row

TOKENIZER = "HuggingFaceTB/SmolLM2-135M"
MAKE = """
import sys, peft, torch, transformers
folder, tokenizer, hidden, layers = *sys.argv[1:3], *map(int, sys.argv[3:])
config = transformers.LlamaConfig(
    vocab_size=49152, hidden_size=hidden, intermediate_size=4 * hidden, num_hidden_layers=layers,
    num_attention_heads=hidden // 32, tie_word_embeddings=True,
)
model = transformers.AutoModelForCausalLM.from_config(config)
model.save_pretrained(folder, max_shard_size="1GB")
transformers.AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
print(model.num_parameters())
model.name_or_path = folder
lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
peft.get_peft_model(model, lora).save_pretrained(folder + "-adapter")
"""
# What a process holds once it has imported the libraries, and before it has any model.
LIBRARIES = """
import resource, sys, peft, transformers
import tunewell.workflows.train_local, tunewell.workflows.merge.attempt
transformers.LlamaForCausalLM
for name in sys.argv[1:]:
    __import__(name)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""
ENGINES = {
    "FSDP2": (["compute.engine=fsdp2"], "torch.distributed.fsdp"),
    "ZeRO-3": (["compute.deepspeed.stage=3"], "deepspeed"),
}


def python(*words: object) -> int:
    printed = subprocess.check_output([sys.executable, "-c", *map(str, words)], text=True)
    return int(printed.split()[-1])


def peaks(*words: object) -> list[float]:
    """The peak resident GiB of a command's workers, or of the command if it has none."""
    command = psutil.Popen([sys.executable, "-m", "tunewell", *map(str, words)])
    found: dict[psutil.Process, float] = {}
    while command.poll() is None:
        with suppress(psutil.Error, OSError, IndexError):
            workers = [p for p in command.children(True) if "RANK" in p.environ()]
            for process in [command, *workers]:
                status = Path(f"/proc/{process.pid}/status").read_text()
                found[process] = int(status.split("VmHWM:")[1].split()[0]) / 2**20
        time.sleep(0.1)
    if command.returncode:
        sys.exit(command.returncode)
    own = found.pop(command)
    return list(found.values()) or [own]


def sharding(folder: Path) -> None:
    weights = python(MAKE, folder / "model", TOKENIZER, 1024, 21)
    rows = [{"prompt": f"What follows {n}? ", "completion": f"{n + 1} does."} for n in range(12)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(line) + "\n" for line in rows))
    job = ["train", f"model={folder}/model", f"data.train={folder}/rows.jsonl", f"output={folder}"]
    job += ["train={steps: 2, batch_size: 4}", "compute={device: cpu, precision: fp32}"]
    lone = peaks(*job, "compute.workers=1")[0] - python(LIBRARIES) / 2**20
    header(f"{weights / 1e6:.0f}M weights", "GiB: the largest worker", "share of a lone worker's")
    row("one worker", f"{lone:.2f}", "")
    for name, (keys, library) in ENGINES.items():
        peak = max(peaks(*job, "compute.workers=4", *keys)) - python(LIBRARIES, library) / 2**20
        row(f"four workers, {name}", f"{peak:.2f}", f"{peak / lone:.2f}")


def merging(folder: Path) -> None:
    weights = python(MAKE, folder / "model", TOKENIZER, 2048, 14)
    libraries = python(LIBRARIES) / 2**20
    (peak,) = peaks("merge", folder / "model-adapter", "--output", folder, "--name", "merged")
    summary = json.loads((folder / "merged/summary.json").read_text())
    header("model", "GiB: writing", "with the check", "check", "largest logit difference")
    row(
        f"{4 * weights / 1e9:.2f} GB",
        f"{summary['merge/writing_peak_gib'] - libraries:.2f}",
        f"{peak - libraries:.2f}",
        summary["merge/check"],
        f"{summary['merge/max_logit_difference']:.2g}",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["sharding", "merging"])
    with tempfile.TemporaryDirectory() as scratch:
        {"sharding": sharding, "merging": merging}[parser.parse_args().what](Path(scratch))
