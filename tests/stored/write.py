"""Writes tiny runs of the present format: write.py FOLDER [NAME ...]

Each job in `JOBS` gets a folder of its name, with a base model, a finished run, a twin that was
stopped half-way, and `answers.json`, which holds what the finished run predicted and scored.
The name `sweep` writes a finished sweep and a stopped one.

The job `sft` also gets a merge, a GGUF export, and a twin that was submitted to Slurm. The job
`classify` also gets an ONNX export. Those need the `gguf` and `onnx` extras.
"""

import itertools
import json
import os
import re
import signal
import sys
from contextlib import chdir
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).absolute().parents[1]))

import transformers
from torch.optim.optimizer import register_optimizer_step_post_hook

import contract
import pictures
import stored
import tiny
import tunewell
from tunewell.launch.slurm import cluster, submission

SIZES = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "max_position_embeddings": 64,
}
T5_SIZES = {"d_model": 8, "d_kv": 2, "d_ff": 8, "num_layers": 1}
BINARY = {".safetensors", ".bin", ".png", ".onnx", ".gguf"}


def small_pictures(count):
    rows = pictures.labelled(count)
    for index, row in enumerate(rows):
        pictures.picture(row["label"], index, size=(8, 8)).save(row["image"])
    return rows


def questions(count):
    return [
        {"question": row["prompt"][:20], "answer": row["completion"].strip()[:20]}
        for row in tiny.exchanges(count)
    ]


# The kind of base model, the rows, and the job's own keys.
JOBS = {
    "classify": ("bert", tiny.labelled),
    "sft": ("llama", tiny.exchanges, "lora.rank=2"),
    "dpo": ("llama", tiny.preferences, "train.beta=0.2"),
    "embed": ("bert", tiny.pairs, "data.query_prefix='a '", "data.passage_prefix='the '"),
    "tag": ("bert", tiny.with_spans),
    "images": ("vit", small_pictures),
    "kto": ("llama", contract.rated),
    "grpo": (
        "llama", contract.prompts, "task=grpo",
        "grpo={rewards: ['length:2', 'regex:[a-m]$'], samples: 3, max_new_tokens: 4, kl: 0.1}",
    ),
    "distill": ("bert", tiny.labelled, "distill.teacher=teacher"),
    "prefixed": ("llama", questions, "data.template=chatml", "data.prompt_prefix='the day '"),
    "t5": ("t5", tiny.exchanges, "data.prompt_prefix='the day '"),
}  # fmt: skip
COMMON = (
    "output=.", "data.holdout=6", "train={steps: 8, batch_size: 4, learning_rate: 0.01}",
    "eval.every=4", "save.keep=1",
)  # fmt: skip
SWEEP = """\
model: base
output: .
data: {train: train.jsonl, holdout: 6}
train: {steps: 8, batch_size: 4}
eval: {every: 4, metric: loss}
save: {keep: 1}
compute: {device: cpu, precision: fp32}
sweep:
  trials: 2
  space:
    train.learning_rate: [0.01, 0.02]
"""


def save_base(folder, kind):
    if kind != "vit":
        return tiny.save(folder, kind, config=T5_SIZES if kind == "t5" else SIZES)
    config = transformers.ViTConfig(**SIZES, num_attention_heads=2, image_size=8, patch_size=4)
    transformers.set_seed(0)
    transformers.ViTModel(config).save_pretrained(folder)
    transformers.ViTImageProcessorPil(size={"height": 8, "width": 8}).save_pretrained(folder)
    return str(folder)


def stop_after(count, work, *arguments):
    """Stops by a hook of torch's, since a callback would be stored in the run's job."""
    steps = itertools.count(1)

    def interrupt(*_):
        if next(steps) == count:
            os.kill(os.getpid(), signal.SIGTERM)

    try:
        with register_optimizer_step_post_hook(interrupt):
            work(*arguments)
    except tunewell.Interrupted:
        return
    raise AssertionError("the run was not interrupted")


def submit(run):
    """Leaves what a submission leaves, with no cluster."""
    with mock.patch.object(submission, "fit"), mock.patch.object(cluster, "command") as sbatch:
        sbatch.return_value = "1"
        tunewell.resume(run, "slurm={time: 5, cpus_per_node: 1}")


def make_portable(folder):
    """So that the runs can be moved, and say nothing of where they were made.

    A job's paths count from its file. Any other path holds a @NAME@, which the tests fill in.
    """
    for file in [path for path in folder.rglob("*") if path.is_file()]:
        if file.name.startswith(".") or file.suffix == ".html":
            file.unlink()
        elif file.suffix not in BINARY:
            text = re.sub(r'"host": ".*"', '"host": "elsewhere"', file.read_text())
            text = text.replace(str(folder), ".." if file.suffix == ".yaml" else "@RUNS@")
            text = text.replace(sys.executable, "@PYTHON@")
            file.write_text(re.sub(r"(export \w+_CACHE=).*", r"\1@CACHE@", text))


def record_answers(run, rows):
    options = {"max_new_tokens": 5} if (run.path / "model/generation_config.json").exists() else {}
    tiny.write("new.jsonl", rows[:4])
    answers = {
        "options": options,
        "predictions": list(tunewell.predict(run, "new.jsonl", **options)),
        "scores": tunewell.eval(run, "train.jsonl"),
    }
    Path("answers.json").write_text(json.dumps(answers, indent=1) + "\n")


def write_runs(folder, name):
    kind, make_rows, *keys = JOBS[name]
    rows = make_rows(30)
    job = (save_base(folder / "base", kind), rows, *COMMON, *keys)
    if name == "distill":
        tiny.train(job[0], rows, *COMMON, "name=teacher", "train.seed=1")
    record_answers(tiny.train(*job, "name=finished"), rows)
    stop_after(4, tiny.train, *job, "name=interrupted")
    if name == "sft":
        tunewell.merge("finished", name="merged", output=".")
        tunewell.export("finished", format="gguf", to="exported", output=".")
        stop_after(4, tiny.train, *job, "name=submitted")
        submit(folder / "submitted")
    if name == "classify":
        tunewell.export("finished", format="onnx", to="exported", output=".")


def write_sweeps(folder):
    """The stopped one has finished its first trial, and is half-way through its second."""
    save_base(folder / "base", "bert")
    tiny.write("train.jsonl", tiny.labelled(30))
    Path("sweep.yaml").write_text(SWEEP)
    with stored.portable_sweeps():
        tunewell.sweep("sweep.yaml", "name=finished")
        stop_after(12, tunewell.sweep, "sweep.yaml", "name=interrupted")


if __name__ == "__main__":
    for name in sys.argv[2:] or [*JOBS, "sweep"]:
        folder = Path(sys.argv[1], name).absolute()
        folder.mkdir(parents=True)
        with chdir(folder):
            if name == "sweep":
                write_sweeps(folder)
            else:
                write_runs(folder, name)
        make_portable(folder)
