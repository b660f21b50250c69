"""Runs reach a real MLflow server, TensorBoard's reader, W&B's client, and a stand-in Hub."""

import json
import os
import signal
import time
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from typer.testing import CliRunner

import pictures
import tiny
import tunewell
from interruptions import after_step, crash_in
from tunewell.cli.commands import app
from workers import servers
from workers.servers import TOKEN, arrived, free_port, holders_of, until

pytestmark = pytest.mark.workers
KEYS = ("train={steps: 20, batch_size: 4}", "data.holdout=6", "eval.every=10", "save.every=10")


def curves(run):
    found = {}
    for line in run.metrics:
        for key in line.keys() - {"step", "seconds"}:
            found.setdefault(key, {})[line["step"]] = line[key]
    return found


def in_mlflow(server, name):
    import mlflow

    mlflow.set_tracking_uri(server.uri)
    client = mlflow.MlflowClient()
    (found,) = client.search_runs([client.get_experiment_by_name(name).experiment_id])
    return client, found


def assert_mlflow_has(server, run):
    client, found = in_mlflow(server, run.name)
    assert found.info.status == "FINISHED"
    for key, values in curves(run).items():
        history = client.get_metric_history(found.info.run_id, key.replace("@", "_at_"))
        assert sorted((m.step, m.value) for m in history) == list(values.items())
    return client, found


def in_wandb(run):
    """Each attempt's run and history, by the format of W&B's log: blocks of 32 KiB, in records."""
    from wandb.proto.wandb_internal_pb2 import Record

    for file in sorted(run.path.glob("wandb/offline-run-*/*.wandb")):
        content, at, pieces, records = file.read_bytes(), 7, b"", []
        while at < len(content):
            at += left if (left := -at % 2**15) < 7 else 0
            size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
            pieces, at = pieces + content[at + 7 : at + 7 + size], at + 7 + size
            if kind in (1, 4):
                records.append(Record.FromString(pieces))
                pieces = b""
        history = [
            {item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item}
            for r in records
            if r.HasField("history")
        ]
        yield next(r.run for r in records if r.HasField("run")), history


def test_a_run_logged_to_step_14_and_resumed_from_10_has_one_curve_everywhere(
    model, mlflow_server, monkeypatch
):
    import mlflow
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    secrets = ("MLFLOW_TRACKING_TOKEN", "WANDB_API_KEY", "HF_TOKEN")
    for name, value in {
        "WANDB_MODE": "offline",
        "WANDB_NAME": "my try",
        **dict.fromkeys(secrets, TOKEN),
    }.items():
        monkeypatch.setenv(name, value)
    track = {"mlflow": mlflow_server.uri, "wandb": "tests", "tensorboard": True}
    # MLflow takes 100 parameters at once, and no such long value or key.
    many = {f"V{n}": "1" for n in range(300)} | {"LONG": "x" * 10_000}
    odd = {"version": 1, "data": {"template_args": {"a?/../" + "b" * 300: 1}}}
    with pytest.raises(tunewell.Failed, match="the power failed"):
        tiny.train(
            model("bert"), tiny.labelled(40), *KEYS, name="run", track=track, env=many, **odd,
            train={"callbacks": [crash_in(15)]},
        )  # fmt: skip
    assert in_mlflow(mlflow_server, "run")[1].info.status == "FAILED"
    run = tunewell.resume("run", "save.every=5", "track.registered_name=topics")

    client, found = assert_mlflow_has(mlflow_server, run)
    assert found.data.params["train.steps"] == "20" and found.data.params["env.V299"] == "1"
    assert found.data.metrics["best/eval/accuracy"] == run.summary["eval/accuracy"]
    files = Path(client.download_artifacts(found.info.run_id, "", str(Path.cwd())))
    assert yaml.safe_load((files / "job.yaml").read_text())["env"] == many
    assert "succeeded" in (files / "report.html").read_text()
    texts = [row["text"] for row in tiny.labelled(5, seed=1)]
    expected = tunewell.predict(run, [{"text": text} for text in texts])
    served = mlflow.transformers.load_model("models:/topics/1")(texts)
    assert [row["label"] for row in served] == [row["label"] for row in expected]
    assert [r["score"] for r in served] == pytest.approx(
        [r["confidence"] for r in expected], abs=1e-4
    )

    events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    (first, early), (second, late) = in_wandb(run)
    assert first.run_id == second.run_id and (first.project, first.display_name) == (
        "tests",
        "my try",
    )
    assert [line["step"] for line in late if "loss" in line] == list(range(11, 21))
    for key, values in curves(run).items():
        assert [event.step for event in events.Scalars(key)] == list(values)
        assert [event.value for event in events.Scalars(key)] == pytest.approx(
            list(values.values())
        )
        assert {line["step"]: line[key] for line in early + late if key in line} == values
    assert not holders_of(TOKEN, run.path, mlflow_server.folder)


