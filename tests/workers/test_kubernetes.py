"""Clusters on a real API server. No operator or kubelet runs: the tests do what they would.

A real Ray stands behind the API server's proxy. Its nodes alone see /mnt/runs.
"""

import base64
import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
import torch
import yaml
from typer.testing import CliRunner

import manual
import tiny
import tunewell
from tunewell.cli.commands import app
from tunewell.launch.ray import kubeapi, kuberay
from workers import sameness
from workers.servers import TOKEN, arrived, holders_of, listens, running, until

pytestmark = pytest.mark.workers
POD = "10.77.2.1"  # the API server's proxy refuses loopback's own addresses
ANY_FIELDS = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "rayclusters.ray.io"},
    "spec": {
        "group": "ray.io",
        "scope": "Namespaced",
        "names": {"kind": "RayCluster", "plural": "rayclusters"},
        "versions": [{"name": "v1", "served": True, "storage": True, "subresources": {"status": {}},
                      "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}}],
    },
}  # fmt: skip


def kubectl(*words, given=None):
    done = subprocess.run(
        ["kubectl", *words], input=given and json.dumps(given), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout) if "-ojson" in words else done.stdout


def apply(kind, name, labels=None, **fields):
    about = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name, "labels": labels or {}}}
    kubectl("apply", "-f-", given=about | fields)


def set_status(what, status):
    kubectl(
        "patch", what, "--subresource=status", "--type=merge", "-p", json.dumps({"status": status})
    )


def head_pod(cluster, status):
    containers = [{"name": "ray-head", "image": "team/tunewell:1"}]
    apply("Pod", f"{cluster}-head", {"ray.io/cluster": cluster}, spec={"containers": containers})
    set_status(f"pod/{cluster}-head", status)


def command(words, status=0):
    result = CliRunner().invoke(app, words.split())
    assert result.exit_code == status, result.output
    return result.stdout + result.stderr


