"""What a stranger installs, in clean environments outside the checkout."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
import torch

import pictures
import tiny
from manual import ROOT

pytestmark = pytest.mark.packaging
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
# A line that only the extra makes work. xla has its own environment: see .ci/part.
USES = {
    "cuda": "from tunewell.models.fast import liger; assert liger._library().LigerStridedRopeFunction",
    "datasets": "import datasets; train(data={'train': datasets.Dataset.from_csv('tickets/train.csv')})",
    "deepspeed": "assert train('compute.engine=deepspeed').summary['compute/engine'] == 'deepspeed'",
    "gguf": "assert tunewell.export(sys.argv[2], format='gguf', to='out')['bytes']",
    "images": "assert train(f'model={sys.argv[3]}', 'data.train=photos', 'data.holdout=0').summary['steps'] == 2",
    "kubernetes": "assert 'kubeconfig' in refusal(tunewell.cluster.create, 'a', image='b')",
    "mlflow": "assert 'Warning: MLflow' not in log(train('track.mlflow=sqlite:///mlflow.db'))",
    "onnx": "assert tunewell.export(train(), format='onnx', to='out')['verified']",
    "qlora": "assert train('lora.quantize=4bit').state == 'succeeded'",
    "ray": "tunewell.cluster.create('a', local=True, cpu=1); train('ray.cluster=a', wait=True); tunewell.cluster.delete('a')",
    "serve": "run = train(); threading.Thread(target=ask_and_stop).start(); tunewell.serve(run); assert answers[0][0]['label']",
    "sweep": "assert tunewell.sweep(*train.args, 'sweep.space={train.learning_rate: [0.01]}')['best']",
    "tensorboard": "assert any(train('track.tensorboard=true').path.glob('tensorboard/events*'))",
    "wandb": "assert any(train('track.wandb=a').path.glob('wandb/offline-run-*/*.wandb'))",
}
PROGRAM = """
import contextlib, functools, json, os, sys, threading, time, urllib.request, tunewell
train = functools.partial(tunewell.train, 'tickets/job.yaml', f'model={sys.argv[1]}', 'train.steps=2')
log = lambda run: ' '.join(tunewell.logs(run))
def refusal(verb, *words, **keys):
    try:
        verb(*words, **keys)
    except tunewell.Refused as error:
        return str(error)
answers = []
def ask_and_stop():
    for _ in range(120):
        time.sleep(0.5)
        with contextlib.suppress(OSError):
            answers.append(json.load(urllib.request.urlopen('http://127.0.0.1:8000/predict', b'{"inputs": "a"}')))
            break
    os.kill(os.getpid(), 15)
"""


def call(*words):
    done = subprocess.run([*map(str, words)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(environment, *requirements):
    """With this environment's build of torch, and nothing that the requirements don't ask for."""
    if not environment.exists():
        call(sys.executable, "-m", "venv", "--without-pip", environment)
    places = [f"--find-links={place}" for place in os.environ.get("PIP_FIND_LINKS", "").split()]
    places = places or ["--torch-backend=auto"]
    uv = (
        sys.executable,
        "-m",
        "uv",
        "pip",
        "install",
        "--exact",
        "--python",
        environment / "bin/python",
    )
    call(*uv, *places, f"torch=={torch.__version__}", *requirements)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository with this checkout's files as they are now."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    shutil.copytree(ROOT / "src", folder / "src")
    git = ("git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@localhost")
    for words in (["init"], ["add", "."], ["commit", "-m", "All"]):
        call(*git, *words)
    return folder


@pytest.fixture(scope="module")
def wheel(source):
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", source / "dist", source)
    return next(source.glob("dist/*.whl"))


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    return tmp_path_factory.mktemp("clean") / "venv"


@pytest.fixture(autouse=True)
def example(own_working_folder):
    shutil.copytree(ROOT / "examples/tickets", "tickets")


def test_the_wheel_holds_every_file_of_the_package(source, wheel):
    files = call("git", "-C", source / "src", "ls-files").split()
    assert "tunewell/py.typed" in files and set(files) < set(zipfile.ZipFile(wheel).namelist())


def test_an_install_from_git_has_the_wheels_files(source, wheel, environment):
    install(environment, f"git+{source.as_uri()}")
    (packages,) = environment.glob("lib/*/site-packages")
    with zipfile.ZipFile(wheel) as files:
        for name in files.namelist():
            assert ".dist-info" in name or (packages / name).read_bytes() == files.read(name)
    assert wheel.name.split("-")[1] in call(environment / "bin/tunewell", "--version")
    summary = call(
        environment / "bin/tunewell", "train", "tickets/job.yaml", "train.epochs=4", "--json"
    )
    assert json.loads(summary)["eval/accuracy"] >= 0.7


def test_a_core_install_runs_the_main_job(wheel, environment):
    install(environment, wheel)
    installed = {path.name for path in environment.glob("lib/*/site-packages/*")}
    assert not installed & {
        *USES,
        "bitsandbytes",
        "fastapi",
        "optuna",
        "pandas",
        "trl",
        "torch_xla",
    }
    command = environment / "bin/tunewell"
    assert wheel.name.split("-")[1] in call(command, "--version")
    summary = json.loads(call(command, "train", "tickets/job.yaml", "name=run", "--json"))
    assert (
        summary["eval/accuracy"] >= 0.7 and "<polyline" in Path("runs/run/report.html").read_text()
    )
    assert len(call(command, "predict", "run", "tickets/new.csv").splitlines()) == 5


def test_a_checkout_that_was_never_installed_trains_to_the_end(source, wheel, environment):
    install(environment, wheel)
    python = environment / "bin/python"
    call(sys.executable, "-m", "uv", "pip", "uninstall", "--python", python, "tunewell")
    program = f"import sys; sys.path.insert(0, {str(source / 'src')!r})" + PROGRAM
    program += "print(train().summary['versions/tunewell'])"
    version = call(python, "-c", program, tiny.save(Path("model").absolute(), "bert"))
    assert version.strip() == wheel.name.split("-")[1]


def test_the_command_in_a_refusal_installs_the_missing_extra(wheel, environment):
    install(environment, wheel)
    python, model = environment / "bin/python", tiny.save(Path("model").absolute(), "bert")
    refusal = call(python, "-c", PROGRAM + "print(refusal(train, 'track.tensorboard=true'))", model)
    call(sys.executable, "-m", *shlex.split(refusal.split("`")[1]))  # uv, as there is no pip
    call(python, "-c", PROGRAM + USES["tensorboard"], model)


@pytest.mark.parametrize("extra", sorted(set(EXTRAS) - {"xla", "dev", "bench"}))
def test_an_extra_works_alone_at_its_lower_bounds(extra, wheel, environment):
    floors = call(sys.executable, ROOT / "scripts/floors.py", extra).split()
    install(environment, f"{wheel}[{extra}]", *floors)
    python = environment / "bin/python"
    pictures.labelled(6)
    call(
        ROOT / "scripts/isolated",
        python,
        "-c",
        PROGRAM + USES[extra],
        tiny.save(Path("model").absolute(), "bert"),
        tiny.save(Path("writer").absolute(), "llama"),
        pictures.save(Path("viewer").absolute(), "vit"),
    )
