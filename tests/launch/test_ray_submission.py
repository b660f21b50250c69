"""What goes to a Ray cluster and comes back, without one."""

import io
import json
import re
import zipfile
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import tunewell
from tunewell.cli.commands import app
from tunewell.job import loading
from tunewell.job.schema import Compute, Ray
from tunewell.launch.ray import lookup, manifest, mirror, upload
from tunewell.launch.ray.jobs import Cluster
from tunewell.launch.ray.order import Order
from tunewell.launch.ray.shapes import NodeShape, share
from tunewell.runs.folder import RunFolder

JOB = ("model=a/b", "data.train=rows.csv")
MIXED = [NodeShape(0, 0), NodeShape(32, 0), NodeShape(96, 8), NodeShape(12, 1)]


def dry_run(words):
    return CliRunner().invoke(app, ["cluster", "create", *words.split(), "--dry-run"])


def test_the_manifest_has_the_sizes_the_selector_and_no_token(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "marker")
    printed = dry_run("ft --cpu 8 --memory 64GB --gpu 1 --type 007 --namespace team").stdout
    found = yaml.safe_load(printed)
    pod = found["spec"]["workerGroupSpecs"][0]["template"]["spec"]
    assert found["metadata"]["namespace"] == "team" and "marker" not in printed
    assert pod["containers"][0]["resources"]["limits"] == {
        "cpu": "8",
        "memory": "64G",
        "nvidia.com/gpu": "1",
    }
    assert pod["nodeSelector"] == {"node.kubernetes.io/nodetype": "007"}
    assert f"=={manifest.RAY_VERSION}" in (Path(__file__).parents[2] / "Dockerfile").read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [("My_Cluster", "The name can't be"), ("../a", "The name can't be"), ("a --memory 64", "such as 64G"),
     ("a --workers 3 --max-workers 2", "--max-workers"), ("a --image=;", "--image"), ("a --cpu 0", "--cpu"),
     ("a --type a/b", "--type"), ("a --shared-memory 1T", "part of --memory"), ("a --local", "only --cpu")],
)  # fmt: skip
def test_what_the_api_server_would_take_and_never_start_is_refused(words, message):
    result = dry_run(words)
    assert result.exit_code == 2 and message in result.stderr


@pytest.mark.parametrize(
    ("ray", "compute", "expected"),
    [({}, {}, (NodeShape(64, 8), 8)), ({"nodes": 2}, {}, (NodeShape(8, 1), 1)), ({"nodes": 3}, {}, (NodeShape(12, 0), 1)),
     ({}, {"workers": 2}, (NodeShape(16, 2), 2)), ({}, {"device": "cpu", "workers": 4}, (NodeShape(96, 0), 4)),
     ({"nodes": 4}, {}, "ray.nodes=4"), ({"nodes": 2, "gpus_per_node": 2}, {}, "ray.gpus_per_node=2"),
     ({"nodes": 3}, {"device": "cuda"}, "compute.device=cuda"), ({"cpus_per_node": 97}, {}, "cpus_per_node=97")],
)  # fmt: skip
def test_a_run_takes_what_enough_nodes_have(ray, compute, expected):
    asked = Ray(cluster="a", **ray), Compute(**compute), MIXED
    if isinstance(expected, tuple):
        assert share(*asked) == expected
    else:
        with pytest.raises(
            tunewell.Refused, match=f"{expected} can't be met.*1 x 96 CPUs and 8 GPUs"
        ):
            share(*asked)