@pytest.fixture(scope="module")
def api_server(tmp_path_factory):
    assert shutil.which("kube-apiserver"), "needs Kubernetes' programs: see docs/contributing.md"
    folder = tmp_path_factory.mktemp("kubernetes")
    subprocess.run(["openssl", "genrsa", "-out", folder / "accounts.key"], check=True)
    (folder / "users.csv").write_text("admin-word,admin,1,system:masters\nguest-word,guest,2\n")
    for user in ("admin", "guest"):
        server = {"server": "https://127.0.0.1:6443", "certificate-authority": "apiserver.crt"}
        (folder / user).write_text(json.dumps({
            "apiVersion": "v1", "kind": "Config", "current-context": "test",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": user, "user": {"token": f"{user}-word"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": user}}],
        }))  # fmt: skip
    options = (
        "--etcd-servers=http://127.0.0.1:2379 --bind-address=127.0.0.1 --advertise-address=127.0.0.1 "
        "--endpoint-reconciler-type=none --cert-dir=. --token-auth-file=users.csv "
        "--authorization-mode=RBAC --disable-admission-plugins=ServiceAccount "
        "--service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key "
        "--service-account-issuer=test --service-cluster-ip-range=10.77.3.0/24"
    )
    with (
        running(["etcd", "--unsafe-no-fsync"], folder / "log", cwd=folder),
        running(["kube-apiserver", *options.split()], folder / "log", cwd=folder),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("KUBECONFIG", str(folder / "admin"))
        patch.setenv("KUBECACHEDIR", str(folder / "cache"))
        until(
            lambda: (
                not subprocess.run(
                    ["kubectl", "get", "ns", "default"], capture_output=True
                ).returncode
            )
        )
        yield folder, command("cluster create early", 2)


@pytest.fixture(scope="module")
def definition(api_server, request):
    own = request.config.getoption("--kuberay")
    file = Path(request.config.invocation_params.dir, own) if own else "-"
    kubectl("apply", "--server-side", "-f", file, given=ANY_FIELDS)
    until(
        lambda: (
            not subprocess.run(["kubectl", "get", "rayclusters"], capture_output=True).returncode
        )
    )
    return own


def test_a_missing_operator_or_permission_is_explained(api_server, definition, monkeypatch):
    folder, without_operator = api_server
    assert "no KubeRay operator" in without_operator and "--local" in without_operator
    assert 'namespaces "nowhere" not found' in command("cluster create a --namespace nowhere", 2)
    monkeypatch.setenv("KUBECONFIG", str(folder / "guest"))
    for words in ("cluster create a", "cluster list"):
        said = command(words, 2)
        assert "a permission is missing" in said and '"rayclusters"' in said


def test_kuberays_own_definition_takes_the_manifest_under_strict_validation(definition):
    if not definition:
        pytest.skip("needs --kuberay FILE: see docs/contributing.md")
    printed = command(
        "cluster create ft --cpu 8 --memory 64GB --gpu 1 --type a10 --workers 0 --max-workers 4 --dry-run"
    )
    strictly = ("create", "--dry-run=server", "--validate=strict", "-f-", "-ojson")
    manifest = yaml.safe_load(printed)
    assert kubectl(*strictly, given=manifest)["spec"]["authOptions"] == {"mode": "token"}
    manifest["spec"]["workerGroups"] = []
    with pytest.raises(AssertionError, match="unknown field"):
        kubectl(*strictly, given=manifest)


def test_a_pod_logs_in_as_its_service_account(api_server, definition, monkeypatch):
    folder, _ = api_server
    kubectl("create", "serviceaccount", "trainer")
    kubectl(
        "create",
        "clusterrolebinding",
        "trainer",
        "--clusterrole=cluster-admin",
        "--serviceaccount=default:trainer",
    )
    Path("token").write_text(kubectl("create", "token", "trainer").strip())
    Path("namespace").write_text("default")
    shutil.copy(folder / "apiserver.crt", "ca.crt")
    monkeypatch.setattr(kubeapi, "SERVICE_ACCOUNT", Path.cwd())
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "6443")
    with monkeypatch.context() as in_pod:
        in_pod.setenv("KUBECONFIG", "/nonexistent")
        command(
            "cluster create own --pull-secret a --service-account trainer --toleration a=b:NoExecute"
        )
        assert [each["where"] for each in tunewell.cluster.list()] == ["in-cluster/default"]
    template = kubectl("get", "raycluster/own", "-ojson")["spec"]["headGroupSpec"]["template"]
    pod = template | {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}}
    kubectl("create", "--dry-run=server", "--validate=strict", "-f-", given=pod)
    command("cluster delete own")


def test_create_list_and_delete(definition, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    said = command(" ".join(manual.commands("examples/kubernetes/README.md")[0]))
    assert "Waiting for the KubeRay operator" in said and "already" in command(
        "cluster create ft", 2
    )
    stored = kubectl("get", "raycluster/ft", "-ojson")
    secret = kubectl("get", "secret/ft-credentials", "-ojson")
    assert TOKEN not in json.dumps(stored) + said
    assert base64.b64decode(secret["data"]["HF_TOKEN"]).decode() == TOKEN
    for group in (stored["spec"]["headGroupSpec"], *stored["spec"]["workerGroupSpecs"]):
        pod = group["template"] | {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}}
        kubectl("create", "--dry-run=server", "--validate=strict", "-f-", given=pod)

    monkeypatch.setattr(kuberay, "SECONDS_FOR_THE_OPERATOR", -5)
    assert "No KubeRay operator has taken it up" in command("cluster list")
    why = "0/3 nodes are available: 3 Insufficient nvidia.com/gpu. preemption: none"
    head_pod("ft", {"conditions": [{"type": "PodScheduled", "status": "False", "message": why}]})
    assert "3 Insufficient nvidia.com/gpu. Unless a node group" in command("cluster list")
    job = "train model=a/b data.train=rows.csv ray.cluster=ft"
    assert "its head is not up: No node takes ft-head" in command(job, 2)
    assert "can grow to: 1 x 8 CPUs and 1 GPU" in command(f"{job} ray.gpus_per_node=2", 2)
    pull = {"name": "ray-head", "image": "team/tunewell:1", "imageID": "", "ready": False,
            "restartCount": 0, "state": {"waiting": {"reason": "ImagePullBackOff"}}}  # fmt: skip
    set_status("pod/ft-head", {"conditions": [], "containerStatuses": [pull]})
    assert "team/tunewell:1 can't be pulled" in command("cluster list")
    set_status("pod/ft-head", {"containerStatuses": []})
    set_status("raycluster/ft", {"state": "ready"})
    assert tunewell.cluster.list() == [
        {"name": "ft", "where": "test/default", "state": "running", "nodes": 1, "cpu": 8,
         "memory": "64G", "gpu": 1, "type": "a10"}
    ]  # fmt: skip
    command("cluster delete ft")
    assert tunewell.cluster.list() == [] and "no cluster ft" in command("cluster delete ft", 2)
    assert kubectl("get", "secrets,pvc", "-oname").split() == [
        "persistentvolumeclaim/tunewell-runs"
    ]


