"""Any number of workers, on any engine, gives one process's result."""

import functools
import itertools
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import tiny
import tunewell
from tunewell.workflows.status import Run
from workers import sameness
from workers.sameness import ENGINES, TASKS, assert_same
from workers.servers import until

# The first test waits for the runs of all the others.
pytestmark = [pytest.mark.workers, pytest.mark.timeout(1400)]

# Every task on every engine at each number of workers. The rest varies so that all pairs occur.
EVERY_CASE = [
    (workers, engine, task, bool((e + t + workers) % 2), bool((e // 2 + t + (workers > 1)) % 2),
     "sgd" if (e + t // 2 + (workers == 3)) % 2 else "adamw")
    for workers in (1, 2, 3)
    for e, engine in enumerate(ENGINES)
    for t, task in enumerate(TASKS)
]  # fmt: skip


def pairwise(cases):
    """A few of the cases, in which any two values still meet."""

    def pairs(case):
        return set(itertools.combinations(enumerate(case), 2))

    left, chosen = set().union(*map(pairs, cases)), []
    while left:
        chosen.append(max(cases, key=lambda case: len(pairs(case) & left)))
        left -= pairs(chosen[-1])
    return chosen


CASES = EVERY_CASE if os.environ.get("EVERY_CASE") else pairwise(EVERY_CASE)
OFFLOAD = ["compute.deepspeed.offload=true"]
# A name, then the task, the job's options, and the keys for two workers.
SPECIAL = {
    "offload-2": ("sft", {"optimizer": "adamw"}, ENGINES["zero2"] + OFFLOAD),
    "offload-3": ("classify", {"optimizer": "adamw"}, ENGINES["zero3"] + OFFLOAD),
    # Without biases: a key's has no gradient but rounding, which Adafactor would scale up.
    "adafactor": ("sft", {"optimizer": "adafactor", "kind": "llama"}, ENGINES["fsdp2"]),
    "padded-fsdp2": ("classify", {"kind": "deberta-v2"}, ENGINES["fsdp2"]),
    "padded-zero3": ("classify", {"kind": "deberta-v2"}, ENGINES["zero3"]),
    "experts": ("dpo", {"kind": "mixtral"}, ENGINES["fsdp2"]),
    "pooled-adafactor": ("sft", {"optimizer": "adafactor", "kind": "llama"}, ENGINES["native"]),
    "pooled-experts": ("dpo", {"kind": "mixtral"}, ENGINES["native"]),
    "adapted-experts": ("sft", {"kind": "mixtral", "lora": True}, ENGINES["fsdp2"]),
    "adapted-experts-zero3": ("sft", {"kind": "mixtral", "lora": True}, ENGINES["zero3"]),
    "dora": ("sft", {"lora": "dora"}, ENGINES["fsdp2"]),
    "dora-zero3": ("sft", {"lora": "dora"}, ENGINES["zero3"]),
    "towers": ("sft", {"kind": "gemma3"}, ENGINES["fsdp2"]),
    "kept-graphs": ("embed", {}, ["compute.micro_batch_tokens=auto"]),
    "encoder-decoder": ("sft", {"kind": "t5"}, ENGINES["fsdp2"]),
    "taught": ("sft", {"variant": "taught"}, ENGINES["zero3"]),
    "reranker": ("classify", {"variant": "reranker"}, ENGINES["fsdp2"]),
    "fitted": ("classify", {"variant": "fitted", "optimizer": "adamw"}, ENGINES["native"]),
    "fitted-fsdp2": ("classify", {"variant": "fitted"}, ENGINES["fsdp2"]),
    "fitted-zero3": ("classify", {"variant": "fitted"}, ENGINES["zero3"]),
    "fitted-adapter": ("classify", {"variant": "fitted", "lora": True}, ENGINES["fsdp2"]),
    "kl": ("grpo", {"variant": "kl"}, ENGINES["zero3"]),
    "kl-adapter": ("grpo", {"variant": "kl", "lora": True}, ENGINES["fsdp2"]),
    "images": ("classify", {"kind": "images:vit", "variant": "images"}, ENGINES["zero3"]),
    "batch-norms": ("classify", {"kind": "images:resnet", "variant": "images"}, ENGINES["fsdp2"]),
    "frozen-tower": (
        "sft",
        {"kind": "images:qwen2_5_vl", "variant": "sees", "lora": True},
        ENGINES["zero3"],
    ),
    "trained-tower": (
        "sft",
        {"kind": "images:gemma3", "variant": "learns-to-see"},
        ENGINES["fsdp2"],
    ),
    "pooled-tower": (
        "sft",
        {"kind": "images:llava", "variant": "learns-to-see"},
        ENGINES["native"],
    ),
    "frozen-pooled": ("sft", {"variant": "frozen"}, ENGINES["native"]),
    "frozen-fsdp2": ("sft", {"variant": "frozen", "kind": "t5"}, ENGINES["fsdp2"]),
    "frozen-zero3": ("sft", {"variant": "frozen"}, [*ENGINES["zero3"], "compute.recompute=true"]),
    "head-only-zero2": ("classify", {"variant": "head-only"}, ENGINES["zero2"]),
    "file": ("sft", {"lora": True}, []),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def alone(model, folder):
    """A job's run in this process, and one that shows its initial weights."""

    @functools.cache
    def runs(task, **options):
        words = sameness.job(model, folder, task, **options)
        still = ("train.learning_rate=0", "train.steps=1")
        return tunewell.train(*words, "compute.micro_batch_tokens=4096"), tunewell.train(
            *words, *still
        )

    return runs


@pytest.fixture(scope="module")
def trained(model, folder):
    """Each number of workers is launched once, for all its jobs."""
    job = functools.partial(sameness.job, model, folder)
    entries = {3: [], 2: [], 1: []}
    for workers, engine, task, lora, recompute, optimizer in CASES:
        words = [*job(task, lora=lora, optimizer=optimizer), *ENGINES[engine]]
        words += [f"compute.recompute={recompute}", f"name={workers}-{engine}-{task}"]
        entries[workers].append(["train", words, None])
    (folder / "ds.json").write_text(json.dumps({
        "train_batch_size": "auto", "gradient_clipping": 0, "bf16": {"enabled": "auto"},
        "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto", "overlap_comm": True,
                              "stage3_param_persistence_threshold": 0},
    }))  # fmt: skip
    for name, (task, options, keys) in SPECIAL.items():
        keys = keys or [f"compute.deepspeed={folder}/ds.json"]
        entries[2].append(["train", [*job(task, **options), *keys, f"name={name}"], None])
    for engine in ("fsdp2", "zero3"):
        words = [*job("sft", lora=True), *ENGINES[engine]]
        entries[2].append(["train", [*words, "eval.samples=3", f"name=samples-{engine}"], None])
        entries[2].append(
            ["train", [*words, "compute.precision=bf16", f"name=bf16-{engine}"], None]
        )
    for lora in (False, True):
        words = [*job("dpo", lora=lora), f"model={folder}/file", *ENGINES["fsdp2"]]
        words += [f"name=on-adapter-{lora}"]
        entries[2].append(["train", words, None])
    for task, first, second in (("sft", "zero3", "fsdp2"), ("dpo", "fsdp2", "zero3"),
                                ("classify", "native", "zero2")):  # fmt: skip
        words = [*job(task, optimizer="adamw"), *ENGINES[first], f"name=moved-{task}"]
        entries[3].append(["train", words, 7])
        entries[2].append(["resume", [f"{folder}/moved-{task}", *ENGINES[second]], 13])
    words = [
        *job("sft", optimizer="adamw", kind="images:llava", variant="sees"),
        "name=moved-images",
    ]
    entries[3].append(["train", [*words, *ENGINES["fsdp2"]], 7])
    entries[2].append(["resume", [f"{folder}/moved-images", *ENGINES["zero3"]], None])
    for workers, listed in entries.items():
        sameness.torchrun(workers, listed, folder)
    return folder


def test_the_cases_cover_every_pair():
    for first, second in itertools.combinations(zip(*CASES, strict=True), 2):
        assert len(set(zip(first, second, strict=True))) == len(set(first)) * len(set(second))


@pytest.mark.parametrize(("workers", "engine", "task", "lora", "recompute", "optimizer"), CASES)
def test_workers_and_engines_only_schedule(
    trained, alone, workers, engine, task, lora, recompute, optimizer
):
    path = trained / f"{workers}-{engine}-{task}"
    assert_same(path, *alone(task, lora=lora, optimizer=optimizer), optimizer)
    summary = Run(path).summary
    assert tiny.steps(Run(path), "examples")[:4] == [5, 5, 5, 1]
    assert (summary["compute/workers"], summary["compute/recompute"]) == (workers, recompute)
    assert f"compute.engine={summary['compute/engine']}" in ENGINES[engine]


@pytest.mark.parametrize("name", SPECIAL)
def test_so_do_offload_adafactor_fallbacks_and_a_deepspeed_file(trained, alone, name):
    task, options, _ = SPECIAL[name]
    assert_same(trained / name, *alone(task, **options), options.get("optimizer", "sgd"))


@pytest.mark.parametrize("task", ["sft", "dpo", "classify"])
def test_a_run_moves_from_three_workers_to_two_to_one_and_between_engines(trained, alone, task):
    assert tunewell.status(trained / f"moved-{task}")["step"] == 13
    run = tunewell.resume(trained / f"moved-{task}", "compute.engine=native")
    assert tunewell.status(run)["attempt"] == 3
    assert_same(run.path, *alone(task, optimizer="adamw"), "adamw")


def test_so_does_a_run_with_images(trained, alone):
    expected = alone("sft", optimizer="adamw", kind="images:llava", variant="sees")
    assert_same(trained / "moved-images", *expected, "adamw")


@pytest.mark.parametrize("engine", ["fsdp2", "zero3"])
def test_a_sharded_model_answers_samples_and_computes_in_bf16(trained, alone, engine):
    run = Run(trained / f"samples-{engine}")
    samples = json.loads((run.path / "evaluation.json").read_text())["samples"]
    assert samples == tunewell.eval(run, trained / "sft-7.jsonl", details=True)["samples"]
    low, full = tiny.steps(Run(trained / f"bf16-{engine}")), tiny.steps(run)
    assert low == pytest.approx(full, rel=0.02) and low != full


@pytest.mark.parametrize("lora", [False, True])
def test_a_sharded_run_starts_from_an_adapter_merged_or_continued(trained, lora):
    path = trained / f"on-adapter-{lora}"
    same = (path / "job.yaml", "name=null", "compute.engine=native")
    start = tunewell.train(*same, "train.learning_rate=0", "train.steps=1")
    assert_same(path, tunewell.train(*same), start, "sgd")


@pytest.mark.parametrize("engine", ["fsdp2", "zero3"])
def test_a_model_saved_from_shards_is_whole(trained, alone, engine):
    for task, lora, optimizer in [(c[2], c[3], c[5]) for c in CASES if c[:2] == (2, engine)]:
        run, whole = (
            Run(trained / f"2-{engine}-{task}"),
            alone(task, lora=lora, optimizer=optimizer)[0],
        )
        shapes = [{k: v.shape for k, v in tiny.weights(r).items()} for r in (run, whole)]
        files = [{p.relative_to(r.path) for p in r.path.glob("model/**/*")} for r in (run, whole)]
        assert shapes[0] == shapes[1] and files[0] == files[1]
        loss = tunewell.eval(run, trained / f"{task}-7.jsonl", "trust_remote_code=true")["loss"]
        assert loss == pytest.approx(whole.summary["eval/loss"], rel=1e-4)


@pytest.mark.parametrize("engine", ENGINES)
def test_each_worker_writes_a_share_of_a_checkpoint_and_nothing_twice(trained, alone, engine):
    workers, _, task, lora, _, optimizer = next(c for c in CASES if c[0] > 1 and c[1] == engine)
    whole = tiny.checkpoint(alone(task, lora=lora, optimizer=optimizer)[0], 20)
    files = (trained / f"{workers}-{engine}-{task}").glob("checkpoints/step-20/weights*")
    shares = [sum(map(torch.numel, tiny.load_file(file).values())) for file in files]
    assert len(shares) == workers and sum(shares) == sum(map(torch.numel, whole.values()))
    assert max(shares) < 0.75 * sum(shares)


def test_nodes_that_each_shard_a_copy_equal_one_process(model, folder, alone):
    jobs = {"sft": {"optimizer": "adamw"}, "embed": {"lora": True}}
    entries = [
        ["train", [*sameness.job(model, folder, task, **options), *ENGINES["fsdp2"], f"name=hybrid-{task}"], 13]
        for task, options in jobs.items()
    ]  # fmt: skip
    entries.append(["resume", [f"{folder}/hybrid-embed"], None])
    meeting = "--nnodes=2", "--master-addr=127.0.0.1", "--master-port=29511"
    commands = [sameness.command(2, entries, folder, *meeting, f"--node-rank={n}") for n in (0, 1)]
    nodes = [subprocess.Popen(words, env=sameness.ENV) for words in commands]
    assert [node.wait(timeout=600) for node in nodes] == [0, 0]
    assert Run(folder / "hybrid-embed").summary["compute/replicas"] == 2
    assert len(list(folder.glob("hybrid-sft/checkpoints/step-13/weights-worker-*"))) == 4
    tunewell.resume(folder / "hybrid-sft", "compute.engine=native")
    for task, options in jobs.items():
        assert_same(
            folder / f"hybrid-{task}", *alone(task, **options), options.get("optimizer", "sgd")
        )


def test_two_nodes_in_two_network_namespaces_equal_one_process(model, folder, alone):
    assert shutil.which("ip"), "needs iproute2"
    holders = [subprocess.Popen(["unshare", "--net", "sleep", "900"]) for _ in range(2)]
    nodes = []
    try:
        ours = Path("/proc/self/ns/net").readlink()
        until(lambda: all(Path(f"/proc/{h.pid}/ns/net").readlink() != ours for h in holders), 60)
        ends = [f"netns {holder.pid}" for holder in holders]
        subprocess.run(
            f"ip link add link0 {ends[0]} type veth peer name link0 {ends[1]}".split(), check=True
        )
        entries = [
            ["train", [*sameness.job(model, folder, "sft"), *ENGINES[e], f"name=nodes-{e}"], None]
            for e in ENGINES
        ]
        (private := folder / "private").mkdir()
        entries.append(["train", [*sameness.job(model, folder, "sft"), f"output={private}"], None])
        own_disk = [
            "unshare",
            "--mount",
            "sh",
            "-c",
            'mount -t tmpfs own "$0" && exec "$@"',
            private,
        ]
        for node, holder in enumerate(holders):
            inside = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
            for words in (
                f"addr add 10.77.0.{node + 1}/24 dev link0",
                "link set link0 up",
                "link set lo up",
            ):
                subprocess.run([*inside, "ip", *words.split()], check=True)
            meeting = ["--nnodes=2", f"--node-rank={node}", "--master-addr=10.77.0.1"]
            # The second node has a cache of its own, which it fills itself.
            env = {"GLOO_SOCKET_IFNAME": "link0", "TUNEWELL_CACHE": str(folder / f"cache-{node}")}
            words = [
                *inside,
                *own_disk * node,
                *sameness.command(node + 1, entries, folder, *meeting),
            ]
            nodes.append(subprocess.Popen(words, env=sameness.ENV | env))
        assert [node.wait(timeout=600) for node in nodes] == [0, 0]
    finally:
        for process in nodes + holders:
            process.terminate()
            process.wait()
    # An output folder that only one node has is refused at the start, by every worker.
    refusals = [(folder / f"refused-{rank}.txt").read_text() for rank in range(3)]
    assert all("can't see the run's folder" in text for text in refusals)
    assert not list(private.iterdir())
    for engine in ENGINES:
        assert Run(folder / f"nodes-{engine}").summary["compute/workers"] == 3
        assert Run(folder / f"nodes-{engine}").summary["compute/replicas"] == 1  # they are uneven
        assert_same(folder / f"nodes-{engine}", *alone("sft"), "sgd")
