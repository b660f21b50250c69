import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import tunewell
from tunewell.cli.commands import app
from tunewell.job import loading
from tunewell.job.values import slurm_seconds
from tunewell.launch.slurm import cluster, script
from tunewell.launch.slurm.state import Follower
from tunewell.runs.folder import RunFolder

JOB = ("model=lab/model", "data.train=rows.csv")
ONE_GPU = """
slurm:
  gpus_per_node: nvidia-rtx-a6000:1
  time: 1:00:00
  setup: [module load python, source "$HOME/venv/bin/activate"]
"""
THREE_NODES = """
compute: {deepspeed: {stage: 3}}
env: {NCCL_DEBUG: INFO, WANDB_NAME: first try}
slurm:
  partition: large
  nodes: 3
  gpus_per_node: H100:8
  cpus_per_node: 12
  memory: 2000GB
  time: 2-00:00:00
  setup: ['eval "$(conda shell.bash hook)"', conda activate tuning]
  options: {account: lab, mail_type: END, exclusive: true}
"""


def dry_run(text, *words):
    Path("job.yaml").write_text(text)
    return CliRunner().invoke(app, ["train", "job.yaml", *JOB, *words, "--dry-run"])


def test_a_dry_run_prints_the_request_and_makes_nothing():
    printed = dry_run(THREE_NODES, "name=big").stdout
    for option in ("job-name=big", "partition=large", "nodes=3", "ntasks-per-node=1", "cpus-per-task=12",
                   "gres=gpu:H100:8", "mem=2000G", "time=2-00:00:00", "account=lab", "mail-type=END",
                   "exclusive", "requeue", "signal=B:USR2@900", "propagate=NONE"):  # fmt: skip
        assert f"\n#SBATCH --{option}\n" in printed
    assert "tunewell.launch.agent 8 " in printed and not Path("runs").exists()


@pytest.mark.integration
@pytest.mark.parametrize("text", [ONE_GPU, THREE_NODES])
def test_the_scripts_pass_shellcheck(text):
    assert shutil.which("shellcheck"), "needs shellcheck"
    done = subprocess.run(
        ["shellcheck", "-"], input=dry_run(text).stdout, text=True, capture_output=True
    )
    assert (done.returncode, done.stdout) == (0, "")


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=20))
def test_any_text_reaches_the_workers_as_it_is(text):
    job = loading.load(None, *JOB, {"slurm": {}, "env": {"NOTE": f"{text}\n#SBATCH --x {{cpus}}"}})
    lines = script.render(job, Path("/runs/a"), "/bin/python", {}).split("\n")
    (line,) = [line for line in lines if "NOTE" in line]
    assert not [line for line in lines if line.startswith("#SBATCH --x")]
    assert (
        subprocess.check_output(["bash", "-c", f'{line}; printf %s "$NOTE"']).decode()
        == job.env["NOTE"]
    )


@pytest.mark.parametrize(
    ("word", "message"),
    [('slurm.account=a"b', "misread"), ("output=a\nb", "misread"), ("slurm.options.time=5", "Set slurm.time"),
     ("slurm.options.p=a", "long names"), ("slurm.time=2 days", "12:00:00"), ("slurm.memory=lots", "64G"),
     ("slurm.gpus_per_node=H100", "H100:8"), ("slurm=none.yaml", "can't be read"), ("slurm=null", "no slurm section"),
     ("env.WANDB_API_KEY=1", "looks like a secret")],
)  # fmt: skip
def test_what_sbatch_would_misread_is_refused(word, message):
    result = dry_run(ONE_GPU, word)
    assert result.exit_code == 2 and message in result.stderr


def test_slurms_times_are_read_as_slurm_reads_them():
    times = {
        "90": 5400,
        "1:30": 90,
        "1:02:03": 3723,
        "1-2": 93600,
        "1-0:5": 86700,
        "1-00:00:07": 86407,
    }
    assert {text: slurm_seconds(text) for text in times} == times


def test_following_a_run_asks_the_controller_ever_more_rarely(monkeypatch):
    Path("run").mkdir()
    folder, now, asked = RunFolder(Path("run")), [0.0], []
    folder.set_status(state="queued")
    folder.write("slurm", {"job_id": "7", "log_start": 0})
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    monkeypatch.setattr(
        cluster, "entry", lambda *_: asked.append(now[0]) or cluster.Entry("PENDING", "Priority", 9)
    )
    follower = Follower(folder)
    for now[0] in range(3600):
        assert follower.status().reason.endswith("Priority.")
    assert len(asked) < 130 and asked[-1] - asked[-2] == 30
    monkeypatch.setattr(cluster, "entry", lambda *_: None)
    assert tunewell.status("run")["state"] == "cancelled"