def test_trackers_that_are_down_or_fall_silent_cost_a_warning_each_and_nothing_is_lost(
    model, mlflow_server, monkeypatch
):
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("WANDB_API_KEY", "5ec2e7" * 6 + "abcd")
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "3")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "3")

    def silence():
        until(Path("runs/outage/mlflow.json").exists)
        os.killpg(mlflow_server.pid, signal.SIGSTOP)

    track = {"mlflow": mlflow_server.uri, "wandb": True}
    try:
        run = tiny.train(
            model("bert"), tiny.labelled(40), *KEYS, "lora.rank=2", name="outage", track=track,
            train={"callbacks": [after_step(2, silence)]},
        )  # fmt: skip
    finally:
        os.killpg(mlflow_server.pid, signal.SIGCONT)
    log = (run.path / "log.txt").read_text()
    assert run.state == "succeeded" and len(tiny.steps(run)) == 20
    assert log.count("Warning: MLflow") == log.count("Warning: W&B") == 1
    assert not holders_of("5ec2e7" * 6, run.path)

    import mlflow

    tunewell.resume(run, "track.wandb=null")
    _, found = assert_mlflow_has(mlflow_server, run)
    served = mlflow.pyfunc.load_model(f"runs:/{found.info.run_id}/model").predict(["hot sun"])
    (expected,) = tunewell.predict(run, [{"text": "hot sun"}])
    assert served == [
        {"label": expected["label"], "score": pytest.approx(expected["confidence"], abs=1e-4)}
    ]


def test_every_save_arrives_on_the_hub_through_a_failed_upload_and_loads(model, hub):
    hub.failures = 1
    wait_for_upload = after_step(11, lambda: until(lambda: hub.repos["me/topics"]["commits"]))
    rows = [row | {"label": f"<b>{row['label']}|"} for row in tiny.labelled(40)]
    run = tiny.train(
        model("bert"), rows, *KEYS, hub={"repo": "me/topics", "every_save": True}, save={"keep": 3},
        train={"callbacks": [wait_for_upload]},
    )  # fmt: skip
    repo = hub.repos["me/topics"]
    assert repo["private"] and repo["commits"][0][0] == "Step 10, while training"
    saved = tiny.load_file(run.path / "checkpoints/step-10/weights.safetensors")
    for commit, weights in ((0, saved), (-1, tiny.weights(run))):
        loaded = transformers.pipeline(
            "text-classification", arrived(hub, "me/topics", commit)
        ).model
        assert set(loaded.config.label2id) == {row["label"] for row in rows}
        assert all(torch.equal(p, weights[name]) for name, p in loaded.named_parameters())
    card = (arrived(hub, "me/topics") / "README.md").read_text()
    for part in ("34 rows of train.jsonl", "eval/accuracy", "steps: 20", r"&lt;b&gt;low\|"):
        assert part in card
    assert str(Path.cwd()) not in card and not holders_of(TOKEN, run.path)


def test_push_checks_access_keeps_things_private_and_replaces_an_earlier_model(
    model, hub, monkeypatch
):
    monkeypatch.setattr(time, "sleep", lambda _: None)
    hub.repos |= {name: {"private": False, "commits": []} for name in ("me/open", "them/theirs")}
    job = (model("llama"), tiny.exchanges(8), "train.steps=2", "lora.rank=2")
    for repo, message in (
        ("them/new", "may not write"), ("them/theirs", "may not write"), ("me/open", "is public"),
    ):  # fmt: skip
        with pytest.raises(tunewell.Refused, match=message):
            tiny.train(*job, f"hub.repo={repo}")
    assert not tunewell.list()
    run = tiny.train(*job)
    hub.failures = 4
    with pytest.raises(tunewell.Failed, match="Nothing is lost"):
        tunewell.push(run, "me/writer")
    hub.failures = 2
    assert tunewell.push(run, "me/writer") == f"{hub.address}/me/writer"
    assert hub.repos["me/writer"]["private"]
    assert (arrived(hub, "me/writer", 0) / "adapter_config.json").exists()
    merged = tunewell.merge(run)
    tunewell.push(merged, "me/writer")
    assert not (arrived(hub, "me/writer") / "adapter_config.json").exists()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(arrived(hub, "me/writer"))
    assert all(torch.equal(p, tiny.weights(merged)[name]) for name, p in loaded.named_parameters())
    assert CliRunner().invoke(app, ["push", run.name, "me/open", "--public"]).exit_code == 0

    monkeypatch.setenv("HF_TOKEN", "")
    monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", "none")
    result = CliRunner().invoke(app, ["push", run.name, "me/writer"])
    assert result.exit_code == 2 and "Set HF_TOKEN" in result.stderr


