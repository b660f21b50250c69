"""Jobs for each task, a way to run them on several workers, and what "the same result" means."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import contract
import tiny
from tunewell.workflows.status import Run

ENV = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
CALM = {"initializer_range": 0.05}
ENGINES = {
    "native": ["compute.engine=native"],
    "fsdp2": ["compute.engine=fsdp2"],
    "zero2": ["compute.engine=deepspeed", "compute.deepspeed.stage=2"],
    "zero3": ["compute.engine=deepspeed", "compute.deepspeed.stage=3"],
}
# The learning rate, the clip, and the limit on the weights' change.
OPTIMIZERS = {"sgd": (1e-2, 0, 1e-4), "adamw": (1e-3, 1, 1e-3), "adafactor": (1e-3, 1, 1e-3)}
TASKS = contract.CASES


def job(model, folder, task, *, lora=False, optimizer="sgd", kind=None, variant=None):
    """Steps of 5, 5, 5 and 1 examples, in several micro-batches, with dropout, and 7 rows to evaluate."""
    case = TASKS[task]
    rows, keys = variants(model, folder)[variant] if variant else (case.rows, [])
    files = [tiny.write(folder / f"{variant or task}-{n}.jsonl", rows(n, n)) for n in (16, 7, 1)]
    rate, clip, _ = OPTIMIZERS[optimizer]
    return [
        f"model={_model(model, folder, kind or case.kind)}",
        f"output={folder}",
        *case.keys(folder),
        *(
            f"data.{split}={file}"
            for split, file in zip(("train", "eval", "test"), files, strict=True)
        ),
        f"train={{steps: 20, batch_size: 5, warmup: 0, optimizer: {optimizer}, clip: {clip}}}",
        f"train.learning_rate={rate}",
        *(["train.dropout=0.1"] if task not in ("dpo", "grpo", "kto", "reward") else []),
        *(["lora.rank=4"] if lora else []),
        *(["lora.variant=dora"] if lora == "dora" else []),
        "eval={every: 10, metric: loss, repeats: keep}",
        "compute={device: cpu, precision: fp32, micro_batch_tokens: 48}",
        *keys,
    ]


def _model(model, folder, kind):
    """`kind` may be one of pictures.py's, after "images:"."""
    if not kind.startswith("images:"):
        return model(kind, config=CALM)
    import pictures

    saved = folder / kind.replace(":", "-")
    return saved if saved.exists() else pictures.save(saved, kind.removeprefix("images:"))


def variants(model, folder):
    """The rows and keys by which a task takes another path."""

    def with_images(name):
        def rows(count, seed):
            import pictures

            return getattr(pictures, name)(count, seed, folder / name)

        return rows

    return {
        "images": (with_images("labelled"), ["train.dropout=null"]),  # its own, outside attention
        "sees": (with_images("conversations"), ["eval.samples=3", "train.dropout=0"]),
        "learns-to-see": (with_images("conversations"), ["train.vision=true", "train.dropout=0"]),
        "taught": (tiny.exchanges, [f"distill.teacher={model('llama')}"]),
        "reranker": (tiny.pairs, ["task=classify", "data.mine_negatives=2"]),
        "fitted": (tiny.labelled, ["train.fit_head=true"]),
        "frozen": (tiny.exchanges, ["train.freeze=1"]),
        "head-only": (tiny.labelled, ["train.freeze=all"]),
        "orpo": (tiny.preferences, ["train.loss=orpo"]),
        "kl": (contract.prompts, ["grpo.kl=0.5"]),
    }


def with_fault(fault):
    """The override by which the workers meet a fault, through a copy of faulty.py.

    `fault` is "KIND RANK STEP", which strikes once, or "slow 0 SECONDS" for every step.
    KIND is raise, hang, memory or a signal's name.
    """
    folder = Path(tempfile.mkdtemp(prefix="fault-", dir=Path.cwd()))
    source = Path(__file__).with_name("faulty.py").read_text()
    source = source.replace("@FAULT@", fault).replace("@INJECTED@", str(folder / "injected"))
    (folder / "faulty.py").write_text(source)
    return f"train.callbacks={folder}/faulty.py:on_line"


def was_injected(override):
    """Whether a worker has met the fault that `with_fault` gave this override for."""
    return Path(override.partition("=")[2]).with_name("injected").exists()


def command(workers, entries, folder, *options):
    listing = folder / f"jobs-{len(list(folder.glob('jobs-*')))}.json"
    listing.write_text(json.dumps(entries))
    script = Path(__file__).with_name("many.py")
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={workers}"]
    return [*launcher, *(options or ["--master-addr=127.0.0.1"]), str(script), str(listing)]


def torchrun(workers, entries, folder):
    log = folder / f"torchrun-{workers}.txt"
    with log.open("w") as output:
        words = command(workers, entries, folder)
        status = subprocess.call(words, env=ENV, stdout=output, stderr=output, timeout=1200)
    assert status == 0, [
        line for line in log.read_text().splitlines() if "tunewell.errors" in line
    ] or log


def last_weights(run):
    return tiny.checkpoint(run, run.summary["steps"])


def assert_same(path, alone, start, optimizer, same_path=True):
    """`start` is a run of the same job that has not moved its weights."""
    run = Run(path)
    assert tiny.steps(run, "examples") == tiny.steps(alone, "examples")
    for key in ("loss", "grad_norm", "eval/loss"):
        # GRPO's loss is 0 but for rounding, where its answers are equally long.
        expected = pytest.approx(tiny.steps(alone, key), rel=1e-4, abs=1e-6)
        assert tiny.steps(run, key) == expected, key
    assert tiny.steps(run, "grad_norm")[0] == pytest.approx(
        tiny.steps(alone, "grad_norm")[0], rel=1e-5
    )
    for key, value in alone.summary.items():
        if key.startswith(("eval/", "test/", "before/", "best_step")):
            assert run.summary[key] == pytest.approx(value, rel=1e-3, abs=1e-6), key
    assert not same_path or run.summary["fast_path"] == alone.summary["fast_path"]
    changed = [last_weights, tiny.weights]
    if alone.summary["best_step"] == 0:  # The saved model is the fitted start.
        assert tiny.relative_error(changed.pop()(run), tiny.weights(start)) < 1e-5
    for weights in changed:
        before = weights(start)
        got, expected = ({k: v - before[k] for k, v in weights(r).items()} for r in (run, alone))
        assert tiny.relative_error(got, expected) < OPTIMIZERS[optimizer][2]
