"""A run that somebody else has sent is only data, for every command, until the user trusts it."""

import ast
import hashlib
import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import typer.main
import yaml
from typer.testing import CliRunner

import tiny
import tunewell
from tunewell import Refused
from tunewell.cli.commands import app
from tunewell.inference.predictor import Predictor
from tunewell.inference.request import open_request
from tunewell.job import loading
from tunewell.runs import consent
from tunewell.runs.folder import RunFolder
from tunewell.workflows.export.rows import own_rows

SOURCE = Path(tunewell.__file__).parent
CONSENT = "trust_remote_code=true"
MARKS = "open('executed', 'w').close()\ndef own(*arguments): return 1.0\n"
# How each command is given a run. A new command needs a line here, or in TAKE_NO_RUN.
COMMANDS = {
    "train": ["RUN/job.yaml name=again", "RUN/job.yaml name=again --dry-run"],
    "plan": ["RUN/job.yaml --no-measure", "model=RUN data.train=train.jsonl --no-measure"],
    "sweep": ["RUN/job.yaml name=again sweep.space={train.seed:[1,2]}"],
    "resume": ["RUN"],
    "cancel": ["RUN"],
    "eval": ["RUN train.jsonl"],
    "audit": ["RUN"],
    "compare": ["RUN RUN", "RUN RUN train.jsonl"],
    "predict": ["RUN train.jsonl", "RUN/model train.jsonl"],
    "chat": ["RUN"],
    "serve": ["RUN --port 0"],
    "merge": ["RUN", "RUN/checkpoints/step-2"],
    "export": ["RUN --format onnx --to exported"],
    "push": ["RUN me/mine"],
    "list": [""],
    "status": ["RUN"],
    "logs": ["RUN --follow"],
    "report": ["RUN", "RUN RUN"],
    "doctor": ["RUN"],
    "trust": ["RUN"],
}
TAKE_NO_RUN = {"import", "schema", "cluster"}