def test_push_waits_as_the_hub_asks_and_leaves_nothing_of_another_kind_of_model(
    model, hub, monkeypatch
):
    waited = []
    earlier = ["modules.json", "1_Pooling/config.json", "chat_template.jinja", "generation_config.json",
               "config_sentence_transformers.json", "vocab.txt", "pytorch_model.bin"]  # fmt: skip
    own = ["LICENSE", "images/config.json"]
    hub.repos["me/a"] = {"private": True, "commits": [("", dict.fromkeys(earlier + own, b"{}"))]}
    run = tiny.train(model("bert"), tiny.labelled(8), "train.steps=1")
    monkeypatch.setattr(time, "sleep", waited.append)
    hub.waits += ["40", "7"]
    tunewell.push(run, "me/a")
    assert [seconds for seconds in waited if seconds >= 1] == [40, 7]
    _, files = hub.repos["me/a"]["commits"][-1]
    assert set(files) == {*own, *(path.name for path in (run.path / "model").iterdir())}
    hub.waits += ["86400"]
    with pytest.raises(tunewell.Failed, match="429"):
        tunewell.push(run, "me/a")


def test_an_offline_wandb_run_is_not_delivered_and_names_the_command(model, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_MODE", "offline")
    run = tiny.train(model("bert"), tiny.labelled(8), "train.steps=2", "track.wandb=true")
    pattern = (run.path / "log.txt").read_text().partition("wandb sync ")[2].split()[0]
    (folder,) = Path().glob(pattern)
    assert list(folder.glob("*.wandb"))
    with pytest.raises(tunewell.Failed, match="W&B still lacks"):
        tunewell.resume(run)
    assert capsys.readouterr().err.count("wandb sync") == 2


def test_a_deleted_experiment_or_run_blocks_nothing(model, mlflow_server):
    keys = (model("bert"), tiny.labelled(8), "train.steps=2", f"track.mlflow={mlflow_server.uri}")
    with pytest.raises(tunewell.Failed):
        tiny.train(*keys, "name=gone", "save.every=1", train={"callbacks": [crash_in(2)]})
    client, found = in_mlflow(mlflow_server, "gone")
    client.delete_experiment(found.info.experiment_id)
    run = tunewell.resume("gone")
    _, found = in_mlflow(mlflow_server, "gone-2")
    assert found.info.status == "FINISHED"
    history = client.get_metric_history(found.info.run_id, "loss")
    assert [metric.value for metric in history] == tiny.steps(run)


def test_a_server_of_mlflow_2_gets_and_registers_an_adapter_and_its_merge(model, tmp_path):
    import mlflow

    python = os.environ.get("MLFLOW_2_PYTHON")
    assert python, "needs MLFLOW_2_PYTHON: see docs/contributing.md"
    with servers.mlflow_server(tmp_path, python) as server:
        track = {"mlflow": server.uri, "registered_name": "old"}
        run = tiny.train(model("bert"), tiny.labelled(40), *KEYS, "lora.rank=2", track=track)
        merged = tunewell.merge(run)
        assert_mlflow_has(server, run)
        assert "Warning" not in (run.path / "log.txt").read_text()
        (expected,) = tunewell.predict(merged, ["hot sun"])
        adapter, whole = (mlflow.pyfunc.load_model(f"models:/old/{number}") for number in (1, 2))
        assert adapter.predict(["hot sun"])[0]["label"] == expected["label"]
        assert whole.predict(["hot sun"])["label"][0] == expected["label"]
        for served in (adapter, whole):  # Unity Catalog asks for both
            assert served.metadata.signature.inputs and served.metadata.signature.outputs


@pytest.mark.parametrize("keys", [[], ["lora.rank=2"]], ids=["full", "lora"])
def test_mlflow_loads_a_classifier_of_images(image_model, mlflow_server, keys):
    import mlflow

    file = pictures.labelled(6)[0]["image"]
    run = tiny.train(
        image_model("vit"),
        "photos",
        "train.steps=2",
        *keys,
        track={"mlflow": mlflow_server.uri},
        name=f"images-{len(keys)}",
    )
    _, found = assert_mlflow_has(mlflow_server, run)
    served = mlflow.pyfunc.load_model(f"runs:/{found.info.run_id}/model").predict(
        [pictures.data_url(file)]
    )
    (expected,) = tunewell.predict(run, file)
    assert served == [
        {"label": expected["label"], "score": pytest.approx(expected["confidence"], abs=1e-4)}
    ]
