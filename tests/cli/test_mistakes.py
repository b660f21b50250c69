"""Ordinary mistakes. Each gets a short message with its fix, and makes no run."""

import http.server
import shlex
import shutil
import socket
import threading
from contextlib import chdir
from pathlib import Path

import pytest
from huggingface_hub import constants

import manual
import tiny
import tunewell
from tunewell import errors

MISTAKES = {
    "train train.csv": "write data.train=train.csv",
    "train jbo.yaml": "Did you mean job.yaml?",
    "train job.yaml train.epoch=3": "Did you mean train.epochs?",
    "train job.yaml epochs=3": "Did you mean train.epochs?",
    "train job.yaml --epochs 3": "train.epochs=",
    "train job.yaml train.epochs 3": "Write key=value",
    "train job.yaml train.learning_rate=fast": "it must be a valid number",
    "train job.yaml data.train=trian.csv": "Did you mean train.csv?",
    "train job.yaml data.columns.label=lable": "Did you mean label?",
    "train job.yaml model=owner/mispelt": "Check the spelling",
    "train job.yaml model=owner/gated": "Accept its terms",
    "train job.yaml model=runs": "Give the folder that save_pretrained wrote",
    "train job.yaml name=first": "choose another name",
    "train job.yaml output=/sys/runs": "Set output",
    "train job.yaml track.wandb=true": "pip install 'wandb>=",
    "train job.yaml data.train=owner/reviews": "pip install 'datasets>=",
    "train job.yaml compute.engine=deepspeed": "pip install 'deepspeed>=",
    "train data.train=train.csv revision=v2": "Add model=NAME",
    "trian job.yaml": "Did you mean 'train'?",
    "plan job.yaml --on H1000": "Did you mean H100?",
    "predict train.csv first": "The run comes first",
    "eval train.csv runs/first": "The run comes first",
    "predict frist train.csv": "Did you mean first?",
    "predict first train.csv --keep txet": "Did you mean text?",
    "resume runs": "See `tunewell list`",
    "resume first train.epochs=9": "These can: save",
    "report first job.yaml": "See `tunewell list`",
    "merge first": "no adapter",
    "chat first": "Use predict",
    "push me/topics first": "The run comes first",
    "push first me/topics": "Set HF_TOKEN",
    "import job.yaml": "LLaMA-Factory",
}


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        gated = "gated" in self.path
        self.send_response(403 if gated else 404)
        self.send_header("X-Error-Code", "GatedRepo" if gated else "RepoNotFound")
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def project(model, tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("project")):
        shutil.copy(manual.ROOT / "examples/tickets/train.csv", ".")
        Path("job.yaml").write_text(f"model: {model('bert')}\ndata: {{train: train.csv}}\n")
        tiny.train(model("bert"), "train.csv", "train.steps=1", "name=first")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        yield folder, hub.server_port
        hub.shutdown()


@pytest.fixture(autouse=True)
def new_user(project, own_working_folder, monkeypatch):
    monkeypatch.chdir(project[0])
    monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{project[1]}")
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", "none")
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setattr(errors, "find_spec", lambda _: None)


def assert_refused(line, fix):
    said = manual.run(*shlex.split(line), status=2).stderr
    assert fix in said and len(said) < 600 and "Traceback" not in said, said
    assert [run.name for run in tunewell.list()] == ["first"]
    print(f"$ tunewell {line}\n{said}")


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_is_told_its_fix(line):
    assert_refused(line, MISTAKES[line])


def test_so_is_a_missing_network(monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        assert_refused("train job.yaml model=owner/model", "Check the spelling and the network")