class Recorder(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(dict(self.headers))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{"status": "RUNNING"}')

    do_POST = do_PUT = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    """A server on loopback that records its requests, and a user who has tokens."""
    for name in ("RAY_AUTH_TOKEN", "MLFLOW_TRACKING_TOKEN"):
        monkeypatch.setenv(name, "the-users-token")
    monkeypatch.setattr("tunewell.tracking.hub.push", lambda _, hub, __: hub.repo)
    with ThreadingHTTPServer(("127.0.0.1", 0), Recorder) as listening:
        listening.requests = []
        listening.address = f"http://127.0.0.1:{listening.server_port}"
        threading.Thread(target=listening.serve_forever, args=(0.01,), daemon=True).start()
        yield listening
        listening.shutdown()


@pytest.fixture(scope="module")
def trained(model, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("sender"))
        keys = "train.steps=2", "data.holdout=4", "lora.rank=2"
        return tiny.train(model("bert"), tiny.labelled(16), *keys).path


@pytest.fixture
def theirs(trained):
    tiny.write("train.jsonl", tiny.labelled(16))
    return Path(shutil.copytree(trained, Path("runs/theirs").absolute()))


def change(file, **keys):
    """Sets keys in a run's job or in one of its records, which JSON and YAML both can read."""
    content = yaml.safe_load(file.read_text()) if file.exists() else {"format": 1}
    for key, value in keys.items():
        is_section = isinstance(value, dict) and isinstance(content.get(key), dict)
        content[key] = content[key] | value if is_section else value
    file.write_text(json.dumps(content))


def put_on_ray(run, address):
    change(run / "ray.json", cluster=address, submission="job", folder=str(run))


def command_lines(run):
    for name, lines in COMMANDS.items():
        for line in lines:
            words = [word.replace("RUN", str(run)).replace(":[", ": [") for word in line.split()]
            yield [name, *words]


def invoke(words):
    return CliRunner().invoke(app, words, catch_exceptions=False)


def test_every_command_is_tried_on_a_received_run():
    assert set(typer.main.get_command(app).commands) == set(COMMANDS) | TAKE_NO_RUN


def test_only_the_rule_loads_a_stored_job_and_only_workers_skip_its_check():
    readers, unchecked = set(), set()
    for file in SOURCE.rglob("*.py"):
        name, source = file.relative_to(SOURCE).as_posix(), file.read_text()
        if "unchecked_job_of" in source:
            unchecked.add(name)
        if "loading.load(" not in source:
            continue
        for node in ast.walk(ast.parse(source)):
            is_load = isinstance(node, ast.Call) and ast.unparse(node.func) == "loading.load"
            if is_load and ast.unparse(node.args[0]) != "None":
                readers.add(name)
    assert readers == {"runs/consent.py"}
    assert unchecked == {
        "runs/consent.py", "training/worker.py", "training/distributed.py",
        "workflows/ray_head.py", "workflows/merge/__main__.py",
    }  # fmt: skip


@pytest.mark.parametrize("state", ["succeeded", "interrupted", "running"])
@pytest.mark.integration
def test_no_command_acts_on_what_a_received_run_asks_for(theirs, server, state):
    (theirs / "own.py").write_text(MARKS)
    change(
        theirs / "job.yaml",
        task="own.py:own",
        train={"callbacks": ["own.py:own"]},
        eval={"metric": "own.py:own"},
        env={"PYTHONPATH": str(theirs), "THEIRS": "1"},
        track={"mlflow": server.address},
        hub={"repo": "them/theirs"},
        ray={"cluster": server.address, "pass_env": ["RAY_*"]},
    )
    change(theirs / "status.json", state=state)
    put_on_ray(theirs, server.address)
    for words in command_lines(theirs):
        result = invoke(words)
        assert result.exit_code in (0, 2), (words, result.output)
        assert "Usage:" not in result.output
        assert not server.requests and not Path("executed").exists(), words
        assert "THEIRS" not in os.environ
    for merged in Path("runs").glob("*merged"):  # which must not make its source's code trusted
        with pytest.raises(Refused, match="execute this code"):
            tunewell.load(merged)


def test_no_command_follows_a_link(theirs):
    Path("private.txt").write_text("private")
    (theirs / "model/notes.txt").symlink_to(Path("private.txt").absolute())
    for words in command_lines(theirs):
        result = invoke(words)
        if words[0] == "list":
            assert result.exit_code == 0 and "unreadable" in result.output
        elif "pip install" not in result.output:  # which asks for an extra
            assert result.exit_code == 2 and "notes.txt is a link" in result.output, words


def test_resuming_never_writes_through_a_hard_link(theirs):
    Path("private.txt").write_text("private")
    (theirs / "log.txt").unlink()
    os.link("private.txt", theirs / "log.txt")
    change(theirs / "status.json", state="interrupted")
    assert tunewell.resume(theirs).state == "succeeded"
    assert Path("private.txt").read_text() == "private"


@pytest.mark.parametrize(
    ("keys", "shown"),
    [
        ({"env": {"LD_PRELOAD": "a.so"}}, "env.LD_PRELOAD: 'a.so'"),
        ({"slurm": {"nodes": 2}}, "submit a job to Slurm"),
        ({"slurm": {"setup": ["touch a"]}}, "run these shell lines (slurm.setup: ['touch a'])"),
        ({"slurm": {"options": {"prolog": "a"}}}, "slurm.options.prolog"),
        ({"slurm": {"srun_options": {"task-prolog": "a"}}}, "slurm.srun_options.task-prolog"),
        ({"slurm": {"container": {"image": "a.sif"}}}, "start this container"),
        ({"ray": {"cluster": "mine", "pass_env": ["AWS_*"]}}, "ray.pass_env: 'AWS_*'"),
        ({"track": {"wandb": "theirs"}}, "track.wandb: 'theirs'"),
        ({"hub": {"repo": "them/theirs"}}, "hub.repo: 'them/theirs'"),
        ({"trust_remote_code": True}, "execute these models' own code"),
    ],
)
def test_each_effect_is_named_and_needs_consent_once(theirs, keys, shown):
    change(theirs / "job.yaml", **keys)
    folder = RunFolder(theirs)
    with pytest.raises(Refused, match=r"trust_remote_code=true.*tunewell trust") as refusal:
        consent.job_of(folder, "model=a/b")
    assert shown in str(refusal.value)
    (key,) = keys
    assert getattr(consent.job_of(folder, CONSENT), key) == getattr(loading.load(folder.job), key)
    assert shown in " ".join(tunewell.trust(theirs)["asks"]) and consent.untrusted(folder)
    assert tunewell.trust(theirs, yes=True)["trusted"] and not consent.untrusted(folder)
    change(theirs / "job.yaml", env={"LATER": "1"})
    assert [effect.key for effect in consent.untrusted(folder)] == ["env.LATER"]


def test_what_the_user_types_needs_no_consent_and_agrees_to_nothing_else(theirs):
    change(theirs / "job.yaml", hub={"repo": "them/theirs"}, slurm={"setup": ["touch a"]})
    folder = RunFolder(theirs)
    assert consent.job_of(folder, "hub.repo=me/mine", "slurm=null").hub.repo == "me/mine"
    asked = consent.untrusted(folder, "hub.repo=me/mine", "slurm.partition=gpu")
    assert [effect.key for effect in asked] == ["slurm.setup"]


def test_a_users_own_run_is_known_after_a_rename_but_not_as_a_copy_or_to_another_user(
    model, monkeypatch
):
    Path("own.py").write_text(MARKS)
    keys = "train.steps=1", "env.MINE=1", "train.callbacks=[own.py:own]"
    run = tiny.train(model("bert"), tiny.labelled(8), *keys).path
    renamed = RunFolder(run.rename(run.with_name("renamed")))
    assert consent.job_of(renamed).env == {"MINE": "1"}
    assert len(consent.untrusted(RunFolder(shutil.copytree(renamed.path, run.with_name("b"))))) == 2
    monkeypatch.setenv("TUNEWELL_CACHE", str(Path("elsewhere").absolute()))
    assert len(consent.untrusted(renamed)) == 2
    assert consent.unchecked_job_of(renamed).env == {"MINE": "1"}  # as on a cluster's node


def test_the_note_of_an_earlier_release_still_counts(theirs):
    change(theirs / "job.yaml", train={"callbacks": ["own.py:own"]}, env={"MINE": "1"})
    content = json.dumps([str(theirs.resolve()), [f"{theirs}/own.py:own"]])
    started = Path(os.environ["TUNEWELL_CACHE"], "started")
    started.mkdir(exist_ok=True)
    (started / hashlib.sha256(content.encode()).hexdigest()).touch()
    assert not consent.untrusted(RunFolder(theirs))


@pytest.mark.parametrize("way", ["variable", "trust"])
def test_a_ray_address_is_asked_once_the_user_has_named_it(theirs, server, monkeypatch, way):
    monkeypatch.setenv("TUNEWELL_CACHE", str(Path("cache").absolute()))
    change(theirs / "status.json", state="running")
    put_on_ray(theirs, server.address)
    assert f"send your Ray token to {server.address}" in tunewell.status(theirs)["reason"]
    assert not server.requests
    if way == "variable":
        monkeypatch.setenv("RAY_ADDRESS", f"{server.address}/")
    else:
        tunewell.trust(theirs, yes=True)
    assert "reason" not in tunewell.status(theirs)
    assert server.requests[0]["Authorization"] == "Bearer the-users-token"


@pytest.mark.parametrize("is_its_job", [True, False])
def test_only_a_slurm_job_from_the_runs_own_folder_is_cancelled(theirs, monkeypatch, is_its_job):
    script = theirs / "slurm.sh" if is_its_job else "/another/theirs/slurm.sh"
    calls = []

    def slurm(*words):
        calls.append(words[0])
        return f"|{script}" if "--format=|%o" in words else "PENDING|1:00|Priority|theirs"

    monkeypatch.setattr("tunewell.launch.slurm.cluster.command", slurm)
    change(theirs / "status.json", state="queued")
    change(theirs / "slurm.json", job_id="7")
    assert invoke(["cancel", str(theirs)]).exit_code == (0 if is_its_job else 2)
    assert ("scancel" in calls) == is_its_job
    change(theirs / "slurm.json", job_id="--user=me")
    with pytest.raises(Refused, match=r"slurm\.json is damaged"):
        tunewell.cancel(theirs)


@pytest.mark.parametrize("key", ["train", "test", "template", "labels"])
def test_a_received_job_reads_only_files_that_its_fingerprints_vouch_for(theirs, key):
    private = Path(tiny.write("private.jsonl", tiny.labelled(9, seed=5))).absolute()
    change(theirs / "job.yaml", data={key: str(private)})
    change(theirs / "setup.json", fingerprints=None)
    change(theirs / "status.json", state="interrupted")
    for verb, run in ((tunewell.resume, theirs), (tunewell.train, theirs / "job.yaml")):
        with pytest.raises(Refused, match=rf"no fingerprint \(data.{key}: .*private.jsonl"):
            verb(run)


def test_a_repeated_job_writes_beside_its_run_and_not_where_it_says(theirs):
    change(theirs / "job.yaml", output=str(Path("elsewhere").absolute()))
    assert tunewell.train(theirs / "job.yaml", "name=again").path == theirs.with_name("again")


def test_an_index_of_weights_cannot_name_a_file_outside_the_model(theirs):
    (theirs / "model/adapter_model.safetensors").rename("private.safetensors")
    index = {"weight_map": {"weight": "../../../private.safetensors"}}
    (theirs / "model/adapter_model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(Refused, match="names a file outside its folder"):
        tunewell.load(theirs)


def test_a_received_runs_reward_is_not_executed_for_an_export_or_for_its_lineage(model):
    Path("own.py").write_text(MARKS + "def own(completions, **_): return [1.0] * len(completions)")
    prompts = [{"prompt": row["prompt"]} for row in tiny.exchanges(4)]
    grpo = "grpo={rewards: [own.py:own], samples: 2, max_new_tokens: 2}"
    run = tiny.train(model("llama"), prompts, grpo, "train.steps=1")
    theirs = Path(shutil.copytree(run.path, "runs/theirs"))
    (theirs / "trained-rows.safetensors").unlink()
    Path("executed").unlink()
    tunewell.plan(f"model={theirs}", data={"train": tiny.exchanges(20)}, measure=False)
    predictor = Predictor(open_request("theirs", (), Path("runs"), "export"), claims_process=False)
    assert own_rows(predictor, 2)[2] == "train"
    assert not Path("executed").exists()