@pytest.fixture(scope="module")
def nodes(definition, tmp_path_factory):
    """What the operator and the kubelets would start. Only the head has /mnt/own."""
    folder = tmp_path_factory.mktemp("ray")
    tunewell.cluster.create("far", cpu=1, workers=2, image="team/tunewell:1")
    env = os.environ | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "5" * 64, "RAY_enable_worker_prestart": "0",
                        "RAY_prestart_worker_first_driver": "0", "RAY_health_check_period_ms": "1000"}  # fmt: skip
    start = f"{sys.executable} -m ray.scripts.scripts start --block --num-cpus=1 --object-store-memory=100000000"
    first = f"--head --node-ip-address=127.0.0.2 --dashboard-host={POD} --temp-dir=/mnt/runs/.ray"
    second = (
        "--address=127.0.0.2:6379 --node-ip-address=127.0.0.3 --dashboard-agent-listen-port=52366"
    )
    subprocess.run(f"ip addr add {POD}/32 dev lo".split(), check=True)
    with ExitStack() as stack:
        stack.callback(subprocess.run, f"ip addr del {POD}/32 dev lo".split())
        mounts = "mount -t tmpfs volume /mnt && mkdir /mnt/runs /mnt/own"
        head = stack.enter_context(
            running(
                ["unshare", "-m", "sh", "-c", f"{mounts} && exec {start} {first}"],
                folder / "head",
                env=env,
            )
        )
        until(lambda: "Ray runtime started" in (folder / "head").read_text() and listens(8265, POD))
        inside = ["nsenter", f"--mount=/proc/{head.pid}/ns/mnt", "unshare", "-m", "sh", "-c"]
        other = stack.enter_context(
            running(
                [*inside, f"mount -t tmpfs own /mnt/own && exec {start} {second}"],
                folder / "other",
                env=env,
            )
        )
        until(lambda: "Ray runtime started" in (folder / "other").read_text())
        apply("Secret", "far", stringData={"auth_token": "5" * 64})
        head_pod("far", {"podIP": POD, "podIPs": [{"ip": POD}]})
        ports = [{"name": "dashboard", "port": 8265}]
        apply("Service", "far-head-svc", spec={"ports": ports})
        address = {
            "ip": POD,
            "targetRef": {"kind": "Pod", "name": "far-head", "namespace": "default"},
        }
        apply("Endpoints", "far-head-svc", subsets=[{"addresses": [address], "ports": ports}])
        kubectl("apply", "-f-", given={
            "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4", "ports": ports,
            "metadata": {"name": "far", "labels": {"kubernetes.io/service-name": "far-head-svc"}},
            "endpoints": [{"addresses": [POD], "targetRef": address["targetRef"], "conditions": {"ready": True}}],
        })  # fmt: skip
        yield Path(f"/proc/{head.pid}/root/mnt/runs"), other


