"""Named jobs on a real local Ray cluster with two nodes."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

import manual
import pictures
import tiny
import tunewell
from tunewell.launch.ray import here
from tunewell.launch.ray.jobs import direct
from tunewell.workflows.status import Run
from workers import sameness, sweeping
from workers.servers import TOKEN, holders_of, until
from workers.test_trackers import assert_mlflow_has, in_mlflow

pytestmark = pytest.mark.workers


def command(*words, status=0):
    done = subprocess.run(
        [sys.executable, "-m", "tunewell", *words], capture_output=True, text=True
    )
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout) if "--json" in words else done.stdout + done.stderr


@pytest.fixture(scope="module")
def cluster():
    # Ray takes for its own the address from which 8.8.8.8 would be reached. This route ends here.
    for words in ("addr add 10.77.1.1/24 dev lo", "route add 8.8.8.8/32 dev lo src 10.77.1.1"):
        subprocess.run(["ip", *words.split()], check=True)
    command("cluster", "create", "team", "--local", "--workers=2", "--cpu=1")
    try:
        yield "team"
    finally:
        if here.names():
            tunewell.cluster.delete("team")
        for words in ("route del 8.8.8.8/32", "addr del 10.77.1.1/24 dev lo"):
            subprocess.run(["ip", *words.split()], check=True)


def open_ports():
    listening = [c for c in psutil.net_connections("tcp") if c.status == "LISTEN"]
    return [
        (c.laddr, psutil.Process(c.pid).cmdline()[:3])
        for c in listening
        if "127.0.0." not in c.laddr.ip
    ]


def test_a_local_cluster_is_listed_and_keeps_to_loopback_and_its_token(cluster):
    (listed,) = command("cluster", "list", "--json")
    assert (listed["name"], listed["state"], listed["nodes"]) == ("team", "running", 2)
    assert direct(listed["address"])("GET", "/api/jobs/", None, {})[0] == 401
    assert open_ports() == []
    assert "already" in command("cluster", "create", "team", "--local", status=2)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("ray.cluster=taem", "The cluster taem can't be used"),
        ("ray.gpus_per_node=1", "ray.gpus_per_node=1 can't be met. .* 2 x 1 CPU"),
        ("data.columns.label=topic", r"^rows.jsonl.*topic"),
    ],
)
def test_a_refusal_on_the_cluster_reaches_the_user_and_leaves_no_run(cluster, model, keys, message):
    with pytest.raises(tunewell.Refused, match=message):
        rows = tiny.write("rows.jsonl", tiny.labelled(9))
        tiny.train(model("bert"), rows, "ray.cluster=team", keys)
    assert not tunewell.list()


def test_a_tables_images_go_along(cluster, image_model):
    job = (image_model("vit"), pictures.labelled(9), "train.steps=2")
    alone, sent = tiny.train(*job), tiny.train(*job, "ray.cluster=team")
    shutil.rmtree("photos")  # before the nodes have begun to train
    until(lambda: sent.state not in ("queued", "running"), 200)
    assert tiny.steps(sent) == pytest.approx(tiny.steps(alone), rel=1e-4)


def test_two_named_jobs_and_a_merge_by_name_arrive_in_mlflow(
    cluster, model, mlflow_server, tmp_path, monkeypatch
):
    import mlflow

    for name in ("HF_TOKEN", "MLFLOW_TRACKING_TOKEN"):
        monkeypatch.setenv(name, TOKEN)
    runs, on_ray = tmp_path / "runs", ("ray.cluster=team", f"track.mlflow={mlflow_server.uri}")
    runs.mkdir()
    embed = sameness.job(model, runs, "embed")
    writer = sameness.job(model, runs, "sft", lora=True)
    # The command returns, and the job goes on without it.
    assert "Submitted to team" in command("train", *embed, *on_ray, "name=finder")
    assert tunewell.status("finder")["state"] in ("queued", "running")
    said = command(
        "train", *writer, *on_ray, "name=writer", "ray.nodes=2", "compute.engine=fsdp2", "--wait"
    )
    assert "2 x cpu with 1 thread (fsdp2)" in said
    command("merge", "writer", "--cluster=team", "--name=deployed", "--wait")
    listed = {run["name"]: run["state"] for run in command("list", "--json")}
    assert listed == dict.fromkeys(("finder", "writer", "deployed"), "succeeded")

    for name, words in (("finder", embed), ("writer", writer)):
        start = tunewell.train(*words, "train={steps: 1, learning_rate: 0}")
        sameness.assert_same(runs / name, tunewell.train(*words), start, "sgd")
    source, merge = (
        assert_mlflow_has(mlflow_server, Run(runs / "writer"))[1],
        in_mlflow(mlflow_server, "deployed")[1],
    )
    assert merge.data.tags["tunewell.source_run_id"] == source.info.run_id
    loaded = mlflow.transformers.load_model(f"runs:/{merge.info.run_id}/model")
    (expected,) = tunewell.predict("writer", [{"prompt": "cold snow"}], max_new_tokens=6)
    answer = loaded("cold snow", max_new_tokens=6, do_sample=False, return_full_text=False)
    assert answer[0]["generated_text"].strip() == expected["text"].strip()
    adapter = mlflow.pyfunc.load_model(f"runs:/{source.info.run_id}/model")
    assert adapter.predict(["cold snow"])[0].strip().startswith(expected["text"].strip()[:-1])
    finder = mlflow.pyfunc.load_model(
        f"runs:/{in_mlflow(mlflow_server, 'finder')[1].info.run_id}/model"
    )
    (vector,) = tunewell.predict("finder", [{"text": "cold snow"}])
    assert np.allclose(finder.predict(["cold snow"])[0], vector["embedding"], atol=1e-5)

    record = json.loads((here._home("team") / "cluster.json").read_text())
    assert not holders_of(TOKEN, runs, mlflow_server.folder, record["scratch"], here._home("team"))
    reached = here.reach("team")
    for path in ("jobs/", "v0/actors?detail=1", "v0/tasks?detail=1", "v0/runtime_envs"):
        shown = reached._call("GET", f"/api/{path}")
        assert len(shown) > 100 and TOKEN.encode() not in shown


def test_a_sweep_runs_its_trials_on_the_cluster(cluster, model):
    sweeping.assert_sweeps_side_by_side(model, "ray.cluster=team", "ray.json")


def test_a_run_outlasts_a_killed_worker(cluster, model, tmp_path):
    words = [*sameness.job(model, tmp_path, "classify", optimizer="adamw"), "save.every=5"]
    fault = sameness.with_fault("SIGKILL 1 8")
    run = tunewell.train(*words, fault, "ray={cluster: team, nodes: 2}", wait=True)
    log = "\n".join(tunewell.logs(run))
    assert "Starting again: 1 of at most 3" in log and "checkpoint of step 5" in log
    start = tunewell.train(*words, "train={steps: 1, learning_rate: 0}")
    sameness.assert_same(run.path, tunewell.train(*words), start, "adamw")


def test_deleting_the_cluster_saves_its_run_and_ends_its_own_processes(cluster, model, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    slow = sameness.with_fault("slow 0 0.3")
    run = tiny.train(model("bert"), tiny.labelled(9), "train.steps=200", slow, "ray.cluster=team")
    until(lambda: tiny.steps(run))
    worker = psutil.Process(tunewell.status(run)["pid"])
    assert worker.environ()["HF_TOKEN"] == TOKEN and open_ports() == []
    with pytest.raises(tunewell.Refused, match="still running as Ray job"):
        tunewell.resume(run)
    family = [each for node in here._processes("team") for each in node.children(recursive=True)]
    command("cluster", "delete", "team")
    until(lambda: not any(p.is_running() and p.status() != "zombie" for p in family), 20)
    assert run.state == "cancelled" and command("cluster", "list", "--json") == []
    assert sameness.was_injected(slow)
    assert (run.path / f"checkpoints/step-{len(tiny.steps(run))}").is_dir()
    assert len(tiny.steps(tunewell.resume(run, "ray=null"))) == 200


def test_the_kubernetes_guide(cluster, model, mlflow_server, monkeypatch):
    """The fixture's cluster has gone by now, and its route is still there."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_server.uri)
    tiny.write("conversations.jsonl", tiny.exchanges(24))
    tiny.write("pairs.jsonl", tiny.pairs(24))

    def small(words):
        if words[:2] == ["cluster", "create"]:
            return [*words[:3], "--local", "--cpu=1"]
        folder = model("bert" if "embed.yaml" in words else "llama")
        return manual.with_overrides(f"model={folder}", "train.steps=2", *manual.ON_A_CPU)(words)

    try:
        printed = manual.follow(manual.guide("kubernetes"), small)
    finally:
        if "ft" in here.names():
            tunewell.cluster.delete("ft")
    assert "running" in printed[1] and printed[-2].count("succeeded") == 3
    for name in ("search", "support"):
        assert_mlflow_has(mlflow_server, Run(Path("runs", name)))
    source, merge = (in_mlflow(mlflow_server, name)[1] for name in ("support", "support-merged"))
    assert merge.data.tags["tunewell.source_run_id"] == source.info.run_id