@settings(max_examples=30)
@given(
    st.lists(st.tuples(st.sampled_from(["step", "rewind", "log", "tell"]), st.text()), max_size=12)
)
def test_a_mirror_equals_its_run_whatever_the_log_holds(tmp_path_factory, capsys, actions):
    there, here = (RunFolder(tmp_path_factory.mktemp(name)) for name in ("there", "here"))
    there.set_status(state="running")
    there.rewind_metrics(0)
    writer, logged = mirror.MirrorWriter(there, with_files=True), ""
    for kind, text in [*actions, ("tell", "")]:
        if kind == "step":
            there.add_metrics({"step": len(there.metrics()) + 1, "note": text})
        elif kind == "rewind":
            there.rewind_metrics(len(there.metrics()) // 2)
        elif kind == "log":
            logged += f'{text}\r@ ["refused", 1]\n@ ["file", "job.yaml", ""]\n'
            there.log.write_bytes(logged.encode())
        else:
            writer.send_changes()
    mirror.reflect(output := capsys.readouterr().out, here)
    assert here.metrics() == there.metrics() and here.read("status") == there.read("status")
    assert here.log_since(0) == logged.replace("\r", " ") and not here.job.exists()
    assert "refused" not in [kind for kind, *_ in mirror.events(output)]


def test_a_jobs_files_go_along_in_order_unless_the_cluster_has_them(tmp_path, monkeypatch, capsys):
    for name in ("part-10.csv", "part-2.csv", "mine.jinja", "large.csv", "shared/eval.csv"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(name * (100 if "large" in name else 1))
    monkeypatch.setattr(upload, "MAX_BYTES", 500)
    monkeypatch.setattr(upload, "PARCEL_BYTES", 100)
    keys = "data={train: part-*.csv, eval: shared/eval.csv, test: large.csv, corpus: /far/a.csv, template: mine.jinja}"
    job, folder = loading.load(None, *JOB, keys), RunFolder(tmp_path / "run")
    upload.pack(job, folder.path, str(tmp_path / "shared"))
    archive = zipfile.ZipFile(io.BytesIO(b"".join(upload.parcels(folder))))
    sent = [archive.read(name).decode() for name in (*job.data.train.path, job.data.template)]
    assert sent == ["part-2.csv", "part-10.csv", "mine.jinja"] and len(archive.namelist()) == 3
    assert (
        job.data.corpus.path == ["/far/a.csv"]
        and "large.csv is too large" in capsys.readouterr().err
    )


@pytest.mark.parametrize(
    ("override", "way"),
    [("hub={repo: a/b, token: SECRET}", "HF_TOKEN"), ("track.mlflow=http://me:SECRET@host", "MLFLOW_TRACKING_PASSWORD"),
     ("track.wandb=" + "5ec2e7" * 6 + "abcd", "WANDB_API_KEY"), ("track.wandb=wandb_v1_" + "SECRET" * 9, "WANDB_API_KEY"),
     ("ray.cluster=http://:SECRET@head:8265", "RAY_AUTH_TOKEN"), ("hub.repo=hf_" + "SECRET" * 6, "HF_TOKEN")],
)  # fmt: skip
def test_a_pasted_token_is_refused_unrepeated_with_the_right_way(override, way):
    with pytest.raises(tunewell.Refused, match=way) as refusal:
        tunewell.train(*JOB, override)
    assert not re.search("SECRET|5ec2e7", str(refusal.value))


def test_a_dry_run_needs_no_cluster_and_a_missing_one_is_named():
    result = CliRunner().invoke(
        app, ["train", *JOB, "ray.cluster=head:8265", "--dry-run", "--json"]
    )
    assert json.loads(result.stdout)["cluster"] == "http://head:8265"
    for words, message in (
        (["train", *JOB, "ray.cluster=ft"], "The cluster ft can't be used"),
        (["train", *JOB, "ray.nodes=2"], "ray.cluster is missing"),
        (["train", *JOB, "ray.cluster=ft", "slurm.nodes=1"], "both set"),
        (["cluster", "delete", "ft"], "There is no cluster ft"),
    ):
        result = CliRunner().invoke(app, words)
        assert result.exit_code == 2 and message in result.stderr


def test_a_submitted_run_is_followed_until_its_job_has_ended(monkeypatch):
    uploads, job = {}, {"status": "RUNNING"}

    def send(method, path, body, headers):
        if method == "PUT":
            uploads[path.rpartition("-")[2]] = body
        logs = '@ ["arrived", false]\n@ ["accepted", 0]\n'
        return 200, json.dumps({"logs": logs} if path.endswith("/logs") else job).encode()

    cluster = Cluster("head", send, None, storage="/far", promised=MIXED)
    monkeypatch.setattr(lookup, "reach", lambda place: cluster)
    monkeypatch.setattr(lookup, "credentials", lambda trackers: {"HF_TOKEN": "marker"})
    run = tunewell.train(*JOB, "ray.cluster=head:8265", "name=run")

    order = Order.from_dict(json.loads(uploads["0.zip"]))
    assert (order.folder, order.parcels, order.promised) == ("/far/run", 1, MIXED)
    assert "job.yaml" in zipfile.ZipFile(io.BytesIO(uploads["1.zip"])).namelist()
    stored = RunFolder(run.path).read("ray")
    assert list(stored) == ["format", "cluster", "submission", "folder", "mounted"]
    expected = {"state": "queued", "ray_job": stored["submission"], "folder_on_cluster": "/far/run"}
    assert expected.items() <= tunewell.status(run).items()

    job["status"] = "STOPPED"
    assert run.state == "cancelled"
    monkeypatch.setattr(lookup, "reach", None)  # its end is stored
    assert tunewell.status(run)["reason"] == "Its Ray job was stopped."


def test_pods_get_pull_secrets_an_account_and_tolerations():
    flags = (
        "--pull-secret a --pull-secret b --service-account trainer --toleration team=ml:NoExecute"
    )
    spec = yaml.safe_load(dry_run(f"ft --gpu 1 {flags} --toleration spot").stdout)["spec"]
    head, worker = (
        g["template"]["spec"] for g in (spec["headGroupSpec"], *spec["workerGroupSpecs"])
    )
    for pod in (head, worker):
        assert pod["imagePullSecrets"] == [{"name": "a"}, {"name": "b"}]
        assert pod["serviceAccountName"] == "trainer"
    assert head["tolerations"] == [
        {"key": "team", "operator": "Equal", "value": "ml", "effect": "NoExecute"},
        {"key": "spot", "operator": "Exists"},
    ]
    assert [each["key"] for each in worker["tolerations"]] == ["team", "spot", "nvidia.com/gpu"]
    assert "a taint" in dry_run("ft --toleration a:Never").stderr


def test_variables_go_along_only_if_known_or_named(monkeypatch):
    known = dict.fromkeys(["HF_ENDPOINT", "MLFLOW_REGISTRY_URI", "MLFLOW_S3_ENDPOINT_URL"], "there")
    named = {"STORE_KEY_ID": "a", "STORE_SECRET": "b"}
    for name, value in (known | named).items():
        monkeypatch.setenv(name, value)
    sent = lookup.credentials(["mlflow"])
    assert known.items() <= sent.items() and not named.keys() & sent.keys()
    assert lookup.passed_on(["STORE_*"]) == named
    with pytest.raises(tunewell.Refused, match="ABSENT is not set"):
        lookup.passed_on(["ABSENT"])