def test_storage_that_one_node_lacks_is_refused_at_the_start(nodes, model, monkeypatch):
    job = (
        model("bert"),
        tiny.labelled(9),
        f"ray={{cluster: '{POD}:8265', nodes: 2, storage: /mnt/own}}",
    )
    with pytest.raises(tunewell.Refused, match="wants another token"):
        tiny.train(*job)
    monkeypatch.setenv("RAY_AUTH_TOKEN", "5" * 64)
    with pytest.raises(
        tunewell.Refused, match=r"127.0.0.3 can't write the run's folder, /mnt/own/"
    ):
        tiny.train(*job)
    assert not tunewell.list() and not list((nodes[0].parent / "own").iterdir())


def test_a_run_on_storage_that_the_user_lacks_is_cancelled_resumed_merged_and_pushed(
    nodes, model, hub, tmp_path, monkeypatch
):
    volume, other = nodes
    words = [*sameness.job(model, tmp_path, "sft", lora=True), "train.steps=60", "save.every=5"]
    start, alone = (
        tunewell.train(*words, "train={steps: 1, learning_rate: 0}"),
        tunewell.train(*words),
    )
    slow = sameness.with_fault("slow 0 0.4")
    own_hub = "ray.pass_env=HF_HUB_DISABLE_X*"  # its address goes along by itself
    run = tunewell.train(*words, slow, own_hub, "ray.cluster=far", "name=run")
    (tmp_path / "sft-16.jsonl").unlink()  # the job has taken its data along
    until(lambda: tunewell.status(run)["state"] == "running" and tiny.steps(run))
    assert "60 steps" in command(f"logs {run.path}") and "/mnt/runs/run" in command(
        f"status {run.path}"
    )
    assert tunewell.cancel(run).state == "cancelled" and sameness.was_injected(slow)
    saved = len(tiny.steps(run))
    assert (volume / f"run/checkpoints/step-{saved}").is_dir() and not (
        run.path / "checkpoints"
    ).exists()
    with pytest.raises(tunewell.Refused, match="lies on its cluster"):
        tunewell.resume(run, "ray=null")

    # By its address the cluster promises no other node, so the run goes on with the one that is left.
    monkeypatch.setenv("RAY_AUTH_TOKEN", "5" * 64)
    tunewell.resume(run, f"ray={{cluster: '{POD}:8265', nodes: 2}}")
    until(lambda: len(tiny.steps(run)) > saved + 6)
    for process in [*psutil.Process(other.pid).children(recursive=True), other]:
        with suppress(psutil.Error):
            process.send_signal(signal.SIGKILL)
    log = "\n".join(tunewell.logs(run, follow=True))
    assert run.state == "succeeded", log
    assert "Starting again" in log and "2 x cpu" in log and run.summary["compute/workers"] == 1
    assert run.metrics == [json.loads(line) for line in (volume / "run/metrics.jsonl").open()]
    sameness.assert_same(
        shutil.copytree(volume / "run", tmp_path / "copy", ignore=lambda *_: ["ray.json"]),
        alone,
        start,
        "sgd",
    )

    merged = tunewell.merge(run, cluster="far", wait=True)
    assert (
        merged.summary["merge/max_logit_difference"] < 1e-4 and not (merged.path / "model").exists()
    )
    tunewell.push(merged, "me/far")
    there = tiny.load_file(volume / "run-merged/model/model.safetensors")
    pushed = tiny.load_file(arrived(hub, "me/far") / "model.safetensors")
    assert all(torch.equal(pushed[name], weight) for name, weight in there.items())
    assert not holders_of(TOKEN, volume, run.path, merged.path)
    tunewell.cluster.delete("far")
    assert [each.state for each in (run, merged)] == ["succeeded"] * 2
